"""Marks the words that differ in a unified diff, so that a small change in a long description can be seen."""

import re
from difflib import SequenceMatcher
from itertools import groupby
from typing import Literal, NamedTuple

from agent_reach.text import HAN

_WORD = re.compile(rf"[{HAN}]|\\.|[^\W{HAN}]+|\s+|.", re.DOTALL)
_MAX_COMPARISONS = 25_000_000  # past this, a block is marked whole


class DiffPart(NamedTuple):
    """Text that is the same in both versions, or was removed or added, or stands for the lines that are left out."""

    kind: Literal["same", "removed", "added", "gap"]
    text: str


def marked(diff: str) -> list[DiffPart]:
    """Return a unified diff as one text, in which only the words that differ appear in both versions."""
    parts: list[DiffPart] = []
    for is_changed, block in groupby(diff.split("\n")[2:], lambda line: line.startswith(("+", "-"))):
        lines = list(block)
        if is_changed:
            old, new = ("".join(f"{line[1:]}\n" for line in lines if line[0] == sign) for sign in "-+")
            parts += _compare(_WORD.findall(old), _WORD.findall(new))
        else:
            parts += [
                DiffPart("gap", "⋯\n") if line.startswith("@") else DiffPart("same", f"{line[1:]}\n") for line in lines
            ]
    return parts[1:] if diff.split("\n")[2].startswith(("@@ -1,", "@@ -1 ")) else parts


def _compare(old: list[str], new: list[str]) -> list[DiffPart]:
    if len(old) * len(new) > _MAX_COMPARISONS:
        return [DiffPart("removed", "".join(old)), DiffPart("added", "".join(new))]
    parts = []
    for tag, start, end, new_start, new_end in SequenceMatcher(str.isspace, old, new, autojunk=False).get_opcodes():
        before, after = "".join(old[start:end]), "".join(new[new_start:new_end])
        parts += (
            [DiffPart("same", before)] if tag == "equal" else [DiffPart("removed", before), DiffPart("added", after)]
        )
    return [part for part in parts if part.text]
