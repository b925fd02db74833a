"""What a search of the events finds, and that its index follows whatever happens to them."""

import time
from pathlib import Path

import pytest

from agent_reach import Context
from agent_reach.state.events import search, search_index, store
from agent_reach.state.events.reader import StatsReader
from agent_reach.state.events.search_terms import SearchQuery
from agent_reach.state.events.writer import Event
from tests.helpers import echo, sql, wait_until
from tests.state.test_stored import dumps_since, restore

NOTE = echo({"note": {}, "new_password": {}})


def found(reach, words, before=None, events=1000):
    return StatsReader(reach.engine.state).search(SearchQuery(words), before=before, events=events, conversations=1000)


def texts(reach, words):
    return [event.data.get("text") for event in found(reach, words).hits]


def add(reach, *replies, user="", at=None):
    events = [Event(at or time.time(), "reply", user, "c", "", "", "ok", {"text": text}) for text in replies]
    reach.engine.state.stores.events.add(events)


def is_in_the_index(reach, word):
    """Whether the index itself has the word's term: on SQLite, even among the entries of deleted rows."""
    (term,) = SearchQuery(word).terms
    with reach.engine.state.stores._database.transaction() as connection:
        run = connection.exec_driver_sql
        if term in str(run("SELECT * FROM reach_event_terms").all()):
            return True
        # A segment leaves out the beginning that a term shares with the one before it.
        blocks = run("SELECT block FROM reach_event_terms_data").scalars() if "sqlite" in str(connection.engine) else ()
        return any(term[1:].encode() in block for block in blocks)


@pytest.mark.parametrize("is_indexed", [True, False])
def test_words_are_found_in_any_order_case_and_script(make, state, monkeypatch, is_indexed):
    if not is_indexed:
        monkeypatch.setattr(search.EventSearch, "index_more", lambda _: False)
    reach = make(state=state)
    cases = {
        "Please REFUND order O-1001.": ["refund", "refunded", "order please", "o-1001", '"refund"', "Ｏ－１００１"],
        "Order O-1002, with 1001 more": ["O-1002"],
        "write to ann@example.com": ["ANN@example.com", "ann"],
        "bob@example.org, cy@example.com": ["bob@example.org"],
        "请帮我把这个订单K2退款，谢谢": ["退", "退款", "这个订单", "谢谢 订单", "订单k2", "退款，订单"],
        "这个单个订阅": ["订阅"],
        "Die Straße, ПРИВЕТ, 注文をキャンセル": ["STRASSE" if is_indexed else "die", "привет", "キャン"],
        '{"note":"one\\ntwo \\u53d1\\u7968"}': ["two", "发票"],
        "near AND not * (x) a:b c' \0 \ud800 end": ["NEAR(", "AND", "-not", "x*", "a:b", "c' & !end |", "\0end \ud800"],
        "Cities were shipping": ["city", "ships"],
        "z" * 2000: ["z" * 2000],
    }
    add(reach, *cases)
    for text, queries in cases.items():
        for query in queries:
            assert texts(reach, query) == [text], query
    assert len(texts(reach, "1001")) == 2
    for nothing in ("bob@example.com", "1001-O", "款退", "refund 退款", "refun", "*", "'", "refund OR ann"):
        assert texts(reach, nothing) == []


def test_a_call_is_found_by_its_arguments_tool_owner_and_id(make, state):
    reach = make(echo({"note": {}}, name="send_note", risk="medium"), state=state)
    reach.call("send_note", {"note": "other"})
    own = {"context": Context("ann", tenant="north"), "conversation": "chat-7"}
    reach.call("send_note", {"note": [{"deep": "walrus"}, 4711]}, **own)
    (call,) = found(reach, "walrus").hits
    for words in ("4711", "ann send_note", "north", "chat-7", call.data["id"]):
        assert found(reach, words).hits == [call]


def test_pages_reach_every_hit_once(make, state, monkeypatch):
    monkeypatch.setattr(search, "_FIRST_RANGE", 2)
    monkeypatch.setattr(search, "_CANDIDATES_AT_ONCE", 3)
    reach, seen, before = make(state=state), [], 10**30
    add(reach, *(f"{'odd' if n % 2 else 'even'} {n}" for n in range(40)))
    while before is not None:
        hits, before, _ = found(reach, "odd", before, events=7)
        seen += [event.data["text"] for event in hits]
    assert seen == [f"odd {n}" for n in range(39, 0, -2)]


def test_a_search_that_runs_out_of_time_says_where_to_go_on(make, state, monkeypatch):
    monkeypatch.setattr(search, "SECONDS_TO_SEARCH", -1)
    reach = make(state=state)
    add(reach, "a-b-c", "a-b b-c")
    hits, before, _ = found(reach, "a-b-c")
    assert (len(hits), len(found(reach, "a-b-c", before).hits)) == (0, 1)


def test_events_are_indexed_without_anybody_searching(make, state):
    reach = make(NOTE, state=state)
    reach.call("echo", {"note": "walrus"})
    wait_until(lambda: is_in_the_index(reach, "walrus"))


def test_a_backlog_is_indexed_in_the_background_from_the_newest(make, state, monkeypatch):
    monkeypatch.setattr(search, "EVENTS_INDEXED_AT_ONCE", 2)
    monkeypatch.setattr(search, "SECONDS_TO_CATCH_UP", 0)
    reach = make(state=state)
    add(reach, *(f"note {n}" for n in range(7)))
    first = found(reach, "note")
    assert ([event.data["text"][-1] for event in first.hits], first.unindexed) == (list("6543210"), 5)
    add(reach, "note 7")
    wait_until(lambda: sql(state, "SELECT count(*) FROM reach_event_terms") == [(8,)])
    assert (len(texts(reach, "note")), found(reach, "note").unindexed) == (8, 0)


@dumps_since("0008")
def test_the_events_of_a_release_are_found_also_after_a_copy(dump, state, make):
    restore(dump, state)
    assert [event.kind for event in found(make(state=state, event_days=100_000), "上海 weather").hits] == ["route"]


def test_expired_events_are_not_found_and_leave_the_index(make, state, monkeypatch):
    reach = make(state=state, event_days=1)
    add(reach, "walrus", at=time.time() - 2 * 86_400)
    assert texts(reach, "walrus") == []
    assert len(sql(state, "SELECT * FROM reach_event_terms")) == 1
    monkeypatch.setattr(store, "_SECONDS_BETWEEN_PRUNINGS", 0)
    add(reach, "new")
    assert sql(state, "SELECT * FROM reach_event_terms") == []
    assert texts(reach, "new") == ["new"]


def test_a_secret_that_is_masked_later_is_no_longer_found(make, state):
    reach = make(NOTE, state=state, encoder="keywords")
    reach.route("make it Falcon77x", conversation="c")
    assert len(found(reach, "falcon77x").hits) == 1
    reach.call("echo", {"new_password": "Falcon77x"}, conversation="c")
    assert found(reach, "falcon77x").hits == []
    assert SearchQuery("falcon77x").terms[0] not in str(sql(state, "SELECT * FROM reach_event_terms"))
    assert "make it ***" in [event.data.get("query") for event in found(reach, "make").hits]
    assert not any(b"falcon77x" in file.read_bytes() for file in Path().glob("state.db*") if file.is_file())


def test_without_kept_text_only_names_are_indexed(make, state):
    reach = make(NOTE, state=state, keep_text=False)
    reach.call("echo", {"note": "walrus"})
    assert len(found(reach, "echo").hits) == 1
    assert not is_in_the_index(reach, "walrus")


@pytest.mark.sqlite
def test_in_memory_the_index_loses_the_texts_that_events_lose(make, monkeypatch):
    monkeypatch.setattr(store, "MAX_SIZE_IN_MEMORY", 1500)
    reach = make()
    add(reach, "walrus " * 150, user="ann")
    assert len(texts(reach, "walrus")) == 1
    add(reach, "seal " * 200)
    assert (texts(reach, "walrus"), texts(reach, "ann")) == ([], [None])


@pytest.mark.parametrize("rebuilt_up_to", [20_000, 0], ids=["small", "large"])
def test_erasing_clears_the_index(make, state, monkeypatch, rebuilt_up_to):
    monkeypatch.setattr(search_index, "_ROWS_REBUILT_QUICKLY", rebuilt_up_to)
    monkeypatch.setattr(search_index, "_PAGES_MERGED_AT_ONCE", 2)
    monkeypatch.setattr(search_index, "_SECONDS_BETWEEN_MERGES", 0)
    monkeypatch.setattr(search, "SECONDS_TO_CATCH_UP", 60)
    reach = make(state=state)
    add(reach, "zebrafish", user="ann")
    add(reach, *(f"other words {n}" for n in range(1500)))
    add(reach, "zebrafish", user="ann")
    assert len(texts(reach, "zebrafish")) == 2
    reach.erase(user="ann")
    assert not is_in_the_index(reach, "zebrafish")
    assert not any(b"zebrafish" in file.read_bytes() for file in Path().glob("state.db*") if file.is_file())
    add(reach, "later")
    assert (texts(reach, "other 7"), texts(reach, "later")) == (["other words 7"], ["later"])


@pytest.mark.sqlite
def test_a_thousand_erasures_leave_the_index_sound(make, monkeypatch):
    monkeypatch.setattr(search_index, "_ROWS_REBUILT_QUICKLY", 0)
    reach = make()
    add(reach, *(f"other words {n}" for n in range(250)))
    assert len(texts(reach, "other 7")) == 1
    with reach.engine.state.stores._database.transaction() as connection:
        index = search_index.SearchIndex.of(connection)
        for _ in range(1100):
            index.replace([(1, Event(0, "hit", "", "", "", "a", "", {}))])
            has_more = index.begin_purge(1)
            while has_more:
                has_more = index.go_on_purging()
    assert len(texts(reach, "other 7")) == 1
