"""The way in for every HTTP request.

It is plain ASGI, and calls the lookup route directly, since FastAPI's dispatch takes longer than a small lookup does.
"""

import asyncio
import re
from time import perf_counter

from fastapi import Response
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvexport.server.access import Access
from kvexport.server.http import bodies, v1
from kvexport.server.http.admission import Admission, Claim
from kvexport.server.http.failures import Failure
from kvexport.server.service.service import Service
from kvexport.server.settings import MIB

PUBLIC = re.compile(r"/(|healthz|readyz|v2/health/(live|ready)|docs|openapi\.json|favicon\.ico|static/.*)")

_LOOKUP = re.compile(v1.LOOKUP_ROUTE.format(model="([^/]+)"))
_PIECE_BYTES = MIB


class Gateway:
    def __init__(self, routes: ASGIApp, service: Service, access: Access) -> None:
        self._routes = routes
        self._service = service
        self._settings = service.settings
        self.admission = Admission(service, access)
        self._access = access

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            await self._routes(scope, receive, send)
            return
        started, method = perf_counter(), scope["method"]
        if method == "HEAD":
            scope = {**scope, "method": "GET"}  # uvicorn still knows that it is HEAD, and leaves the body out.
        lookup = _LOOKUP.fullmatch(scope["path"]) if method == "POST" else None
        with Claim(self.admission) as claim:
            try:
                reply = await self._answer(scope, receive, lookup, claim)
                claim.hold_reply(len(reply.body))
            except Exception as error:
                reply = self.admission.failure(error).response()
            except asyncio.CancelledError:  # uvicorn cancels what outlasts the drain, and would answer 500.
                why = "the server stopped before it could answer (--drain-timeout)"
                reply = Failure(503, "shutting_down", why).response()
            route = v1.LOOKUP_ROUTE if lookup else getattr(scope.get("route"), "path_format", "other")
            client = scope["client"][0] if scope.get("client") else None
            self.admission.count(route, reply.status_code, perf_counter() - started, client, method, scope["path"])
            await self._send(reply, send)

    async def _answer(self, scope: Scope, receive: Receive, lookup: re.Match[str] | None, claim: Claim) -> Response:
        headers = dict(scope["headers"])
        self._access.check_host(headers.get(b"host", b""))
        if self._access.needs_key and not PUBLIC.fullmatch(scope["path"]):
            self._access.check_key(headers.get(b"authorization", b""))
        body = await self._read_body(scope, headers, receive, claim) if scope["method"] == "POST" else b""
        received = scope["received"] = bodies.Received(headers, body)
        if lookup:
            return await v1.lookup(lookup[1], received, self._service)
        return await self._route(scope, receive)

    async def _read_body(self, scope: Scope, headers: dict[bytes, bytes], receive: Receive, claim: Claim) -> bytes:
        bodies.check_size(int(headers.get(b"content-length", 0)), self._settings)
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            bodies.check_size(len(body), self._settings)
            claim.hold_body(len(body))
            if not message.get("more_body"):
                return bytes(body)
        if scope.get("timed_out"):
            raise bodies.too_slow(self._settings.client_timeout)
        raise bodies.malformed("the connection closed before the body was complete")

    async def _route(self, scope: Scope, receive: Receive) -> Response:
        messages: list[Message] = []

        async def collect(message: Message) -> None:
            messages.append(message)

        await self._routes(scope, receive, collect)
        start, *parts = messages
        reply = Response(b"".join(part["body"] for part in parts), start["status"])
        reply.raw_headers = start["headers"]
        return reply

    async def _send(self, reply: Response, send: Send) -> None:
        body = reply.body
        await send({"type": "http.response.start", "status": reply.status_code, "headers": reply.raw_headers})
        # Pieces keep a slow reader's reply here, where it is counted, and out of the socket's buffer.
        for start in range(0, len(body) or 1, _PIECE_BYTES):
            end = start + _PIECE_BYTES
            await send({"type": "http.response.body", "body": body[start:end], "more_body": end < len(body)})
