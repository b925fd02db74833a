"""Tools whose code is someone else's: behind an MCP server, an HTTP API or another framework."""

from collections.abc import Awaitable, Callable, Mapping
from copy import deepcopy
from dataclasses import dataclass
from functools import partial
from typing import Any, Literal

from agent_reach.catalog.context import Caller, Context
from agent_reach.catalog.handler import Handler
from agent_reach.catalog.schema import Schema
from agent_reach.catalog.signature import Signature
from agent_reach.errors import ReachToolError

Send = Callable[[dict[str, Any], Context], Awaitable[Any]]


class Foreign(Handler):
    """`send` takes the arguments whole, so any name may be a parameter's.

    `source` is the name of the server or API. `place` says where calls go: an approval holds for that place alone.
    `path` is that of an HTTP operation, such as `/albums/{id}`.
    """

    def __init__(
        self, send: Send, *, source: str = "", place: str = "", path: str = "", output_schema: Schema | None = None
    ) -> None:
        super().__init__(send, output_schema=output_schema)
        self._signature = _Whole(send)
        self.is_foreign, self.source, self.place, self.path = True, source, place, path

    @property
    def reference(self) -> None:
        return None


@dataclass(frozen=True)
class Result:
    """What `send` may return, where the model is to read `text` and not the `value`. `raw` is the result as it came."""

    value: Any
    text: str
    raw: Any = None


def opened(returned: Any) -> tuple[Any, Any, Any]:
    """The value, what the model is shown, and the raw result."""
    return (returned.value, returned.text, returned.raw) if isinstance(returned, Result) else (returned, returned, None)


class Fault(ReachToolError):
    """A failure that the other side reported, or that happened on the way there. The model reads `message`.

    | `kind`    | The call |
    |-----------|----------|
    | `failed`  | failed cleanly, or was never sent |
    | `invalid` | was refused for its arguments |
    | `partial` | failed, and may have been carried out in part |
    | `lost`    | was sent and never answered, so it may have happened |

    `wait` is the seconds that the other side asks to be left alone for.
    """

    def __init__(
        self,
        message: str,
        kind: Literal["failed", "invalid", "partial", "lost"] = "failed",
        *,
        retry: bool = False,
        wait: float = 0.0,
        result: Result | None = None,
    ) -> None:
        super().__init__(message, retry or kind == "lost")
        self.kind, self.wait, self.result = kind, wait, result


class _Whole(Signature):
    def __init__(self, send: Send) -> None:
        self.function, self.is_async, self.parameters = send, True, {}

    def bind(self, arguments: Mapping[str, Any], caller: Caller) -> Callable[[], Any]:
        return partial(self.function, deepcopy(dict(arguments)), caller.context)
