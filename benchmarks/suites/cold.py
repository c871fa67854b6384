"""The first lookup of 512 keys in the main table on LMDB, when none of it is in the page cache.

The store's files are dropped from that cache, and a new process opens it and looks the keys up. What counts is all that
the process has read from disk, from before it opens the store until the lookup returns. It needs Linux.
"""

import json
import os
import sys
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import psutil

import kvexport
from benchmarks.harness import RELEASE, TODAY, Bench, execute, export_command, path_of, used_bytes
from benchmarks.lookups import BATCH
from benchmarks.results import Result, Table, typical
from benchmarks.workload import MODEL, Workload


def run(bench: Bench) -> Iterator[Result | Table]:
    with bench.store("lmdb") as url:  # One of its own, since pages that another process has mapped are not dropped.
        execute(*export_command(bench.checkpoint(bench.table()), url), side=RELEASE)
        rounds = bench.interleave({side: partial(_first_lookup, url, bench.rows, side) for side in (TODAY, RELEASE)})
        size = used_bytes(url)
    shares = {side: [100 * found["bytes"] / size for found in rounds[side]] for side in rounds}
    times = {side: [1000 * found["seconds"] for found in rounds[side]] for side in rounds}
    yield Result(f"Read by the first {BATCH} keys of a cold table", "%", shares[TODAY], at_most=5)
    yield Result(f"The first {BATCH} keys of a cold table", "ms", times[TODAY], RELEASE, times[RELEASE], inverse=True)
    rows = [[side, typical(shares[side]), typical(times[side])] for side in rounds]
    yield Table(["A cold table", "Read from disk, %", "First lookup, ms"], rows)


def _first_lookup(url: str, rows: int, side: str) -> dict[str, float]:
    for path in filter(Path.is_file, Path(path_of(url)).rglob("*")):
        with path.open("rb") as file:
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_DONTNEED)
    return json.loads(execute(sys.executable, "-m", __name__, url, rows, side=side))


def main(url: str, rows: str) -> None:
    workload, process = Workload(int(rows)), psutil.Process()
    ids, before = workload.draw(BATCH), process.io_counters().read_bytes
    with kvexport.open_store(url) as store:
        snapshot, started = store.snapshot(MODEL), time.perf_counter()
        vectors = snapshot.lookup(workload.name, workload.keys(ids)).vectors
        found = {"seconds": time.perf_counter() - started, "bytes": process.io_counters().read_bytes - before}
    workload.check(ids, vectors)
    print(json.dumps(found))


if __name__ == "__main__":
    main(*sys.argv[1:])
