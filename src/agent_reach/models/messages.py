"""A conversation as it is kept, whichever provider carries it."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, replace
from typing import Any, Literal, Protocol

from agent_reach.catalog.schema import Schema
from agent_reach.catalog.wire import Definition


@dataclass(frozen=True)
class ToolCall:
    """`arguments` is the model's own text, which need not be JSON."""

    id: str
    name: str
    arguments: str


@dataclass(frozen=True)
class Message:
    """A tool's message `answers` a call. One that parks a call `awaits` its id, and a later note `settles` that id."""

    role: Literal["system", "user", "assistant", "tool"]
    text: str = ""
    calls: tuple[ToolCall, ...] = ()
    answers: str | None = None
    awaits: str | None = None
    settles: str | None = None
    cut_off: bool = False

    def dump(self) -> dict[str, Any]:
        return {key: value for key, value in asdict(self).items() if value}

    @classmethod
    def load(cls, stored: dict[str, Any]) -> "Message":
        return replace(cls(**stored), calls=tuple(ToolCall(**call) for call in stored.get("calls", ())))


class Model(Protocol):
    async def complete(
        self, messages: Sequence[Message], tools: Sequence[Definition], *, schema: Schema | None = None
    ) -> Message:
        """The assistant's next message, as JSON of `schema` where the server can see to that. Raises `ModelError`."""

    def close(self) -> None: ...
