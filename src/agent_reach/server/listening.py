"""Runs the application on a port until the process is told to stop."""

import asyncio
import signal
import socket
import time

import uvicorn
from starlette.types import ASGIApp, Receive, Scope, Send

from agent_reach.background import BackgroundLoop
from agent_reach.errors import ConfigError
from agent_reach.server.gate import refused
from agent_reach.server.protocol import Http

SECONDS_TO_FINISH = 20

_SECONDS_TO_CLOSE = 2
_SECONDS_BETWEEN_LOOKS = 0.1


def bound(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error.strerror or error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(app: ASGIApp, listener: socket.socket, loop: BackgroundLoop) -> None:
    """On the loop that holds the MCP sessions, so that a call changes no threads. A second signal ends the wait."""
    draining = _Draining(app)
    earlier = {number: signal.signal(number, draining.begin) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        loop.run(_serve(draining, listener))
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


async def _serve(draining: "_Draining", listener: socket.socket) -> None:
    config = uvicorn.Config(
        draining,
        http=Http,
        ws="none",
        log_config=None,
        access_log=False,
        server_header=False,
        timeout_graceful_shutdown=_SECONDS_TO_CLOSE,
    )
    server = uvicorn.Server(config)
    serving = asyncio.create_task(server.serve([listener]))
    while not (draining.is_over or serving.done()):
        await asyncio.wait([serving], timeout=_SECONDS_BETWEEN_LOOKS)
    server.handle_exit(signal.SIGTERM, None)
    await serving


class _Draining:
    """Lets the calls under way finish before uvicorn is told to stop, since that ends MCP's streams at once."""

    def __init__(self, app: ASGIApp) -> None:
        self._app = app
        self._open = 0
        self._deadline: float | None = None

    def begin(self, *_: object) -> None:
        self._deadline = time.monotonic() + SECONDS_TO_FINISH * (self._deadline is None)

    @property
    def is_over(self) -> bool:
        return self._deadline is not None and (not self._open or time.monotonic() >= self._deadline)

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        is_refused = self._deadline is not None and scope["type"] == "http"
        will_end = scope["type"] == "http" and (scope["method"], scope["path"]) != ("GET", "/mcp")
        app = refused(503, "The server is stopping.", {"Retry-After": "1"}) if is_refused else self._app
        self._open += will_end
        try:
            await app(scope, receive, send)
        finally:
            self._open -= will_end
