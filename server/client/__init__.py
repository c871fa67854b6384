"""Clients of `kvexport serve`. What they do is in calls.py; here is only how each of them waits."""

from __future__ import annotations

import asyncio
import math
import os
import ssl
import time
from collections.abc import Callable, Coroutine, Sequence
from concurrent import futures
from contextvars import copy_context
from functools import cached_property, wraps
from typing import Any, Concatenate, Generic, ParamSpec, TypeVar

import httpx

from kvexport.server.client.calls import Calls
from kvexport.server.client.exchange import Exchange, Headers, Outcome, Servers, Steps

Arguments = ParamSpec("Arguments")
Result = TypeVar("Result")
Http = TypeVar("Http", httpx.Client, httpx.AsyncClient)

# Idle connections are dropped before the server, which waits 75 seconds, would drop them.
_POOL = httpx.Limits(max_connections=100, max_keepalive_connections=100, keepalive_expiry=60)
_TOO_LATE = "no reply within the deadline"


class _Connected(Generic[Http]):
    _http_class: type[Http]

    def __init__(
        self,
        url: str | Sequence[str] = "http://127.0.0.1:8000",
        *,
        api_key: str | None = None,
        ca_bundle: str | os.PathLike[str] | None = None,
        timeout: float = 10.0,
        retries: int = 3,
        max_keys: int = 20_000,
        deadline: float | None = None,
        headers: Headers | None = None,
    ) -> None:
        """`timeout` and `retries` hold for each request, and `deadline` for a whole call.

        With several URLs, the next takes over when one fails. A lookup of more than `max_keys` keys is split.
        """
        urls = [one.rstrip("/") for one in ([url] if isinstance(url, str) else url)]
        if not urls or not all(one.lower().startswith(("http://", "https://")) for one in urls):
            raise ValueError("a server's URL must start with http:// or https://")
        if retries < 0 or max_keys < 1 or not timeout > 0 or not (deadline is None or 0 < deadline < math.inf):
            raise ValueError("timeout, deadline and max_keys must be above 0, and retries cannot be negative")
        self._http: Http = self._http_class(
            headers=_authorization(api_key),
            verify=ssl.create_default_context(cafile=os.fspath(ca_bundle)) if ca_bundle else True,
            limits=_POOL,
        )
        self._servers = Servers(self._http, urls, timeout, retries, deadline, headers or {})
        self._max_keys = max_keys

    def _calls(self) -> Calls:
        return Calls(Exchange(self._servers), self._max_keys)


def _authorization(api_key: str | None) -> dict[bytes, bytes]:
    key = (api_key or "").strip()
    if not key.isprintable():  # The HTTP library would quote the key in its own error.
        raise ValueError("the API key holds a control character")
    return {b"authorization": b"Bearer " + key.encode()} if key else {}


def _blocking(
    call: Callable[Concatenate[Calls, Arguments], Steps[Result]],
) -> Callable[Concatenate[Client, Arguments], Result]:
    @wraps(call)
    def method(self: Client, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        steps = call(self._calls(), *args, **kwargs)
        try:
            step = next(steps)
            while True:
                step = steps.send(self._send(*step))
        except StopIteration as end:
            result: Result = end.value
            return result

    return method


def _awaitable(
    call: Callable[Concatenate[Calls, Arguments], Steps[Result]],
) -> Callable[Concatenate[AsyncClient, Arguments], Coroutine[Any, Any, Result]]:
    @wraps(call)
    async def method(self: AsyncClient, /, *args: Arguments.args, **kwargs: Arguments.kwargs) -> Result:
        steps = call(self._calls(), *args, **kwargs)
        try:
            step = next(steps)
            while True:
                step = steps.send(await self._send(*step))
        except StopIteration as end:
            result: Result = end.value
            return result

    return method


class Client(_Connected[httpx.Client]):
    """It looks rows up over HTTP and keeps its connections alive. Threads can share it."""

    _http_class = httpx.Client

    lookup = _blocking(Calls.lookup)
    lookup_many = _blocking(Calls.lookup_many)
    tensor = _blocking(Calls.tensor)
    tensors = _blocking(Calls.tensors)
    models = _blocking(Calls.models)
    describe = _blocking(Calls.describe)
    contents = _blocking(Calls.contents)

    def __enter__(self) -> Client:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def close(self) -> None:
        self._http.close()
        self._threads.shutdown(wait=False)

    @cached_property
    def _threads(self) -> futures.ThreadPoolExecutor:
        """httpx limits each wait but not their sum, so a request with a deadline is sent by another thread."""
        return futures.ThreadPoolExecutor(_POOL.max_connections)

    def _send(self, request: httpx.Request, delay: float, seconds: float | None) -> Outcome:
        if delay:
            time.sleep(delay)
        try:
            if seconds is None:
                return self._http.send(request)
            return self._threads.submit(copy_context().run, self._http.send, request).result(seconds)
        except futures.TimeoutError:
            return TimeoutError(_TOO_LATE)
        except httpx.RequestError as error:
            return error


class AsyncClient(_Connected[httpx.AsyncClient]):
    """It has the methods of `Client`, to be awaited. The tasks of one event loop can share it."""

    _http_class = httpx.AsyncClient

    lookup = _awaitable(Calls.lookup)
    lookup_many = _awaitable(Calls.lookup_many)
    tensor = _awaitable(Calls.tensor)
    tensors = _awaitable(Calls.tensors)
    models = _awaitable(Calls.models)
    describe = _awaitable(Calls.describe)
    contents = _awaitable(Calls.contents)

    async def __aenter__(self) -> AsyncClient:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.aclose()

    async def aclose(self) -> None:
        await self._http.aclose()

    async def _send(self, request: httpx.Request, delay: float, seconds: float | None) -> Outcome:
        if delay:
            await asyncio.sleep(delay)
        try:
            return await asyncio.wait_for(self._http.send(request), seconds)
        except asyncio.TimeoutError:
            return TimeoutError(_TOO_LATE)
        except httpx.RequestError as error:
            return error
