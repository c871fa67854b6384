"""uvicorn's HTTP protocol, but a small reply leaves in one system call and one packet.

uvicorn writes a reply's head and body separately, which adds about a tenth to the cost of a small lookup.
"""

import asyncio
from typing import Any, cast

from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from kvexport.server.bodies import malformed

_HELD_BYTES = 16 << 10
_TLS_CLOSE_SECONDS = 1.0


class JoiningProtocol(HttpToolsProtocol):
    def connection_made(self, transport: asyncio.Transport) -> None:  # type: ignore[override]
        super().connection_made(cast(asyncio.Transport, _JoiningTransport(transport, self.loop)))

    def send_400_response(self, msg: str) -> None:
        body = (
            malformed("this is not a valid HTTP request, or its URL is over 64 KiB; POST many keys instead")
            .reply()
            .body
        )
        head = b"HTTP/1.1 400 Bad Request\r\ncontent-type: application/json\r\ncontent-length: %d\r\nconnection: close"
        self.transport.write(head % len(body) + b"\r\n\r\n" + body)
        self.transport.close()

    def shutdown(self) -> None:
        idle = self.cycle is None or self.cycle.response_complete
        super().shutdown()
        if idle and self.scheme == "https":
            # Closing TLS waits for the client's answer, which a connection idle in its pool never gives.
            self.loop.call_later(_TLS_CLOSE_SECONDS, self._abort_if_sent)

    def _abort_if_sent(self) -> None:
        if self in self.connections and not self.transport.get_write_buffer_size():
            self.transport.abort()


class _JoiningTransport:
    """Holds small writes until the event loop's next turn."""

    def __init__(self, transport: asyncio.Transport, loop: asyncio.AbstractEventLoop) -> None:
        self._transport = transport
        self._call_soon = loop.call_soon
        self._held = b""
        self.is_closing = transport.is_closing

    def __getattr__(self, name: str) -> Any:
        return getattr(self._transport, name)

    def write(self, data: bytes) -> None:
        first = not self._held
        self._held += data
        if len(self._held) > _HELD_BYTES:
            self._flush()
        elif first:
            self._call_soon(self._flush)

    def close(self) -> None:
        self._flush()
        self._transport.close()

    def _flush(self) -> None:
        held, self._held = self._held, b""
        if held and not self.is_closing():
            self._transport.write(held)
