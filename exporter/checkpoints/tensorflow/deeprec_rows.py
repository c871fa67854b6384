"""The rows of a DeepRec table: what its parts hold, less what a delta replaces and the eviction options drop."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from typing import NamedTuple, Protocol

import numpy as np

from kvexport.checkpoints.arrays import SavedArray, as_keys, checker, selected, side_by_side
from kvexport.checkpoints.checkpoint import KeyedRows, Stream
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.tensorflow.bundle import Variable
from kvexport.dtypes import Array
from kvexport.errors import CheckpointError

FREQS, VERSIONS = "freqs", "versions"
NO_STEP = -1

_LACKS = {
    FREQS: "--min-freq needs each row's frequency, saved only with a filter or TF_RECORD_FREQ=1",
    VERSIONS: "--steps-to-live needs each row's last step, saved only with steps_to_live or TF_RECORD_VERSION=1",
}


class Batch(NamedTuple):
    rows: KeyedRows
    statistics: Mapping[str, Array]


class KeySet:
    """Integer keys, at 8 bytes each."""

    def __init__(self, blocks: Iterable[Array]) -> None:
        self._sorted = np.concatenate([np.zeros(0, np.int64), *blocks])
        self._sorted.sort()

    def holds(self, keys: Array) -> Array:
        found = np.zeros(len(keys), bool)
        if len(self._sorted):
            order = keys.argsort()  # Searching in order spares most cache misses.
            wanted = keys[order]
            found[order] = self._sorted.take(self._sorted.searchsorted(wanted), mode="clip") == wanted
        return found


@dataclass(frozen=True)
class Eviction:
    """DeepRec's admission and eviction policies, applied after the fact."""

    options: ReadOptions
    step: int

    def __bool__(self) -> bool:
        return bool(self.statistics) or self.options.l2_threshold is not None

    @property
    def statistics(self) -> list[str]:
        limits = {FREQS: self.options.min_freq, VERSIONS: self.options.steps_to_live}
        return [name for name, limit in limits.items() if limit is not None]

    def drops(self, batch: Batch) -> Array:
        options, drop = self.options, np.zeros(len(batch.rows.keys), bool)
        if options.min_freq is not None:
            drop |= batch.statistics[FREQS] < options.min_freq
        if options.steps_to_live is not None:
            versions = batch.statistics[VERSIONS]
            drop |= (versions != NO_STEP) & (versions < self.step - options.steps_to_live)
        if options.l2_threshold is not None:
            vectors = batch.rows.vectors.astype(np.float32, copy=False)
            drop |= np.einsum("ij,ij->i", vectors, vectors) / 2 < options.l2_threshold
        return drop


class ColdRows(Protocol):
    """Rows that a part keeps outside the bundle."""

    @property
    def rows(self) -> int: ...
    @property
    def statistics(self) -> Collection[str]: ...
    def batches(self) -> Iterator[Batch]: ...


@dataclass
class Shard:
    """One partition of a table, in a full checkpoint or in a delta."""

    keys: SavedArray
    values: SavedArray
    statistics: Mapping[str, SavedArray] = field(default_factory=dict)  # Only those that every row has.
    offsets: Variable | None = None  # Where each bucket of keys begins. Rows of lower tiers follow the last.
    scale: Array | None = None  # For each column of quantised values.
    cold: ColdRows | None = None

    @property
    def rows(self) -> int:
        return self.keys.rows + (self.cold.rows if self.cold else 0)

    def batches(self, start: int, stop: int, statistics: Sequence[str]) -> Iterator[Batch]:
        """Rows [start, stop). A shard with cold rows can only be read whole."""
        columns = [self.keys, self.values, *(self.statistics[name] for name in statistics)]
        for keys, values, *numbers in side_by_side(columns, start, min(stop, self.keys.rows)):
            vectors = values.reshape(len(values), -1)
            rows = KeyedRows(as_keys(keys), vectors if self.scale is None else vectors * self.scale)
            yield Batch(rows, dict(zip(statistics, numbers, strict=True)))
        if self.cold:
            yield from self.cold.batches()

    def stale(self, keys: Array, position: int) -> Array:
        """Which of the rows from `position` on have a newer copy in a higher tier."""
        lower = np.arange(position, position + len(keys)) >= self._upper_rows
        return lower & self._upper_keys.holds(keys) if lower.any() else lower

    @cached_property
    def _upper_rows(self) -> int:
        rows = self.keys.rows
        return min(max(0, int(self.offsets.load()[-1])), rows) if self.offsets else rows

    @cached_property
    def _upper_keys(self) -> KeySet:
        return KeySet(as_keys(keys) for [keys] in side_by_side([self.keys], 0, self._upper_rows))


@dataclass
class TableRows:
    name: str
    shards: Sequence[Shard]
    updates: Sequence[Shard]  # From a delta.
    eviction: Eviction
    dropped_rows: dict[str, int]
    primary: TableRows | None = None  # For an optimizer slot, which loses the keys that its variable loses.

    def streams(self, shards: Sequence[Shard]) -> list[Stream[KeyedRows]]:
        used = self.eviction.statistics
        return [
            Stream(
                rows=shard.rows,
                read=partial(self._read, shard, 0, shard.rows),
                read_range=None if shard.cold else partial(self._read, shard),
                check=checker(shard.keys, shard.values, *filter(None, map(shard.statistics.get, used))),
                keep="first",  # Tiers are saved from the fastest down, and the fastest has the newest copy.
                in_file=shard.values.in_file(shard.keys) if self._is_unaltered(shard) else None,
            )
            for shard in shards
        ]

    def _is_unaltered(self, shard: Shard) -> bool:
        return not (self.updates or self.eviction or shard.cold) and shard.scale is None

    def _read(self, shard: Shard, start: int, stop: int) -> Iterator[KeyedRows]:
        for rows, current, dropped in self._judged(shard, start, stop):
            if self.eviction:
                self.dropped_rows[self.name] = self.dropped_rows.get(self.name, 0) + int(dropped.sum())
            yield from selected(rows, current & ~dropped)

    def _judged(self, shard: Shard, start: int, stop: int) -> Iterator[tuple[KeyedRows, Array, Array]]:
        """Blocks, with masks of the rows that nothing newer replaces, and of those among them that are dropped."""
        is_update = any(shard is update for update in self.updates)
        for batch in shard.batches(start, stop, [] if self.primary else self._required_statistics(shard)):
            keys = batch.rows.keys
            current = np.ones(len(keys), bool) if is_update else ~self._updated_keys.holds(keys)
            dropped = np.zeros(len(keys), bool)
            if self.eviction:
                current &= ~shard.stale(keys, start)  # Or a dropped row's stale copy would take its place.
                batch = _without_zero_versions(batch) if is_update else batch
                dropped = self.primary._dropped_keys.holds(keys) if self.primary else self.eviction.drops(batch)
            yield batch.rows, current, current & dropped
            start += len(keys)

    def _required_statistics(self, shard: Shard) -> list[str]:
        """Refused on reading rather than on opening, so that the table can be left out with --exclude."""
        lacks = [
            _LACKS[name]
            for name in self.eviction.statistics
            if name not in shard.statistics or (shard.cold and name not in shard.cold.statistics)
        ]
        if self.eviction.options.l2_threshold is not None and shard.values.dtype == np.int8 and shard.scale is None:
            lacks.append("--l2-threshold needs the scale of its int8 values")
        if lacks and shard.rows:
            raise CheckpointError(
                f"{shard.keys.file}: table {self.name!r} lacks a statistic: {lacks[0]}. "
                "Drop the option, or leave the table out with --exclude"
            )
        return [] if lacks else self.eviction.statistics

    @cached_property
    def _updated_keys(self) -> KeySet:
        return KeySet(as_keys(keys) for shard in self.updates for keys in shard.keys.all_blocks())

    @cached_property
    def _dropped_keys(self) -> KeySet:
        shards = (*self.shards, *self.updates)
        return KeySet(rows.keys[dropped] for shard in shards for rows, _, dropped in self._judged(shard, 0, shard.rows))


def _without_zero_versions(update: Batch) -> Batch:
    """Older releases write step 0 for every row of a delta, although each was just updated."""
    if (versions := update.statistics.get(VERSIONS)) is None:
        return update
    return Batch(update.rows, {**update.statistics, VERSIONS: np.where(versions, versions, NO_STEP)})
