"""Gives each user a session of their own with one MCP server: started on demand, capped, and stopped when idle."""

import asyncio
import contextvars
import logging
import re
import time
from collections.abc import AsyncIterator, Callable, Collection
from contextlib import asynccontextmanager
from dataclasses import dataclass, field, replace
from typing import TYPE_CHECKING

from agent_reach.catalog.remote import RemoteToolError
from agent_reach.errors import StateError
from agent_reach.sources.mcp.config import McpServerConfig
from agent_reach.types.context import ConversationKey, KeyMatcher

if TYPE_CHECKING:
    from agent_reach.accounts.server import ServerAccounts
    from agent_reach.sources.mcp.connection import McpConnection, ToolList

log = logging.getLogger("agent_reach.sources")

SECONDS_BEFORE_EVICTION = 60.0

_POLL_INTERVAL = 0.02
_CHOOSES_A_BROWSER = re.compile(r"user.data.dir|endpoint|extension", re.IGNORECASE)

SESSION_LOST = (
    "{name} did not run: the session of its server in which the call was made has been lost, with whatever was open "
    "in it. Tell the user. Start again if it is still wanted."
)

required_session = contextvars.ContextVar("required_session", default=("", ""))
"""The name of a server, and the id of the only session of it in which the current task may send anything."""


@dataclass
class SessionPolicy:
    """How one `Reach` hands out the sessions of all its servers.

    `per_user` is set by the HTTP server. `accounts_at` returns the OAuth accounts at a server, if it can have any.
    `awaited` returns the owners whose calls to a server still wait. `before_start` is called before each session
    starts. Those two may block.
    """

    max_sessions: int
    idle_timeout: float
    per_user: bool = False
    elicits: bool = False  # servers are told that they may ask the user
    accounts_at: Callable[[McpServerConfig], "ServerAccounts | None"] = lambda _: None
    awaited: Callable[[str], Collection[ConversationKey]] = lambda _: ()
    before_start: Callable[[], None] = lambda: None

    def owner_of(self, config: McpServerConfig, key: ConversationKey) -> ConversationKey | None:
        """Return whose session serves this caller, or None for the server's main one, which also lists the tools."""
        return key.owner if self.per_user and not config.shared and any(key.owner) else None


@dataclass
class Session:
    """One owner's connection. `listed` holds the tools that the server offers in it."""

    connection: "McpConnection" = field(init=False)
    task: asyncio.Task[None] = field(init=False)
    listed: "ToolList" = field(default_factory=list)
    was_connected: bool = False
    in_use: int = 0
    used_at: float = field(default_factory=time.monotonic)


class SessionPool:
    """The users' sessions with one server. All methods run on the background loop.

    A session that ends is not reconnected, since what it held is gone. Its owner's next call starts a new one.
    """

    def __init__(self, config: McpServerConfig, policy: SessionPolicy, accounts: "ServerAccounts | None") -> None:
        self._accounts = accounts
        self._config = config
        self._policy = policy
        self._sessions: dict[ConversationKey, Session] = {}
        self._tasks: set[asyncio.Task[None]] = set()

    @property
    def size(self) -> int:
        """The number of sessions. Unlike the methods, this may be read on any thread."""
        return len(self._sessions)

    def get(self, owner: ConversationKey) -> Session | None:
        """Return an owner's session, if they have one."""
        return self._sessions.get(owner)

    @asynccontextmanager
    async def use(self, owner: ConversationKey, deadline: float) -> AsyncIterator[Session]:
        """Yield an owner's session once it is connected, has failed, or `deadline` is near. It is not idle meanwhile.

        Raises `RemoteToolError` if there is no room for a new session.
        """
        if (earlier := self.get(owner)) and earlier.was_connected and earlier.connection.client is None:
            self._drop(owner)
        if owner not in self._sessions:
            await asyncio.to_thread(self._policy.before_start)
        if owner not in self._sessions and len(self._sessions) >= self._policy.max_sessions:
            await self._make_room(owner)
        session = self._sessions.get(owner) or self._start(owner)
        session.in_use += 1
        try:
            give_up_at = deadline - 5 * _POLL_INTERVAL
            while not (session.connection.client or session.task.done()) and time.monotonic() < give_up_at:  # noqa: ASYNC110
                await asyncio.sleep(_POLL_INTERVAL)
            yield session
        finally:
            session.in_use -= 1
            session.used_at = time.monotonic()

    async def end(self, matches: KeyMatcher) -> None:
        """End the sessions of the matching owners, and wait until their processes have stopped."""
        if tasks := [self._drop(owner) for owner in list(self._sessions) if matches(owner)]:
            await asyncio.wait(tasks)

    async def close(self) -> None:
        """End all sessions, and wait also for those that were ending already."""
        await self.end(lambda _: True)
        if self._tasks:
            await asyncio.wait(self._tasks)

    def _start(self, owner: ConversationKey) -> Session:
        from agent_reach.sources.mcp.connection import McpConnection  # it needs the `mcp` extra

        session = Session()

        async def on_list(listed: "ToolList") -> bool:
            session.listed, session.was_connected = listed, True
            return True

        config = self._accounts.config_for(owner) if self._accounts else self._config
        session.connection = McpConnection(_with_own_profile(config), on_list, elicits=self._policy.elicits)
        # The task outlives this call, so it must not keep the caller's context variables.
        session.task = asyncio.create_task(self._run(owner, session), context=contextvars.Context())
        self._tasks.add(session.task)
        session.task.add_done_callback(self._tasks.discard)
        self._sessions[owner] = session
        return session

    async def _run(self, owner: ConversationKey, session: Session) -> None:
        watching = asyncio.create_task(self._end_when_idle(owner, session))
        problem = ""
        try:
            problem = await session.connection.run()
        finally:
            watching.cancel()
            if self._sessions.get(owner) is session:
                del self._sessions[owner]
                if problem:
                    log.warning("A user's session of the MCP server %s ended. %s", self._config.name, problem)

    async def _end_when_idle(self, owner: ConversationKey, session: Session) -> None:
        seconds = self._policy.idle_timeout
        while True:
            left = session.used_at + seconds - time.monotonic()
            await asyncio.sleep(left if left > 0 else seconds)
            if self._sessions.get(owner) is session and _is_idle(session, seconds):
                is_awaited = owner in await self._awaited()
                if not is_awaited and self._sessions.get(owner) is session and _is_idle(session, seconds):
                    self._drop(owner)

    async def _make_room(self, newcomer: ConversationKey) -> None:
        """End the session that has been idle longest. Callers with no user seldom come back, so theirs go first."""
        awaited = await self._awaited()
        if newcomer in self._sessions or len(self._sessions) < self._policy.max_sessions:
            return
        idle = [
            (bool(owner.user), session.used_at, owner)
            for owner, session in self._sessions.items()
            if owner not in awaited and _is_idle(session, SECONDS_BEFORE_EVICTION if owner.user else 0)
        ]
        if not idle:
            name = self._config.name
            log.warning("All sessions of the MCP server %s are in use. Raise max_sessions, or mark it shared.", name)
            raise RemoteToolError(f"It did not run: too many people are using {name}. Tell the user to try later.")
        self._drop(min(idle)[-1])

    async def _awaited(self) -> Collection[ConversationKey]:
        try:
            return await asyncio.to_thread(self._policy.awaited, self._config.name)
        except StateError:  # any of them may be
            return list(self._sessions)

    def _drop(self, owner: ConversationKey) -> asyncio.Task[None]:
        session = self._sessions.pop(owner)
        session.connection.disconnect()
        return session.task


def _with_own_profile(config: McpServerConfig) -> McpServerConfig:
    """By default all processes of Playwright's server use one profile on the disk, and so each other's cookies."""
    words = " ".join([config.target, *config.args, *config.env])
    if config.transport != "stdio" or "playwright" not in words.lower() or _CHOOSES_A_BROWSER.search(words):
        return config
    return replace(config, env={"PLAYWRIGHT_MCP_ISOLATED": "true", **config.env})


def _is_idle(session: Session, seconds: float) -> bool:
    return not session.in_use and time.monotonic() - session.used_at >= seconds
