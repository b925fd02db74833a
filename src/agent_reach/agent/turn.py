"""Runs one turn of a conversation: route, ask the model, run its calls, and repeat until it answers."""

import asyncio
import logging
from dataclasses import asdict, dataclass, field, replace
from functools import cached_property

from agent_reach.agent.exposure import Exposure
from agent_reach.agent.faults import AT_STEP_LIMIT, IN_A_LOOP, Fault, fault_of
from agent_reach.agent.history import ConversationHistory, fits, trim
from agent_reach.agent.news import News
from agent_reach.agent.results import Emit, Reply, StreamEvent
from agent_reach.agent.tool_calls import ToolCallRunner, target_name
from agent_reach.catalog.definitions import Definition, name_of
from agent_reach.engine import Engine
from agent_reach.errors import ModelError
from agent_reach.mcp_servers import instructions_text, shortest_within
from agent_reach.models.chat_format import REASONING_FIELDS, to_chat
from agent_reach.models.endpoint import Endpoint
from agent_reach.models.markup.stream import StreamFilter
from agent_reach.models.messages import (
    FROM_THE_SYSTEM,
    Message,
    MeteredModel,
    is_blank,
    is_user_request,
    offers_tools,
)
from agent_reach.models.recovery import Recovery, known_schemas, recover
from agent_reach.routing.route import Route
from agent_reach.routing.selection import Definitions
from agent_reach.text import compact_json, fitting_length, shorten
from agent_reach.types.call import Outcome, Status
from agent_reach.types.context import Caller

log = logging.getLogger("agent_reach.models")

_MAX_REFUSED_STEPS = 2
_WINDOW_PER_INSTRUCTIONS = 16  # one server's instructions may take a sixteenth of the context window
_WRAP_UP = (
    f"{FROM_THE_SYSTEM} No more tools can be called in this turn. "
    "Tell the user, in their language, what you found out and what is still not done."
)


@dataclass
class Turn:
    """One turn of a conversation. `calls` collects its outcomes, and `emit` is set if it is streamed."""

    engine: Engine
    model: MeteredModel
    endpoint: Endpoint
    instructions: str
    caller: Caller
    history: ConversationHistory
    emit: Emit | None = None
    images: tuple[str, ...] = ()  # those of the user's message
    calls: list[Outcome] = field(default_factory=list)

    async def chat(self, text: str) -> Reply:
        """Answer a new message from the user."""
        if not isinstance(text, str):
            raise TypeError(f"A message is text, not {type(text).__name__}.")
        earlier = self.history.messages
        await self._report_news()
        self.history.stage(Message("user", text, images=self.images))
        return await self._run(text, earlier, new_turn=True)

    async def resume(self) -> Reply:
        """Let the model go on after a decision, a job's end or an interruption. If nothing is new, do not ask it."""
        messages = self.history.messages
        requests = [message.text for message in messages if is_user_request(message)]
        await self._news.go_on_with_programs()
        if await self._report_news() or (requests and messages[-1].role == "tool"):
            return await self._run(requests[-1] if requests else "", messages, new_turn=False)
        pending = await self._news.pending()
        names = ", ".join(outcome.name for outcome in pending)
        running = ", ".join(r.outcome.name for r in await self._news.awaited() if r.status is Status.STARTED)
        idle = f"Still running: {running}." if running else "There is nothing to resume."
        text = f"Still waiting for approval: {names}." if pending else idle
        self.emit_text(text)
        return Reply(text, [], pending)

    async def finish_interrupted(self, text: str | None, made: list[Outcome], *, is_latest: bool) -> Reply:
        """Go on with a turn that was interrupted after it had `made` these calls. It stays the same turn.

        Unless it `is_latest`, other turns have come between, and its message is sent again.
        """
        messages = self.history.messages
        requests = [message.text for message in messages if is_user_request(message)]
        await self._news.go_on_with_programs()
        self.calls += made
        if text is not None and not is_latest:
            await self._report_news()
            self.history.stage(Message("user", text, images=self.images))
            return await self._run(text, messages, new_turn=False)
        if messages[-1].role != "assistant":
            await self._report_news()
            return await self._run(requests[-1] if requests else "", messages, new_turn=False)
        self.emit_text(messages[-1].text)
        return Reply(messages[-1].text, self.calls, await self._news.pending(), stopped=messages[-1].cut_off)

    async def is_open(self) -> bool:
        """Whether `resume` concerns the conversation. A job that still runs does not keep a plan from going on."""
        return self.history.is_open or bool(await self._news.unheard())

    def emit_text(self, text: str) -> None:
        """Pass on a piece of the answer, if the turn is streamed."""
        if self.emit:
            self.emit(StreamEvent("text", text))

    async def _run(self, request: str, earlier: list[Message], *, new_turn: bool) -> Reply:
        first_route = route = await asyncio.to_thread(self._route, request, earlier, new_turn=new_turn)
        outcomes = list(self.calls)
        config = self.engine.config
        refused_steps = 0
        faulty_answers = 0
        for _ in range(config.max_steps):
            for outcome in outcomes:
                route = route and route.after(outcome)
            recovery = await self._ask(
                *await asyncio.to_thread(self._prepare, route, force_update=route is not first_route)
            )
            answer, outcomes = recovery.answer, []
            faulty_answers = faulty_answers + 1 if all(call.error for call in answer.calls) else 0
            if answer.calls:
                await self.history.add(answer)
                outcomes = await self._runner.run(answer.calls)
                self.calls += outcomes
                refused_steps = refused_steps + 1 if all(o.status is Status.REFUSED for o in outcomes) else 0
                if refused_steps == _MAX_REFUSED_STEPS or faulty_answers > config.max_corrections:
                    return await self._stop(route, request, IN_A_LOOP)
            elif (fault := fault_of(answer, withheld_a_call=recovery.withheld_a_call)) is None:
                await self.history.add(answer)
                return await self._reply(answer.text, request, stopped=False)
            elif fault.correction and faulty_answers <= config.max_corrections:
                self._correct(answer, fault)
            else:
                return await self._end_with_notice(answer, request, fault)
        return await self._stop(route, request, AT_STEP_LIMIT)

    @cached_property
    def _news(self) -> News:
        return News(self.engine, self.caller, self.history)

    @property
    def _runner(self) -> ToolCallRunner:
        return ToolCallRunner(self.engine, self.caller, self.history, self.emit)

    def _route(self, request: str, earlier: list[Message], *, new_turn: bool) -> Route | None:
        """Return the route, or None with `exposure="all"`, which lists every tool."""
        if self.endpoint.exposure == "all":
            if new_turn:
                self.engine.state.begin_turn(self.caller.conversation_key, request)
            return None
        messages = [message for message in earlier if is_user_request(message) or message.role != "user"]
        messages = [
            replace(m, images=(), calls=tuple(replace(call, name=target_name(call)) for call in m.calls))
            for m in messages
        ]
        return self.engine.router.route(request, self.caller, to_chat(messages), new_turn=new_turn)

    def _prepare(
        self, route: Route | None, *, force_update: bool, closing: str = ""
    ) -> tuple[list[Message], list[Definition]]:
        """Return the next request's messages and tools. It extends the last request until the window is full."""
        history = self.history
        count = self.engine.count_tokens
        window = self.engine.config.context_window
        definitions = self.engine.router.definitions(self.caller.context)
        exposure = Exposure(self.endpoint, definitions, self.instructions, history)
        system, tools = exposure.offer(route, force_update=force_update)
        self._stage_instructions(tools, definitions)
        room = window - self.endpoint.answer_tokens
        room -= count(system.text + closing) + count(compact_json(tools))
        if not fits(history.messages, room, count):
            kept = trim([message for message in history.messages if not offers_tools(message)], room, count)
            if not fits(kept, room + self.endpoint.answer_tokens, count):
                raise ModelError(
                    f"This message and the tools do not fit the model's context, even without the earlier turns. Send "
                    f"less, or set context_window to the model's real size (it is {window:,})."
                )
            if kept != history.messages:
                history.restart(kept)
                system, tools = exposure.offer(route)
                self._stage_instructions(tools, definitions)
        self._record_listed(tools, definitions)
        if closing:
            history.stage(Message("user", closing, note=True))
        return [system, *history.messages], tools

    def _stage_instructions(self, tools: list[Definition], definitions: Definitions) -> None:
        """Add the instructions of each MCP server whose tools the model has or uses, unless the history has them."""
        servers, messages, count = self.engine.servers, self.history.messages, self.engine.count_tokens
        if not (available := servers.instructions_for(definitions.visible)):
            return
        names = {name_of(tool) for tool in [*tools, *(tool for m in messages for tool in (*m.tools, *m.described))]}
        names.update(target_name(call) for message in messages for call in message.calls)
        by_directory = shortest_within(available, count) if "call_tool" in names else {}
        told = {message.text for message in messages if message.note}
        most = self.engine.config.context_window // _WINDOW_PER_INSTRUCTIONS
        for server, whole in (by_directory | servers.instructions_for(definitions.visible.called(names))).items():
            fitting = shorten(whole, fitting_length(whole, most, count))
            if (text := f"{FROM_THE_SYSTEM} {instructions_text({server: fitting})}") not in told:
                self.history.stage(Message("user", text, note=True))

    def _record_listed(self, tools: list[Definition], definitions: Definitions) -> None:
        """Record which tools the model was sent. To keep the provider's cache, these may differ from the route."""
        turn = self.engine.state.turns.current(self.caller.conversation_key)
        sent = [*tools, *(tool for message in self.history.messages for tool in (*message.tools, *message.described))]
        turn.still_defined = {name_of(tool) for tool in sent if definitions.is_whole(tool)}
        if not (self.calls or self.model.usage.requests):
            self.engine.router.mark_model_calls(self.caller.conversation_key)
            turn.defined = set()
            if turn.listing is not None:
                turn.listing.listed = set(map(name_of, sent))

    async def _ask(self, messages: list[Message], tools: list[Definition]) -> Recovery:
        schemas = known_schemas(messages, tools)
        stream = StreamFilter(self.emit_text, schemas) if self.emit else None
        answer = await self.model.complete(messages, tools, **({"on_text": stream.add} if stream else {}))
        recovery = recover(answer, schemas, self._runner.only_reads)
        if stream:
            stream.finish(recovery.answer.text)
        return recovery

    def _correct(self, answer: Message, fault: Fault) -> None:
        """Tell the model what was wrong with its answer. An empty one is left out, since providers refuse those."""
        log.warning("The model is asked again: %s.", fault.english, extra={"finish_reason": answer.finish_reason})
        if not is_blank(answer.text):
            self.history.stage(_with_text(answer, answer.text))
            self.emit_text("\n\n")
        self.history.stage(Message("user", f"{FROM_THE_SYSTEM} {fault.correction}", note=True))

    async def _stop(self, route: Route | None, request: str, fault: Fault) -> Reply:
        """Ask the model for a summary, and append our own notice, since it might not admit to being cut short."""
        messages, tools = await asyncio.to_thread(self._prepare, route, force_update=False, closing=_WRAP_UP)
        may_omit_tools = self.endpoint.exposure != "frozen" and self.endpoint.provider.api != "anthropic"
        summary = await self._ask(messages, [] if may_omit_tools else tools)
        return await self._end_with_notice(summary.answer, request, fault)

    async def _end_with_notice(self, answer: Message, request: str, fault: Fault) -> Reply:
        words = "" if is_blank(answer.text) else answer.text
        notice = f"\n\n{fault.notice(request)}" if words else fault.notice(request)
        self.emit_text(notice)
        await self.history.add(replace(_with_text(answer, words + notice), cut_off=True))
        return await self._reply(words + notice, request, stopped=True)

    async def _reply(self, text: str, request: str, *, stopped: bool) -> Reply:
        await self._news.confirm()
        status = "stopped" if stopped else "ok"
        usage = asdict(self.model.usage)
        query = request if self.endpoint.exposure == "all" else None  # otherwise the route's event has it
        self.engine.state.events.emit(
            "reply", self.caller.conversation_key, "", status, query=query, text=text, **usage
        )
        return Reply(text, self.calls, await self._news.pending(), stopped, self.model.usage)

    async def _report_news(self) -> bool:
        news = await self._news.report()
        self.calls += news
        return bool(news)


def _with_text(answer: Message, text: str) -> Message:
    """Return a message that has only this text, and the reasoning that Chat Completions servers want back."""
    reasoning = {key: value for key, value in answer.native.items() if key in REASONING_FIELDS}
    return Message("assistant", text, origin=answer.origin, native=reasoning)
