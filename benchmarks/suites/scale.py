"""Peak memory and time a row, with ten times the rows, on each backend.

Memory is measured as in the memory suite, without the Redis server's. "The same" is taken as within a tenth. The large
export runs once; at 20M rows it needs about 17 GB of disk, and 8 GB of memory for Redis.
"""

from collections.abc import Iterator
from functools import partial
from pathlib import Path

from benchmarks.harness import BACKENDS, Bench, watched_export
from benchmarks.results import Result
from benchmarks.workload import Workload


def run(bench: Bench) -> Iterator[Result]:
    small, large = bench.workload, Workload(10 * bench.rows)
    with bench.checkpoint(small) as small_source, bench.checkpoint(large) as large_source:
        for backend, name in BACKENDS.items():
            contenders = {
                "small": partial(_costs, bench, small, small_source, backend),
                "large": partial(_costs, bench, large, large_source, backend),
            }
            costs = bench.interleave(contenders, once=["large"])
            times, peaks = zip(*costs["large"], strict=True)
            small_times, small_peaks = zip(*costs["small"], strict=True)
            case, against = f"{name}, {large.rows:,} rows", f"{small.rows:,} rows"
            yield Result(f"Peak memory, {name}, {against}", "MiB", small_peaks, at_most=512)
            yield Result(f"Peak memory, {case}", "MiB", peaks, at_most=512)
            yield Result(f"Growth of peak memory, {case}", "MiB", peaks, against, small_peaks, at_most=1.1)
            yield Result(f"Time a row, {case}", "µs", times, against, small_times, at_most=1.3)


def _costs(bench: Bench, workload: Workload, source: Path, backend: str) -> tuple[float, float]:
    with bench.store(backend) as url:
        seconds, peak = watched_export(workload, source, url)
    return 1e6 * seconds / workload.rows, peak
