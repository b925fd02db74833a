"""The console as a person uses it: in Chromium, against `reach serve` with the real encoder."""

import json
import os
import re
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx2
import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from agent_reach import Agent, ReachConfig, Tool
from agent_reach.server import create_app
from tests.console.reading import PAGES
from tests.gateways import serving, talk, use
from tests.helpers import SHOP, run_reach, wait_until, write
from tests.mounted import CALLERS, by_session, running
from tests.oauth_server import Notes, Provider, listening

pytestmark = pytest.mark.browser

MARKUP = (
    """</title></pre>"'><img src=x id=planted onerror="document.title='ran'"><script>document.title='ran'</script>"""
)
NOTES = f"""
    from agent_reach import register

    @register(risk="high", description={MARKUP!r})
    def post_note(text: str):
        with open("notes.txt", "a") as notes:
            notes.write("posted\\n")
        return text
"""
SERVED = ["--tools", str(SHOP), "--tools", "notes.py", "--state", "state.db"]


@pytest.fixture
def served(encoder, closing, monkeypatch):
    monkeypatch.setenv("REACH_ROUTER_TOP_K", "1")  # so that a miss is easy to make
    write("notes.py", NOTES)
    return closing(serving(*SERVED))


@pytest.fixture
def ask(served, closing):
    """Posts to the API, as an agent would."""
    client = closing(httpx2.Client(headers={"Authorization": f"Bearer {served.token}"}, timeout=120))
    return lambda action, **body: client.post(f"{served.url}/v1/{action}", json=body).raise_for_status().json()


@pytest.fixture
def page(browser, served, closing):
    """Without the content policy, so that escaping and the gate have to hold by themselves."""
    page = closing(browser.new_context(base_url=served.url, locale="en", bypass_csp=True)).new_page()
    page.goto(f"/console/login?token={served.token}")
    assert page.url == f"{served.url}/console"
    return page


@pytest.fixture
def other_site():
    """Another port of the same host, to which the browser sends the console's cookie all the same."""
    with ThreadingHTTPServer(("127.0.0.1", 0), partial(SimpleHTTPRequestHandler, directory=os.getcwd())) as server:
        threading.Thread(target=server.serve_forever).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


def test_a_miss_is_taught_and_then_routes_right(page, ask):
    request = "Run the blue parrot on B1007"
    assert "get_customer_profile" not in ask("route", query=request, conversation="c")["tools"]
    ask("call", name="get_customer_profile", arguments={"customer_id": "B1007"}, conversation="c")
    page.get_by_role("link", name="Misses").click()
    expect(page.locator("article")).to_contain_text("Still missed")
    page.get_by_role("button", name="Teach get_customer_profile").click()
    page.get_by_role("button", name="for everyone").click()
    expect(page.locator("article")).to_contain_text("Now routes right")
    assert ask("route", query=request)["tools"][0] == "get_customer_profile"

    with page.expect_download() as download:
        page.get_by_role("link", name="CSV").click()
    download.value.save_as("misses.csv")
    assert run_reach("eval", "misses.csv", *SERVED, "--fail-under", "1").returncode == 0

    page.get_by_role("button", name="Undo").click()
    expect(page.locator("article")).to_contain_text("Still missed")


def test_a_request_that_is_missed_only_after_another_does_not_pass_for_fixed(page, ask):
    assert "list_reviews" in ask("route", query="and do people like it?")["tools"]
    for request in ("Is the K2 keyboard in stock?", "and do people like it?"):
        ask("route", query=request, conversation="c")
    ask("call", name="list_reviews", arguments={"sku": "K2"}, conversation="c")
    page.goto("/console/misses")
    expect(page.locator("article")).to_contain_text("Still missed")
    page.get_by_role("button", name="Teach list_reviews").click()
    page.get_by_role("button", name="for everyone").click()
    expect(page.locator("article")).to_contain_text("Now routes right")


def test_an_approval_runs_its_call_once(page, ask):
    ask("call", name="post_note", arguments={"text": "hello"})
    tabs = [page, page.context.new_page()]
    for tab in tabs:
        tab.goto("/console/approvals")
    assert not Path("notes.txt").exists()
    for tab in tabs:
        tab.get_by_role("button", name="Approve and run").click()
        expect(tab.locator("main")).to_contain_text("post_note has run.")
        tab.wait_for_load_state()
    page.reload()
    assert Path("notes.txt").read_text() == "posted\n"


def test_the_approver_changes_the_arguments_and_invalid_ones_decide_nothing(page, ask):
    def submit(arguments):
        field = page.get_by_role("textbox", name="Change the arguments")
        if not field.is_visible():
            page.get_by_text("Change the arguments").click()
            assert json.loads(field.input_value()) == {"text": "hello"}
        field.fill(arguments)
        expect(page.get_by_role("button", name="Approve and run")).to_be_hidden()
        assert page.evaluate("document.documentElement.scrollWidth") <= 360
        page.get_by_role("button", name="Run with these arguments").click()

    ask("call", name="post_note", arguments={"text": "hello"})
    page.set_viewport_size({"width": 360, "height": 740})
    page.goto("/console/approvals")
    for arguments, complaint in [('{"txet": "bye"}', "Did you mean 'text'?"), ('{"text": ', "cut off"), (" ", "empty")]:
        submit(arguments)
        expect(page.get_by_role("status")).to_contain_text(complaint)
    assert not Path("notes.txt").exists()
    submit('{"text": "bye"}')
    expect(page.get_by_role("status")).to_contain_text("post_note has run.")
    expect(page.get_by_role("status")).to_contain_text('changed its arguments to {"text":"bye"}')
    assert Path("notes.txt").read_text() == "posted\n"


def test_markup_stays_text(page, ask):
    def stays_text(where, text=MARKUP):
        expect(page.locator(where).first).to_contain_text(text)
        assert page.locator("#planted, script").count() == 0
        assert (page.title() == "ran") is False

    ask("route", query=MARKUP, conversation="<b id=planted>")
    ask("call", name="get_weather", arguments={"city": "Shanghai"}, conversation="<b id=planted>")
    ask("call", name="post_note", arguments={"text": MARKUP}, conversation="<b id=planted>")
    page.goto("/console/approvals")
    stays_text("article p")
    assert json.loads(page.locator(".arguments").inner_text()) == {"text": MARKUP}
    page.get_by_role("button", name="Approve and run").click()
    stays_text("[role=status]")
    for address in ("/console/tools/one?name=post_note", "/console/tools", "/console/misses", "/console/traces"):
        page.goto(address)
        stays_text("main")
    page.locator("td a").click()
    stays_text(".request")
    stays_text("li:last-child .result")
    page.get_by_role("link", name="Try in the playground").click()
    expect(page.get_by_label("Request")).to_have_value(MARKUP)
    stays_text("table")


def test_another_origin_cannot_approve(page, ask, served, other_site):
    call_id, address = ask("call", name="post_note", arguments={"text": "x"})["id"], f"{served.url}/console/approvals"
    form = f'<form method="post" action="{address}/approve"><button name="id" value="{call_id}">Win</button></form>'
    for policy in ("origin", "no-referrer"):
        write(f"{policy}.html", f'<meta name="referrer" content="{policy}">{form}')
        page.goto(f"{other_site}/{policy}.html")
        with page.expect_response(f"{address}/approve") as refusal:
            page.get_by_role("button").click()
        assert refusal.value.status == 403
        assert "reach_" in refusal.value.request.all_headers()["cookie"]
        page.wait_for_url(f"{address}/approve")
    page.goto(address)
    expect(page.get_by_role("button", name="Approve and run")).to_be_visible()
    assert not Path("notes.txt").exists()


def test_a_mounted_console_keeps_to_its_path_and_takes_only_its_own_forms(browser, other_site, closing):
    paid, answers = [], []
    agent = closing(Agent(ReachConfig(encoder="keywords"), [Tool("pay", handler=lambda: paid.append(1), risk="high")]))
    app = FastAPI()
    app.mount("/tools/ai", create_app(agent, by_session))
    url = closing(running(app))
    console = f"{url}/tools/ai/console"
    call_id = agent.reach.call("pay", context=CALLERS["u1"]).id
    page = closing(browser.new_context(locale="en")).new_page()
    page.context.add_cookies([{"name": "session", "value": "admin", "url": url}])

    form = f'<form method="post" action="{console}/approvals/approve"><button name="id" value="{call_id}">Go</button>'
    page.goto(f"{other_site}/{write('form.html', form)}")
    page.get_by_role("button").click()
    expect(page.locator("body")).to_contain_text("another site are refused")
    assert paid == []

    page.on("response", lambda response: answers.append((response.url, response.status)))
    page.goto(f"{url}/tools/ai")
    for name in ("Playground", "Traces", "Misses", "Tools", "Approvals"):
        page.locator("nav").first.get_by_role("link", name=name).click()
        page.wait_for_url(f"{console}/{name.lower()}")
    page.get_by_role("button", name="Approve and run").click()
    expect(page.get_by_role("status")).to_contain_text("pay has run.")
    page.get_by_role("link", name="中文").click()
    page.goto(console)
    expect(page.locator("html")).to_have_attribute("lang", "zh-Hans")
    assert paid == [1]
    assert (f"{console}/static/console.css", 200) in answers
    assert [each for each in answers if each[1] >= 400 or not each[0].startswith(f"{url}/tools/ai")] == []


def test_another_origin_cannot_frame_the_console(browser, served, other_site, closing):
    page = closing(browser.new_context()).new_page()
    page.goto(f"{served.url}/console/login?token={served.token}")
    write("frame.html", f'<iframe src="{served.url}/console/approvals"></iframe>')
    with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
        page.goto(f"{other_site}/frame.html")
    expect(page.frame_locator("iframe").locator("nav")).to_have_count(0)


def test_the_examples_traffic_fits_a_phone_in_both_languages_within_the_policy(browser, served, ask, closing):
    traffic = [sys.executable, SHOP.with_name("traffic.py"), "--state", "state.db", "--conversations", "40"]
    subprocess.run(traffic, check=True, timeout=120)
    ask("route", query="W" * 3000, conversation="long")
    ask("call", name="post_note", arguments={"text": "W" * 3000}, conversation="long")
    for locale, title in (("en", "Overview"), ("zh-CN", "概览")):
        phone = {"locale": locale, "viewport": {"width": 360, "height": 740}, "base_url": served.url}
        page, complaints = closing(browser.new_context(**phone)).new_page(), []
        page.on("console", lambda message, complaints=complaints: complaints.append(message.text))
        page.goto(f"/console/login?token={served.token}")
        expect(page.locator("h1")).to_have_text(title)
        expect(page.locator(".chart")).to_have_count(6)
        for address in [*PAGES, "/console/traces/one?conversation=long", "/console/playground?q=K2+stock"]:
            assert page.goto(address).ok
            assert page.evaluate("document.documentElement.scrollWidth") <= 360, address
        assert not complaints


def test_a_user_connects_an_account_through_the_link_that_their_mcp_client_got(browser, closing, monkeypatch):
    provider = Provider()
    closing(listening(provider.app))
    closing(listening((notes := Notes(provider)).app))
    write("servers.json", json.dumps({"mcpServers": {"notes": {"url": notes.url}}}))
    monkeypatch.setenv("REACH_ENCODER", "keywords")
    monkeypatch.setenv("REACH_CREDENTIALS_KEY", "k" * 32)
    monkeypatch.setenv("REACH_TOKENS", json.dumps({"ada": {"token": "a" * 16}}))
    served = closing(serving("--tools", "servers.json"))._replace(token="a" * 16)
    thread = closing(ThreadPoolExecutor(1))  # Playwright has this thread's event loop

    def call(name):
        return thread.submit(talk, served.mcp(), lambda client: use(client, name)).result().content[0].text

    page = closing(browser.new_context(locale="en")).new_page()
    page.goto(re.search(r"http://\S+/connect/\w+", call("notes__reach_sign_in"))[0])
    page.get_by_label("Your token").fill("a" * 16)
    page.get_by_role("button", name="Continue").click()
    page.get_by_role("link", name="Continue").click()
    expect(page.get_by_text("Your account at notes is connected")).to_be_visible()
    wait_until(lambda: call("notes__whoami") == "ada")
