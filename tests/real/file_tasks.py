"""Two tasks on bulk data for the filesystem server, and a count of the tokens that a model would write and read."""

import asyncio
import json
import random
import subprocess
from functools import cache
from pathlib import Path

from huggingface_hub import hf_hub_download
from tokenizers import Tokenizer

from tests.gateways import REACH
from tests.llama.small_model import MODEL

LOG, ORIGINAL, COPY = "app.log", "orders.csv", "copy.csv"
ERRORS = {
    83: "payment gateway timed out after 30s",
    341: "could not write to /var/spool/mail: disk full",
    577: "deadlock detected while updating stock",
}


def write_files(folder: Path) -> list[str]:
    """Write a log of 600 lines and a table of about 5,000 tokens. Return the log's three errors."""
    chance, lines = random.Random(0), []
    for number in range(600):
        page = chance.choice(["cart", "orders", "search", "account", "stock"])
        event = f"ERROR {ERRORS[number]}" if number in ERRORS else f"INFO GET /{page} 200 {chance.randint(2, 400)}ms"
        lines.append(f"09:{number // 60:02}:{number % 60:02} {event}")
    goods = ["kettle", "desk lamp", '"mug, large"', "café chair", "茶壶"]
    notes = ["leave at the door", "call before delivery", "wrap as a gift", "send the invoice by post"]
    orders = [f"{n},{chance.choice(goods)},{chance.randint(3, 900)},{chance.choice(notes)}" for n in range(1, 286)]
    for name, rows in {LOG: lines, ORIGINAL: ["order,item,price,note", *orders]}.items():
        (folder / name).write_bytes("".join(f"{row}\n" for row in rows).encode())
    return [lines[number] for number in ERRORS]


def search_program(prefix: str) -> str:
    return (
        f'log = await call_tool("{prefix}read_text_file", {{"path": "{LOG}"}})\n'
        'return [line for line in log["content"].splitlines() if "ERROR" in line]'
    )


def copy_program(prefix: str, target: str = COPY) -> str:
    return (
        f'file = await call_tool("{prefix}read_text_file", {{"path": "{ORIGINAL}"}})\n'
        f'return await call_tool("{prefix}write_file", {{"path": "{target}", "content": file["content"]}})'
    )


@cache
def _tokenizer():
    tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
    return tokenizer.compile() if hasattr(tokenizer, "compile") else tokenizer  # tokenizers 1.x needs that


def count_tokens(value: object) -> int:
    """Anything but text is counted as compact JSON."""
    text = value if isinstance(value, str) else json.dumps(value, ensure_ascii=False, separators=(",", ":"))
    return len(_tokenizer().encode(text, add_special_tokens=False).ids)


class Transcript:
    """Makes a model's calls through an MCP client, and keeps each call and the text of its result."""

    def __init__(self, client):
        self.client, self.entries, self.last_result = client, [], None

    @property
    def tokens(self) -> int:
        return sum(map(count_tokens, self.entries))

    async def call(self, tool: str, /, **arguments: object) -> str:
        self.last_result = await self.client.call_tool(tool, arguments)
        text = "\n".join(block.text for block in self.last_result.content)
        self.entries += [{"name": tool, "arguments": arguments}, text]
        return text

    async def approve_and_fetch(self, *options: str) -> str:
        """Approve the waiting call on the command line, as a person would, and fetch its result as the model would."""
        outcome = self.last_result.meta["agent-reach/outcome"]
        assert outcome["status"] == "needs_approval", self.entries[-1]
        command = [*REACH, "approvals", "approve", outcome["id"], *options]
        await asyncio.to_thread(subprocess.run, command, check=True, capture_output=True, timeout=120)
        return await self.call("get_task", task_id=outcome["id"])
