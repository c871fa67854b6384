"""One client's connection. It stands before uvicorn, which limits neither a request's headers nor a client's time.

Only well-formed requests are passed on, and without any offer of an upgrade, after which uvicorn would lose the body.
"""

from __future__ import annotations

import asyncio
import resource
from http import HTTPStatus
from time import monotonic
from typing import Any, cast

import httptools
from uvicorn.protocols.http.auto import AutoHTTPProtocol

from kvexport.server.http.admission import REQUEST_ID, request_id
from kvexport.server.http.bodies import malformed, too_slow
from kvexport.server.http.failures import Failure
from kvexport.server.service import metrics
from kvexport.server.settings import MIB

_HEAD_BYTES = 128 << 10
_CLOSE_SECONDS = 1.0
_TOO_LARGE = Failure(431, "headers_too_large", f"the URL and headers together are over {_HEAD_BYTES >> 10} KiB")
_NOT_HTTP = malformed("this is not valid HTTP, or its URL is over 64 KiB; POST many keys instead")

_open: set[Connection] = set()
_waiting: dict[Connection, float] = {}  # Until when each waits for its client. The first has waited longest.


class Connection(asyncio.Protocol):
    """The application finds it in `scope["state"]`, and tells it when a request has been answered."""

    def __init__(self, client_timeout: int, **arguments: Any) -> None:
        arguments["app_state"] = {"connection": self}
        self.timed_out = False
        self._timeout = client_timeout
        self._uvicorn = AutoHTTPProtocol(**arguments)
        self._parser = self._new_parser()
        self._url = b""
        self._headers: list[tuple[bytes, bytes]] = []
        self._unanswered = 0
        self._head_bytes = 0  # The parser keeps whatever arrives outside a body, so that is counted.
        self._body_bytes = 0  # These have arrived since the clock was started.
        self._in_body = self._is_chunked = self._is_unread = False

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self._transport = cast(asyncio.Transport, transport)
        self.writes = _Writes(self._transport)
        self._uvicorn.connection_made(cast(asyncio.Transport, self.writes))
        _open.add(self)
        self._restart_clock()
        self._watch()
        if len(_open) > resource.getrlimit(resource.RLIMIT_NOFILE)[0] * 3 // 4:  # The store needs descriptors too.
            metrics.shed_connections.inc()
            next(iter(_waiting))._drop()

    def connection_lost(self, exc: Exception | None) -> None:
        self._uvicorn.connection_lost(exc)
        self._timer.cancel()
        _open.discard(self)
        _waiting.pop(self, None)
        del self._uvicorn, self._parser  # Each refers back to this.

    def data_received(self, data: bytes) -> None:
        self._head_bytes += len(data)
        try:
            while data:
                data = self._parse(data)
        except httptools.HttpParserError:
            self._refuse(_NOT_HTTP)
        if self._head_bytes > _HEAD_BYTES:
            self._refuse(_TOO_LARGE)

    def pause_writing(self) -> None:
        self._uvicorn.pause_writing()
        self._is_unread = True
        self._restart_clock()

    def resume_writing(self) -> None:
        self._uvicorn.resume_writing()
        self._is_unread = False
        self._restart_clock()

    def answered(self) -> None:
        self._unanswered -= 1
        self._restart_clock()

    # The parser calls these six.
    def on_message_begin(self) -> None:
        self._url, self._headers = b"", []

    def on_url(self, url: bytes) -> None:
        self._url += url

    def on_header(self, name: bytes, value: bytes) -> None:
        self._headers.append((name.lower(), value))

    def on_headers_complete(self) -> None:
        if len(head := self._head()) > _HEAD_BYTES:
            self._refuse(_TOO_LARGE)
        if self._transport.is_closing() or self._parser.get_method() == b"CONNECT":
            raise httptools.HttpParserError
        httptools.parse_url(self._url)
        self._head_bytes = 0
        if not self._parser.should_upgrade():
            self._unanswered += 1
            self._in_body, self._is_chunked = True, b"\r\ntransfer-encoding:" in head
            self._uvicorn.data_received(head)
            self._restart_clock()

    def on_body(self, body: bytes) -> None:
        self._uvicorn.data_received(b"%x\r\n%b\r\n" % (len(body), body) if self._is_chunked else body)
        self._head_bytes = 0
        self._body_bytes += len(body)
        if self._body_bytes >= MIB and self._unanswered:
            self._restart_clock()

    def on_message_complete(self) -> None:
        if self._in_body and self._is_chunked:
            self._uvicorn.data_received(b"0\r\n\r\n")
        self._in_body = False
        self._restart_clock()

    def _new_parser(self) -> httptools.HttpRequestParser:
        parser = httptools.HttpRequestParser(self)
        parser.set_dangerous_leniencies(lenient_data_after_close=True)  # What follows a last request is ignored.
        return parser

    def _parse(self, data: bytes) -> bytes:
        """Return what is left to parse. The parser skips the body of a request that offers an upgrade, such as h2c.

        HTTP lets a server ignore the offer, so that request is parsed again without it.
        """
        try:
            self._parser.feed_data(data)
        except httptools.HttpParserUpgrade as upgrade:
            head, self._parser = self._head(), self._new_parser()
            return head + data[int(upgrade.args[0]) :]
        return b""

    def _head(self) -> bytes:
        line = b"%b %b HTTP/%b" % (self._parser.get_method(), self._url, self._parser.get_http_version().encode())
        return b"\r\n".join([line, *[b"%b: %b" % pair for pair in self._headers if pair[0] != b"upgrade"], b"\r\n"])

    def _refuse(self, failure: Failure) -> None:
        if not self._transport.is_closing():
            body, status = failure.body(), HTTPStatus(failure.status)
            given_id = dict(self._headers).get(REQUEST_ID, b"")
            head = (
                f"HTTP/1.1 {status.value} {status.phrase}\r\ncontent-type: application/json\r\nconnection: close\r\n"
                f"x-request-id: {request_id(given_id)}\r\ncontent-length: {len(body)}\r\n\r\n"
            )
            self._transport.write(head.encode() + body)
            self._transport.close()

    def _restart_clock(self) -> None:
        """It runs while the client has yet to send a request or the rest of one, or to take what was written."""
        _waiting.pop(self, None)
        self._body_bytes = 0
        if (self._unanswered <= self._in_body or self._is_unread) and self in _open:
            _waiting[self] = monotonic() + self._timeout

    def _watch(self) -> None:
        """One timer looks at the deadline now and then, which is cheaper than a timer for each request."""
        left = _waiting[self] - monotonic() if self in _waiting else self._timeout
        self._timer = asyncio.get_running_loop().call_later(left if left > 0 else _CLOSE_SECONDS, self._watch)
        if left > 0:
            return
        if self._unanswered and not (self._is_unread or self._transport.is_closing()):
            self.timed_out = True
            self._refuse(too_slow(self._timeout))
        else:
            self._drop()

    def _drop(self) -> None:
        _waiting.pop(self, None)
        self._transport.abort()  # Closing would wait for the client to read what is left.


class _Writes:
    """The transport as uvicorn sees it. Within a `with`, what is written is kept, and then leaves in one system call.

    uvicorn writes a reply's head and each piece of its body apart, and each write would wake the client.
    """

    def __init__(self, transport: asyncio.Transport) -> None:
        self._transport = transport
        self._kept: list[bytes] | None = None
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def __enter__(self) -> None:
        self._kept = []

    def __exit__(self, *_: object) -> None:
        kept, self._kept = self._kept, None
        if kept and not self.is_closing():
            self._transport.writelines(kept)

    def write(self, data: bytes) -> None:
        if self._kept is None:
            self._transport.write(data)
        elif data:
            self._kept.append(data)

    def close(self) -> None:
        self.__exit__()
        self._transport.close()


async def drop_closing_connections() -> None:
    """Closing TLS waits for the client's answer, which a connection idle in its pool never gives."""
    while True:
        await asyncio.sleep(_CLOSE_SECONDS)
        for connection in list(_open):
            if connection._transport.is_closing() and not connection._transport.get_write_buffer_size():
                connection._drop()
