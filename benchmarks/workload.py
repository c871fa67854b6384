"""The table that everyone is given. Any row can be computed from its number, so any answer can be checked."""

from __future__ import annotations

from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Literal

import numpy as np

from kvexport.dtypes import Array
from tests.support.bundles import Blocks, embedding_variable, write_bundle

MODEL = "bench"
TABLE = "embedding"

Lookup = Callable[[Array], Array]  # From n keys to an [n, dim] array.

_BLOCK_ROWS = 1 << 15
_POOL_ROWS = 1 << 13
_random = np.random.default_rng()  # Not seeded: no lookup repeats an earlier one's keys.


class WrongAnswerError(Exception):
    pass


@dataclass(frozen=True)
class Workload:
    rows: int
    dim: int = 64
    kind: Literal["int64", "string", "dense"] = "int64"
    edits: Array | None = None  # How often each row has been changed.

    def __str__(self) -> str:
        return {"int64": f"width {self.dim}", "string": "string keys", "dense": "dense matrix"}[self.kind]

    @property
    def payload(self) -> int:
        """Bytes of keys and vectors."""
        return self.rows * (encoded(self.keys(np.arange(1))).itemsize + 4 * self.dim)

    def at_width(self, dim: int) -> Workload:
        """Wider rows come in smaller numbers, which keeps the table's size."""
        return replace(self, dim=dim, rows=min(self.rows, self.rows * self.dim // dim))

    def variants(self) -> list[Workload]:
        return [self.at_width(16), self.at_width(768), replace(self, kind="string"), replace(self, kind="dense")]

    def changing(self, ids: Array) -> Workload:
        edits = np.zeros(self.rows, np.uint8) if self.edits is None else self.edits.copy()
        edits[ids] += 1
        return replace(self, edits=edits)

    def keys(self, ids: Array) -> Array:
        """Row numbers, or distinct integers in no order, or those as strings of 21 characters."""
        if self.kind == "dense":
            return ids
        mixed = ids.astype(np.uint64)
        for odd in (0x9E3779B97F4A7C15, 0xBF58476D1CE4E5B9, 0x94D049BB133111EB):  # Each step is one-to-one.
            mixed *= np.uint64(odd)
            mixed ^= mixed >> np.uint64(31)
        if self.kind == "string":
            return np.array([f"item-{number:016x}" for number in mixed.tolist()], object)
        return mixed.view(np.int64)

    def vectors(self, ids: Array) -> Array:
        """Sums of two random rows: all different, and no more compressible than trained ones."""
        first, second = self._pools
        vectors: Array = first[ids % _POOL_ROWS] + second[ids // _POOL_ROWS % _POOL_ROWS]
        return vectors if self.edits is None else vectors + self.edits[ids, None]

    def blocks(self, column: Callable[[Array], Array]) -> Iterator[Array]:
        """All the `keys` or `vectors`, in bounded memory."""
        for start in range(0, self.rows, _BLOCK_ROWS):
            yield column(np.arange(start, min(start + _BLOCK_ROWS, self.rows)))

    def whole(self, column: Callable[[Array], Array]) -> Array:
        return np.concatenate(list(self.blocks(column)))

    def uniform(self, *shape: int) -> Array:
        return _random.integers(self.rows, size=shape)

    def zipf(self, *shape: int) -> Array:
        """Row r is asked for in proportion to 1 / (r + 1)."""
        return self._zipf_sums.searchsorted(_random.uniform(0, self._zipf_sums[-1], shape))

    def check(self, ids: Array, vectors: Array, tolerance: float = 0) -> None:
        expected = self.vectors(ids)
        if vectors.shape != expected.shape or not (np.abs(vectors - expected) <= tolerance).all():
            raise WrongAnswerError(f"wrong vectors for the keys {self.keys(ids)[:3]}... ({self})")

    def check_sample(self, lookup: Lookup, tolerance: float = 0) -> None:
        ids = np.r_[0, self.rows - 1, self.uniform(2000)]
        self.check(ids, lookup(self.keys(ids)), tolerance)

    def write(self, directory: Path) -> Path:
        """A TensorFlow checkpoint with its checksums: a DeepRec EmbeddingVariable, a hash table or a plain variable."""
        values = Blocks("float32", (self.rows, self.dim), self.blocks(self.vectors))
        tensors: dict[str, Blocks | Array]
        if self.kind == "dense":
            tensors = {TABLE: values}
        elif self.kind == "string":
            tensors = {f"{TABLE}-keys": self.whole(self.keys).astype("S").astype(object), f"{TABLE}-values": values}
        else:
            tensors = embedding_variable(TABLE, Blocks("int64", (self.rows,), self.blocks(self.keys)), values)
        write_bundle(directory / "model.ckpt-1", tensors)
        return directory

    @cached_property
    def _pools(self) -> Array:
        return np.random.default_rng(0).standard_normal((2, _POOL_ROWS, self.dim), np.float32) / 10

    @cached_property
    def _zipf_sums(self) -> Array:
        return np.cumsum(1 / np.arange(1, self.rows + 1))


def encoded(keys: Array) -> Array:
    """Keys as the peers store them: big-endian integers, or text. `tolist()` gives bytes."""
    plain = keys.astype("S" if keys.dtype == object else ">i8")
    return plain.view(f"V{plain.itemsize}")
