import sys
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from agent_reach import ConfigError, Context, StateError, Tool
from agent_reach.state.database import RetryQueue
from agent_reach.state.tables import EVENT_TERMS, REVISION, VERSION_TABLE, metadata
from tests.helpers import output_of, sql, start_python

SEND = Tool("send", handler=lambda: "sent")


def test_the_migrations_build_exactly_todays_tables(make, state):
    def is_ours(name, kind, _):
        return kind != "table" or not name.startswith(("procrastinate", EVENT_TERMS))

    options = {"version_table": VERSION_TABLE, "include_name": is_ours}
    with make(state=state).engine.state.stores._database.transaction() as connection:
        context = MigrationContext.configure(connection, opts=options)
        assert context.get_current_revision() == REVISION
        assert compare_metadata(context, metadata) == []


@pytest.mark.sqlite
def test_a_waiting_call_can_be_approved_from_another_reach(make):
    waiting = make(SEND, state="new/folder/state.db").call("send")
    assert make(SEND, state="new/folder/state.db").approve(waiting.id).value == "sent"


@pytest.mark.sqlite
@pytest.mark.skipif(sys.platform == "win32", reason="file modes")
def test_the_file_is_private(make):
    make(SEND, state="state.db").call("send")
    assert {path.stat().st_mode & 0o077 for path in Path().glob("state.db*") if path.stat().st_size} == {0}


def test_a_newer_format_is_refused(make, state):
    make(SEND, state=state).call("send")
    sql(state, f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(StateError, match="newer Agent-Reach"):
        make(SEND, state=state).approve("any")


def test_a_file_that_is_no_database_is_named_and_left_alone(make):
    Path("notes.txt").write_text("Not a database, but somebody's notes.")
    with pytest.raises(StateError, match=r"notes\.txt: file is not a database"):
        make(SEND, state="notes.txt").approve("any")
    assert Path("notes.txt").read_text().endswith("notes.")


def test_a_url_is_refused(make):
    with pytest.raises(ConfigError, match="SQLite file"):
        make(state="mysql://localhost/db")


@pytest.mark.slow
def test_processes_that_start_together_all_open_it(request, state):
    if "://" in state:
        state = request.getfixturevalue("cluster").new_database(empty=True)
    code = """
        import sys
        from agent_reach import Reach, ReachConfig, Tool
        print(Reach(ReachConfig(state=sys.argv[1]), [Tool("send", handler=lambda: 1)]).call("send").id)
    """
    assert len(set(map(output_of, [start_python(code, state) for _ in range(4)]))) == 1


@pytest.mark.parametrize("text", ["a\0b", "\x01\x02\x01", "😀" * 300])
def test_any_text_is_kept_as_it_is(make, state, text):
    reach, own = make(Tool("send", handler=lambda: text), state=state), {"context": Context(text), "conversation": text}
    call_id = reach.approve(reach.call("send", **own).id).id
    assert make(state=state).task(call_id, **own).text == text
    assert reach.stats().overall.calls == 1
    assert reach.task(text).status == "invalid"


def test_too_long_an_id_is_refused(make):
    with pytest.raises(ValueError, match="300 characters"):
        make(SEND).call("send", conversation="x" * 301)


def test_a_retried_write_that_is_faulty_does_not_hold_up_the_next(caplog):
    queue, written = RetryQueue(), []
    for write in (lambda: [][0], lambda: written.append("second")):
        with pytest.raises(StateError), queue.on_failure(write):
            raise StateError("down")
    queue.close()
    assert written == ["second"]
    assert "IndexError" in caplog.text
