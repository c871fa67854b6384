"""A batch: the records that one commit of a stream changed, in all its entries, as a single blob."""

from __future__ import annotations

import numpy as np
from msgspec import Struct

from kvexport.backends.contract import Blobs
from kvexport.backends.errors import BadObjectError
from kvexport.format import envelope
from kvexport.format.codes import code_bytes, codes_from
from kvexport.format.form import Form
from kvexport.format.records import Records


class Logged(Struct, frozen=True, array_like=True):
    """One entry's records in a batch. No code comes twice."""

    written: bytes  # Codes, joined.
    values: bytes
    texts: list[bytes]  # The keys of the written codes, where keys are strings.
    deleted: bytes

    @staticmethod
    def of(records: Records) -> Logged:
        written = records.without_deleted()
        gone = b"" if written is records else code_bytes(records.codes[records.deleted]).tobytes()
        texts = [] if written.texts is None else written.texts.tolist()
        return Logged(code_bytes(written.codes).tobytes(), written.values.tobytes(), texts, gone)

    def records(self, form: Form) -> Records:
        """Those that were written, and then tombstones."""
        values = np.frombuffer(self.values, np.uint8).reshape(-1, form.value_bytes)
        texts = np.array(self.texts, object) if form.key_type == "string" else None
        written = Records(codes_from([self.written], form.code), values, texts)
        if not self.deleted:
            return written
        return Records.join([written, Records.tombstones(codes_from([self.deleted], form.code), form.value_bytes)])


class Batch(Struct):
    name: str  # Its own, so that one blob cannot pass for another.
    layers: dict[int, Logged]  # By the seed of the log layer that they belong to.

    def store(self, blobs: Blobs) -> int:
        """Gives its size."""
        data = envelope.pack(self, (envelope.STREAMS,))
        blobs.put(self.name, [data])
        return len(data)

    @staticmethod
    def load(blobs: Blobs, name: str) -> Batch:
        batch = envelope.load(blobs, name, Batch, "a batch of streamed rows")
        if batch.name != name:
            raise BadObjectError("a batch of streamed rows is stored under the name of another")
        return batch
