"""Sums over an entry's records. They are the same in any order, so workers add them up and deltas adjust them."""

from __future__ import annotations

from operator import itemgetter

import numpy as np
from msgspec import Struct

from kvexport.dtypes import Array, is_float
from kvexport.format.codes import code_bytes
from kvexport.format.form import Form
from kvexport.format.records import Records
from kvexport.format.sums import mix, weighted

_BIN_SHIFT = 21  # Keeps a float32's exponent and two bits more: eight bins each time a norm doubles.
_INFINITE_BIN = 0x7F800000 >> _BIN_SHIFT


class Totals(Struct, frozen=True):
    records: int = 0
    digest: int = 0
    text_bytes: int = 0
    nan_rows: int = 0  # This and the next are kept for tables only.
    norms: tuple[tuple[int, int], ...] = ()  # Bins and their row counts.
    rows_named: int = 0  # A vocabulary names no row from this one on. Deleting an id does not lower it.
    nan_chunks: int = 0  # This and the next are kept for other tensors.
    infinite_chunks: int = 0

    @staticmethod
    def of(batch: Records, form: Form, *, table: bool) -> Totals:
        nan_rows, norms = _norms(form.decode(batch.values)) if table else (0, ())
        named = int(batch.values.view(np.int64).max(initial=-1)) + 1 if form.key_type and not table else 0
        chunks = (0, 0) if table else _not_finite(batch, form)
        return Totals(len(batch), digest_of(batch), batch.text_bytes, nan_rows, norms, named, *chunks)

    @staticmethod
    def content_of(batch: Records) -> Totals:
        """It counts only what `same_content` compares."""
        return Totals(len(batch), digest_of(batch))

    def __add__(self, other: Totals) -> Totals:
        return self._plus(other, 1)

    def __sub__(self, other: Totals) -> Totals:
        return self._plus(other, -1)

    def _plus(self, other: Totals, sign: int) -> Totals:
        norms = dict(self.norms)
        for number, rows in other.norms:
            norms[number] = norms.get(number, 0) + sign * rows
        return Totals(
            self.records + sign * other.records,
            (self.digest + sign * other.digest) % (1 << 64),
            self.text_bytes + sign * other.text_bytes,
            self.nan_rows + sign * other.nan_rows,
            tuple(filter(itemgetter(1), sorted(norms.items()))),
            max(self.rows_named, sign * other.rows_named),
            self.nan_chunks + sign * other.nan_chunks,
            self.infinite_chunks + sign * other.infinite_chunks,
        )

    def nbytes(self, form: Form) -> int:
        """It counts the keys and values, without a store's own overhead."""
        return self.records * form.record_bytes + self.text_bytes

    @property
    def infinite_rows(self) -> int:
        return sum(rows for number, rows in self.norms if number >= _INFINITE_BIN)

    def same_content(self, other: Totals) -> bool:
        return (self.records, self.digest) == (other.records, other.digest)

    def histogram(self) -> list[tuple[float, float, int]]:
        """Lowest norm, highest norm and row count of each bin that holds finite rows."""
        return [(_edge(number), _edge(number + 1), n) for number, n in self.norms if n > 0 and number < _INFINITE_BIN]


def digest_of(batch: Records) -> int:
    return int(mix(weighted(code_bytes(batch.codes)) + batch.value_sums).sum(dtype=np.uint64))


def _norms(rows: Array) -> tuple[int, tuple[tuple[int, int], ...]]:
    with np.errstate(over="ignore", invalid="ignore"):
        floats = (np.abs(rows) if rows.dtype.kind == "c" else rows).astype(np.float32, copy=False)
        squares = np.einsum("ij,ij->i", floats, floats)
    if (huge := np.isinf(squares)).any():  # The norm of a finite row may overflow.
        squares[huge] = np.where(np.isinf(rows[huge]).any(axis=1), np.inf, np.finfo(np.float32).max)
    numbers = squares[~np.isnan(squares)]
    counts = np.bincount(numbers.view(np.int32) >> _BIN_SHIFT)
    used = np.flatnonzero(counts)
    return len(squares) - len(numbers), tuple(zip(used.tolist(), counts[used].tolist(), strict=True))


def _not_finite(batch: Records, form: Form) -> tuple[int, int]:
    """How many records hold NaN, and how many infinity."""
    if not (is_float(form.element) or form.element.kind == "c"):
        return 0, 0
    values = form.decode(batch.values)
    odd = values[~np.isfinite(values).all(axis=1)]
    return int(np.isnan(odd).any(axis=1).sum()), int(np.isinf(odd).any(axis=1).sum())


def _edge(number: int) -> float:
    bits = min(number << _BIN_SHIFT, 0x7F7FFFFF)
    return float(np.sqrt(np.int32(bits).view(np.float32)))
