"""One MCP server: started, kept up, listed and called."""

import asyncio
import logging
import os
import threading
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from importlib.metadata import version
from typing import Any

import anyio
import httpx2
from mcp import Client, MCPError, types
from mcp.client.session import MessageHandlerFnT
from mcp.client.subscriptions import ListenNotSupportedError, SubscriptionLost
from mcp.shared.exceptions import ConnectionClosedError, SessionNotFoundError

from agent_reach.background import BackgroundLoop, in_daemon_thread
from agent_reach.catalog.context import Context
from agent_reach.catalog.foreign import Fault, Foreign, Result
from agent_reach.catalog.tokens import shorten
from agent_reach.catalog.tool import Tool
from agent_reach.errors import DefinitionError
from agent_reach.sources.definitions import options_from_hints
from agent_reach.sources.mcp.entries import Entry
from agent_reach.sources.mcp.listing import list_all, mending_lists
from agent_reach.sources.mcp.results import read_result
from agent_reach.sources.mcp.transports import Line
from agent_reach.sources.naming import joined

log = logging.getLogger("agent_reach.sources")

SECONDS_TO_START = 120.0  # npx and uvx first download the server
FIRST_PAUSE, LONGEST_PAUSE = 0.25, 60.0

_SECONDS_OF_HEALTH = 30.0  # up for this long, a server starts again with the first pause
_SECONDS_FOR_A_RESTART = 10.0
_SECONDS_TO_STOP = 10.0
_SECONDS_BETWEEN_LISTS = 0.1
_SECONDS_UNSETTLED = 1.0
_SECONDS_BETWEEN_LOOKS = 0.02


class Server:
    """`on_tools` is called on a thread whenever `tools` may have changed, and again for as long as it returns false.

    `is_starting` holds until the first start has ended, either way. `problem` says why the server is down.
    """

    def __init__(self, entry: Entry, loop: BackgroundLoop, on_tools: Callable[["Server"], bool]) -> None:
        self.entry = entry
        self.tools: list[Tool] = []
        self.is_starting = True
        self.problem = ""
        self._loop = loop
        self._on_tools = on_tools
        self._listed: list[dict[str, Any]] = []
        self._is_stopping = False

    def start(self) -> None:
        self._pid = os.getpid()
        self._client: Client | None = None
        self._life: anyio.CancelScope | None = None
        self._connection: anyio.CancelScope | None = None
        self._back_at = 0.0
        self._stale = asyncio.Event()
        self._ended = threading.Event()
        self._loop.start(self._keep_up())

    async def started(self) -> None:
        while self.is_starting:  # noqa: ASYNC110 - polled, since the callers may be on several loops
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)

    def stop(self) -> Callable[[], object]:
        """Gives a function that waits for the end, so that several servers can stop together."""
        self._is_stopping = True
        if self._pid != os.getpid():
            return lambda: None
        self._loop.start(self._cancel())
        return partial(self._ended.wait, _SECONDS_TO_STOP)

    # Keeping it up

    async def _cancel(self) -> None:
        if self._life is not None:
            self._life.cancel()

    async def _keep_up(self) -> None:
        pause = FIRST_PAUSE
        try:
            # Not `Task.cancel`, which would cut through the SDK's shielded shutdown and leave the process.
            with anyio.CancelScope() as self._life:
                while not self._is_stopping:
                    began = time.monotonic()
                    problem = await self._connect_once()
                    if not self.problem and time.monotonic() - began > _SECONDS_OF_HEALTH:
                        pause = FIRST_PAUSE
                    self._report(problem)
                    self._back_at = time.monotonic() + pause
                    await anyio.sleep(pause)
                    pause = min(pause * 2, LONGEST_PAUSE)
        finally:
            self.is_starting = False
            self._ended.set()

    async def _connect_once(self) -> str:
        """Returns, with the reason, when the connection is over."""
        self._connection = scope = anyio.CancelScope(deadline=anyio.current_time() + SECONDS_TO_START)
        line, cause = Line(self.entry, self._hang_up), ""
        try:
            client = _client_for(line, self._hear)
            with scope:
                async with client, anyio.create_task_group() as group:
                    await group.start(self._listen, client)
                    await self._follow(client)
        except Exception as error:
            log.debug("The connection to %s failed", self.entry.name, exc_info=True)
            cause = self.entry.placeholders.masked(_explain(error))
        finally:
            self._client = None
        if anyio.current_time() >= scope.deadline:
            cause = f"It did not answer within {SECONDS_TO_START:g} s."
        return " ".join([cause, *line.said]).strip() or "It hung up."

    def _hang_up(self) -> None:
        self._client = None
        if self._connection is not None:
            self._connection.cancel()

    def _report(self, problem: str) -> None:
        level = logging.INFO if self.problem else logging.WARNING
        log.log(level, "The MCP server %s is down, and will be tried again. %s", self.entry.name, problem)
        self.problem, self.is_starting = problem, False

    # Its list

    async def _hear(self, message: object) -> None:
        if isinstance(message, types.ToolListChangedNotification):
            self._stale.set()

    async def _listen(self, client: Client, *, task_status: Any) -> None:
        """From the revision of 2026 on, a server tells only its subscribers of a change."""
        abilities, is_first = client.server_capabilities.tools, True
        with suppress(ListenNotSupportedError, MCPError):
            while abilities is not None and abilities.list_changed:
                with suppress(SubscriptionLost):
                    async with client.listen(tools_list_changed=True) as changes:
                        task_status.started() if is_first else self._stale.set()
                        is_first = False
                        async for _ in changes:
                            self._stale.set()
                await anyio.sleep(_SECONDS_UNSETTLED)
        if is_first:
            task_status.started()
        else:  # listing it shows whether the server is still there
            self._stale.set()

    async def _follow(self, client: Client) -> None:
        assert self._connection is not None
        while True:
            self._stale.clear()
            self._connection.deadline = anyio.current_time() + SECONDS_TO_START
            listed = await list_all(client, self.entry.name) if client.server_capabilities.tools is not None else []
            self._connection.deadline = float("inf")
            if listed != self._listed:
                self.tools, self._listed = await in_daemon_thread(partial(self._tools_from, listed)), listed
            while not self._stale.is_set() or self._client is None:
                is_settled = await in_daemon_thread(partial(self._on_tools, self))
                self._client, self.problem, self.is_starting = client, "", False
                with anyio.move_on_after(None if is_settled else _SECONDS_UNSETTLED):
                    await self._stale.wait()
            await anyio.sleep(_SECONDS_BETWEEN_LISTS)

    def _tools_from(self, listed: list[dict[str, Any]]) -> list[Tool]:
        entry, tools = self.entry, []
        unchanged = {tool.name: tool for tool in self.tools}
        before = {definition["name"]: definition for definition in self._listed}
        for definition in listed:
            name = joined(entry.name, definition["name"])
            if before.get(definition["name"]) == definition and name in unchanged:
                tools.append(unchanged[name])
                continue
            send = partial(self._send, definition)
            handler = Foreign(send, source=entry.name, place=repr((entry.target, entry.args, str(entry.cwd))))
            description = definition.get("description") or definition.get("title") or ""
            options = options_from_hints(definition.get("annotations") or {})
            try:
                tools.append(Tool(name, description, definition["inputSchema"], handler, **options))
            except DefinitionError as error:
                log.warning("A tool of the MCP server %s is left out. %s", entry.name, error)
        return tools

    # Calls

    async def _send(self, definition: dict[str, Any], arguments: dict[str, Any], _: Context) -> Result:
        if self._pid != os.getpid():  # a forked process has no share in its parent's connection
            self.start()
        result = read_result(await self._loop.arun(self._call(definition, arguments)))
        if result.raw.get("isError"):
            raise Fault(result.text or "The tool failed, and did not say why.", result=result)
        return result

    async def _call(self, definition: dict[str, Any], arguments: dict[str, Any], *, again: bool = True) -> Any:
        client, name = await self._ready(), joined(self.entry.name, definition["name"])
        if definition not in self._listed:  # it came back from a restart as something else
            raise Fault(f"{name} did not run: its server has just changed it. Tell the user.")
        try:
            result = await client.call_tool(definition["name"], arguments)
        except (ConnectionClosedError, SessionNotFoundError) as error:
            is_unsent = isinstance(error, SessionNotFoundError) or isinstance(error.__cause__, _NEVER_SENT)
            if is_unsent and self._client is client:
                self._hang_up()
            if is_unsent and again:
                return await self._call(definition, arguments, again=False)
            if is_unsent:
                raise Fault(f"{name} did not run: its server cannot be reached.", retry=True) from None
            raise Fault(f"{name} gave no answer: connection lost.", "lost") from None
        except asyncio.CancelledError:  # perhaps a timeout, and a server that cannot list its tools either is restarted
            self._stale.set()
            raise
        except MCPError as error:
            raise _refusal(name, error, self.entry.placeholders.masked) from None
        return result.model_dump(by_alias=True, mode="json", exclude_unset=True)

    async def _ready(self) -> Client:
        """A call waits for a restart that is about to happen, and not for a server that stays down."""
        deadline = time.monotonic() + _SECONDS_FOR_A_RESTART
        while self._client is None:
            if self._is_stopping or time.monotonic() > deadline or self._back_at > time.monotonic() + 1:
                raise Fault(f"The call did not run: the server {self.entry.name} is not available.", retry=True)
            await asyncio.sleep(_SECONDS_BETWEEN_LOOKS)
        return self._client


_NEVER_SENT = (httpx2.ConnectError, httpx2.ConnectTimeout, httpx2.PoolTimeout)


def _client_for(line: Line, hear: MessageHandlerFnT) -> Client:
    return Client(
        line.opened(),
        client_info=types.Implementation(name="agent-reach", version=version("agent-reach-router")),
        message_handler=hear,
        middleware=[mending_lists],
        validate_tool_results=False,  # the tool has run, so the model should hear its result whatever the shape
        cache=None,
    )


def _refusal(name: str, error: MCPError, masked: Callable[[str], str]) -> Fault:
    said = shorten(masked(error.message), 2000)
    if error.code == types.INVALID_PARAMS:
        return Fault(f"{name} refused its arguments: {said}", "invalid")
    if error.code in (types.CONNECTION_CLOSED, types.PARSE_ERROR):
        return Fault(f"{name} gave no answer that could be read.", "lost")
    return Fault(f"{name} failed: {said}", "partial")


def _explain(error: BaseException) -> str:
    while isinstance(error, BaseExceptionGroup):
        error = error.exceptions[0]
    if isinstance(error, ConnectionClosedError) and error.__cause__ is None:
        return ""
    error = error.__cause__ or error
    return shorten(f"{type(error).__name__}: {error}".partition("\n")[0].rstrip(":. "), 300) + "."
