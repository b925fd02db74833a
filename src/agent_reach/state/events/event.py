"""One thing that happened. docs/stats.md lists the kinds, and what each has in `data`."""

from typing import Any, Literal, NamedTuple

Kind = Literal["route", "search", "hit", "miss", "call", "retry", "refusal", "approval", "job", "lost", "reply"]

# The fields of `data` that hold what a user, a model or a tool said.
TEXT_FIELDS = ("query", "text", "words", "arguments")


class Event(NamedTuple):
    """An empty `user`, `conversation`, `tool` or `status` means that there was none."""

    at: float
    kind: Kind
    user: str
    conversation: str
    tool: str
    status: str
    data: dict[str, Any]
