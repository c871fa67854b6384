"""Threads for work that would stall the event loop, behind a queue that refuses rather than grows."""

import asyncio
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

from kvexport.server.service.errors import OverloadedError
from kvexport.server.settings import Settings

Result = TypeVar("Result")


class Queue:
    """Only the event loop may use it. Unlike anyio's threads, these let a caller stop waiting for work that hangs."""

    def __init__(self, threads: int, settings: Settings) -> None:
        self._pool = ThreadPoolExecutor(threads, "kvexport-queue")
        self._most_requests = threads + settings.max_queue
        self._timeout = settings.queue_timeout
        self._requests = 0

    async def run(self, work: Callable[[], Result], requests: int = 1) -> Result:
        if self._requests >= self._most_requests:
            raise OverloadedError(f"{self._requests} requests are waiting for the store (--max-queue)")
        outcome = asyncio.wrap_future(job := self._pool.submit(work))
        self._requests += requests
        try:
            if not (await asyncio.wait([outcome], timeout=self._timeout))[0] and job.cancel():  # Unless it has begun.
                raise OverloadedError(f"the request waited {self._timeout:g} s for the store (--queue-timeout)")
            return await outcome
        finally:
            outcome.cancel()
            self._requests -= requests
