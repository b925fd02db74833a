"""The console: pages for the owner, rendered on the server. Each has a module, and a template of the same name."""

from fastapi import FastAPI

from agent_reach.reach import Reach
from agent_reach.server.console import approvals, entrance, misses, overview, playground, tools, traces
from agent_reach.server.console.inventory import Inventory
from agent_reach.server.console.notices import Notices
from agent_reach.server.console.visit import Console
from agent_reach.server.gate import Keys


def add_console(app: FastAPI, reach: Reach, keys: Keys) -> None:
    app.state.console = Console(reach, keys, Inventory(reach), Notices())
    for page in (overview, playground, traces, misses, approvals, tools, entrance):  # the last takes what is left
        app.include_router(page.router, include_in_schema=False)
