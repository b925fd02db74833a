"""The time of a call through our gateway and through FastMCP's proxy, to one server and from one client."""

import asyncio
import json
import os
import random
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
COLUMNS = ("direct", "ours", "default", "connected")
LAUNCHES, ROUNDS_TO_WARM_UP, ROUNDS, CALLS = 5, 3, 20, 10


async def connected(stack: AsyncExitStack, command: list[str], mode: str, *, is_http: bool = False) -> Client:
    if is_http:
        _, url = stack.enter_context(listening(command))
        http = await stack.enter_async_context(httpx2.AsyncClient(headers=HEADERS, timeout=60))
        server = streamable_http_client(f"{url}/mcp", http_client=http)
    else:
        env = os.environ | {"FASTMCP_LOG_LEVEL": "ERROR"}
        server = StdioServerParameters(command=command[0], args=command[1:], env=env)
    return await stack.enter_async_context(Client(server, mode=mode, validate_tool_results=False))


async def measure(fastmcp: Path, config: Path, transport: str, mode: str) -> dict[tuple[str, str], list[float]]:
    is_http = transport == "HTTP"
    ours = [*REACH, "serve" if is_http else "mcp", "--tools", str(config)]
    commands = {"ours": ours + ["--port"] * is_http} | {
        manner: [str(fastmcp), str(PEERS / "fastmcp_proxy.py"), manner, str(config)]
        for manner in ("default", "connected")
    }
    milliseconds, texts = defaultdict(list), map(str, count())
    async with AsyncExitStack() as stack:
        clients = {who: await connected(stack, run, mode, is_http=is_http) for who, run in commands.items()}
        clients["direct"] = await connected(stack, SERVER, mode)
        cases, order = list(product(clients, ("read", "write"))), random.Random(0)
        for number in range(-ROUNDS_TO_WARM_UP, ROUNDS):
            for (who, tool), _ in product(order.sample(cases, len(cases)), range(CALLS)):
                call = tool, {"text": (text := next(texts))}
                call = ("call_tool", {"name": f"echo__{tool}", "arguments": call[1]}) if who == "ours" else call
                started = time.perf_counter()
                result = await clients[who].call_tool(*call)
                milliseconds[who, tool] += [1000 * (time.perf_counter() - started)] * (number >= 0)
                assert result.content[0].text == text, result
    return milliseconds


def row(launches: list[dict[tuple[str, str], list[float]]], tool: str) -> list[float]:
    """The medians, and the ratio of ours to the faster FastMCP."""
    cells = [median(ms for launch in launches for ms in launch[who, tool]) for who in COLUMNS]
    return [*cells, cells[1] / min(cells[2:])]


def print_all(fastmcp: Path) -> None:
    print("\n| Median, in ms | No gateway | Ours | FastMCP | FastMCP, connected | Ratio | Range over launches |")
    print("|---" * 7 + "|")
    with tempfile.TemporaryDirectory() as folder:
        config = Path(folder, "mcp.json")
        config.write_text(json.dumps({"mcpServers": {"echo": {"command": SERVER[0], "args": SERVER[1:]}}}))
        for transport, (mode, revision) in product(("stdio", "HTTP"), [("auto", 2026), ("legacy", 2025)]):
            launches = [asyncio.run(measure(fastmcp, config, transport, mode)) for _ in range(LAUNCHES)]
            for tool in ("read", "write"):
                cells = " | ".join(f"{cell:.2f}" for cell in row(launches, tool))
                ratios = [row([launch], tool)[-1] for launch in launches]
                print(f"| {transport}, {revision}, a {tool} | {cells} | {min(ratios):.2f} to {max(ratios):.2f} |")
