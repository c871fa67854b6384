"""What a request passes through, over HTTP or gRPC: the key check, the room for large ones, errors and metrics."""

from __future__ import annotations

import logging

from kvexport.server.access import Access, ForeignHostError, UnauthorizedError
from kvexport.server.http.bodies import SMALL_BODY_BYTES
from kvexport.server.http.failures import Failure, failure_of
from kvexport.server.service import metrics
from kvexport.server.service.errors import OverloadedError
from kvexport.server.service.service import Service
from kvexport.server.settings import MIB

log = logging.getLogger(__name__)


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

    def count(self, route: str, status: int, seconds: float, client: str | None, method: str, path: str) -> None:
        """The log leaves out the query and the headers, where keys of either kind may be."""
        metrics.count_request(route, status, seconds)
        if self.service.settings.access_log:
            fields = {"client": client, "method": method, "path": path, "status": status, "seconds": seconds}
            log.info("%(client)s %(method)s %(path).500r %(status)d %(seconds).4f", fields, extra={"fields": fields})


class Claim:
    """It counts one request's large body or reply against the room, until the request ends."""

    def __init__(self, admission: Admission) -> None:
        self._admission = admission
        self._held = 0

    def __enter__(self) -> Claim:
        return self

    def __exit__(self, *_: object) -> None:
        self._admission.room += self._held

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
