"""Latency on LMDB while another version goes live, and while an export runs, against the same load at rest.

Requests of 256 keys come over eight connections. Both releases are paced alike, at half the rate that the last one
gives one connection with no pause. The two versions differ in every row, and each round promotes the other. A round
starts just before the promotion and is half as long again as `--seconds`, in which both versions must answer. The
export runs once, at full speed.
"""

import subprocess
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from dataclasses import replace
from functools import partial
from itertools import cycle

import numpy as np

from benchmarks.harness import RELEASE, TODAY, Bench, environment, execute, export_command
from benchmarks.load import Traffic
from benchmarks.results import Result, Table, typical
from benchmarks.servers import serving
from benchmarks.workload import MODEL

_REST, _SWAP, _EXPORT = "Nothing", "A new version goes live", "An export runs on the same cores"
# It waits for each version's number, so that its own start is no part of a round.
_PROMOTER = f"""
import sys, kvexport
with kvexport.open_store(sys.argv[1]) as store:
    for line in sys.stdin:
        store.promote({MODEL!r}, int(line))
"""


def run(bench: Bench) -> Iterator[Result | Table]:
    first, second = bench.table(), replace(bench.table(), shift=1)
    traffic, versions = Traffic({first: 256}), {1: [first], 2: [second], 3: [first]}
    urls, servers, promoters, turns = {}, {}, {}, {side: cycle([2, 1]) for side in (TODAY, RELEASE)}

    def measure(side: str, during: Callable[[], object], at_least: int = 1) -> tuple[float, float]:
        latencies, answered = traffic.paced(servers[side], rate, during, versions)
        if len(answered) < at_least:
            raise RuntimeError(f"the load did not meet the swap: only version {answered} answered")
        return float(np.percentile(latencies, 99)), float(latencies.max())

    def promote(side: str) -> None:
        print(next(turns[side]), file=promoters[side].stdin, flush=True)
        rest()

    rest = partial(time.sleep, 1.5 * bench.seconds)
    with ExitStack() as stack:
        for side in turns:
            url = urls[side] = stack.enter_context(bench.store("lmdb"))
            execute(*export_command(bench.checkpoint(first), url), side=side)
            execute(*export_command(bench.checkpoint(second), url, "--stage"), side=side)
            promoter = [sys.executable, "-c", _PROMOTER, url]
            waiting = subprocess.Popen(promoter, env=environment(side), stdin=subprocess.PIPE, text=True)
            promoters[side] = stack.enter_context(waiting)
            servers[side] = stack.enter_context(serving(url, side=side))
        rate = 1000 / min(traffic.cost(bench, servers[RELEASE]).latency for _ in range(3)) / 2
        measure(TODAY, rest)  # Warms up.
        rounds = bench.interleave(
            {
                _REST: partial(measure, TODAY, rest),
                _SWAP: partial(measure, TODAY, partial(promote, TODAY), at_least=2),
                RELEASE: partial(measure, RELEASE, partial(promote, RELEASE), at_least=2),
            }
        )
        p99 = {case: [found[0] for found in rounds[case]] for case in rounds}
        yield Result("Load", "requests/s", [rate])
        yield Result("p99 across a swap on LMDB", "ms", p99[_SWAP], RELEASE, p99[RELEASE], at_most=1)
        rounds[_EXPORT] = [measure(TODAY, partial(execute, *export_command(bench.checkpoint(first), urls[TODAY])))]
    rows = [[case, *map(typical, zip(*rounds[case], strict=True))] for case in (_REST, _SWAP, _EXPORT)]
    yield Table(["Meanwhile", "p99, ms", "Slowest, ms"], rows)
