"""What ties a call to the program that makes it, and what the program is told of that call."""

from typing import Any, NamedTuple


class ProgramPosition(NamedTuple):
    """A call's program and its `number` there. `claim` is that of the process which runs the program at the moment."""

    program: str
    number: int
    claim: str = ""


class Answer(NamedTuple):
    """What a program gets for one call: a `value`, or an `error` that is raised in it. The fields are a stored format.

    `digest` is a hash of the call, by which a replay knows that it has come to the same one. The program's clock moves
    on to `at`. `is_unknown` says that the call may have happened despite its error.
    """

    digest: str
    at: float
    value: Any = None
    error: str = ""
    is_unknown: bool = False
