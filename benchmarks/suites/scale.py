"""Peak memory of exports: the main table on each store, against the last release, and then larger tables on LMDB.

Memory is the largest sum of RSS over the export's processes. Each export runs once. The larger tables have width 2: one
has 25 times the main table's rows, and its time a row is judged against one with as many. Two key maps have 5 times
its rows: of int64 ids in a .npy file, and of strings of 21 characters, one a line.
"""

from collections.abc import Iterator

from benchmarks.harness import RELEASE, TODAY, Bench, watched_export
from benchmarks.results import Result, Table, figure
from benchmarks.workload import StringKeyed, Workload, write_checkpoint, write_mapped

_MOST_MIB = 512


def run(bench: Bench) -> Iterator[Result | Table]:
    main, rows = bench.table(), []
    for backend, name in bench.backends.items():
        (_, ours), (_, theirs) = (
            watched_export(bench, main, bench.checkpoint(main), backend=backend, side=side) for side in (TODAY, RELEASE)
        )
        yield Result(f"Peak memory, the main table to {name}", "MiB", [ours], RELEASE, [theirs], at_most=1)
        rows.append([f"{main.rows:,} rows of width {main.dim}, to {name}", figure(ours)])

    small, large = Workload(bench.rows, 2), Workload(25 * bench.rows, 2)
    small_rate, _ = watched_export(bench, small, bench.checkpoint(small))
    with bench.directory() as directory:
        found = {f"{large.rows:,} rows of width 2": watched_export(bench, large, write_checkpoint(directory, large))}
    ((large_rate, _),) = found.values()
    against = f"{small.rows:,} rows", [1e6 / small_rate]
    yield Result(f"Time a row, {large.rows:,} rows", "µs", [1e6 / large_rate], *against, at_most=1.3)

    for kind, mapped in (("int64", Workload(5 * bench.rows, 2)), ("string", StringKeyed(5 * bench.rows, 2))):
        with bench.directory() as directory:
            source, flags = write_mapped(mapped, directory)
            found[f"A key map of {mapped.rows:,} {kind} ids"] = watched_export(bench, mapped, source, *flags)
    for case, (_, peak) in found.items():
        yield Result(f"Peak memory: {case}", "MiB", [peak], at_most=_MOST_MIB)
        rows.append([case, figure(peak)])
    yield Table(["Table", "Peak memory, MiB"], rows)
