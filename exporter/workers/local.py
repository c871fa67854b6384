"""Tasks in worker processes on this machine."""

from __future__ import annotations

import multiprocessing
import os
import signal
import threading
import time
from collections.abc import Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import contextmanager
from pathlib import Path

from loky import BrokenProcessPool, ProcessPoolExecutor

from kvexport.errors import StoreError
from kvexport.workers.tasks import HERE, Engine, Finished, Task


@contextmanager
def local_engine(workers: int) -> Iterator[Engine]:
    # Forking saves each worker its imports, but is safe only without threads. Otherwise loky starts fresh
    # interpreters, and unlike multiprocessing it does not run the caller's main module in them again.
    start = {"context": multiprocessing.get_context("fork")} if _is_only_thread() else {}
    pool = ProcessPoolExecutor(workers, initializer=_prepare, initargs=(os.getpid(),), **start)

    def run(tasks: Sequence[Task]) -> Finished:
        if len(tasks) == 1:  # Here it can report its progress.
            yield from HERE.run(tasks)
            return
        try:
            numbers = {pool.submit(task): number for number, task in enumerate(tasks)}
            yield from ((numbers[future], future.result()) for future in as_completed(numbers))
        except BrokenProcessPool as error:
            raise StoreError(
                "a worker process died, perhaps for lack of memory or as the checkpoint changed; nothing went live"
            ) from error

    try:
        pool.submit(int)  # Starts the workers now, before the caller starts a thread.
        yield Engine(run, workers)
    finally:
        pool.shutdown(kill_workers=True)


def _is_only_thread() -> bool:
    """Libraries' own threads count too, which only the system knows of."""
    threads = Path("/proc/self/task")
    return threads.is_dir() and len(list(threads.iterdir())) == 1


def _prepare(parent: int) -> None:
    def end_with_parent() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)  # The parent stops its workers, then cleans up.
    threading.Thread(target=end_with_parent, daemon=True).start()
