"""Holds tools, and gives each `Reach` its own view of them."""

import re
from collections.abc import ItemsView, Iterable, Iterator, Mapping, ValuesView
from fnmatch import fnmatchcase
from typing import Any

from agent_reach import forks
from agent_reach.catalog.options import check_options
from agent_reach.catalog.tool import Tool, wire_name, with_options
from agent_reach.errors import ConfigError, DefinitionError, did_you_mean
from agent_reach.lru import LRUCache

BUILT_IN_NAMES = frozenset({"find_tools", "call_tool", "get_task", "read_result"})
RUN_CODE_NAME = "run_code"  # it is built in only in code mode, and otherwise free for any tool

_MAX_EXPECTED = 4096
_RUN_CODE_IS_TAKEN = (
    "'run_code' is the name of a built-in tool while code_mode is on. Give your tool another name, or turn code_mode "
    "off. If it is an operation of an API, load the API with a name, which then prefixes its tools."
)


class Registry:
    """A thread-safe set of tools, each with the origin that supplied it. `revision` changes whenever they do."""

    def __init__(self, *, code_mode: bool = False) -> None:
        self.revision = 0
        self._code_mode = code_mode
        self._entries: dict[str, tuple[Tool, object]] = {}
        self._by_code: dict[int, Tool] = {}
        self._lock = forks.Lock()

    def add(self, tool: Tool, origin: object) -> None:
        """Add a tool. It may replace only one of the same origin, as when a definition is run again."""
        with self._lock:
            self._check_name_is_free(tool, origin, self._entries)
            self._entries[tool.key] = tool, origin
            if tool.handler is not None:
                self._by_code[id(tool.handler.code)] = tool  # the tool keeps its code alive, so the id is not reused
            self.revision += 1

    def replace_all(self, tools: Iterable[Tool], origin: object, *, skip_taken: bool = False) -> list[str]:
        """Replace all the tools of `origin` with `tools`. On an error, nothing changes.

        With `skip_taken`, a tool whose key is taken is left out without an error, and such keys are returned.
        """
        taken = []
        with self._lock:
            entries = {key: entry for key, entry in self._entries.items() if entry[1] != origin}
            for tool in tools:
                if skip_taken and tool.key in entries:
                    taken.append(tool.key)
                    continue
                self._check_name_is_free(tool, None, entries)
                entries[tool.key] = tool, origin
            self._entries = entries
            self.revision += 1
        return taken

    def tools(self) -> list[Tool]:
        """Return every version of every tool."""
        with self._lock:
            return [tool for tool, _ in self._entries.values()]

    def by_code(self, function: object) -> Tool | None:
        """Return the tool that `function` was last added as."""
        return self._by_code.get(id(function))

    def _check_name_is_free(self, tool: Tool, origin: object, entries: Mapping[str, tuple[Tool, object]]) -> None:
        if self._code_mode and tool.name == RUN_CODE_NAME:
            raise DefinitionError(_RUN_CODE_IS_TAKEN)
        if tool.name in BUILT_IN_NAMES:
            raise DefinitionError(f"{tool.name!r} is the name of a built-in tool. Give yours another with name=.")
        if tool.key in entries and entries[tool.key][1] != origin:
            raise DefinitionError(
                f"There is already a tool named {tool.key!r}. Give one of them another name or version."
            )


default_registry = Registry()
"""The tools that are decorated with `register`."""


class Snapshot:
    """The catalogue at one moment. `families` maps each name to the versions of that tool, newest first."""

    def __init__(self, tools: Iterable[Tool]) -> None:
        self.families: dict[str, list[Tool]] = {}
        for tool in tools:
            self.families.setdefault(tool.name, []).append(tool)
        self._by_any_name: dict[str, list[Tool]] = {}
        for name, family in self.families.items():
            family.sort(key=_version_order, reverse=True)
            self._by_any_name[wire_name(name)] = family
            self._by_any_name.update({tool.key: [tool] for tool in family})
        self._by_any_name.update(self.families)

    def versions(self, name: str) -> list[Tool]:
        """Return the tools that a name, a wire name or `name@version` may mean, newest first."""
        return self._by_any_name.get(name, [])


class Catalog(Mapping[str, Tool]):
    """The tools of one `Reach` by name, with overrides applied. Its own tools hide shared ones of the same key."""

    def __init__(
        self,
        shared: Registry | None,
        patterns: Mapping[str, Mapping[str, Any]] | None = None,
        *,
        code_mode: bool = False,
    ) -> None:
        self.built_in_names = BUILT_IN_NAMES | {RUN_CODE_NAME} if code_mode else BUILT_IN_NAMES
        self.override_rules = OverrideRules(patterns or {})
        self.own = Registry(code_mode=code_mode)
        self._shared = shared or Registry()
        self._overrides: dict[str, dict[str, Any]] = {}
        self._expected = LRUCache[str, bool](_MAX_EXPECTED)
        self._overridden: dict[Tool, Tool] = {}
        self._override_count = 0
        self._lock = forks.Lock()
        self._cached: tuple[object, Snapshot] = None, Snapshot(())
        self._shared_tools()

    def __getitem__(self, name: str) -> Tool:
        if versions := self.snapshot().versions(name):
            return versions[0]
        raise KeyError(name)

    def __iter__(self) -> Iterator[str]:
        return iter(self.snapshot().families)

    def __len__(self) -> int:
        return len(self.snapshot().families)

    def items(self) -> ItemsView[str, Tool]:
        """Return the names and tools of one moment, even if another thread changes the catalogue meanwhile."""
        return self._newest().items()

    def values(self) -> ValuesView[Tool]:
        """Return the tools of one moment, even if another thread changes the catalogue meanwhile."""
        return self._newest().values()

    def snapshot(self) -> Snapshot:
        """Return the current snapshot, which is the same object for as long as nothing changes."""
        revision = self.own.revision, self._shared.revision, self._override_count
        if self._cached[0] != revision:
            with self._lock:
                if self._cached[0] != revision:
                    self._cached = revision, self._take_snapshot()
        return self._cached[1]

    def expect(self, name: str) -> None:
        """Let `override` accept the name of a tool that will be added later."""
        self._expected.put(name, True)

    def overridden(self, *options: str) -> dict[str, dict[str, Any]]:
        """Return what `override` has set of these options, by the name or key of each tool."""
        chosen = {name: {key: given[key] for key in options if key in given} for name, given in self._overrides.items()}
        return {name: given for name, given in chosen.items() if given}

    def override(self, name: str, options: Mapping[str, Any]) -> None:
        """Change the options of every version of a tool, or of one if `name` has `@version`."""
        if name not in self and not self._expected.get(name):
            raise DefinitionError(f"There is no tool named {name!r} to override.{did_you_mean(name, self)}")
        if fixed := options.keys() & {"name", "version"}:
            raise DefinitionError(f"A tool's {min(fixed)} cannot be overridden. Set it where the tool is added.")
        tool = with_options(self.get(name) or Tool(name), options)
        with self._lock:
            self._overrides.setdefault(tool.key if "@" in name else tool.name, {}).update(options)
            self._overridden = {old: new for old, new in self._overridden.items() if old.name != tool.name}
            self._override_count += 1

    def set_override_rules(self, rules: "OverrideRules") -> None:
        """Apply these rules in place of the setting `overrides`."""
        with self._lock:
            self.override_rules = rules
            self._overridden = {}
            self._override_count += 1

    def _newest(self) -> dict[str, Tool]:
        return {name: family[0] for name, family in self.snapshot().families.items()}

    def _shared_tools(self) -> list[Tool]:
        """`register` cannot refuse the name `run_code`, since another `Reach` may have code mode off."""
        tools = self._shared.tools()
        if any(tool.name in self.built_in_names for tool in tools):
            raise DefinitionError(_RUN_CODE_IS_TAKEN)
        return tools

    def _take_snapshot(self) -> Snapshot:
        tools = {tool.key: tool for tool in [*self._shared_tools(), *self.own.tools()]}.values()
        overridden = {}
        for tool in tools:
            explicit = self._overrides.get(tool.name, {}) | self._overrides.get(tool.key, {})
            if options := self.override_rules.options_for(tool) | explicit:
                overridden[tool] = self._overridden.get(tool) or with_options(tool, options)
        self._overridden = overridden
        return Snapshot(overridden.get(tool, tool) for tool in tools)


class OverrideRules:
    """Applies the setting `overrides`, whose keys are names of servers or APIs, patterns, or names of tools.

    A tool's own name wins over a pattern, a later pattern over an earlier one, and all of them over a server's name.
    """

    def __init__(self, overrides: Mapping[str, Mapping[str, Any]]) -> None:
        self._overrides = overrides
        self._patterns = [key for key in overrides if set(key) & set("*?[")]
        self._by_source = {_normalise_name(key): key for key in overrides if key not in self._patterns}
        for key, options in overrides.items():
            if "version" in options:
                raise ConfigError(f"Bad setting. overrides: {key!r} cannot change a tool's version.")
            try:
                check_options(key, {name: value for name, value in options.items() if name != "description"})
            except DefinitionError as error:
                raise ConfigError(f"Bad setting. overrides: {error}") from None

    @property
    def sets_priority(self) -> bool:
        """Whether any rule sets a priority, and so might make a tool a core tool."""
        return any("priority" in options for options in self._overrides.values())

    def unused(self, tools: Iterable[Tool]) -> list[str]:
        """Return the keys of the rules that match none of these tools."""
        used = {key for tool in tools for key in self._keys_for(tool)}
        return [key for key in self._overrides if key not in used]

    def options_for(self, tool: Tool) -> dict[str, Any]:
        """Return the merged options of the rules that match this tool."""
        return {name: value for key in self._keys_for(tool) for name, value in self._overrides[key].items()}

    def options_for_source(self, source: str) -> dict[str, Any]:
        """Return the merged options of the rules that match any tool of this server, whatever its name."""
        patterns = [pattern for pattern in self._patterns if fnmatchcase(qualified_name(source, "\0"), pattern)]
        keys = filter(None, [self._by_source.get(source), *patterns])
        return {name: value for key in keys for name, value in self._overrides[key].items()}

    def _keys_for(self, tool: Tool) -> list[str]:
        if not self._overrides:
            return []
        source = self._by_source.get(tool.handler.source) if tool.handler and tool.handler.source else None
        matching = [pattern for pattern in self._patterns if fnmatchcase(tool.name, pattern)]
        return [key for key in [source, *matching, tool.name, tool.key] if key is not None and key in self._overrides]


def source_name(written: str) -> str:
    """Return the name of a server or an API in the form that prefixes its tools. Raises `DefinitionError`.

    The result has no `__` and does not end in `_`, so the first `__` in a tool's name is always the separator.
    """
    if not (name := _normalise_name(written)):
        raise DefinitionError(f"{written!r} cannot be a name: it has no letter or digit.")
    return name


def qualified_name(source: str, tool: str) -> str:
    """Return the full name of a tool of a server or an API, such as `github__create_issue`."""
    return f"{source}__{tool}"


def _normalise_name(written: str) -> str:
    return re.sub(r"(?:[^\w-]|_)+", "_", written).strip("_")


def _version_order(tool: Tool) -> tuple[list[int], bool, str]:
    """A sort key by which 1.10 is newer than 1.9, and 2.0 newer than 2.0-beta. A tool with no version is oldest."""
    release = re.match(r"[vV]?(\d+(?:[.-]\d+)*)(.*)", tool.version or "")
    if release is None:
        return [], tool.version is not None, tool.version or ""
    return [int(number) for number in re.split("[.-]", release[1])], not release[2], release[2]
