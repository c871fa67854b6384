"""Sketches: what search keeps in memory of one run. A run never changes, so versions share them.

A sketch knows nothing of the runs above it. A row that was replaced, deleted or erased since may still be a candidate,
and the lookup of its key then tells what holds.
"""

from __future__ import annotations

from collections import deque
from collections.abc import Iterator, Sequence
from itertools import chain
from typing import Any, NamedTuple

import numpy as np

from kvexport.core.rounded import Rounded
from kvexport.dtypes import Array
from kvexport.format.codes import integer_keys, record_numbers
from kvexport.format.form import Form
from kvexport.format.manifest import ROWS
from kvexport.format.records import Records
from kvexport.tables.layout import LayerRun
from kvexport.tables.log import BatchRun
from kvexport.tables.stored import StoredEntry

Run = LayerRun | BatchRun


class Integers:
    def __init__(self, batches: Sequence[Array]) -> None:
        self._keys = np.concatenate(batches)

    def take(self, places: Array) -> Array:
        return self._keys[places]

    def smallest(self, count: int) -> Array:
        return self._keys if count >= len(self._keys) else np.partition(self._keys, count)[:count]


class Texts:
    """Arrow holds strings without an object for each."""

    def __init__(self, batches: Sequence[Array]) -> None:
        import pyarrow as pa

        self._keys = pa.concat_arrays(batches)

    @staticmethod
    def packed(texts: Array) -> Array:
        import pyarrow as pa

        packed: Array = pa.array(texts, pa.large_binary())
        return packed

    def take(self, places: Array) -> Array:
        texts: Array = self._keys.take(places).to_numpy(zero_copy_only=False)
        return texts

    def smallest(self, count: int) -> Array:
        import pyarrow.compute

        return self.take(pyarrow.compute.bottom_k_unstable(self._keys, count))


Keys = Integers | Texts


class RowSketch(NamedTuple):
    """Of a keyed table or a matrix, whose keys are its row numbers."""

    keys: Keys
    rounded: Rounded


class IdSketch(NamedTuple):
    """Of a vocabulary. It leads from row numbers back to ids."""

    keys: Keys
    rows: Array  # Sorted.
    places: Array  # Of each row's id among the keys.

    def ids_of(self, rows: Array) -> tuple[Array, Array]:
        """Every id that names one of the rows, and which of them it names. A row may have several ids, or none."""
        starts = self.rows.searchsorted(rows)
        counts = self.rows.searchsorted(rows, "right") - starts
        named = np.arange(len(rows)).repeat(counts)
        return self.keys.take(self.places[np.arange(len(named)) + (starts + counts - counts.cumsum())[named]]), named


Sketch = RowSketch | IdSketch


def sketch_bytes(stored: StoredEntry, run: Run) -> int:
    form, totals = stored.form, stored.entry.totals
    key = 4 if form.key_type is None else 8 + totals.text_bytes // max(totals.records, 1)
    return _room(form, run) * (key + 8 + (0 if stored.entry.is_vocabulary else form.width + form.width % 2))


def sketch_of(stored: StoredEntry, run: Run) -> Sketch:
    """Every record passes its check on the way."""
    form, keys, numbers = stored.form, list[Array](), list[Array]()
    rounded = Rounded(0 if stored.entry.is_vocabulary else _room(form, run), form.width)
    if isinstance(run, LayerRun) and run.layer.layout == ROWS:  # Its only check is the whole entry's digest.
        deque(stored.checked_scan(), 0)
    with stored.named_errors():
        for some, rows in _batches(form, run):
            keys.append(Texts.packed(some) if form.key_type == "string" else some)
            if stored.entry.is_vocabulary:
                numbers.append(rows[:, 0].copy())
            else:
                rounded.add(rows)
    listed = Texts(keys) if form.key_type == "string" else Integers(keys)
    if not stored.entry.is_vocabulary:
        return RowSketch(listed, rounded)
    rows = np.concatenate(numbers)
    places = rows.argsort()
    narrow = _narrow(max(len(rows), rows.max(initial=0)))
    return IdSketch(listed, rows[places].astype(narrow), places.astype(narrow))


def _room(form: Form, run: Run) -> int:
    return (run.layer.records if isinstance(run, LayerRun) else len(run.changes[0])) * form.group


def _batches(form: Form, run: Run) -> Iterator[tuple[Array, Array]]:
    """Keys and their rows. There is at least one batch."""
    for batch in chain([Records.none(form)], run.scan()):
        rows = form.decode(batch.values)
        if form.key_type:
            yield integer_keys(batch.codes, form.key_type) if batch.texts is None else batch.texts, rows
        else:
            keys = (record_numbers(batch.codes, form.records)[:, None] * form.group + np.arange(form.group)).ravel()
            inside = keys.searchsorted(form.shape[0])  # The last record may be padded.
            yield keys[:inside].astype(_narrow(form.shape[0])), rows[:inside]


def _narrow(most: int) -> type[np.integer[Any]]:
    return np.uint32 if most < 1 << 32 else np.int64
