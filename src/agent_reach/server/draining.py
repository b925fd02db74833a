"""Lets the calls under way finish before uvicorn is told to stop, since that ends MCP's streams at once."""

import asyncio
import time

from pydantic_core import from_json
from starlette.requests import Request
from starlette.types import ASGIApp, Receive, Scope, Send

from agent_reach.server.gate import refused
from agent_reach.server.limits import MAX_ANONYMOUS_BYTES, read_body, replaying

SECONDS_TO_FINISH = 20

_SECONDS_TO_FOLLOW_UP = 1


class Draining:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._open = 0
        self._deadline: float | None = None
        self._last_mcp_answer = 0.0

    def begin(self, *_: object) -> None:
        """A second signal ends the wait."""
        self._deadline = time.monotonic() + SECONDS_TO_FINISH * (self._deadline is None)

    @property
    def is_over(self) -> bool:
        now = time.monotonic()
        is_idle = not self._open and now >= self._last_mcp_answer + _SECONDS_TO_FOLLOW_UP
        return self._deadline is not None and (is_idle or now >= self._deadline)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif self._deadline is None:
            await self._serve(scope, receive, send)
        elif body := await _follow_up(Request(scope, receive)):
            await self._serve(scope, replaying(body, receive), send)
        else:
            await refused(503, "The server is stopping.", {"Retry-After": "1"})(scope, receive, send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_mcp = scope["path"] == "/mcp"
        will_end = not (is_mcp and scope["method"] == "GET")
        self._open += will_end
        try:
            await self._app(scope, receive, send)
        except asyncio.CancelledError:  # uvicorn would log a traceback for each request that it has cut off itself
            if not self.is_over:
                raise
        finally:
            self._open -= will_end
            if is_mcp and scope["method"] == "POST":
                self._last_mcp_answer = time.monotonic()


async def _follow_up(request: Request) -> bytes | None:
    """The body of what an MCP call under way may still need: its user's answer, its cancellation, or the list of
    tools, which the SDK's client asks for before it hands a result over.
    """
    if (request.method, request.scope["path"]) != ("POST", "/mcp"):
        return None
    if not isinstance(body := await read_body(request, MAX_ANONYMOUS_BYTES), bytes):
        return None
    try:
        message = from_json(body)
    except ValueError:
        return None
    is_needed = isinstance(message, dict) and message.get("method") in (None, "notifications/cancelled", "tools/list")
    return body if is_needed else None
