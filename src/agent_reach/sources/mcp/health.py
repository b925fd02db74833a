"""How an MCP server stands, as data for `/health`, the metrics, `reach doctor` and the console."""

import re
from dataclasses import dataclass
from typing import Literal, NamedTuple

FAILURES_KEPT = 10

CAUSES = {  # the first whose pattern a problem matches
    "no_node": r"Cannot run \S*\b(npx|node|npm):.*No such",
    "no_uv": r"Cannot run \S*\buvx?:.*No such",
    "not_executable": r"Cannot run .*Permission denied",
    "no_program": r"Cannot run |^FileNotFoundError",
    "sign_in": r"reach login",
    "unauthorized": r"(HTTP |error ')401",
    "forbidden": r"(HTTP |error ')403",
    "wrong_path": r"(HTTP |error ')(404|405|3\d\d)",
    "overloaded": r"(HTTP |error ')(429|5\d\d)",
    "certificate": r"CERTIFICATE|SSL",
    "unreachable": r"^Connect(Error|Timeout)",
    "protocol": r"(?i)protocol version",
    "no_package": r"(?i)npm (ERR|error)|not found in the package registry",
    "no_module": r"(?i)no module named|cannot find module|can't open file",
    "no_variable": r"(?i)environment variable|api.?key|token",
    "silent": r"did not answer",
    "unknown": r"",
}


class ServerFailure(NamedTuple):
    """Why a connection failed or ended, with secrets masked. `at` is in seconds since the Unix epoch."""

    at: float
    message: str


@dataclass(frozen=True)
class ServerHealth:
    """One server at one moment. It is `invalid` if its entry cannot be used, so that it was never started.

    `problem` says why it is down or invalid. `tools` counts those in the catalogue, and `held` those that wait for
    `reach changes`. `failures` are its latest, oldest first, and stay after it has recovered. `needs_sign_in` is true
    while its tools are unknown because nobody has signed in.
    """

    name: str
    state: Literal["starting", "up", "down", "invalid"]
    problem: str = ""
    tools: int = 0
    held: int = 0
    needs_sign_in: bool = False
    warnings: tuple[str, ...] = ()
    failures: tuple[ServerFailure, ...] = ()

    @property
    def is_failing(self) -> bool:
        """Whether it is down or invalid."""
        return self.state in ("down", "invalid")

    @property
    def cause(self) -> str:
        """The kind of its problem, by which advice is chosen: `invalid`, or a key of `CAUSES`."""
        if self.state == "invalid":
            return "invalid"
        return next(cause for cause, pattern in CAUSES.items() if re.search(pattern, self.problem))
