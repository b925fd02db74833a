"""How a call ended."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from enum import StrEnum
from typing import Any


class Status(StrEnum):
    """Each member compares equal to its lower-case name."""

    OK = "ok"
    INVALID = "invalid"
    REFUSED = "refused"
    NEEDS_APPROVAL = "needs_approval"
    STARTED = "started"
    FAILED = "failed"
    TIMEOUT = "timeout"
    CANCELLED = "cancelled"
    UNKNOWN = "unknown"

    def __repr__(self) -> str:
        return repr(self.value)


@dataclass(frozen=True)
class Outcome:
    """`text` is what the model reads, and `value` what the tool returned.

    `id` names an approval or a task. `result_id` is set when `text` is only the first page of the result.
    `raw` is the whole result of an MCP server, images included. The state does not keep it.
    """

    status: Status
    text: str
    value: Any = None
    id: str | None = None
    name: str = ""
    arguments: Mapping[str, Any] = field(default_factory=dict)
    result_id: str | None = None
    raw: Any = field(default=None, repr=False, compare=False)

    def __str__(self) -> str:
        return self.text


class Stop(Exception):
    """Ends a call before it runs. The caller is handed it as an `Outcome`."""

    def __init__(self, status: Status, text: str) -> None:
        super().__init__(text)
        self.status = status
        self.text = text
