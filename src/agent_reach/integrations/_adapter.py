"""What the framework adapters share: choosing the tools for one step of an agent, and guarding the calls it makes."""

import asyncio
from collections.abc import Callable, Coroutine, Iterable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Generic, NamedTuple, TypeVar

from agent_reach.catalog.definitions import full_definition, name_of
from agent_reach.catalog.json import as_text, unwrap_call_tool
from agent_reach.catalog.tool import wire_name
from agent_reach.engine import Engine
from agent_reach.guard.external_approvals import ApprovalToken, DryRun, ExternalApproval, approval_token
from agent_reach.guard.policies import may_need_approval
from agent_reach.reach import Reach
from agent_reach.routing.route_cache import Messages, UserRequest
from agent_reach.sources.framework_tools import FrameworkResult, FrameworkTool, RunTool, is_framework_tool
from agent_reach.types.call import Arguments, Call, CallRejected, Outcome, Status, change_note, is_failure
from agent_reach.types.context import Caller, Context
from agent_reach.types.references import Substituted, as_written

T = TypeVar("T")
R = TypeVar("R")
Function = dict[str, Any]

CALL_DIRECTLY = "{name} did not run: call it directly. If it is not among your tools now, it is not available."


class Approved(NamedTuple):
    """A person's approval, as a framework reports it.

    `identity` is what the framework knows the call by, and `asked` holds the model's own arguments. `is_edited` says
    that the person gave others.
    """

    identity: object
    asked: Arguments
    is_edited: bool = False


class AdapterResult(NamedTuple):
    """How a call ended. `text` is for the model, and `result` is set if a framework's tool has just run."""

    text: str
    failed: bool
    result: FrameworkResult | None

    @property
    def is_unchanged(self) -> bool:
        """Whether nothing was cut or added, so the framework can have the result just as its tool gave it."""
        return self.result is not None and (self.result.status == "paused" or self.text == as_text(self.result.text))


@dataclass(frozen=True)
class AdapterStep:
    """One step of a framework's agent: the user's request, and the tools that the framework has handed over."""

    engine: Engine
    request: UserRequest
    framework_tools: list[FrameworkTool]

    # Routing

    def routed_functions(self, also: Iterable[str] = ()) -> dict[str, Function]:
        """Return the `name`, `description` and `parameters` of each routed tool, by the framework's name for it.

        The tools named in `also` are included too, if the caller may use them.
        """
        engine = self.engine
        with engine.framework_tools.bind(self.framework_tools):
            definitions = {name_of(each): each for each in engine.route_cache.current(self.request).schemas()}
            for name in also:
                with suppress(CallRejected):
                    tool = engine.guard.lookup_tool(name, self.request.caller.context)
                    definition = full_definition(tool, returns=engine.config.code_mode)
                    definitions.setdefault(name_of(definition), definition)
        names = {name: name for name in definitions if self.owns(name)}
        names |= {wire_name(tool.name): tool.name for tool in self.framework_tools}
        return {
            names[key]: each["function"] | {"name": names[key]} for key, each in definitions.items() if key in names
        }

    def names(self) -> Iterator[str]:
        """Yield every name that a model might call a tool by, whether or not the caller may use the tool."""
        yield from (tool.name for tool in self.framework_tools)
        yield from map(wire_name, filter(self.owns, [*self.engine.catalog, *self.engine.catalog.built_in_names]))

    def owns(self, name: str) -> bool:
        """Whether this is one of the `Reach`'s own tools, or a built-in one."""
        tool = self.engine.catalog.get(name)
        return name in self.engine.catalog.built_in_names if tool is None else not is_framework_tool(tool)

    def start_new_turn(self) -> None:
        """Start a new turn, even if the request reads like an earlier one. For messages that have no ids."""
        self.engine.route_cache.start_new_turn(self.request)

    def unwrap(self, name: str, arguments: Any) -> tuple[str, Any]:
        """Return the call inside any `call_tool`, under the name that the framework knows the tool by."""
        name, arguments = unwrap_call_tool(name, arguments)
        if tool := self.engine.catalog.get(self.engine.guard.plain_name(name)):
            name = tool.name if is_framework_tool(tool) else wire_name(tool.name)
        return name, arguments

    def show(self, name: str) -> None:
        """Add a tool to the route for the rest of the turn, if the caller may use it."""
        engine = self.engine
        with engine.framework_tools.bind(self.framework_tools), suppress(CallRejected):
            engine.route_cache.add(self.request, engine.guard.lookup_tool(name, self.request.caller.context))

    # Approval

    def may_need_approval(self, name: str) -> bool:
        """Whether calls to some version of this tool may need approval."""
        return any(map(may_need_approval, self.engine.catalog.snapshot().versions(name)))

    async def dry_run(self, name: str, arguments: Arguments) -> DryRun:
        """Say whether the guard would pass a call, and whether it needs a person. Nothing is run."""
        with self.engine.framework_tools.bind(self.framework_tools, unwrap_call_tool(name, arguments)[0]):
            return await self.engine.external_approvals.dry_run(name, arguments, self.request.caller)

    async def why_invalid(self, name: str, arguments: object) -> str:
        """Return what is wrong with the arguments that an approver gave, or nothing. The tool's `check` is not run."""
        try:
            await self._validate(name, arguments)
        except CallRejected as rejection:
            return rejection.text if rejection.status is Status.INVALID else ""
        return ""

    def record_request(self, call_id: str, call: Call) -> None:
        """Record that the framework asks a person about the call that it knows by this id."""
        self.engine.external_approvals.record_request(self._key(call_id), call)

    def requested(self, call_ids: Iterable[str]) -> list[Call]:
        """Return those of these calls that a person was asked about."""
        return list(filter(None, map(self.engine.external_approvals.requested, map(self._key, call_ids))))

    async def record_denial(self, calls: Iterable[Call]) -> None:
        """Record that a person denied these calls."""
        await self._begin_turn()
        for call in calls:
            self.engine.external_approvals.record_denial(self.request.caller.conversation_key, call)

    # Calling

    async def call(
        self, name: str, arguments: Arguments, run: RunTool | None, approved: Approved | None = None
    ) -> AdapterResult:
        """Make a call through the engine. An exception that the tool raised for its framework is raised again.

        `run` is the code of a framework's tool. If a person has `approved` the call, `arguments` are those to run with.
        """
        engine = self.engine
        await self._begin_turn()
        # Earlier releases made the token from the arguments that ran, which differ if the approver changed them.
        tokens = {self._token(name, approved, each) for each in (approved.asked, arguments)} if approved else None
        approval, asked = None, None
        given: object = arguments
        if approved:
            with engine.framework_tools.bind(self.framework_tools, name):
                asked, given = await engine.external_approvals.as_shown(
                    name, approved.asked, given, self.request.caller
                )
            approval = await self._approval(name, approved, asked)
        with engine.framework_tools.bind(self.framework_tools, name, run) as scope:
            earlier = await engine.external_approvals.earlier_outcome(tokens) if tokens else None
            outcome = earlier or await engine.call(name, given, self.request.caller, approval)
            if scope.result and scope.result.status == "paused":
                await self._forget_paused_call(outcome, approval.token if approval else None)
        engine.route_cache.widen(self.request, outcome)
        if scope.result and scope.result.raised:
            raise scope.result.raised
        text = outcome.text
        was_stopped = not earlier and outcome.status is Status.REFUSED and not outcome.arguments
        if was_stopped and approved and approved.is_edited and isinstance(arguments, dict):
            if isinstance(given, Substituted) and isinstance(asked, dict):
                arguments = as_written(given, given.written, asked)
            text = f"{text}\n\n{change_note(arguments)}"
        return AdapterResult(text, is_failure(outcome), scope.result)

    def run_sync(self, work: Coroutine[Any, Any, T]) -> T:
        """Run a coroutine for a framework's sync API, and block until it ends."""
        return self.engine.loop.run(work)

    async def _approval(self, name: str, approved: Approved, asked: object) -> ExternalApproval:
        """The token is made from the model's arguments, so that it is the same whatever the approver changes."""
        token = self._token(name, approved, approved.asked)
        if not approved.is_edited:
            return ExternalApproval(token)
        try:
            return ExternalApproval(token, await self._validate(name, asked))
        except CallRejected:  # a tool's own approval flag asks even about arguments that are not valid
            return ExternalApproval(token, dict(asked) if isinstance(asked, dict) else {})

    def _token(self, name: str, approved: Approved, arguments: Arguments) -> ApprovalToken:
        return approval_token(*self._key(approved.identity), name, arguments)

    async def _validate(self, name: str, arguments: object) -> dict[str, Any]:
        guard, caller = self.engine.guard, self.request.caller
        with self.engine.framework_tools.bind(self.framework_tools, name):
            return await guard.validate_without_import(guard.lookup_tool(name, caller.context), arguments, caller)

    async def _forget_paused_call(self, outcome: Outcome, token: ApprovalToken | None) -> None:
        """Let a call that paused its run be made again on resume, without counting as a failure or a repeat."""
        guard = self.engine.guard
        caller = self.request.caller
        call = Call(guard.lookup_tool(outcome.name, caller.context), dict(outcome.arguments), caller)
        guard.loops.reset(caller.conversation_key, call.tool.key, call.digest)
        if token:
            await self.engine.external_approvals.release(token)

    async def _begin_turn(self) -> None:
        """Route the request if this process has not yet, as when a run resumes in another process."""
        if not self.engine.route_cache.has(self.request):
            with self.engine.framework_tools.bind(self.framework_tools):
                await asyncio.to_thread(self.engine.route_cache.current, self.request, is_resumed=True)

    def _key(self, call_id: T) -> tuple[str | T, ...]:
        """Stored tokens are made from this, so a caller with no tenant must keep the same key."""
        caller = self.request.caller
        return (*filter(None, [caller.tenant]), caller.user, self.request.text, call_id)


@dataclass(frozen=True)
class AdapterConfig(Generic[R]):
    """A `Reach`, and the application's functions that find the caller of a run. `R` is the framework's run type."""

    reach: Reach
    context: Callable[[R], Context | None] | None
    conversation: Callable[[R], str | None] | None

    def __post_init__(self) -> None:
        if not isinstance(self.reach, Reach):
            raise TypeError(f"reach must be a Reach, not {type(self.reach).__name__}.")
        for name, given in {"context": self.context, "conversation": self.conversation}.items():
            if given is not None and not callable(given):
                raise TypeError(f"{name} must be a function that is given the run, not {type(given).__name__}.")

    def expect(self, names: Iterable[str]) -> None:
        """Let `add_overrides` name these tools before a run has brought them to the catalogue."""
        for name in names:
            self.reach.engine.catalog.expect(name)

    def step(
        self,
        run: R,
        messages: Messages,
        framework_tools: list[FrameworkTool],
        *,
        run_context: object,
        conversation: str,
    ) -> AdapterStep:
        """Return the step for the last user request in `messages`.

        Where the application gave no function, the caller is `run_context` if that is a `Context`, and the conversation
        is `conversation`.
        """
        default = run_context if isinstance(run_context, Context) else None
        context = self.context(run) if self.context else default
        explicit_conversation = self.conversation(run) if self.conversation else None
        caller = Caller.of(context, explicit_conversation or conversation)
        request = UserRequest.last_in(messages, caller, explicit_conversation)
        return AdapterStep(self.reach.engine, request, framework_tools)
