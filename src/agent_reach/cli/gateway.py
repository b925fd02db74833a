"""`reach mcp` and `reach serve`."""

import getpass
import secrets
import signal
import sys
from typing import Annotated

import typer

from agent_reach.cli.options import Scopes, StateFile, ToolFiles, User, context_of, opened, warn_of_unused_overrides
from agent_reach.cli.output import say
from agent_reach.errors import needing_extra
from agent_reach.reach import Reach
from agent_reach.server.grant import Grant


def mcp(tools: ToolFiles = None, user: User = None, scope: Scopes = None, state: StateFile = None) -> None:
    """Serve the tools to an MCP client, on stdin and stdout."""
    with needing_extra("mcp", "reach mcp"):
        from agent_reach.server import stdio
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    wire = stdio.Wire()
    with opened(tools, state=state, wait=False) as reach:
        reach._loop.start(_look_over(reach))
        reach._loop.run(stdio.serve(reach, Grant(context_of(user, scope), getpass.getuser()), wire))


def serve(
    tools: ToolFiles = None,
    port: Annotated[int, typer.Option(min=0, max=65535, help="0 takes a free one.")] = 8765,
    host: Annotated[str, typer.Option(help="The address to listen on.")] = "127.0.0.1",
    allow_host: Annotated[list[str] | None, typer.Option(help="A name that clients reach it by; repeatable.")] = None,
    user: User = None,
    scope: Scopes = None,
    state: StateFile = None,
) -> None:
    """Serve the tools over HTTP, with MCP at /mcp."""
    with needing_extra("server", "reach serve"):
        from agent_reach.server import app, listening
    with listening.bound(host, port) as listener, opened(tools, state=state, wait=False) as reach:
        token = reach.config.token.get_secret_value() if reach.config.token else secrets.token_urlsafe(24)
        grants = {token: Grant(context_of(user, scope), getpass.getuser())}
        address = f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"
        say(f"MCP is at {address}/mcp", aside=True)
        if not reach.config.token:
            say(f"Send the header Authorization: Bearer {token}\nSet REACH_TOKEN to keep one token.", aside=True)
        reach._loop.start(_look_over(reach))
        listening.serve(app.application(reach, grants, [host, *(allow_host or ())]), listener, reach._loop)


async def _look_over(reach: Reach) -> None:
    await reach._servers.await_all()
    reach._servers.report_slow()
    warn_of_unused_overrides(reach)
