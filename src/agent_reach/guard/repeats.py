"""Stops loops: a call that keeps ending in the same way, and a tool whose retries are spent."""

import re
import time

from agent_reach.catalog.call import Call
from agent_reach.catalog.context import Owner
from agent_reach.catalog.outcome import Outcome, Status, Stop
from agent_reach.catalog.tool import Tool
from agent_reach.catalog.words import split_words
from agent_reach.state.turns import Streak, Turn, Turns

FAILURES_IN_A_TURN = 2
RESULTS_IN_A_TURN = 3
WITHOUT_A_CONVERSATION = 5
# A program that never starts a new turn must not lose a tool for good.
SECONDS_IN_A_TURN = 300.0

_MAX_STREAKS = 256
_POLLING = re.compile(r"\b(?:status|state|poll|progress|task|job|wait)\b|状态|进度|任务", re.IGNORECASE)


class Repeats:
    def __init__(self, turns: Turns, window: float) -> None:
        self._turns = turns
        self._window = window

    def check(self, call: Call) -> None:
        owner, name = call.caller.owner, call.tool.name
        turn = self._turns.current(owner)
        if time.monotonic() < turn.stopped.get(call.tool.key, float("-inf")) + SECONDS_IN_A_TURN:
            raise Stop(Status.REFUSED, f"{name} is not working now. Stop calling it, and tell the user to try later.")
        streak = self._streak(owner, turn, call.digest)
        if streak is not None and streak.count >= _allowed(call.tool, streak, in_turn=bool(owner.conversation)):
            raise Stop(Status.REFUSED, _refusal(name, streak))

    def note(self, call: Call, outcome: Outcome, *, retries_spent: bool) -> None:
        owner, succeeded = call.caller.owner, outcome.status is Status.OK
        turn = self._turns.current(owner)
        wrote = succeeded and call.tool.has_side_effects
        if wrote:  # the world has changed, so other calls may now end otherwise
            turn.streaks = {call.digest: turn.streaks[call.digest]} if call.digest in turn.streaks else {}
        if retries_spent and owner.conversation:
            turn.stopped[call.tool.key] = time.monotonic()
        if succeeded:
            turn.used[call.tool.name] = None
            turn.has_long_result |= outcome.result_id is not None
        # Failures count together however they are worded, and a result's id is new each time.
        ending = hash(outcome.text.replace(outcome.result_id or "\0", "")) if succeeded else 0
        self._extend(owner, turn, call.digest, Streak(ending, time.monotonic(), wrote, succeeded))

    def note_rejected(self, owner: Owner, stop: Stop) -> Stop:
        """The same objection, made too often in a turn, becomes a refusal."""
        if stop.status is not Status.INVALID or not owner.conversation:
            return stop
        streak = self._extend(owner, self._turns.current(owner), stop.text, Streak(0, time.monotonic(), False, False))
        if streak.count <= RESULTS_IN_A_TURN:
            return stop
        return Stop(Status.REFUSED, f"{stop.text}\nYou have made this mistake {streak.count} times. Do not repeat it.")

    def _streak(self, owner: Owner, turn: Turn, key: str) -> Streak | None:
        streak = turn.streaks.get(key)
        lifetime = SECONDS_IN_A_TURN if owner.conversation else self._window
        return streak if streak is not None and time.monotonic() - streak.since < lifetime else None

    def _extend(self, owner: Owner, turn: Turn, key: str, new: Streak) -> Streak:
        streak = self._streak(owner, turn, key)
        if streak is not None and streak.ending == new.ending:
            streak.count += 1
            return streak
        if len(turn.streaks) >= _MAX_STREAKS:
            turn.streaks = dict(list(turn.streaks.items())[_MAX_STREAKS // 2 :])
        turn.streaks[key] = new
        return new


def _allowed(tool: Tool, streak: Streak, *, in_turn: bool) -> float:
    if streak.succeeded and not streak.wrote and _POLLING.search(" ".join(split_words(tool.name))):
        return float("inf")
    if not in_turn:
        return WITHOUT_A_CONVERSATION
    if streak.wrote and not tool.idempotent:
        return 1
    return RESULTS_IN_A_TURN if streak.succeeded else FAILURES_IN_A_TURN


def _refusal(name: str, streak: Streak) -> str:
    if streak.wrote:
        return f"This exact call to {name} has just run, so it was not repeated. If it is wanted again, ask the user."
    if streak.succeeded:
        return f"This exact call to {name} has given the same result {streak.count} times. Use that result."
    return f"This exact call to {name} has failed {streak.count} times. Change the arguments, or tell the user."
