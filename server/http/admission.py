"""What a request passes through, over HTTP or gRPC: access, room for large ones, errors, metrics and the log."""

from __future__ import annotations

import logging
import random
import re
from time import perf_counter

from kvexport.server.access import Access, ForeignHostError, UnauthorizedError
from kvexport.server.http.bodies import SMALL_BODY_BYTES
from kvexport.server.http.failures import Failure, failure_of
from kvexport.server.service import metrics
from kvexport.server.service.errors import OverloadedError
from kvexport.server.service.service import Service
from kvexport.server.service.versions import answering
from kvexport.server.settings import MIB

REQUEST_ID = b"x-request-id"

_ID = re.compile(rb"[!-~]{1,200}")
_LOGGED = "%(client)s %(method)s %(path).500r %(status)d %(seconds).4f version=%(version)s id=%(request_id)s"

log = logging.getLogger(__name__)


def request_id(given: bytes) -> str:
    """The caller's own, if it is safe to put in a header and in the log."""
    return given.decode() if _ID.fullmatch(given) else random.randbytes(16).hex()


class Admission:
    def __init__(self, service: Service, access: Access) -> None:
        self.service = service
        self.access = access
        # This many bytes are left for the large bodies and replies that are on their way.
        self.room = max(64, 16 * service.settings.max_body_mb, 4 * service.settings.max_reply_mb) * MIB

    def failure(self, error: Exception) -> Failure:
        if not isinstance(error, Failure | UnauthorizedError | ForeignHostError):
            self.service.record(error)
        error.__traceback__ = None  # Its frames hold the body and a snapshot, in a cycle.
        return error if isinstance(error, Failure) else failure_of(error)

    def count(self, call: Call, route: str, status: int) -> None:
        """The log leaves out the query and the headers, where keys of either kind may be."""
        seconds = perf_counter() - call.started
        metrics.count_request(route, status, seconds)
        if self.service.settings.access_log:
            fields = {
                "client": call.client,
                "method": call.method,
                "path": call.path,
                "status": status,
                "seconds": seconds,
                "request_id": call.id,
                "version": answering.get(),
            }
            log.info(_LOGGED, fields, extra={"fields": fields})


class Call:
    """One request. Until it ends, its large body or reply counts against the room."""

    def __init__(self, admission: Admission, given_id: bytes, client: str | None, method: str, path: str) -> None:
        self.id, self.client, self.method, self.path = request_id(given_id), client, method, path
        self.started = perf_counter()
        self._admission = admission
        self._held = 0
        answering.set(None)

    def __enter__(self) -> Call:
        return self

    def __exit__(self, *_: object) -> None:
        self._admission.room += self._held

    def headers(self) -> list[tuple[bytes, bytes]]:
        """Those that each reply gets."""
        version = answering.get()
        return [(REQUEST_ID, self.id.encode()), *([(b"kvexport-version", b"%d" % version)] if version else [])]

    def hold_body(self, size: int) -> None:
        if size > SMALL_BODY_BYTES:
            self._hold(size)

    def hold_reply(self, size: int) -> None:
        if size > MIB:
            self._hold(size)

    def _hold(self, size: int) -> None:
        if (more := size - self._held) > 0:
            if more > self._admission.room:
                raise OverloadedError("too many large requests are in progress")
            self._admission.room -= more
            self._held = size
