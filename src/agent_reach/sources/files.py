"""Picks the reader for a file of tools."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any, NamedTuple

from agent_reach.catalog.tool import Tool
from agent_reach.errors import DefinitionError
from agent_reach.sources.definitions import definitions_in, tool_from_definition
from agent_reach.sources.documents import json_documents, read_text, yaml_documents
from agent_reach.sources.mcp.entries import Entry, commented_config, entries_in, lists_servers
from agent_reach.sources.modules import read_module
from agent_reach.sources.toolspec.reading import read_toolspec


class Contents(NamedTuple):
    """A file holds one of these: tools, MCP servers to ask for theirs, or an OpenAPI document."""

    tools: Sequence[Tool] = ()
    servers: Sequence[Entry] = ()
    api: Mapping[str, Any] | None = None


def _read_json(path: Path) -> Contents:
    text = read_text(path)
    try:
        documents = list(json_documents(text))
    except DefinitionError:
        if (config := commented_config(text)) is None:
            raise
        documents = [(1, config)]
    return _contents_of(documents, path)


def _contents_of(documents: list[tuple[int, Any]], path: Path) -> Contents:
    if len(documents) == 1 and isinstance(only := documents[0][1], Mapping):
        if only.keys() & {"openapi", "swagger"}:
            return Contents(api=only)
        if lists_servers(only):
            return Contents(servers=entries_in(only, path))
    tools: list[Tool] = []
    for line, document in documents:
        for definition in definitions_in(document):
            try:
                tools.append(tool_from_definition(definition, path.parent))
            except DefinitionError as error:
                place = f"line {line}" if definition is document else f"tool {len(tools) + 1}"
                raise DefinitionError(f"{place}: {error}") from None
    return Contents(tools)


_READERS: dict[str, Callable[[Path], Contents]] = {
    ".py": lambda path: Contents(read_module(path)),
    **dict.fromkeys((".json", ".jsonc", ".jsonl", ".ndjson"), _read_json),
    **dict.fromkeys((".toolspec", ".txt", ".md"), lambda path: Contents(read_toolspec(read_text(path), path.parent))),
    **dict.fromkeys((".yaml", ".yml"), lambda path: _contents_of(list(yaml_documents(read_text(path))), path)),
}


def read_file(path: Path) -> Contents:
    """What a file holds, read by its ending. It is never nothing."""
    if not path.is_file():
        raise DefinitionError(f"{path} is a folder. Name a file in it." if path.is_dir() else f"{path} does not exist.")
    read = _READERS.get(path.suffix.lower())
    if read is None:
        raise DefinitionError(f"{path}: a file of tools ends in {', '.join(_READERS)}.")
    with blaming(path):
        contents = read(path)
    if not any(contents):
        raise DefinitionError(f"{path} holds no tools.")
    return contents


@contextmanager
def blaming(place: object) -> Iterator[None]:
    try:
        yield
    except DefinitionError as error:
        raise DefinitionError(f"{place}: {error}") from error.__cause__
