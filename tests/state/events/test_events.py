import asyncio
import sqlite3
import threading
import time
from contextlib import closing
from pathlib import Path

import pytest

from agent_reach import Context, ReachToolError, StateError, Tool
from agent_reach.masking import Masker
from agent_reach.state.events import store, writer
from agent_reach.state.events.reader import StatsReader
from agent_reach.types.context import ConversationKey
from tests.helpers import echo, run_python, sql, wait_until
from tests.model_server import calls

OWN = {"context": Context("u1"), "conversation": "c"}


def trace(reach, user="u1", conversation="c"):
    return StatsReader(reach.engine.state).trace(ConversationKey(user, conversation), 100_000)


def story(reach):
    return [(event.kind, event.tool, event.status) for event in trace(reach)]


@pytest.mark.parametrize("is_kept", [False, True])
def test_all_that_happens_is_an_event_of_its_conversation(make, state, is_kept):
    answers = iter([ReachToolError("Busy.", retry=True), None])

    def get_stock():
        """Stock of goods."""
        if error := next(answers):
            raise error

    job = Tool("get_report", handler=lambda: 1, asynchronous=True)
    reach = make(
        get_stock,
        echo({"n": {}}, name="pay"),
        job,
        state=state if is_kept else None,
        encoder="keywords",
        router_top_k=1,
    )
    reach.route("stock of goods", **OWN)
    reach.call("get_stock", **OWN)
    reach.call("nothing", **OWN)
    reach.deny(reach.call("pay", {"n": 1}, **OWN).id, "No.", by="boss")
    reach.approve(reach.call("pay", {"n": 2}, **OWN).id, by="boss")
    reach.call("get_report", **OWN)
    assert story(reach) == [
        *[("route", "get_stock", ""), ("hit", "get_stock", ""), ("retry", "get_stock", "failed")],
        *[("call", "get_stock", "ok"), ("refusal", "", "invalid"), ("miss", "pay", "")],
        *[("approval", "pay", status) for status in ("waiting", "denied", "waiting", "approved")],
        *[("call", "pay", "ok"), ("miss", "get_report", ""), ("job", "get_report", "started")],
        *[("job", "get_report", "ok"), ("call", "get_report", "ok")],
    ]
    assert trace(reach)[2].data == {"retry": 1, "arguments": {}, "text": "Busy."}
    assert trace(reach)[9].data["by"] == "boss"
    assert trace(reach, "u2") == []


def test_so_are_an_expiry_an_interruption_and_its_resolution(make):
    async def create():
        await asyncio.sleep(100)

    async def interrupted():
        with pytest.raises(TimeoutError):
            await asyncio.wait_for(reach.acall("create", **OWN), 0.3)

    reach = make(create, echo({}, name="pay"), approval_expiry=0.001)
    reach.call("pay", **OWN)
    asyncio.run(interrupted())
    reach.resolve(reach.engine.state.stores.ledger.pending()[0].id, happened=False)
    assert [(kind, status) for kind, _, status in story(reach)[1:]] == [
        *[("unknown", "unknown"), ("call", "unknown"), ("approval", "expired"), ("approval", "did_not_happen")]
    ]


def test_a_chat_leaves_its_reply_and_usage(make_agent, server):
    server.script = [calls("echo"), "Done."]
    agent = make_agent(echo({}))
    agent.chat("echo", **OWN)
    last = trace(agent.reach)[-1]
    assert last.kind == "reply"
    assert last.data["text"] == "Done."
    assert last.data["input_tokens"] == 200


@pytest.mark.parametrize(
    ("text", "kept"),
    [
        ("my password is hunter2, thanks", "my password is ***, thanks"),
        ("我的密码是abc123，帮我登录", "我的密码是***，帮我登录"),
        ("验证码 829301", "验证码 ***"),
        ('{"api_key": "two words", "n": 1}', '{"api_key": ***, "n": 1}'),
        ('"{\\"token\\": \\"abc\\"}"', '"{\\"token\\": ***}"'),
        ("Authorization: Bearer abc.def", "Authorization: Bearer ***"),
        ("/v1?access_token=abc&page=2", "/v1?access_token=***&page=2"),
        ("postgresql://app:p@ss@db/shop", "postgresql://app:***@db/shop"),
        ("用sk-" + "a1" * 12 + "试试", "用***试试"),
        ("eyJhbGciOiJI.eyJzdWIiOiIx.c2ln here", "*** here"),
        ("-----BEGIN RSA PRIVATE KEY-----\nMIIB", "***"),
        ("our-own-key leaked", "*** leaked"),
        ("Cookie: a=1; session=xyz\nHost: shop", "Cookie: ***\nHost: shop"),
        ("Authorization: Digest response=abc, nonce=1", "Authorization: ***"),
        ("my PIN is 4821 and cvv: 123", "my PIN is *** and cvv: ***"),
        ("login --db-password hunter2 --verbose", "login --db-password *** --verbose"),
        ("the spin is fast, pin it --token --help", None),
        ("reset my password, max_tokens: 5, 忘记密码怎么办, task-management-for-everyone", None),
    ],
)
def test_secrets_in_text_are_masked(text, kept):
    assert Masker(["our-own-key"], None).text(text) == (kept or text)


@pytest.mark.parametrize(
    "name",
    ["passwords", "api_keys", "password_confirmation", "signingKey", "userPin", "X-Auth", "client secret", "password2"],
)
def test_a_field_is_masked_by_its_name_or_that_of_its_pair(name):
    given = {name: ["s3cr3t"], "env": [{"name": name, "value": "0th3r"}], "note": "s3cr3t 0th3r", "max_tokens": 5}
    assert Masker([], given).data(given) == {
        name: "***",
        "env": [{"name": name, "value": "***"}],
        "note": "*** ***",
        "max_tokens": 5,
    }


def test_a_key_from_the_environment_is_masked_and_its_label_is_not_suggested(make, monkeypatch):
    monkeypatch.setenv("DEEPSEEK_API_KEY", "marmalade")
    reach = make(echo({}), Tool("get_apples", "Counts apples."), encoder="keywords", router_top_k=1)
    reach.route("apples parrot marmalade, password: opensesame", **OWN)
    reach.call("echo", **OWN)
    assert trace(reach)[0].data["query"] == "apples parrot ***, password: ***"
    assert reach.stats().suggestions == {"echo": ["parrot"]}


def test_an_event_has_the_arguments_as_they_were(make):
    reach, arguments = make(echo({"n": {"type": "integer"}})), {}
    for arguments["n"] in (1, "one", 2):
        reach.call("echo", arguments, **OWN).arguments.clear()
    assert [event.data["arguments"] for event in trace(reach)] == [{"n": 1}, {"n": "one"}, {"n": 2}]


def test_a_batch_that_can_never_be_written_holds_up_no_other(make, state):
    reach = make(echo({}), state=state)
    reach.engine.state.events.emit("hit", ConversationKey(), "echo", count=object())
    reach.engine.state.events.flush()
    reach.call("echo")
    assert reach.stats().overall.calls == 1
    assert reach.engine.state.events.lost == 1


def everything_stored(reach):
    reach.close()
    return b"".join(file.read_bytes() for file in Path().glob("state.db*") if file.is_file()).decode(errors="ignore")


@pytest.mark.sqlite
def test_no_secret_reaches_the_store_even_when_a_tool_repeats_it(make):
    sign_in = Tool("get_session", "", {"properties": {"who": {}}}, lambda who: f"Hello {who['apiKey']} {who['name']}")
    reach = make(sign_in, echo({}), state="state.db", encoder="keywords", api_key="modelskey", learning="off")
    reach.route("echo, password: opensesame modelskey", **OWN)
    reach.call("get_session", {"who": {"name": "visible", "apiKey": "hunter22"}}, **OWN)
    reach.call("get_session", '{"password": "cutoff99', **OWN)
    kept = everything_stored(reach)
    assert "Hello *** visible" in kept
    assert not [secret for secret in ("hunter22", "opensesame", "modelskey", "cutoff99") if secret in kept]


@pytest.mark.sqlite
def test_without_keep_text_the_figures_stay_and_no_words_do(make):
    tools = echo({"n": {}}), Tool("get_apples", "Counts apples.")
    reach = make(*tools, state="state.db", encoder="keywords", keep_text=False, router_top_k=1, learning="all")
    reach.route("count apples marmalade", **OWN)
    reach.call("find_tools", {"query": "echo marmalade"}, **OWN)
    reach.call("echo", {"n": "marmalade"}, **OWN)
    reach.call("marmalade", **OWN)
    stats = reach.stats()
    assert stats.overall.calls == 1
    assert stats.overall.hit_rate == 0
    assert stats.misses == []
    assert "marmalade" not in everything_stored(reach)


def test_an_event_is_small_whatever_it_is_about(make, state):
    reach = make(echo({"n": {}}), state=state)
    reach.call("echo", {"n": [{"a\0": "x" * 5000}] * 500}, **OWN)
    reach.call("echo", "\ud800", **OWN)
    reach.engine.state.events.flush()
    assert [size < 30_000 for (size,) in sql(state, "select length(data) from reach_events")] == [True, True]


@pytest.mark.slow
def test_events_are_written_by_themselves_and_at_exit(make, state):
    reach = make(echo({}), state=state)
    reach.engine.state.stores.ledger.jobs()
    reach.call("echo")
    wait_until(lambda: sql(state, "select count(*) from reach_events") == [(1,)])
    wait_until(lambda: reach.engine.state.events._writer is None)
    run_python(f"from agent_reach import *; Reach(ReachConfig(state={state!r})).call('nothing')")
    assert sql(state, "select kind from reach_events order by number") == [("call",), ("refusal",)]


def test_none_is_lost_among_threads(make, monkeypatch, state):
    monkeypatch.setattr(writer, "_SECONDS_BETWEEN_WRITES", 0.001)
    reach = make(state=state)

    def note():
        for _ in range(1500):
            reach.engine.state.events.emit("hit", ConversationKey(), "t")

    threads = [threading.Thread(target=note) for _ in range(4)]
    [thread.start() for thread in threads], [thread.join() for thread in threads]
    assert reach.stats().overall.uses == sql(state, "select count(*) from reach_events")[0][0] == 6000


@pytest.mark.sqlite
@pytest.mark.parametrize("fault", ["not a database", "full"])
def test_a_broken_store_stops_writes_and_no_read_and_catches_up(make, caplog, fault):
    written = []
    reach = make(
        echo({"n": {}}), Tool("create", "", {"properties": {"n": {}}}, lambda n: written.append(n)), state="state.db"
    )

    def limit(pages):
        for database in (reach.engine.state.stores._database, reach.engine.state.stores._for_events):
            with database.transaction() as connection:
                connection.exec_driver_sql(f"PRAGMA max_page_count={pages}")

    limit(1) if fault == "full" else Path("state.db").write_text(fault * 100)
    big = {"n": ["x" * 1900] * 9}
    assert reach.call("echo", big).status == "ok"
    assert reach.call("create", big).status == "refused"
    assert written == []
    reach.engine.state.events.flush()
    assert caplog.text.count("Events are held back") == 1
    if fault == "full":
        limit(10**6)
    else:
        with pytest.raises(StateError, match="not a database"):
            reach.stats()
        Path("state.db").unlink()
    assert reach.stats().overall.calls == 1
    assert reach.stats().overall.refusals == 1


@pytest.mark.sqlite
def test_a_locked_store_does_not_hold_up_a_route_or_a_read(make):
    reach = make(echo({"n": {}}), state="state.db", encoder="keywords")
    reach.learn("say it back", "echo")
    with closing(sqlite3.connect("state.db", isolation_level=None)) as other:
        other.execute("BEGIN IMMEDIATE")
        reach.call("echo")
        wait_until(lambda: reach.engine.state.events._batch)
        assert reach.route("echo").tools[0].name == "echo"
        assert reach.call("echo", {"n": 1}).status == "ok"
        assert reach.engine.state.events._batch  # it is still being written
    assert reach.stats().overall.calls == 2


@pytest.mark.sqlite
def test_what_cannot_be_held_back_is_counted_as_lost(make, monkeypatch):
    monkeypatch.setattr(writer, "MAX_UNWRITTEN", 3)
    Path("state.db").mkdir()
    reach = make(echo({"n": {}}), state="state.db")
    for n in range(5):
        reach.call("echo", {"n": n})
        reach.engine.state.events.flush()
    assert reach.engine.state.events.lost == 2


def test_the_oldest_make_room_and_the_figures_follow(make, monkeypatch, state):
    monkeypatch.setattr(store, "EVENTS_IN_A_BLOCK", 10)
    reach = make(echo({"n": {}}), state=state, max_events=25)
    for n in range(100):
        reach.call("echo", {"n": n}, **OWN)
        reach.engine.state.events.flush()
    assert [event.data["arguments"]["n"] for event in trace(reach)] == list(range(70, 100))
    assert reach.stats().overall.calls == 30


def test_events_past_their_days_are_not_read_and_are_removed(make, monkeypatch, state):
    monkeypatch.setattr(store, "EVENTS_IN_A_BLOCK", 2)
    reach, now = make(echo({"n": {}}), state=state, event_days=1), time.time()
    for day in (0, 0, 0, 2, 2):
        monkeypatch.setattr(time, "time", lambda day=day: now + day * 86_400)
        reach.call("echo", {"n": day}, **OWN) if day else reach.call("echo", {"n": len(trace(reach))}, **OWN)
        assert reach.stats("30d").overall.calls == len(trace(reach))
    assert sql(state, "select count(*) from reach_events") == [(2,)]


@pytest.mark.sqlite
def test_max_events_of_zero_keeps_none(make):
    reach = make(echo({}), state="state.db", max_events=0)
    reach.call("echo")
    reach.close()
    assert not Path("state.db").exists()
