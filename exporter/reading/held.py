"""All the rows of a table in memory. Versions that differ by deltas share them, and each adds a patch of its own."""

from __future__ import annotations

from dataclasses import dataclass, replace

import numpy as np

from kvexport.backends.contract import ByteRows
from kvexport.dtypes import Array
from kvexport.layout.codes import find
from kvexport.layout.form import Form
from kvexport.layout.records import Records, batches_of
from kvexport.layout.totals import Totals, digest_of
from kvexport.reading.tiers import Fetch, WholeTable

_BATCH_BYTES = 128 << 10  # Lookups get the interpreter between two batches.


@dataclass(frozen=True, eq=False)
class Patch:
    codes: Array  # Sorted.
    values: ByteRows
    found: Array  # False for a row that is gone.

    @property
    def nbytes(self) -> int:
        return self.codes.nbytes + self.values.nbytes + self.found.nbytes


@dataclass(frozen=True, eq=False)
class Held:
    whole: WholeTable
    totals: Totals  # Of what `fetch` gives.
    patch: Patch | None = None
    stale: Array | None = None  # Sorted codes that `fetch` answers as another version would.

    @property
    def parts(self) -> list[WholeTable | Patch]:
        return [self.whole, self.patch] if self.patch else [self.whole]

    def peak_bytes(self, form: Form) -> int:
        """With the patch that `refreshed` would make."""
        coming = 0 if self.stale is None else len(self.stale) + (len(self.patch.codes) if self.patch else 0)
        return sum(part.nbytes for part in self.parts) + coming * (form.record_bytes + 1)

    def fetch(self, codes: Array) -> tuple[ByteRows, Array]:
        values, found = self.whole.fetch(codes)
        if patch := self.patch:
            patched, at = find(patch.codes, codes)
            values[patched], found[patched] = patch.values[at], patch.found[at]
        return values, found

    def except_for(self, codes: Array) -> Held:
        return replace(self, stale=codes if self.stale is None else np.union1d(self.stale, codes))

    def refreshed(self, form: Form, from_store: Fetch) -> Held:
        """With the stale rows read from the store, and the totals moved by what that changed."""
        assert self.stale is not None
        codes = np.union1d(self.patch.codes, self.stale) if self.patch else self.stale
        patch = Patch(codes, np.empty((len(codes), form.value_bytes), np.uint8), np.empty(len(codes), bool))
        totals = Totals(self.totals.records, self.totals.digest)
        for batch in batches_of(len(codes), form.value_bytes, _BATCH_BYTES):
            patch.values[batch], patch.found[batch] = self.fetch(codes[batch])
            stale = batch.start + find(self.stale, codes[batch])[0].nonzero()[0]
            if len(stale):
                totals -= _totals(patch, stale)
                patch.values[stale], patch.found[stale] = from_store(codes[stale])
                totals += _totals(patch, stale)
        return Held(self.whole, totals, patch)


def _totals(patch: Patch, places: Array) -> Totals:
    present = places[patch.found[places]]
    return Totals(len(present), digest_of(Records(patch.codes[present], patch.values[present])))
