"""What commands do with a recorded call: find it, print it, ask for its approval, and wait for its job."""

import getpass
import json
import os
import sys
import time

import typer

from agent_reach.cli.output import echo, pluralize, print_json
from agent_reach.engine import Engine
from agent_reach.errors import ConfigError
from agent_reach.reach import Reach
from agent_reach.serialization import record_data
from agent_reach.state.records import CallRecord
from agent_reach.types.call import Outcome, Status

POLL_INTERVAL = 0.2


def get_record(engine: Engine, call_id: str) -> CallRecord:
    """Return the record with this id. Raises `ConfigError` if there is none."""
    record = engine.ledger.find(call_id)
    if record is None:
        raise ConfigError(f"There is no call with the id {call_id!r} in {engine.state.location}.")
    return record


def print_record(record: CallRecord, *, as_json: bool) -> None:
    """Print a call's status, arguments and details, and its result if it has ended."""
    data = record_data(record)
    if as_json:
        print_json(data)
        return
    echo(f"{record.tool}: {record.status}", "bold")
    echo(json.dumps(record.arguments, ensure_ascii=False, indent=2))
    if record.program and "code" not in record.arguments:
        echo(f"in the program:\n{record.program.code}", "dim")
    if record.asked_arguments is not None:
        echo(f"asked for: {json.dumps(record.asked_arguments, ensure_ascii=False)}", "dim")
    for key in ("user", "tenant", "conversation", "created_at", "expires_at", "decided_by", "resolved_by", "progress"):
        if data[key]:
            echo(f"{key.replace('_', ' ')}: {data[key]}", "dim")
    if record.status not in (Status.NEEDS_APPROVAL, Status.STARTED):
        echo(record.text)


def follow_job(engine: Engine, outcome: Outcome) -> Outcome:
    """Show a job's progress until it ends, and return its outcome. Any other outcome is returned at once."""
    shown = None
    while outcome.status is Status.STARTED and (record := engine.ledger.find(outcome.id or "")):
        if record.status is Status.STARTED and record.progress != shown:
            echo(f"{record.tool}, task {record.id}: {record.progress or 'running'}", "dim", err=True)
        outcome = record.outcome
        shown = record.progress
        if outcome.status is Status.STARTED:
            time.sleep(POLL_INTERVAL)
    return outcome


def wait_for_jobs(engine: Engine) -> None:
    """Wait for the jobs that still run in this process."""
    if running := engine.jobs.unfinished:
        echo(f"Waiting for {pluralize(running, 'task')}. Ctrl-C interrupts.", "dim", err=True)
        engine.jobs.wait()


def login_name() -> str:
    """Return the name that a decision is recorded under. The user of a container may have only a number."""
    try:
        return getpass.getuser()
    except (KeyError, ImportError, OSError):  # which one depends on the platform and on Python's version
        return "unknown" if sys.platform == "win32" else f"uid {os.getuid()}"


def is_interactive() -> bool:
    """Whether stdin is a terminal. Piped input is not a person, and must not approve anything by chance."""
    return sys.stdin.isatty()


def prompt_for_approval(reach: Reach, waiting: Outcome) -> Outcome:
    """Ask at the terminal whether a waiting call may run, then approve or deny it. A program may ask again."""
    outcome = _ask(reach, waiting)
    while outcome.status is Status.NEEDS_APPROVAL and outcome.id != waiting.id:
        outcome = _ask(reach, waiting := outcome)
    return outcome


def _ask(reach: Reach, waiting: Outcome) -> Outcome:
    assert waiting.id is not None
    arguments = json.dumps(waiting.arguments, ensure_ascii=False, indent=2)
    echo(f"{waiting.name} needs your approval to run with:\n{arguments}", "yellow", err=True)
    while True:
        answer = typer.prompt("Run it? (y)es, (n)o, (e)dit, (a)lways for this tool", "n", err=True).strip().lower()
        if answer in ("n", "no"):
            return reach.deny(waiting.id, by=login_name())
        if answer in ("y", "yes", "a", "always"):
            return reach.approve(waiting.id, by=login_name(), always=answer.startswith("a"))
        if answer in ("e", "edit"):
            edited = typer.prompt("All the arguments, as JSON", err=True)
            if (outcome := reach.approve(waiting.id, by=login_name(), arguments=edited)).status is not Status.INVALID:
                return outcome
            echo(outcome.text, "red", err=True)
