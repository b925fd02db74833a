"""What the steps of the pipeline tell each other while a call runs."""

from dataclasses import dataclass, field
from typing import Any, NamedTuple

from agent_reach.types.call import Call, Outcome, Status, Work


class ExecutionResult(NamedTuple):
    """How running a tool ended, before it is shaped for the model.

    A success has a `value`, and anything else has a `text`. `transient` means that a later attempt may succeed, and
    `in_doubt` that the work may have been done. `stop` says that the tool has asked not to be called again.
    """

    status: Status
    value: Any = None
    text: str = ""
    transient: bool = False
    in_doubt: bool = False
    stop: bool = False
    retries: int = 0


@dataclass(slots=True)
class Execution:
    """What is known so far about the execution of one call.

    `outcome` is what is recorded if it ends now. `result` stays None unless the executor is reached and returns.
    `rendered` is its outcome before any middleware has seen it. `is_text` says that the model reads the tool's own
    text, not JSON that we wrote. `work` has the task and the thread of the last attempt, which may outlive the call.
    """

    call: Call
    outcome: Outcome
    result: ExecutionResult | None = None
    rendered: Outcome | None = None
    is_text: bool = True
    work: list[Work] = field(default_factory=list)
