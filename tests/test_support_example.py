"""The example in examples/support, run by uvicorn and driven over HTTP."""

import json
import os
import shutil
import socket
import subprocess
import sys

import httpx2
import pytest

from tests.helpers import ROOT, sql, wait_until
from tests.model_server import calls

pytestmark = pytest.mark.slow


class Application:
    def __init__(self, model_url):
        self._listener = socket.create_server(("127.0.0.1", 0))
        self._url = f"http://127.0.0.1:{self._listener.getsockname()[1]}"
        self._settings = {
            "REACH_BASE_URL": model_url,
            "REACH_ENCODER": "keywords",
            "REACH_WEBHOOKS": json.dumps({"support": {"url": f"{self._url}/hooks/reach"}}),
        }
        self.start()

    def start(self):
        command = [sys.executable, "-m", "uvicorn", "app:app", "--fd", str(self._listener.fileno())]
        self._process = subprocess.Popen(command, env=os.environ | self._settings, pass_fds=[self._listener.fileno()])

    def kill(self):
        self._process.kill()
        self._process.wait()

    def close(self):
        self.kill()
        self._listener.close()

    def request(self, caller, method, path, body=None):
        return httpx2.request(
            method, self._url + path, json=body, headers={"Cookie": f"session={caller}"}, timeout=60, verify=False
        )

    def chat(self, caller, text=None):
        return self.request(caller, "POST", "/ai/v1/chat", {"text": text}).json()


@pytest.fixture
def app(server):
    shutil.copytree(ROOT / "examples/support", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".reach"))
    application = Application(server.url)
    yield application
    application.close()


def refund(amount, order_id="O-1"):
    return calls("refund_order", {"order_id": order_id, "amount": amount})


def refunds(shop):
    return [amount for (amount,) in sql(f".reach/{shop}.db", "SELECT amount FROM refunds")]


def test_a_large_refund_is_approved_at_a_lower_amount_after_a_restart(app, server):
    server.script = [refund(5), "Refunded.", refund(500, "O-9"), "No such order.", refund(500), "It waits.", "Paid."]
    small, impossible, large = (app.chat("north-customer", f"Refund {what}") for what in ("5", "O-9", "500"))
    assert [reply["calls"][0]["status"] for reply in (small, impossible, large)] == ["ok", "refused", "needs_approval"]
    assert "North Tea" in server.texts("system")[0]
    call_id = large["pending"][0]["id"]
    wait_until(lambda: app.request("north-manager", "GET", "/notices").json())
    assert app.request("north-manager", "GET", "/notices").json() == [{"kind": "approval.waiting", "call_id": call_id}]
    assert app.request("south-manager", "GET", "/notices").json() == []

    app.kill()
    app.start()
    approval = "POST", f"/ai/v1/approvals/{call_id}/approve", {"arguments": {"order_id": "O-1", "amount": 300}}
    assert [app.request(caller, *approval).status_code for caller in ("north-customer", "south-manager")] == [403, 404]
    assert [app.request("north-manager", *approval).json()["status"] for _ in range(2)] == ["ok", "ok"]
    assert (refunds("north"), refunds("south")) == ([5, 300], [])
    assert app.chat("north-customer")["text"] == "Paid."
    assert "Refunded ¥300 for the Oolong gift box." in server.texts("user")[-1]

    history = "GET", "/ai/v1/conversations/default/messages"
    assert app.request("north-customer", *history).json()["messages"][0]["content"] == "Refund 5"
    assert app.request("south-customer", *history).json()["messages"] == []
    assert app.request("north-customer", "DELETE", "/me/conversations").status_code == 204
    assert app.request("north-customer", *history).json()["messages"] == []
    assert [
        app.request(caller, "GET", "/ai/console/traces").status_code for caller in ("operator", "north-manager")
    ] == [
        200,
        403,
    ]
    assert app.request("nobody", "POST", "/hooks/reach", {}).status_code == 401
