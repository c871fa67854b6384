"""p99 while another version goes live on a server with a memory tier, against the p99 before.

The server is on Redis, where a miss costs most, and takes 256-key requests at half of what wrk gets from it. The p99 is
that of three rounds' time from the promotion. "No cliff" is taken as at most twice. The version that goes live was
staged and has been loaded; or differs by a delta of 1%; or differs in every row, and comes without notice.
"""

import time
from collections.abc import Callable, Iterator
from functools import partial

import numpy as np

import kvexport
from benchmarks.harness import Bench, execute, export_command
from benchmarks.load import Traffic
from benchmarks.results import Result
from benchmarks.servers import metric, serving
from benchmarks.suites.cache import tenth_mb, warm_up, whole_mb
from benchmarks.workload import MODEL, TABLE, Workload
from kvexport.dtypes import Array
from tests.support.redis import wait_until


def run(bench: Bench) -> Iterator[Result]:
    first, changed = bench.workload, np.arange(0, bench.rows, 100)
    second = first.changing(np.arange(first.rows))
    third = second.changing(changed)
    versions = [first, second, third]
    with bench.store("redis") as url, kvexport.open_store(url) as store:
        for workload in (first, second):
            with bench.checkpoint(workload) as source:
                execute(*export_command(source, url))
        with store.writer(MODEL, base="live") as writer:
            writer.add_rows(TABLE, third.keys(changed), third.vectors(changed))

        def swap(draw: Callable[..., Array], cache_mb: int, old: int, new: int) -> tuple[float, float]:
            def promote() -> None:
                store.promote(MODEL, new)
                time.sleep(3 * bench.seconds)

            store.promote(MODEL, old)
            traffic = Traffic(versions[old - 1], draw=draw)
            with serving(url, cache_mb) as port:  # A new server, which holds only what it loads by itself.
                if new > old:
                    wait_until(lambda: metric(port, "cache_bytes") > 2 * first.payload, "both versions", timeout=300)
                p99 = partial(traffic.p99, port, warm_up(bench, traffic, port) / 2, versions=versions)
                before, after = p99(partial(time.sleep, 3 * bench.seconds)), p99(promote)
                versions[new - 1].check_sample(traffic.wire.lookup(port))
            return before, after

        whole = partial(swap, Workload.uniform, whole_mb(first))
        cases = {
            "whole table, staged": partial(whole, 1, 3),
            "whole table, a delta": partial(whole, 3, 2),
            "whole table, without notice": partial(whole, 3, 1),
            "a tenth of the table, Zipf keys, without notice": partial(swap, Workload.zipf, tenth_mb(first), 3, 1),
        }
        for case, samples in bench.interleave(cases).items():
            before, after = zip(*samples, strict=True)
            yield Result(f"p99 across a swap, {case}", "ms", after, "before it", before, at_most=2)
