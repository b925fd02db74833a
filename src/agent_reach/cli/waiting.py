"""A job ends with its process, so a command waits for those that it has started."""

import time

from agent_reach.catalog.outcome import Outcome, Status
from agent_reach.cli.output import counted, say
from agent_reach.reach import Reach

_SECONDS_BETWEEN_LOOKS = 0.2


def finished(reach: Reach, outcome: Outcome) -> Outcome:
    """Shows a job's progress until it ends."""
    shown = None
    while outcome.status is Status.STARTED and (record := reach._state.stores.calls.get(outcome.id or "")):
        if record.status is Status.STARTED and record.progress != shown:
            say(f"{record.tool}, task {record.id}: {record.progress or 'running'}", "dim", aside=True)
        outcome, shown = record.outcome, record.progress
        time.sleep(_SECONDS_BETWEEN_LOOKS * (outcome.status is Status.STARTED))
    return outcome


def wait_for_jobs(reach: Reach) -> None:
    if running := reach._jobs.unfinished:
        say(f"Waiting for {counted(running, 'task')}. Ctrl-C interrupts.", "dim", aside=True)
        reach._jobs.wait()
