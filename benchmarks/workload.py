"""The tables that everyone is given. Any row can be computed from its number, so any answer can be checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray

from tests.support.bundles import Blocks, embedding_variable, write_bundle

MODEL = "bench"

Array = NDArray[Any]
Lookup = Callable[[Array], Array]  # From n keys to an [n, dim] array.

_BLOCK_ROWS = 1 << 15
_POOL_ROWS = 10_000  # Its square is the number of different vectors.
_random = np.random.default_rng()  # Not seeded: no lookup repeats an earlier one's keys.


class WrongAnswerError(Exception):
    pass


@dataclass(frozen=True)
class Workload:
    """One table."""

    rows: int
    dim: int = 64
    name: str = "embedding"
    shift: int = 0  # Tables that differ in this have the same keys and other vectors.

    @property
    def payload(self) -> int:
        """Bytes of keys and vectors."""
        return self.rows * (8 + 4 * self.dim)

    def keys(self, ids: Array) -> Array:
        """Distinct integers in no order."""
        mixed = ids.astype(np.uint64)
        for odd in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # Each step is one-to-one.
            mixed *= np.uint64(odd)
            mixed ^= mixed >> np.uint64(31)
        return mixed.view(np.int64)

    def vectors(self, ids: Array) -> Array:
        """Sums of two random rows: all different, and no more compressible than trained ones."""
        (first, second), numbers = _pools(self.dim), ids + self.shift
        return first[numbers % _POOL_ROWS] + second[numbers // _POOL_ROWS % _POOL_ROWS]

    def blocks(self, column: Callable[[Array], Array]) -> Iterator[Array]:
        """All the `keys` or `vectors`, in bounded memory."""
        for start in range(0, self.rows, _BLOCK_ROWS):
            yield column(np.arange(start, min(start + _BLOCK_ROWS, self.rows)))

    def whole(self, column: Callable[[Array], Array]) -> Array:
        return np.concatenate(list(self.blocks(column)))

    def draw(self, *shape: int) -> Array:
        return _random.integers(self.rows, size=shape)

    def check(self, ids: Array, vectors: Array, tolerance: float = 0) -> None:
        expected = self.vectors(ids)
        if vectors.shape != expected.shape or not (np.abs(vectors - expected) <= tolerance).all():
            raise WrongAnswerError(f"wrong vectors for the keys {self.keys(ids)[:3]}... of {self}")

    def check_sample(self, lookup: Lookup, tolerance: float = 0) -> None:
        ids = np.r_[0, self.rows - 1, self.draw(2000)]
        self.check(ids, lookup(self.keys(ids)), tolerance)

    def matrix(self) -> Blocks:
        return Blocks("float32", (self.rows, self.dim), self.blocks(self.vectors))


class StringKeyed(Workload):
    def keys(self, ids: Array) -> Array:
        """Strings of 21 characters."""
        return np.array([b"item-%016x" % number for number in super().keys(ids).view(np.uint64).tolist()], object)


class Dense(Workload):
    def keys(self, ids: Array) -> Array:
        return ids


def write_checkpoint(directory: Path, *tables: Workload) -> Path:
    """A DeepRec checkpoint, with its checksums."""
    tensors = {}
    for table in tables:
        keys = Blocks("int64", (table.rows,), table.blocks(table.keys))
        tensors |= embedding_variable(table.name, keys, table.matrix())
    write_bundle(directory / "model.ckpt-1", tensors)
    return directory


def write_mapped(workload: Workload, directory: Path) -> tuple[Path, list[str]]:
    """A checkpoint with the matrix, and the flags that give it its ids."""
    write_bundle(directory / "matrix" / "model.ckpt-1", {workload.name: workload.matrix()})
    if isinstance(workload, StringKeyed):
        with (ids := directory / "ids.txt").open("wb") as file:
            file.writelines(b"\n".join(keys) + b"\n" for keys in workload.blocks(workload.keys))
    else:
        np.save(ids := directory / "ids.npy", workload.whole(workload.keys))
    return directory / "matrix", ["--keys", f"{workload.name}={ids}"]


@cache
def _pools(dim: int) -> Array:
    return np.random.default_rng(0).standard_normal((2, _POOL_ROWS, dim), np.float32) / 10
