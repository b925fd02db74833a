"""uvicorn's HTTP on httptools, held to limits, and able to decline an upgrade without losing the request's body."""

from httptools import HttpParserError, HttpParserUpgrade, HttpRequestParser
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 64 * 2**10
MAX_PIPELINED = 100


class Http(HttpToolsProtocol):
    _head_bytes = 0  # since a head last ended or a body went on, so trailers count too

    def data_received(self, data: bytes) -> None:
        super().data_received(b"")  # stops the timer of an idle connection
        self._head_bytes += len(data)
        try:
            while data:
                data = self._left_after_parsing(data)
        except HttpParserError:
            return self.send_400_response("This is not a valid HTTP request.")
        if self._head_bytes > MAX_HEAD_BYTES:
            self.send_400_response(f"The headers of a request may have {MAX_HEAD_BYTES:,} bytes.")
        elif len(self.pipeline) > MAX_PIPELINED:
            self.transport.close()
        return None

    def on_headers_complete(self) -> None:
        self._head_bytes = 0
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
        """The parser stops at an offer to upgrade, as Java's client makes, so that request is read again without it."""
        try:
            self.parser.feed_data(data)
        except HttpParserUpgrade as offer:
            method, version = self.parser.get_method(), self.parser.get_http_version().encode()
            if method == b"CONNECT":
                raise HttpParserError from None
            headers = b"".join(b"%b: %b\r\n" % header for header in self.headers if header[0] != b"upgrade")
            self.parser = HttpRequestParser(self)
            return b"%b %b HTTP/%b\r\n%b\r\n%b" % (method, self.url, version, headers, data[offer.args[0] :])
        return b""
