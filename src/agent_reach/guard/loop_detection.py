"""Stops loops: a call that keeps ending in the same way, and a tool whose retries are spent."""

import re
import time
from contextlib import suppress

from agent_reach.catalog.tool import Tool
from agent_reach.errors import StateError
from agent_reach.execution.ledger import Ledger
from agent_reach.state.turns import SECONDS_IN_A_TURN, Stop, Streak, Turns, TurnState
from agent_reach.text import split_words
from agent_reach.types.call import Call, CallRejected, Status
from agent_reach.types.context import ConversationKey
from agent_reach.types.execution import Execution

# How often one call may end in each way within a turn, and what the model is told after that.
_LIMITS = {
    "result": (3, "has given the same result {count} times. Use that result."),
    "failure": (2, "has failed {count} times. Change the arguments, or tell the user."),
    "effect": (1, "has just been made, so it was not repeated. If it is wanted again, ask the user."),
    "denial": (1, "was denied by a person. Do not try it again."),
}
_MAX_FAILURES = 4
_LIMIT_WITHOUT_CONVERSATION = 5
_MAX_SAME_MISTAKE = 3

_MAX_STREAKS = 1024
_POLLING = re.compile(r"\b(?:status|state|poll|progress|task|job|wait)\b|状态|进度|任务", re.IGNORECASE)


class LoopDetector:
    """Counts how each call ends within a turn, and refuses calls that are repeated too often.

    The counts are kept in this process. Refusing a repeated write is the ledger's job, since that must hold in every
    process. Without a conversation there are no turns, so repeats are counted within `window` seconds.
    """

    def __init__(self, turns: Turns, ledger: Ledger, window: float) -> None:
        self._ledger = ledger
        self._turns = turns
        self._window = window

    async def check(self, call: Call) -> None:
        """Raise `CallRejected` if the call has been repeated too often, or its tool's retries are spent.

        This is one of the guard's rules. A call that is already in the ledger passed it when it was made.
        """
        if call.id is not None:
            return
        conversation_key = call.caller.conversation_key
        tool = call.tool
        turn = self._turns.current(conversation_key)
        if (stop := turn.stopped.get(tool.key)) and await self._is_in_force(stop, call):
            raise CallRejected(Status.REFUSED, stop.text)
        if call.caller.position:  # a program may well read one thing many times, and its calls have a limit
            return
        streak = self._streak(conversation_key, turn, call.digest)
        if streak is not None and streak.count >= _repeat_limit(
            tool, streak, in_turn=bool(conversation_key.conversation)
        ):
            raise CallRejected(
                Status.REFUSED, f"This exact call to {tool.name} {_LIMITS[streak.kind][1].format(count=streak.count)}"
            )

    def record_outcome(self, execution: Execution) -> None:
        """Record in the current turn how a call ended. A middleware's refusal may be lifted, so it does not count."""
        call, outcome, ended = execution.call, execution.outcome, execution.result
        if ended is None and outcome.status is Status.REFUSED:
            return
        retries_spent, in_doubt = (ended.transient, ended.in_doubt) if ended else (False, False)
        conversation_key = call.caller.conversation_key
        tool = call.tool
        succeeded = outcome.status is Status.OK
        turn = self._turns.current(conversation_key)
        if succeeded:
            turn.used[tool.name] = None
            turn.data.update(call.arguments.keys() & tool.parameters.get("required", ()))
            turn.has_long_result |= outcome.result_id is not None
        if succeeded and tool.has_side_effects:
            _relax_after_write(turn, call.digest)
        if ended is not None and ended.stop:
            turn.stopped[tool.key] = Stop(f"{tool.name} must not be called again now. {outcome.text}", time.monotonic())
        elif retries_spent and conversation_key.conversation:
            text = f"{tool.name} is not working now. Stop calling it; tell the user to try later."
            unknown = (call.id, call.digest) if call.id and outcome.status is Status.UNKNOWN else None
            turn.stopped[tool.key] = Stop(text, time.monotonic(), unknown)
        may_have_happened = succeeded or in_doubt or outcome.status is Status.UNKNOWN
        if call.caller.position:
            return
        if not tool.is_repeatable and may_have_happened and (conversation_key.conversation or not succeeded):
            turn.streaks.pop(call.digest, None)  # the ledger refuses a repeat, in every process
            return
        kind = "failure" if not succeeded else "result" if tool.is_repeatable else "effect"
        # Failures count together however they are worded, and a result's id is new each time.
        result = hash(outcome.text.replace(outcome.result_id or "\0", "")) if succeeded else 0
        self._extend(conversation_key, call.digest, kind, result)

    def record_denial(self, conversation_key: ConversationKey, digest: str) -> None:
        """Record that a person denied a call, so that it is refused if it is made again."""
        self._extend(conversation_key, digest, "denial")

    def reset(self, conversation_key: ConversationKey, tool_key: str, digest: str) -> None:
        """Forget how a call ended and that its tool's retries were spent, so that it may be made again."""
        turn = self._turns.current(conversation_key)
        turn.streaks.pop(digest, None)
        turn.stopped.pop(tool_key, None)

    def record_rejection(self, conversation_key: ConversationKey, rejection: CallRejected) -> CallRejected:
        """Count an invalid call and return its rejection, which becomes a refusal if it recurs too often in a turn."""
        if rejection.status is not Status.INVALID or not conversation_key.conversation:
            return rejection
        if (count := self._extend(conversation_key, rejection.text, "failure").count) <= _MAX_SAME_MISTAKE:
            return rejection
        return CallRejected(
            Status.REFUSED, f"{rejection.text}\nYou have made this mistake {count} times. Do not repeat it."
        )

    async def _is_in_force(self, stop: Stop, call: Call) -> bool:
        """A stop for an unknown outcome ends when a person, in any process, finds that nothing happened."""
        if time.monotonic() - stop.since >= self._lifetime(call.caller.conversation_key):
            return False
        if stop.unknown is None:
            return True
        call_id, digest = stop.unknown
        if call.digest == digest:
            return False  # the ledger knows what to say about that call
        with suppress(StateError):
            record = await self._ledger.get(call_id)
            return record is None or record.status is not Status.FAILED
        return True

    def _lifetime(self, conversation_key: ConversationKey) -> float:
        return SECONDS_IN_A_TURN if conversation_key.conversation else self._window

    def _streak(self, conversation_key: ConversationKey, turn: TurnState, key: str) -> Streak | None:
        streak = turn.streaks.get(key)
        lifetime = self._lifetime(conversation_key)
        return streak if streak is not None and time.monotonic() - streak.since < lifetime else None

    def _extend(self, conversation_key: ConversationKey, key: str, kind: str, result: int = 0) -> Streak:
        turn = self._turns.current(conversation_key)
        streak = self._streak(conversation_key, turn, key)
        if streak is not None and (streak.kind, streak.result) == (kind, result):
            streak.count += 1
            return streak
        if len(turn.streaks) >= _MAX_STREAKS:
            turn.streaks = dict(list(turn.streaks.items())[_MAX_STREAKS // 2 :])
            turn.changeable.intersection_update(turn.streaks)
        if kind in ("result", "failure"):
            turn.changeable.add(key)
        turn.streaks[key] = streak = Streak(kind, result, time.monotonic())
        return streak


def _relax_after_write(turn: TurnState, own_digest: str) -> None:
    """After a write, a read may give something new, and what failed gets one more try."""
    for key in list(turn.changeable):
        if (streak := turn.streaks.get(key)) is None:
            turn.changeable.discard(key)
        elif streak.kind == "result" and key != own_digest:
            turn.streaks.pop(key, None)
        elif streak.kind == "failure":
            streak.allowed_count = min(streak.count + 1, _MAX_FAILURES)


def _repeat_limit(tool: Tool, streak: Streak, *, in_turn: bool) -> float:
    if streak.kind == "result" and not tool.has_side_effects and _POLLING.search(" ".join(split_words(tool.name))):
        return float("inf")
    if not in_turn:
        return _LIMIT_WITHOUT_CONVERSATION
    return max(_LIMITS[streak.kind][0], streak.allowed_count)
