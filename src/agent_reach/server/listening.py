"""Runs the application on a port until the process is told to stop."""

import signal
import socket

import uvicorn
from starlette.types import ASGIApp

from agent_reach.background import BackgroundLoop
from agent_reach.errors import ConfigError

SECONDS_TO_FINISH = 20


def bound(host: str, port: int) -> socket.socket:
    try:
        listener = socket.create_server((host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET)
    except OSError as error:
        raise ConfigError(f"Cannot listen on {host}, port {port}: {error.strerror or error}.") from None
    listener.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return listener


def serve(app: ASGIApp, listener: socket.socket, loop: BackgroundLoop) -> None:
    """On the loop that holds the MCP sessions, so that a call changes no threads. A second signal ends it at once."""
    config = uvicorn.Config(
        app, log_config=None, access_log=False, ws="none", timeout_graceful_shutdown=SECONDS_TO_FINISH
    )
    server = uvicorn.Server(config)
    earlier = {number: signal.signal(number, server.handle_exit) for number in (signal.SIGINT, signal.SIGTERM)}
    try:
        loop.run(server.serve([listener]))
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
