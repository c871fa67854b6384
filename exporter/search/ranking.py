"""From candidates to the exact answer. They are scored as any lookup scores rows, until no other key can matter."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from kvexport.core.vectors import score
from kvexport.dtypes import Array
from kvexport.format.records import batches_of
from kvexport.search.candidates import Candidates, Sketches

_CANDIDATES_AT_ONCE = 1 << 20


class Best(NamedTuple):
    keys: Array  # Best first. Equal scores are in the order of their keys, and NaN comes last.
    scores: Array


@dataclass
class Ranking:
    read: Callable[[Array], tuple[Array, Array]]  # The table's lookup.
    queries: Array
    excluded: Sequence[Array]  # For each query, sorted.
    top: int
    cosine: bool
    narrow: bool  # Whether scores are float32.

    def among(self, keys: Array, rows: Array) -> list[Best]:
        return [
            self._best(number, keys, score(rows, query[None], self.cosine, self.narrow)[:, 0])
            for number, query in enumerate(self.queries)
        ]

    def of_all(self, sketches: Sketches, keys_in_table: int) -> list[Best]:
        answers: dict[int, Best] = {}
        stale = max(1, sketches.rows / max(keys_in_table, 1))
        depth = int((2 * self.top + 64 + max(map(len, self.excluded), default=0)) * stale)
        while waiting := [number for number in range(len(self.queries)) if number not in answers]:
            for numbers, candidates in self._candidates(sketches, np.array(waiting), depth):
                answers |= self._settled(numbers, candidates)
            depth *= 8
        return [answers[number] for number in range(len(self.queries))]

    def _candidates(self, sketches: Sketches, waiting: Array, depth: int) -> Iterator[tuple[Array, Candidates]]:
        is_zero = ~self.queries[waiting].any(axis=1)
        if is_zero.any():
            smallest = sketches.smallest(depth)
            yield from ((number, smallest) for number in waiting[is_zero, None])
        others, step = waiting[~is_zero], max(1, _CANDIDATES_AT_ONCE // depth)
        for numbers in (others[start : start + step] for start in range(0, len(others), step)):
            yield numbers, sketches.best(self.queries[numbers], self.cosine, depth)

    def _settled(self, numbers: Array, candidates: Candidates) -> dict[int, Best]:
        """The answers to those of the queries for which the candidates are enough."""
        keys, owners = candidates.keys, numbers[candidates.queries]
        scores, found = np.zeros(len(keys), np.float32 if self.narrow else np.float64), np.zeros(len(keys), bool)
        for some in batches_of(len(keys), self.queries[0].nbytes):
            rows, found[some] = self.read(keys[some])
            partners = self.queries[numbers if len(numbers) == 1 else owners[some]]
            scores[some] = score(rows, partners, self.cosine, self.narrow)[:, 0]
        order = np.flatnonzero(found)[owners[found].argsort()]
        groups = np.split(order, owners[order].searchsorted(numbers[1:]))
        with np.errstate(over="ignore"):
            ceilings = candidates.ceilings.astype(scores.dtype)  # A score is rounded so, and might then tie.
        settled = {}
        for number, ours, ceiling in zip(numbers.tolist(), groups, ceilings, strict=True):
            best = self._best(number, keys[ours], scores[ours])
            if candidates.is_all or (len(best.keys) == self.top and best.scores[-1] > ceiling):
                settled[number] = best
        return settled

    def _best(self, number: int, keys: Array, scores: Array) -> Best:
        keys, firsts = np.unique(keys, return_index=True)
        if len(excluded := self.excluded[number]):
            kept = excluded.take(excluded.searchsorted(keys), mode="clip") != keys
            keys, firsts = keys[kept], firsts[kept]
        order = (-scores[firsts]).argsort(kind="stable")[: self.top]
        return Best(keys[order], scores[firsts[order]])
