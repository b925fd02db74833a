import asyncio
import html
import logging
import re
import signal
import threading
from contextlib import asynccontextmanager
from contextvars import ContextVar
from urllib.parse import urljoin

import httpx2
import pytest
from fastapi import FastAPI, HTTPException
from mcp import Client
from mcp.client.streamable_http import streamable_http_client
from starlette.applications import Starlette
from starlette.middleware.cors import CORSMiddleware
from starlette.routing import Mount
from starlette.testclient import TestClient

from agent_reach import Agent, ConfigError, Context, ReachConfig, Tool
from agent_reach.server import create_app
from agent_reach.testing import ScriptedModel
from tests.gateways import HELLO, MODES, answering, talk, use
from tests.helpers import run_python, start_python, tool_of
from tests.mounted import by_session, running

TOKEN = "owner".ljust(16, "-")


def get_caller(context: Context):
    return f"{context.user} of {context.tenant}"


@pytest.fixture
def agent_with(closing, with_worker):
    def agent_with(*tools, model=None, **settings):
        tools = [tool_of(get_caller), Tool("pay", handler=lambda: "paid", risk="high"), *tools]
        agent = closing(Agent(ReachConfig(encoder="keywords", **settings), tools, model=model))
        with_worker(agent.reach)
        return agent

    return agent_with


def under_ai(app, **options):
    outer = FastAPI(**options)
    outer.mount("/ai", app)
    return outer


@pytest.fixture
def visit(closing):
    """Gives a function from a session's name to a client of this app, which is mounted at /ai."""

    def visit(app):
        outer = under_ai(app)
        return lambda name: closing(TestClient(outer, "http://testserver/ai", cookies={"session": name}))

    return visit


@asynccontextmanager
async def mcp_of(url, session):
    async with (
        httpx2.AsyncClient(cookies={"session": session}, timeout=60, verify=False) as client,
        streamable_http_client(f"{url}/mcp", http_client=client) as streams,
    ):
        yield streams


def nested(app):
    return Starlette(routes=[Mount("/{team}", Starlette(routes=[Mount("/ai", app)]))])


# How the app is served, uvicorn's options, the path that the server is asked for, and the part that a proxy strips.
LAYOUTS = {
    "alone": (lambda app: app, {}, "", ""),
    "mounted": (under_ai, {}, "/ai", ""),
    "nested": (nested, {}, "/%E5%AE%A2%E6%9C%8D%201/ai", ""),
    "uvicorn's root path": (under_ai, {"root_path": "/edge"}, "/ai", "/edge"),
    "FastAPI's root path": (lambda app: under_ai(app, root_path="/edge"), {}, "/ai", "/edge"),
}


@pytest.mark.filterwarnings("ignore:The `root_path` parameter is deprecated")
@pytest.mark.parametrize(("wrap", "options", "path", "stripped"), LAYOUTS.values(), ids=LAYOUTS)
def test_everything_is_served_under_the_path(agent_with, closing, caplog, wrap, options, path, stripped):
    root = stripped + path
    with (
        running(wrap(create_app(agent_with(), by_session)), **options) as url,
        httpx2.Client(base_url=url + path, cookies={"session": "admin"}, verify=False) as client,
    ):
        assert httpx2.get(f"{url}{path}/health", verify=False).json() == {"status": "ok"}
        servers = httpx2.URL(client.get("/openapi.json").json().get("servers", [{"url": "/"}])[0]["url"])
        assert servers.raw_path.decode() == (root or "/")
        for mode in MODES:
            answer = talk(mcp_of(url + path, "u1"), lambda client: use(client, "get_caller"), mode=mode)
            assert answer.content[0].text == "u1 of acme"

        waiting = client.post("/v1/call", json={"name": "pay"}).json()
        assert client.get("/").headers["location"] == f"{root}/console"
        assert f"Path={root}/console;" in client.get("/console?lang=zh").headers["set-cookie"]
        for page in ("", "/playground?q=pay", "/traces", "/misses", "/approvals", "/tools", "/tools/one?name=pay"):
            text = client.get(f"/console{page}").raise_for_status().text
            links = [html.unescape(link) for link in re.findall(r'(?:href|src|action)="([^"]*)"', text)]
            assert len(links) > 8
            assert [link for link in links if not urljoin(f"{root}/console{page}", link).startswith(root)] == []
            assert "logout" not in text
        assert client.get("/console/static/console.css").headers["content-type"].startswith("text/css")
        approved = client.post("/console/approvals/approve", data={"id": waiting["id"]}, headers={"Origin": url})
        assert approved.headers["location"].startswith(f"{root}/console/calls/one?id=")
        assert client.get(f"/v1/tasks/{waiting['id']}").json()["status"] == "ok"
    assert [record.message for record in caplog.records if record.levelno >= logging.ERROR] == []


def test_without_authenticate_the_tokens_apply_and_the_cookie_keeps_to_the_path(agent_with, visit):
    agent = agent_with(token=TOKEN, tokens={"bot": {"token": "b" * 16, "tenant": "acme"}})
    client = visit(create_app(agent))("")
    assert client.post("/v1/call", json={"name": "get_caller"}).status_code == 401
    bot = {"Authorization": f"Bearer {'b' * 16}"}
    assert client.post("/v1/call", json={"name": "get_caller"}, headers=bot).json()["value"] == "bot of acme"
    assert client.get("/console", headers=bot).status_code == 403
    assert 'action="/ai/console/login?next=tools"' in client.get("/console/tools").text
    signed_in = client.post("/console/login", data={"token": TOKEN})
    assert (signed_in.status_code, signed_in.url.path) == (200, "/ai/console")
    assert "Path=/ai/console;" in signed_in.history[0].headers["set-cookie"]
    signed_out = client.post("/console/logout", headers={"Origin": "http://testserver"})
    assert (signed_out.status_code, signed_out.url.path) == (401, "/ai/console/login")


def test_further_tokens_work_without_the_owners(agent_with, visit):
    client = visit(create_app(agent_with(tokens={"bot": {"token": "b" * 16}})))("")
    answers = [client.get("/v1/tasks", headers={"Authorization": f"Bearer {token}"}) for token in ("b" * 16, "")]
    assert [answer.status_code for answer in answers] == [200, 401]


def test_mistakes_are_named(agent_with, visit, caplog):
    agent = agent_with()
    with pytest.raises(ConfigError, match="Pass authenticate=, or set REACH_TOKEN"):
        create_app(agent)
    with pytest.raises(TypeError, match=r"Agent\(reach=reach\)"):
        create_app(agent.reach, by_session)
    with pytest.raises(TypeError, match="must be a function"):
        create_app(agent, Context())
    with pytest.raises(TypeError, match="must return a Context or None, not str"):
        visit(create_app(agent, lambda _: "u1"))("").get("/v1/tasks")
    with pytest.raises(ValueError, match="empty tenant"):
        visit(create_app(agent, lambda _: Context("m", ["reach:approve"], tenant="")))("").get("/v1/approvals")
    visit(create_app(agent_with(token=TOKEN), lambda _: Context("u1", ["reach:aprove"])))("").get("/v1/tasks")
    assert "'reach:aprove', which is not one of" in caplog.text
    assert "does not use the settings token, tokens and oidc" in caplog.text


def refusing(request):
    if request.cookies["session"] == "expired":
        raise HTTPException(303, {"why": "expired"}, {"Location": "/login"})
    return by_session(request)


async def refusing_async(request):
    return refusing(request)


@pytest.mark.parametrize("authenticate", [refusing, refusing_async, lambda request: refusing_async(request)])
def test_none_is_401_and_an_http_exception_is_passed_on(agent_with, visit, authenticate):
    client = visit(create_app(agent_with(), authenticate))
    assert client("u1").get("/v1/tasks").json() == []
    paths = ["/v1/tasks", "/mcp", "/metrics", "/openapi.json", "/console", "/console/login"]
    assert {client("nobody").get(path).status_code for path in paths} == {401}
    expired = client("expired").get("/console", follow_redirects=False)
    assert (expired.status_code, expired.headers["location"]) == (303, "/login")
    assert expired.json() == {"detail": {"why": "expired"}}


@pytest.mark.parametrize(
    ("name", "statuses"),
    [("admin", [200] * 3), ("manager", [200] * 3), ("tenant-admin", [403] * 3), ("u1", [403] * 3)],
)
def test_scopes_give_the_powers_and_no_tenant_has_the_owners(agent_with, visit, name, statuses):
    client = visit(create_app(agent_with(), by_session))
    call_id = client("u2").post("/v1/call", json={"name": "pay"}).json()["id"]
    asked = [("GET", "/console"), ("GET", "/v1/stats"), ("POST", f"/v1/approvals/{call_id}/approve")]
    assert [client(name).request(*request).status_code for request in asked] == statuses


def test_a_caller_with_no_user_sees_nothing_of_others(agent_with, visit):
    model, finish = ScriptedModel("One.", "Two."), threading.Event()
    agent = agent_with(Tool("export", handler=lambda: finish.wait(30), asynchronous=True), model=model)
    client = visit(create_app(agent, by_session))
    visitor = client("visitor")
    others = [client("u1"), client("operator"), visitor]
    ids = [each.post("/v1/call", json={"name": name}).json()["id"] for each in others for name in ("pay", "export")]
    finish.set()
    assert len(set(ids)) == 6
    assert [visitor.get(path).json() for path in ("/v1/approvals", "/v1/tasks")] == [[], []]
    for call_id in ids:
        assert visitor.get(f"/v1/tasks/{call_id}").status_code == 404
        asked = visitor.post("/v1/call", json={"name": "get_task", "arguments": {"task_id": call_id}})
        assert asked.json()["status"] in ("invalid", "failed")
    for text in ("My password is swordfish.", "What was said?"):
        visitor.post("/v1/chat", json={"text": text}).raise_for_status()
    assert "swordfish" not in str(model.requests[1].messages)
    for path, body in {"route": {"query": "x"}, "call": {"name": "pay"}, "chat": {"text": "x"}}.items():
        assert visitor.post(f"/v1/{path}", json=body | {"conversation": "c"}).status_code == 403
    assert visitor.post("/v1/call", json={"name": "pay"}, headers={"Idempotency-Key": "k"}).status_code == 403


@pytest.mark.parametrize("mode", MODES)
def test_mcp_calls_act_for_their_own_caller(agent_with, mode):
    session = ContextVar("session", default=None)
    agent = agent_with(Tool("get_session", handler=lambda: session.get()))
    outer = under_ai(create_app(agent, by_session))

    async def with_variable(scope, receive, send):
        session.set(dict(scope.get("headers", ())).get(b"cookie", b"").decode())
        await outer(scope, receive, send)

    with running(with_variable) as url:

        def ask(name, tool, **arguments):
            options = {"mode": mode, "elicitation_callback": answering("accept")}
            return talk(mcp_of(f"{url}/ai", name), lambda c: use(c, tool, **arguments), **options).content[0].text

        assert [ask(name, "get_session") for name in ("u1", "u2")] == ["session=u1", "session=u2"]
        assert ask("manager", "pay") == "paid"
        waiting = agent.reach.call("pay")
        agent.reach.approve(waiting.id)
        assert ["paid" in ask(name, "get_task", task_id=waiting.id) for name in ("operator", "visitor")] == [
            True,
            False,
        ]


def test_mcp_works_on_one_event_loop_after_another(agent_with):
    client = TestClient(under_ai(create_app(agent_with(), by_session)), cookies={"session": "u1"})
    hello = {"jsonrpc": "2.0", "id": 1, "method": "initialize", "params": HELLO}
    for _ in range(2):  # outside a `with` block, each request has a new loop
        assert "agent-reach" in client.post("/ai/mcp", json=hello).text


@pytest.mark.slow
def test_the_outer_server_stops_cleanly_while_an_mcp_session_is_open(closing):
    code = """
        import socket, uvicorn
        from fastapi import FastAPI
        from agent_reach import Agent, Context, ReachConfig
        from agent_reach.server import create_app

        app = FastAPI()
        app.mount("/ai", create_app(Agent(ReachConfig(encoder="keywords"), []), lambda _: Context("u1")))
        listener = socket.create_server(("127.0.0.1", 0))
        print(listener.getsockname()[1], flush=True)
        try:
            uvicorn.Server(uvicorn.Config(app, log_level="warning")).run([listener])
        except KeyboardInterrupt:
            print("stopped")
    """
    process = closing(start_python(code))

    async def stop_during_a_session(url):
        async with Client(mcp_of(url, ""), mode="legacy") as client:
            await client.list_tools()
            process.send_signal(signal.SIGINT)
            return await asyncio.to_thread(process.communicate, timeout=30)

    try:
        url = f"http://127.0.0.1:{int(process.stdout.readline())}/ai"
        assert asyncio.run(stop_during_a_session(url)) == ("stopped\n", "")
    finally:
        process.kill()


def test_another_site_gets_only_what_the_applications_cors_policy_can_refuse(agent_with, closing):
    agent, site = agent_with(), {"Origin": "https://shop.example"}
    outer = CORSMiddleware(under_ai(create_app(agent, by_session)), [site["Origin"]], ["POST"])
    client = closing(TestClient(outer, "http://api.example/ai", cookies={"session": "admin"}))
    call_id = client.post("/v1/call", json={"name": "pay"}, headers=site).json()["id"]
    form = {"url": "/console/approvals/approve", "data": {"id": call_id}}
    refused = [
        client.post(**form, headers=site),
        client.post(**form, headers={"Origin": "null", "Sec-Fetch-Site": "same-site"}),
        client.post(**form),
        client.post(f"/v1/approvals/{call_id}/approve", headers=site),
        client.post(f"/v1/approvals/{call_id}/approve", headers=site | {"Content-Type": "text/plain;application/json"}),
    ]
    assert ([each.status_code for each in refused], len(agent.reach.pending())) == ([403] * 5, 1)
    client.post(**form, headers={"Origin": "https://proxy.example", "Sec-Fetch-Site": "same-origin"})
    assert agent.reach.pending() == []


def test_each_user_has_their_own_request_rate(agent_with, visit):
    client = visit(create_app(agent_with(request_rate="1/h"), by_session))
    names = ["admin", "tenant-admin", "u1", "admin"]
    assert [client(name).get("/v1/tasks").status_code for name in names] == [200, 200, 200, 429]


def test_the_outer_applications_state_is_read_and_left_as_it_is(agent_with):
    outer = under_ai(create_app(agent_with(), lambda request: Context(request.state.principal)))

    @outer.middleware("http")
    async def identify(request, call_next):
        request.state.principal = "u1"
        response = await call_next(request)
        response.headers["X-Principal"] = request.state.principal
        return response

    answer = TestClient(outer).post("/ai/v1/call", json={"name": "get_caller"})
    assert (answer.json()["value"], answer.headers["x-principal"]) == ("u1 of None", "u1")


@pytest.mark.slow
def test_a_missing_extra_is_named_and_stdio_needs_no_fastapi():
    printed = run_python("""
        import sys
        from agent_reach import ConfigError

        def attempt(missing, statement):
            sys.modules[missing] = None
            try:
                exec(statement)
                print("imported")
            except ConfigError as error:
                print(error)
            del sys.modules[missing]

        attempt("mcp", "import agent_reach.server")
        attempt("mcp", "from agent_reach.cli.gateway import mcp; mcp()")
        attempt("fastapi", "import agent_reach.server.stdio")
        attempt("fastapi", "from agent_reach.server import create_app")
    """)
    assert [line.split()[-1] for line in printed.splitlines()] == ["'.[server]'", "'.[mcp]'", "imported", "'.[server]'"]
