"""Runs the application on a port until the process is told to stop."""

import asyncio
import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from agent_reach.background import BackgroundLoop
from agent_reach.errors import ConfigError
from agent_reach.server.draining import Draining
from agent_reach.server.protocol import Http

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
    """On the loop that holds the MCP sessions, so that a call changes no threads."""
    draining = Draining(app)
    earlier = {number: signal.signal(number, draining.begin) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        loop.run(_serve(draining, listener))
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)


async def _serve(draining: Draining, listener: socket.socket) -> None:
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
