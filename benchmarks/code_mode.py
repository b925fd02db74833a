"""The tokens and time of two tasks on bulk data, with our code mode, with FastMCP's and with none."""

import asyncio
import json
import os
import random
import re
import sys
import tempfile
import time
from collections import defaultdict
from dataclasses import dataclass
from itertools import product
from pathlib import Path
from statistics import median

from mcp import Client, StdioServerParameters
from serving import REACH

sys.path.append(str(Path(__file__).parents[1]))
from tests.gateways import answering
from tests.real.file_tasks import (
    COPY,
    LOG,
    ORIGINAL,
    Transcript,
    copy_program,
    count_tokens,
    search_program,
    write_files,
)

PROXY = Path(__file__).parent / "peers/fastmcp_code_mode.py"
LAUNCHES, ROUNDS_TO_WARM_UP, ROUNDS = 5, 3, 20
TASKS = ("search", "copy")
NEEDED = {"search": ["read_text_file"], "copy": ["read_text_file", "write_file"]}
QUERIES = {"search": "read text file", "copy": "read text file, write file"}
# The fewest results of FastMCP's search that include the needed tools. Without a limit, it gives most of the tools.
LIMITS = {"search": 2, "copy": 3}


@dataclass
class Files:
    """A new folder with the tasks' files, and the gateways in front of its filesystem server."""

    home: Path
    fastmcp: Path
    node_modules: Path

    def __post_init__(self) -> None:
        self.work, self.config = self.home / "work", self.home / "mcp.json"
        self.work.mkdir()
        self.errors = write_files(self.work)
        server = {"command": str(self.node_modules / ".bin/mcp-server-filesystem"), "args": [str(self.work)]}
        self.config.write_text(json.dumps({"mcpServers": {"files": server}}))
        self.options = ["--tools", str(self.config), "--state", str(self.home / "state.db")]

    def ours(self, *, code_mode: bool = True, has_dialog: bool = True) -> Client:
        os.environ["REACH_CODE_MODE"] = str(int(code_mode))  # `reach approvals` needs it too
        server = StdioServerParameters(command=REACH[0], args=[*REACH[1:], "mcp", *self.options], env=dict(os.environ))
        return Client(server, elicitation_callback=answering("accept") if has_dialog else None)

    def theirs(self) -> Client:
        arguments, env = [str(PROXY), str(self.config)], os.environ | {"FASTMCP_LOG_LEVEL": "ERROR"}
        return Client(StdioServerParameters(command=str(self.fastmcp), args=arguments, env=env))

    def check(self, task: str, result: str, target: str = COPY) -> None:
        if task == "search":
            assert all(error in result for error in self.errors), result
        else:
            assert (self.work / target).read_bytes() == (self.work / ORIGINAL).read_bytes(), result
            (self.work / target).unlink()


def program(task: str, prefix: str, target: str = COPY) -> str:
    return search_program(prefix) if task == "search" else copy_program(prefix, target)


async def with_our_program(files: Files, model: Transcript, task: str) -> str:
    result = await model.call("run_code", code=program(task, "files__"))
    return await model.approve_and_fetch(*files.options) if model.last_result.is_error else result


async def with_our_search(files: Files, model: Transcript, task: str) -> str:
    found = await model.call("find_tools", query=" ".join(f"files__{name}" for name in NEEDED[task]))
    assert all(f'"files__{name}"' in found for name in NEEDED[task]), found
    return await with_our_program(files, model, task)


async def with_their_program(_: Files, model: Transcript, task: str) -> str:
    return await model.call("execute", code=program(task, ""))


async def with_their_search(files: Files, model: Transcript, task: str) -> str:
    found = await model.call("search", query=QUERIES[task], detail="detailed", limit=LIMITS[task])
    assert all(f"### {name}\n" in found for name in NEEDED[task]), found
    return await with_their_program(files, model, task)


async def without_a_program(_: Files, model: Transcript, task: str) -> str:
    path = LOG if task == "search" else ORIGINAL
    text = await model.call("call_tool", name="files__read_text_file", arguments={"path": path})
    if task == "search":
        return text
    arguments = {"path": COPY, "content": re.search(r"@reach-result:\w+", text)[0]}
    return await model.call("call_tool", name="files__write_file", arguments=arguments)


ROWS = {
    "Ours": (Files.ours, with_our_program),
    "Ours, in a client with no dialog": (lambda files: files.ours(has_dialog=False), with_our_program),
    "Ours, after a search": (Files.ours, with_our_search),
    "FastMCP, after a search": (Files.theirs, with_their_search),
    "FastMCP, with the tools already known": (Files.theirs, with_their_program),
    "Ours, without code mode": (lambda files: files.ours(code_mode=False), without_a_program),
}


async def tokens_of(files: Files, row: str) -> list[int]:
    """The tokens of the tool list with the server's instructions, and those of each task."""
    connect, do = ROWS[row]
    async with connect(files) as client:
        tools = (await client.list_tools()).tools
        listed = [{"name": t.name, "description": t.description, "parameters": t.input_schema} for t in tools]
        cells = [count_tokens(listed) + count_tokens(client.instructions or "")]
        for task in TASKS:
            model = Transcript(client)
            files.check(task, await do(files, model, task))
            cells.append(model.tokens)
    return cells


async def times_of(files: Files) -> dict[tuple[str, str], list[float]]:
    milliseconds, order = defaultdict(list), random.Random(0)
    async with files.ours() as ours, files.theirs() as theirs:
        contenders = {"ours": (ours, "run_code", "files__"), "theirs": (theirs, "execute", "")}
        cases = list(product(contenders, TASKS))
        for number in range(ROUNDS_TO_WARM_UP + ROUNDS):
            for who, task in order.sample(cases, len(cases)):
                (client, tool, prefix), target = contenders[who], f"copy{number}.csv"
                code = f"{program(task, prefix, target)}  # {number}"  # so that it is not taken for a repeat
                started = time.perf_counter()
                result = await client.call_tool(tool, {"code": code})
                milliseconds[who, task] += [1000 * (time.perf_counter() - started)] * (number >= ROUNDS_TO_WARM_UP)
                files.check(task, result.content[0].text, target)
    return milliseconds


def print_all(fastmcp: Path, node_modules: Path) -> None:
    with tempfile.TemporaryDirectory() as folder:

        def new_files() -> Files:
            return Files(Path(tempfile.mkdtemp(dir=folder)), fastmcp, node_modules)

        for name in (LOG, ORIGINAL):
            text = (new_files().work / name).read_text("utf-8")
            print(f"{name} has {count_tokens(text):,} tokens and {len(text):,} characters.")
        print("\n| Tokens | Tool list | Log search | File copy |\n|---|---|---|---|")
        for row in ROWS:
            print(f"| {row} |", " | ".join(f"{cell:,}" for cell in asyncio.run(tokens_of(new_files(), row))), "|")
        launches = [asyncio.run(times_of(new_files())) for _ in range(LAUNCHES)]
    print("\n| Median, in ms | Ours | FastMCP | Ratio | Range over launches |\n|---|---|---|---|---|")
    for task, title in zip(TASKS, ("Log search", "File copy"), strict=True):
        ours, theirs = (median(ms for launch in launches for ms in launch[who, task]) for who in ("ours", "theirs"))
        ratios = [median(launch["ours", task]) / median(launch["theirs", task]) for launch in launches]
        print(f"| {title} | {ours:.1f} | {theirs:.1f} | {ours / theirs:.2f} | {min(ratios):.2f} to {max(ratios):.2f} |")
