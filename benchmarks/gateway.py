"""The time of a call through our gateway and through FastMCP's proxy, to one server and from one client."""

import asyncio
import json
import os
import sys
import tempfile
import time
from collections import defaultdict
from contextlib import AsyncExitStack
from itertools import count, product
from pathlib import Path
from statistics import median

import httpx2
from mcp import Client, StdioServerParameters
from mcp.client.streamable_http import streamable_http_client
from serving import HEADERS, REACH, listening

PEERS = Path(__file__).parent / "peers"
SERVER = [sys.executable, str(PEERS / "echo_server.py")]
ROUNDS, CALLS = 10, 30


async def connected(stack: AsyncExitStack, command: list[str], mode: str, *, is_http: bool = False) -> Client:
    if is_http:
        _, url = stack.enter_context(listening(command))
        http = await stack.enter_async_context(httpx2.AsyncClient(headers=HEADERS, timeout=60))
        server = streamable_http_client(f"{url}/mcp", http_client=http)
    else:
        env = os.environ | {"FASTMCP_LOG_LEVEL": "ERROR"}
        server = StdioServerParameters(command=command[0], args=command[1:], env=env)
    return await stack.enter_async_context(Client(server, mode=mode, validate_tool_results=False))


async def measure(fastmcp: Path, config: Path, transport: str, mode: str) -> dict[tuple[str, str], float]:
    is_http = transport == "HTTP"
    ours = [*REACH, "serve" if is_http else "mcp", "--tools", str(config)]
    commands = {"ours": ours + ["--port"] * is_http} | {
        manner: [str(fastmcp), str(PEERS / "fastmcp_proxy.py"), manner, str(config)]
        for manner in ("default", "connected")
    }
    seconds, texts = defaultdict(list), map(str, count())
    async with AsyncExitStack() as stack:
        clients = {who: await connected(stack, run, mode, is_http=is_http) for who, run in commands.items()}
        clients["direct"] = await connected(stack, SERVER, mode)
        for number, (who, client), tool in product(range(ROUNDS + 1), clients.items(), ("read", "write")):
            for _, text in zip(range(CALLS), texts, strict=False):
                call = tool, {"text": text}
                call = ("call_tool", {"name": f"echo__{tool}", "arguments": call[1]}) if who == "ours" else call
                started = time.perf_counter()
                result = await client.call_tool(*call)
                seconds[who, tool] += [time.perf_counter() - started] * (number > 0)  # the first round warms up
                assert result.content[0].text == text, result
    return {key: 1000 * median(times) for key, times in seconds.items()}


def print_all(fastmcp: Path) -> None:
    print("\n| Median, in ms | No gateway | Ours | FastMCP, default | FastMCP, connected | Ratio to the faster |")
    print("|---" * 6 + "|")
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "mcp.json")
        config.write_text(json.dumps({"mcpServers": {"echo": {"command": SERVER[0], "args": SERVER[1:]}}}))
        for transport, (mode, revision) in product(("stdio", "HTTP"), [("auto", 2026), ("legacy", 2025)]):
            ms = asyncio.run(measure(fastmcp, config, transport, mode))
            for tool in ("read", "write"):
                cells = [ms[who, tool] for who in ("direct", "ours", "default", "connected")]
                cells.append(cells[1] / min(cells[2:]))
                print(f"| {transport}, {revision}, a {tool} |", " | ".join(f"{cell:.2f}" for cell in cells), "|")
