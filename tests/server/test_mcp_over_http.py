"""MCP over HTTP, as a client sees it."""

import asyncio
import json
import threading
from pathlib import Path

import httpx2
import pytest

from agent_reach import Tool
from tests.gateways import HELLO, MODES, Served, serving, talk, use
from tests.helpers import echo, wait_until
from tests.mcp_servers import Scripted, config

OLD, NEW = HELLO["protocolVersion"], "2026-07-28"
ACCEPT = {"Accept": "application/json, text/event-stream", "Content-Type": "application/json"}
META = {"io.modelcontextprotocol/protocolVersion": NEW, "io.modelcontextprotocol/clientCapabilities": {}}


def message(method, params):
    return {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}


def calling(client, revision, name, meta=()):
    """The response, as it arrives."""
    params, headers = {"name": name, "arguments": {}, "_meta": dict(meta)}, ACCEPT | {"MCP-Protocol-Version": revision}
    if revision == NEW:
        params, headers = (
            params | {"_meta": META | dict(meta)},
            headers | {"Mcp-Method": "tools/call", "Mcp-Name": name},
        )
    else:
        greeted = client.post("/mcp", json=message("initialize", HELLO), headers=ACCEPT)
        headers["Mcp-Session-Id"] = greeted.headers["Mcp-Session-Id"]
    return client.stream("POST", "/mcp", json=message("tools/call", params), headers=headers)


def text_in(body):
    """The text of a result, which comes as JSON or as the last event of a stream."""
    data = body if body.startswith(b"{") else body.rpartition(b"\ndata: ")[2]
    return json.loads(data)["result"]["content"][0]["text"]


def as_owner(clients):
    return Served(None, clients.url, "owner".ljust(16, "-")).mcp()


@pytest.fixture
def gate():
    yield (gate := threading.Event())
    gate.set()


@pytest.fixture
def frequent_pings(monkeypatch):
    monkeypatch.setattr("mcp.server._streamable_http_modern._SSE_PING_INTERVAL", 0.05)


@pytest.mark.parametrize("revision", [OLD, NEW])
@pytest.mark.parametrize("text", ["仓库", 'data: {"method": 1}\r\n\r\n', "\u2028\x85"])
def test_any_text_comes_back_whole(serve, revision, text):
    client = serve(Tool("get_it", handler=lambda: text))("owner")
    for _ in range(2):  # the connection is still good
        with calling(client, revision, "get_it") as response:
            assert text_in(response.read()) == text


def test_a_slow_call_is_pinged_until_its_answer(serve, gate, frequent_pings):
    with calling(serve(Tool("get_it", handler=lambda: gate.wait() and "a\nb"))("owner"), NEW, "get_it") as response:
        pieces = response.iter_bytes()
        assert next(pieces).startswith(b": ping")
        gate.set()
        assert text_in(b"".join(pieces)) == "a\nb"


@pytest.mark.parametrize("mode", MODES)
def test_the_official_client_hears_the_answer_to_a_slow_call(serve, mode, frequent_pings):
    async def get_it():
        return await asyncio.sleep(0.4, "late")

    assert talk(as_owner(serve(get_it)), lambda client: use(client, "get_it"), mode=mode).content[0].text == "late"


@pytest.mark.parametrize("seconds_between_pings", [0.05, 100])
def test_a_write_whose_client_leaves_is_stopped_and_recorded_as_unknown(serve, monkeypatch, seconds_between_pings):
    async def create_it():
        begun.set()
        await asyncio.sleep(100)

    async def leave_once_it_has_begun(client):
        call = asyncio.create_task(use(client, "create_it"))
        await asyncio.to_thread(wait_until, begun.is_set)
        await asyncio.sleep(0.3)
        call.cancel()  # in the revision of 2026, this hangs up

    monkeypatch.setattr("mcp.server._streamable_http_modern._SSE_PING_INTERVAL", seconds_between_pings)
    clients, begun = serve(create_it), threading.Event()
    talk(as_owner(clients), leave_once_it_has_begun)
    wait_until(clients.reach.engine.state.stores.ledger.pending)
    assert [record.status for record in clients.reach.engine.state.stores.ledger.pending()] == ["unknown"]


@pytest.mark.slow
def test_a_gateway_that_dies_during_a_write_leaves_its_client_in_doubt(make):
    Path("tools.py").write_text(
        "import os, time\nfrom agent_reach import register\n"
        "@register(priority='core')\ndef create_it():\n    time.sleep(0.2)\n    os._exit(1)\n"
    )
    with serving("--tools", "tools.py") as served:
        entry = {"url": f"{served.url}/mcp", "headers": {"Authorization": f"Bearer {served.token}"}}
        assert make(config(s=entry)).call("s__create_it").status == "unknown"


def test_a_malformed_call_gets_the_protocols_error(serve):
    headers = ACCEPT | {"MCP-Protocol-Version": NEW, "Mcp-Method": "tools/call", "Mcp-Name": "other"}
    client, body = serve(echo({}))("owner"), message("tools/call", {"name": "echo", "_meta": META})
    answers = client.post("/mcp", content="{", headers=headers), client.post("/mcp", json=body, headers=headers)
    assert [(answer.status_code, answer.json()["error"]["code"]) for answer in answers] == [
        (400, -32700),
        (400, -32020),
    ]


@pytest.mark.parametrize("mode", MODES)
def test_where_a_tracer_is_set_up_a_calls_span_lies_in_that_of_its_request(spans, serve, mode):
    talk(as_owner(serve(echo({}))), lambda client: use(client, "echo"), mode=mode)
    assert [span.parent is not None for span in spans() if span.name == "execute_tool echo"] == [True]


@pytest.mark.slow
def test_with_no_tracer_a_clients_trace_still_reaches_the_server_behind():
    behind, trace = Scripted(), {"traceparent": f"00-{'1' * 32}-{'2' * 16}-01"}
    with serving("--tools", config(s=behind)) as served, httpx2.Client(base_url=served.url, timeout=60) as client:
        client.headers["Authorization"] = f"Bearer {served.token}"
        for revision in (OLD, NEW):
            with calling(client, revision, "s__a", trace) as response:
                response.read()
    assert [meta["traceparent"] for meta in behind.events("meta")] == [trace["traceparent"]] * 2
