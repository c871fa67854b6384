"""The keys of a table that could score highest, from the sketches of its runs."""

from __future__ import annotations

from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvexport.core import rounded
from kvexport.dtypes import Array, DType
from kvexport.search.sketches import IdSketch, RowSketch


class Candidates(NamedTuple):
    """A key may come twice for a query, or no longer be in the table."""

    keys: Array
    queries: Array  # Which query each key is for.
    ceilings: Array  # For each query, no key that is left out scores more than this.
    is_all: bool  # No key is left out.


@dataclass
class Sketches:
    key_dtype: DType
    by_key: Sequence[RowSketch]
    by_number: Sequence[RowSketch] = ()  # A matrix whose rows the next field gives ids.
    ids: Sequence[IdSketch] = ()

    @property
    def rows(self) -> int:
        return sum(sketch.rounded.count for sketch in (*self.by_key, *self.by_number))

    def best(self, queries: Array, cosine: bool, depth: int) -> Candidates:
        rows = self.rows
        runs = [sketch.rounded for sketch in (*self.by_key, *self.by_number)]
        places, ceilings = rounded.candidates(runs, queries, cosine, max(1, min(depth, rows)))
        nothing = np.zeros(0, self.key_dtype), np.zeros(0, np.intp)
        keys, at = map(np.concatenate, zip(nothing, *self._keys_at(places.ravel()), strict=True))
        return Candidates(keys, at // places.shape[1], ceilings, depth >= rows)

    def smallest(self, depth: int) -> Candidates:
        """For one query of zeros. All rows tie, so the order of their keys decides."""
        listed = [*(sketch.keys for sketch in self.by_key), *(sketch.keys for sketch in self.ids)]
        lists = [some.smallest(depth + 1) for some in listed]
        keys = np.unique(np.concatenate([np.zeros(0, self.key_dtype), *lists]))
        return Candidates(keys[:depth], np.zeros(len(keys[:depth]), np.intp), np.array([-np.inf]), len(keys) <= depth)

    def _keys_at(self, places: Array) -> Iterator[tuple[Array, Array]]:
        """Keys, and which of the places each is from."""
        sketches, order = [*self.by_key, *self.by_number], places.argsort()
        starts = np.cumsum([0, *(sketch.rounded.count for sketch in sketches)])
        edges, numbered = places[order].searchsorted(starts).tolist(), []
        for number, sketch in enumerate(sketches):
            if len(at := order[edges[number] : edges[number + 1]]):
                found = sketch.keys.take(places[at] - starts[number]), at
                if number < len(self.by_key):
                    yield found
                else:
                    numbered.append(found)
        if numbered:
            rows, at = map(np.concatenate, zip(*numbered, strict=True))
            for ids, named in (sketch.ids_of(rows) for sketch in self.ids):
                yield ids, at[named]
