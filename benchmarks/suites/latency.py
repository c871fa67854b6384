"""p99 of 256-key msgpack lookups at half load while an export runs, against the same load without one.

Half load is half of what wrk gets from the idle server. Requests are paced, and timed from when they were due. The
export writes a new version of the model being served, and the load lasts a second longer than its process, so that it
meets the swap too. Idle lasts as long as the throttled export's writing. The target is for the throttled export; the
one at full speed runs once. Server, store, export and load all share the machine.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import BACKENDS, Bench, Word, execute, export_command
from benchmarks.load import Traffic
from benchmarks.results import Result
from benchmarks.servers import serving

_MB_PER_S = 50
_THROTTLED, _FULL_SPEED = f"at {_MB_PER_S} MB/s", "at full speed"


def run(bench: Bench) -> Iterator[Result]:
    traffic = Traffic(bench.workload)
    with bench.checkpoint(bench.workload) as source:
        for backend, name in BACKENDS.items():
            with bench.exported(backend, source) as url, serving(url) as port:
                half = max(traffic.rate(bench, port) for _ in range(2)) / 2  # The first round warms up.
                export = partial(_export, source, url)
                activities: dict[str, Callable[[], object]] = {
                    "idle": partial(time.sleep, bench.workload.payload / 1e6 / _MB_PER_S + 1),
                    _THROTTLED: partial(export, "--max-mb-per-s", _MB_PER_S),
                    _FULL_SPEED: export,
                }
                contenders = {case: partial(traffic.p99, port, half, during) for case, during in activities.items()}
                p99s = bench.interleave(contenders, once=[_FULL_SPEED])
            yield Result(f"Half load, {name}", "requests/s", [half])
            for case, limit in ((_THROTTLED, 2), (_FULL_SPEED, None)):
                yield Result(f"p99, {name}, export {case}", "ms", p99s[case], "idle", p99s["idle"], at_most=limit)


def _export(source: Path, url: str, *flags: Word) -> None:
    execute(*export_command(source, url, *flags))
    time.sleep(1)
