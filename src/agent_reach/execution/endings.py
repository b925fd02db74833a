"""How an attempt ended, and what the model is told about a failure."""

from collections.abc import Callable
from typing import Any, NamedTuple

from agent_reach.catalog.call import Work
from agent_reach.catalog.foreign import Fault
from agent_reach.catalog.outcome import Status
from agent_reach.catalog.tool import Tool
from agent_reach.errors import ReachToolError, StateError
from agent_reach.execution.attempts import Cancelled, Overdue
from agent_reach.execution.faults import http_status, is_input_check, is_timeout, is_transient

_GIVE_UP = "Stop calling {name} for now. Tell the user that it is unavailable, and that they can try again later."
_CHECK = "It may have happened, or may still. Do not call it again. Tell the user that someone has to check."


class Ending(NamedTuple):
    """A success has a `value`, and anything else a `text`. `in_doubt`: the work may have been done."""

    status: Status
    value: Any = None
    text: str = ""
    transient: bool = False
    in_doubt: bool = False
    late: Work | None = None
    retries: int = 0


def failure(tool: Tool, function: Callable[..., Any], error: Exception) -> Ending:
    """An exception's own text may hold secrets, so it is passed on only where it was written for the model."""
    name, transient = tool.name, is_transient(error)
    give_up = _GIVE_UP.format(name=name)
    if isinstance(error, Fault):
        return _reported(tool, error)
    if isinstance(error, ReachToolError):
        return Ending(
            Status.FAILED, text=f"{error.message}\n{give_up}" if transient else error.message, transient=transient
        )
    if isinstance(error, StateError) and not tool.has_side_effects:
        return unavailable(tool, "the state is unavailable")
    if is_input_check(error, function):
        return Ending(Status.INVALID, text=f"{name} refused its arguments: {error}")
    if transient and is_timeout(error):
        return (
            _timeout(tool, f" ({error})")._replace(late=error.work)
            if isinstance(error, Overdue)
            else _timeout(tool, "")
        )
    status = http_status(error)
    cause = f"HTTP {status}" if status else "a connection error" if transient else "an internal error"
    partly = " It may have been carried out in part." if tool.has_side_effects else ""
    advice = give_up if transient else "The same call will fail again. Try another way, or tell the user."
    return Ending(
        Status.FAILED, text=f"{name} failed with {cause}.{partly} {advice}", transient=transient, in_doubt=True
    )


def cause_of(tool: Tool, ending: Ending) -> str:
    """Without the advice to give up."""
    return ending.text.removesuffix(_GIVE_UP.format(name=tool.name)).strip()


def cancelled(tool: Tool, error: Cancelled) -> Ending:
    if error.work is not None and not tool.is_repeatable:
        text = f"{tool.name} was cancelled but could not be stopped, so it may still happen. Do not call it again."
        return Ending(Status.UNKNOWN, text=text, in_doubt=True, late=error.work)
    partly = " It may have been carried out in part." * tool.has_side_effects
    return Ending(Status.CANCELLED, text=f"{tool.name} was cancelled.{partly}")


def unavailable(tool: Tool, reason: str) -> Ending:
    return Ending(Status.REFUSED, text=f"{tool.name} did not run: {reason}. {_GIVE_UP.format(name=tool.name)}")


def _reported(tool: Tool, fault: Fault) -> Ending:
    if fault.kind == "lost" and not tool.is_repeatable:
        return Ending(Status.UNKNOWN, text=f"{fault.message} {_CHECK}", transient=True, in_doubt=True)
    in_doubt = fault.kind in ("partial", "lost") and tool.has_side_effects
    advice = ["It may have been carried out in part."] * in_doubt + [_GIVE_UP.format(name=tool.name)] * fault.retry
    status = Status.INVALID if fault.kind == "invalid" else Status.FAILED
    return Ending(status, fault.result, "\n".join([fault.message, *advice]), fault.retry, in_doubt)


def _timeout(tool: Tool, detail: str) -> Ending:
    if not tool.is_repeatable:
        return Ending(Status.UNKNOWN, text=f"{tool.name} timed out{detail}. {_CHECK}", transient=True, in_doubt=True)
    text = f"{tool.name} timed out{detail}, though the work may still finish. {_GIVE_UP.format(name=tool.name)}"
    return Ending(Status.TIMEOUT, text=text, transient=True)
