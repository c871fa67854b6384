"""Finished records that are in memory."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import msgpack
import numpy as np

from kvexport.dtypes import Array
from kvexport.format.codes import EVERYTHING, numbered_codes, within
from kvexport.format.form import Form
from kvexport.format.records import Records, batches_of
from kvexport.format.totals import Totals
from kvexport.workers.workspace import Workspace
from kvexport.writer.tally import Tally


@dataclass(frozen=True)
class HeldFeed:
    held: Records

    def size(self) -> Totals:
        return Totals(len(self.held), 0, self.held.text_bytes)

    def clip(self, span: range) -> HeldFeed:
        return self if span == EVERYTHING else HeldFeed(self.held[within(self.held.codes, span)])

    def records(self, workspace: Workspace, span: range, tally: Tally) -> Iterator[Records]:
        held = self.clip(span).held
        return (held[some] for some in batches_of(len(held), held.values.shape[1]))


def records_of(name: str, form: Form, tensor: Array) -> tuple[Form, Records]:
    """A whole tensor of the form's shape. Strings get a new form, since that has their length."""
    flat = tensor.reshape(-1)
    if form.dtype == "string":
        flat = np.frombuffer(msgpack.packb(flat.tolist()), np.uint8)
        form = Form.tensor(form.dtype, form.stored, form.shape, len(flat))
    rows = np.concatenate([flat, np.zeros(-len(flat) % form.record_length, flat.dtype)]).reshape(-1, form.width)
    return form, Records(numbered_codes(np.arange(form.records), form.records), Tally().encode(name, form, rows))


def tensor_of(form: Form, batches: Iterable[Records]) -> Array:
    """From all its records, in order."""
    flat = form.decode(Records.join([Records.none(form), *batches]).values).reshape(-1)[: form.length]
    return (np.array(msgpack.unpackb(flat.tobytes()), object) if form.dtype == "string" else flat).reshape(form.shape)
