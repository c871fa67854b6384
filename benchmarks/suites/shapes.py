"""The export suite's method on other tables: widths 16 and 768, string keys, and a dense matrix.

The table of width 768 has a twelfth of the rows, so the same size. The per-row script runs once.
"""

from collections.abc import Iterator

from benchmarks.harness import Bench
from benchmarks.results import Result
from benchmarks.suites.export import compare


def run(bench: Bench) -> Iterator[Result]:
    for workload in bench.workload.variants():
        yield from compare(bench, workload, main=False)
