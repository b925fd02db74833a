"""The application hears of a waiting approval, a job's end and an unknown outcome, by webhook and by callback."""

import json
import logging
import os
import threading
import time
from contextlib import suppress
from pathlib import Path

import pytest

from agent_reach import ConfigError, Context, ReachConfig, ReachToolError, Tool
from tests.helpers import echo, run_python, run_reach, sql, start_python, wait_until, write
from tests.receiver import SECRET, Receiver

CALLER = {"context": Context("u1", tenant="acme"), "conversation": "c 1"}
PAY = echo({"n": {}, "password": {}}, name="pay", risk="high")


@pytest.fixture
def receiver(closing, monkeypatch):
    receiver = closing(Receiver())
    monkeypatch.setenv("REACH_WEBHOOKS", json.dumps(receiver.setting))
    monkeypatch.setattr("agent_reach.webhooks.POLL_INTERVAL", 0.02)
    monkeypatch.setattr("agent_reach.webhooks._SECONDS_TO_NOTICE_EXIT", 0.02)
    return receiver


@pytest.fixture
def release():
    yield (event := threading.Event())
    event.set()


def listen(reach):
    heard = []
    for kind in ("approval", "job", "unknown"):
        reach.on(kind, heard.append)
    return lambda: [(event.kind, event.status) for event in heard]


def outbox(state):
    return sql(state, "SELECT * FROM reach_outbox")


def test_a_waiting_call_is_announced_once_with_its_owner_and_a_link(receiver, make, state):
    reach = make(PAY, state=state, console_url="https://shop.example/reach/console/")
    waiting = reach.call("pay", {"n": 5}, **CALLER)
    assert reach.call("pay", {"n": 5}, **CALLER).id == waiting.id
    receiver.wait_for(1)
    assert reach.approve(waiting.id).status == "ok"
    reach.close()
    (webhook,) = receiver.received
    assert (webhook["type"], outbox(state)) == ("approval.waiting", [])
    assert webhook["data"] == {
        "id": waiting.id,
        "tool": "pay",
        "status": "needs_approval",
        "arguments": {"n": 5},
        "tenant": "acme",
        "user": "u1",
        "conversation": "c 1",
        "link": "https://shop.example/reach/console/approvals",
    }


def test_a_call_that_goes_back_to_waiting_is_announced_again(receiver, make):
    async def refuse(call, proceed):
        raise ReachToolError("Not now.")

    heard = listen(reach := make(PAY))
    reach.use(refuse)
    reach.approve(reach.call("pay").id)
    reach.close()
    assert receiver.story == [("approval.waiting", "needs_approval")] * 2
    assert heard() == [("approval", "waiting"), ("approval", "approved"), ("approval", "waiting")]


def test_a_jobs_end_is_announced_with_its_result(receiver, make):
    reach = make(Tool("export", handler=lambda: "a.csv", asynchronous=True), console_url="https://shop.example")
    heard = listen(reach)
    reach.call("export", **CALLER)
    data = receiver.wait_for(1)[0]["data"]
    reach.close()
    assert (receiver.story, heard()) == ([("job.ended", "ok")], [("job", "started"), ("job", "ok")])
    assert data["text"] == "a.csv"
    assert data["link"] == "https://shop.example/console/traces/one?user=u1&conversation=c+1&tenant=acme"


def test_so_is_a_job_that_is_cancelled_before_it_begins(receiver, make, release, monkeypatch):
    monkeypatch.setattr("agent_reach.execution.jobs._SECONDS_TO_ANSWER", 0)
    heard = listen(reach := make(Tool("get_it", handler=lambda: release.wait(), asynchronous=True), max_jobs=1))
    first = reach.call("get_it", conversation="a")
    wait_until(lambda: reach.task(first.id).progress == "")
    reach.cancel(reach.call("get_it", conversation="b").id)
    receiver.wait_for(1)
    release.set()
    receiver.wait_for(2)
    reach.close()
    assert receiver.story == [("job.ended", "cancelled"), ("job.ended", "ok")]
    assert heard()[2:] == [("job", "cancelled"), ("job", "ok")]


@pytest.mark.parametrize("is_job", [False, True])
def test_a_timeout_is_announced_as_unknown(receiver, make, release, is_job):
    reach = make(Tool("send", handler=lambda: release.wait(), risk="medium", timeout=0.01, asynchronous=is_job))
    found = []

    @reach.on("unknown")
    def look_up(event):
        found.append(reach.task(event.data["id"]).status)

    reach.call("send")
    receiver.wait_for(1 + is_job)
    wait_until(lambda: found)
    assert (found, look_up.__name__) == (["unknown"], "look_up")
    assert sorted(receiver.story) == [("call.unknown", "unknown"), ("job.ended", "unknown")][: 1 + is_job]


def test_a_decorator_with_a_wrong_kind_is_refused_at_once(make):
    with pytest.raises(ConfigError, match="approval"):
        make().on("approvals")


def test_a_change_that_is_rolled_back_is_not_announced(receiver, make, state):
    reach = make(PAY, state=state)
    heard, stores = listen(reach), reach.engine.state.stores
    waiting = reach.call("pay")
    with suppress(ZeroDivisionError), stores._database.transaction() as connection:
        stores.outbox.announce_change(connection, waiting.id)
        raise ZeroDivisionError
    reach.close()
    assert (len(receiver.received), heard()) == (1, [("approval", "waiting")])


def test_a_call_does_not_wait_without_its_webhook(receiver, make, state):
    reach = make(PAY, state=state)
    reach.engine.state.stores.open()
    sql(state, "DROP TABLE reach_outbox")
    assert (reach.call("pay").status, reach.pending()) == ("refused", [])


@pytest.mark.parametrize(("statuses", "is_given_up"), [([500, 302], False), ([500, 404, 503], True)])
def test_a_failure_is_retried_with_the_same_id(receiver, make, state, monkeypatch, caplog, statuses, is_given_up):
    monkeypatch.setattr("agent_reach.webhooks.RETRY_DELAYS", (0, 0.05))
    caplog.set_level(logging.DEBUG)
    receiver.statuses = list(statuses)
    make(PAY, state=state).call("pay")
    wait_until(lambda: not outbox(state))
    assert receiver.received == [receiver.received[0]] * 3
    assert ("HTTP 500" in caplog.text, "given up after 3" in caplog.text) == (True, is_given_up)
    assert SECRET[6:] not in caplog.text


def test_a_receiver_that_hangs_holds_up_no_call_no_other_receiver_and_not_the_exit(
    receiver, closing, make, state, monkeypatch
):
    monkeypatch.setattr("agent_reach.webhooks.SECONDS_TO_DRAIN", 0.1)
    stuck = closing(Receiver())
    stuck.is_answering.clear()
    reach = make(PAY, state=state, webhooks={"stuck": stuck.setting["app"]})
    reach.call("pay", {"n": 1})
    stuck.wait_for(1)
    began = time.monotonic()
    assert reach.approve(reach.call("pay", {"n": 2}).id).status == "ok"
    receiver.wait_for(2)
    wait_until(lambda: len(outbox(state)) == 2)
    reach.close()
    assert time.monotonic() - began < 5
    assert sql(state, "SELECT receiver FROM reach_outbox") == [("stuck",)] * 2


def test_a_webhook_is_kept_while_its_receiver_is_down_and_erased_with_its_user(receiver, make, state, caplog):
    receiver.shutdown()
    receiver.socket.close()
    reach = make(PAY, state=state)
    assert reach.call("pay", **CALLER).status == "needs_approval"
    wait_until(lambda: sql(state, "SELECT failures FROM reach_outbox") == [(1,)])
    assert "failed (ConnectError). It is due again in 5 seconds" in caplog.text
    reach.erase(user="u1", tenant="acme")
    assert outbox(state) == []


def test_several_senders_share_an_outbox_and_send_each_webhook_once(receiver, make, state):
    replicas = [make(PAY, state=state) for _ in range(3)]
    ids = [replicas[n % 3].call("pay", {"n": n}).id for n in range(30)]
    wait_until(lambda: not outbox(state))
    assert sorted(webhook["data"]["id"] for webhook in receiver.received) == sorted(ids)


@pytest.mark.parametrize("keep_text", [True, False])
def test_a_webhook_is_masked_as_events_are(receiver, make, state, keep_text):
    receiver.statuses = [500]
    reach = make(echo({"n": {}, "password": {}}, risk="low", asynchronous=True), state=state, keep_text=keep_text)
    reach.call("echo", {"n": f"plain {SECRET[6:]}", "password": "hunter2-x"})
    data = receiver.wait_for(1)[0]["data"]
    reach.close()
    assert ("arguments" in data, "text" in data, "plain" in str(data)) == (keep_text,) * 3
    for place in map(str, (data, outbox(state), sql(state, "SELECT * FROM reach_events"), reach.config)):
        assert "hunter2" not in place
        assert SECRET[6:] not in place


@pytest.mark.parametrize(
    ("wrong", "said"),
    [
        ({"secret": "correct horse battery staple, and more"}, "24 random bytes in base64"),
        ({"secret": "whsec_c2hvcnQ="}, "24 random bytes in base64"),
        ({"url": "shop.example/hook"}, "webhooks.app.url"),
        ({"events": "job"}, "webhooks.app.events"),
    ],
)
def test_a_bad_receiver_is_explained_and_not_quoted(wrong, said):
    with pytest.raises(ConfigError, match=said) as raised:
        ReachConfig(webhooks={"app": {"url": "https://shop.example/hook", "secret": SECRET} | wrong})
    assert not any(value in str(raised.value) for value in (SECRET, *wrong.values()))


def test_kill_9_loses_neither_the_webhook_being_sent_nor_the_call_that_ran(receiver, make, state):
    receiver.is_answering.clear()
    code = """
        import sys, time
        from agent_reach import Reach, ReachConfig

        reach = Reach(ReachConfig(state=sys.argv[1]), [])
        reach.add(lambda: open("began", "w").close() or time.sleep(60), name="pay", risk="high", timeout=60)
        reach.approve(reach.call("pay").id)
    """
    with start_python(code, state) as process:
        try:
            receiver.wait_for(1)
            wait_until(Path("began").exists)
        finally:
            process.kill()
    receiver.is_answering.set()
    make(state=state)  # it is asked nothing
    first, *later = receiver.wait_for(3)
    assert first in later
    assert sorted(receiver.story[1:]) == [("approval.waiting", "needs_approval"), ("call.unknown", "unknown")]


@pytest.mark.slow
def test_a_command_delivers_before_it_exits(receiver, state):
    write("tools.py", "from agent_reach import register\n@register(risk='high')\ndef pay(): 'Pays.'")
    run_reach("call", "pay", "--tools", "tools.py", "--state", state)
    assert receiver.story == [("approval.waiting", "needs_approval")]


@pytest.mark.slow
@pytest.mark.skipif(not hasattr(os, "fork"), reason="needs fork")
@pytest.mark.parametrize("is_shared", [True, False])
def test_a_forked_child_and_its_parent_each_deliver_though_neither_closes(receiver, state, is_shared):
    code = """
        import multiprocessing, sys
        from agent_reach import Reach, ReachConfig

        reach = Reach(ReachConfig(state=sys.argv[1]), [])
        reach.add(lambda n: n, name="pay", risk="high")
        reach.call("pay", {"n": 1})
        child = multiprocessing.get_context("fork").Process(target=reach.call, args=("pay", {"n": 2}))
        child.start()
        child.join()
        reach.call("pay", {"n": 3})
    """
    run_python(code, state if is_shared else ":memory:")
    assert sorted(webhook["data"]["arguments"]["n"] for webhook in receiver.received) == [1, 2, 3]


@pytest.mark.postgres
def test_a_job_whose_worker_is_killed_is_announced_by_the_next_worker(receiver, make, state):
    from tests.postgres.fleet import TOOLS, notes, worker

    heard = listen(reach := make(TOOLS, state=state, worker_timeout=2))
    start_own_worker = vars(reach.engine.jobs).pop("_start_on_worker")
    with worker(state):
        reach.call("ship", {"n": 1, "seconds": 60})
        wait_until(lambda: notes("begin"))
    reach.engine.jobs._start_on_worker = start_own_worker
    reach.call("export", {"n": 2})
    receiver.wait_for(3)
    assert sorted(receiver.story) == [("call.unknown", "unknown"), ("job.ended", "ok"), ("job.ended", "unknown")]
    wait_until(lambda: {("job", "unknown"), ("unknown", "unknown")} <= set(heard()))


def test_sqlalchemy_is_imported_before_a_sender_could_race_the_application_for_it(receiver):
    code = "import sys, agent_reach; agent_reach.Reach(tools=[]); print('sqlalchemy' in sys.modules)"
    assert run_python(code).strip() == "True"
