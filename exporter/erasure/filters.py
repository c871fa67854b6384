"""The row filter. It drops the records of a keyed entry, and blanks the rows of a matrix."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from kvexport.dtypes import Array
from kvexport.erasure.hashes import ErasedKeys
from kvexport.format.codes import find, key_codes, record_numbers
from kvexport.format.form import Form
from kvexport.format.manifest import Entry
from kvexport.format.records import Records, batches_of
from kvexport.format.totals import Totals

NO_ROWS = np.zeros(0, np.int64)


@dataclass(frozen=True)
class Drop:
    """Deletions go too, since their codes would give the keys away."""

    erased: tuple[ErasedKeys, ...]

    @property
    def keys(self) -> frozenset[bytes]:
        """It is the same for tables that lose the same keys."""
        return frozenset(keys.texts for keys in self.erased)

    def has(self, codes: Array) -> Array:
        found: Array = np.logical_or.reduce([keys.has(codes) for keys in self.erased])
        return found

    def rows_below(self, count: int) -> Array:
        """The erased keys that are row numbers of a matrix with that many rows."""
        batches = (np.arange(batch.start, batch.stop) for batch in batches_of(count, 8))
        return np.concatenate([NO_ROWS, *(rows[self.has(key_codes(rows))] for rows in batches)])

    def pick(self, records: Records, form: Form) -> Array:
        return self.has(records.codes)

    def apply(self, records: Records, form: Form) -> Records:
        erased = self.has(records.codes)
        return records[~erased] if erased.any() else records


@dataclass(frozen=True)
class Blank:
    """Zero bytes are a row of zeros in every type and encoding."""

    joined: bytes  # Sorted row numbers, as an entry's `blank` has them.

    @staticmethod
    def of(*rows: Array) -> Blank:
        return Blank(np.unique(np.concatenate(rows)).astype(np.int64).tobytes())

    @property
    def rows(self) -> Array:
        return np.frombuffer(self.joined, np.int64)

    def pick(self, records: Records, form: Form) -> Array:
        return np.asarray(self._within(records, form).any(axis=1))

    def apply(self, records: Records, form: Form) -> Records:
        if not (blank := self._within(records, form)).any():
            return records
        values = records.values.copy()
        values.reshape(*blank.shape, -1)[blank] = 0
        return replace(records, values=values)

    def _within(self, records: Records, form: Form) -> Array:
        """Tells for each row of each record whether it is to be blank."""
        return find(self.rows, rows_in(records, form))[0].reshape(-1, form.group)


Filter = Drop | Blank


def rows_in(records: Records, form: Form) -> Array:
    """The numbers of the rows that these records of a matrix hold."""
    return np.ravel(record_numbers(records.codes, form.records)[:, None] * form.group + np.arange(form.group))


def rows_named(ids: Records) -> Array:
    """The rows that these records of a vocabulary name."""
    return ids.without_deleted().values.view(np.int64).ravel()


def loss_of(filter: Filter, records: Records, entry: Entry) -> Totals:
    """What the entry's totals lose when these of its records are filtered."""
    old = records[filter.pick(records, entry.form)].without_deleted()
    before, after = (
        Totals.of(some, entry.form, table=entry.table) if len(some) else Totals()
        for some in (old, filter.apply(old, entry.form))
    )
    return before - after
