"""The ranking request in process: `snapshot.lookup_many` on LMDB, against ONNX Runtime on one thread.

The tables and keys are those of the ranking suite. Both sides are given int64 arrays of fresh random keys, and give an
array for each table. A round is the median of 300 requests, and the first warms up. Every answer is checked off the
clock. ONNX Runtime holds the tables in its own memory, and checks no row.
"""

import time
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from statistics import median

import kvexport
from benchmarks.harness import TODAY, Bench
from benchmarks.peers import onnx_runtime
from benchmarks.results import Result, Table, typical
from benchmarks.suites.ranking import request
from benchmarks.workload import MODEL, Array, Workload

_REQUESTS = 300


def run(bench: Bench) -> Iterator[Result | Table]:
    tables = request(bench.rows // 20)
    with kvexport.open_store(bench.exported("lmdb", *tables)) as store:
        snapshot = store.snapshot(MODEL)
        lookups = {
            TODAY: lambda keys: [rows.vectors for rows in snapshot.lookup_many(keys).values()],
            onnx_runtime.NAME: onnx_runtime.lookup_many(tables),
        }
        contenders = {who: partial(_milliseconds, tables, lookup) for who, lookup in lookups.items()}
        for contender in contenders.values():
            contender()
        times = bench.interleave(contenders)
    against = onnx_runtime.NAME, times[onnx_runtime.NAME]
    yield Result("Ranking request in process", "ms", times[TODAY], *against, at_least=1, inverse=True, headline=True)
    yield Table(["In process", "A ranking request, ms"], [[who, typical(times[who])] for who in times])


def _milliseconds(tables: Mapping[Workload, int], lookup: Callable[[dict[str, Array]], list[Array]]) -> float:
    times = []
    for _ in range(_REQUESTS):
        ids = {table: table.draw(count) for table, count in tables.items()}
        keys = {table.name: table.keys(ids[table]) for table in tables}
        started = time.perf_counter()
        answers = lookup(keys)
        times.append(time.perf_counter() - started)
        for table, vectors in zip(tables, answers, strict=True):
            table.check(ids[table], vectors)
    return 1000 * median(times)
