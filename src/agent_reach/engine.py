"""The engine wires the parts together, and holds the one pipeline that every call takes.

    request ─▶ route ─▶ model ─▶ guard ─▶ approve ─▶ claim ─▶ middleware ─▶ execute ─▶ shape ─▶ model …

A new call enters at `call`. A call that waited for a person goes on at `approve`. Both are claimed in `_claim_and_run`,
and every tool runs in `execute`: at once, or for a job when a job pool or a worker gets to it. A program only
makes further calls, each of which enters at `call`.
"""

from dataclasses import replace
from functools import partial

from agent_reach.accounts.manager import Accounts
from agent_reach.background import BackgroundLoop
from agent_reach.builtins import built_in_tools
from agent_reach.catalog.json import as_data, unwrap_call_tool
from agent_reach.catalog.registry import BUILT_IN_NAMES, Catalog, Registry
from agent_reach.catalog.tool import Tool
from agent_reach.config import ReachConfig
from agent_reach.execution.executor import Executor
from agent_reach.execution.jobs import JobManager
from agent_reach.execution.ledger import ClaimFunction, Ledger
from agent_reach.execution.results import ResultShaper
from agent_reach.guard.approvals import Approvals, CallDenial
from agent_reach.guard.external_approvals import ExternalApproval, ExternalApprovals
from agent_reach.guard.guard import Guard
from agent_reach.guard.pins import PinChecker
from agent_reach.handovers import Handovers
from agent_reach.hooks import EventCallbacks, MiddlewareChain
from agent_reach.loading import Loader
from agent_reach.mcp_servers import McpServerManager
from agent_reach.programs.decisions import ProgramDecisions
from agent_reach.programs.replay import Pipeline, for_program
from agent_reach.programs.runner import ProgramRunner
from agent_reach.programs.sandbox import require_monty
from agent_reach.programs.tool import RUN_CODE
from agent_reach.routing.learning import Learner
from agent_reach.routing.route_cache import RouteCache
from agent_reach.routing.router import Router
from agent_reach.sources.framework_tools import FrameworkTools
from agent_reach.sources.mcp.sessions import SessionPolicy
from agent_reach.state.records import CANCELLED_BEFORE_RUNNING, CallRecord
from agent_reach.state.state import State
from agent_reach.state.turn_queue import TurnQueue
from agent_reach.telemetry import CallTelemetry
from agent_reach.text import count_tokens
from agent_reach.types.approval import Approval
from agent_reach.types.call import Call, CallRejected, Outcome, Status
from agent_reach.types.context import Caller
from agent_reach.types.execution import Execution
from agent_reach.types.idempotency import IdempotencyKey
from agent_reach.webhooks import Webhooks


class Engine:
    """The parts of one `Reach`. It is internal: the agent, the server, the command line and the adapters use it."""

    def __init__(self, config: ReachConfig, shared_tools: Registry | None) -> None:
        if config.code_mode:
            require_monty()
        self.config = config
        self.count_tokens = config.token_counter or count_tokens
        self.catalog = catalog = Catalog(shared_tools, config.overrides, code_mode=config.code_mode)
        self.state = state = State(config)
        self.loop = BackgroundLoop()
        self.middleware = MiddlewareChain()
        self.callbacks = EventCallbacks(state.events)
        self.webhooks = Webhooks(config, state)

        self.pins = PinChecker(state)
        self.accounts = Accounts(config, state)
        policy = SessionPolicy(
            config.max_sessions,
            config.session_idle_timeout,
            accounts_at=self.accounts.at,
            elicits=bool(config.elicitation),
        )
        self.servers = McpServerManager(catalog, self.pins, self.loop, config.server_wait, policy)
        state.on_erase.append(self.servers.end_sessions)
        self.loader = Loader(catalog, self.servers, self.loop)

        self.ledger = Ledger(state)
        self.executor = Executor(config, state)
        self.shaper = ResultShaper(config, state, self.count_tokens)
        self.jobs = JobManager(state, self.ledger, self.loop, config.max_jobs, self.execute)

        built_ins: dict[str, Tool] = {}  # filled in below, since find_tools and the router need each other
        self.router = Router(config, catalog, built_ins, state, self.count_tokens, self.executor.is_down)
        self.learner = Learner(config, catalog, state)
        built_ins |= built_in_tools(self.router, self.shaper, self.jobs)
        built_ins |= {RUN_CODE.name: RUN_CODE} if config.code_mode else {}

        self.guard = Guard(
            config, catalog, built_ins, state, self.ledger, self.executor.is_down, self.servers.wait_for_tool
        )
        self.approvals = Approvals(
            state, self.guard.loops, config.approval_expiry, self.loader.tool_keys, self.middleware
        )
        self.handovers = Handovers(state, self.ledger, self.servers, self.loop, self.approve)

        pipeline, loops = Pipeline(self.call, self.approve, self.guard.authorize, catalog.get), self.guard.loops
        self.programs = ProgramRunner(
            state, self.ledger, pipeline, self.shaper, self.approvals, loops, self.handovers, self.servers
        )
        self.pauses = ProgramDecisions(self.programs, self._check_approved)

        # Kept here because an application may build several agents over one `Reach`, or a new one for each request.
        self.turn_queue = TurnQueue(state)
        self.framework_tools = FrameworkTools(catalog)
        self.route_cache = RouteCache(self.router, state)
        self.external_approvals = ExternalApprovals(state, self.guard, self.ledger)
        self.webhooks.start()  # an earlier process may have left some

    # The pipeline

    async def call(
        self,
        name: str,
        arguments: object,
        caller: Caller,
        approval: ExternalApproval | None = None,
        *,
        key: IdempotencyKey | None = None,
    ) -> Outcome:
        """Check a new call, and run it or leave it waiting. `approval` was given in another framework."""
        if name == "call_tool":
            self.router.mark_model_calls(caller.conversation_key)
        name, arguments = unwrap_call_tool(name, arguments)
        try:
            call = await self.guard.authorize(name, arguments, caller)
            call = replace(call, client_key=key) if key and call.tool.name not in BUILT_IN_NAMES else call
            if call.tool is RUN_CODE:
                return _without_needless_id(await self.programs.start(call))
            self.learner.record_hit_or_miss(call)
            write_claim: ClaimFunction = self.ledger.claim_new
            if approval is not None:
                call, write_claim = approval.apply(call), partial(self.external_approvals.claim, approval.token)
            elif await self.guard.needs_approval(call):
                await self.servers.require_account(call)
                return await self.approvals.request(call, self.handovers.affinity_of)
            outcome = await self._claim_and_run(call, write_claim)
        except CallRejected as rejection:
            if key and (earlier := await self.ledger.replay(key)):  # another try got in first, and caused the rejection
                return _without_needless_id(earlier)
            return self.guard.reject(name, arguments, caller, rejection)
        await self.learner.learn_from(call, outcome)
        return _without_needless_id(outcome)

    async def call_once(self, name: str, arguments: object, caller: Caller, idempotency_key: object) -> Outcome:
        """Make a call, unless an earlier try with this key has. In that case, return how that call stands."""
        key = IdempotencyKey.of(idempotency_key, caller, "call", str(name), as_data(arguments))
        earlier = await self.ledger.replay(key)
        return _without_needless_id(earlier) if earlier else await self.call(name, arguments, caller, key=key)

    async def approve(self, call_id: str, approval: Approval) -> Outcome:
        """Check a waiting call again, and run it where its session is. If it cannot run, it goes on waiting."""
        record = await self.ledger.get(call_id)
        if record is not None and await self.pauses.concerns(record):
            return await self.pauses.approve(record, approval)
        if record is None or not record.can_be_approved:
            return await self.ledger.wait(call_id)
        approval = Approval(record.decided_by) if record.caller.position else approval  # the first decision stands
        if outcome := await self.handovers.pass_on(record, approval):
            return outcome
        return await self.approvals.as_caller(record.id, self._run_approved(record, approval))

    async def _run_approved(self, record: CallRecord, approval: Approval) -> Outcome:
        self.handovers.require_session(record)
        try:
            call = await self._check_approved(record, approval.arguments)
            outcome = await self._claim_and_run(call, partial(self.approvals.claim, by=approval.by))
        except CallRejected as rejection:
            return self.approvals.not_run(record, rejection)
        return await self.approvals.after_run(call, outcome, approval)

    async def _check_approved(self, record: CallRecord, changed_arguments: object) -> Call:
        call = await self.reauthorize(record, changed_arguments)
        if reason := self.executor.unavailable_reason(call):
            raise CallRejected(Status.REFUSED, f"{call.tool.name} cannot run now: {reason}.")
        return call

    async def reauthorize(self, record: CallRecord, changed_arguments: object = None) -> Call:
        """Put a recorded call through the guard again, for an approval or a worker. Raises `CallRejected`."""
        arguments = record.arguments if changed_arguments is None else changed_arguments
        call = await self.guard.authorize(record.tool, arguments, self.approvals.caller_of(record), record)
        if changed_arguments is not None or record.asked_arguments is not None:
            call = call.changed_from(record.arguments if record.asked_arguments is None else record.asked_arguments)
        return await self.ledger.with_first_try(call)

    async def _claim_and_run(self, call: Call, write_claim: ClaimFunction) -> Outcome:
        """A write, a job, and a call with a key or an approval are claimed first. Only the claim's winner runs it."""
        if call.tool.has_side_effects or call.tool.asynchronous or call.id or call.client_key or call.is_approved:
            call_id, is_ours = await self.ledger.claim(call, write_claim)
            if not is_ours:
                return await self.ledger.wait(call_id)
            call = replace(call, id=call_id)
        if call.tool.asynchronous:
            return await self.jobs.start(call, here=self.handovers.keeps_job(call))
        return await self.execute(call)

    async def execute(self, call: Call) -> Outcome:
        """Run the tool inside the middleware, cut a long result into pages, and record how it ended."""
        execution = Execution(call, call.outcome(Status.CANCELLED, CANCELLED_BEFORE_RUNNING))
        with CallTelemetry(self.state.events, execution) as telemetry:
            run_tool = partial(self._run_tool, execution, telemetry)
            try:
                whole = await (self.middleware.run(call, run_tool) if self.middleware.functions else run_tool())
                execution.outcome = await self._shape(execution, whole)
                self.guard.loops.record_outcome(execution)
            finally:
                # A late result passes no middleware, so it is not quoted to a model that one might keep it from.
                await self.ledger.finish(execution, quote=not self.middleware.functions)
        return execution.outcome

    async def _shape(self, execution: Execution, whole: Outcome) -> Outcome:
        if execution.call.caller.position:
            return for_program(execution, whole)
        return await self.shaper.paginate(execution.call, whole, is_text=execution.is_text)

    async def _run_tool(self, execution: Execution, telemetry: CallTelemetry) -> Outcome:
        execution.outcome = execution.call.interrupted()
        execution.result = await self.executor.run(execution)
        telemetry.stop_clock()
        execution.rendered = await self.shaper.render(execution)
        return execution.rendered

    # A person's other decisions

    async def deny(self, call_id: str, denial: CallDenial) -> Outcome:
        """Refuse a waiting call. If it has been decided already, return what that led to."""
        if record := await self.ledger.get(call_id):
            if record.is_part_of_a_pause:
                return await self.pauses.deny(record, denial)
            if not record.caller.position:  # a program's call that has been approved still waits for its turn
                await self.approvals.deny(record, denial)
        return await self.ledger.wait(call_id)

    async def resolve(self, call_id: str, by: str | None, *, happened: bool) -> Outcome:
        """Record whether a call with an unknown outcome happened. One that did not may be made again."""
        if (record := await self.ledger.get(call_id)) and record.program is None:
            await self.ledger.resolve(call_id, by, happened=happened)
            await self.pauses.after_resolving(record)
        return await self.ledger.outcome_of(call_id)

    def accept_change(self, change_id: str, by: str | None) -> bool:
        """Accept an MCP server's new definition of a tool. False if the server no longer offers that one."""
        if is_accepted := self.pins.accept(change_id, by):
            self.servers.sync_all()
        return is_accepted

    def close(self) -> None:
        """Deliver the last events, stop MCP servers, interrupt the jobs that still run, and close the state."""
        self.callbacks.drain()  # first, since a callback may still call a tool
        self.loader.close()
        self.loop.close()
        self.webhooks.close()
        self.callbacks.drain()
        self.router.close()
        self.state.close()


def _without_needless_id(outcome: Outcome) -> Outcome:
    """An id tells the caller that there is more to come."""
    is_open = outcome.status in (Status.NEEDS_APPROVAL, Status.STARTED, Status.UNKNOWN)
    return outcome if is_open else replace(outcome, id=None)
