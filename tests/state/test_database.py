import sqlite3
import sys
from contextlib import closing
from pathlib import Path

import pytest
from alembic.autogenerate import compare_metadata
from alembic.migration import MigrationContext

from agent_reach import ConfigError, StateError, Tool
from agent_reach.state.database import Database
from agent_reach.state.tables import REVISION, VERSION_TABLE, metadata
from tests.helpers import output_of, start_python

SEND = Tool("send", handler=lambda: "sent")


def test_the_migrations_build_exactly_todays_tables(tmp_path):
    with closing(Database(tmp_path / "state.db")) as database, database.transaction() as connection:
        context = MigrationContext.configure(connection, opts={"version_table": VERSION_TABLE})
        assert (context.get_current_revision(), compare_metadata(context, metadata)) == (REVISION, [])


def test_a_parked_call_can_be_approved_from_another_reach(make):
    waiting = make(SEND, state="new/folder/state.db").call("send")
    assert make(SEND, state="new/folder/state.db").approve(waiting.id).value == "sent"


@pytest.mark.skipif(sys.platform == "win32", reason="file modes")
def test_the_file_is_private(make):
    make(SEND, state="state.db").call("send")
    assert {path.stat().st_mode & 0o077 for path in Path().glob("state.db*") if path.stat().st_size} == {0}


def test_a_newer_format_is_refused(make):
    make(SEND, state="state.db").call("send")
    with closing(sqlite3.connect("state.db")) as database, database:
        database.execute(f"UPDATE {VERSION_TABLE} SET version_num = '9999'")
    with pytest.raises(StateError, match="newer Agent-Reach"):
        make(SEND, state="state.db").approve("any")


def test_a_file_that_is_no_database_is_named_and_left_alone(make):
    Path("notes.txt").write_text("Not a database, but somebody's notes.")
    with pytest.raises(StateError, match=r"notes\.txt: file is not a database"):
        make(SEND, state="notes.txt").approve("any")
    assert Path("notes.txt").read_text().endswith("notes.")


def test_a_url_is_refused(make):
    with pytest.raises(ConfigError, match="SQLite file"):
        make(state="mysql://localhost/db")


def test_processes_that_start_together_all_open_it():
    code = """
        from agent_reach import Reach, ReachConfig, Tool
        print(Reach(ReachConfig(state="state.db"), [Tool("send", handler=lambda: 1)]).call("send").id)
    """
    assert len(set(map(output_of, [start_python(code) for _ in range(4)]))) == 1
