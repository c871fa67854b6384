"""`snapshot.lookup` of 512 keys and of one, on the main table, against the last release and the bare driver.

Each round of each reader is a new process; `benchmarks.lookups` has its method. Each release reads the store that it
exported, without a cache. The driver reads the same rows as one record each, with its best batch read; in Redis they
are one hash, so that a batch is a single HMGET. It checks nothing, and assumes that no key is missing.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import RELEASE, TODAY, Bench
from benchmarks.lookups import BATCH, rates
from benchmarks.peers import drivers
from benchmarks.results import Result, Table, typical

_TARGETS = {"lmdb": {BATCH: 4, 1: 5}, "rocksdb": {BATCH: 1.2, 1: 2}, "redis": {BATCH: 1.3, 1: 1.2}}
_DRIVER = "bare driver"


def run(bench: Bench) -> Iterator[Result | Table]:
    workload, rows = bench.table(), []
    records = drivers.sorted_rows(workload)
    for backend, name in bench.backends.items():
        contenders = {
            side: partial(rates, bench.exported(backend, workload, side=side), bench.rows, side=side)
            for side in (TODAY, RELEASE)
        }
        with bench.store(backend) as url:
            drivers.LOADERS[backend](url, *records)
            rounds = bench.interleave(contenders | {_DRIVER: partial(rates, url, bench.rows, "driver")})
        many, one = ({who: [found[batch] for found in rounds[who]] for who in rounds} for batch in (BATCH, 1))
        measure = f"{BATCH} keys from {name}"
        yield Result(measure, "keys/s", many[TODAY], RELEASE, many[RELEASE], at_least=_TARGETS[backend][BATCH])
        yield Result(f"One key from {name}", "keys/s", one[TODAY], RELEASE, one[RELEASE], at_least=_TARGETS[backend][1])
        yield Result(measure, "keys/s", many[TODAY], _DRIVER, many[_DRIVER], headline=True)
        rows.append([name, typical(many[TODAY]), typical(many[_DRIVER]), typical([1e6 / rate for rate in one[TODAY]])])

    if "redis" in bench.backends:
        held = rates(bench.exported("redis", workload), bench.rows, "memory")
        rows.append(["The memory tier", typical([held[BATCH]]), "", typical([1e6 / held[1]])])
    yield Table(["Store", f"{BATCH} keys, keys/s", "Bare driver, keys/s", "One key, µs"], rows)
