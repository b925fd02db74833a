"""Tells a model how a program stands. This is worked out from its calls, since a crash leaves nobody to write it."""

from collections.abc import Sequence

from agent_reach.text import compact_json, shorten
from agent_reach.types.call import Outcome, Status

HOW_TO_GO_ON = "To go on from there, call run_code with exactly the same code. That repeats nothing."

_MAX_LISTED = 5
_HEADINGS = {Status.OK: "Done", Status.STARTED: "Still running", Status.UNKNOWN: "May or may not have happened"}


def describe_pause(waiting: Sequence[Outcome], pause_id: str) -> str:
    """Return what the model is told of a program whose next calls wait for approval."""
    return (
        f"The program is paused until a person decides on {_list_calls(waiting)} (id {pause_id}). Then it goes on by "
        "itself. Tell the user what is waiting. Do not run it again, and do not say that it is done."
    )


def describe_effects(calls: Sequence[Outcome]) -> str:
    """Return which side effects have happened, given a program's recorded calls."""
    groups: dict[tuple[str, str], list[Outcome]] = {}
    for call in calls:
        if call.status is not Status.NEEDS_APPROVAL:
            heading = _HEADINGS.get(call.status, "Ran without success")
            groups.setdefault((heading, call.name), []).append(call)
    lines = [f"- {heading}: {_list_calls(group)}" for (heading, _), group in groups.items()]
    return "\n".join(["Side effects so far:", *lines]) if lines else "No side effects have happened."


def _list_calls(calls: Sequence[Outcome]) -> str:
    if len(calls) <= _MAX_LISTED:
        return ", ".join(map(_as_written, calls))
    return f"{len(calls):,} calls, from {_as_written(calls[0])} to {_as_written(calls[-1])}"


def _as_written(call: Outcome) -> str:
    return f"{call.name}({shorten(compact_json(call.arguments), 120)})"
