"""`Agent` puts a model to work with a `Reach`: in conversations, on single steps, and on plans."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Coroutine, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager
from dataclasses import replace
from typing import TYPE_CHECKING, Any, Self, Unpack

from agent_reach.agent.history import ConversationHistory, write_to_the_end
from agent_reach.agent.idempotency import answer_once
from agent_reach.agent.instructions import Instructions, checked_instructions, system_prompt
from agent_reach.agent.results import Emit, OnStep, Reply, Run, StreamEvent, iterate_events
from agent_reach.agent.transcript import from_transcript, to_transcript
from agent_reach.agent.turn import Turn
from agent_reach.catalog.options import Overrides
from agent_reach.config import ReachConfig
from agent_reach.engine import Engine
from agent_reach.errors import DefinitionError
from agent_reach.models.connection import ConfiguredModel
from agent_reach.models.endpoint import Endpoint
from agent_reach.models.messages import MeteredModel, Model, dump_message, load_message
from agent_reach.reach import Reach, Source
from agent_reach.telemetry import reporting_errors, span
from agent_reach.types.context import Caller, Context
from agent_reach.types.images import ImageInput, checked_images

if TYPE_CHECKING:
    from agent_reach.agent.plans.plan import GoalOrPlan
    from agent_reach.agent.plans.runner import PlanRunner

DEFAULT_CONVERSATION = "default"

Variables = Mapping[str, Any] | Iterable[str] | None


class Agent:
    """A model that answers messages and runs plans with the tools of a `Reach`.

    One agent serves a whole application, since histories are kept apart by user and conversation. A method that asks
    the model raises `ModelError` if it cannot. Each such method has an async version whose name begins with `a`.

    Args:
        config: The settings, which also name the model.
        tools: The tools, as for `Reach`.
        instructions: Text that opens the system prompt, or a function that takes the caller's `Context` and returns
            that text. The function may be async, and is called for each turn.
        model: An object that follows `Model`, in place of the model that the settings name. Tests pass a
            `ScriptedModel` here.
        reach: An existing `Reach` to use, in place of `config` and `tools`. Agents over one `Reach` share its state,
            and so the history of any conversation that has the same user and id.
    """

    def __init__(
        self,
        config: ReachConfig | None = None,
        tools: Iterable[Source | str | os.PathLike[str]] | None = None,
        *,
        instructions: Instructions = "",
        model: Model | None = None,
        reach: Reach | None = None,
    ) -> None:
        if isinstance(model, str):
            raise TypeError(f"A model is named in the settings: Agent(ReachConfig(model={model!r})).")
        if isinstance(config, Reach):
            raise TypeError("Pass a Reach by keyword: Agent(reach=reach).")
        if not isinstance(reach, Reach | None):
            raise TypeError(f"reach must be a Reach, not {type(reach).__name__}.")
        if reach is not None and (config is not None or tools is not None):
            raise TypeError("Give either reach, or config and tools. A Reach has its own settings and tools already.")
        self._instructions = checked_instructions(instructions)
        self.reach: Reach = Reach(config, tools) if reach is None else reach
        """The agent's `Reach`. Use it to approve calls, add tools and add middleware."""
        self._owns_reach = reach is None
        self._endpoint = Endpoint.of(self.reach.config)
        self._configured_model = ConfiguredModel(self._endpoint)
        self._model = model or self._configured_model

    def chat(
        self,
        text: str,
        *,
        images: Iterable[ImageInput] | None = None,
        context: Context | None = None,
        conversation: str | None = None,
        idempotency_key: str | None = None,
    ) -> Reply:
        """Answer a message, calling tools on the way, in up to `max_steps` requests to the model.

        A call that needs approval does not run, and is listed in `Reply.pending`. Once it has been approved or denied,
        call `resume`. The turns of one conversation run one after another.

        Args:
            text: The user's message.
            images: Its images, each as bytes, a `Path`, a `data:` URL, or a web address for the provider to fetch.
            context: The caller. All callers with no user share their conversations.
            conversation: The conversation's id. If it is left out, the user's conversation `"default"` goes on.
            idempotency_key: Up to 255 characters that mark all your tries at sending this message. A later try by the
                same user returns the first reply. If the first try was interrupted, it goes on and repeats no write.

        Raises:
            IdempotencyError: The key has been used for a different request.
            ValueError: An image is too large, or is no PNG, JPEG, GIF or WebP.
        """
        work = self.achat(
            text, images=images, context=context, conversation=conversation, idempotency_key=idempotency_key
        )
        return self._engine.loop.run(work)

    def stream(
        self,
        text: str | None = None,
        *,
        images: Iterable[ImageInput] | None = None,
        context: Context | None = None,
        conversation: str | None = None,
        idempotency_key: str | None = None,
    ) -> Iterator[StreamEvent]:
        """Answer a message as `chat` does, and yield each event as it happens. The last one holds the `Reply`.

        With no `text`, the conversation is resumed. If you stop reading, the turn is cancelled, and a write that was
        running then ends as `unknown`. A reply that an `idempotency_key` returns again comes as one piece of text.
        """
        return self._engine.loop.iterate(self._streamed(text, images, _caller(context, conversation), idempotency_key))

    def resume(
        self,
        run_id: str | None = None,
        *,
        context: Context | None = None,
        conversation: str | None = None,
        on_step: OnStep | None = None,
        idempotency_key: str | None = None,
    ) -> Reply:
        """Go on after a call was approved or denied, after a job has ended, or after an interruption.

        If the conversation has something left open, the model is told what happened, and answers. Otherwise the
        conversation's newest unfinished plan goes on, and the result is a `Run`.

        Args:
            run_id: The run of a plan to go on with. If it had failed, its failed steps are tried again.
            context: The caller.
            conversation: The conversation's id.
            on_step: Called when a step of a plan begins and when it ends.
            idempotency_key: As for `chat`. A plan needs none, since no step that has finished runs again.
        """
        work = self.aresume(
            run_id, context=context, conversation=conversation, on_step=on_step, idempotency_key=idempotency_key
        )
        return self._engine.loop.run(work)

    def history(self, *, context: Context | None = None, conversation: str | None = None) -> list[dict[str, Any]]:
        """Return a conversation's messages, oldest first, in the format of OpenAI's Chat Completions.

        They are all there, even those that no longer fit the model's context. The system prompt is not among them.
        """
        key, state = _caller(context, conversation).conversation_key, self._engine.state
        return to_transcript(map(load_message, state.stores.messages.latest(key, None) if state.exists else ()))

    def set_history(
        self, messages: Iterable[Any], *, context: Context | None = None, conversation: str | None = None
    ) -> None:
        """Replace a conversation's messages, once its running turn has ended. An empty list deletes the history.

        No call in `messages` runs. The conversation's calls that wait for approval are withdrawn.

        Args:
            messages: Messages of the user, the assistant and tools, as `history` returns them.
            context: The caller.
            conversation: The conversation's id.

        Raises:
            ValueError: A message is malformed, a call has no result, or there are too many. Nothing has changed.
        """
        self._engine.loop.run(self.aset_history(messages, context=context, conversation=conversation))

    def route_step(
        self, step: Mapping[str, Any] | str, variables: Variables = None, *, context: Context | None = None
    ) -> dict[str, Any]:
        """Choose the tool and the arguments for one step of your own planner. Nothing is run.

        Args:
            step: What to do, as text or as a mapping with `action` and `input`.
            variables: The values to put in place of `{{name}}`. If you give only names, the references stay in the
                arguments.
            context: The caller. Only tools that they may use are chosen.

        Returns:
            A dict with `tool`, which is `"none"` if no tool fits, and its valid `arguments`. If the step does not
            supply all required parameters, a third key, `missing`, lists them.

        Raises:
            ModelError: The model could not be reached, or its last answer was still empty, cut off or blocked.
        """
        return self._engine.loop.run(self.aroute_step(step, variables, context=context))

    def run(
        self,
        goal_or_plan: "GoalOrPlan",
        variables: Mapping[str, Any] | None = None,
        *,
        context: Context | None = None,
        conversation: str | None = None,
        on_step: OnStep | None = None,
    ) -> Run:
        """Run a plan until it ends, fails or waits for a person.

        If the same caller left the same plan unfinished, that run goes on, and no finished step runs again.

        Args:
            goal_or_plan: The path of a YAML or JSON plan, a list of steps, or a goal for the model to plan for.
            variables: The values that the steps refer to as `{{name}}`.
            context: The caller.
            conversation: Keeps this run apart from the same user's other runs of the same plan.
            on_step: Called when a step begins and when it ends.

        Raises:
            DefinitionError: The plan cannot be read, or has a step that could never run. Nothing has run.
        """
        work = self.arun(goal_or_plan, variables, context=context, conversation=conversation, on_step=on_step)
        return self._engine.loop.run(work)

    def add_overrides(self, tool_name: str, **options: Unpack[Overrides]) -> None:
        """Change a tool's options in this agent's `Reach`, as `Reach.add_overrides` does."""
        self.reach.add_overrides(tool_name, **options)

    # Async versions

    async def achat(
        self,
        text: str,
        *,
        images: Iterable[ImageInput] | None = None,
        context: Context | None = None,
        conversation: str | None = None,
        idempotency_key: str | None = None,
    ) -> Reply:
        """Answer a message, as `chat` does."""
        if not isinstance(text, str):
            raise TypeError(f"A message is text, not {type(text).__name__}. Pass its images as images=[...].")
        async with self._turn(_caller(context, conversation), text, images=checked_images(images)) as turn:
            return await answer_once(turn, text, idempotency_key)

    def astream(
        self,
        text: str | None = None,
        *,
        images: Iterable[ImageInput] | None = None,
        context: Context | None = None,
        conversation: str | None = None,
        idempotency_key: str | None = None,
    ) -> AsyncIterator[StreamEvent]:
        """Answer a message and yield its events, as `stream` does. Read it with `async for`."""
        return iterate_events(self._streamed(text, images, _caller(context, conversation), idempotency_key))

    async def aresume(
        self,
        run_id: str | None = None,
        *,
        context: Context | None = None,
        conversation: str | None = None,
        on_step: OnStep | None = None,
        idempotency_key: str | None = None,
    ) -> Reply:
        """Go on with a conversation or a plan, as `resume` does."""
        if run_id is not None:
            return await self.plan_runner(on_step).resume(str(run_id), context, retry=True)
        caller = _caller(context, conversation)
        async with self._turn(caller) as turn:
            if not await turn.is_open():
                run_id = await asyncio.to_thread(self._engine.state.stores.runs.unfinished, caller.conversation_key)
            if run_id is None:
                return await answer_once(turn, None, idempotency_key)
        return await self.plan_runner(on_step).resume(run_id, context, retry=False)

    async def ahistory(
        self, *, context: Context | None = None, conversation: str | None = None
    ) -> list[dict[str, Any]]:
        """Return a conversation's messages, as `history` does."""
        return await asyncio.to_thread(self.history, context=context, conversation=conversation)

    async def aset_history(
        self, messages: Iterable[Any], *, context: Context | None = None, conversation: str | None = None
    ) -> None:
        """Replace or delete a conversation's messages, as `set_history` does."""
        key, state = _caller(context, conversation).conversation_key, self._engine.state
        bodies = list(map(dump_message, await asyncio.to_thread(from_transcript, messages)))
        async with self._engine.turn_queue.turn(key):
            await write_to_the_end(lambda: state.stores.messages.replace(key, bodies))

    async def aroute_step(
        self, step: Mapping[str, Any] | str, variables: Variables = None, *, context: Context | None = None
    ) -> dict[str, Any]:
        """Choose the tool and the arguments for a step, as `route_step` does."""
        from agent_reach.agent.steps.router import route_step

        return await route_step(self._engine, MeteredModel(self._model), Caller.of(context, None), step, variables)

    async def arun(
        self,
        goal_or_plan: "GoalOrPlan",
        variables: Mapping[str, Any] | None = None,
        *,
        context: Context | None = None,
        conversation: str | None = None,
        on_step: OnStep | None = None,
    ) -> Run:
        """Run a plan, as `run` does."""
        from agent_reach.agent.plans.plan import read_plan

        plan = read_plan(goal_or_plan, variables, self._engine.catalog)
        return await self.plan_runner(on_step).start(plan, _caller(context, conversation))

    # Lifetime

    def close(self) -> None:
        """Close the connection to the model, and the `Reach` unless it was passed in."""
        self._configured_model.close()
        if self._owns_reach:
            self.reach.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    @property
    def _engine(self) -> Engine:
        return self.reach.engine

    def _streamed(
        self, text: str | None, images: Iterable[ImageInput] | None, caller: Caller, idempotency_key: str | None
    ) -> Callable[[Emit], Coroutine[Any, Any, None]]:
        if (urls := checked_images(images)) and text is None:
            raise ValueError("Images need a text, which may be empty.")

        async def run(emit: Emit) -> None:
            async with self._turn(caller, text, emit, urls) as turn:
                reply = await answer_once(turn, text, idempotency_key)
            emit(StreamEvent("reply", reply=reply))

        return run

    @asynccontextmanager
    async def _turn(
        self, caller: Caller, text: str | None = None, emit: Emit | None = None, images: tuple[str, ...] = ()
    ) -> AsyncIterator[Turn]:
        engine, key = self._engine, caller.conversation_key
        with reporting_errors(engine.state.events, key, query=text):
            async with engine.turn_queue.turn(key) as claim:
                history = await ConversationHistory.load(engine.state, key, claim)
                prompt = await system_prompt(self._instructions, caller.context)
                # A frozen conversation keeps its first prompt, but what a function says of this caller must hold now.
                if callable(self._instructions) and history.preamble and history.preamble.text != prompt:
                    history.stage(replace(history.preamble, text=prompt))
                with span("invoke_agent", "", caller.conversation, self._endpoint.attributes):
                    yield Turn(engine, MeteredModel(self._model), self._endpoint, prompt, caller, history, emit, images)

    def plan_runner(self, on_step: OnStep | None) -> "PlanRunner":
        """For this package's own use. It is no part of the public API, and may change in any release."""
        from agent_reach.agent.plans.runner import PlanRunner  # and with it the state, and the reader of files

        return PlanRunner(self._engine, MeteredModel(self._model), on_step)


def route_tool(action: str, toolspecs: str, input: Any = "", config: ReachConfig | None = None) -> dict[str, Any]:
    """Choose the tool and the arguments for one step, among tools that are written as Toolspec text.

    This builds an `Agent` for one `route_step`, and returns what that returns. For many steps, keep an `Agent`.

    Args:
        action: What the step is to do.
        toolspecs: The tools, as Toolspec text.
        input: The material that the step works on.
        config: The settings, which also name the model.
    """
    from agent_reach.sources.toolspec.parser import read_toolspec

    if not isinstance(toolspecs, str):
        raise TypeError(f"toolspecs is Toolspec text, not {type(toolspecs).__name__}.")
    tools = read_toolspec(toolspecs)
    if not tools and toolspecs.strip():
        raise DefinitionError("toolspecs holds no tools. It is Toolspec text, and each tool opens with 'Tool Name:'.")
    with Agent(config, tools) as agent:
        return agent.route_step({"action": action, "input": input})


def _caller(context: Context | None, conversation: str | None) -> Caller:
    return Caller.of(context, DEFAULT_CONVERSATION if conversation in (None, "") else conversation)
