"""`Reach` joins the parts: route, guard, execute, shape."""

import asyncio
import os
from collections.abc import Callable, Iterable, Mapping
from typing import TYPE_CHECKING, Any, Self, Unpack

from agent_reach.background import BackgroundLoop
from agent_reach.builtins import built_in_tools
from agent_reach.catalog.call import Call, Work
from agent_reach.catalog.context import Caller, Context, Owner
from agent_reach.catalog.options import NamedToolOptions, Overrides
from agent_reach.catalog.outcome import Outcome, Status, Stop
from agent_reach.catalog.registry import Catalog, default_registry
from agent_reach.catalog.relay import unwrapped
from agent_reach.catalog.tokens import count_tokens
from agent_reach.catalog.tool import Tool
from agent_reach.config import ReachConfig
from agent_reach.execution.executor import Executor
from agent_reach.execution.jobs import Jobs
from agent_reach.execution.recording import Recorder
from agent_reach.execution.reporting import Report
from agent_reach.execution.shaping import Shaper
from agent_reach.following import Followed
from agent_reach.guard.approvals import Approvals
from agent_reach.guard.guard import Guard
from agent_reach.guard.ledger import Ledger
from agent_reach.guard.pins import Change, Pins
from agent_reach.guard.questions import Questions
from agent_reach.guard.receipts import Receipt, Receipts
from agent_reach.loading import Loader
from agent_reach.routing.history import History
from agent_reach.routing.learning import Learner
from agent_reach.routing.route import Match, Route
from agent_reach.routing.route_cache import RouteCache
from agent_reach.routing.router import Router
from agent_reach.sources.guests import Guests
from agent_reach.sources.openapi.options import ApiOptions
from agent_reach.sources.register import as_tool, origin_of
from agent_reach.state.events.stats import Stats
from agent_reach.state.events.window import Moment, Window
from agent_reach.state.example import Example
from agent_reach.state.state import State

if TYPE_CHECKING:
    from agent_reach.execution.worker import Worker

Source = Tool | Callable[..., Any]
Arguments = Mapping[str, Any] | str | None


class Reach:
    """Shows a model the tools that fit, checks each call and runs it. One serves a whole application.

    It sees every `@register`ed tool, unless `tools` gives it its own: functions, `Tool`s or files.
    """

    def __init__(
        self, config: ReachConfig | None = None, tools: Iterable[Source | str | os.PathLike[str]] | None = None
    ) -> None:
        if not isinstance(config, ReachConfig | None):
            raise TypeError(f"config must be a ReachConfig, not {type(config).__name__}. Tools go in tools=[...].")
        self.config = config = config or ReachConfig()
        count = config.token_counter or count_tokens
        built_ins: dict[str, Tool] = {}
        self._catalog = Catalog(default_registry if tools is None else None, config.overrides)
        self._state = State(config)
        self._loop = BackgroundLoop()
        self._executor = Executor(config, self._state)
        self._shaper = Shaper(config, self._state, count)
        self._router = Router(config, self._catalog, built_ins, self._state, count, self._executor.is_down)
        self._pins = Pins(self._state)
        self._servers = Followed(self._catalog, self._pins, self._loop, config.server_wait)
        self._guard = Guard(
            config, self._catalog, built_ins, self._state, self._executor.is_down, self._servers.account_for
        )
        self._recorder = Recorder(self._state, self._run)
        self._jobs = Jobs(self._state, self._recorder, self._loop, config.max_jobs)
        self._ledger = Ledger(self._state, self._guard.repeats, self._run_claimed)
        self._approvals = Approvals(
            self._state, self._guard, self._ledger, config.approval_expiry, self._executor.obstacle
        )
        self._learner = Learner(config, self._catalog, self._state)
        built_ins |= built_in_tools(self._router, self._shaper, self._jobs)
        # For other frameworks. They are kept here, since an application may build its agent anew for each request.
        self._guests = Guests(self._catalog)
        self._routes = RouteCache(self._router, self._state.turns)
        self._questions = Questions(self._state, self._guard)
        self._receipts = Receipts(self._state, self._guard.repeats, self._ledger, self._approvals.ending)
        self._loader = Loader(self._catalog, self._servers, self._loop, self._approvals.command.files)
        try:
            for source in [tools] if isinstance(tools, str | os.PathLike) else tools or ():
                self._loader.load(source, {}, wait=False) if isinstance(source, str | os.PathLike) else self.add(source)
            self._servers.wait()
        except BaseException:
            self.close()
            raise

    # The way through

    def route(
        self,
        query: str,
        *,
        context: Context | None = None,
        conversation: str | None = None,
        history: History | None = None,
    ) -> Route:
        """The tools to show for a request. With `conversation`, this starts a new turn of it.

        A follow-up is read in the light of that conversation, or of `history`: the earlier requests
        as text, or the messages so far.
        """
        return self._router.route(query, Caller.of(context, conversation), history)

    async def acall(
        self,
        name: str,
        arguments: Arguments = None,
        *,
        context: Context | None = None,
        conversation: str | None = None,
        _receipt: Receipt | None = None,
    ) -> Outcome:
        """Check a call and run it. `arguments` is a dict or the model's raw text. A failure is returned, not raised."""
        caller = Caller.of(context, conversation)
        if name == "call_tool":
            self._router.note_model_calls(caller.owner)
        name, arguments = unwrapped(name, arguments)
        try:
            call = await self._guard.admit(name, arguments, caller)
            self._router.telemetry.used(call)
            if _receipt and call.tool.has_side_effects:  # a person has agreed, in another framework
                outcome = await self._receipts.run(call, _receipt)
            elif call.tool.risk == "high" and (parked := await self._approvals.park(call)):
                return parked
            elif call.tool.has_side_effects or call.tool.asynchronous:
                outcome = await self._ledger.run(call)
            else:
                outcome, _ = await self._run(call)
        except Stop as stop:
            return self._guard.refusal(name, arguments, caller, stop)
        if outcome.status in (Status.OK, Status.STARTED) and (example := self._learner.example_from(call)):
            await asyncio.to_thread(self._learner.remember, example)
        return outcome

    async def _run_claimed(self, call_id: str, call: Call) -> Outcome:
        return await (self._jobs.start if call.tool.asynchronous else self._recorder.run)(call_id, call)

    async def _run(self, call: Call) -> tuple[Outcome, Work | None]:
        with Report(self._state.journal, call) as report:
            ending = report.ended(await self._executor.run(call))
            report.outcome = outcome = await self._shaper.shape(call, ending)
        self._guard.repeats.note(call, outcome, retries_spent=ending.transient, in_doubt=ending.in_doubt)
        return outcome, ending.late

    # The catalogue

    @property
    def tools(self) -> Mapping[str, Tool]:
        """The newest version of each tool, by name. `name@1.2` reaches another."""
        return self._catalog

    def add(self, function_or_tool: Source, **options: Unpack[NamedToolOptions]) -> Tool:
        tool = as_tool(function_or_tool, options)
        self._catalog.own.add(tool, origin_of(function_or_tool))
        return tool

    def load(self, path: str | os.PathLike[str], **options: Unpack[ApiOptions]) -> list[Tool]:
        """Add the tools of a file, of the MCP servers that it lists, or of an OpenAPI document, which may be a URL.

        Loading it again replaces them. `options` are for an OpenAPI document.
        """
        return self._loader.load(path, options)

    def changes(self) -> list[Change]:
        """The MCP tools that are held because their server has changed them."""
        return self._pins.changes()

    def accept(self, id: str, *, by: str | None = None) -> bool:
        """Let a held tool be used as it now is. False if that change is no longer on offer."""
        if is_accepted := self._pins.accept(id, by):
            self._servers.look_again()
        return is_accepted

    def add_overrides(self, tool_name: str, **options: Unpack[Overrides]) -> None:
        """Change a tool's options, for this `Reach` alone."""
        self._catalog.override(tool_name, options)

    def search(self, query: str, k: int = 5, *, context: Context | None = None) -> list[Match]:
        """The best `k` of the tools that the caller may use, however poor they are."""
        return self._router.search(query, k, Caller.of(context, None).context)

    # Learning

    def learn(self, query: str, tool_name: str, *, context: Context | None = None) -> None:
        """Remember that this tool serves this request: for everyone, or, given a user's context, as their word."""
        self._learner.teach(query, tool_name, Caller.of(context, None).owner.user)

    def learned(
        self, tool_name: str | None = None, *, user: str | None = None, query: str | None = None
    ) -> list[Example]:
        return self._learner.learned(tool_name, user, query)

    def forget(self, tool_name: str | None = None, *, user: str | None = None, query: str | None = None) -> int:
        """Remove the examples that `learned` would list, and return how many they were."""
        return self._learner.forget(tool_name, user, query)

    # Health

    def stats(self, since: Moment = "24h", until: Moment | None = None) -> Stats:
        """The figures of a time, and its missed requests. A span such as "7d", or seconds, counts back from now."""
        from agent_reach.state.events.health import Health  # and with it NumPy

        return Health(self._state).stats(Window.of(since, until))

    # Approval

    async def aapprove(self, id: str, *, by: str | None = None, always: bool = False) -> Outcome:
        """Run a call that was waiting. Approving it again returns the first outcome.

        With `always`, its tool needs no approval from now on, until its definition changes.
        """
        return await self._approvals.approve(id, by, always=always)

    async def adeny(self, id: str, reason: str = "", *, by: str | None = None) -> Outcome:
        """Refuse a call that was waiting. The model reads `reason`."""
        return await self._approvals.deny(id, reason, by)

    async def aresolve(self, id: str, *, happened: bool, by: str | None = None) -> Outcome:
        """Settle a call whose outcome is unknown, once a person has checked."""
        await self._ledger.resolve(id, by, happened=happened)
        return await self._approvals.look(id)

    # Jobs

    def task(self, id: str, *, context: Context | None = None, conversation: str | None = None) -> Outcome:
        """How a job stands: `started`, with its progress, or how it ended. Given a caller, it must be theirs."""
        return self._jobs.look(str(id), _asker(context, conversation))

    async def acancel(self, id: str, *, context: Context | None = None, conversation: str | None = None) -> Outcome:
        """Stop a job, in whichever process it runs, and say how it ended."""
        return await self._jobs.cancel(str(id), _asker(context, conversation))

    def _worker(self) -> "Worker":
        from agent_reach.execution.worker import Worker

        return Worker(self.config, self._state, self._jobs, self._approvals.readmit)

    # Twins

    async def astats(self, since: Moment = "24h", until: Moment | None = None) -> Stats:
        return await asyncio.to_thread(self.stats, since, until)

    async def atask(self, id: str, *, context: Context | None = None, conversation: str | None = None) -> Outcome:
        return await asyncio.to_thread(self.task, id, context=context, conversation=conversation)

    def cancel(self, id: str, *, context: Context | None = None, conversation: str | None = None) -> Outcome:
        return self._loop.run(self.acancel(id, context=context, conversation=conversation))

    async def aroute(
        self,
        query: str,
        *,
        context: Context | None = None,
        conversation: str | None = None,
        history: History | None = None,
    ) -> Route:
        return await asyncio.to_thread(self.route, query, context=context, conversation=conversation, history=history)

    async def asearch(self, query: str, k: int = 5, *, context: Context | None = None) -> list[Match]:
        return await asyncio.to_thread(self.search, query, k, context=context)

    def call(
        self, name: str, arguments: Arguments = None, *, context: Context | None = None, conversation: str | None = None
    ) -> Outcome:
        return self._loop.run(self.acall(name, arguments, context=context, conversation=conversation))

    def approve(self, id: str, *, by: str | None = None, always: bool = False) -> Outcome:
        return self._loop.run(self.aapprove(id, by=by, always=always))

    def deny(self, id: str, reason: str = "", *, by: str | None = None) -> Outcome:
        return self._loop.run(self.adeny(id, reason, by=by))

    def resolve(self, id: str, *, happened: bool, by: str | None = None) -> Outcome:
        return self._loop.run(self.aresolve(id, happened=happened, by=by))

    # Lifetime

    def close(self) -> None:
        """Interrupt the jobs that still run, stop MCP servers, and close the state. One in memory is then gone."""
        self._loader.close()
        self._loop.close()
        self._router.close()
        self._state.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)


def _asker(context: Context | None, conversation: str | None) -> Owner | None:
    return None if context is None and conversation is None else Caller.of(context, conversation).owner
