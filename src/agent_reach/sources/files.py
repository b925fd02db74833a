"""Picks the reader for a file of tools."""

from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import Any

from agent_reach.catalog.tool import Tool
from agent_reach.errors import DefinitionError
from agent_reach.sources.definitions import definitions_in, tool_from_definition
from agent_reach.sources.documents import json_documents, read_text, yaml_documents
from agent_reach.sources.modules import read_module
from agent_reach.sources.toolspec.reading import read_toolspec


def _read_definitions(parse: Callable[[str], Iterable[tuple[int, Any]]], path: Path) -> list[Tool]:
    tools: list[Tool] = []
    for line, document in parse(read_text(path)):
        for definition in definitions_in(document):
            try:
                tools.append(tool_from_definition(definition, path.parent))
            except DefinitionError as error:
                place = f"line {line}" if definition is document else f"tool {len(tools) + 1}"
                raise DefinitionError(f"{place}: {error}") from None
    return tools


_READERS: dict[str, Callable[[Path], list[Tool]]] = {
    ".py": read_module,
    **dict.fromkeys((".json", ".jsonl", ".ndjson"), partial(_read_definitions, json_documents)),
    **dict.fromkeys((".toolspec", ".txt", ".md"), lambda path: read_toolspec(read_text(path), path.parent)),
    **dict.fromkeys((".yaml", ".yml"), partial(_read_definitions, yaml_documents)),
}


def read_tools(path: Path) -> list[Tool]:
    """The tools in a file, read by its ending. There is at least one."""
    if not path.is_file():
        raise DefinitionError(f"{path} is a folder. Name a file in it." if path.is_dir() else f"{path} does not exist.")
    read = _READERS.get(path.suffix.lower())
    if read is None:
        raise DefinitionError(f"{path}: a file of tools ends in {', '.join(_READERS)}.")
    try:
        tools = read(path)
    except DefinitionError as error:
        raise DefinitionError(f"{path}: {error}") from error.__cause__
    if not tools:
        raise DefinitionError(f"{path} holds no tools.")
    return tools
