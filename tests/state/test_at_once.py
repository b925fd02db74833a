"""A write with no conversation is recorded on the event loop, with no wait for the disk or for another writer."""

import asyncio
import os
import signal
import sqlite3
import threading
from contextlib import closing
from functools import partial
from unittest.mock import Mock

import pytest

from agent_reach import Context, Tool
from tests.helpers import echo, run_python, sql, start_python, wait_until

pytestmark = pytest.mark.sqlite

COLUMNS_THAT_DIFFER = {"id", "created_at", "ended_at", "runner"}


@pytest.fixture
def opened(make):
    """A `Reach` whose state is open, as it is from its first write on."""

    def opened(*tools, **settings):
        reach = make(echo({"n": {}}, name="set_it"), echo({}, name="get_it"), *tools, state="state.db", **settings)
        reach._state.stores.open()
        return reach

    return opened


def connection_of(reach):
    return reach._state.stores._database._driver.sqlite


def entries_of(reach, calling):
    """For each entry that `calling` makes in the ledger: where it was made, and whether it waited for the disk."""
    entries, settings = [], {"synchronous": connection_of(reach).execute("PRAGMA synchronous").fetchone()[0] == 2}

    def note(statement):
        if statement.startswith("PRAGMA synchronous"):
            settings["synchronous"] = statement.endswith("FULL")
        elif statement.strip().startswith(("INSERT INTO reach_calls", "UPDATE reach_calls SET status")):
            where = "thread" if asyncio._get_running_loop() is None else "loop"
            entries.append(f"{where}, {'synced' if settings['synchronous'] else 'unsynced'}")

    connection_of(reach).set_trace_callback(note)
    assert calling().status in ("ok", "started")
    connection_of(reach).set_trace_callback(None)
    return entries


def test_a_result_that_is_summarised_is_not_encoded_on_the_loop(opened):
    reach = opened(Tool("set_all", handler=lambda: ["a"], summarize=len))
    assert entries_of(reach, lambda: reach.call("set_all")) == ["loop, unsynced", "thread, unsynced"]


def test_only_a_short_write_with_no_conversation_on_our_own_loop_goes_without_the_disk(opened):
    reach, patient = opened(echo({}, name="pay")), ["thread, synced", "thread, unsynced"]
    waiting = reach.call("pay")
    assert entries_of(reach, lambda: reach.call("set_it", {"n": 1})) == ["loop, unsynced"] * 2
    assert entries_of(reach, lambda: reach.call("set_it", {"n": 2}, conversation="c"))[0] == "thread, synced"
    assert entries_of(reach, lambda: asyncio.run(reach.acall("set_it", {"n": 3}))) == patient
    assert entries_of(reach, lambda: reach.call("set_it", {"n": "4" * 70_000})) == patient
    assert entries_of(reach, lambda: reach.approve(waiting.id)) == ["thread, synced"] * 2


def test_a_job_and_a_high_risk_call_that_is_allowed_for_good_wait_for_the_disk_too(opened):
    reach = opened(echo({"n": {}}, name="pay"), echo({}, name="set_later", asynchronous=True))
    reach.approve(reach.call("pay", {"n": 1}).id, always=True)
    assert entries_of(reach, lambda: reach.call("pay", {"n": 2})) == ["thread, synced"] * 2
    assert entries_of(reach, lambda: reach.call("set_later"))[0] == "thread, synced"


def test_it_does_no_more_work_after_thousands_of_the_same_call(opened):
    reach, steps = opened(repeat_window=0), []
    for copies in (1, 5000):
        reach.call("set_it")
        with closing(sqlite3.connect("state.db")) as other, other:
            _, *rest = other.execute("SELECT * FROM reach_calls").fetchone()
            rows = ([f"{copies}/{number}", *rest] for number in range(copies))
            other.executemany(f"INSERT INTO reach_calls VALUES (?{', ?' * len(rest)})", rows)
        connection_of(reach).set_progress_handler(partial((made := []).append, 1), 1)
        assert entries_of(reach, lambda: reach.call("set_it")) == ["loop, unsynced"] * 2
        steps.append(len(made))
    assert 0 < steps[1] <= steps[0]


@pytest.mark.parametrize("status", ["unknown", "started"])
def test_a_twin_in_doubt_counts_though_a_later_one_succeeded(opened, status):
    reach = opened(repeat_window=0)
    assert [reach.call("set_it").status for _ in range(2)] == ["ok", "ok"]
    sql("state.db", f"UPDATE reach_calls SET status = '{status}', runner = 'gone/1' WHERE rowid = 1")
    assert reach.call("set_it").status == "refused"


def test_checkpoints_are_made_but_never_on_the_loop(opened):
    reach, grown_on = opened(max_events=0), set()
    for number in range(600):
        size = os.path.getsize("state.db")
        entries = entries_of(reach, partial(reach.call, "set_it", {"n": number}))
        grown_on |= {any("thread" in entry for entry in entries)} if os.path.getsize("state.db") > size else set()
    assert grown_on == {True}


def test_a_forked_child_does_not_write_through_its_parents_connection():
    code = """
        import os
        from agent_reach import Reach, ReachConfig, Tool
        reach, used = Reach(ReachConfig(state="state.db"), [Tool("set_it", handler=lambda: 1)]), []
        reach._state.stores.open()
        reach._state.stores._database._driver.sqlite.set_trace_callback(used.append)
        if not os.fork():
            print(reach.call("set_it").status, used, flush=True)
            os._exit(0)
        os.wait()
    """
    assert run_python(code) == "ok []"


def test_where_no_thread_can_be_had_it_is_flushed_on_the_spot(opened, monkeypatch):
    def refuse(_):
        raise RuntimeError("can't create new thread at interpreter shutdown")

    reach, flushed = opened(), []
    monkeypatch.setattr(threading.Timer, "start", refuse)
    monkeypatch.setattr("agent_reach.state.driver._flush", flushed.append)
    assert (reach.call("set_it").status, len(flushed)) == ("ok", 2)


@pytest.mark.parametrize("idempotent", [False, True])
@pytest.mark.parametrize("text", ["仓库", "a\0b", ":id ?"])
def test_its_row_is_the_same_as_any_other(opened, text, idempotent):
    reach, context = opened(echo({"n": {}}, name="put_it", risk="medium", idempotent=idempotent)), Context(text)
    assert entries_of(reach, lambda: reach.call("put_it", {"n": text}, context=context)) == ["loop, unsynced"] * 2
    asyncio.run(reach.acall("put_it", {"n": text}, context=context))
    with closing(sqlite3.connect("state.db")) as database:
        database.row_factory = sqlite3.Row
        quick, patient = map(dict, database.execute("SELECT * FROM reach_calls"))
    assert {name for name in quick if quick[name] != patient[name]} == COLUMNS_THAT_DIFFER
    assert None not in map(quick.get, COLUMNS_THAT_DIFFER)


def test_it_reaches_the_disk_soon_after_and_many_share_one_flush(opened, monkeypatch):
    reach, flushed, fsync = opened(), [], os.fsync
    monkeypatch.setattr("agent_reach.state.driver.SECONDS_UNFLUSHED", 1)
    monkeypatch.setattr(os, "fsync", lambda file: (fsync(file), flushed.append(os.path.basename(file.name))))
    for number in range(10):
        reach.call("set_it", {"n": number})
    wait_until(lambda: flushed)
    assert (flushed[0], len(flushed) < 10) == ("state.db-wal", True)
    reach.call("set_it", {"n": "later"})
    wait_until(lambda: len(flushed) > 1)


def test_a_program_that_ends_at_once_flushes_it_first():
    code = """
        import os
        from agent_reach import Reach, ReachConfig, Tool
        reach = Reach(ReachConfig(state="state.db"), [Tool("set_it", handler=lambda: 1)])
        reach.call("set_it")
        os.fsync = lambda file: print(os.path.basename(file.name))
        reach.call("set_it")
    """
    assert "state.db-wal" in run_python(code)


def test_it_outlives_a_kill_and_is_then_refused(opened):
    code = """
        import os, signal
        from agent_reach import Reach, ReachConfig, Tool
        reach = Reach(ReachConfig(state="state.db"), [Tool("set_more", handler=lambda: os.kill(os.getpid(), 9))])
        reach._state.stores.open()
        reach.call("set_more")
    """
    with start_python(code) as killed:
        assert killed.wait(60) == -signal.SIGKILL
    runs = []
    refused = opened(Tool("set_more", handler=lambda: runs.append(1))).call("set_more")
    assert (refused.status, "may already have happened" in refused.text, runs) == ("refused", True, [])


def test_while_another_process_writes_it_waits_and_reads_go_on(opened):
    reach, ended = opened(), []
    begin = reach._state.stores.calls.begin = Mock(wraps=reach._state.stores.calls.begin)
    first, second = (
        threading.Thread(target=lambda n=n: ended.append(reach.call("set_it", {"n": n}).status)) for n in range(2)
    )
    with closing(sqlite3.connect("state.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        connection_of(reach).set_trace_callback((statements := []).append)
        first.start()
        wait_until(lambda: "BEGIN IMMEDIATE" in statements)
        second.start()
        wait_until(lambda: begin.call_count == 2)
        assert (reach.call("get_it").status, ended) == ("ok", [])
    first.join()
    second.join()
    assert (ended, sql("state.db", "SELECT status FROM reach_calls")) == (["ok"] * 2, [("ok",)] * 2)


def test_if_it_cannot_be_recorded_it_does_not_run(opened):
    runs = []
    reach = opened(Tool("set_more", handler=lambda: runs.append(1)))
    connection_of(reach).execute("PRAGMA query_only=ON")
    assert (reach.call("set_more").status, runs) == ("refused", [])
    connection_of(reach).execute("PRAGMA query_only=OFF")
    assert (reach.call("set_more").status, runs) == ("ok", [1])


def test_an_ending_that_cannot_be_recorded_is_told_and_recorded_later(opened):
    def set_more():
        connection_of(reach).execute("PRAGMA query_only=ON")

    reach = opened(set_more)
    assert (reach.call("set_more").status, sql("state.db", "SELECT status FROM reach_calls")) == ("ok", [("started",)])
    connection_of(reach).execute("PRAGMA query_only=OFF")
    wait_until(lambda: sql("state.db", "SELECT status FROM reach_calls") == [("ok",)])
