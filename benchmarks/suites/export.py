"""Export speed on the main table: 64 float32 under unsorted random int64 keys, in a DeepRec checkpoint.

kvexport and the per-row script are timed as whole processes, reading the checkpoint from the page cache. The ceiling is
the driver's bulk call on arrays that are already sorted in memory, timed from opening the store to its last sync.
lmdb-embeddings is timed the same way on unsorted rows in memory, and on a tenth of them, since it slows as it grows.
Every run has an empty store, ends with its data on disk (Redis has no persistence for anyone), and has 2,000 random
rows read back. The LMDB script that commits as it goes runs once, for comparison.
"""

import sys
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import redis

from benchmarks.harness import BACKENDS, Bench, execute, export_rate, page_in, timed
from benchmarks.peers import drivers, lmdb_embeddings
from benchmarks.results import Result
from benchmarks.workload import Workload
from kvexport.dtypes import Array

TIMES_THE_SCRIPT = {"lmdb": 6, "rocksdb": 3.5, "redis": 10}
SCRIPT, CEILING = "per-row script", "driver's ceiling"
_STEPWISE, _LMDB_EMBEDDINGS = "per-row script that commits every 10,000 rows", "lmdb-embeddings"


def run(bench: Bench) -> Iterator[Result]:
    return compare(bench, bench.workload, main=True)


def compare(bench: Bench, workload: Workload, main: bool) -> Iterator[Result]:
    rows = drivers.sorted_rows(workload)
    with bench.checkpoint(workload) as source:
        for backend, name in BACKENDS.items():
            peers = {
                SCRIPT: partial(_script, bench, workload, source, backend),
                CEILING: partial(_ceiling, bench, workload, rows, backend),
            }
            if main and backend == "lmdb":
                peers[_STEPWISE] = partial(peers[SCRIPT], 10_000)
                peers[_LMDB_EMBEDDINGS] = partial(_lmdb_embeddings, bench, Workload(workload.rows // 10))
            contenders = {"ours": partial(ours, bench, workload, source, backend), **peers}
            rates = bench.interleave(contenders, once=[_STEPWISE if main else SCRIPT])
            measure = f"Export to {name}" + ("" if main else f", {workload}")
            for peer in peers:
                target = {SCRIPT: TIMES_THE_SCRIPT[backend], CEILING: 0.8}.get(peer)
                headline = main and peer != _STEPWISE
                yield Result(measure, "rows/s", rates["ours"], peer, rates[peer], at_least=target, headline=headline)


def ours(bench: Bench, workload: Workload, source: Path, backend: str) -> float:
    with bench.store(backend) as url:
        return export_rate(workload, source, url)


def _script(bench: Bench, workload: Workload, source: Path, backend: str, *arguments: int) -> float:
    with bench.store(backend) as url:
        page_in(source)
        seconds = timed(execute, sys.executable, "-m", "benchmarks.peers.per_row", source, url, *arguments)
        if backend == "redis":
            with redis.Redis.from_url(url) as client:
                workload.check_sample(drivers.as_lookup(client.mget))
        else:
            with drivers.reader(url) as lookup:
                workload.check_sample(lookup)
    return workload.rows / seconds


def _ceiling(bench: Bench, workload: Workload, rows: tuple[Array, Array], backend: str) -> float:
    with bench.store(backend) as url:
        seconds = timed(drivers.LOADERS[backend], url, *rows)
        with drivers.reader(url) as lookup:
            workload.check_sample(lookup)
    return workload.rows / seconds


def _lmdb_embeddings(bench: Bench, workload: Workload) -> float:
    words = list(map(str, workload.whole(workload.keys).tolist()))
    with bench.directory() as directory:
        seconds = timed(lmdb_embeddings.write, directory, words, workload.whole(workload.vectors))
        with lmdb_embeddings.reader(directory) as lookup:
            workload.check_sample(lookup)
    return workload.rows / seconds
