"""uvicorn's HTTP on httptools, held to limits. A connection that it would get wrong is left to h11, which is slower."""

from httptools import HttpParserError, HttpParserUpgrade
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 2**10
MAX_PIPELINED = 100


class Http(HttpToolsProtocol):
    _head_bytes = 0  # since a head last ended or a body went on, so trailers count too

    def data_received(self, data: bytes) -> None:
        super().data_received(b"")  # stops the timer of an idle connection
        if self.scope is None and data.partition(b"\r\n")[0].endswith(b" HTTP/1.0"):  # which knows no chunks
            self._leave_to_h11(data)
            return
        self._head_bytes += len(data)
        try:
            self.parser.feed_data(data)
        except HttpParserUpgrade as offer:  # as Java's client makes. The parser would drop the request's body
            self._leave_to_h11(self._head() + data[offer.args[0] :])
        except HttpParserError:
            self.send_400_response("Invalid HTTP request received.")
        else:
            self._check_limits()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        if sum(name == b"host" for name, _ in self.headers) != 1:
            raise HttpParserError("A request names one host.")
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.headers = []  # or trailers would pass for headers

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _check_limits(self) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The headers of a request may have {MAX_HEAD_BYTES:,} bytes.")
        elif len(self.pipeline) > MAX_PIPELINED:
            self.transport.close()

    def _head(self) -> bytes:
        first = b"%b %b HTTP/%b" % (self.parser.get_method(), self.url, self.parser.get_http_version().encode())
        return b"\r\n".join([first, *map(b": ".join, self.headers), b"", b""])

    def _leave_to_h11(self, unread: bytes) -> None:
        if self.cycle is not None and not self.cycle.response_complete:  # two would write at once
            self.transport.close()
            return
        self.connections.discard(self)
        self.transport.set_protocol(h11 := H11Protocol(self.config, self.server_state, self.app_state))
        h11.connection_made(self.transport)
        h11.data_received(unread)
