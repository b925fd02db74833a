"""`Reach` is the public face of the engine. It documents each operation, and has no logic of its own."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from types import EllipsisType
from typing import Any, Self, TypeVar, Unpack, overload

from agent_reach.catalog.options import NamedToolOptions, Overrides
from agent_reach.catalog.registry import default_registry
from agent_reach.catalog.tool import Tool
from agent_reach.config import ReachConfig
from agent_reach.engine import Engine
from agent_reach.guard.approvals import CallDenial
from agent_reach.guard.pins import Change
from agent_reach.hooks import EventCallback, Middleware
from agent_reach.routing.history import History
from agent_reach.routing.route import Match, Route
from agent_reach.sources.openapi.options import ApiOptions
from agent_reach.sources.register import as_tool, definition_key
from agent_reach.state.events.stats import Moment, Stats, Window
from agent_reach.state.events.writer import EventKind
from agent_reach.state.records import Example
from agent_reach.text import encodable
from agent_reach.types.approval import Approval
from agent_reach.types.call import Arguments, Outcome
from agent_reach.types.context import Caller, Context, ConversationKey, Owners

Source = Tool | Callable[..., Any]
M = TypeVar("M", bound=Middleware)
C = TypeVar("C", bound=EventCallback)


class Reach:
    """Shows a model the tools that fit, checks each call and runs it.

    One `Reach` serves a whole application, from any thread or event loop. Close it when you are done, or use it in a
    `with` or `async with` block. A method that may wait has an async version whose name begins with `a`.

    Args:
        config: The settings. By default they come from `REACH_*` variables and `reach.toml`.
        tools: Functions, `Tool`s, and paths or URLs that `load` can read. If this is left out, the `Reach` has every
            function that is decorated with `register`.

    Raises:
        DefinitionError: A tool, or a file of tools, cannot be used as written.
    """

    def __init__(
        self, config: ReachConfig | None = None, tools: Iterable[Source | str | os.PathLike[str]] | None = None
    ) -> None:
        if not isinstance(config, ReachConfig | None):
            raise TypeError(f"config must be a ReachConfig, not {type(config).__name__}. Tools go in tools=[...].")
        self.config: ReachConfig = config or ReachConfig()
        """The settings in use. They cannot be changed."""
        self.engine = Engine(self.config, default_registry if tools is None else None)
        """For this package's own use. It is no part of the public API, and may change in any release."""
        try:
            for source in [tools] if isinstance(tools, str | os.PathLike) else tools or ():
                if isinstance(source, str | os.PathLike):
                    self.engine.loader.load(source, {}, wait=False)  # so that all MCP servers start side by side
                else:
                    self.add(source)
            self.engine.servers.wait()
        except BaseException:
            self.close()
            raise

    # Routing and calling

    def route(
        self,
        query: str,
        *,
        context: Context | None = None,
        conversation: str | None = None,
        history: History | None = None,
    ) -> Route:
        """Choose the tools to show a model for a request.

        The first route loads the encoder, and on a new machine downloads it (470 MB by default). Later routes take
        milliseconds.

        Args:
            query: The user's request. Of a longer one, the first and last 4,000 characters are read.
            context: The caller. Only tools that they may use are shown.
            conversation: The conversation's id. With it, the route starts a new turn, and a follow-up is read in the
                light of the earlier turns.
            history: The earlier requests as text, or the messages so far, if you keep the conversation yourself.
        """
        return self.engine.router.route(query, Caller.of(context, conversation), history)

    def search(self, query: str, k: int = 5, *, context: Context | None = None) -> list[Match]:
        """Return the `k` best matches among the tools that the caller may use, however poor they are."""
        return self.engine.router.search(query, k, Caller.of(context, None).context)

    def call(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        context: Context | None = None,
        conversation: str | None = None,
        idempotency_key: str | None = None,
    ) -> Outcome:
        """Check a call and run it. A failure is returned as an `Outcome`, not raised.

        A high-risk call does not run yet: it ends as `needs_approval`, with an `id` for `approve` or `deny`. A call
        with side effects that times out ends as `unknown`, since it may have happened.

        Args:
            name: The tool's name, or `name@version`.
            arguments: A dict, or the JSON text that the model wrote.
            context: The caller, whose scopes are checked and whom the tool can receive.
            conversation: The conversation's id. Within one turn of it, the same write is refused a second time.
                Without it, two equal calls are two orders.
            idempotency_key: Up to 255 characters that mark all your tries at this call. A later try by the same user
                runs nothing, and returns the first call's present outcome, waiting for it if it is still running.

        Raises:
            IdempotencyError: The key has been used for a different call.
            StateError: A key was given, and the state cannot say whether it has been used. Try again with the same key.
        """
        work = self.acall(name, arguments, context=context, conversation=conversation, idempotency_key=idempotency_key)
        return self.engine.loop.run(work)

    # Approval

    def pending(self, *, user: str | None = None, tenant: str | None = None) -> list[Outcome]:
        """Return the calls that wait for a person, oldest first.

        A call with the status `needs_approval` waits for `approve` or `deny`. Any other waits for `resolve`, because
        its caller was told that the outcome is unknown.

        Args:
            user: Only this user's calls. By default, everyone's.
            tenant: Only this tenant's calls. By default, those of all tenants and of none.
        """
        return [record.outcome for record in self.engine.ledger.pending(_as_id(user), _as_id(tenant))]

    def approve(self, id: str, *, by: str | None = None, always: bool = False, arguments: Arguments = None) -> Outcome:
        """Run a call that waits for approval, in this process, and return its outcome.

        The first decision stands, so approving again returns the first outcome and runs nothing. If the call cannot
        run now, as when its tool is down, the outcome says why and the call goes on waiting. Only an `idempotent` call
        that was interrupted runs again when it is approved again.

        Args:
            id: The `id` of the outcome that needed approval. An unknown id gives an `invalid` outcome.
            by: Who decided, for the record. It is not checked: your application must decide who may approve.
            always: Also let this tool run without approval from now on, for every user of the call's tenant, until
                its definition changes. This never overrides a `needs_approval` function.
            arguments: All the arguments to run the call with, in place of those that were asked for. The model is told
                of the change. If they are not valid, the outcome is `invalid` and the call goes on waiting.
        """
        return self.engine.loop.run(self.aapprove(id, by=by, always=always, arguments=arguments))

    def deny(self, id: str, reason: str = "", *, by: str | None = None) -> Outcome:
        """Refuse a call that waits for approval. If it has been decided already, return what that led to.

        Args:
            id: The `id` of the outcome that needed approval.
            reason: Why not. The model reads this.
            by: Who decided, for the record.
        """
        return self.engine.loop.run(self.adeny(id, reason, by=by))

    def resolve(self, id: str, *, happened: bool, by: str | None = None) -> Outcome:
        """Record what a person found out about a call whose outcome is unknown. Until then, the same call is refused.

        Args:
            id: The `id` of the `unknown` outcome.
            happened: Whether the side effect took place. Check first: after `False`, the call may be made again. After
                `True`, the next equal call is refused once, so that the model learns that it was done.
            by: Who checked, for the record.
        """
        return self.engine.loop.run(self.aresolve(id, happened=happened, by=by))

    # Jobs

    def task(self, id: str, *, context: Context | None = None, conversation: str | None = None) -> Outcome:
        """Return how a background job stands: `started` with its progress, or how it ended.

        It also takes the id of a call that waited for approval. If you give a `context` or a `conversation`, the job
        must be that caller's. Another's job, like an unknown id, gives an `invalid` outcome.
        """
        return self.engine.jobs.get(str(id), _conversation_key(context, conversation))

    def cancel(self, id: str, *, context: Context | None = None, conversation: str | None = None) -> Outcome:
        """Stop a background job, in whichever process it runs, and wait up to 5 seconds to say how it ended.

        A sync tool stops only if it checks `Context.cancelled`. The other arguments are those of `task`.
        """
        return self.engine.loop.run(self.acancel(id, context=context, conversation=conversation))

    # Hooks

    def use(self, middleware: M) -> M:
        """Wrap every execution of a tool in `middleware`, and return it, so that `use` works as a decorator.

        A middleware is `async def middleware(call, proceed) -> Outcome`, where `call` is a `MiddlewareCall`.
        `await proceed()` runs the rest and returns the outcome. It may be called at most once. The middleware that was
        added first is the outermost.

        Middleware runs in the process that runs the tool, so add it in each process that approves calls or runs jobs.
        The `reach` command uses the middleware of a variable named `reach` in a Python file of tools.

        Once a tool with side effects has run, a middleware can change its outcome's text and value, but not its status.
        """
        self.engine.middleware.add(middleware)
        return middleware

    @overload
    def on(self, kind: EventKind) -> Callable[[C], C]: ...

    @overload
    def on(self, kind: EventKind, callback: EventCallback) -> None: ...

    def on(self, kind: EventKind, callback: EventCallback | EllipsisType = ...) -> Callable[[C], C] | None:
        """Call `callback` with each `Event` of this kind in this `Reach`. Without one, return a decorator for it.

        Listen to `approval` with the status `waiting` for a call that waits, to `job` with any status but `started` for
        a job that has ended, and to `unknown` for a call whose outcome is unknown.

        The callback may be sync or async. It runs on a thread of its own, one event at a time, so a slow or failing
        callback harms no call. Delivery is not guaranteed: a callback that falls 10,000 events behind misses new ones,
        and a crash loses those that wait. The setting `webhooks` has neither limit.

        Raises:
            ConfigError: There is no such kind of event.
        """
        if callback is ...:
            return self.engine.callbacks.decorator(kind)
        self.engine.callbacks.add(kind, callback)
        return None

    # The catalogue

    @property
    def tools(self) -> Mapping[str, Tool]:
        """The newest version of each tool, by name. Look up `name@1.2` for another version."""
        return self.engine.catalog

    def add(self, function_or_tool: Source, **options: Unpack[NamedToolOptions]) -> Tool:
        """Add a function or a `Tool` to this `Reach` alone, and return the tool. `options` are those of `register`.

        Raises:
            DefinitionError: The function cannot be a tool, an option is wrong, or the name is taken.
        """
        tool = as_tool(function_or_tool, options)
        self.engine.catalog.own.add(tool, definition_key(function_or_tool))
        return tool

    def load(self, path: str | os.PathLike[str], **options: Unpack[ApiOptions]) -> list[Tool]:
        """Add the tools of a file, and return them. Loading the same file again replaces them.

        A Python file is run, and the servers in an MCP configuration are started, so load only files that you trust.

        Args:
            path: A Python, JSON, YAML or Toolspec file, an MCP configuration, or an OpenAPI document or its URL.
            **options: For an OpenAPI document only, such as its `base_url` and credentials.

        Raises:
            DefinitionError: The file cannot be read, or a tool in it cannot be used.
        """
        return self.engine.loader.load(path, options)

    def add_overrides(self, tool_name: str, **options: Unpack[Overrides]) -> None:
        """Change a tool's options, description or handler, for this `Reach` alone.

        Raises:
            DefinitionError: There is no such tool, or an option is wrong.
        """
        self.engine.catalog.override(tool_name, options)

    def changes(self) -> list[Change]:
        """Return the MCP tools that cannot be used until you `accept` how their server has changed them."""
        return self.engine.pins.changes()

    def accept(self, id: str, *, by: str | None = None) -> bool:
        """Accept the `Change` with this id. Return False if the server no longer offers that definition."""
        return self.engine.accept_change(id, by)

    # Learning and figures

    def learn(self, query: str, tool_name: str, *, context: Context | None = None) -> None:
        """Teach routing that a tool serves a request. With the setting `learning="off"`, this does nothing.

        Args:
            query: The request, of up to 2,000 characters. It is stored as it is.
            tool_name: The tool that serves it.
            context: With a user, the example counts as that user's. With only a tenant, it applies to that tenant.
                With neither, it applies to everyone.

        Raises:
            DefinitionError: There is no such tool, or the request is empty or too long.
        """
        self.engine.learner.teach(query, tool_name, Caller.of(context, None).conversation_key)

    def learned(
        self,
        tool_name: str | None = None,
        *,
        user: str | None = None,
        query: str | None = None,
        tenant: str | None = None,
    ) -> list[Example]:
        """Return the examples that routing has learned. A filter that is left out matches all."""
        return self.engine.learner.learned(tool_name, user, query, _as_id(tenant))

    def forget(
        self,
        tool_name: str | None = None,
        *,
        user: str | None = None,
        query: str | None = None,
        tenant: str | None = None,
    ) -> int:
        """Remove the examples that `learned` would return, and return their number. With no filter, that is all."""
        return self.engine.learner.forget(tool_name, user, query, _as_id(tenant))

    def stats(self, since: Moment = "24h", until: Moment | None = None, *, tenant: str | None = None) -> Stats:
        """Return the figures of a period, and the requests that routing missed in it.

        Args:
            since: The start: a `datetime` or an ISO date, or a span back from now, such as `"90m"`, `"7d"`, a
                `timedelta` or a number of seconds.
            until: The end, in the same forms. By default, now.
            tenant: Count only this tenant's requests and calls. By default, everyone's.
        """
        from agent_reach.state.events.reader import StatsReader  # and with it NumPy

        return StatsReader(self.engine.state, _as_id(tenant)).stats(Window.of(since, until))

    # Erasure

    def erase(self, *, user: str | None = None, tenant: str | None = None, conversation: str | None = None) -> None:
        """Remove what is stored of a user, a tenant or a conversation. This cannot be undone.

        Their waiting calls are withdrawn, and their jobs are cancelled. Of a call that could otherwise be repeated, the
        ledger keeps the owner, the tool, the status and a hash of the arguments.

        Args:
            user: Only this user's. By default, every user's.
            tenant: The tenant. If it is left out, nothing of any tenant is erased, but only what has no tenant.
            conversation: Only the conversations with this id. By default, all of them.

        Raises:
            ValueError: No argument was given.
        """
        if not (_as_id(user) or _as_id(tenant) or _as_id(conversation)):
            raise ValueError("Say what to erase: a user, a tenant or a conversation.")
        self.engine.state.erase(Owners(_as_id(tenant) or "", _as_id(user), _as_id(conversation)))

    # Async versions

    async def aroute(
        self,
        query: str,
        *,
        context: Context | None = None,
        conversation: str | None = None,
        history: History | None = None,
    ) -> Route:
        """Choose the tools for a request, as `route` does, in a worker thread."""
        return await asyncio.to_thread(self.route, query, context=context, conversation=conversation, history=history)

    async def asearch(self, query: str, k: int = 5, *, context: Context | None = None) -> list[Match]:
        """Return the best matches, as `search` does, in a worker thread."""
        return await asyncio.to_thread(self.search, query, k, context=context)

    async def acall(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        context: Context | None = None,
        conversation: str | None = None,
        idempotency_key: str | None = None,
    ) -> Outcome:
        """Check a call and run it, as `call` does. Cancelling a write while it runs leaves its outcome `unknown`."""
        caller = Caller.of(context, conversation)
        if idempotency_key is not None:
            return await self.engine.call_once(name, arguments, caller, idempotency_key)
        return await self.engine.call(name, arguments, caller)

    async def apending(self, *, user: str | None = None, tenant: str | None = None) -> list[Outcome]:
        """Return the calls that wait for a person, as `pending` does."""
        return await asyncio.to_thread(self.pending, user=user, tenant=tenant)

    async def aapprove(
        self, id: str, *, by: str | None = None, always: bool = False, arguments: Arguments = None
    ) -> Outcome:
        """Run a call that waits for approval, as `approve` does."""
        return await self.engine.approve(id, Approval(by, arguments, always))

    async def adeny(self, id: str, reason: str = "", *, by: str | None = None) -> Outcome:
        """Refuse a call that waits for approval, as `deny` does."""
        return await self.engine.deny(id, CallDenial.by_person(by, reason))

    async def aresolve(self, id: str, *, happened: bool, by: str | None = None) -> Outcome:
        """Record whether a call with an unknown outcome happened, as `resolve` does."""
        return await self.engine.resolve(id, by, happened=happened)

    async def atask(self, id: str, *, context: Context | None = None, conversation: str | None = None) -> Outcome:
        """Return how a background job stands, as `task` does."""
        return await asyncio.to_thread(self.task, id, context=context, conversation=conversation)

    async def acancel(self, id: str, *, context: Context | None = None, conversation: str | None = None) -> Outcome:
        """Stop a background job, as `cancel` does."""
        return await self.engine.jobs.cancel(str(id), _conversation_key(context, conversation))

    async def astats(self, since: Moment = "24h", until: Moment | None = None, *, tenant: str | None = None) -> Stats:
        """Return the figures of a period, as `stats` does."""
        return await asyncio.to_thread(self.stats, since, until, tenant=tenant)

    async def aerase(
        self, *, user: str | None = None, tenant: str | None = None, conversation: str | None = None
    ) -> None:
        """Remove what is stored of a user, a tenant or a conversation, as `erase` does."""
        await asyncio.to_thread(self.erase, user=user, tenant=tenant, conversation=conversation)

    # Lifetime

    def close(self) -> None:
        """Stop MCP servers, interrupt the jobs that still run in this process, and close the state.

        A state in memory is then gone, with the approvals that wait in it. Callbacks get up to 5 seconds to hear their
        last events, and the webhooks that are due get as long to be sent.
        """
        self.engine.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)


def _as_id(value: object) -> str | None:
    """An application's ids may be numbers or UUIDs."""
    return None if value is None else encodable(str(value))


def _conversation_key(context: Context | None, conversation: str | None) -> ConversationKey | None:
    """None if no caller is named, which means the application itself."""
    return None if context is None and conversation is None else Caller.of(context, conversation).conversation_key
