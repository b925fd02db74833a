"""Reports a call that is run: as an event, and as a span."""

import time
from types import TracebackType
from typing import Self

from agent_reach.catalog.call import Call
from agent_reach.catalog.outcome import Outcome, Status
from agent_reach.catalog.registry import BUILT_IN_NAMES
from agent_reach.execution.endings import Ending
from agent_reach.state.events.journal import Journal
from agent_reach.tracing import span


class Report:
    """Around a call. One that is left without an `outcome` was interrupted, which is reported too."""

    def __init__(self, journal: Journal, call: Call) -> None:
        self.outcome: Outcome | None = None
        self._journal, self._call, self._id = journal, call, call.caller.context.idempotency_key
        self._ended: float | None = None
        self._retries = 0
        named = {"gen_ai.tool.name": call.tool.name, "gen_ai.tool.type": "function"}
        self._span = span("execute_tool", call.tool.name, call.caller.owner.conversation, named)

    def __enter__(self) -> Self:
        self._attributes, self._began = self._span.__enter__(), time.perf_counter()
        return self

    def ended(self, ending: Ending) -> Ending:
        """The clock stops here, before the result is shaped."""
        self._ended, self._retries = time.perf_counter(), ending.retries
        return ending

    def __exit__(self, kind: type[BaseException] | None, error: BaseException | None, _: TracebackType | None) -> None:
        call, name, outcome = self._call, self._call.tool.name, self.outcome
        status = outcome.status if outcome else Status.CANCELLED if call.tool.is_repeatable else Status.UNKNOWN
        data: dict[str, object] = {"arguments": dict(call.arguments), "text": outcome and outcome.text, "id": self._id}
        if status is Status.REFUSED:
            self._journal.note("refusal", call.caller.owner, name, status.value, **data)
        else:
            ms = round(((self._ended or time.perf_counter()) - self._began) * 1000, 3)
            data |= {"ms": ms, "retries": self._retries, "built_in": name in BUILT_IN_NAMES or None}
            self._journal.note("call", call.caller.owner, name, status.value, **data)
        self._attributes["agent_reach.retries"] = self._retries
        if status is not Status.OK:
            self._attributes["error.type"] = status.value
        self._span.__exit__(None, None, None)
