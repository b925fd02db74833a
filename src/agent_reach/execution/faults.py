"""Reads an exception: whether trying again may help, and whether the model may see its text."""

import errno
import re
import traceback
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from agent_reach.catalog.annotations import defining_function
from agent_reach.catalog.foreign import Fault
from agent_reach.catalog.retry_after import seconds_asked
from agent_reach.errors import ReachToolError

# Judged by name, because HTTP and database clients each have a tree of their own and none is imported here.
_TIMEOUT = re.compile("Timeout|TimedOut|DeadlineExceeded")
_CONNECTION = re.compile(
    "Connect(?:ion|or)?(?:Error|Failure|Closed|Lost)|NetworkError|Disconnect|RemoteProtocolError|IncompleteRead|gaierror"
)
_UNREACHABLE = (errno.ENETDOWN, errno.ENETUNREACH, errno.ENETRESET, errno.EHOSTDOWN, errno.EHOSTUNREACH)


def is_transient(error: BaseException) -> bool:
    if isinstance(error, ReachToolError):
        return error.retry
    if (status := http_status(error)) is not None:
        return status in (408, 429) or status >= 500
    unreachable = any(isinstance(cause, OSError) and cause.errno in _UNREACHABLE for cause in _causes(error))
    return unreachable or _is_named(error, _TIMEOUT) or _is_named(error, _CONNECTION)


def is_timeout(error: BaseException) -> bool:
    return not isinstance(error, ReachToolError) and _is_named(error, _TIMEOUT)


def is_input_check(error: BaseException, function: Callable[..., Any]) -> bool:
    """A plain `ValueError`, raised in the module that defines the tool."""
    frames = [frame for frame, _ in traceback.walk_tb(error.__traceback__)]
    own_globals = getattr(defining_function(function), "__globals__", None)
    return type(error) is ValueError and bool(frames) and frames[-1].f_globals is own_globals


def http_status(error: BaseException) -> int | None:
    for holder in _holders(error):
        for name in ("status_code", "status"):
            if isinstance(status := getattr(holder, name, None), int) and 400 <= status < 600:
                return int(status)
    return None


def retry_after(error: BaseException) -> float:
    """The seconds that a `Retry-After` header asks for; 0 without one."""
    if isinstance(error, Fault):
        return error.wait
    for holder in _holders(error):
        with suppress(AttributeError, TypeError):
            return seconds_asked(holder.headers.get("Retry-After"))
    return 0.0


def _is_named(error: BaseException, pattern: re.Pattern[str]) -> bool:
    return any(pattern.search(kind.__name__) for cause in _causes(error) for kind in type(cause).__mro__)


def _holders(error: BaseException) -> Iterator[Any]:
    for cause in _causes(error):
        yield from (cause, getattr(cause, "response", None))


def _causes(error: BaseException, depth: int = 5) -> Iterator[BaseException]:
    """`error` and what it wraps: by `raise from`, as urllib's `reason`, or in a task group."""
    yield error
    grouped = error.exceptions if isinstance(error, BaseExceptionGroup) else ()
    for inner in (error.__cause__, getattr(error, "reason", None), *grouped):
        if isinstance(inner, BaseException) and depth:
            yield from _causes(inner, depth - 1)
