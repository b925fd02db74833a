"""How soon the console searches a million events, on SQLite and on a PostgreSQL server of its own, and at what cost."""

import json
import random
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import accumulate, islice
from pathlib import Path
from statistics import median

import httpx2
from events import DAYS, EVENTS, SHOP, seconds
from serving import HEADERS, REACH, listening

from agent_reach import Reach, ReachConfig, Tool
from agent_reach.state.events.writer import Event

sys.path.append(str(Path(__file__).parent.parent))

from tests.helpers import sql
from tests.postgres_server import Cluster

SECONDS_OF_CALLS = 10
# What is searched for, and whether anything has it. The rare ones are in the oldest turn.
SEARCHES = {
    "A rare word": ("zebrafish", True),
    "A word in a quarter of the events": ("please", True),
    "A word in a quarter of the older half only": ("formerly", True),
    "Two such words that are never together": ("please done", False),
    "One common Chinese character": ("请", True),
    "A rare Chinese word of three characters": ("斑马鱼", True),
    "Two common Chinese words that are never together": ("请问 完成", False),
    "An order's id": ("O-1000", True),
    "An e-mail address": ("customer0@example.com", True),
    "A call's id": ("c_0000000000000000", True),
    "A user": ("u777", True),
}
SIZES = {
    "sqlite": "SELECT sum(pgsize) FROM dbstat WHERE name LIKE '{}%'",
    "postgresql": "SELECT pg_total_relation_size('{}')",
}


def traffic() -> Iterator[Event]:
    """Turns of a route, a hit, a call and a reply. A third are Chinese. Words are as unevenly common as in prose."""
    chance, start, turns = random.Random(0), time.time() - DAYS * 86_400, EVENTS // 4
    english = ["".join(chance.choices("abcdefghijklmnopqrstuvwxyz", k=chance.randint(3, 9))) for _ in range(30_000)]
    chinese = ["".join(chr(0x4E00 + chance.randrange(3000)) for _ in range(2)) for _ in english]
    weights = list(accumulate(1 / rank for rank in range(1, len(english) + 1)))

    def prose(turn: int, length: int) -> str:
        words, space = (english, " ") if turn % 3 else (chinese, "")
        return space.join(chance.choices(words, cum_weights=weights, k=length))

    for turn in range(turns):
        at, who = start + DAYS * 86_400 * turn / turns, (f"u{turn // 5 % 1000}", f"c{turn // 5}", "")
        tool, order = f"tool_{chance.randrange(500)}", f"O-{1000 + turn}"
        extra = "zebrafish 这条斑马鱼呢" if turn == 0 else "formerly" if turn < turns // 2 else ""
        route = {
            "query": f"please 请问 {prose(turn, 12)} {order} {extra}",
            "shown": [tool],
            "shrunk": [],
            "left_out": [],
        }
        yield Event(at, "route", *who, tool, "", route | {"tokens": 600, "tokens_saved": 40_000, "ms": 9})
        yield Event(at + 0.1, "hit", *who, tool, "", {})
        result = json.dumps({"email": f"customer{turn}@example.com", "note": prose(turn, 20)}, ensure_ascii=False)
        call = {"arguments": {"order": order}, "text": result, "id": f"c_{turn:016x}", "ms": 50, "retries": 0}
        yield Event(at + 0.2, "call", *who, tool, "ok", call)
        yield Event(at + 0.3, "reply", *who, "", "ok", {"text": f"done 完成 {prose(turn, 25)}"})


def calls_while(reach: Reach, goes_on: Callable[[], bool]) -> str:
    """Time calls with a side effect, which write to the ledger, one every 20 ms."""
    times = []
    while goes_on():
        times.append(1000 * seconds(partial(reach.call, "save", {"n": time.time_ns()}), 1))
        time.sleep(0.02)
    return f"{median(times):.0f} ms, at most {max(times):,.0f} ms"


def for_a_while() -> Callable[[], bool]:
    end = time.monotonic() + SECONDS_OF_CALLS
    return lambda: time.monotonic() < end


def search_figures(state: str) -> Iterator[tuple[str, str]]:
    with (
        listening([*REACH, "serve", "--tools", str(SHOP), "--state", state, "--port"]) as (_, url),
        httpx2.Client(base_url=url, headers=HEADERS, timeout=60) as client,
    ):
        for name, (words, is_there) in SEARCHES.items():
            get = partial(client.get, "/console/traces", params={"q": words})
            page = get().raise_for_status().text
            assert ("<mark>" in page, "Nothing matches that" in page) == (is_there, not is_there), words
            yield name, f"{seconds(get):.2f} s"
        yield "The list of conversations", f"{seconds(lambda: client.get('/console/traces').raise_for_status()):.2f} s"
    scan = "SELECT count(*) FROM reach_events WHERE lower(data) LIKE '%zebrafish%'"
    yield "The rare word by `LIKE`, with no index and no page", f"{seconds(lambda: sql(state, scan), 3):.2f} s"


def figures(state: str) -> Iterator[tuple[str, str]]:
    kind = "postgresql" if "://" in state else "sqlite"
    save = Tool("save", "Saves.", {"properties": {"n": {}}}, lambda n: n, risk="medium")
    with Reach(ReachConfig(state=state, encoder="keywords", max_events=2 * EVENTS), [save]) as reach:
        stores, events = reach.engine.state.stores, traffic()
        while batch := list(islice(events, 1000)):
            stores.events.add(batch)
        reindex = f"REINDEX {'INDEX' * (kind == 'postgresql')} reach_events_by_conversation"
        yield (
            "Building the index of conversations, as an upgrade does",
            f"{seconds(lambda: sql(state, reindex), 1):.1f} s",
        )
        yield "A call while the backlog is indexed", calls_while(reach, for_a_while())
        ((indexed,),) = sql(state, "SELECT count(*) FROM reach_event_terms")
        yield "Events indexed per second meanwhile", f"{indexed / SECONDS_OF_CALLS:,.0f}"
        while stores.event_search.index_more():
            pass
        yield "A call with no backlog", calls_while(reach, for_a_while())
        reach.engine.state.events.flush()
        for name, table in (("The events", "reach_events"), ("The search index", "reach_event_terms")):
            yield name, f"{sql(state, SIZES[kind].format(table))[0][0] / 2**20:,.0f} MB"
        yield from search_figures(state)
        with ThreadPoolExecutor() as threads:
            erasing = threads.submit(seconds, lambda: reach.erase(user="u777"), 1)
            meanwhile = calls_while(reach, lambda: not erasing.done())
        yield "`erase` of a user with 1,000 events", f"{erasing.result():.1f} s"
        yield "A call during that", meanwhile


def print_all() -> None:
    with tempfile.TemporaryDirectory() as folder:
        on_sqlite = dict(figures(str(Path(folder, "million.db"))))
    with Cluster() as cluster:
        on_postgres = dict(figures(cluster.new_database()))
    print(f"\n| {EVENTS:,} events | SQLite | PostgreSQL |\n|---|---|---|")
    for name, figure in on_sqlite.items():
        print(f"| {name} | {figure} | {on_postgres[name]} |")
