"""Reports what runs: OpenTelemetry spans under the GenAI conventions, and the events of executions and of errors.

A span holds no text of a user, a model or a tool.
"""

import asyncio
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial
from typing import Any, Self

from agent_reach.catalog.registry import BUILT_IN_NAMES
from agent_reach.state.events.writer import EventWriter
from agent_reach.types.call import Status
from agent_reach.types.context import ConversationKey
from agent_reach.types.execution import Execution

Attributes = dict[str, Any]


def span(
    operation: str, subject: str, conversation: str, attributes: Mapping[str, Any], *, is_client: bool = False
) -> AbstractContextManager[Attributes]:
    """Open a span, if the application has set up a tracer.

    It yields a dict for the attributes that are known only at the end. `error.type` among them marks a failure.
    """
    if not _is_traced():
        return nullcontext({})
    named = {"gen_ai.operation.name": operation} | ({"gen_ai.conversation.id": conversation} if conversation else {})
    return _span(f"{operation} {subject}".strip(), {**named, **attributes}, is_client=is_client)


@contextmanager
def reporting_errors(events: EventWriter, key: ConversationKey, **data: Any) -> Iterator[None]:
    """Emit an `error` event with this `data` if a turn or a plan raises an exception or is cancelled."""
    report = partial(events.emit, "error", key, "", began_at=time.time(), **data)
    try:
        yield
    except asyncio.CancelledError:
        report(status=Status.CANCELLED.value)
        raise
    except Exception as error:
        report(status=Status.FAILED.value, error=type(error).__name__, text=str(error))
        raise


class CallTelemetry:
    """Reports the execution that runs inside it, as a span and an event. `program` is given if it is one."""

    def __init__(self, events: EventWriter, execution: Execution, program: str | None = None) -> None:
        self._events = events
        self._execution = execution
        self._ended: float | None = None
        call = execution.call
        self._is_built_in = call.tool.name in BUILT_IN_NAMES or program is not None
        self._program = call.caller.position.program if call.caller.position else program
        named = {"gen_ai.tool.name": call.tool.name, "gen_ai.tool.type": "function"}
        self._span = span("execute_tool", call.tool.name, call.caller.conversation, named)

    def __enter__(self) -> Self:
        self._attributes = self._span.__enter__()
        self._began, self._began_at = time.perf_counter(), time.time()
        return self

    def stop_clock(self) -> None:
        """Note that the tool has ended, so that the duration leaves out the shaping and recording of its result."""
        self._ended = time.perf_counter()

    def __exit__(self, *_: object) -> None:
        status, result = self._execution.outcome.status, self._execution.result
        retries = result.retries if result else 0
        self._emit(status, retries)
        self._attributes["agent_reach.retries"] = retries
        if status is not Status.OK:
            self._attributes["error.type"] = status.value
        self._span.__exit__(None, None, None)

    def _emit(self, status: Status, retries: int) -> None:
        call, text = self._execution.call, self._execution.outcome.text
        name = call.tool.name
        data: dict[str, object] = {"arguments": dict(call.arguments), "text": text, "id": call.first_try or call.id}
        data["program"] = self._program
        if status is Status.REFUSED:
            self._events.emit("refusal", call.caller.conversation_key, name, status.value, **data)
        else:
            ms = round(((self._ended or time.perf_counter()) - self._began) * 1000, 3)
            data |= {
                "began_at": self._began_at,
                "ms": ms,
                "retries": retries,
                "built_in": self._is_built_in or None,
            }
            self._events.emit("call", call.caller.conversation_key, name, status.value, **data)


def _is_traced() -> bool:
    """An application cannot have set up a tracer without importing this module, so we need not import it to ask."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


@contextmanager
def _span(name: str, attributes: Attributes, *, is_client: bool) -> Iterator[Attributes]:
    from opentelemetry import trace

    kind, late_attributes = trace.SpanKind.CLIENT if is_client else trace.SpanKind.INTERNAL, Attributes()
    with trace.get_tracer("agent_reach").start_as_current_span(
        name, kind=kind, attributes=attributes, record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield late_attributes
        except BaseException as error:
            late_attributes["error.type"] = type(error).__name__
            raise
        finally:
            current.set_attributes(late_attributes)
            if "error.type" in late_attributes:
                current.set_status(trace.StatusCode.ERROR)
