"""The console: the owner's web pages, rendered on the server. Each has a module and a template of the same name."""

from fastapi import FastAPI

from agent_reach.reach import Reach
from agent_reach.server.console import (
    approvals,
    calls,
    connect,
    deciding,
    login,
    misses,
    overview,
    playground,
    servers,
    static,
    tools,
    traces,
)
from agent_reach.server.console.catalog_summary import CatalogInspector
from agent_reach.server.console.page import ConsoleState
from agent_reach.server.console.sessions import ConsoleSessions


def add_console(app: FastAPI, reach: Reach, sessions: ConsoleSessions | None) -> None:
    """Add the console's pages to `app`. Without `sessions`, signing in is left to an outer application."""
    app.state.console = ConsoleState(reach, sessions, CatalogInspector(reach))
    if sessions is not None:
        app.include_router(login.router, include_in_schema=False)
    # `static` comes last, because it has the catch-all route.
    for page in (overview, playground, traces, misses, approvals, deciding, calls, tools, servers, connect, static):
        app.include_router(page.router, include_in_schema=False)
