"""The log: a version's batches, which readers hold in memory. Versions share each batch that they have in common."""

from __future__ import annotations

from collections.abc import Iterator
from weakref import WeakValueDictionary

import numpy as np

from kvexport.backends.contract import Shelf
from kvexport.core.buffers import LayerError
from kvexport.core.runs import Memory, Run
from kvexport.core.stacks import Index
from kvexport.format.batch import Batch, Logged
from kvexport.format.codes import EVERYTHING, codes_from, leading_bits, within
from kvexport.format.form import Form
from kvexport.format.records import DELETED, Records, batches_of
from kvexport.lazy import lazy

Overlay = tuple[Index, list[Run]]

# A log is indexed in two stretches: its batches up to a multiple of this number, and the rest. So a lookup asks two
# indexes, and most commits have only the short one made again.
_STRETCH = 16


class BatchRun:
    """One entry's records in one batch."""

    def __init__(self, form: Form, logged: Logged) -> None:
        written = logged.records(form).without_deleted()
        is_sorted = (written.codes[1:] > written.codes[:-1]).all()
        self._written = written if is_sorted else written[written.codes.argsort()]
        self.changes = self._written.codes, codes_from([logged.deleted], form.code)
        self.compiled = Memory(self._written.codes, self._written.values, form.value_bytes)

    def scan(self, span: range = EVERYTHING) -> Iterator[Records]:
        """The records that it wrote in a span, sorted by code."""
        inside = self._written[within(self._written.codes, span)]
        return (inside[some] for some in batches_of(len(inside), inside.values.shape[1]))


class _LoadedBatch:
    def __init__(self, shelf: Shelf, name: str) -> None:
        self.layers = Batch.load(shelf, name).layers
        self._runs: dict[int, BatchRun] = {}

    def run(self, seed: int, form: Form) -> BatchRun:
        return self._runs.get(seed) or self._runs.setdefault(seed, BatchRun(form, self.part(seed, form)))

    def part(self, seed: int, form: Form) -> Logged:
        part, size = self.layers[seed], form.code.itemsize
        count = len(part.written) // size
        expected = count * size, count * form.value_bytes, count * (form.key_type == "string"), 0
        if (len(part.written), len(part.values), len(part.texts), len(part.deleted) % size) != expected:
            raise LayerError("the streamed rows of a batch are not of its size")
        return part


class _Stretch:
    """Some batches that follow each other."""

    def __init__(self, batches: list[_LoadedBatch]) -> None:
        self.batches = batches
        self._overlays: dict[int, Overlay] = {}

    def runs(self, seed: int, form: Form) -> list[BatchRun]:
        return [batch.run(seed, form) for batch in self.batches if seed in batch.layers]

    def overlay(self, seed: int, form: Form) -> Overlay:
        if seed not in self._overlays:
            runs = self.runs(seed, form)
            index = Index(form.code.itemsize, [run.changes for run in runs])
            self._overlays[seed] = index, [run.compiled for run in runs]
        return self._overlays[seed]


class Logs:
    """What one model's logs share."""

    def __init__(self) -> None:
        self._batches: WeakValueDictionary[str, _LoadedBatch] = WeakValueDictionary()
        self._stretches: WeakValueDictionary[tuple[str, ...], _Stretch] = WeakValueDictionary()
        self.latest: list[_Stretch] = []  # It is kept, so that the next log need only read its new batches.

    def load(self, shelf: Shelf, names: tuple[str, ...]) -> list[_Stretch]:
        cut = len(names) - len(names) % _STRETCH
        self.latest = loaded = [self._stretch(shelf, some) for some in (names[:cut], names[cut:]) if some]
        return loaded

    def _stretch(self, shelf: Shelf, names: tuple[str, ...]) -> _Stretch:
        known = self._stretches.get(names)
        return known or self._stretches.setdefault(names, _Stretch([self._batch(shelf, name) for name in names]))

    def _batch(self, shelf: Shelf, name: str) -> _LoadedBatch:
        return self._batches.get(name) or self._batches.setdefault(name, _LoadedBatch(shelf, name))


class Log:
    """Making one does no I/O. An entry's records in it are known by the seed of its log layer."""

    def __init__(self, shelf: Shelf, batches: tuple[str, ...], logs: Logs | None = None) -> None:
        self._shelf, self._batches, self._logs = shelf, batches, logs or Logs()

    def runs(self, seed: int, form: Form) -> list[BatchRun]:
        """Oldest first."""
        return [run for stretch in self._stretches for run in stretch.runs(seed, form)]

    def overlays(self, seed: int, form: Form) -> list[Overlay]:
        return [overlay for stretch in self._stretches if (overlay := stretch.overlay(seed, form))[1]]

    def records(self, seed: int, form: Form, span: range) -> Records:
        """The newest of each code, sorted and with tombstones."""
        parts = [b.part(seed, form) for stretch in self._stretches for b in stretch.batches if seed in b.layers]
        lists = [*(part.written for part in parts), *(part.deleted for part in parts)]
        codes = codes_from(lists, form.code)
        ages = np.tile(-np.arange(len(parts)), 2).repeat([len(listed) // codes.itemsize for listed in lists])
        partitions = leading_bits(codes, 8)
        places = np.flatnonzero((partitions >= span.start) & (partitions < span.stop))
        places = places[ages[places].argsort(kind="stable")]
        places = places[np.unique(codes[places], return_index=True)[1]]
        # One blank record follows the written ones, and stands for every deletion.
        values = np.frombuffer(b"".join([*(part.values for part in parts), bytes(form.value_bytes)]), np.uint8)
        values = values.reshape(-1, form.value_bytes)
        rows, texts = np.minimum(places, len(values) - 1), None
        if form.key_type == "string":
            texts = np.array([*(text for part in parts for text in part.texts), b""], object)[rows]
        return Records(
            codes[places], values[rows], texts, np.where(rows < len(values) - 1, 0, DELETED).astype(np.int32)
        )

    def seeds(self) -> set[int]:
        """Those of the layers that have records here, whether or not an entry still has that layer."""
        return {seed for stretch in self._stretches for batch in stretch.batches for seed in batch.layers}

    @lazy
    def _stretches(self) -> list[_Stretch]:
        return self._logs.load(self._shelf, self._batches)
