"""A conversation's messages: saved as they come, never rewritten, and always valid to send.

Two kinds of record have the system's role, and are not messages. An opening holds the system prompt and the list of
tools. A restart holds the messages that were `kept` when older ones were left out, and what is sent goes on from those.
"""

import asyncio
from collections.abc import Iterable

from agent_reach.catalog.context import Owner
from agent_reach.models.messages import Message
from agent_reach.state.state import State

RECORDS_READ = 2000

_CANCELLED = "This call was cancelled before it answered. If it changes something, that may or may not have happened."


class History:
    def __init__(self, state: State, owner: Owner, records: list[Message], claim: str | None = None) -> None:
        self._claim = claim
        self.opening: Message | None = None
        self._state = state
        self._owner = owner
        self._current: list[Message] = []
        self._awaited: dict[str, None] = {}
        self._held: list[Message] = []
        for record in records:
            self._take(record)

    @classmethod
    async def load(cls, state: State, owner: Owner, claim: str | None = None) -> "History":
        stored = await asyncio.to_thread(lambda: state.stores.messages.latest(owner, RECORDS_READ))
        return cls(state, owner, list(map(Message.load, stored)), claim)

    @property
    def messages(self) -> list[Message]:
        """With the answer to each call after it, in the calls' order. A cancelled turn leaves some open."""
        ordered: list[Message] = []
        answers: dict[str | None, Message] = {}
        for message in reversed(self._current):
            if message.role == "tool":
                answers[message.answers] = message
                continue
            for call in reversed(message.calls):
                ordered.append(answers.pop(call.id, Message("tool", _CANCELLED, answers=call.id, failed=True)))
            ordered.append(message)
        return ordered[::-1]

    @property
    def awaited(self) -> list[str]:
        """The ids of the parked calls whose ending the model has not been told."""
        return list(self._awaited)

    @property
    def is_open(self) -> bool:
        """Whether the last turn left something to go on with."""
        return bool(self._awaited) or any(message.role == "tool" for message in self.messages[-1:])

    def hold(self, record: Message) -> None:
        """Saved only with the next message, so a request that the model never answered can simply be made again."""
        self._held.append(record)
        self._take(record)

    def restart(self, kept: Iterable[Message]) -> None:
        """Go on from these messages alone, with no opening."""
        self.hold(Message("system", native={"kept": [message.dump() for message in kept]}))

    async def add(self, message: Message) -> None:
        self.hold(message)
        new, self._held = [record.dump() for record in self._held], []
        append = self._state.stores.messages.append
        saving = asyncio.ensure_future(asyncio.to_thread(append, self._owner, new, self._claim))
        try:
            await asyncio.shield(saving)
        finally:
            await asyncio.wait([saving])  # a cancelled turn keeps the floor until this is written

    def _take(self, record: Message) -> None:
        if "kept" in record.native:
            self.opening, self._current = None, list(map(Message.load, record.native["kept"]))
        elif record.role == "system":
            self.opening = record
        else:
            self._current.append(record)
            self._awaited.pop(record.settles or "", None)
            if record.awaits:
                self._awaited[record.awaits] = None
