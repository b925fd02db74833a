"""What running a plan gives back."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from agent_reach.agent.reply import Reply
from agent_reach.catalog.outcome import Outcome, Status


@dataclass(frozen=True)
class RunStep:
    """`outcome` is None for a step that has not begun, and is `started` while it runs."""

    number: int
    action: str
    save_as: str | None
    outcome: Outcome | None


OnStep = Callable[[RunStep], object]


@dataclass(frozen=True, kw_only=True)
class Run(Reply):
    """`results` holds what the steps saved, by name. `text` is the last step's, or says why the run stopped.

    `status` is `ok`, `failed`, `needs_approval`, `unknown` (of a step, until it is resolved), or `started` if the
    run is going on elsewhere.
    """

    id: str
    status: Status
    results: Mapping[str, Any]
    steps: Sequence[RunStep]
