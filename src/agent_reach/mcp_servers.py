"""Keeps the catalogue in step with the MCP servers that were loaded."""

import asyncio
import atexit
import logging
import time
from collections.abc import Callable, Collection, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

from agent_reach import forks
from agent_reach.background import BackgroundLoop
from agent_reach.catalog.registry import Catalog, qualified_name
from agent_reach.catalog.remote import RemoteToolError
from agent_reach.catalog.tool import Tool, permits, wire_name
from agent_reach.errors import DefinitionError, needing_extra
from agent_reach.guard.pins import PinChecker
from agent_reach.guard.policies import may_need_approval
from agent_reach.sources.mcp.health import ServerHealth
from agent_reach.sources.mcp.sessions import SessionPolicy
from agent_reach.types.call import Call, CallRejected, Status
from agent_reach.types.context import Context, KeyMatcher

if TYPE_CHECKING:
    from agent_reach.sources.mcp.config import McpServerConfig
    from agent_reach.sources.mcp.server import McpServer

log = logging.getLogger("agent_reach.sources")

POLL_INTERVAL = 0.02
_FIRST_SERVER_FACTOR = 3  # times `server_wait`
_MAX_NAMES_LOGGED = 8
_UNASKED_INSTRUCTION_TOKENS = 1000
_ACCESS_OPTIONS = ("scopes", "available_when")


@dataclass
class _ServerStatus:
    """A server, the tools that passed the pin check, and the names of those whose change is not accepted yet."""

    server: "McpServer"
    admitted: list[Tool] = field(default_factory=list)
    blocked: set[str] = field(default_factory=set)
    instructions: str = ""  # as the pin check has left them

    @property
    def health(self) -> ServerHealth:
        server = self.server
        return ServerHealth(
            server.config.name,
            "starting" if server.is_starting else "down" if server.problem else "up",
            server.problem,
            tools=len(self.admitted),
            held=len(self.blocked),
            needs_sign_in=server.sign_in_tool is not None,
            warnings=(*server.config.warnings, *server.warnings),
            failures=tuple(server.failures),
        )


class McpServerManager:
    """Starts and stops MCP servers, and puts their tools in the catalogue.

    `startup_timeout` is how many seconds to wait for the next server, once one is up. `policy` says who gets a
    session of their own. `invalid` holds, for each file, why its unusable entries are so.
    """

    def __init__(
        self, catalog: Catalog, pins: PinChecker, loop: BackgroundLoop, startup_timeout: float, policy: SessionPolicy
    ) -> None:
        self.policy = policy
        self._catalog = catalog
        self._pins = pins
        self._loop = loop
        self._startup_timeout = startup_timeout
        self._servers: dict[str, _ServerStatus] = {}
        self.invalid: dict[Path | str, Mapping[str, str]] = {}
        self._draining: list[McpServer] = []
        self._deadline = 0.0
        self._lock = forks.Lock()

    @property
    def names(self) -> list[str]:
        """The names of all servers, whether or not they are up."""
        return list(self._servers)

    @property
    def absent(self) -> list[str]:
        """The names of the servers that have given no tools, because they are still starting or have a problem."""
        servers = [status.server for status in self._servers.values()]
        return [each.config.name for each in servers if not each.tools and (each.is_starting or each.problem)]

    @property
    def problems(self) -> dict[str, str]:
        """What is wrong with each server that has a problem, by its name."""
        return {name: each.server.problem for name, each in self._servers.items() if each.server.problem}

    def health(self) -> list[ServerHealth]:
        """Return how each server stands. For the servers of which each user has a session, it is the main session's."""
        servers = self._servers
        invalid = {name: problem for each in list(self.invalid.values()) for name, problem in each.items()}
        left_out = [ServerHealth(name, "invalid", problem) for name, problem in invalid.items() if name not in servers]
        return [*(status.health for status in servers.values()), *left_out]

    def held_tools(self) -> list[Tool]:
        """Return the tools that wait for their change to be accepted, as their servers now define them."""
        return [tool for each in self._servers.values() for tool in each.server.tools if tool.name in each.blocked]

    def get(self, name: str) -> "McpServer | None":
        """Return the server with this name. Its `in_session` gives a caller's session."""
        return status.server if (status := self._servers.get(name)) else None

    def giving(self, tool_name: str) -> "McpServer | None":
        """Return the server that runs this tool, if one does."""
        tool = self._catalog.get(tool_name)
        return self.get(tool.handler.source) if tool and tool.handler else None

    def permitted(self, context: Context) -> list[str]:
        """Return the servers that may be named to this caller. One that has no tools is judged by its overrides."""
        return [
            name
            for name, status in self._servers.items()
            if (self._has_tool_for(status, context) if status.admitted else self._is_open_to(name, context))
        ]

    def offering(self, capability: str, context: Context) -> list[str]:
        """Return the servers whose `resources` or `prompts` this caller may use. One permitted tool is not enough."""
        able = {name for name, status in self._servers.items() if capability in status.server.capabilities}
        return [name for name in self.permitted(context) if name in able and self._is_open_to(name, context)]

    def instructions_of(self, names: Collection[str]) -> dict[str, str]:
        """Return the instructions of those of these servers that have any, by name."""
        texts = {name: each.instructions.strip() for name, each in self._servers.items() if name in names}
        return {name: texts[name] for name in sorted(texts) if texts[name]}

    def instructions_for(self, tools: Iterable[Tool]) -> dict[str, str]:
        """Return the instructions of these tools' servers, by name."""
        if not any(status.instructions for status in self._servers.values()):
            return {}
        return self.instructions_of({tool.handler.source for tool in tools if tool.handler and tool.handler.listed})

    def end_sessions(self, matches: KeyMatcher) -> None:
        """Begin to end the matching users' sessions of every server."""
        for status in self._servers.values():
            status.server.end_sessions(matches)

    def check(self, file: Path | str, entries: Sequence["McpServerConfig"]) -> None:
        """Raise if these servers cannot be started: the `mcp` extra is missing, or another file uses a name."""
        self.check_extra(entries)
        for entry in entries:
            if (other := self._servers.get(entry.name)) and other.server.config.file != file:
                raise DefinitionError(f"{other.server.config.file} has a server named {entry.name!r} too. Rename one.")

    @staticmethod
    def check_extra(entries: Sequence["McpServerConfig"]) -> None:
        """Raise if there are servers, and the `mcp` extra is missing."""
        if entries:
            with needing_extra("mcp", "An MCP server"):
                import mcp  # noqa: F401

    def start(self, file: Path | str, entries: Sequence["McpServerConfig"]) -> None:
        """Start these servers, in place of those that `file` had before."""
        self._remove([name for name, status in self._servers.items() if status.server.config.file == file])
        for server in self._add(entries):
            server.start()

    def replace(self, names: Collection[str], entries: Sequence["McpServerConfig"]) -> None:
        """Start `entries` in place of the named servers, which take no more calls.

        One that is in the middle of a call keeps running until a later `stop_drained`.
        """
        with self._lock:
            self._draining += [self._servers[name].server for name in names]
            self._servers = {name: each for name, each in self._servers.items() if name not in names}
            added = self._add(entries)  # so that a call waits for the new server
            for server in self._draining:
                self._catalog.own.replace_all([], server)
        self.stop_drained()  # first, since the new process may need the old one's port or lock
        for server in added:
            server.start()

    def stop_drained(self) -> None:
        """Stop the replaced servers whose calls have ended."""
        with self._lock:
            drained = [server for server in self._draining if not server.is_busy]
            self._draining = [server for server in self._draining if server not in drained]
        self._stop(drained)

    def wait(self) -> None:
        """Block until each server has answered or failed, or the startup timeout has passed."""
        while self._should_wait:
            time.sleep(POLL_INTERVAL)
        self.report_slow()

    def report_slow(self) -> None:
        """Log a warning for each server that is still starting."""
        for name, status in self._servers.items():
            if status.server.is_starting:
                log.warning("The MCP server %s is slow to start. Its tools will be added when it is up.", name)

    async def await_all(self) -> None:
        """Wait as `wait` does, but without blocking the loop or logging a warning."""
        while self._should_wait:  # noqa: ASYNC110 - polled, since the callers may be on several loops
            await asyncio.sleep(POLL_INTERVAL)

    def tools_of(self, file: Path | str) -> list[Tool]:
        """Return the admitted tools of the servers that `file` lists."""
        return [tool for each in self._servers.values() if each.server.config.file == file for tool in each.admitted]

    async def wait_for_tool(self, name: str) -> None:
        """Wait for a server that may bring a tool that the catalogue lacks.

        Raises `CallRejected` if the tool's server is unavailable, or if the tool has a change that is not accepted yet.
        """
        if not any(name.startswith(qualified_name(source, "")) for source in self._servers):
            await self.await_all()  # it may be a wire name, or a typo whose suggestion needs every tool
        for source, status in self._servers.items():
            if name.startswith(qualified_name(source, "")):
                await status.server.wait_until_started()
                if (stand_in := status.server.sign_in_tool) and name != stand_in:
                    raise CallRejected(
                        Status.REFUSED, f"{name} did not run: its server needs a sign-in. Call {stand_in}."
                    )
                if not status.server.tools and status.server.problem:
                    raise CallRejected(
                        Status.FAILED, f"{name} did not run: its server is not available. Tell the user."
                    )
            if status.blocked and (name in status.blocked or name in map(wire_name, status.blocked)):
                await asyncio.to_thread(self._sync_tools, status.server)
                if name not in self._catalog:
                    raise CallRejected(Status.REFUSED, self._pins.why_held(name))

    async def require_account(self, call: Call) -> None:
        """Raise `CallRejected` if the caller has yet to sign in to the tool's server, so nobody approves in vain."""
        server = self.giving(call.tool.name)
        if server and server.accounts and server.accounts.uses_oauth:
            try:
                await server.accounts.require(call.caller.conversation_key, call.tool.name)
            except RemoteToolError as error:
                raise CallRejected(Status.REFUSED, error.message) from None

    def sync_all(self) -> None:
        """Check every server's tools against the pins again, as is needed after a change is accepted."""
        for status in self._servers.values():
            self._sync_tools(status.server)

    def close(self) -> None:
        """Stop all servers, and remove their tools from the catalogue."""
        atexit.unregister(self.close)
        draining, self._draining = self._draining, []
        self._remove(self.names)
        self._stop(draining)

    @property
    def _should_wait(self) -> bool:
        return time.monotonic() < self._deadline and any(each.server.is_starting for each in self._servers.values())

    def _has_tool_for(self, status: _ServerStatus, context: Context) -> bool:
        return any(permits(self._catalog.get(tool.name, tool), context) for tool in status.admitted)

    def _is_open_to(self, server: str, context: Context) -> bool:
        """Whether the overrides for the whole server, by its name or a pattern, let this caller in."""
        options = self._catalog.override_rules.options_for_source(server)
        return permits(Tool(server, **{key: options[key] for key in options.keys() & _ACCESS_OPTIONS}), context)

    def _sync_tools(self, server: "McpServer") -> bool:
        """Put a server's admitted tools in the catalogue, and return whether the pin check is settled.

        If it is not, the server calls this again shortly, since any process may accept a change.
        """
        name = server.config.name
        with self._lock:
            if (status := self._servers.get(name)) is None or status.server is not server:
                return True
            checked = self._pins.check(name, server.tools, server.instructions)
            if checked.admitted != status.admitted:
                for taken in self._catalog.own.replace_all(checked.admitted, server, skip_taken=True):
                    log.warning("%s of the MCP server %s is left out: another tool has that name.", taken, name)
            status.admitted = checked.admitted
            status.blocked = checked.held
            status.instructions = checked.instructions
            if server.is_starting:
                self._deadline = time.monotonic() + self._startup_timeout
            self._warn_of_approvals(name, checked.new)
        return checked.is_settled

    def _warn_of_approvals(self, server: str, new: list[Tool]) -> None:
        if names := [tool.name for tool in new if may_need_approval(self._catalog.get(tool.name, tool))]:
            more = f" and {len(names) - _MAX_NAMES_LOGGED} more" if len(names) > _MAX_NAMES_LOGGED else ""
            log.warning(
                "Of the %d new tools of the MCP server %s, each call to these will wait for approval: %s%s.\n"
                'To change that, put [overrides."%s"] and risk = "medium" in reach.toml ("low" if it only reads). '
                "A pattern or the server's name covers several.",
                *(len(new), server, ", ".join(names[:_MAX_NAMES_LOGGED]), more, names[0]),
            )

    def _add(self, entries: Sequence["McpServerConfig"]) -> list["McpServer"]:
        if not entries:
            return []
        from agent_reach.sources.mcp.server import McpServer

        atexit.unregister(self.close)
        atexit.register(self.close)
        self._deadline = time.monotonic() + self._startup_timeout * _FIRST_SERVER_FACTOR
        servers = [McpServer(entry, self._loop, self._sync_tools, self.policy) for entry in entries]
        self._servers = self._servers | {server.config.name: _ServerStatus(server) for server in servers}
        return servers

    def _remove(self, names: list[str]) -> None:
        with self._lock:
            removed = [self._servers[name].server for name in names]
            self._servers = {name: each for name, each in self._servers.items() if name not in names}
        self._stop(removed)

    def _stop(self, servers: list["McpServer"]) -> None:
        for server, wait_until_stopped in [(server, server.stop()) for server in servers]:
            wait_until_stopped()
            self._catalog.own.replace_all([], server)


def instructions_text(instructions: Mapping[str, str]) -> str:
    """Return servers' instructions for a model, each under a line that says whose words they are."""
    return "\n\n".join(
        f"Instructions from the server {name}, only about its own tools ({qualified_name(name, '*')}):\n{text}"
        for name, text in instructions.items()
    )


def shortest_within(instructions: Mapping[str, str], count: Callable[[str], int]) -> dict[str, str]:
    """Return as many instructions as fit beside a directory of tools, which may never be called."""
    kept, room = {}, _UNASKED_INSTRUCTION_TOKENS
    for tokens, name in sorted((count(text), name) for name, text in instructions.items()):
        if (room := room - tokens) >= 0:
            kept[name] = instructions[name]
    return kept
