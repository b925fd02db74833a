"""Keeps another framework's tools in the catalogue, where only the runs that supply them can use them.

A tool's definition may differ from run to run, so each definition is a version of the tool. The code is supplied for
one call at a time, because it needs what the framework injects.
"""

import hashlib
import json
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

from agent_reach import forks
from agent_reach.catalog.options import ToolOptions
from agent_reach.catalog.registry import Catalog
from agent_reach.catalog.remote import RemoteHandler, RemoteToolError
from agent_reach.catalog.tool import Tool
from agent_reach.errors import DefinitionError
from agent_reach.lru import LRUCache
from agent_reach.types.call import RemoteResult
from agent_reach.types.context import Caller, Context

MAX_NAMES = 4096
MAX_VERSIONS = 256

# Added to our timeout so that the framework's fires first, and the call ends as the tool's author chose.
_TIMEOUT_MARGIN = 1.0


@dataclass(frozen=True)
class FrameworkTool:
    """A tool as its framework defines it at this step."""

    name: str
    description: str
    parameters: dict[str, Any]
    timeout: float | None = None

    @cached_property
    def version(self) -> str:
        """A hash of the definition, which serves as the tool's version in the catalogue."""
        text = json.dumps([self.name, self.description, self.parameters, self.timeout], default=str)
        return hashlib.sha256(text.encode()).hexdigest()[:12]


@dataclass(frozen=True)
class FrameworkResult:
    """The result of a framework's tool.

    `text` is what the model would read, and `returned` or `raised` is what the framework gets back. A `paused` call
    will be made again when the run resumes.
    """

    text: str
    returned: Any = None
    status: Literal["done", "failed", "invalid", "paused"] = "done"
    raised: Exception | None = None


RunTool = Callable[[dict[str, Any]], Awaitable[FrameworkResult]]


@dataclass
class RunScope:
    """The tool versions that the current run may use, and the name, code and result of the tool that it is calling."""

    versions: frozenset[str]
    name: str = ""
    run: RunTool | None = None
    result: FrameworkResult | None = None


_scope: ContextVar[RunScope] = ContextVar("scope")
_NO_SCOPE = RunScope(frozenset())


class FrameworkTools:
    """Adds framework tools to one catalogue. The least recently used names and versions are evicted."""

    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._versions_by_name = LRUCache[str, LRUCache[str, Tool]](MAX_NAMES)
        self._first_called = LRUCache[str, FrameworkTool](MAX_NAMES)
        self._lock = forks.Lock()

    @contextmanager
    def bind(self, definitions: list[FrameworkTool], name: str = "", run: RunTool | None = None) -> Iterator[RunScope]:
        """Make these tools available inside the block. `name` is the tool that is being called, and `run` its code."""
        with self._lock:
            definitions = [
                self._as_first_called(definition) if definition.name == name else definition
                for definition in definitions
            ]
            self._add(definitions)
        scope = RunScope(frozenset(definition.version for definition in definitions), name, run)
        token = _scope.set(scope)
        try:
            yield scope
        finally:
            _scope.reset(token)

    def _as_first_called(self, definition: FrameworkTool) -> FrameworkTool:
        """Return the first definition that was called among those that differ only in their description.

        Circuit breakers, rate limits and the ledger are keyed by version. They must still apply to a tool whose
        description keeps changing, for example because it includes the time.
        """
        key = replace(definition, description="").version
        return self._first_called.put(key, self._first_called.get(key) or definition)

    def _add(self, definitions: list[FrameworkTool]) -> None:
        existing = list(map(self._find, definitions))
        tools = [tool or self._build_tool(definition) for definition, tool in zip(definitions, existing, strict=True)]
        for tool in tools:
            versions = self._versions_by_name.put(
                tool.name, self._versions_by_name.get(tool.name) or LRUCache(MAX_VERSIONS)
            )
            versions.put(str(tool.version), tool)
        if not all(existing):
            self._catalog.own.replace_all(
                [tool for each in self._versions_by_name.values() for tool in each.values()], FrameworkTools
            )

    def _find(self, definition: FrameworkTool) -> Tool | None:
        versions = self._versions_by_name.get(definition.name)
        return versions.get(definition.version) if versions else None

    def _build_tool(self, definition: FrameworkTool) -> Tool:
        name = definition.name
        is_taken = not all(map(is_framework_tool, self._catalog.snapshot().versions(name)))
        if is_taken or name in self._catalog.built_in_names:
            raise DefinitionError(f"The Reach already has a tool named {name!r}. Rename one of the two.")
        options = ToolOptions(version=definition.version, available_when=partial(_is_in_scope, definition.version))
        if definition.timeout:
            options["timeout"] = definition.timeout + _TIMEOUT_MARGIN
        return Tool(
            name, definition.description, definition.parameters, _FrameworkHandler(partial(_send, name)), **options
        )


class _FrameworkHandler(RemoteHandler):
    """Marks a tool as a framework's."""

    runs_in_programs = False  # the framework supplies the code only when its agent calls the tool by name


def is_framework_tool(tool: Tool) -> bool:
    """Whether this tool belongs to another framework."""
    return isinstance(tool.handler, _FrameworkHandler)


def _is_in_scope(version: str, _: Context) -> bool:
    return version in _scope.get(_NO_SCOPE).versions


async def _send(name: str, arguments: dict[str, Any], _: Caller) -> RemoteResult:
    scope = _scope.get(_NO_SCOPE)
    if scope.run is None or scope.name != name:
        raise RemoteToolError(f"{name} did not run: only its own agent can call it, and by its name.")
    scope.result = result = await scope.run(arguments)
    if result.status == "done":
        return RemoteResult(result.text, result.text)
    raise RemoteToolError(result.text, "invalid" if result.status == "invalid" else "failed")
