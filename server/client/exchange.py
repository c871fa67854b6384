"""The requests of one call, with their retries, and the error that a failure becomes.

Nothing here waits: a generator yields each attempt and is sent what came of it, so both clients can drive it.
"""

import math
import random
from collections.abc import Callable, Generator, Mapping
from contextlib import suppress
from dataclasses import dataclass
from time import monotonic
from typing import Any, NamedTuple, TypeVar, get_args

import httpx
import msgspec

from kvexport.errors import Missing, NotFoundError, StoreError
from kvexport.server.messages import Error

_MSGPACK = "application/msgpack"
_HEADERS = {"accept": _MSGPACK, "content-type": _MSGPACK}
_PASSING = (408, 429, 502, 503, 504)
_FIRST_DELAY = 0.05
_NOT_FOUND: dict[str, Missing] = {f"{kind}_not_found": kind for kind in get_args(Missing)}


class Attempt(NamedTuple):
    request: httpx.Request
    delay: float  # The wait before it.
    seconds: float | None  # With a deadline, it is given up after this long.


Result = TypeVar("Result")
Headers = Mapping[str, str] | Callable[[], Mapping[str, str]]
Outcome = httpx.Response | httpx.RequestError | TimeoutError
Steps = Generator[Attempt, Outcome, Result]


class TooLargeError(ValueError):
    """The request is past one of the server's limits."""


@dataclass
class Servers:
    """What the calls of a client share."""

    http: httpx.Client | httpx.AsyncClient
    urls: list[str]
    timeout: float
    retries: int
    deadline: float | None
    headers: Headers
    first: int = 0  # This one is tried first, until it fails.


class Exchange:
    def __init__(self, servers: Servers) -> None:
        self.retries = servers.retries
        self._servers = servers
        self._ends = monotonic() + (servers.deadline or math.inf)
        self._headers = httpx.Headers(servers.headers() if callable(servers.headers) else servers.headers)
        self._headers.update(_HEADERS)

    def ask(self, kind: type[Result], path: str, body: bytes | None = None, **query: Any) -> Steps[Result]:
        url, outcome = yield from self._attempts(path, body, {k: v for k, v in query.items() if v is not None})
        if isinstance(outcome, Exception):
            raise StoreError(f"no answer from {_shown(url)}: {outcome!r}") from outcome
        if not outcome.is_success:
            raise _error(url, outcome)
        decode = msgspec.msgpack.decode if outcome.headers.get("content-type") == _MSGPACK else msgspec.json.decode
        try:
            return decode(outcome.content, type=kind)
        except msgspec.DecodeError as error:
            raise StoreError(f"{_shown(url)} did not answer as a kvexport server does: {error}") from None

    def _attempts(self, path: str, body: bytes | None, query: dict[str, Any]) -> Steps[tuple[str, Outcome]]:
        """Every route only reads, so any request can be repeated. Each round tries every server, without a pause."""
        servers, first, count = self._servers, self._servers.first, len(self._servers.urls)
        url = servers.urls[first]
        outcome: Outcome = TimeoutError("the deadline has passed")
        for number in range((servers.retries + 1) * count):
            rounds, place = divmod(number, count)
            delay = self._delay(rounds - 1, outcome) if rounds and not place else 0
            if (left := self._ends - monotonic() - delay) <= 0:
                break
            seconds = left if place == count - 1 else left / 2  # A silent server must leave time for the next.
            url = servers.urls[(first + place) % count]
            request = servers.http.build_request(
                "POST" if body else "GET",
                f"{url}/{path}",
                content=body,
                params=query or None,
                headers=self._headers,
                timeout=min(servers.timeout, seconds),
            )
            outcome = yield Attempt(request, delay, seconds if servers.deadline else None)
            if isinstance(outcome, httpx.Response) and outcome.status_code not in _PASSING:
                break
            servers.first = (first + place + 1) % count
        return url, outcome

    def _delay(self, retry: int, outcome: Outcome) -> float:
        asked = outcome.headers.get("retry-after", "") if isinstance(outcome, httpx.Response) else ""
        delay = max(_FIRST_DELAY * 2.0 ** min(retry, 20), float(asked) if asked.isdecimal() else 0)
        return min(delay * random.uniform(1, 1.5), self._servers.timeout)  # Chance spreads the clients out.


def _shown(url: str) -> str:
    return str(httpx.URL(url).copy_with(userinfo=b""))


def _error(url: str, response: httpx.Response) -> Exception:
    status = response.status_code
    failure = Error(f"{_shown(url)} answered {status} {response.reason_phrase}", "")
    with suppress(msgspec.DecodeError):  # A proxy's error is in its own words.
        failure = msgspec.json.decode(response.content, type=Error)
    if failure.code in _NOT_FOUND:
        return NotFoundError(failure.error, _NOT_FOUND[failure.code])
    if status == 413:
        return TooLargeError(failure.error)
    if status in (400, 401, 403, 422):
        return ValueError(failure.error)
    request_id = response.headers.get("x-request-id")
    return StoreError(f"{failure.error} (request {request_id})" if request_id else failure.error)
