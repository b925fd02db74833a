import asyncio
import html
import json
import re
import shlex
import sys

import httpx2
from fastapi import FastAPI
from mcp.client.oauth import authorize_in_browser
from starlette.responses import Response
from starlette.testclient import TestClient

from agent_reach import Agent, Context, ReachConfig
from agent_reach.accounts import server as accounts_server
from agent_reach.server import create_app
from agent_reach.server.console.i18n import PHRASES
from agent_reach.sources.mcp.health import CAUSES
from agent_reach.types.context import ConversationKey
from tests.console.reading import TOOLS, words
from tests.helpers import wait_until
from tests.mcp_servers import Scripted, config
from tests.oauth_server import Notes, Provider, listening


def code_in(page):
    return html.unescape(re.search(r"<pre>(.*?)</pre>", page.text, re.DOTALL)[1])


def test_each_server_has_its_state_and_what_to_do_with_the_failing_first(console):
    client = console(config(archive=Scripted(), billing={"command": "no-such-program"}, chat={"args": []}))
    client.reach.call("archive__a", context=Context("u1"))
    page = client.get("/console/servers")
    assert re.search(
        "billing down .*no-such-program.* Install the program.* Last errors .* chat invalid entry .* Correct its entry"
        ".* archive up .* 1 in the catalogue Sessions One for each user: 1 open",
        words(page),
    )
    assert re.fullmatch(r"reach doctor --tools \S+mcp.json --state \S+state.db", code_in(page))
    assert re.findall(r'href="/console/servers#(\w+)', client.get("/console").text) == ["billing", "chat"]
    assert "cannot run: billing, chat" in words(client.get("/console/tools"))
    assert "has listed no tools yet" in words(client.get("/console/tools/one?name=billing__pay"))


def test_every_cause_has_advice():
    assert {key for key in PHRASES if key.startswith("cause.")} == {f"cause.{each}" for each in [*CAUSES, "invalid"]}


def test_no_secret_of_an_entry_is_shown(console, closing):
    url = closing(listening(lambda _: Response(status_code=404)))
    prints_itself = ["-S", "-c", "import os, sys; sys.exit(f'{os.environ[\"API_KEY\"]} {sys.argv[1]}')"]
    client = console(
        config(
            remote={"type": "sse", "url": f"{url}/s/SECRET1path/sse?k=SECRET2query", "oauth": False},
            local={
                "command": sys.executable,
                "args": [*prints_itself, "postgres://me:SECRET3word@db/shop"],
                "env": {"API_KEY": "SECRET4value"},
            },
        )
    )
    assert "SECRET" in str(client.reach.engine.servers.problems)
    for page in (client.get("/console/servers"), client.get("/console")):
        assert "SECRET" not in page.text
        assert "postgres://me:***" in page.text
        assert "404" in page.text


def test_a_server_says_how_to_sign_in_and_then_who_has(console, closing, monkeypatch):
    monkeypatch.setattr(accounts_server, "SECONDS_BETWEEN_LOOKS", 0.02)
    monkeypatch.setattr("webbrowser.open", closing(httpx2.Client(follow_redirects=True, verify=False)).get)
    provider = Provider()
    notes = Notes(provider)
    closing(listening(provider.app))
    closing(listening(notes.app))
    client = console(config(notes={"url": notes.url}), credentials_key="k" * 32)
    page = client.get("/console/servers")
    assert re.search("notes needs a sign-in .* Nobody is signed in", words(page))
    assert code_in(page).startswith("reach login notes --tools ")
    assert "notes needs a sign-in" in words(client.get("/console"))
    accounts = client.reach.engine.servers.get("notes").accounts
    for person in (ConversationKey(), ConversationKey("ada", tenant="north")):
        asyncio.run(authorize_in_browser(accounts.account(person).auth))
    wait_until(lambda: "notes up" in words(client.get("/console/servers")))
    page = words(client.get("/console/servers"))
    assert "The operator signed in ada Tenant north signed in" in page
    assert not [token for token in provider.issued if token in page]


def test_when_the_only_server_is_down_the_pages_lead_to_it(console):
    client = console(config(billing={"command": "no-such-program"}))
    for page in (client.get("/console"), client.get("/console/tools")):
        assert "because an MCP server is not available" in words(page)
        assert 'href="/console/servers">Check the servers' in page.text


def test_without_tools_the_page_gives_one_that_loads(console, tmp_path):
    client = console()
    assert code_in(client.get("/console/servers")) == "reach import"
    (file := tmp_path / "first.py").write_text(code_in(client.get("/console/tools")))
    client.reach.load(file)
    assert client.reach.call("get_weather", {"city": "Oslo"}).value == "sunny"


def test_without_traffic_the_overview_gives_a_request_that_works_under_a_path(console, closing):
    assert "Bearer $REACH_TOKEN" in code_in(console(*TOOLS).get("/console"))
    assert "Set max_events above 0" in words(console(*TOOLS, max_events=0).get("/console"))
    agent, app = closing(Agent(ReachConfig(encoder="keywords"), TOOLS)), FastAPI()
    app.mount("/ai", create_app(agent, lambda _: Context("owner", ["reach:owner"])))
    client = closing(TestClient(app, "http://localhost"))
    page = client.get("/ai/console")
    assert "http://localhost/ai/mcp" in words(page)
    _, url, _, body = shlex.split(code_in(page).replace("\\\n", ""))
    assert client.post(url, json=json.loads(body)).status_code == 200
    assert '<dd id="routes">1<' in client.get("/ai/console").text
