"""Deltas that each change another random 1% of the rows, on each backend.

The first is `export --delta` of a whole checkpoint; its space is the store's growth, measured as in the space suite.
The other 23 are upserts through `store.writer(base=...)`. Lookups in the last version are then timed against those in
the first, as in the lookup suite.
"""

from collections.abc import Iterator
from functools import partial

import numpy as np

import kvexport
from benchmarks.harness import BACKENDS, LOOKUP_KEYS, Bench, lookup_in, lookup_rate, used_bytes
from benchmarks.results import Result
from benchmarks.suites.space import estimate_result, export_cost
from benchmarks.workload import MODEL, TABLE

_DELTAS = 24


def run(bench: Bench) -> Iterator[Result]:
    random = np.random.default_rng(0)
    changes = [random.choice(bench.rows, bench.rows // 100, replace=False) for _ in range(_DELTAS)]
    first = bench.workload
    second = first.changing(changes[0])
    with bench.checkpoint(first) as source, bench.checkpoint(second) as update:
        for backend, name in BACKENDS.items():
            with bench.store(backend) as url, kvexport.open_store(url) as store:
                full, delta = export_cost(source, url), export_cost(update, url, "--delta")
                against = "full version"
                megabytes = [delta.nbytes / 1e6], against, [full.nbytes / 1e6]
                yield Result(f"Space of a 1% delta, {name}", "MB", *megabytes, at_most=0.03)
                yield Result(f"Time of export --delta, {name}", "s", [delta.seconds], against, [full.seconds])
                if backend == "redis":
                    yield estimate_result("Redis, full version", full)
                    yield estimate_result("Redis, 1% delta", delta)

                before, last = used_bytes(url), second
                for ids in changes[1:]:
                    last = last.changing(ids)
                    with store.writer(MODEL, base="live") as writer:
                        writer.add_rows(TABLE, last.keys(ids), last.vectors(ids))
                megabytes = [(used_bytes(url) - before + delta.nbytes) / 1e6], against, [full.nbytes / 1e6]
                yield Result(f"Space of all {_DELTAS} deltas, {name}", "MB", *megabytes)

                contenders = {
                    "first": partial(lookup_rate, first, lookup_in(store.snapshot(MODEL, 1))),
                    "last": partial(lookup_rate, last, lookup_in(store.snapshot(MODEL))),
                }
                rates = bench.race(contenders)
                measure = f"{LOOKUP_KEYS} keys from {name} after {_DELTAS} deltas"
                yield Result(measure, "keys/s", rates["last"], against, rates["first"], at_least=0.7)
