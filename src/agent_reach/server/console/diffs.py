"""Marks the words that differ in a unified diff, so that a small change in a long description can be seen."""

import re
from difflib import SequenceMatcher
from itertools import groupby
from typing import Literal, NamedTuple

from agent_reach.text import HAN

_WORD = re.compile(rf"[{HAN}]|\\.|[^\W{HAN}]+|\s+|.", re.DOTALL)
_MAX_COMPARISONS = 25_000_000  # past this, a block is marked whole


class Passage(NamedTuple):
    """Text that is the same in both versions, or was removed or added, or stands for the lines that are left out."""

    kind: Literal["same", "removed", "added", "gap"]
    text: str


def marked(diff: str) -> list[Passage]:
    """Return a unified diff as one text, in which only the words that differ appear in both versions."""
    passages: list[Passage] = []
    for is_changed, block in groupby(diff.split("\n")[2:], lambda line: line.startswith(("+", "-"))):
        lines = list(block)
        if is_changed:
            old, new = ("".join(f"{line[1:]}\n" for line in lines if line[0] == sign) for sign in "-+")
            passages += _compare(_WORD.findall(old), _WORD.findall(new))
        else:
            passages += [
                Passage("gap", "⋯\n") if line.startswith("@") else Passage("same", f"{line[1:]}\n") for line in lines
            ]
    return passages[1:] if diff.split("\n")[2].startswith(("@@ -1,", "@@ -1 ")) else passages


def _compare(old: list[str], new: list[str]) -> list[Passage]:
    if len(old) * len(new) > _MAX_COMPARISONS:
        return [Passage("removed", "".join(old)), Passage("added", "".join(new))]
    passages = []
    for tag, start, end, new_start, new_end in SequenceMatcher(str.isspace, old, new, autojunk=False).get_opcodes():
        before, after = "".join(old[start:end]), "".join(new[new_start:new_end])
        passages += (
            [Passage("same", before)] if tag == "equal" else [Passage("removed", before), Passage("added", after)]
        )
    return [passage for passage in passages if passage.text]
