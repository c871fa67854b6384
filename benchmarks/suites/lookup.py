"""`snapshot.lookup` of 512 keys against each driver's best batch read, on the main table and its variants.

Both turn an array of fresh, uniformly random keys into an [n, dim] array, and every answer is checked. The driver reads
the same rows, bulk-loaded under their plain keys; in Redis they are one hash, so that a batch is a single HMGET. It
assumes that no key is missing. lmdb-embeddings is loaded in key order, which packs its pages. Everyone is warmed up by
a round that does not count.
"""

from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial

import numpy as np

import kvexport
from benchmarks.harness import BACKENDS, LOOKUP_KEYS, Bench, lookup_in, lookup_rate
from benchmarks.peers import drivers, lmdb_embeddings
from benchmarks.results import Result
from benchmarks.workload import MODEL, Lookup, Workload

_DRIVER = "driver's batch read"


def run(bench: Bench) -> Iterator[Result]:
    yield from _compare(bench, bench.workload, main=True)
    for workload in bench.workload.variants():
        yield from _compare(bench, workload, main=False)


def _compare(bench: Bench, workload: Workload, main: bool) -> Iterator[Result]:
    rows = drivers.sorted_rows(workload)
    loaders = drivers.LOADERS.copy()
    loaders["redis"] = partial(drivers.load_redis, hash_rows=workload.rows)
    with bench.checkpoint(workload) as source:
        for backend, name in BACKENDS.items():
            with ExitStack() as stack:
                store = stack.enter_context(kvexport.open_store(stack.enter_context(bench.exported(backend, source))))
                theirs = stack.enter_context(bench.store(backend))
                loaders[backend](theirs, *rows)
                peers = {_DRIVER: stack.enter_context(drivers.reader(theirs))}
                if main and backend == "lmdb":
                    peers["lmdb-embeddings"] = _lmdb_embeddings(bench, workload, stack)
                lookups = {"ours": lookup_in(store.snapshot(MODEL)), **peers}
                rates = bench.race({who: partial(lookup_rate, workload, lookup) for who, lookup in lookups.items()})
            measure = f"{LOOKUP_KEYS} keys from {name}" + ("" if main else f", {workload}")
            for peer in peers:
                target = 0.85 if peer == _DRIVER else None
                yield Result(measure, "keys/s", rates["ours"], peer, rates[peer], at_least=target, headline=main)


def _lmdb_embeddings(bench: Bench, workload: Workload, stack: ExitStack) -> Lookup:
    directory, words = stack.enter_context(bench.directory()), workload.whole(workload.keys).astype(str)
    order = np.argsort(words)
    lmdb_embeddings.write(directory, words[order].tolist(), workload.whole(workload.vectors)[order])
    return stack.enter_context(lmdb_embeddings.reader(directory))
