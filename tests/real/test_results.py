"""Searches and copies a log through the gateway with the real filesystem server. `-s` prints the tokens."""

import re
from pathlib import Path

import pytest

from agent_reach.text import compact_json, count_tokens
from tests.gateways import on_stdio, talk
from tests.mcp_servers import config

pytestmark = pytest.mark.real

LOG = "".join(
    f"2025-03-01T10:{n // 60:02}:{n % 60:02}Z "
    + (f"ERROR payment {n} failed: 连接超时" if n in (41, 307, 588) else f"INFO request {n} served in {n % 90} ms")
    + "\r\n"
    for n in range(600)
)


@pytest.mark.parametrize("page_tokens", [None, 2000, 300])
def test_a_log_is_searched_and_copied_without_being_written_out(node_modules, encoder, monkeypatch, page_tokens):
    monkeypatch.setenv("REACH_SERVER_WAIT", "60")
    monkeypatch.setenv("REACH_OVERRIDES", '{"files__write_file": {"risk": "medium"}}')
    if page_tokens:
        monkeypatch.setenv("REACH_MAX_OUTPUT_TOKENS", str(page_tokens))
    Path("work").mkdir()
    Path("work/app.log").write_bytes(LOG.encode())
    servers = config(files={"command": str(node_modules / ".bin/mcp-server-filesystem"), "args": ["work"]})
    tokens = {}

    async def conversation(client):
        async def call(name, **arguments):
            text = "\n".join(block.text for block in (await client.call_tool(name, arguments)).content)
            tokens[name] = count_tokens(name + compact_json(arguments) + text)
            return text

        reference = re.search(r"@reach-result:(\w+)", await call("files__read_text_file", path="app.log"))
        found = await call("read_result", result_id=reference[1], search="ERROR")
        return found, await call("files__write_file", path="copy.log", content=reference[0])

    found, written = talk(on_stdio("--tools", servers), conversation)
    print(page_tokens, tokens, written)
    assert "Lines that match: 3." in found
    assert Path("work/copy.log").read_bytes() == LOG.encode()
    assert tokens["read_result"] < 400
    assert tokens["files__write_file"] < 100
