"""`Agent` carries conversations between a model and a `Reach`."""

import asyncio
import os
import threading
from collections.abc import AsyncIterator, Iterable
from contextlib import asynccontextmanager
from typing import Self, Unpack

from agent_reach.agent.history import History
from agent_reach.agent.queueing import TurnQueue
from agent_reach.agent.reply import Reply
from agent_reach.agent.turn import Turn
from agent_reach.catalog.context import Caller, Context
from agent_reach.catalog.options import Overrides
from agent_reach.config import ReachConfig
from agent_reach.models.messages import Model
from agent_reach.reach import Reach, Source

DEFAULT_CONVERSATION = "default"

_RULES = (
    "Use the tools when they help, and answer in the user's language. Never make up an argument or a result: "
    "ask the user for what is missing, and say so when something failed or is waiting for approval."
)


class Agent:
    """One serves a whole application: history is kept apart by user and conversation.

    `instructions` open the system prompt. `model` stands in for the configured one, as
    `agent_reach.testing.ScriptedModel` does in tests.
    """

    def __init__(
        self,
        config: ReachConfig | None = None,
        tools: Iterable[Source | str | os.PathLike[str]] | None = None,
        *,
        instructions: str = "",
        model: Model | None = None,
    ) -> None:
        if isinstance(model, str):
            raise TypeError(f"A model is named in the settings: Agent(ReachConfig(model={model!r})).")
        self.reach = Reach(config, tools)
        self._instructions = f"{instructions}\n\n{_RULES}".strip()
        self._given_model = model
        self._own_model: Model | None = None
        self._connecting = threading.Lock()
        self._queue = TurnQueue()

    async def achat(self, text: str, *, context: Context | None = None, conversation: str | None = None) -> Reply:
        """Answer a message, calling tools on the way. Raises `ModelError` if the model cannot be asked."""
        if not isinstance(text, str):
            raise TypeError(f"A message is text, not {type(text).__name__}.")
        async with self._turn(context, conversation) as turn:
            return await turn.chat(text)

    async def aresume(self, *, context: Context | None = None, conversation: str | None = None) -> Reply:
        """Go on after a call was approved or denied, or after a turn was interrupted."""
        async with self._turn(context, conversation) as turn:
            return await turn.resume()

    def chat(self, text: str, *, context: Context | None = None, conversation: str | None = None) -> Reply:
        return self.reach._loop.run(self.achat(text, context=context, conversation=conversation))

    def resume(self, *, context: Context | None = None, conversation: str | None = None) -> Reply:
        return self.reach._loop.run(self.aresume(context=context, conversation=conversation))

    def add_overrides(self, tool_name: str, **options: Unpack[Overrides]) -> None:
        """Change a tool's options, for this agent alone."""
        self.reach.add_overrides(tool_name, **options)

    def close(self) -> None:
        with self._connecting:
            model, self._own_model = self._own_model, None
        if model is not None:
            model.close()
        self.reach.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.to_thread(self.close)

    @asynccontextmanager
    async def _turn(self, context: Context | None, conversation: str | None) -> AsyncIterator[Turn]:
        caller = Caller.of(context, DEFAULT_CONVERSATION if conversation in (None, "") else conversation)
        async with self._queue.turn(caller.owner):
            model = self._given_model or self._own_model or await asyncio.to_thread(self._connect)
            history = await History.load(self.reach._state, caller.owner)
            yield Turn(self.reach, model, self._instructions, caller, history)

    def _connect(self) -> Model:
        from agent_reach.models.openai_chat import OpenAIChat  # the SDK takes half a second to import

        with self._connecting:
            self._own_model = self._own_model or OpenAIChat(self.reach.config)
            return self._own_model
