"""What a row costs in each store, and how well an export foresees it in Redis. Each export runs once.

Space is the disk blocks under the store, or the growth of Redis's `used_memory`. The payload is an 8-byte key and the
vector: 4 bytes a number, or with int8 one byte a number and a 4-byte scale. The estimate is the one by which an export
refuses a Redis that is too small. The main table is also exported by the last release.
"""

import json
from collections.abc import Iterator

from benchmarks.harness import RELEASE, TODAY, Bench, check_export, execute, export_command, used_bytes
from benchmarks.results import Result, Table, figure

_INT8_ERROR = 0.005  # Values lie within 1 of zero, so this is a little over half a step.
_DISK = {"lmdb": 1.2, "rocksdb": 1.2}
_TARGETS = {  # By width, dtype and store.
    (16, "float32"): _DISK | {"redis": 1.3},
    (64, "float32"): _DISK | {"redis": 1.3},
    (64, "int8"): {"redis": 1.3},
    (768, "float32"): _DISK,
}
_NO_WORSE = 1.01  # Redis's own buffers come and go.


def run(bench: Bench) -> Iterator[Result | Table]:
    for backend, name in bench.backends.items():
        ours, theirs = (
            used_bytes(bench.exported(backend, bench.table(), side=side)) / 1e6 for side in (TODAY, RELEASE)
        )
        yield Result(f"Space of the main table, {name}", "MB", [ours], RELEASE, [theirs], at_most=_NO_WORSE)

    rows = []
    for (dim, dtype), targets in _TARGETS.items():
        workload, cells = bench.table(dim), []
        payload, tolerance = (8 + dim + 4, _INT8_ERROR) if dtype == "int8" else (8 + 4 * dim, 0)
        flags = ["--dtype", dtype] if dtype == "int8" else []
        for backend, name in bench.backends.items():
            with bench.store(backend) as url:
                empty = used_bytes(url)
                report = execute(*export_command(bench.checkpoint(workload), url, "--json", *flags))
                used = (used_bytes(url) - empty) / workload.rows
                check_export(workload, url, tolerance)
            case = f"{name}, width {dim}, {dtype}"
            yield Result(f"Space, {case}", "bytes/row", [used], "payload", [payload], at_most=targets.get(backend))
            if backend == "redis":
                estimate = json.loads(report)["estimated_bytes"] / workload.rows
                yield Result(f"Estimate, {case}", "bytes/row", [estimate], "used", [used], at_least=0.8, at_most=1.2)
            cells.append(figure(used))
        rows.append([f"{dim} {dtype}", f"{payload:,}", *cells])
    yield Table(["Vector", "Payload", *bench.backends.values()], rows)
