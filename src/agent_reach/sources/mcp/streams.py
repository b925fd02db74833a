"""Stands between the SDK's session and its transport, to mend answers and to see the line close.

The SDK's own middleware could mend them, but sets up tracing three times over for every call that it sees.
"""

from collections.abc import AsyncIterator, Callable
from contextlib import AbstractAsyncContextManager, asynccontextmanager
from typing import Any, Self

from mcp import types
from mcp.shared.dispatcher import coerce_request_id
from mcp.shared.message import SessionMessage

from agent_reach.sources.mcp.mending import mended

_Methods = dict[types.RequestId, str]  # of the open requests


@asynccontextmanager
async def watched(
    transport: AbstractAsyncContextManager[Any], revision: Callable[[], str], on_close: Callable[[], object]
) -> AsyncIterator[Any]:
    methods: _Methods = {}
    async with transport as (reading, writing):
        yield _Reading(reading, methods, revision, on_close), _Writing(writing, methods)


class _Stream:
    def __init__(self, stream: Any, methods: _Methods) -> None:
        self._stream = stream
        self._methods = methods

    async def __aenter__(self) -> Self:
        await self._stream.__aenter__()
        return self

    async def __aexit__(self, *raised: object) -> None:
        await self._stream.__aexit__(*raised)


class _Writing(_Stream):
    async def send(self, item: SessionMessage) -> None:
        match item.message:
            case types.JSONRPCRequest(id=request, method="tools/list" | "tools/call" as method):
                self._methods[coerce_request_id(request)] = method
            case types.JSONRPCNotification(method="notifications/cancelled", params={"requestId": request}):
                self._methods.pop(coerce_request_id(request), None)
        await self._stream.send(item)


class _Reading(_Stream):
    def __init__(
        self, stream: Any, methods: _Methods, revision: Callable[[], str], on_close: Callable[[], object]
    ) -> None:
        super().__init__(stream, methods)
        self._revision = revision
        self._on_close = on_close

    def __aiter__(self) -> Self:
        return self

    async def __anext__(self) -> Any:
        try:
            item = await anext(self._stream)
        except StopAsyncIteration:
            self._on_close()  # the SDK tells only those who have a request open
            raise
        answer = item.message if isinstance(item, SessionMessage) else None
        if isinstance(answer, types.JSONRPCResponse | types.JSONRPCError) and answer.id is not None:
            method = self._methods.pop(coerce_request_id(answer.id), None)
            if method and isinstance(answer, types.JSONRPCResponse):
                answer.result = mended(method, self._revision(), answer.result)
        return item
