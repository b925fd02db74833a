"""Many clients at once against `reach serve`, with tools that fail and hang. Linux only, since it reads /proc."""

import asyncio
import random
import re
import sqlite3
import tempfile
import time
from collections import Counter
from contextlib import closing
from itertools import count
from pathlib import Path

import httpx2
from serving import HEADERS, REACH, listening

CLIENTS, CONVERSATIONS, SECONDS = 100, 5, 300
TOOLS = Path(__file__).with_name("soak_tools.py")
WEIGHTS = {"get_stock": 8, "list_orders": 1, "get_weather": 4, "get_prices": 2, "get_report": 2, "search_news": 2}
WEIGHTS |= {"create_note": 3, "pay_invoice": 1, "get_export": 0.5, "invented": 1}


async def client(number: int, url: str, until: float, codes: Counter, expected: Counter, statuses: Counter) -> None:
    async def post(path: str, **body: object) -> dict:
        answer = await http.post(f"{url}/v1/{path}", json=body)
        codes[answer.status_code] += 1
        return answer.json()

    chance = random.Random(number)
    async with httpx2.AsyncClient(headers=HEADERS, timeout=120, verify=False) as http:
        for turn in count():
            if time.monotonic() > until:
                return
            (name,) = chance.choices(list(WEIGHTS), WEIGHTS.values())
            conversation = f"c{number}-{turn // 10 % CONVERSATIONS}"
            await post("route", query=f"please {name.replace('_', ' ')}, number {turn}", conversation=conversation)
            outcome = await post("call", name=name, arguments={"n": turn}, conversation=conversation)
            if outcome["status"] == "needs_approval":
                outcome = await post(f"approvals/{outcome['id']}/approve")
                expected["approval"] += 2
            expected.update(["route", "call or refusal"])
            statuses[outcome["status"]] += 1


async def load(pid: int, url: str) -> tuple[Counter, Counter]:
    counters, until = (Counter(), Counter(), Counter()), time.monotonic() + SECONDS
    clients = asyncio.gather(*(client(number, url, until, *counters) for number in range(CLIENTS)))
    print("\n| After | Requests | Memory | Threads |\n|---|---|---|---|")
    for fifth in range(1, 6):
        await asyncio.sleep(SECONDS / 5)
        print(f"| {SECONDS * fifth / 5:.0f} s | {counters[0].total():,} | {usage(pid)} |", flush=True)
    await clients
    print(f"\nHTTP statuses: {dict(counters[0])}. Calls: {dict(counters[2])}.")
    return counters[:2]


def usage(pid: int) -> str:
    fields = dict(re.findall(r"(\w+):\s+(\d+)", Path(f"/proc/{pid}/status").read_text()))
    return f"{int(fields['VmRSS']) / 1024:,.0f} MB | {fields['Threads']}"


def print_all() -> None:
    with tempfile.TemporaryDirectory() as folder:
        state = Path(folder, "state.db")
        with listening([*REACH, "serve", "--tools", str(TOOLS), "--state", str(state), "--port"]) as (process, url):
            _, expected = asyncio.run(load(process.pid, url))
        with closing(sqlite3.connect(state)) as database:
            kept = Counter(dict(database.execute("select kind, count(*) from reach_events group by kind")))
    kept["call or refusal"] = kept["call"] + kept["refusal"]
    for kind, number in expected.items():
        print(f"Events of the kind {kind}: {number:,} expected, {kept[kind]:,} kept.")
