"""Holds guests, a framework's own tools, in the catalogue, where only the runs that bring them can use them.

A definition may differ from run to run, so each is a version of its tool. The code is lent for one call at a time,
since it needs what the framework injects.
"""

import hashlib
import json
import threading
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass, replace
from functools import cached_property, partial
from typing import Any, Literal

from agent_reach.catalog.context import Context
from agent_reach.catalog.foreign import Fault, Foreign, Result
from agent_reach.catalog.options import ToolOptions
from agent_reach.catalog.registry import BUILT_IN_NAMES, Catalog
from agent_reach.catalog.tool import Tool
from agent_reach.errors import DefinitionError
from agent_reach.recent import Recent

MAX_NAMES = 4096
MAX_VERSIONS = 256

# A tool's own timeout fires first, so that it ends as its author chose.
_SECONDS_OF_GRACE = 1.0


@dataclass(frozen=True)
class Guest:
    """A tool as its framework defines it at this step."""

    name: str
    description: str
    parameters: dict[str, Any]
    timeout: float | None = None

    @cached_property
    def version(self) -> str:
        written = json.dumps([self.name, self.description, self.parameters, self.timeout], default=str)
        return hashlib.sha256(written.encode()).hexdigest()[:12]


@dataclass(frozen=True)
class Ran:
    """How a guest ended: the `text` that the model would read, and what it `returned` or `raised` for its framework.

    A `paused` call will be made again when the run resumes.
    """

    text: str
    returned: Any = None
    ending: Literal["done", "failed", "invalid", "paused"] = "done"
    raised: Exception | None = None


Run = Callable[[dict[str, Any]], Awaitable[Ran]]


@dataclass
class Visit:
    """The versions that a run has brought, and the code of the tool that it is calling."""

    versions: frozenset[str]
    name: str = ""
    run: Run | None = None
    ran: Ran | None = None


_visit: ContextVar[Visit] = ContextVar("visit")
_NO_VISIT = Visit(frozenset())


class Guests:
    def __init__(self, catalog: Catalog) -> None:
        self._catalog = catalog
        self._families = Recent[str, Recent[str, Tool]](MAX_NAMES)
        self._first_called = Recent[str, Guest](MAX_NAMES)
        self._lock = threading.Lock()

    @contextmanager
    def visiting(self, guests: list[Guest], name: str = "", run: Run | None = None) -> Iterator[Visit]:
        """`name` is the tool that is being called, and `run` its code."""
        with self._lock:
            guests = [self._as_first_called(guest) if guest.name == name else guest for guest in guests]
            self._admit(guests)
        visit = Visit(frozenset(guest.version for guest in guests), name, run)
        token = _visit.set(visit)
        try:
            yield visit
        finally:
            _visit.reset(token)

    def _as_first_called(self, guest: Guest) -> Guest:
        """Brakes and the ledger go by version, and must hold for a description that changes, as with the time."""
        shape = replace(guest, description="").version
        return self._first_called.put(shape, self._first_called.get(shape) or guest)

    def _admit(self, guests: list[Guest]) -> None:
        held = list(map(self._held, guests))
        for tool in [tool or self._as_tool(guest) for guest, tool in zip(guests, held, strict=True)]:
            family = self._families.put(tool.name, self._families.get(tool.name) or Recent(MAX_VERSIONS))
            family.put(str(tool.version), tool)
        if not all(held):
            self._catalog.own.replace_all([tool for each in self._families.values() for tool in each.values()], Guests)

    def _held(self, guest: Guest) -> Tool | None:
        family = self._families.get(guest.name)
        return family.get(guest.version) if family else None

    def _as_tool(self, guest: Guest) -> Tool:
        if guest.name in BUILT_IN_NAMES or not all(map(is_guest, self._catalog.snapshot().versions(guest.name))):
            raise DefinitionError(f"The Reach already has a tool named {guest.name!r}. Rename one of the two.")
        options = ToolOptions(version=guest.version, available_when=partial(_is_brought, guest.version))
        if guest.timeout:
            options["timeout"] = guest.timeout + _SECONDS_OF_GRACE
        return Tool(guest.name, guest.description, guest.parameters, _Lent(partial(_send, guest.name)), **options)


class _Lent(Foreign):
    """The handler of a guest."""


def is_guest(tool: Tool) -> bool:
    return isinstance(tool.handler, _Lent)


def _is_brought(version: str, _: Context) -> bool:
    return version in _visit.get(_NO_VISIT).versions


async def _send(name: str, arguments: dict[str, Any], _: Context) -> Result:
    visit = _visit.get(_NO_VISIT)
    if visit.run is None or visit.name != name:
        raise Fault(f"{name} did not run: only its own agent can call it, and by its name.")
    visit.ran = ran = await visit.run(arguments)
    if ran.ending == "done":
        return Result(ran.text, ran.text)
    raise Fault(ran.text, "invalid" if ran.ending == "invalid" else "failed")
