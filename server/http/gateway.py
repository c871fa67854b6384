"""The way in for every HTTP request.

It is plain ASGI, and calls the lookup route directly, since FastAPI's dispatch takes longer than a small lookup does.
"""

import asyncio
import re
from contextlib import nullcontext

from starlette.types import ASGIApp, Message, Receive, Scope, Send

from kvexport.errors import RequestError
from kvexport.server.access import Access
from kvexport.server.http import bodies, v1
from kvexport.server.http.admission import REQUEST_ID, Admission, Call
from kvexport.server.http.encodings import Reply
from kvexport.server.http.failures import Failure
from kvexport.server.service.service import Service
from kvexport.server.settings import MIB

PUBLIC = re.compile(r"/(|healthz|readyz|v2/health/(live|ready)|docs|openapi\.json|favicon\.ico|static/.*)")

_LOOKUP = re.compile(v1.LOOKUP_ROUTE.format(model="([^/]+)"))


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
        headers, method, path = dict(scope["headers"]), scope["method"], scope["path"]
        if method == "HEAD":
            scope = {**scope, "method": "GET"}  # uvicorn still knows that it is HEAD, and leaves the body out.
        lookup = _LOOKUP.fullmatch(path) if method == "POST" else None
        client = scope["client"][0] if scope.get("client") else None
        with Call(self.admission, headers.get(REQUEST_ID, b""), client, method, path) as call:
            try:
                received = scope["received"] = await self._admit(scope, headers, receive, call)
                reply = await (v1.lookup(lookup[1], received, self._service) if lookup else self._route(scope, receive))
                call.hold_reply(reply.size)
            except Exception as error:
                reply = self.admission.failure(error).response()
            except asyncio.CancelledError:  # uvicorn cancels what outlasts the drain, and would answer 500.
                why = "the server stopped before it could answer (--drain-timeout)"
                reply = Failure(503, "shutting_down", why).response()
            route = v1.LOOKUP_ROUTE if lookup else getattr(scope.get("route"), "path_format", "other")
            self.admission.count(call, route, reply.status_code)
            reply.raw_headers += call.headers()
            connection = scope["state"]["connection"]
            with connection.writes if reply.size <= MIB else nullcontext():
                await reply(scope, receive, send)
            connection.answered()

    async def _admit(self, scope: Scope, headers: dict[bytes, bytes], receive: Receive, call: Call) -> bodies.Received:
        self._access.check_host(headers.get(b"host", b""))
        if self._access.needs_key and not PUBLIC.fullmatch(scope["path"]):
            self._access.check_key(headers.get(b"authorization", b""))
        if scope["method"] != "POST":
            return bodies.Received(headers, b"")
        if b"&version=" in b"&" + scope["query_string"] and scope["path"].startswith(
            "/v1/"
        ):  # Live would answer instead.
            raise RequestError("a POST takes `version` in its body, not in its URL")
        bodies.check_size(int(headers.get(b"content-length", 0)), self._settings)
        body = bytearray()
        while (message := await receive())["type"] == "http.request":
            body += message.get("body", b"")
            bodies.check_size(len(body), self._settings)
            call.hold_body(len(body))
            if not message.get("more_body"):
                return bodies.Received(headers, bytes(body))
        if scope["state"]["connection"].timed_out:
            raise bodies.too_slow(self._settings.client_timeout)
        raise bodies.malformed("the connection closed before the body was complete")

    async def _route(self, scope: Scope, receive: Receive) -> Reply:
        messages: list[Message] = []

        async def collect(message: Message) -> None:
            messages.append(message)

        await self._routes(scope, receive, collect)
        start, *parts = messages
        return Reply([part["body"] for part in parts], start["headers"], start["status"])
