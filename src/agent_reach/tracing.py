"""OpenTelemetry spans, under the GenAI conventions. They hold no text of a user, a model or a tool."""

import sys
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

Attributes = dict[str, Any]


def span(
    operation: str, subject: str, conversation: str, attributes: Mapping[str, Any], *, is_client: bool = False
) -> AbstractContextManager[Attributes]:
    """Yields a dict for what is known only at the end. `error.type` in it marks a failure."""
    if "opentelemetry.trace" not in sys.modules:  # then nobody can have set up an exporter
        return nullcontext({})
    named = {"gen_ai.operation.name": operation} | ({"gen_ai.conversation.id": conversation} if conversation else {})
    return _span(f"{operation} {subject}".strip(), {**named, **attributes}, is_client=is_client)


@contextmanager
def _span(name: str, attributes: Attributes, *, is_client: bool) -> Iterator[Attributes]:
    from opentelemetry import trace

    if isinstance(provider := trace.get_tracer_provider(), trace.ProxyTracerProvider):
        yield {}
        return
    kind, ending = trace.SpanKind.CLIENT if is_client else trace.SpanKind.INTERNAL, Attributes()
    with provider.get_tracer("agent_reach").start_as_current_span(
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
