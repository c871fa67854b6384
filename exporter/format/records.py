"""Batches of records, and merging of streams of them that are sorted by code."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np

from kvexport.backends.contract import ByteRows
from kvexport.dtypes import Array
from kvexport.format.codes import key_codes
from kvexport.format.form import Form
from kvexport.format.sums import CODE_WORDS, weighted
from kvexport.lazy import lazy

BATCH_BYTES = 4 << 20
DELETED = -1


@dataclass(frozen=True)
class Records:
    codes: Array
    values: ByteRows
    texts: Array | None = None  # The keys themselves where they are strings, since their codes cannot be undone.
    marks: Array | None = None  # int32: DELETED, 0, or a rule for repeated keys (see writer/sort/repeats.py).

    def __len__(self) -> int:
        return len(self.codes)

    def __getitem__(self, index: slice | Array) -> Records:
        return Records(
            self.codes[index],
            self.values[index] if isinstance(index, slice) or index.dtype == bool else self.values.take(index, axis=0),
            None if self.texts is None else self.texts[index],
            None if self.marks is None else self.marks[index],
        )

    @property
    def text_bytes(self) -> int:
        return 0 if self.texts is None else sum(map(len, self.texts))

    @property
    def nbytes(self) -> int:
        """They take about this much memory."""
        texts = 0 if self.texts is None else self.text_bytes + 48 * len(self)
        return self.codes.nbytes + self.values.nbytes + texts

    @lazy
    def value_sums(self) -> Array:
        """It is kept, since both the digest and a layout's checks need it."""
        return weighted(self.values, CODE_WORDS)

    @property
    def deleted(self) -> Array:
        return np.zeros(len(self), bool) if self.marks is None else np.equal(self.marks, DELETED)

    def without_deleted(self) -> Records:
        return self[~self.deleted] if self.marks is not None and self.deleted.any() else self

    @staticmethod
    def of(keys: Array, values: ByteRows, marks: Array | None = None) -> Records:
        return Records(key_codes(keys), values, keys if keys.dtype.hasobject else None, marks)

    @staticmethod
    def none(form: Form) -> Records:
        texts = np.zeros(0, object) if form.key_type == "string" else None
        return Records(np.zeros(0, form.code), np.zeros((0, form.value_bytes), np.uint8), texts)

    @staticmethod
    def tombstones(codes: Array, value_bytes: int, texts: Array | None = None) -> Records:
        if texts is None and codes.dtype.kind == "S":
            texts = np.full(len(codes), b"", object)
        values = np.zeros((len(codes), value_bytes), np.uint8)
        return Records(codes, values, texts, np.full(len(codes), DELETED, np.int32))

    @staticmethod
    def join(batches: Sequence[Records]) -> Records:
        if len(batches) == 1:
            return batches[0]
        texts = [batch.texts for batch in batches if batch.texts is not None]
        marks = [np.zeros(len(batch), np.int32) if batch.marks is None else batch.marks for batch in batches]
        return Records(
            np.concatenate([batch.codes for batch in batches]),
            np.concatenate([batch.values for batch in batches]),
            np.concatenate(texts) if texts else None,
            np.concatenate(marks) if any(batch.marks is not None for batch in batches) else None,
        )


def batches_of(count: int, item_bytes: int, batch_bytes: int = BATCH_BYTES) -> Iterator[slice]:
    step = max(1, batch_bytes // (item_bytes + 64))  # Narrow rows cost more in bookkeeping than in bytes.
    return (slice(start, min(start + step, count)) for start in range(0, count, step))


def aligned(streams: Sequence[Iterable[Records]]) -> Iterator[list[Records | None]]:
    """Cut sorted streams at the same codes, so that all records of one code arrive together."""
    sources = [filter(len, stream) for stream in streams]
    heads = [next(source, None) for source in sources]
    while any(heads):
        cut = min(head.codes[-1] for head in heads if head)
        fronts: list[Records | None] = []
        for number, head in enumerate(heads):
            taken = int(head.codes.searchsorted(cut, "right")) if head else 0
            fronts.append(head[:taken] if head and taken else None)
            if head:
                heads[number] = head[taken:] or next(sources[number], None)
        yield fronts


def overlaid(newest_first: Sequence[Iterable[Records]]) -> Iterator[Records]:
    """One sorted stream, with the newest record of each code."""
    for fronts in aligned(newest_first):
        present = [front for front in fronts if front]
        batch = Records.join(present)
        yield batch if len(present) == 1 else batch[np.unique(batch.codes, return_index=True)[1]]
