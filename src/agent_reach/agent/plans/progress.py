"""Tracks the outcome of each step of a run, and sums them up as a `Run`."""

from collections.abc import Sequence
from dataclasses import dataclass, fields, replace
from typing import Any

from agent_reach.agent.results import Run, RunStep
from agent_reach.agent.steps.step import Step
from agent_reach.state.program_texts import HOW_TO_GO_ON
from agent_reach.text import compact_json
from agent_reach.types.call import Outcome, Status

_WAITING = (Status.NEEDS_APPROVAL, Status.UNKNOWN)


@dataclass
class StepProgress:
    """A step of a run, and how it stands. The field names are a stored format.

    `draft` is the number of the plan that the step belongs to, counted from 0. A step is `replaced` if the model
    planned again before it had succeeded. `asked` holds the step's own arguments, if the approver changed them.
    """

    number: int
    step: Step
    draft: int = 0
    attempt: int = 1
    replaced: bool = False
    outcome: Outcome | None = None
    asked: dict[str, Any] | None = None

    @property
    def status(self) -> Status | None:
        """The status of the outcome, or None if there is none yet."""
        return None if self.outcome is None else self.outcome.status

    @property
    def is_waiting(self) -> bool:
        """Whether the step waits for a person, or is an interrupted program, which waits for the run to be resumed."""
        return self.status in _WAITING or (self.status is Status.CANCELLED and bool(self.step.code))

    @property
    def has_failed(self) -> bool:
        """Whether the step ended without success, does not wait, and has not been replaced."""
        return not (self.replaced or self.is_waiting) and self.status not in (None, Status.OK, Status.STARTED)

    @property
    def change(self) -> str:
        """What tells a model of the arguments that the approver changed, if any. The others may hold results."""
        if self.asked is None or self.outcome is None:
            return ""
        ran = self.outcome.arguments
        changed = {key: ran.get(key) for key in {**self.asked, **ran} if ran.get(key) != self.asked.get(key)}
        return f"The person who approved it changed these arguments: {compact_json(changed)}."

    def conversation_in(self, run_id: str, attempt: int | None = None) -> str:
        """Return the conversation in which an attempt at the step makes its calls, by default the present attempt."""
        return f"{run_id}/{self.number}.{attempt or self.attempt}"

    def as_run_step(self) -> RunStep:
        """Return the step as the public API shows it."""
        return RunStep(self.number, self.step.title, self.step.save_as, self.outcome)

    def dump(self) -> dict[str, Any]:
        """Return the entry as the state keeps it."""
        outcome = self.outcome and {field.name: getattr(self.outcome, field.name) for field in fields(Outcome)}
        stored = vars(self) | {"step": self.step.dump(), "outcome": outcome}
        if self.asked is None:  # stored runs are found by a digest of their steps, which must stay the same
            del stored["asked"]
        return stored

    @classmethod
    def load(cls, stored: dict[str, Any]) -> "StepProgress":
        """Return the entry that `dump` wrote."""
        outcome = stored["outcome"] and Outcome(**stored["outcome"] | {"status": Status(stored["outcome"]["status"])})
        return replace(cls(**stored), step=Step(**stored["step"]), outcome=outcome)


def results_of(entries: list[StepProgress]) -> dict[str, Any]:
    """Return the values of the steps that succeeded, by their `save_as` names."""
    return {e.step.save_as: e.outcome.value for e in entries if e.step.save_as and e.outcome and e.status is Status.OK}


def conversations_of(run_id: str, entries: Sequence[StepProgress]) -> list[str]:
    """Return the conversations of all the attempts at these steps."""
    return [entry.conversation_in(run_id, attempt) for entry in entries for attempt in range(1, entry.attempt + 1)]


def summarize_run(
    run_id: str,
    entries: list[StepProgress],
    *,
    no_plan: str = "",
    is_elsewhere: bool = False,
    held_back: Sequence[str] = (),
) -> Run:
    """Return the `Run` that these entries amount to.

    `no_plan` says why the model gave no steps, or no further ones. `is_elsewhere` means that the run is already being
    run by someone else. `held_back` says why steps cannot begin in this process, which leaves the run unfinished.
    """
    calls = [entry.outcome for entry in entries if entry.outcome is not None]
    live = [entry for entry in entries if not entry.replaced]
    unfinished = [entry for entry in live if entry.status is not Status.OK and entry.outcome is not None]
    waiting = {entry.status for entry in unfinished if entry.is_waiting}
    status = next((status for status in (*_WAITING, Status.CANCELLED) if status in waiting), Status.FAILED)
    text = "\n".join([*map(_why_stopped, unfinished), no_plan]).strip()
    if is_elsewhere:
        status, text = Status.STARTED, "This plan is already running."
    elif held_back:
        status = status if unfinished else Status.REFUSED
        text = "\n".join([text, *held_back, "Resume the run with its caller's context."]).strip()
    elif not text:
        status, text = Status.OK, calls[-1].text
    pending = [outcome for outcome in calls if outcome.status is Status.NEEDS_APPROVAL]
    steps = [entry.as_run_step() for entry in entries if entry.outcome is not None or not entry.replaced]
    stopped = status is Status.FAILED
    return Run(text, calls, pending, stopped, id=run_id, status=status, results=results_of(entries), steps=steps)


def _why_stopped(entry: StepProgress) -> str:
    assert entry.outcome is not None
    step = f"Step {entry.number} ({entry.step.title})"
    call_id = entry.outcome.id
    if entry.status is Status.NEEDS_APPROVAL:
        return f"{step} waits for approval (id {call_id})."
    if entry.status is Status.UNKNOWN:
        subject = f"{step} has stopped at a call that" if entry.step.code else step
        return f"{subject} may or may not have happened. Check, and resolve {call_id}."
    if entry.is_waiting:
        return f"{step} has not ended. {entry.outcome.text.replace(HOW_TO_GO_ON, 'Resume the run to go on.')}"
    return f"{step} ended as {entry.status}: {entry.outcome.text}"
