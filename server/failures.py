"""Why a request fails, and how its client is told."""

import json

from kvexport.errors import NotFoundError, StoreError
from kvexport.server.replies import JSON, Reply

_HEADERS = {401: ((b"www-authenticate", b"Bearer"),), 503: ((b"retry-after", b"1"),)}


class Failure(Exception):
    def __init__(self, status: int, code: str, message: str, headers: tuple[tuple[bytes, bytes], ...] = ()) -> None:
        super().__init__(message)
        self.status = status
        self.code = code
        self.headers = headers or _HEADERS.get(status, ())

    def reply(self) -> Reply:
        # The standard encoder, because a message may quote text that is not valid Unicode.
        body = json.dumps({"error": str(self), "code": self.code}).encode()
        return Reply(body, JSON, self.status, self.headers)


def overloaded(why: str) -> Failure:
    return Failure(503, "overloaded", f"the server is past its capacity: {why}. Try again")


def failure_of(error: Exception) -> Failure:
    if isinstance(error, Failure):
        return error
    if isinstance(error, NotFoundError):
        return Failure(404, f"{error.kind}_not_found", str(error))
    if isinstance(error, StoreError):
        return Failure(503, "store_unavailable", str(error))
    if isinstance(error, ValueError):
        return Failure(422, "invalid_request", f"{error!s:.1000}")
    return Failure(500, "internal_error", "the server failed; its log says why")
