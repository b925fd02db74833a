"""uvicorn's HTTP on httptools, held to limits, and kept from the two requests that it would get wrong."""

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.h11_impl import H11Protocol
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 2**10
MAX_PIPELINED = 100


class Http(HttpToolsProtocol):
    _head_bytes = 0  # since a head last ended or a body went on, so trailers count too
    _opening = b""  # all that has come until the first request is taken up

    def data_received(self, data: bytes) -> None:
        super().data_received(b"")  # stops the timer of an idle connection
        self._opening = self._opening + data if self.cycle is None else b""
        self._head_bytes += len(data)
        try:
            while data:
                data = self._left_after_parsing(data)
        except HttpParserError:
            if self.cycle is None and self.parser.get_http_version() == "1.0":
                self._leave_to_h11()
            else:
                self.send_400_response("Invalid HTTP request received.")
        else:
            self._check_limits()

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
        hosts = sum(name == b"host" for name, _ in self.headers)
        if hosts != 1 or self.parser.get_http_version() != "1.1" or self.parser.get_method() == b"CONNECT":
            raise HttpParserError
        if not self.parser.should_upgrade():
            super().on_headers_complete()
            self.headers = []  # or trailers would pass for headers

    def on_body(self, body: bytes) -> None:
        self._head_bytes = 0
        super().on_body(body)

    def on_message_complete(self) -> None:
        if not self.parser.should_upgrade():
            super().on_message_complete()

    def _left_after_parsing(self, data: bytes) -> bytes:
        """The parser drops the body of an offer to upgrade, as Java's client makes. So it is read again without it."""
        try:
            self.parser.feed_data(data)
        except HttpParserUpgrade as offer:
            first = b"%b %b HTTP/1.1" % (self.parser.get_method(), self.url)
            headers = [b": ".join(header) for header in self.headers if header[0] != b"upgrade"]
            self.parser = HttpRequestParser(self)
            self.parser.set_dangerous_leniencies(lenient_data_after_close=True)  # as uvicorn's own
            return b"\r\n".join([first, *headers, b"", data[offer.args[0] :]])
        return b""

    def _check_limits(self) -> None:
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The headers of a request may have {MAX_HEAD_BYTES:,} bytes.")
        elif len(self.pipeline) > MAX_PIPELINED:
            self.transport.close()

    def _leave_to_h11(self) -> None:
        """It sends no chunks to a client of HTTP/1.0, and closes the connection after one answer."""
        self.connections.discard(self)
        self.transport.set_protocol(h11 := H11Protocol(self.config, self.server_state, self.app_state))
        h11.connection_made(self.transport)
        h11.data_received(self._opening)
