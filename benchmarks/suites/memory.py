"""Peak memory of an export to LMDB, from each family of formats, run once.

It is the largest sum of RSS over the export's processes, sampled every 20 ms. A page that they share counts once for
each, so this is more than PSS. Files come from the format's own library or a simple generator, and 2,000 random rows
are read back. `--rows 20000000` runs every format at the scale suite's size.
"""

from collections.abc import Iterator

from benchmarks.formats import formats
from benchmarks.harness import Bench, watched_export
from benchmarks.results import Result


def run(bench: Bench) -> Iterator[Result]:
    for name, workload, write in formats(bench.workload):
        with bench.directory() as directory, bench.store("lmdb") as url:
            seconds, peak = watched_export(workload, write(workload, directory), url)
        yield Result(f"Peak memory, {name}", "MiB", [peak], at_most=512)
        yield Result(f"Export, {name}", "rows/s", [workload.rows / seconds])
