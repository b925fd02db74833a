"""The template filters that format numbers, times and untrusted text."""

import json
from collections.abc import Callable
from datetime import datetime
from typing import Any

from agent_reach.text import shorten, visible

NO_VALUE = "–"


def number(value: float | None) -> str:
    """Format a whole number with thousands separators."""
    return NO_VALUE if value is None else f"{value:,.0f}"


def compact(value: float | None) -> str:
    """Format a number in a short form, such as `1.2k`."""
    for size, letter in ((1e9, "B"), (1e6, "M"), (1e3, "k")):
        if value is not None and abs(value) >= size:
            return f"{round(value / size, 1):g}{letter}"
    return number(value)


def percent(rate: float | None) -> str:
    """Format a rate as a percentage. It is never rounded to 0% or 100%."""
    if rate is None:
        return NO_VALUE
    if 0 < rate < 0.001:
        return "<0.1%"
    if 0.999 < rate < 1:
        return ">99.9%"
    return f"{round(rate * 100, 1):g}%"


def duration(ms: float | None) -> str:
    """Format milliseconds, as seconds from one second up."""
    if ms is None:
        return NO_VALUE
    return f"{round(ms / 1000, 1):,g} s" if ms >= 1000 else f"{round(ms, 1 if ms < 100 else 0):g} ms"


def moment(at: float | datetime, time_format: str = "%Y-%m-%d %H:%M") -> str:
    """Format a time in the server's time zone."""
    return (at.astimezone() if isinstance(at, datetime) else datetime.fromtimestamp(at)).strftime(time_format)


def exact_json(value: Any, indent: int | None = 2) -> str:
    """Format a value as JSON, in full and with invisible characters escaped."""
    return visible(json.dumps(value, ensure_ascii=False, indent=indent))


def editable_json(value: Any) -> str:
    """Format a value like `exact_json`, but with only JSON's own escapes, so that it can be sent back."""
    text = json.dumps(value, ensure_ascii=False, indent=2)
    return "".join(char if visible(char) == char else json.dumps(char)[1:-1] for char in text)


FILTERS: dict[str, Callable[..., str]] = {
    each.__name__: each
    for each in (number, compact, percent, duration, moment, visible, exact_json, editable_json, shorten)
}
