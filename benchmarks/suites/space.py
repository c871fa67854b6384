"""What a row costs in each store, and how well an export foresees it. Each export runs once.

Space is the disk blocks under the store, or the growth of Redis's `used_memory`. The payload is an 8-byte key and the
float32 vector, also for int8. Tables wider than 64 have fewer rows, so the same size. The estimate is the one by which
an export refuses a Redis that is too small. Time a row, for sizing, is that of the whole process at width 64.
"""

import json
from collections.abc import Iterator
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

from benchmarks.harness import BACKENDS, Bench, check_export, execute, export_command, page_in, used_bytes
from benchmarks.results import Result
from benchmarks.workload import Workload

_WIDTHS = (16, 32, 64, 128, 256, 768)
_INT8_ERROR = 0.005  # Values lie within 1 of zero, so this is a little over half a step.


class Cost(NamedTuple):
    seconds: float
    nbytes: int
    estimate: int


def run(bench: Bench) -> Iterator[Result]:
    for workload in map(bench.workload.at_width, _WIDTHS):
        with bench.checkpoint(workload) as source:
            for dtype in ("float32", "int8") if workload.dim == 64 else ("float32",):
                for backend in BACKENDS:
                    yield from _measure(bench, workload, source, backend, dtype)


def export_cost(source: Path, url: str, *flags: str) -> Cost:
    page_in(source)
    before, started = used_bytes(url), perf_counter()
    report = json.loads(execute(*export_command(source, url, "--json", *flags)))
    return Cost(perf_counter() - started, used_bytes(url) - before, report["estimated_bytes"])


def estimate_result(case: str, cost: Cost) -> Result:
    estimate, growth = [cost.estimate / 1e6], [cost.nbytes / 1e6]
    return Result(f"Estimate, {case}", "MB", estimate, "real growth", growth, at_least=0.8, at_most=1.2)


def _measure(bench: Bench, workload: Workload, source: Path, backend: str, dtype: str) -> Iterator[Result]:
    with bench.store(backend) as url:
        cost = export_cost(source, url, *(("--dtype", dtype) if dtype == "int8" else ()))
        check_export(workload, url, _INT8_ERROR if dtype == "int8" else 0)
    case, rows = f"{BACKENDS[backend]}, {workload}, {dtype}", workload.rows
    if backend == "redis":
        limit = {(64, "float32"): 1.5, (64, "int8"): 0.55}.get((workload.dim, dtype))
        yield estimate_result(case, cost)
    else:
        limit = 1.2 if workload.dim <= 128 and dtype == "float32" else None
    yield Result(
        f"Space, {case}", "bytes/row", [cost.nbytes / rows], "payload", [workload.payload / rows], at_most=limit
    )
    if workload.dim == 64:
        yield Result(f"Export time, {case}", "µs/row", [1e6 * cost.seconds / rows])
