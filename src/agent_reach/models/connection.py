"""The configured model, connected to when it is first asked. Until then neither a key nor an SDK is needed."""

import asyncio
import threading
from collections.abc import Sequence

from agent_reach.catalog.schema import Schema
from agent_reach.catalog.wire import Definition
from agent_reach.config import ReachConfig
from agent_reach.models.messages import Message, Model


class Connection:
    def __init__(self, config: ReachConfig) -> None:
        self._config = config
        self._model: Model | None = None
        self._lock = threading.Lock()

    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Definition], *, schema: Schema | None = None
    ) -> Message:
        model = self._model or await asyncio.to_thread(self._connect)
        return await model.complete(messages, tools, schema=schema)

    def close(self) -> None:
        with self._lock:
            model, self._model = self._model, None
        if model is not None:
            model.close()

    def _connect(self) -> Model:
        from agent_reach.models.openai_chat import OpenAIChat  # the SDK takes half a second to import

        with self._lock:
            self._model = self._model or OpenAIChat(self._config)
            return self._model
