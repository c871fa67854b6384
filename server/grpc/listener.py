"""One worker's gRPC server, on the event loop that serves HTTP, with the same key check, limits and metrics."""

import asyncio
import logging
from collections.abc import Awaitable
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import grpc

from kvexport.server.grpc.methods import METHODS, PUBLIC, SERVICE
from kvexport.server.http import bodies
from kvexport.server.http.admission import REQUEST_ID, Admission, Call
from kvexport.server.http.failures import Failure
from kvexport.server.settings import MIB

Result = TypeVar("Result")

_CANCELLED = 499  # The metrics count calls by HTTP's statuses, and proxies use this one for a client that left.
_MAX_MESSAGE_BYTES = 2**31 - 1
_MAX_DETAILS_BYTES = 1500  # Escaping may triple them, and clients refuse 8 KiB of trailers.
_CODES = {
    400: grpc.StatusCode.INVALID_ARGUMENT,
    401: grpc.StatusCode.UNAUTHENTICATED,
    404: grpc.StatusCode.NOT_FOUND,
    408: grpc.StatusCode.DEADLINE_EXCEEDED,
    413: grpc.StatusCode.RESOURCE_EXHAUSTED,
    422: grpc.StatusCode.INVALID_ARGUMENT,
    503: grpc.StatusCode.UNAVAILABLE,
}


class Listener:
    """Make it on the running event loop."""

    def __init__(self, admission: Admission, address: str) -> None:
        self._admission = admission
        for handler in logging.getLogger().handlers:
            handler.addFilter(_is_worth_logging)
        self._settings = settings = admission.service.settings
        # On the wire a call is a stream of one message. Taking it as one lets the key be checked before the
        # request is read, and the reply be counted until it is sent.
        handlers: dict[str, Any] = {
            name: grpc.stream_stream_rpc_method_handler(partial(self._call, name)) for name in METHODS
        }
        options = {
            "grpc.so_reuseport": 1,  # Each worker listens on the port itself.
            "grpc.max_receive_message_length": min(int(settings.max_body_mb * MIB), _MAX_MESSAGE_BYTES),
            "grpc.max_connection_idle_ms": min(settings.client_timeout * 1000, _MAX_MESSAGE_BYTES),
        }
        self._server = grpc.aio.server(
            handlers=[grpc.method_handlers_generic_handler(SERVICE, handlers)], options=list(options.items())
        )
        if settings.tls_cert:
            key, chain = (
                Path(file).read_bytes() for file in (settings.tls_key or settings.tls_cert, settings.tls_cert)
            )
            self._server.add_secure_port(address, grpc.ssl_server_credentials([(key, chain)]))
        else:
            self._server.add_insecure_port(address)

    async def start(self) -> None:
        await self._server.start()

    async def stop(self) -> None:
        """Refuse new calls, and let the others finish."""
        await self._server.stop(self._settings.drain_timeout)

    async def _call(self, name: str, _: object, context: Any) -> None:
        # If the client leaves, the work still keeps its thread and its room until it ends, so that both stay limited.
        await asyncio.shield(self._serve(name, context))

    async def _serve(self, name: str, context: Any) -> None:
        status, route, trailers = _CANCELLED, f"/{SERVICE}/{name}", []
        metadata = {key.encode(): str(value).encode() for key, value in context.invocation_metadata()}
        client = context.peer() if self._settings.access_log else None
        with Call(self._admission, metadata.get(REQUEST_ID, b""), client, "gRPC", route) as call:
            try:
                reply = await self._answer(name, metadata, context, call)
                call.hold_reply(len(reply))
                await self._in_time(context.write(reply), len(reply))
                status = 200
            except (grpc.aio.BaseError, grpc.RpcError):
                pass  # The client has gone.
            except Exception as error:
                failure = self._admission.failure(error)
                status = failure.status
                details = str(failure).encode(errors="backslashreplace")[:_MAX_DETAILS_BYTES]
                context.set_code(_CODES.get(status, grpc.StatusCode.INTERNAL))
                context.set_details(details.decode(errors="ignore"))
                trailers.append(("kvexport-code", failure.code))
            finally:
                self._admission.count(call, route, status)
            context.set_trailing_metadata(
                [*trailers, *((key.decode(), value.decode()) for key, value in call.headers())]
            )

    async def _answer(self, name: str, metadata: dict[bytes, bytes], context: Any, call: Call) -> bytes:
        if name not in PUBLIC:
            self._admission.access.check_key(metadata.get(b"authorization", b""))
        body = await self._in_time(context.read(), self._settings.max_body_mb * MIB)
        if not isinstance(body, bytes):  # gRPC itself refuses a message that is too large, and ends the stream.
            raise Failure(413, "body_too_large", "no request arrived, or one larger than --max-body-mb; split it")
        call.hold_body(len(body))
        return await METHODS[name](self._admission.service, body)

    async def _in_time(self, transfer: Awaitable[Result], size: float) -> Result:
        try:
            return await asyncio.wait_for(transfer, self._settings.client_timeout * max(1, size / MIB))
        except asyncio.TimeoutError:
            raise bodies.too_slow(self._settings.client_timeout) from None


def _is_worth_logging(record: logging.LogRecord) -> bool:
    """gRPC logs a traceback if it cannot send a status, which only means that the call had just been cancelled."""
    return not (record.exc_info and isinstance(record.exc_info[1], grpc.aio.InternalError))
