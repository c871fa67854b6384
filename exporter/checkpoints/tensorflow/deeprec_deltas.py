"""DeepRec's incremental checkpoints: which goes with which full one, and their rows of ordinary variables.

Each holds all that changed since the last full checkpoint, so only the newest matters.
"""

from collections.abc import Iterator
from dataclasses import replace
from functools import cached_property

import numpy as np

from kvexport.checkpoints.arrays import SavedArray
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.tensorflow.bundle import Bundle, Part, Variable
from kvexport.checkpoints.tensorflow.contents import Contents
from kvexport.checkpoints.tensorflow.locate import prefixes_in, stated_prefix, step_of, suffixed
from kvexport.checkpoints.tensorflow.names import split_part
from kvexport.dtypes import Array
from kvexport.errors import CheckpointError, UnreachableError
from kvexport.findings import Finding, hold

DELTA_DIRECTORY = ".incremental_checkpoint"
DELTA = "-sparse_incr_"
SAMPLE_KEYS = 1024


def newest_delta(full: Location) -> Location | None:
    """The last one saved after this full checkpoint and before the next, whether or not that is complete."""
    deltas = _by_step([p for p in prefixes_in(full.parent / DELTA_DIRECTORY) if suffixed(p, ".index").is_file()])
    if not deltas:
        return None
    step = step_of(full)
    if step is None:
        raise CheckpointError(
            f"{full} has no step in its name, so nothing tells whether the checkpoints in {DELTA_DIRECTORY} follow "
            "it. Pass this prefix to export it alone"
        )
    following = min((later for later in _full_checkpoints(full.parent) if later > step), default=max(deltas))
    fitting = [later for later in deltas if step < later <= following]
    return deltas[max(fitting)] if fitting else None


def base_of(delta: Location) -> Location:
    directory, step = delta.parent.parent, step_of(delta) or 0
    earlier = {number: prefix for number, prefix in _full_checkpoints(directory).items() if number < step}
    if not earlier:
        raise CheckpointError(f"{delta} holds only changes, and {directory} has no full checkpoint before step {step}")
    return earlier[max(earlier)]


def lost_changes(full: Location, delta: Bundle) -> Iterator[Finding]:
    """A hold if a sample of the keys of the delta before this one shows that it does not repeat them."""
    steps = range((step_of(full) or 0) + 1, step_of(delta.prefix) or 0)
    earlier = [prefix for prefix in prefixes_in(delta.prefix.parent) if (step_of(prefix) or 0) in steps]
    try:
        for name, keys in Bundle(earlier[-1]).variables.items() if earlier else ():
            if not (name.endswith(f"{DELTA}keys") and keys.rows):
                continue
            lacking = next(keys.blocks(0, keys.rows, SAMPLE_KEYS))
            for block in delta.variables[name].all_blocks() if name in delta.variables else ():
                lacking = np.setdiff1d(lacking, block)
            if len(lacking):
                yield hold(
                    f"{delta.prefix} lacks changes that {earlier[-1].name} holds, as when a job runs "
                    f"CollectSparseIndices, so some rows are stale. Export a full checkpoint, such as {full}"
                )
                return
    except UnreachableError:
        raise
    except CheckpointError:
        return  # The result does not depend on that one, and the job may be removing it.


def patch_variables(contents: Contents, delta: Location) -> set[str]:
    """Lay a delta's rows of ordinary variables over them, and return their names. Tables take theirs first."""
    patched = set()
    for stem in sorted({*contents.stems(f"{DELTA}keys"), *contents.stems(f"{DELTA}values")}):
        rows, values = contents.take(f"{stem}{DELTA}keys"), contents.take(f"{stem}{DELTA}values")
        name, number = (stem, None) if stem in contents.variables else split_part(stem)
        variable = contents.variables.get(name)
        parts, at = list(variable.parts) if variable else [], number or 0
        if variable and number is None:
            parts = [Part((0,) * len(variable.shape), variable)]
        if not variable or at >= len(parts) or not _fits(parts[at].array, rows, values):
            raise CheckpointError(
                f"{delta}: its rows of {stem!r} fit no variable of {contents.prefix.name}, so it belongs to another "
                "run. Pass the full checkpoint's prefix to export that alone"
            )
        if rows.rows and 0 not in variable.shape:
            parts[at] = Part(parts[at].start, _Patched(parts[at].array, rows, values))
            contents.variables[name] = replace(variable, parts=parts)
            patched.add(name)
    return patched


class _Patched(SavedArray):
    """An array with some of its rows replaced. Row numbers past its end are ignored, as DeepRec does."""

    def __init__(self, base: SavedArray, row_numbers: Variable, values: Variable) -> None:
        self.base, self.row_numbers, self.values = base, row_numbers, values
        self.name, self.file, self.dtype, self.shape = base.name, base.file, base.dtype, base.shape

    def blocks(self, start: int, stop: int, step: int) -> Iterator[Array]:
        for stored in self.base.blocks(start, stop, step):
            block, numbers = stored.copy(), self._numbers
            hits = np.flatnonzero((numbers >= start) & (numbers < start + len(block)))
            for run in np.split(hits, np.flatnonzero(np.diff(hits // step)) + 1) if len(hits) else ():
                [rows] = self.values.blocks(int(run[0]), int(run[-1]) + 1, step)
                block[numbers[run] - start] = rows[run - run[0]].reshape(-1, *self.shape[1:])
            yield block
            start += len(block)

    @cached_property
    def _numbers(self) -> Array:
        self.values.check()  # They are read in pieces from here on.
        return self.row_numbers.load().astype(np.int64)


def _fits(base: SavedArray, rows: Variable, values: Variable) -> bool:
    numbered = rows.dtype.kind == "i" and len(rows.shape) == 1 and bool(base.shape and values.shape)
    return numbered and (values.dtype, values.rows, values.width) == (base.dtype, rows.rows, base.width)


def _full_checkpoints(directory: Location) -> dict[int, Location]:
    """One that the state file names counts even if it is gone, since later deltas stand on it."""
    stated = stated_prefix(directory)
    return _by_step([*prefixes_in(directory), *([stated] if stated else [])])


def _by_step(prefixes: list[Location]) -> dict[int, Location]:
    return {step: prefix for prefix in prefixes if (step := step_of(prefix)) is not None}
