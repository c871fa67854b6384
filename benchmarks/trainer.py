"""A stand-in for a training loop, in a process of its own: `python -m benchmarks.trainer KIND URL NUMBER...`.

It prints a line of JSON for each push. All kinds but `stream` also run on the last release.
"""

import json
import sys
import threading
import time
from collections.abc import Iterator
from dataclasses import dataclass

import httpx
import numpy as np

import kvexport
from benchmarks.harness import used_bytes
from benchmarks.workload import MODEL, Array, Workload, WrongAnswerError

RUN = "run"
_random = np.random.default_rng()


@dataclass(frozen=True)
class Trained(Workload):
    """Ids follow Zipf's law, in training and in lookups. A row that was trained has its step as its first number."""

    def draw(self, *shape: int) -> Array:
        return (self.rows ** _random.random(shape)).astype(np.int64) - 1

    def touched(self, step: int, count: int) -> Array:
        """So many different ids."""
        ids = (self.rows ** np.random.default_rng([step, self.shift]).random(8 * count + 64)).astype(np.int64) - 1
        return ids[np.sort(np.unique(ids, return_index=True)[1])][:count]

    def check(self, ids: Array, vectors: Array, tolerance: float = 0) -> None:
        super().check(ids, np.column_stack([self.vectors(ids)[:, 0], vectors[:, 1:]]), tolerance)


def tables(rows: int) -> list[Trained]:
    return [Trained(rows // 26, 32, f"table{number}", number * rows) for number in range(26)]


def rows_a_table(rows: int) -> int:
    """In one push, which has a two-hundredth of all rows."""
    return -(-rows // 200 // 26)


def _pushed(rows: int, step: int) -> Iterator[tuple[str, Array, Array]]:
    for table in tables(rows):
        ids = table.touched(step, rows_a_table(rows))
        vectors = table.vectors(ids)
        vectors[:, 0] = step
        yield table.name, table.keys(ids), vectors


def _each_second(rows: int, steps: range, begun: float) -> Iterator[tuple[int, list[tuple[str, Array, Array]]]]:
    for step in steps:
        pushed = list(_pushed(rows, step))
        time.sleep(max(0, begun + step + _random.random() / 4 - time.monotonic()))  # Not in time with a poll.
        yield step, pushed


def _commits(store: "kvexport.Store", rows: int, count: int) -> None:
    """One after another. They go on from the model's last step."""
    first = (store.history(MODEL).versions[-1].step or 0) + 1
    with store.stream(MODEL, RUN, interval=3600) as stream:
        for step in range(first, first + count):
            pushed, started = list(_pushed(rows, step)), time.perf_counter()
            for name, keys, vectors in pushed:
                stream.add_rows(name, keys, vectors, step=step)
            stream.flush()
            print(json.dumps({"commit": time.perf_counter() - started}), flush=True)


def _wide(store: "kvexport.Store", count: int) -> None:
    """So many small tables, all streamed to. It gives what a commit of one row stores, and how long catching up is."""
    keys, ones = np.arange(50), np.ones((50, 32), np.float32)

    def export(step: int, *, stage: bool) -> int:
        with store.writer(MODEL, run=RUN, step=step, stage=stage) as writer:
            for table in range(count):
                writer.add_rows(f"table{table}", keys, ones * step)
        return store.history(MODEL).versions[-1].version

    export(0, stage=False)
    with store.stream(MODEL, RUN, interval=3600) as stream:
        for step in range(2, 5):
            for table in range(count):
                stream.add_rows(f"table{table}", keys[:10], ones[:10] * step, step=step)
            stream.flush()
        before = used_bytes(store.location)
        stream.add_rows("table0", keys[:1], ones[:1] * 5, step=5)
        stream.flush()
        stored = used_bytes(store.location) - before
    staged, started = export(1, stage=True), time.perf_counter()
    store.promote(MODEL, staged)
    print(json.dumps({"stored": stored, "catching up": time.perf_counter() - started}))
    if store.snapshot(MODEL).lookup(f"table{count - 1}", [0, 10]).vectors[:, 0].tolist() != [4, 1]:
        raise WrongAnswerError("the export did not get the later steps")


def _stream(store: "kvexport.Store", rows: int, seconds: int, port: int) -> None:
    """The first half keeps every version, and the second those of the last twentieth of the time."""
    http = httpx.Client(base_url=f"http://127.0.0.1:{port}", trust_env=False)
    begun = time.monotonic()

    def report(version: int, flushed: float, line: dict[str, float]) -> None:
        one_key = {"tables": {"table0": {"keys": [0]}}}
        while http.post(f"/v1/models/{MODEL}/lookup", json=one_key).raise_for_status().json()["version"] < version:
            time.sleep(0.02)
        sys.stdout.write(json.dumps(line | {"served": time.perf_counter() - flushed}) + "\n")
        sys.stdout.flush()

    for steps, keep_for in ((range(1, seconds // 2 + 1), None), (range(seconds // 2 + 1, seconds + 1), seconds / 20)):
        with store.stream(MODEL, RUN, interval=60, keep_for=keep_for) as stream:
            for step, pushed in _each_second(rows, steps, begun):
                started = time.perf_counter()
                for name, keys, vectors in pushed:
                    stream.add_rows(name, keys, vectors, step=step)
                flushed = time.perf_counter()
                version = stream.flush()
                line = {"step": step, "stall": flushed - started, "commit": time.perf_counter() - started}
                threading.Thread(target=report, args=(version, flushed, line)).start()


if __name__ == "__main__":
    kind, url, *numbers = sys.argv[1:]
    with kvexport.open_store(url) as opened:
        {"commits": _commits, "wide": _wide, "stream": _stream}[kind](opened, *map(int, numbers))
