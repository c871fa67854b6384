"""Search in process on LMDB: the top 100 of Gaussian rows of 64 float32, against FAISS's IndexFlatIP on one thread.

The table has half as many rows as the main one, and the large one ten times that. A round is the median of 30 searches
with fresh queries. Both sides must give the same keys. Under the stream, another process overwrites 10,000 random rows
once a second for 40 seconds, and a thread opens each new version as a server does.
Each commit has one row that tops a known query.
"""

import multiprocessing
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from statistics import median

import numpy as np

import kvexport
from benchmarks.harness import TODAY, Bench
from benchmarks.results import Result, Table, typical
from benchmarks.workload import MODEL, Array, Workload, WrongAnswerError

DIM, TOP, BATCH, STREAMED_ROWS = 64, 100, 32, 10_000
FAISS = "FAISS IndexFlatIP"
_BLOCK_ROWS = 100_000
_random = np.random.default_rng()
_keys = Workload(0).keys


def run(bench: Bench) -> Iterator[Result | Table]:
    import faiss

    faiss.omp_set_num_threads(1)
    rows, index, lines = bench.rows // 2, faiss.IndexFlatIP(DIM), []
    with ExitStack() as stack:
        urls = [stack.enter_context(bench.store("lmdb")) for _ in range(2)]
        small, large = (stack.enter_context(kvexport.open_store(url)) for url in urls)
        _write(small, rows, index.add)
        _write(large, 10 * rows, lambda _: None)
        ours, started = partial(_search, small.snapshot(MODEL)), time.perf_counter()
        ours(_queries(1))
        yield Result("The first search, which reads the table", "s", [time.perf_counter() - started])
        share = small.search_bytes() / (rows * DIM * 4)
        yield Result("Memory for search", "of the table's values", [share], at_most=1 / 3)

        def theirs(queries: Array) -> Array:
            return _keys(index.search(queries, TOP)[1])

        queries = _queries(BATCH)
        if not np.array_equal(np.sort(ours(queries)), np.sort(theirs(queries))):
            raise WrongAnswerError("the two searches give other keys")
        for count, target in ((1, 2), (BATCH, 1)):
            times = bench.interleave({TODAY: partial(_ms, ours, count), FAISS: partial(_ms, theirs, count)})
            measure = f"Top {TOP} of {rows:,} rows, {count} at once"
            yield Result(measure, "ms", times[TODAY], FAISS, times[FAISS], target, inverse=True, headline=count == 1)
            lines.append([f"{count}", typical(times[TODAY]), typical(times[FAISS])])
        yield Table(["Queries at once", "kvexport, ms", f"{FAISS}, ms"], lines)

        (larger := partial(_search, large.snapshot(MODEL)))(_queries(1))
        times = bench.interleave({"large": partial(_ms, larger, 1), "small": partial(_ms, ours, 1)})
        yield Result(f"Top {TOP} of {10 * rows:,} rows", "ms", times["large"], "a tenth", times["small"], at_most=11)
        yield from _under_a_stream(small, urls[0], rows, seconds=max(2, rows // 25_000))


def _write(store: kvexport.Store, rows: int, also: Callable[[Array], object]) -> None:
    with store.writer(MODEL) as writer:
        for start in range(0, rows, _BLOCK_ROWS):
            vectors = _queries(min(_BLOCK_ROWS, rows - start))
            writer.add_rows("item", _keys(np.arange(start, start + len(vectors))), vectors)
            also(vectors)


def _queries(count: int) -> Array:
    return _random.standard_normal((count, DIM), np.float32)


def _search(snapshot: kvexport.Snapshot, queries: Array) -> Array:
    return snapshot.lookup_many({"item": {"top": TOP, "dot": queries}})["item"].keys


def _ms(search: Callable[[Array], Array], count: int) -> float:
    times = []
    for queries in (_queries(count) for _ in range(30)):
        started = time.perf_counter()
        search(queries)
        times.append(time.perf_counter() - started)
    return 1000 * median(times)


def _under_a_stream(store: kvexport.Store, url: str, rows: int, seconds: int) -> Iterator[Result]:
    live, done, retrieved = [store.snapshot(MODEL)], threading.Event(), dict[int, float]()

    def follow() -> None:
        while not done.wait(0.05):
            if (snapshot := store.snapshot(MODEL)) is not live[0]:
                snapshot.preload_searches()
                live[0] = snapshot
                retrieved.setdefault(int(_search(snapshot, np.ones((1, DIM)))[0, 0]), time.time())

    def rate(goes_on: Callable[[], bool]) -> float:
        count, started = 0, time.perf_counter()
        while goes_on():
            count += len(_search(live[0], _queries(1)))
        return count / (time.perf_counter() - started)

    (follower := threading.Thread(target=follow)).start()
    try:
        until = time.monotonic() + max(2, seconds / 4)
        rest = rate(lambda: time.monotonic() < until)
        with multiprocessing.get_context("spawn").Pool(1) as pool:
            trainer = pool.apply_async(_train, (url, rows, seconds))
            streamed, flushed = rate(lambda: not trainer.ready()), trainer.get()
    finally:
        done.set()
        follower.join()
    yield Result("Searches under a stream", "a second", [streamed], "at rest", [rest], at_least=0.8)
    waits = [min(at for seen, at in retrieved.items() if seen >= step) - began for step, began in enumerate(flushed)]
    yield Result("From a flush to a search that finds its row, longest", "s", [max(waits)], at_most=1)


def _train(url: str, rows: int, seconds: int) -> list[float]:
    """Gives the time at which each flush began. The row that it adds has the step as its key."""
    flushed = []
    with kvexport.open_store(url) as store, store.stream(MODEL, interval=600, keep_for="1m") as stream:
        for step in range(seconds):
            began = time.time()
            stream.add_rows("item", _keys(_random.choice(rows, STREAMED_ROWS)), _queries(STREAMED_ROWS), step=step)
            stream.add_rows("item", [step], np.full((1, DIM), 10 + step, np.float32))
            flushed.append(time.time())
            stream.flush()
            time.sleep(max(0, began + 1 - time.time()))
        time.sleep(1)
    return flushed
