"""Runs the application on a port with uvicorn, and lets the calls under way finish when it is told to stop."""

import asyncio
import logging
import signal
import socket
import time
from collections.abc import Awaitable

import uvicorn
from mcp.types import CONNECTION_CLOSED, INTERNAL_ERROR
from pydantic_core import from_json
from starlette.requests import Request
from starlette.responses import JSONResponse
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from agent_reach.background import BackgroundLoop
from agent_reach.errors import ConfigError
from agent_reach.server.access import AuthMiddleware
from agent_reach.server.api.deps import encode_sse
from agent_reach.server.auth import CONSOLE
from agent_reach.server.limits import MAX_ANONYMOUS_BYTES, read_body, replay_body

MAX_HEADER_BYTES = 64 * 2**10
SECONDS_TO_FINISH = 20
POLL_INTERVAL = 0.1

_SECONDS_TO_CLOSE = 2
_SECONDS_TO_KEEP_ALIVE = 5
_SECONDS_TO_FOLLOW_UP = 1
_STOPPING = "The server is stopping, and has done nothing with this request."
_CUT_OFF = "The server stopped during the request. What it asked for may have happened."


def bind_socket(host: str, port: int) -> socket.socket:
    """Return a socket that listens on this address. Raises `ConfigError`."""
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error.strerror or error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(app: ASGIApp, listener: socket.socket, loop: BackgroundLoop) -> None:
    """Serve until SIGINT or SIGTERM. `loop` is the one that holds the MCP sessions, so a call changes no threads."""
    draining = DrainingMiddleware(app)
    earlier = {number: signal.signal(number, draining.begin) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        loop.run(_serve(draining, listener))
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


def uvicorn_config(app: ASGIApp) -> uvicorn.Config:
    """Return the settings that uvicorn is run with."""
    logging.getLogger("uvicorn.error").addFilter(_is_not_about_an_upgrade)
    return uvicorn.Config(
        app,
        http="h11",  # httptools has no limit on headers, and drops the body of a request that offers an upgrade
        h11_max_incomplete_event_size=MAX_HEADER_BYTES,
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_keep_alive=_SECONDS_TO_KEEP_ALIVE,  # after a response only: uvicorn has no timeout for headers
        timeout_graceful_shutdown=_SECONDS_TO_CLOSE,
    )


class DrainingMiddleware:
    """Lets the requests under way finish before uvicorn is told to stop, since that ends MCP's streams at once.

    While it drains, it refuses new requests with 503, except follow-ups, which only finish what had begun.
    """

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._open = 0
        self._deadline: float | None = None
        self._follow_up_deadline = 0.0

    def begin(self, *_: object) -> None:
        """Start to drain. This is the signal handler, and a second signal ends the wait."""
        self._deadline = time.monotonic() + (SECONDS_TO_FINISH if self._deadline is None else 0)

    @property
    def is_over(self) -> bool:
        """Whether draining has begun, and all requests have ended or their time is up."""
        now = time.monotonic()
        is_idle = not self._open and now >= self._follow_up_deadline
        return self._deadline is not None and (is_idle or now >= self._deadline)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Serve a request, or refuse it if the server is draining."""
        if scope["type"] != "http":
            await self._app(scope, receive, send)
        elif self._deadline is None:
            await self._serve(scope, receive, send)
            if scope["method"] == "POST" and scope["path"].startswith(("/mcp", CONSOLE)):
                self._follow_up_deadline = time.monotonic() + _SECONDS_TO_FOLLOW_UP
        else:
            await self._serve_or_refuse(scope, receive, send)

    async def _serve_or_refuse(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = await _body_if_follow_up(Request(scope, receive))
        except asyncio.CancelledError:  # by uvicorn, whose own wait has ended
            body = None
        if body is None:
            refusal = _error_body(scope, INTERNAL_ERROR, _STOPPING)
            await _send_error(self._app, JSONResponse(refusal, 503, {"Retry-After": "1"}), scope, receive, send)
        else:
            await self._serve(scope, replay_body(body, receive), send)

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        weight = 0 if (scope["method"], scope["path"]) == ("GET", "/mcp") else 1  # that stream never ends by itself
        response = _TrackedResponse(send)
        self._open += weight
        try:
            await self._app(scope, receive, response)
        except asyncio.CancelledError:  # uvicorn would log a traceback for each request that it has cut off itself
            if not self.is_over:
                raise
            await response.cut_off(self._app, scope, receive)
        finally:
            self._open -= weight


class _TrackedResponse:
    """Remembers how much of a response has been sent, so that one which is cut off can still be ended properly."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._last: Message | None = None

    def __call__(self, message: Message) -> Awaitable[None]:
        self._last = message
        return self._send(message)

    async def cut_off(self, app: ASGIApp, scope: Scope, receive: Receive) -> None:
        if self._last is None:  # not 503, which invites another try
            error = JSONResponse(_error_body(scope, CONNECTION_CLOSED, _CUT_OFF), 500)
            await _send_error(app, error, scope, receive, self._send)
        elif scope["path"] in ("/v1/chat", "/mcp") and self._last.get("more_body", "status" in self._last):
            last_event = encode_sse("error", {"detail": _CUT_OFF}) if scope["path"] == "/v1/chat" else b""
            await self._send({"type": "http.response.body", "body": last_event})


async def _serve(draining: DrainingMiddleware, listener: socket.socket) -> None:
    server = uvicorn.Server(uvicorn_config(draining))
    serving = asyncio.create_task(server.serve([listener]))
    while not (draining.is_over or serving.done()):
        await asyncio.wait([serving], timeout=POLL_INTERVAL)
    server.handle_exit(signal.SIGTERM, None)
    await serving


def _is_not_about_an_upgrade(record: logging.LogRecord) -> bool:
    """Java's client offers HTTP/2 with every request. That is served all the same, so it deserves no warning."""
    return not str(record.msg).startswith(("Unsupported upgrade request", "No supported WebSocket library"))


async def _send_error(app: ASGIApp, error: JSONResponse, scope: Scope, receive: Receive, send: Send) -> None:
    await (app.refuse(error, scope, receive, send) if isinstance(app, AuthMiddleware) else error(scope, receive, send))


def _error_body(scope: Scope, mcp_code: int, message: str) -> dict[str, object]:
    if scope["path"] == "/mcp":
        return {"jsonrpc": "2.0", "id": None, "error": {"code": mcp_code, "message": message}}
    return {"detail": message}


async def _body_if_follow_up(request: Request) -> bytes | None:
    """The body of a request that only finishes what had begun, such as the page to which a form leads."""
    method, path = request.method, request.scope["path"]
    if (method, path) == ("DELETE", "/mcp") or (method == "GET" and path.startswith(CONSOLE)):
        return b""
    if (method, path) != ("POST", "/mcp"):
        return None
    body = await read_body(request, MAX_ANONYMOUS_BYTES)
    return body if isinstance(body, bytes) and _serves_an_open_call(body) else None


def _serves_an_open_call(body: bytes) -> bool:
    """True for a user's answer, a cancellation, and the list of tools, which the SDK's client gets with a result."""
    try:
        message = from_json(body)
    except ValueError:
        return False
    return isinstance(message, dict) and message.get("method") in (None, "notifications/cancelled", "tools/list")
