"""Reads Toolspec text into tools. An error names its line."""

import json
import re
from contextlib import suppress
from pathlib import Path
from typing import Any

from agent_reach.catalog.handler import Handler
from agent_reach.catalog.options import check_options
from agent_reach.catalog.tool import Tool
from agent_reach.errors import DefinitionError
from agent_reach.sources.toolspec.parameters import read_parameters
from agent_reach.sources.toolspec.sections import TITLES, Section, read_sections

LISTS = ("examples", "keywords", "needs", "scopes")

_NUMBERS = ("timeout", "max_retries", "retry_backoff", "max_output_tokens")
_YES_OR_NO = {"true": True, "yes": True, "是": True, "false": False, "no": False, "否": False}
_WORDS: dict[str, dict[str, Any]] = {
    "risk": {"低": "low", "中": "medium", "中等": "medium", "高": "high"},
    "priority": {"核心": "core", "普通": "normal", "低": "low"},
    "asynchronous": _YES_OR_NO,
    "inline": _YES_OR_NO,
    "idempotent": _YES_OR_NO,
}


def read_toolspec(text: str, folder: Path | None = None) -> list[Tool]:
    tools: dict[str, Tool] = {}
    for sections in read_sections(text):
        tool = _tool(sections, folder)
        if tools.setdefault(tool.key, tool) is not tool:
            raise DefinitionError(f"line {sections['name'].line}: there is already a tool named {tool.key!r}.")
    return list(tools.values())


def _tool(sections: dict[str, Section], folder: Path | None) -> Tool:
    start = sections["name"].line
    name = _text(sections["name"].text.strip("`*"))
    if "description" not in sections:
        raise DefinitionError(f"line {start}: the tool {name[:80]!r} has no Description.")
    if {"parameters", "schema"} <= sections.keys():
        raise DefinitionError(f"line {sections['schema'].line}: a tool has Parameters or a Schema, not both.")
    fields: dict[str, Any] = {"name": name}
    for key, section in sections.items():
        if key == "parameters":
            fields[key] = read_parameters(section.lines)
        elif key != "name" and section.text:
            try:
                fields |= _field(name, key, section.text, folder)
            except (ValueError, RecursionError) as error:
                raise DefinitionError(f"line {section.line}: {TITLES[key]}: {error}") from None
    try:
        return Tool(**fields)
    except DefinitionError as error:
        raise DefinitionError(f"line {start}: {error}") from None


def _field(name: str, key: str, text: str, folder: Path | None) -> dict[str, Any]:
    if key == "description":
        return {key: _text(text)}
    if key == "schema":
        return {"parameters": json.loads(text)}
    if key == "handler":
        return {key: Handler(text.strip("`"), folder=folder)}
    return check_options(name, {key: _option(key, text)})


def _option(key: str, text: str) -> Any:
    if key in LISTS:
        items = text.split("\n") if key == "examples" or text.startswith(("-", "*")) else re.split(r"[,，、\n]", text)
        return [_text(item) for each in items if (item := re.sub(r"^\s*[-*•]\s+", "", each).strip())]
    if key == "output_schema":
        return json.loads(text)
    if key in _NUMBERS:
        number = re.fullmatch(r"(\d[\d.e+-]*)\s*(?:s|secs?|seconds?|秒)?", text, re.IGNORECASE)
        return json.loads(number[1]) if number else text
    if key in _WORDS:  # it may be followed by a reason, as in "High (sends mail)"
        word = re.sub(r"(?:\s*risk|风险)?[*`\s]*(?:[(（.。,，].*|\s[-–—]\s.*)?$", "", text.lower(), count=1).strip(
            "*` "
        )
        return _WORDS[key].get(word, word)
    return _text(text)


def _text(written: str) -> str:
    """A value in double quotes is a JSON string, which can hold what plain lines cannot."""
    if written.startswith('"') and written.endswith('"'):
        with suppress(ValueError):
            return str(json.loads(written))
    return written
