"""How Keras' lookup and hashing layers spread ids over a run of rows."""

import struct

import numpy as np
from msgspec import Struct
from siphash24 import siphash24

from kvexport.core.fingerprint import fingerprints
from kvexport.dtypes import Array


class HashedRows(Struct, frozen=True, tag="hashed"):
    """Row `first + hash % count`. An integer is hashed as its decimal text.

    The hash is FarmHash's Fingerprint64, or with a salt SipHash-2-4, whose key is the salt's two halves.
    """

    first: int
    count: int
    salt: tuple[int, int] | None = None  # Unsigned.
    mask: str | None = None  # The text of an id that gets row 0 instead.

    def rows(self, keys: Array) -> Array:
        texts = keys.tolist() if keys.dtype.hasobject else [b"%d" % key for key in keys.tolist()]
        if self.salt is None:
            hashes = fingerprints(texts)
        else:
            key = struct.pack("<2Q", *self.salt)
            hashes = np.frombuffer(b"".join(siphash24(text, key=key).digest() for text in texts), "<u8")
        rows = (hashes % np.uint64(self.count)).astype(np.int64) + self.first
        if self.mask is not None:
            rows[np.fromiter(map(self.mask.encode().__eq__, texts), bool, len(texts))] = 0
        return rows


class RemainderRows(Struct, frozen=True, tag="remainder"):
    """Row `first + id % count`, for int64 ids. The remainder of a negative id is not negative."""

    first: int
    count: int

    def rows(self, keys: Array) -> Array:
        return np.asarray(keys % self.count + self.first)
