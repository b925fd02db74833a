"""Puts the product's own messages into the console's language.

Messages are stored and passed around as finished English text, since models, logs and older releases read them. So they
are recognised here, by the templates in the folder translations. Each line is read from its start, sentence by
sentence. At the first sentence that no template matches, the rest of the line is taken to be someone else's, and kept.
"""

import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import cache, cached_property
from importlib.resources import files
from typing import Any

import re2

from agent_reach.server.console.i18n import translate_code
from agent_reach.text import encodable

# With RE2, these bounds keep the time short and linear in the length of a message. What lies beyond them is kept.
_MAX_LINES = 500
_MAX_SENTENCES_IN_A_LINE = 60
_MAX_NESTING = 3
_MAX_LOOKAHEAD = 5000

_PLACEHOLDER = re.compile(r"\{([a-z_]+\d?)\}")
_QUOTED = r"""\B"(?:[^"\\]|\\.)*"|\B'(?:[^'\\]|\\.)*'"""
_ANY_TEXT = rf"(?:{_QUOTED}|.)+?"  # a full stop within quotes does not end a sentence
_PATTERNS = {
    "n": r"-?\d[\d,.e+-]*?",
    "tool": r"\S+",
    "id": r"\S+",
    "url": r"\w+://\S+",
    "key": r"command|url|cwd|shared|roots|(?:env|headers|http_headers|oauth\.)\S*",
    "http": r"HTTP \d+[^)]*",
    "status": r"[a-z_]+",
    "risk": r"[a-z]+",
    "field": rf"{_QUOTED}|The arguments",
    "type": rf"(?:{_QUOTED}|[^:)])+?",
    "quoted": _QUOTED,
    "exception": r"\w+Error",
    # These two keep a tool's own "Payment failed: …" or "Order was cancelled." from being taken for ours.
    "mcp_tool": r"\S+__\S+",
    "identifier": r"[^A-Z\s]\S*|\S+[A-Z_.]\S*",
}
_CHINESE = re.compile("[\u3000-\u9fff\uff00-\uffef]")
_CHINESE_PUNCTUATION = tuple("。：？；，")


@dataclass(frozen=True)
class MessageTemplate:
    """An English sentence or clause with placeholders, and its Chinese.

    `table` is its table in the file. `for_person` is what a person reads in its place, in English and in Chinese.
    """

    table: str
    english: str
    chinese: str
    for_person: tuple[str, str] | None

    @cached_property
    def literals(self) -> list[str]:
        """The English text around the placeholders."""
        return _PLACEHOLDER.split(self.english)[::2]

    @cached_property
    def longest_literal(self) -> str:
        """Text that every match contains, which is far quicker to look for than the pattern."""
        return max(self.literals, key=len)

    @cached_property
    def pattern(self) -> Any:
        """Matches up to a space, or to the end if this is a clause or ends in a placeholder."""
        groups = [
            f"(?P<{name}>{_PATTERNS.get(_kind_of(name), _ANY_TEXT)})" for name in _PLACEHOLDER.findall(self.english)
        ]
        body = "".join(re2.escape(text) + group for text, group in zip(self.literals, [*groups, ""], strict=True))
        return re2.compile(body + ("$" if self.table == "clauses" or not self.literals[-1] else "(?: |$)"))


def translate_message(language: str, text: str, *, for_person: bool = False) -> str:
    """Return a message in this language. What a user, a tool or a server wrote stays as it is.

    With `for_person`, advice that was written for the model is left out, in English too.
    """
    if language == "en" and not for_person:
        return text
    lines, has_begun = [], False
    for line in encodable(text).split("\n", _MAX_LINES):
        bullet = "- " if line.startswith("- ") else ""
        rest, parts = line.removeprefix(bullet), []
        for _ in range(_MAX_SENTENCES_IN_A_LINE):
            tables = ("sentences", "advice", "continuations") if has_begun else ("sentences", "advice")
            if (found := _recognise(rest, tables, _MAX_NESTING)) is None:
                break
            template, match, in_chinese = found
            if for_person and template.for_person is not None:
                wording = template.for_person[language != "en"]
            else:
                wording = template.english if language == "en" else template.chinese
            parts.append(_fill(wording, match.groupdict() if language == "en" else in_chinese))
            rest, has_begun = rest[match.end() :], True
        if not parts:
            lines.append(line)
        elif kept := [part for part in [*parts, rest] if part]:
            lines.append(bullet + _join([piece for part in kept for piece in (" ", part)][1:]))
    return "\n".join(lines)


@cache
def message_templates() -> list[MessageTemplate]:
    """Return every template, those with the most text of their own first, and those that skip others' text last."""
    return sorted(
        _read_templates(),
        key=lambda each: (each.english.startswith("{output}"), -sum(map(len, each.literals)), each.english),
    )


def _read_templates() -> Iterator[MessageTemplate]:
    for file in (files(__package__) / "translations").iterdir():
        for table, entries in tomllib.loads(file.read_text("utf-8")).items():
            for english, entry in entries.items():
                if isinstance(entry, str):
                    yield MessageTemplate(table, english, entry, ("", "") if table == "advice" else None)
                else:
                    yield MessageTemplate(table, english, entry[0], (entry[1], entry[2]))


def _recognise(text: str, tables: Sequence[str], depth: int) -> tuple[MessageTemplate, Any, dict[str, str]] | None:
    """Return the template that `text` begins with, its match, and the values of its placeholders in Chinese."""
    ahead = text[:_MAX_LOOKAHEAD]
    for template in message_templates() if text and depth else ():
        if template.table in tables and template.longest_literal in ahead and (match := template.pattern.match(text)):
            values = {name: _value(_kind_of(name), value, depth) for name, value in match.groupdict().items()}
            if all(values.values()):
                return template, match, values
    return None


def _value(kind: str, text: str, depth: int) -> str:
    """Return a placeholder's value in Chinese, or "" if it has to be one of our clauses and is not."""
    if kind in ("status", "risk"):
        return translate_code("zh", kind, text)
    if kind in ("choices", "type"):
        return text if '"' in text else text.replace(" or ", " 或 ")
    if kind in ("clause", "detail", "field") and (found := _recognise(text, ("clauses",), depth - 1)):
        template, _, values = found
        return _fill(template.chinese, values)
    return "" if kind == "clause" else text


def _kind_of(placeholder: str) -> str:
    return placeholder.rstrip("0123456789")


def _fill(wording: str, values: dict[str, str]) -> str:
    pieces = filter(None, re.split(r"( |\{\w+\})", wording))
    return _join([values.get(piece[1:-1], piece) if piece[0] == "{" else piece for piece in pieces])


def _join(pieces: list[str]) -> str:
    """Join pieces, without those spaces among them that Chinese does not write."""
    kept = []
    for before, piece, after in zip(["", *pieces], pieces, [*pieces[1:], ""], strict=False):
        is_within_chinese = _CHINESE.match(before[-1:]) and _CHINESE.match(after)
        if piece != " " or not (is_within_chinese or before.endswith(_CHINESE_PUNCTUATION)):
            kept.append(piece)
    return "".join(kept)
