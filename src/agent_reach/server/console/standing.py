"""Says how a recorded call stands. A page reads this from the ledger each time, so that its banner is never stale."""

import hashlib
import json
from typing import NamedTuple

from agent_reach.server.console.page import Tone
from agent_reach.state.records import CallRecord
from agent_reach.types.call import Status


class Standing(NamedTuple):
    """How a call stands. `name` is a key in the phrases' sections `standing` and `standing_badge`."""

    name: str
    tone: Tone


_OF_A_CALL: dict[Status, Standing] = {
    Status.OK: Standing("ran", "good"),
    Status.NEEDS_APPROVAL: Standing("waits", "warn"),
    Status.STARTED: Standing("runs", "warn"),
    Status.UNKNOWN: Standing("unknown", "warn"),
    Status.TIMEOUT: Standing("timed_out", "bad"),
    Status.CANCELLED: Standing("stopped", "bad"),
    Status.REFUSED: Standing("did_not_run", "bad"),
}
_OF_A_PROGRAM: dict[Status, Standing] = {
    Status.OK: Standing("program_ended", "good"),
    Status.NEEDS_APPROVAL: Standing("program_waits", "warn"),
    Status.STARTED: Standing("program_runs", "warn"),
    Status.UNKNOWN: Standing("program_in_doubt", "warn"),
}


def standing_of(record: CallRecord) -> Standing:
    """Return how a call or a program stands."""
    status = record.status
    if record.is_stalled:
        return Standing("program_interrupted", "warn")
    if record.program is not None:
        return _OF_A_PROGRAM.get(status, Standing("program_failed", "bad"))
    if record.was_denied:
        return Standing("denied", "warn")
    if record.resolved_at is not None and not record.late:
        return Standing("happened", "good") if status is Status.OK else Standing("did_not_happen", "warn")
    if status is Status.NEEDS_APPROVAL and record.decided_at is not None:
        return Standing("approved", "warn")
    if status is Status.REFUSED and record.expires_at and (record.ended_at or 0) >= record.expires_at:
        return Standing("expired", "warn")
    if record.never_ran:
        return _OF_A_CALL[Status.REFUSED]
    return _OF_A_CALL.get(status, Standing("failed", "bad"))


def waits_for_approval(record: CallRecord) -> bool:
    """Whether approving or denying the record's id would decide something. The id of an earlier pause would not."""
    if record.program is None:
        return record.status is Status.NEEDS_APPROVAL and record.decided_at is None
    shown = record.as_pending()
    return shown is not None and record.id == (record.program.id if record.can_go_on else record.program.pause_id)


def version_of(record: CallRecord) -> str:
    """Return a hash of what a page shows of a call. Its form sends this back, and decides nothing if it differs."""
    shown = record.as_pending() or record
    return digest_of([shown.status, shown.tool, shown.arguments, shown.text])


def digest_of(value: object) -> str:
    """Return a short hash of JSON data."""
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()[:16]
