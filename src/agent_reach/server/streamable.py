"""MCP over HTTP. The SDK speaks the protocol; this spares a call the cost of a stream."""

import asyncio
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Any

import anyio
from mcp.server import Server
from mcp.server.streamable_http_manager import StreamableHTTPSessionManager
from mcp.types import CONNECTION_CLOSED
from mcp.types.version import MODERN_PROTOCOL_VERSIONS
from pydantic_core import from_json, to_json
from starlette.datastructures import Headers, MutableHeaders
from starlette.types import ASGIApp, Message, Receive, Scope, Send

SECONDS_BETWEEN_PINGS = 15.0

_SECONDS_TO_GET_UNDER_WAY = 0.0005
_STOPPED = {"code": CONNECTION_CLOSED, "message": "The server stopped during the call, which may have happened."}
_UNBUFFERED_JSON = [
    (b"content-type", b"application/json"),
    (b"cache-control", b"no-cache, no-transform"),
    (b"x-accel-buffering", b"no"),
]


class Streamable:
    def __init__(self, server: Server[Any]) -> None:
        self._streaming = StreamableHTTPSessionManager(server)
        self._plain = StreamableHTTPSessionManager(server, json_response=True)

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        async with self._streaming.run(), self._plain.run():
            yield

    def before(self, app: ASGIApp) -> ASGIApp:
        """`/mcp` has no use for FastAPI's routing and error handling, so it does not pass through them."""

        async def either(scope: Scope, receive: Receive, send: Send) -> None:
            await (self._serve if scope["type"] == "http" and scope["path"] == "/mcp" else app)(scope, receive, send)

        return either

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["method"] != "POST":
            await self._streaming.handle_request(scope, receive, send)
        elif _is_a_call_with_no_session(Headers(scope=scope)):
            await _HeadersFirst(receive, send).serve(self._plain.handle_request, scope)
        else:
            await self._streaming.handle_request(scope, receive, _PlainIfQuick(send))


def _is_a_call_with_no_session(headers: Headers) -> bool:
    """From the revision of 2026 on, we send nothing before a call's answer."""
    return (
        headers.get("mcp-method") == "tools/call"
        and headers.get("mcp-protocol-version") in MODERN_PROTOCOL_VERSIONS
        and "text/event-stream" in headers.get("accept", "")
    )


class _HeadersFirst:
    """Sends the headers while the tool runs, so that the client has read them by the time of the answer.

    The SDK refuses a malformed request before it waits for anything, so that keeps its status. A call is cancelled
    when its client leaves, and pinged so that no proxy hangs up on it: JSON may begin with blank lines.
    """

    def __init__(self, receive: Receive, send: Send) -> None:
        self._receive, self._send = receive, send
        self._call = anyio.CancelScope()
        self._attending = asyncio.create_task(self._attend())
        self._request = b""
        self._has_begun = self._is_answered = False

    async def serve(self, app: ASGIApp, scope: Scope) -> None:
        try:
            with self._call:
                await app(scope, self._read, self._answer)
        except asyncio.CancelledError:
            if self._has_begun and not self._is_answered:  # the SDK's client would close for good over half a body
                stopped = {"jsonrpc": "2.0", "id": from_json(self._request).get("id"), "error": _STOPPED}
                await self._answer({"type": "http.response.body", "body": to_json(stopped)})
            raise
        finally:
            self._attending.cancel()

    async def _read(self) -> Message:
        message = await self._receive()
        self._request += message.get("body", b"")
        return message

    async def _answer(self, message: Message) -> None:
        self._attending.cancel()
        self._is_answered = True
        if not self._has_begun or message["type"] == "http.response.body":
            await self._send(message)

    async def _attend(self) -> None:
        await asyncio.sleep(_SECONDS_TO_GET_UNDER_WAY)
        await self._send({"type": "http.response.start", "status": 200, "headers": _UNBUFFERED_JSON})
        self._has_begun = True
        while True:
            with anyio.move_on_after(SECONDS_BETWEEN_PINGS):
                await self._receive()  # the body has been read, so this can only say that the client has left
                return self._call.cancel()
            await self._send({"type": "http.response.body", "body": b"\n", "more_body": True})


class _PlainIfQuick:
    """A stream that begins with its answer is sent as plain JSON. A question to the user, or a ping, leaves it be."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._start: Message | None = None
        self._is_sent = False

    async def __call__(self, message: Message) -> None:
        if message["type"] == "http.response.start" and _is_stream(message):
            self._start = message
        elif self._start is not None:
            start, self._start = self._start, None
            await self._begin(start, message)
        elif not self._is_sent:
            await self._send(message)

    async def _begin(self, start: Message, first: Message) -> None:
        if answer := _answer_in(first.get("body", b"")):
            MutableHeaders(scope=start).update({"content-type": "application/json", "content-length": str(len(answer))})
            first, self._is_sent = {"type": "http.response.body", "body": answer}, True
        await self._send(start)
        await self._send(first)


def _is_stream(start: Message) -> bool:
    return any(name == b"content-type" and b"text/event-stream" in value for name, value in start["headers"])


def _answer_in(event: bytes) -> bytes | None:
    data = event.partition(b"data: ")[2].strip()
    return data if data and "method" not in from_json(data) else None
