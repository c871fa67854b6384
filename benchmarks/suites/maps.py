"""Key maps: a matrix that `--keys` lays ids over.

Lookups through a map are timed as in the lookup suite, against a keyed table with the same keys and vectors.
"""

from collections.abc import Iterator
from functools import partial

from benchmarks.harness import Bench, execute, export_command
from benchmarks.lookups import BATCH, rates
from benchmarks.results import Result, Table, typical
from benchmarks.workload import write_mapped


def run(bench: Bench) -> Iterator[Result | Table]:
    workload, rows = bench.table(), []
    with bench.directory() as directory:
        source, flags = write_mapped(workload, directory)
        for backend, name in bench.backends.items():
            with bench.store(backend) as url:
                execute(*export_command(source, url, *flags))
                urls = {"map": url, "keyed": bench.exported(backend, workload)}
                rounds = bench.interleave({kind: partial(rates, urls[kind], bench.rows) for kind in urls})
            mapped, keyed = ([found[BATCH] for found in rounds[kind]] for kind in urls)
            yield Result(f"{BATCH} keys through a map, {name}", "keys/s", mapped, "keyed table", keyed, at_least=0.6)
            rows.append([name, typical(mapped), typical(keyed)])
    yield Table(["Store", "Through a key map, keys/s", "Keyed table, keys/s"], rows)
