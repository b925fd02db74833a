"""Keeps one MCP server connected, and turns what it lists into tools."""

import asyncio
import logging
import secrets
import threading
import time
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager
from functools import partial
from typing import TYPE_CHECKING, Any, TypeVar
from weakref import WeakKeyDictionary

import anyio
from mcp.types.version import MODERN_PROTOCOL_VERSIONS

from agent_reach import forks
from agent_reach.background import BackgroundLoop, in_daemon_thread
from agent_reach.catalog.registry import qualified_name
from agent_reach.catalog.remote import RemoteHandler, RemoteToolError
from agent_reach.catalog.tool import Tool
from agent_reach.errors import DefinitionError, did_you_mean
from agent_reach.sources.definitions import options_from_hints
from agent_reach.sources.mcp.calling import CallNotSent, call
from agent_reach.sources.mcp.config import McpServerConfig
from agent_reach.sources.mcp.connection import McpConnection, ToolList
from agent_reach.sources.mcp.health import FAILURES_KEPT, ServerFailure
from agent_reach.sources.mcp.oauth import SIGN_IN_TOOL
from agent_reach.sources.mcp.results import INPUT_SCHEMA, OUTPUT_SCHEMA
from agent_reach.sources.mcp.sessions import SESSION_LOST, SessionPolicy, SessionPool, required_session
from agent_reach.types.call import RemoteResult
from agent_reach.types.context import Caller, ConversationKey, Deadline, KeyMatcher

if TYPE_CHECKING:
    from agent_reach.accounts.server import ServerAccounts

log = logging.getLogger("agent_reach.sources")

T = TypeVar("T")
SessionWork = Callable[[McpConnection, ToolList], Awaitable[T]]

FIRST_PAUSE = 0.25
LONGEST_PAUSE = 60.0
POLL_INTERVAL = 0.02

_SECONDS_TO_RESET_BACKOFF = 30.0  # a connection that lasts this long resets the backoff
_SECONDS_FOR_A_RESTART = 10.0
_SECONDS_FOR_A_REQUEST = 60.0
_SECONDS_TO_STOP = 10.0
_DIFFERS = (
    "%s did not run, because a user's session defines it differently from the main one. "
    "If its server was upgraded, restart the gateway and run `reach changes`."
)


class McpServer:
    """One MCP server and its tools. It reconnects with exponential backoff whenever the connection fails.

    `on_tools` is called on a thread whenever `tools` may have changed, and again for as long as it returns false.
    `is_starting` is true until the first attempt has succeeded or failed. `problem` says why the server is down, and
    `failures` why it has been. `warnings` are about its list of tools.
    `instructions` is None, and `capabilities` empty, until the server has answered.
    """

    def __init__(
        self,
        entry: McpServerConfig,
        loop: BackgroundLoop,
        on_tools: Callable[["McpServer"], bool],
        policy: SessionPolicy,
    ) -> None:
        self._policy = policy
        self.config = entry
        self.accounts: ServerAccounts | None = policy.accounts_at(entry)
        self.tools: list[Tool] = []
        self.instructions: str | None = None
        self.capabilities: set[str] = set()
        self.is_starting = True
        self.problem = ""
        self.failures: deque[ServerFailure] = deque(maxlen=FAILURES_KEPT)
        self.warnings: list[str] = []
        self._loop = loop
        self._on_tools = on_tools
        self._listed: ToolList = []
        self._is_stopping = False
        self._is_started = False
        self._starting = forks.Lock()
        self._forget_connection()
        forks.after_fork(self._forget_connection)
        forks.after_fork(self._go_on_starting, on_first_use=True)

    @property
    def is_busy(self) -> bool:
        """Whether a request is under way in any session."""
        return bool(self._requests)

    @property
    def user_sessions(self) -> int:
        """The number of sessions that are open besides the main one."""
        return self._pool.size

    @property
    def sign_in_tool(self) -> str | None:
        """The name of the tool that stands in for the server's own, while nobody has signed in to list them."""
        return qualified_name(self.config.name, SIGN_IN_TOOL["name"]) if self._listed == [SIGN_IN_TOOL] else None

    def start(self) -> None:
        """Start connecting in the background, unless this process has done so already."""
        with self._starting:
            if not (self._is_started or self._is_stopping):
                self._is_started = True
                self._loop.start(self._stay_connected())

    async def wait_until_started(self) -> None:
        """Wait until the first attempt to connect has succeeded or failed."""
        while self.is_starting:  # noqa: ASYNC110 - polled, since the callers may be on several loops
            await asyncio.sleep(POLL_INTERVAL)

    async def in_session(self, caller: Caller, name: str, work: SessionWork[T], *, only_lists: bool = False) -> T:
        """Await `work` in this caller's session, which is started if need be. This may be called on any loop.

        `work` runs on the background loop, and gets a live connection and the tools that are listed in it. If it raises
        `CallNotSent`, it runs once more on a new connection. Raises `RemoteToolError` if there is no connection to be
        had. `name` is what that error calls the request. Work that `only_lists` leaves nothing in a session, so
        it starts none if the main one has the same answer.
        """
        self.start()  # a forked process makes a connection of its own
        self._requests.add(request := object())
        try:
            run, key = partial(self._in_session, caller, name, work, only_lists=only_lists), caller.conversation_key
            return await self._loop.arun(self.accounts.run(key, name, run) if self.accounts else run())
        finally:
            self._requests.discard(request)

    def session_id(self, key: ConversationKey) -> str:
        """Return the id of this caller's session. It is empty if they have none, or it has served only lists."""
        owner = self._owner_of(key)
        session = None if owner is None else self._pool.get(owner)
        connection = self._connection if owner is None else session and session.connection
        return self._session_ids.get(connection, "") if connection and connection.client else ""

    def end_sessions(self, matches: KeyMatcher) -> None:
        """Begin to end the sessions of the matching users."""
        if self._is_started:
            self._loop.start(self._pool.end(matches))

    def stop(self) -> Callable[[], object]:
        """Begin to stop, and return a function that waits for the end, so that several servers can stop in parallel."""
        self._is_stopping = True
        with self._starting:
            if not self._is_started:
                return lambda: None
        self._loop.start(self._cancel())
        return partial(self._ended.wait, _SECONDS_TO_STOP)

    # Reconnecting

    def _forget_connection(self) -> None:
        self._is_started = False
        self._cancel_scope: anyio.CancelScope | None = None
        self._connection: McpConnection | None = None
        self._pool = SessionPool(self.config, self._policy, self.accounts)
        self._requests: set[object] = set()
        self._session_ids = WeakKeyDictionary[McpConnection, str]()
        self._reconnect_at = 0.0
        self._ended = threading.Event()

    def _go_on_starting(self) -> None:
        """A child that has the server's tools connects at its first call. Without them, there would be no call."""
        if not self.tools:
            self.start()

    async def _cancel(self) -> None:
        if self._cancel_scope is not None:
            self._cancel_scope.cancel()

    async def _stay_connected(self) -> None:
        pause = FIRST_PAUSE
        try:
            # Not `Task.cancel`, which would interrupt the SDK's shielded shutdown and leave the process running.
            with anyio.CancelScope() as self._cancel_scope:
                while not self._is_stopping:
                    began = time.monotonic()
                    config = self.accounts.config_for(None) if self.accounts else self.config
                    self._connection = McpConnection(config, self._on_list, elicits=self._policy.elicits)
                    problem = await self._connection.run()
                    if await self._waited_for_sign_in():
                        continue
                    if not self.problem and time.monotonic() - began > _SECONDS_TO_RESET_BACKOFF:
                        pause = FIRST_PAUSE
                    self._report_down(problem)
                    self._reconnect_at = time.monotonic() + pause
                    await anyio.sleep(pause)
                    pause = min(pause * 2, LONGEST_PAUSE)
        finally:
            self.is_starting = False
            try:
                await self._pool.close()
            finally:
                self._ended.set()

    async def _waited_for_sign_in(self) -> bool:
        if self.accounts is None or not (problem := await self.accounts.listing_problem()):
            return False
        if not self._listed:
            await self._on_list([SIGN_IN_TOOL])
        self._report_down(problem)
        await self.accounts.wait_for_lister(LONGEST_PAUSE)
        return True

    def _report_down(self, problem: str) -> None:
        level = logging.INFO if self.problem else logging.WARNING
        log.log(level, "The MCP server %s is down, and will be tried again. %s", self.config.name, problem)
        self.failures.append(ServerFailure(time.time(), problem))
        self.problem = problem
        self.is_starting = False

    # Tools

    async def _on_list(self, listed: ToolList) -> bool:
        if self._connection is not None and listed != [SIGN_IN_TOOL]:  # before a sign-in, there is nothing to pin
            self.instructions = self._connection.instructions
            self.capabilities = set(self._connection.capabilities.model_dump(exclude_none=True))
        if listed != self._listed:
            self.tools = await in_daemon_thread(partial(self._tools_from, listed))
            self._listed = listed
        if not self.sign_in_tool:
            self._warn_of_missing_tools()
        is_settled = await in_daemon_thread(partial(self._on_tools, self))
        self.problem = ""
        self.is_starting = False
        return is_settled

    def _warn_of_missing_tools(self) -> None:
        """A misspelt name in `excludeTools` leaves a tool callable. A server that declares no tools is not asked."""
        names = {definition["name"] for definition in self._listed}
        unknown = self.config.exclude_tools.union(self.config.include_tools or ()) - names
        warnings = [f"it has no tool {name!r} to filter.{did_you_mean(name, names)}" for name in sorted(unknown)]
        warnings = warnings if names else ["it declares no tools, or its list of them is empty."]
        for warning in warnings if warnings != self.warnings else ():
            log.warning("The MCP server %s: %s", self.config.name, warning)
        self.warnings = warnings

    def _tools_from(self, listed: ToolList) -> list[Tool]:
        """Build the tools. An unchanged tool stays the same object, so that it is not indexed again."""
        known = {tool.name: tool for tool in self.tools}
        before = {definition["name"]: definition for definition in self._listed}
        tools = [
            known.get(qualified_name(self.config.name, each["name"]))
            if before.get(each["name"]) == each
            else self._build_tool(each)
            for each in listed
            if each is SIGN_IN_TOOL or self.config.allows_tool(each["name"])
        ]
        return [tool for tool in tools if tool is not None]

    def _build_tool(self, definition: dict[str, Any]) -> Tool | None:
        send = self._sign_in if definition is SIGN_IN_TOOL else partial(self._send, definition)
        meta = definition.get("_meta", {})
        input_schema, output_schema = meta.get(INPUT_SCHEMA, definition["inputSchema"]), meta.get(OUTPUT_SCHEMA)
        handler = RemoteHandler(
            send, source=self.config.name, place=self.config.place, output_schema=output_schema, listed=definition
        )
        description = definition.get("description") or definition.get("title") or ""
        name = qualified_name(self.config.name, definition["name"])
        options = options_from_hints(definition.get("annotations", {}))
        try:
            return Tool(name, description, input_schema, handler, **options)
        except DefinitionError as error:
            log.warning("A tool of the MCP server %s is left out. %s", self.config.name, error)
            return None

    # Calls

    async def _send(self, definition: dict[str, Any], arguments: dict[str, Any], caller: Caller) -> RemoteResult:
        name = qualified_name(self.config.name, definition["name"])

        async def send(connection: McpConnection, listed: ToolList) -> RemoteResult:
            assert connection.client is not None
            if definition not in listed:  # the server changed or removed the tool, as it may on a restart
                if listed is not self._listed:
                    log.warning(_DIFFERS, name)
                raise RemoteToolError(f"{name} did not run: its server has just changed it. Tell the user.")
            return await call(
                connection.client, definition["name"], arguments, name, self.config.placeholders.mask, caller
            )

        return await self.in_session(caller, name, send)

    async def _sign_in(self, _: dict[str, Any], caller: Caller) -> str:
        assert self.accounts is not None
        self.start()
        name, give_up_at = self.config.name, time.monotonic() + _SECONDS_FOR_A_RESTART
        await self.accounts.require(caller.conversation_key, qualified_name(name, SIGN_IN_TOOL["name"]))
        if await self.accounts.listing_problem():
            return (
                f"The user is signed in, but the tools of {name} are listed only once the operator is. Tell the user."
            )
        while self.problem and time.monotonic() < give_up_at:  # noqa: ASYNC110
            await asyncio.sleep(POLL_INTERVAL)
        return f"The user is signed in to {name}. Search for its tools again."

    def _owner_of(self, key: ConversationKey) -> ConversationKey | None:
        return self._policy.owner_of(self.config, key) or (self.accounts.session_owner(key) if self.accounts else None)

    def _is_main_like_new(self) -> bool:
        """Whether the main session is up, and holds nothing of a caller's and nobody's account."""
        main, uses_oauth = self._connection, self.accounts is not None and self.accounts.uses_oauth
        return main is not None and main.client is not None and main not in self._session_ids and not uses_oauth

    async def _in_session(self, caller: Caller, name: str, work: SessionWork[T], *, only_lists: bool) -> T:
        owner = self._owner_of(caller.conversation_key)
        if only_lists and owner is not None and self._pool.get(owner) is None and self._is_main_like_new():
            owner = None
        deadline = caller.deadline or Deadline(_SECONDS_FOR_A_REQUEST)
        server, required = required_session.get()
        for _ in range(2):
            if server == self.config.name and self.session_id(caller.conversation_key) != required:
                raise RemoteToolError(SESSION_LOST.format(name=name))
            async with self._connected(owner, deadline.at) as (connection, listed):
                if connection is None or connection.client is None:
                    break
                # From the 2026 revision on, HTTP has no sessions, so one connection is as good as another.
                is_modern = connection.client.protocol_version in MODERN_PROTOCOL_VERSIONS
                if not (only_lists or (is_modern and self.config.transport == "http")):
                    self._session_ids.setdefault(connection, secrets.token_hex(8))
                try:
                    async with connection.relay.serving(connection.client, caller, deadline):
                        if connection.client is not None:  # it may have been lost while the roots were sent
                            return await work(connection, listed)
                except CallNotSent:
                    connection.disconnect()
        # One user's trouble must not open the tool's circuit breaker for everyone.
        raise RemoteToolError(f"{name} did not run: its server is not available.", retry=owner is None)

    @asynccontextmanager
    async def _connected(
        self, owner: ConversationKey | None, deadline: float
    ) -> AsyncIterator[tuple[McpConnection | None, ToolList]]:
        if owner is None or self._is_stopping:
            yield await self._wait_for_connection(deadline), self._listed
        else:
            async with self._pool.use(owner, deadline) as session:
                yield session.connection, session.listed

    async def _wait_for_connection(self, deadline: float) -> McpConnection | None:
        """Return a live connection, or None. Waits for an imminent restart, but not for a server that stays down."""
        give_up_at = min(time.monotonic() + _SECONDS_FOR_A_RESTART, deadline - 2 * POLL_INTERVAL)
        while self._connection is None or self._connection.client is None:
            if self._is_stopping or time.monotonic() > give_up_at or self._reconnect_at > time.monotonic() + 1:
                return None
            await asyncio.sleep(POLL_INTERVAL)
        return self._connection
