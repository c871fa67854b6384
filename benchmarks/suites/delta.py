"""Lookups under six deltas and then eight commits of a stream, each of another random 1% of the main table's rows.

The first delta's space is the store's growth, measured as in the space suite. Lookups of 512 keys in the last version
are timed against those in the first, in one process and otherwise as in the lookup suite.
"""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import partial

import numpy as np

import kvexport
from benchmarks.harness import Bench, execute, export_command, used_bytes
from benchmarks.lookups import BATCH, rate
from benchmarks.results import Result, Table, figure
from benchmarks.workload import MODEL, Array, Workload

_DELTAS, _COMMITS = 6, 8
_RUN = "run"


@dataclass(frozen=True)
class _Edited(Workload):
    edits: Array = field(kw_only=True)  # How often each row has been changed.

    def vectors(self, ids: Array) -> Array:
        return super().vectors(ids) + self.edits[ids, None]

    def edit(self, random: np.random.Generator) -> tuple[str, Array, Array]:
        """Changes 1% of the rows, and gives the arguments of `add_rows` for them."""
        ids = random.choice(self.rows, self.rows // 100, replace=False)
        self.edits[ids] += 1
        return self.name, self.keys(ids), self.vectors(ids)


def run(bench: Bench) -> Iterator[Result | Table]:
    first, random, rows = bench.table(), np.random.default_rng(0), []
    for backend, name in bench.backends.items():
        last = _Edited(bench.rows, edits=np.zeros(bench.rows, np.uint8))
        with bench.store(backend) as url, kvexport.open_store(url) as store:
            sizes = [used_bytes(url)]
            execute(*export_command(bench.checkpoint(first), url, "--run", _RUN, "--step", 0))
            plain = store.snapshot(MODEL)
            for _ in range(_DELTAS):
                sizes.append(used_bytes(url))
                with store.writer(MODEL, base="live", keep=_DELTAS + _COMMITS + 1) as writer:
                    writer.add_rows(*last.edit(random))
            with store.stream(MODEL, _RUN, interval=60) as stream:
                for step in range(1, _COMMITS + 1):
                    stream.add_rows(*last.edit(random), step=step)
                    stream.flush()
            contenders = {
                "first": partial(_rate, first, plain),
                "last": partial(_rate, last, store.snapshot(MODEL)),
            }
            for contender in contenders.values():
                contender()  # Warms up.
            rates = bench.interleave(contenders)
        full, delta = (np.diff(sizes)[:2] / 1e6).tolist()
        space = Result(f"Space of a 1% delta, {name}", "MB", [delta], "full version", [full], at_most=0.03)
        measure = f"{BATCH} keys from {name} under {_DELTAS} deltas and {_COMMITS} commits"
        speed = Result(measure, "keys/s", rates["last"], "full version", rates["first"], at_least=0.7)
        yield from (space, speed)
        rows.append([name, f"{figure(100 * space.value)}%", f"{figure(100 * speed.value)}%"])
    yield Table(["Store", "Space of one delta", "Lookup rate under all"], rows)


def _rate(workload: Workload, snapshot: kvexport.Snapshot) -> float:
    return rate(workload, lambda keys: snapshot.lookup(workload.name, keys).vectors)
