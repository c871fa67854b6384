"""Threads for work that would stall the event loop, behind a queue that refuses rather than grows."""

from collections.abc import Callable
from functools import cached_property
from typing import TypeVar

import anyio

from kvexport.server.service.errors import OverloadedError
from kvexport.server.settings import Settings

Result = TypeVar("Result")


class Queue:
    """Only the event loop may use it."""

    def __init__(self, threads: int, settings: Settings) -> None:
        self._threads = threads
        self._settings = settings
        self._requests = 0

    async def run(self, work: Callable[[], Result], requests: int = 1) -> Result:
        if self._requests >= self._threads + self._settings.max_queue:
            raise OverloadedError(f"{self._requests} requests are waiting for the store (--max-queue)")
        self._requests += requests
        try:
            with anyio.move_on_after(self._settings.queue_timeout):  # Work that has begun is not interrupted.
                return await anyio.to_thread.run_sync(work, limiter=self._limiter)
        finally:
            self._requests -= requests
        raise OverloadedError(f"the request waited {self._settings.queue_timeout:g} s for the store (--queue-timeout)")

    @cached_property
    def _limiter(self) -> anyio.CapacityLimiter:
        return anyio.CapacityLimiter(self._threads)  # Before anyio 4.2, this needs a running event loop.
