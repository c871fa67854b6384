"""What is counted and noticed about an entry while its rows pass."""

from __future__ import annotations

import numpy as np
from msgspec import Struct

from kvexport.backends.contract import ByteRows
from kvexport.dtypes import Array, DType
from kvexport.errors import CheckpointError
from kvexport.findings import note
from kvexport.format.codes import integer_keys, record_numbers
from kvexport.format.form import Form
from kvexport.format.manifest import Entry
from kvexport.format.records import Records
from kvexport.format.totals import Totals
from kvexport.keys import show_key
from kvexport.writer.gate import act
from kvexport.writer.report import Report

SAMPLE_KEYS = 3


class Tally(Struct):
    totals: Totals = Totals()
    deleted: int = 0
    repeats: int = 0  # These rows lost to another of their key.
    repeated_key: str | None = None
    sample_keys: list[str] = []
    largest_error: float = 0.0
    error_sum: float = 0.0
    elements: int = 0  # The errors were measured over this many.

    def add(self, other: Tally) -> None:
        self.totals += other.totals
        self.deleted += other.deleted
        self.repeats += other.repeats
        self.repeated_key = self.repeated_key or other.repeated_key
        self.sample_keys = self.sample_keys or other.sample_keys
        self.largest_error = max(self.largest_error, other.largest_error)
        self.error_sum += other.error_sum
        self.elements += other.elements

    def count(self, batch: Records, entry: Entry) -> None:
        self.totals += Totals.of(batch, entry.form, table=entry.table)
        if entry.form.key_type and not self.sample_keys:
            self.sample_keys = list(map(show_key, keys_of(batch[:SAMPLE_KEYS], entry.form)))

    def tell(self, name: str, report: Report) -> None:
        if self.sample_keys:
            report.sample_keys.setdefault(name, self.sample_keys)
        if self.repeats:  # The format's own rule chose among them, or the user's. Without one, a repeat is refused.
            act(
                [note(f"{name!r}: left out {self.repeats} rows that repeat a key, such as {self.repeated_key}")], report
            )
        if self.elements:
            report.precision[name] = {"max_error": self.largest_error, "mean_error": self.error_sum / self.elements}

    def encode(self, name: str, form: Form, rows: Array, padding: int = 0) -> ByteRows:
        """Encode the rows, noting how far what a lookup will give lies from them."""
        values = form.encode(rows)
        if form.exact or not rows.size:
            return values
        wide: DType = np.dtype("float32" if form.dtype in ("float16", "bfloat16", "float32") else "float64")
        with np.errstate(all="ignore"):
            given, served = rows.astype(wide, copy=False), form.decode(values).astype(wide, copy=False)
            errors = np.abs(served - given)
        if not np.isfinite(errors.max()):
            _refuse_overflow(name, form, given, served)
            errors[~np.isfinite(errors)] = 0
        largest, total = float(errors.max()), float(errors.sum(dtype=np.float64))
        self.add(Tally(largest_error=largest, error_sum=total, elements=errors.size - padding))
        return values


def keys_of(batch: Records, form: Form) -> Array:
    """A matrix's keys are its row numbers."""
    if batch.texts is not None:
        return batch.texts
    return integer_keys(batch.codes, form.key_type) if form.key_type else record_numbers(batch.codes, form.records)


def _refuse_overflow(name: str, form: Form, given: Array, served: Array) -> None:
    if form.encoding:
        lost = ~np.isfinite(served) & ~np.isnan(given).any(axis=1, keepdims=True)
    else:
        lost = np.isinf(served) & np.isfinite(given)
    if lost.any():
        raise CheckpointError(
            f"{name!r} holds a value of size {np.abs(given[lost]).max():g}, which would overflow to infinity as "
            f"{form.stored_dtype}; choose another --dtype for it, such as '{name}=keep'"
        )
