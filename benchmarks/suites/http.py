"""HTTP lookups from LMDB against a bare FastAPI route, which validates nothing and returns raw bytes.

Each server has one worker on uvicorn. wrk, with one thread and eight connections, shares the machine with it and sends
bodies of uniformly random keys, drawn anew for each round. kvexport speaks msgpack unless JSON is named.
"""

import sys
from collections.abc import Iterator
from functools import partial

import numpy as np

from benchmarks.harness import Bench, path_of
from benchmarks.load import Traffic
from benchmarks.peers import drivers
from benchmarks.results import Result
from benchmarks.servers import JSON, Wire, listening, serving
from benchmarks.suites.cache import warm_up, whole_mb
from benchmarks.workload import encoded

_RAW = Wire(
    "/lookup", "application/octet-stream", lambda keys: encoded(keys).tobytes(), partial(np.frombuffer, dtype="f4")
)
_TARGETS = {(256, "LMDB"): 0.9, (256, "memory"): 1.5, (1, "LMDB"): 1.5}
_BARE = "bare FastAPI route"


def run(bench: Bench) -> Iterator[Result]:
    workload = bench.workload
    with bench.checkpoint(workload) as source, bench.exported("lmdb", source) as url, bench.store("lmdb") as theirs:
        drivers.load_lmdb(theirs, *drivers.sorted_rows(workload))
        with (
            serving(url) as plain,
            serving(url, whole_mb(workload)) as cached,
            listening(sys.executable, "-m", "benchmarks.peers.bare_fastapi", path_of(theirs)) as bare,
        ):
            warm_up(bench, Traffic(workload), cached)
            Traffic(workload).rate(bench, plain)
            Traffic(workload, wire=_RAW).rate(bench, bare)
            for keys, label in ((256, "256 keys"), (1, "1 key")):
                contenders = {
                    "LMDB": partial(Traffic(workload, keys).rate, bench, plain),
                    _BARE: partial(Traffic(workload, keys, _RAW).rate, bench, bare),
                    "memory": partial(Traffic(workload, keys).rate, bench, cached),
                    "LMDB, JSON": partial(Traffic(workload, keys, JSON).rate, bench, plain),
                }
                rates = bench.interleave(contenders)
                bare_rates = rates.pop(_BARE)
                for tier, ours in rates.items():
                    measure, target = f"HTTP, {label} from {tier}", _TARGETS.get((keys, tier))
                    yield Result(measure, "requests/s", ours, _BARE, bare_rates, at_least=target, headline=bool(target))
