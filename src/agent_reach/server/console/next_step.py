"""Decides what a page with nothing to show tells the owner to do. `parts.next_step` draws it."""

import shlex
from typing import NamedTuple

from starlette.requests import Request

from agent_reach.engine import Engine
from agent_reach.server.discovery import public_url

_A_TOOL = '''from agent_reach import register


@register(risk="low")
def get_weather(city: str) -> str:
    """Tell the weather in a city."""
    return "sunny"'''
_A_REQUEST = """--json '{"query": "What can you do?", "conversation": "first"}'"""


class NextStep(NamedTuple):
    """What to do next. `name` is that of a phrase in the section `next_step`, and `page` is where to do it.

    `code` is a command or a program to copy, and `mcp_url` is the address for an MCP client.
    """

    name: str
    page: str = ""
    code: str = ""
    mcp_url: str = ""


def next_step(engine: Engine, request: Request) -> NextStep:
    """Return the first thing that stands between this server and its first recorded request."""
    if step := _for_working_tools(engine):
        return step
    if not engine.config.max_events:
        return NextStep("unrecorded")
    url = public_url(request, engine.config.console_url)
    takes_tokens = request.app.state.console.sessions is not None
    header = ['-H "Authorization: Bearer $REACH_TOKEN"'] if takes_tokens else []
    command = " \\\n  ".join([f"curl {shlex.quote(url + '/v1/route')}", *header, _A_REQUEST])
    return NextStep("send" if takes_tokens else "send_as_user", code=command, mcp_url=f"{url}/mcp")


def _for_working_tools(engine: Engine) -> NextStep | None:
    """A server's tools stay in the catalogue when it goes down, so a catalogue may have tools of which none works."""
    servers = engine.servers.health()
    failing = {server.name for server in servers if server.is_failing}
    if any(tool.handler is None or tool.handler.source not in failing for tool in engine.catalog.values()):
        return None
    if any(server.state == "starting" for server in servers):
        return NextStep("starting", "servers")
    if failing:
        return NextStep("down", "servers")
    if engine.servers.held_tools():
        return NextStep("held", "approvals")
    return NextStep("none_listed", "servers") if servers else NextStep("no_tools", code=_A_TOOL)
