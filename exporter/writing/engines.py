"""Where tasks run: in this process, in local worker processes, or on Ray."""

from __future__ import annotations

import os
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import as_completed
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any, NamedTuple

from kvexport.errors import StoreError
from kvexport.options import WriteOptions

Task = Callable[[], Any]
Finished = Iterator[tuple[int, Any]]  # Each task's number and result, as it finishes.

_WORTH_WORKERS_BYTES = 128 << 20


class Engine(NamedTuple):
    run: Callable[[Sequence[Task]], Finished]
    workers: int


def _run_here(tasks: Sequence[Task]) -> Finished:
    return ((number, task()) for number, task in enumerate(tasks))


HERE = Engine(_run_here, 1)


def start_engine(options: WriteOptions, nbytes: int) -> AbstractContextManager[Engine]:
    """Leaving the context stops whatever still runs."""
    if options.engine == "ray":
        return _ray(options.workers)
    # Two by default, which keeps an export within 512 MiB on any machine.
    worthwhile = nbytes >= _WORTH_WORKERS_BYTES and not options.max_mb_per_s and (os.cpu_count() or 1) > 1
    workers = options.workers or (2 if worthwhile else 1)
    return _processes(workers) if workers > 1 else nullcontext(HERE)


@contextmanager
def _processes(workers: int) -> Iterator[Engine]:
    # Unlike multiprocessing, loky neither forks the caller's threads nor runs its main module again.
    from loky import BrokenProcessPool, ProcessPoolExecutor

    pool = ProcessPoolExecutor(workers, initializer=_follow, initargs=(os.getpid(),), env={"OPENBLAS_NUM_THREADS": "1"})

    def run(tasks: Sequence[Task]) -> Finished:
        if len(tasks) == 1:
            yield from _run_here(tasks)
            return
        try:
            numbers = {pool.submit(task): number for number, task in enumerate(tasks)}
            yield from ((numbers[future], future.result()) for future in as_completed(numbers))
        except BrokenProcessPool as error:
            raise StoreError("a worker process died, perhaps for lack of memory; nothing went live") from error

    try:
        yield Engine(run, workers)
    finally:
        pool.shutdown(kill_workers=True)


def _follow(parent: int) -> None:
    """Leaves Ctrl-C to the parent, and ends this worker if the parent is killed."""

    def watch() -> None:
        while os.getppid() == parent:
            time.sleep(0.05)
        os._exit(1)

    signal.signal(signal.SIGINT, signal.SIG_IGN)
    threading.Thread(target=watch, daemon=True).start()


@contextmanager
def _ray(workers: int | None) -> Iterator[Engine]:
    os.environ.setdefault("RAY_USAGE_STATS_ENABLED", "0")
    try:
        import ray
    except ImportError:
        raise ValueError("--engine ray needs Ray: pip install 'kvexport[ray]'") from None

    ours = not ray.is_initialized()
    if ours:
        local = {"address": "local", "include_dashboard": False, "_node_ip_address": "127.0.0.1"}
        ray.init(**({} if os.environ.get("RAY_ADDRESS") else local), logging_level="ERROR", log_to_driver=False)
    width = workers or max(1, int(ray.cluster_resources().get("CPU", 1)))
    remote = ray.remote(scheduling_strategy="SPREAD")(_call)  # Ray itself retries a task whose worker died.
    running: dict[Any, int] = {}

    def finish_one() -> tuple[int, Any]:
        (done,), _ = ray.wait(list(running))
        try:
            return running.pop(done), ray.get(done)
        except ray.exceptions.RayTaskError as error:
            raise error.cause from None
        except ray.exceptions.RayError as error:
            raise StoreError(f"Ray could not finish a task, so nothing went live: {error}") from error

    def run(tasks: Sequence[Task]) -> Finished:
        for number, task in enumerate(tasks):
            if len(running) == workers:
                yield finish_one()
            running[remote.remote(task)] = number
        while running:
            yield finish_one()

    try:
        yield Engine(run, width)
    finally:
        for reference in running:
            ray.cancel(reference, force=True)
        if ours:
            ray.shutdown()


def _call(task: Task) -> Any:
    return task()
