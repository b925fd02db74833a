"""How many waiting-bound jobs one, two and four workers get through, on a PostgreSQL server of its own. Linux only."""

import asyncio
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, chdir
from pathlib import Path
from statistics import median

from soak import usage

from agent_reach import Reach, ReachConfig

sys.path.append(str(Path(__file__).parent.parent))

from tests.helpers import sql
from tests.postgres.fleet import TOOLS, notes, worker
from tests.postgres_server import Cluster

AT_ONCE, SECONDS, ROUNDS = 8, 1.0, 15
CONNECTIONS = "select count(*) from pg_stat_activity where datname = current_database() and pid != pg_backend_pid()"


async def submit(reach: Reach, count: int) -> None:
    outcomes = await asyncio.gather(*(reach.acall("ship", {"n": n, "seconds": SECONDS}) for n in range(count)))
    assert {outcome.status for outcome in outcomes} == {"started"}


def measure(cluster: Cluster, count: int) -> tuple[float, str]:
    """The jobs are queued first, and timed from when every worker is at work until the last has begun."""
    state = cluster.new_database()
    with Reach(ReachConfig(state=state), [TOOLS]) as reach:
        asyncio.run(submit(reach, jobs := AT_ONCE * ROUNDS * count))
    with ExitStack() as stack:
        workers: list[subprocess.Popen] = [
            stack.enter_context(worker(state, "--concurrency", str(AT_ONCE))) for _ in range(count)
        ]
        while len(notes("begin")) < jobs:
            time.sleep(0.5)
        used = f"{sql(state, CONNECTIONS)[0][0] / count:.0f} | {usage(workers[0].pid).partition(' |')[0]}"
        while sql(state, "select count(*) from reach_calls where status = 'ok'") != [(jobs,)]:
            time.sleep(0.5)
    begun = notes("begin")
    start = max(min(note.at for note in begun if note.pid == each.pid) for each in workers) + SECONDS / 2
    timed = sorted(note.at for note in begun if note.at > start)
    return (len(timed) - AT_ONCE * count) / (timed[-1] - timed[AT_ONCE * count - 1]), used


def call_ms(state: str) -> list[float]:
    async def get(n: int) -> None: ...

    async def create(n: int) -> None: ...

    async def timed(name: str, n: int) -> float:
        started = time.perf_counter()
        assert (await reach.acall(name, {"n": n})).status == "ok"
        return 1000 * (time.perf_counter() - started)

    async def medians() -> list[float]:
        return [median([await timed(name, n) for n in range(300)]) for name in ("get", "create")]

    with Reach(ReachConfig(state=state), [get, create]) as reach:
        return asyncio.run(medians())


def print_all() -> None:
    with Cluster() as cluster, tempfile.TemporaryDirectory() as folder, chdir(folder):
        print("\n| Workers | Jobs a second | Against one | Connections each | Memory each |\n" + "|---" * 5 + "|")
        rates = []
        for count in (1, 2, 4):
            Path("notes").unlink(missing_ok=True)
            rate, used = measure(cluster, count)
            rates.append(rate)
            print(f"| {count} | {rate:.1f} | {rate / rates[0]:.2f} | {used} |")
        print("\n| A no-op, median in ms | A read | A write |\n|---|---|---|")
        for title, state in {"SQLite": "state.db", "PostgreSQL": cluster.new_database()}.items():
            print(f"| {title} |", " | ".join(f"{ms:.2f}" for ms in call_ms(state)), "|")
