"""Cuts a long list into pages."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Generic, TypeVar

Item = TypeVar("Item")


@dataclass(frozen=True)
class Page(Generic[Item]):
    rows: Sequence[Item]
    number: int
    last: int
    total: int


def page_of(items: Sequence[Item], number: int, size: int) -> Page[Item]:
    """A number past the end gives the last page, since a list shrinks while it is being worked through."""
    last = max(1, math.ceil(len(items) / size))
    number = min(max(number, 1), last)
    return Page(items[(number - 1) * size : number * size], number, last, len(items))
