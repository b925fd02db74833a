"""Two replicas, two workers and a thousand jobs and approvals, while workers are killed and the server restarts."""

import random
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, chdir
from pathlib import Path

import httpx2
import pytest

from tests.gateways import serving
from tests.helpers import sql
from tests.postgres.fleet import TOOLS, notes, worker

pytestmark = pytest.mark.postgres

CALLS, SECONDS = 1000, 0.8
KINDS = ["ship", "export", "refund", "pay"]


def submit(number, replicas):
    """As a client would: what did not run is sent again, and an approval is sent to both replicas."""

    def post(replica, path, **body):
        while True:
            answer = replicas[replica % 2].post(path, json=body)
            if answer.status_code != 503 and "state is unavailable" not in answer.raise_for_status().json()["text"]:
                return answer.json()
            time.sleep(0.3)

    outcome = post(number // 4, "/v1/call", name=KINDS[number % 4], arguments={"n": number, "seconds": SECONDS})
    for replica in (number, number + 1) if outcome["status"] == "needs_approval" else ():
        post(replica, f"/v1/approvals/{outcome['id']}/approve")


def test_each_call_ends_and_no_effect_happens_twice(cluster, state, capsys):
    chance, kills, restarts = random.Random(0), {}, []
    with ExitStack() as stack, ThreadPoolExecutor(16) as pool:
        replicas = []
        for name in "ab":
            Path(name).mkdir()
            Path(name, "notes").symlink_to("../notes")
            with chdir(name):
                served = stack.enter_context(serving("--tools", str(TOOLS), "--state", state))
            headers = {"Authorization": f"Bearer {served.token}"}
            replicas.append(stack.enter_context(httpx2.Client(base_url=served.url, headers=headers, timeout=120)))
        workers = [stack.enter_context(worker(state)) for _ in range(2)]
        sent = [pool.submit(submit, number, replicas) for number in range(CALLS)]
        for turn in range(10**6):
            if not wait(sent, chance.uniform(4, 7)).not_done:
                break
            if turn % 4 == 2:
                cluster.stop()
                time.sleep(chance.uniform(0, 3))
                cluster.start()
                restarts.append(time.time())
            else:
                (victim := workers.pop(0)).kill()
                kills[victim.pid] = time.time()
                workers.append(stack.enter_context(worker(state)))
        [each.result() for each in sent]
        deadline = time.monotonic() + 300
        while sql(state, "select 1 from reach_calls where status in ('started', 'needs_approval')"):
            assert time.monotonic() < deadline, Path("workers.log").read_text()
            time.sleep(0.5)

    rows = sql(state, "select tool, (arguments::json->>'n')::int, status from reach_calls where status != 'refused'")
    ended = {(tool, number): status for tool, number, status in rows}
    begun, effects = (
        {(note.tool, note.n): note for note in notes("begin")},
        Counter(note[1:3] for note in notes("effect")),
    )
    assert len(rows) == len(ended) == CALLS
    assert len(kills) >= 3
    assert restarts
    for (tool, number), status in ended.items():
        assert effects[tool, number] >= (status == "ok")
        assert effects[tool, number] <= 1 or tool == "export"
        assert status == "ok" or (status == "unknown" and tool in ("ship", "refund"))
        if status == "unknown" and (note := begun.get((tool, number))):
            assert note.at < kills[note.pid] < note.at + SECONDS + 15, "it was not running at a kill"
    assert len({(note.tool, note.n) for note in notes("key")}) == CALLS // 4, "a repeat had another key"
    with capsys.disabled():
        repeats = sum(count - 1 for count in effects.values() if count)
        print(
            f"\n{len(kills)} kills, {len(restarts)} restarts: {dict(Counter(ended.values()))}; {repeats} safe repeats"
        )
