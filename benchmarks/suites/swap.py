"""p99 while another version goes live on a server with a memory tier, against the p99 before.

The server is on Redis, where a miss costs most, and takes 256-key requests at half of what wrk gets from it. The p99 is
that of three rounds' time from the promotion, or until the new version answers. "No cliff" is taken as at most twice.
The new version was staged and has been loaded; or differs by a delta of 1%; or differs in every row, without notice.
"""

import json
import time
from collections.abc import Callable, Iterator
from contextlib import closing
from functools import partial
from http.client import HTTPConnection

import numpy as np

import kvexport
from benchmarks.harness import Bench, execute, export_command
from benchmarks.load import Traffic
from benchmarks.results import Result
from benchmarks.servers import metric, serving
from benchmarks.suites.cache import tenth_mb, warm_up, whole_mb
from benchmarks.workload import MODEL, TABLE, Workload
from kvexport.dtypes import Array
from tests.support.redis import HOST, wait_until


def run(bench: Bench) -> Iterator[Result]:
    first, changed = bench.workload, np.arange(0, bench.rows, 100)
    second = first.changing(np.arange(first.rows))
    third = first.changing(changed)
    versions = [first, second, third]
    with bench.store("redis") as url, kvexport.open_store(url) as store:
        for workload, stage in ((first, []), (second, ["--stage"])):
            with bench.checkpoint(workload) as source:
                execute(*export_command(source, url, *stage))
        with store.writer(MODEL, base="live") as writer:
            writer.add_rows(TABLE, third.keys(changed), third.vectors(changed))

        def swap(draw: Callable[..., Array], cache_mb: int, old: int, new: int, *flags: str) -> tuple[float, float]:
            def promote() -> None:
                store.promote(MODEL, new)
                time.sleep(3 * bench.seconds)
                while _served_version(port) != new:
                    time.sleep(0.5)

            store.promote(MODEL, old)
            traffic = Traffic(versions[old - 1], draw=draw)
            with serving(url, cache_mb, *flags) as port:  # A new server holds only what it loads by itself.
                if new == len(versions):
                    wait_until(lambda: metric(port, "cache_bytes") > 2 * first.payload, "both versions", timeout=300)
                p99 = partial(traffic.p99, port, warm_up(bench, traffic, port) / 2, versions=versions)
                before, after = p99(partial(time.sleep, 3 * bench.seconds)), p99(promote)
                versions[new - 1].check_sample(traffic.wire.lookup(port))
            return before, after

        whole = partial(swap, Workload.uniform, whole_mb(first))
        cases = {
            "whole table, staged": partial(whole, 2, 3),
            "whole table, a delta": partial(whole, 3, 1),
            "whole table, without notice": partial(whole, 3, 2),
            "whole table, without notice, --warm-up": partial(whole, 1, 2, "--warm-up", "60"),
            "a tenth of the table, Zipf keys, without notice": partial(swap, Workload.zipf, tenth_mb(first), 3, 2),
        }
        for case, samples in bench.interleave(cases).items():
            before, after = zip(*samples, strict=True)
            yield Result(f"p99 across a swap, {case}", "ms", after, "before it", before, at_most=2)


def _served_version(port: int) -> int:
    with closing(HTTPConnection(HOST, port)) as connection:  # Making an httpx client would stall the load's threads.
        connection.request("GET", f"/v1/models/{MODEL}/tables/{TABLE}?key=0")
        return int(json.load(connection.getresponse())["version"])
