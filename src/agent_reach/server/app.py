"""What `reach serve` serves: the HTTP API, MCP and the console, behind one gate."""

from collections.abc import Collection, Mapping
from importlib.metadata import version

from fastapi import FastAPI
from starlette.types import ASGIApp

from agent_reach.agent.agent import Agent
from agent_reach.server.api import records, turns, watching
from agent_reach.server.api.answering import PROBLEMS, answer_errors
from agent_reach.server.console import add_console
from agent_reach.server.gate import Gate, Keys
from agent_reach.server.gateway import Request, mcp_server
from agent_reach.server.grant import Grant
from agent_reach.server.limits import Limits, check_rate
from agent_reach.server.metrics import Metrics
from agent_reach.server.streamable import Streamable


def application(agent: Agent, grants: Mapping[str, Grant], hosts: Collection[str]) -> ASGIApp:
    check_rate(agent.reach.config.request_rate)
    mcp, keys = Streamable(mcp_server(agent.reach, _grant_of)), Keys(grants)
    app = FastAPI(
        title="Agent-Reach",
        version=version("agent-reach-router"),
        docs_url=None,  # those pages load their scripts from a CDN
        redoc_url=None,
        redirect_slashes=False,
        generate_unique_id_function=lambda route: route.name,
        lifespan=lambda _: mcp.running(),
        telemetry={"tracing": False, "logs": False, "operation_spans": False},  # they would hold tokens and requests
    )
    agent.reach._state.journal.secrets |= set(grants)
    app.state.agent, app.state.metrics = agent, Metrics(agent.reach)
    for router in (turns.router, records.router):
        app.include_router(router, prefix="/v1", responses=PROBLEMS)
    app.include_router(watching.router)
    add_console(app, agent.reach, keys)
    answer_errors(app)
    return Gate(Limits(mcp.before(app), agent.reach.config.request_rate), keys, hosts)


def _grant_of(request: Request) -> Grant:
    assert request.request is not None
    grant: Grant = request.request.state.grant
    return grant
