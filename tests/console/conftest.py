import shutil

import pytest
from starlette.testclient import TestClient

from agent_reach import Agent, Context, ReachConfig
from agent_reach.server.app import application
from agent_reach.server.auth import Principal

OFFLINE = ["--disable-background-networking", "--disable-component-update", "--disable-sync", "--disable-quic"]
SETTINGS = {"encoder": "keywords", "router_top_k": 1, "retry_delay": 0, "state": "state.db"}
GRANTS = {
    "owners": Principal(Context(), "owner", is_owner=True),
    "managers": Principal(Context("m", ["reach:approve"]), "m"),
}


@pytest.fixture
def console(closing, state, with_worker):
    """A signed-in browser, less the drawing, on a server with these tools and settings. Its `reach` is the server's."""

    def console(*tools, **settings):
        agent, address = (
            closing(Agent(ReachConfig(**SETTINGS | {"state": state} | settings), tools)),
            "http://localhost",
        )
        client = closing(TestClient(application(agent, GRANTS, []), address, headers={"Origin": address}))
        client.get("/console/login?token=owners")
        client.agent, client.reach = agent, with_worker(agent.reach)
        return client

    return console


@pytest.fixture(scope="module")
def browser():
    from playwright.sync_api import sync_playwright

    chromium = shutil.which("chromium")
    assert chromium, "These tests need chromium on PATH."
    with sync_playwright() as playwright, playwright.chromium.launch(executable_path=chromium, args=OFFLINE) as browser:
        yield browser
