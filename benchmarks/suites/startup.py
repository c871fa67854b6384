"""`kvexport --help` against `python -c "import numpy"`: whole processes, each the best of five in a round."""

import sys
from collections.abc import Iterator
from functools import partial

from benchmarks.harness import KVEXPORT, Bench, Word, execute, timed
from benchmarks.results import Result


def run(bench: Bench) -> Iterator[Result]:
    ours, numpy = (
        partial(_milliseconds, KVEXPORT, "--help"),
        partial(_milliseconds, sys.executable, "-c", "import numpy"),
    )
    times = bench.interleave({"ours": ours, "numpy": numpy})
    yield Result("kvexport --help", "ms", times["ours"], "import numpy", times["numpy"], at_most=2)


def _milliseconds(*command: Word) -> float:
    return 1000 * min(timed(execute, *command) for _ in range(5))
