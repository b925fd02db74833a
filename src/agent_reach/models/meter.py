"""Adds up, and logs, what the requests of one turn or one run have used."""

import logging
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

from agent_reach.catalog.wire import Definition
from agent_reach.models.messages import Message, Model
from agent_reach.models.usage import Usage

log = logging.getLogger("agent_reach.models")


class Meter:
    def __init__(self, model: Model) -> None:
        self.usage = Usage()
        self._model = model

    async def complete(self, messages: Sequence[Message], tools: Sequence[Definition], **options: Any) -> Message:
        answer = await self._model.complete(messages, tools, **options)
        self.usage += answer.usage
        log.info("The model answered: %s", answer.usage, extra={"event": "model", **asdict(answer.usage)})
        return answer
