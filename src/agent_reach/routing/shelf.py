"""A catalogue arranged for routing, and the part of it that one caller may see."""

from collections.abc import Callable, Iterator

from agent_reach.catalog.access import preferred
from agent_reach.catalog.context import Context
from agent_reach.catalog.registry import Snapshot
from agent_reach.catalog.tool import Tool
from agent_reach.routing.mentions import Mentions


class Shelf:
    """What can be worked out once for a snapshot, so that a request need not go through every tool."""

    def __init__(self, snapshot: Snapshot) -> None:
        self.snapshot = snapshot
        self.tools = [tool for family in snapshot.families.values() for tool in family]
        self.tokens: int | None = None  # of all definitions, once somebody has asked
        self.positions = {tool: position for position, tool in enumerate(self.tools)}
        self.core = [tool for tool in self.tools if tool.priority == "core"]
        self.has_jobs = any(tool.asynchronous for tool in self.tools)
        self.mentions = Mentions(snapshot.families)
        self.conditional = [
            family
            for family in snapshot.families.values()
            if len(family) > 1 or family[0].scopes or family[0].available_when
        ]


class View:
    """`hidden` are the tools that the caller may not use, and the versions that a call would not reach."""

    def __init__(self, shelf: Shelf, context: Context, is_down: Callable[[Tool], bool]) -> None:
        self.shelf = shelf
        self.user = None if context.user in (None, "") else str(context.user)
        self.hidden: set[Tool] = set()
        for family in shelf.conditional:
            self.hidden |= set(family) - {preferred(family, context, is_down)}

    def __len__(self) -> int:
        return len(self.shelf.tools) - len(self.hidden)

    def __iter__(self) -> Iterator[Tool]:
        return (tool for tool in self.shelf.tools if tool not in self.hidden)

    @property
    def core(self) -> list[Tool]:
        return [tool for tool in self.shelf.core if tool not in self.hidden]

    def called(self, names: list[str]) -> list[Tool]:
        return [tool for name in names for tool in self.shelf.snapshot.versions(name) if tool not in self.hidden]

    def named_in(self, request: str) -> list[Tool]:
        return self.called(self.shelf.mentions.find(request))
