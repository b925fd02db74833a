"""OpenTelemetry spans, under the GenAI conventions. They hold no text of a user, a model or a tool."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

Attributes = dict[str, Any]


def is_traced() -> bool:
    """Whether the application has set up a tracer, which it cannot have done without importing the module."""
    trace = sys.modules.get("opentelemetry.trace")
    return trace is not None and not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


def span(
    operation: str, subject: str, conversation: str, attributes: Mapping[str, Any], *, is_client: bool = False
) -> AbstractContextManager[Attributes]:
    """Yields a dict for what is known only at the end. `error.type` in it marks a failure."""
    if not is_traced():
        return nullcontext({})
    named = {"gen_ai.operation.name": operation} | ({"gen_ai.conversation.id": conversation} if conversation else {})
    return _span(f"{operation} {subject}".strip(), {**named, **attributes}, is_client=is_client)


@contextmanager
def _span(name: str, attributes: Attributes, *, is_client: bool) -> Iterator[Attributes]:
    from opentelemetry import trace

    kind, ending = trace.SpanKind.CLIENT if is_client else trace.SpanKind.INTERNAL, Attributes()
    with trace.get_tracer("agent_reach").start_as_current_span(
        name, kind=kind, attributes=attributes, record_exception=False, set_status_on_exception=False
    ) as current:
        try:
            yield ending
        except BaseException as error:
            ending["error.type"] = type(error).__name__
            raise
        finally:
            current.set_attributes(ending)
            if "error.type" in ending:
                current.set_status(trace.StatusCode.ERROR)
