"""The status and code that tell a client why its request failed."""

import json

from kvexport.errors import NotFoundError, RequestError, StoreError
from kvexport.server.access import ForeignHostError, UnauthorizedError
from kvexport.server.http.encodings import JSON, Reply
from kvexport.server.service.errors import (
    NotReadyError,
    OverloadedError,
    ReplyTooLargeError,
    SearchTooLargeError,
    TooManyKeysError,
)

_HEADERS = {401: {"www-authenticate": "Bearer"}, 503: {"retry-after": "1"}}
_STATUSES = (
    (UnauthorizedError, 401, "unauthorized"),
    (ForeignHostError, 403, "host_not_allowed"),
    (TooManyKeysError, 413, "too_many_keys"),
    (ReplyTooLargeError, 413, "reply_too_large"),
    (SearchTooLargeError, 413, "search_too_large"),
    (RequestError, 422, "invalid_request"),
    (StoreError, 503, "store_unavailable"),
    (OverloadedError, 503, "overloaded"),
    (NotReadyError, 503, "not_ready"),
)


class Failure(Exception):
    """HTTP's own refusals are raised as this, and the service's errors are turned into it."""

    def __init__(self, status: int, code: str, message: str, headers: dict[str, str] | None = None) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers or _HEADERS.get(status)

    def body(self) -> bytes:
        # Only the standard encoder takes a message that quotes text which is not valid Unicode.
        return json.dumps({"error": str(self), "code": self.code}).encode()

    def response(self) -> Reply:
        return Reply.of([self.body()], JSON, self.status, self.headers)


def failure_of(error: Exception) -> Failure:
    if isinstance(error, NotFoundError):
        return Failure(404, f"{error.kind}_not_found", str(error))
    for kind, status, code in _STATUSES:
        if isinstance(error, kind):
            return Failure(status, code, f"{error!s:.1000}")
    return Failure(500, "internal_error", "the server failed; its log says why")
