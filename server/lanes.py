"""Threads for work that would stall the event loop, behind a queue that refuses rather than grows."""

from __future__ import annotations

import asyncio
import threading
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from queue import SimpleQueue
from time import monotonic
from typing import Any, NamedTuple, TypeVar

from kvexport.server.failures import overloaded
from kvexport.server.settings import Settings

Result = TypeVar("Result")


class _Job(NamedTuple):
    work: Callable[[], Any]
    future: asyncio.Future[Any]
    deadline: float  # For starting it.
    requests: int


class Lane:
    """Used from the event loop only. Unlike an executor's, its threads do not keep a stopping process alive."""

    def __init__(self, threads: int, settings: Settings) -> None:
        self._settings = settings
        self._unstarted = threads
        self._free = threads
        self._waiting: deque[_Job] = deque()
        self._waiting_requests = 0
        self._running: SimpleQueue[_Job] = SimpleQueue()

    def run(self, work: Callable[[], Result], requests: int = 1) -> asyncio.Future[Result]:
        deadline = monotonic() + self._settings.queue_timeout
        job = _Job(work, asyncio.get_running_loop().create_future(), deadline, requests)
        if self._free:
            self._start(job)
        elif self._waiting_requests < self._settings.max_queue:
            self._waiting.append(job)
            self._waiting_requests += requests
        else:
            raise overloaded(f"{self._waiting_requests} requests are waiting for the store (--max-queue)")
        return job.future

    def expire(self) -> None:
        """Refuse the jobs that have waited too long. To be called several times a second."""
        while self._waiting and self._waiting[0].deadline < monotonic():
            why = f"the request waited {self._settings.queue_timeout:g} s for the store (--queue-timeout)"
            settle(self._next().future, None, overloaded(why))

    def _next(self) -> _Job:
        job = self._waiting.popleft()
        self._waiting_requests -= job.requests
        return job

    def _start(self, job: _Job) -> None:
        self._free -= 1
        if self._free < self._unstarted:
            self._unstarted -= 1
            threading.Thread(target=self._serve, daemon=True).start()
        self._running.put(job)

    def _serve(self) -> None:
        while True:
            self._do(self._running.get())  # In a call of its own, so that an idle thread holds no snapshot.

    def _do(self, job: _Job) -> None:
        report = job.future.get_loop().call_soon_threadsafe
        with suppress(RuntimeError):  # The loop has closed.
            try:
                result = job.work()
            except Exception as error:
                report(self._finish, job.future, None, error)
            else:
                report(self._finish, job.future, result, None)

    def _finish(self, future: asyncio.Future[Any], result: Any, error: Exception | None) -> None:
        settle(future, result, error)
        self._free += 1
        if self._waiting:
            self._start(self._next())


def settle(future: asyncio.Future[Any], result: Any, error: BaseException | None) -> None:
    if future.cancelled():
        return
    if error is None:
        future.set_result(result)
    else:
        future.set_exception(error)
