"""Signing in and deciding in Chromium, through nginx with TLS, for a console that is served alone or mounted."""

import shutil
import socket
import subprocess
from contextlib import contextmanager
from pathlib import Path

import pytest
from fastapi import FastAPI
from playwright.sync_api import expect

from agent_reach import Context, Tool
from agent_reach.server import create_app
from agent_reach.server.lifecycle import bind_socket
from tests.helpers import wait_until, write
from tests.mounted import by_session, running

pytestmark = pytest.mark.browser

OWNER, MANAGER = "o" * 16, "m" * 16
TOKENS = {"token": OWNER, "tokens": {"manager": {"token": MANAGER, "scopes": ["reach:approve"], "tenant": "acme"}}}
FORWARDING = "proxy_set_header Host $http_host; proxy_set_header X-Forwarded-Proto $scheme;"
CERTIFICATE = "req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=localhost -keyout key -out cert"
CONFIGURATION = """
    daemon off; master_process off; pid nginx.pid;
    events {{}}
    http {{
        access_log off;
        client_body_temp_path .; proxy_temp_path .; fastcgi_temp_path .; uwsgi_temp_path .; scgi_temp_path .;
        server {{
            listen 127.0.0.1:{port} ssl;
            ssl_certificate cert; ssl_certificate_key key;
            client_max_body_size 4m;
            location {stripped}/ {{ proxy_pass {upstream}/; proxy_http_version 1.1; proxy_redirect off; {headers} }}
        }}
    }}
"""
# The headers that nginx sets (by default it rewrites Host), the path that it strips, and where the app is mounted.
LAYOUTS = {
    "as the manual says": (FORWARDING, "", ""),
    "rewriting Host": ("", "", ""),
    "stripping a path": ("", "/reach", ""),
    "mounted": (FORWARDING, "", "/tools/ai"),
    "mounted and stripping a path": ("", "/edge", "/ai"),
}


@contextmanager
def nginx(port, **values):
    program = shutil.which("nginx") or shutil.which("nginx", path="/usr/sbin")
    assert program, "These tests need nginx."
    subprocess.run(["openssl", *CERTIFICATE.split()], check=True, capture_output=True)
    write("nginx.conf", CONFIGURATION.format(port=port, **values))

    def is_listening():
        assert process.poll() is None
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with subprocess.Popen([program, "-p", Path.cwd(), "-c", "nginx.conf", "-e", "stderr"]) as process:
        try:
            wait_until(is_listening)
            yield
        finally:
            process.terminate()


@pytest.fixture
def paid():
    return []


@pytest.fixture
def deploy(make_agent, closing, paid):
    """Serves a console behind nginx, with one call that waits. Gives its public address and its `Reach`."""

    def deploy(headers, stripped, mount, authenticate=None):
        with bind_socket("127.0.0.1", 0) as free:
            port = free.getsockname()[1]
        console = f"https://localhost:{port}{stripped}{mount}/console"
        settings = ({} if authenticate else TOKENS) | ({"console_url": console} if stripped and not mount else {})
        agent = make_agent(Tool("pay", handler=lambda: paid.append(1), risk="high"), encoder="keywords", **settings)
        agent.reach.call("pay", context=Context("u1", tenant="acme"))
        app = create_app(agent, authenticate)
        if mount:
            app, inner = FastAPI(), app
            app.mount(mount, inner)
        upstream = closing(running(app, root_path=stripped if mount else ""))
        closing(nginx(port, stripped=stripped, upstream=upstream, headers=headers))
        return console, agent.reach

    return deploy


@pytest.fixture
def context(browser, closing):
    return closing(browser.new_context(locale="en", ignore_https_errors=True))


def sign_in(page, token):
    page.get_by_label("Token").fill(token)
    page.get_by_role("button", name="Sign in").click()


def approve(page):
    page.get_by_role("button", name="Approve and run").first.click()


def addresses_on(page):
    return page.locator("[href], [src], [action]").evaluate_all("all => all.map(e => e.href || e.src || e.action)")


@pytest.mark.parametrize("layout", LAYOUTS.values(), ids=LAYOUTS)
def test_an_approver_signs_in_and_decides_at_the_public_address(deploy, context, paid, layout):
    (console, reach), page, answers = deploy(*layout), context.new_page(), []
    call_id = reach.pending()[0].id
    context.on("response", lambda response: answers.append((response.url, response.status)))
    page.goto(f"{console}/approvals?page=1")
    sign_in(page, MANAGER)
    expect(page).to_have_url(f"{console}/approvals?page=1")
    (cookie,) = context.cookies()
    assert (cookie["secure"], cookie["httpOnly"]) == (True, True)
    assert console.endswith(cookie["path"])

    other_tab = context.new_page()
    other_tab.goto(console)
    other_tab.get_by_role("button", name="Sign out").click()
    expect(other_tab.get_by_label("Token")).to_be_visible()
    assert context.cookies() == []
    context.add_cookies([cookie])
    page.locator("form").evaluate_all(
        "all => all.forEach(e => e.insertAdjacentHTML('beforeend', `<input hidden name=x value=${'x'.repeat(3e6)}>`))"
    )
    approve(page)
    expect(page.get_by_role("alert")).to_contain_text("nothing was decided")
    sign_in(page, MANAGER)
    expect(page).to_have_url(f"{console}/approvals?page=1")
    foreign = {"form": {"id": call_id}, "headers": {"Origin": "https://localhost:1"}}
    assert context.request.post(f"{console}/approvals/approve", **foreign).status == 403
    assert paid == []

    approve(page)
    expect(page.get_by_role("status")).to_be_visible()
    assert (paid, reach.engine.state.stores.ledger.get(call_id).decided_by) == ([1], "manager")
    assert (f"{console}/static/console.css", 200) in answers
    assert [url for url in [*dict(answers), *addresses_on(page)] if not url.startswith(console)] == []


def test_the_owners_link_sets_a_secure_cookie_and_the_navigation_fits_a_phone(deploy, context):
    (console, _), page = deploy(*LAYOUTS["as the manual says"]), context.new_page()
    page.set_viewport_size({"width": 390, "height": 740})
    page.goto(f"{console}/login?token={OWNER}")
    assert (page.url, context.cookies()[0]["secure"]) == (console, True)
    expect(links := page.locator("header nav a")).to_have_count(7)
    for link in links.all():
        expect(link).to_be_in_viewport(ratio=1)


@pytest.mark.parametrize("layout", ["mounted", "mounted and stripping a path"])
def test_an_approver_whom_the_application_has_signed_in_decides(deploy, context, paid, layout):
    (console, _), page = deploy(*LAYOUTS[layout], by_session), context.new_page()
    context.add_cookies([{"name": "session", "value": "manager", "domain": "localhost", "path": "/"}])
    page.goto(console)
    expect(page).to_have_url(f"{console}/approvals")
    expect(page.locator("header")).to_contain_text("manager · acme")
    approve(page)
    expect(page.get_by_role("status")).to_be_visible()
    assert paid == [1]
    assert [url for url in addresses_on(page) if not url.startswith(console)] == []
