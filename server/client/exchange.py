"""One request of a client, with its retries, and the error that a failure becomes.

Nothing here waits: a generator yields each request and is sent what came of it, so both clients can drive it.
"""

import random
from collections.abc import Generator
from contextlib import suppress
from typing import Any, TypeVar, get_args

import httpx
import msgspec

from kvexport.errors import Missing, NotFoundError, StoreError
from kvexport.server.messages import Error

Result = TypeVar("Result")
Outcome = httpx.Response | httpx.RequestError
Steps = Generator[tuple[httpx.Request, float], Outcome, Result]  # The float is the wait before the request.

_MSGPACK = "application/msgpack"
_HEADERS = {"accept": _MSGPACK, "content-type": _MSGPACK}
_PASSING = (408, 429, 502, 503, 504)
_FIRST_DELAY = 0.05
_NOT_FOUND: dict[str, Missing] = {f"{kind}_not_found": kind for kind in get_args(Missing)}


class TooLargeError(ValueError):
    """The request is past one of the server's limits."""


class Exchange:
    def __init__(self, http: httpx.Client | httpx.AsyncClient, retries: int, longest_delay: float) -> None:
        self.retries = retries
        self._http = http
        self._longest_delay = longest_delay
        self._server = str(http.base_url.copy_with(userinfo=b"")).rstrip("/")

    def ask(self, kind: type[Result], path: str, body: bytes | None = None, **query: Any) -> Steps[Result]:
        """Every route only reads, so any request can be repeated."""
        params = {name: value for name, value in query.items() if value is not None}
        request = self._http.build_request(
            "POST" if body else "GET", path, content=body, params=params or None, headers=_HEADERS
        )
        outcome = yield request, 0
        for attempt in range(self.retries):
            if isinstance(outcome, httpx.Response) and outcome.status_code not in _PASSING:
                break
            outcome = yield request, self._delay(attempt, outcome)
        if isinstance(outcome, httpx.RequestError):
            raise StoreError(f"no answer from {self._server}: {outcome!r}") from outcome
        if not outcome.is_success:
            raise self._error(outcome)
        decode = msgspec.msgpack.decode if outcome.headers.get("content-type") == _MSGPACK else msgspec.json.decode
        try:
            return decode(outcome.content, type=kind)
        except msgspec.DecodeError as error:
            raise StoreError(f"{self._server} did not answer as a kvexport server does: {error}") from None

    def _delay(self, attempt: int, outcome: Outcome) -> float:
        asked = outcome.headers.get("retry-after", "") if isinstance(outcome, httpx.Response) else ""
        delay = max(_FIRST_DELAY * 2.0 ** min(attempt, 20), float(asked) if asked.isdecimal() else 0)
        return min(delay * random.uniform(1, 1.5), self._longest_delay)  # Chance spreads the clients out.

    def _error(self, response: httpx.Response) -> Exception:
        status = response.status_code
        failure = Error(f"{self._server} answered {status} {response.reason_phrase}", "")
        with suppress(msgspec.DecodeError):  # A proxy's error is in its own words.
            failure = msgspec.json.decode(response.content, type=Error)
        if failure.code in _NOT_FOUND:
            return NotFoundError(failure.error, _NOT_FOUND[failure.code])
        if status == 413:
            return TooLargeError(failure.error)
        return ValueError(failure.error) if status in (400, 401, 403, 422) else StoreError(failure.error)
