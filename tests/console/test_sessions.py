"""Who stays signed in, who may open what, and what a person sees when a request is refused."""

import html
import re
import time
from pathlib import Path
from unittest.mock import Mock

import httpx2
import pytest
from fastapi import FastAPI
from starlette.testclient import TestClient

from agent_reach import Context, StateError, Tool
from agent_reach.server import create_app
from agent_reach.server.app import application
from agent_reach.server.auth import Principal, TokenStore, principal_of_user
from agent_reach.server.console.sessions import SECONDS_SIGNED_IN, SECONDS_WITHOUT_STATE
from agent_reach.server.lifecycle import DrainingMiddleware
from agent_reach.server.limits import MAX_BODY_BYTES
from tests.console.reading import PAGES, words
from tests.helpers import wait_until
from tests.mounted import by_session
from tests.oauth_server import Provider, listening

ADDRESS = "http://localhost"
APPROVALS = "/console/approvals"
PAY = Tool("pay", handler=lambda: "paid in full", risk="high")
TOKENS = {
    "owners": Principal(Context(), "owner", is_owner=True),
    "managers": principal_of_user(Context("mia", ["reach:approve"], tenant="acme")),
    "users": principal_of_user(Context("u1", ["reach:approve-own"], tenant="acme")),
    "bots": principal_of_user(Context("bot", ["reach:stats"])),
}


@pytest.fixture
def replica(make_agent, state):
    """Starts another server on the same state."""

    def replica(**settings):
        agent, tokens = make_agent(PAY, encoder="keywords", state=state, **settings), TokenStore(TOKENS)
        app = application(agent, tokens, [])
        app.reach, app.tokens = agent.reach, tokens
        return app

    return replica


@pytest.fixture
def visit(closing):
    """A browser that signs in with a token, or has a copy of another's cookies."""

    def visit(app, token=None, *, like=None, address=ADDRESS, **options):
        client = closing(TestClient(app, address, headers={"Origin": address}, **options))
        if like is not None:
            client.cookies.update(like.cookies)
        if token is not None:
            client.post("/console/login", data={"token": token})
        return client

    return visit


def waiting(app):
    return app.reach.call("pay", context=Context("u1", tenant="acme")).id


def sign_in_at(page, client, token="owners"):
    action = html.unescape(re.search(r'<form[^>]* action="([^"]*)"', page.text)[1])
    return client.post(action, data={"token": token})


def break_state(monkeypatch, app):
    monkeypatch.setattr(app.reach.engine.state.stores._database, "transaction", Mock(side_effect=StateError("Gone.")))


def test_signing_out_ends_that_browsers_session_on_every_replica_and_no_other(replica, visit):
    first, second = replica(), replica()
    leaving, staying = visit(first, "owners"), visit(first, "owners")
    copies = [visit(first, like=leaving), visit(second, like=leaving, address=f"{ADDRESS}:8")]
    assert [copy.get(APPROVALS).status_code for copy in copies] == [200, 200]
    restarted = visit(replica(), like=leaving)
    leaving.post("/console/logout")
    assert {copy.get(page).status_code for copy in [*copies, restarted] for page in PAGES} == {401}
    assert visit(replica(), like=staying).get(APPROVALS).status_code == 200


@pytest.mark.parametrize("reason", ["", "长" * 300_000], ids=["small", "large"])
def test_a_form_after_signing_out_decides_nothing_and_leads_back_to_its_page(replica, visit, reason):
    app = replica()
    client, call_id, page = visit(app, "owners"), waiting(app), f"{ADDRESS}{APPROVALS}?page=2"
    visit(app, like=client).post("/console/logout")
    form = {"data": {"id": call_id, "reason": reason}, "headers": {"Referer": f"{page}&notice=1"}}
    refused = client.post(f"{APPROVALS}/deny", **form)
    assert (refused.status_code, refused.request.method) == (401, "GET")
    assert "nothing was decided" in words(refused)
    in_chinese = client.get(html.unescape(re.search(r'href="([^"]*lang=zh)"', refused.text)[1]))
    assert "没有做出任何决定" in words(in_chinese)
    assert sign_in_at(sign_in_at(in_chinese, client, "wrong"), client).url == page
    assert [each.id for each in app.reach.pending()] == [call_id]


def test_a_deep_link_is_opened_after_signing_in(replica, visit):
    client, link = visit(replica()), f"{ADDRESS}/console/playground?q=%E4%BB%98+a%26b&user=u1"
    assert sign_in_at(client.get(link), client).url == link


@pytest.mark.parametrize("target", ["//a.example", "https://a.example", "/\\a.example", "../v1/tasks", "logout", "a\n"])
def test_signing_in_never_leads_out_of_the_console(replica, visit, target):
    client = visit(replica(), follow_redirects=False)
    refused = client.post(f"{APPROVALS}/deny", headers={"Referer": target.strip()})
    assert refused.headers["location"] == "/console/login?next=approvals&unsent=1"
    assert client.get("/console/login", params={"token": "owners", "next": target}).headers["location"] == "/console"


def test_a_session_expires(replica, visit, monkeypatch):
    client, later = visit(replica(), "owners"), time.time() + SECONDS_SIGNED_IN
    monkeypatch.setattr(time, "time", lambda: later)
    assert client.get(APPROVALS).status_code == 401


def test_a_session_follows_its_token(replica, visit):
    app, owner = replica(), {"owners": TOKENS["owners"]}
    client = visit(app, "managers")
    for tokens, status in [
        ({"a new one": TOKENS["owners"], "managers": TOKENS["managers"]}, 200),
        (owner | {"managers": principal_of_user(Context("mia", tenant="acme"))}, 403),
        (owner | {"managers": principal_of_user(Context("mia", ["reach:approve"]))}, 401),
        (owner | {"a new one": TOKENS["managers"]}, 401),
        (owner, 401),
    ]:
        app.tokens.replace(tokens)
        assert client.get(APPROVALS).status_code == status


def test_erasing_a_user_ends_their_sessions_and_drops_notices_that_may_quote_them(replica, visit):
    app = replica()
    user, owner = visit(app, "users"), visit(app, "owners")
    notice = owner.post(f"{APPROVALS}/approve", data={"id": "c_none"}).url
    assert 'role="status"' in owner.get(notice).text
    app.reach.erase(user="u1", tenant="acme")
    assert user.get(APPROVALS).status_code == 401
    assert 'role="status"' not in owner.get(notice).raise_for_status().text


@pytest.mark.sqlite
def test_while_the_state_is_broken_only_the_owner_signs_in_and_only_briefly(replica, visit, monkeypatch):
    Path("state.db").write_text("not a database, and long enough to be read as one")
    app = replica()
    assert visit(app).post("/console/login", data={"token": "managers"}).status_code == 503
    assert "not a database" not in visit(app, "managers").get("/console").text
    owner = visit(replica(), like=visit(app, "owners"))
    assert "not a database" in words(owner.get("/console"))
    assert "Nothing was decided" in words(owner.post(f"{APPROVALS}/deny", data={"id": "c_1"}))
    Path("state.db").unlink()
    assert [owner.get(page).status_code for page in PAGES] == [200, *[401] * (len(PAGES) - 1)]
    later = time.time() + SECONDS_WITHOUT_STATE
    monkeypatch.setattr(time, "time", lambda: later)
    assert owner.get("/console").status_code == 401


def test_a_broken_state_revives_a_cookie_for_nothing_but_the_overview(replica, visit, monkeypatch):
    first, second = replica(), replica()
    client = visit(first, "owners")
    here, there = visit(first, like=client), visit(second, like=client)
    client.post("/console/logout")
    for app in (first, second):
        break_state(monkeypatch, app)
    assert {here.get(page).status_code for page in PAGES} == {401}
    assert [page for page in PAGES if 'name="token"' not in there.get(page).text] == ["/console"]


def test_signing_out_while_the_state_is_broken_takes_effect_when_it_is_back(replica, visit, monkeypatch):
    app = replica()
    client = visit(app, "owners")
    copy = visit(replica(), like=client)
    with monkeypatch.context() as patch:
        break_state(patch, app)
        assert "This browser is signed out" in words(client.post("/console/logout"))
    assert not client.cookies
    wait_until(lambda: copy.get(APPROVALS).status_code == 401)


@pytest.mark.parametrize(("token", "name"), [("managers", "mia"), ("users", "u1")])
def test_an_approver_gets_only_the_approvals_and_decides_under_their_name(replica, visit, token, name):
    app = replica()
    client, call_id = visit(app), waiting(app)
    landed = sign_in_at(client.get("/console/tools"), client, token)
    assert landed.url.path == client.get("/console").url.path == APPROVALS
    assert re.findall(r'href="([^"]*)"', re.search(r"<nav>.*?</nav>", landed.text, re.DOTALL)[0]) == [APPROVALS]
    assert f"{name} · acme" in words(landed)
    others = [*set(PAGES) - {"/console", APPROVALS}, "/console/servers", "/console/misses/export", f"{APPROVALS}x"]
    for answer in [*map(client.get, others), client.post("/console/misses/teach")]:
        assert answer.status_code == 403
        assert "only for the server's owner" in words(answer)
    client.post(f"{APPROVALS}/approve", data={"id": call_id})
    assert app.reach.engine.state.stores.ledger.get(call_id).decided_by == name


def test_a_token_that_may_decide_nothing_gets_no_session(replica, visit):
    client = visit(replica())
    assert "needs the scope reach:approve" in words(client.post("/console/login", data={"token": "bots"}))
    assert not client.cookies


@pytest.mark.parametrize("token", ["owners", "managers"])
def test_the_cookie_opens_neither_the_api_nor_mcp(replica, visit, token):
    client = visit(replica(), token)
    cookie = {"Cookie": "=".join(*client.cookies.items())}
    for headers in (cookie, {"Authorization": f"Bearer {next(iter(client.cookies.values()))}"}):
        assert {client.get(path, headers=headers).status_code for path in ("/v1/approvals", "/mcp")} == {401}


def test_a_notice_reaches_another_replica_and_no_other_person(replica, visit):
    first, second = replica(), replica()
    client = visit(first, "managers")
    notice = client.post(f"{APPROVALS}/deny", data={"id": "c_none"}).url
    readers = [visit(second, like=client), visit(first, "users"), visit(first, "owners")]
    assert ['role="status"' in reader.get(notice).text for reader in readers] == [True, False, False]


def test_a_notice_that_cannot_be_stored_is_shown_at_once(replica, visit, monkeypatch):
    app = replica()
    client = visit(app, "owners")
    monkeypatch.setattr(app.reach.engine.state.stores.console, "add_notice", Mock(side_effect=StateError("Full.")))
    assert 'role="status"' in client.post(f"{APPROVALS}/deny", data={"id": "c_none"}).text


def test_every_refusal_is_a_page_that_says_what_became_of_the_form(replica, visit, monkeypatch):
    app = replica()
    client, form = visit(app, "owners", raise_server_exceptions=False), f"{APPROVALS}/deny"
    (draining := DrainingMiddleware(app)).begin()
    answers = {
        400: client.post(form, content="[" * 1000),
        401: client.post(form, headers={"Authorization": "Bearer wrong"}),
        403: client.post(form, headers={"Origin": "http://localhost:8"}),
        405: client.post("/console/nowhere"),
        413: client.post(form, content="x" * (MAX_BODY_BYTES + 1)),
        421: client.post(form, headers={"Host": "a.example"}),
        429: visit(replica(request_rate="1/h"), "owners").post(form),
        503: visit(draining, like=client).post(form),
    }
    assert all("nothing was decided" in words(answer).lower() for answer in answers.values())
    monkeypatch.setattr("agent_reach.server.console.page.PageContext.load_notice", Mock(side_effect=KeyError("inner")))
    answers[500] = client.post(form)
    assert "may have taken effect" in words(answers[500])
    for status, answer in answers.items():
        assert (answer.status_code, answer.headers["content-type"]) == (status, "text/html; charset=utf-8")
        assert "default-src 'none'" in answer.headers["content-security-policy"]
    assert int(answers[429].headers["retry-after"]) > 0


def test_a_mounted_applications_approver_gets_the_approvals_and_others_get_a_page(make_agent, visit):
    def authenticate(request):
        assert request.cookies["session"] != "broken"
        return by_session(request)

    outer = FastAPI()
    outer.mount("/ai", create_app(make_agent(PAY, encoder="keywords"), authenticate))
    for session, path, status, said in [
        ("manager", "/ai/", 200, "manager · acme"),
        ("manager", "/ai/console/traces", 403, "only for the server's owner"),
        ("u1", f"/ai{APPROVALS}", 403, "needs the scope reach:approve"),
        ("nobody", f"/ai{APPROVALS}", 401, "Sign in to the application first"),
        ("broken", f"/ai{APPROVALS}", 500, "Something went wrong"),
    ]:
        answer = visit(outer, cookies={"session": session}, raise_server_exceptions=False).get(path)
        assert answer.status_code == status
        assert said in words(answer)


def test_the_path_of_the_console_url_is_in_links_whether_or_not_a_proxy_strips_it(replica, visit):
    client = visit(replica(console_url="https://a.example/v1/console"))
    assert client.get("/console/login?token=owners").url.path == "/v1/console"
    assert client.get("/v1/tasks", headers={"Authorization": "Bearer owners"}).json() == []
    signed_in = client.post("/console/login", data={"token": "owners"}, headers={"Origin": "https://a.example"})
    assert "Secure" in signed_in.history[0].headers["set-cookie"]


def test_a_user_of_the_company_provider_signs_in_until_their_token_expires(replica, visit, closing, monkeypatch):
    company = Provider()
    closing(listening(company.app))
    company.clients["gateway"] = {}
    oidc = {"issuer": company.url, "audience": "reach", "client_id": "gateway", "roles_claim": "sub"}
    app = replica(oidc=oidc | {"roles": {"ada": ["reach:approve"]}}, credentials_key="k" * 32)
    url = closing(listening(lambda _: app))
    tab = closing(httpx2.Client(base_url=url, headers={"Origin": url}, follow_redirects=True, verify=False))
    button = html.unescape(re.search(r'href="([^"]*oidc[^"]*)"', tab.get(f"{APPROVALS}?page=2").text)[1])
    for company.person, said in [(None, "did not succeed"), ("eve", "needs the scope reach:approve")]:
        assert said in words(tab.get(button))
    company.person, call_id = "ada", waiting(app)
    assert tab.get(button).url == f"{url}{APPROVALS}?page=2"
    tab.post(f"{APPROVALS}/approve", data={"id": call_id})
    assert app.reach.engine.state.stores.ledger.get(call_id).decided_by == "ada"
    assert tab.get("/console/traces").status_code == 403
    for settings, status in [(app.reach.config.oidc, 200), (oidc, 401)]:
        assert visit(replica(oidc=settings), like=tab, address=url).get(APPROVALS).status_code == status
    later = time.time() + 3600
    monkeypatch.setattr(time, "time", lambda: later)
    assert tab.get(APPROVALS).status_code == 401
