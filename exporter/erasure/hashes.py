"""A table's erased keys, as salted hashes. They can tell an erased key, but not list one."""

from __future__ import annotations

import re
from collections.abc import Sequence
from hashlib import blake2b

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from kvexport.dtypes import Array
from kvexport.format.codes import code_bytes, find, key_codes, leading_bits, positions
from kvexport.format.sums import mix
from kvexport.lazy import lazy

MAX_KEYS = 5_000_000  # In one model. A key takes up to 32 bytes, and the record is a single blob.

_HASH = np.dtype("S16")
_SIEVE_BYTES = 3  # A hash starts with a quick one, so that few of an export's keys need the slow one.
_INTEGER = re.compile(rb"0|-?[1-9][0-9]{0,19}")


class ErasedKeys(Struct, frozen=True, dict=True):
    """Those of one table. Its keys may be integers in one version and text in the next, so both forms are kept."""

    table: str
    by_row: bool  # Whether they are the row numbers of a matrix.
    salt: bytes
    short_name: str | None = None
    texts: bytes = b""  # Sorted hashes, joined.
    numbers: bytes = b""
    erasure: int = 0  # The number of the last erasure that added some.
    history: tuple[tuple[float, int], ...] = ()  # When keys were erased or, if the count is negative, lifted.
    width: int = 0  # With `others`, it tells the table from the rest of a version in which it has another name.
    others: tuple[str, ...] = ()  # The tables that have stood beside it.
    id_tensors: tuple[str, ...] = ()  # Those that its ids have come from.

    @property
    def count(self) -> int:
        return len(self.texts) // _HASH.itemsize

    def has(self, codes: Array) -> Array:
        """Tells which of these codes are those of erased keys."""
        hashes, sieve = self._sorted[codes.dtype.kind]
        erased = find(sieve, self._sieved(codes).view(np.int64))[0]
        if erased.any():
            erased[erased.copy()] = find(hashes, self._hashes(codes[erased]))[0]
        return erased

    def changed(self, keys: Array, now: float, *, lift: bool = False) -> ErasedKeys:
        """With these keys as well, or without them."""
        combine = np.setdiff1d if lift else np.union1d
        texts, numbers = (
            combine(self._sorted[codes.dtype.kind][0], self._hashes(codes)).tobytes() for codes in _both_codes(keys)
        )
        if texts == self.texts:
            return self
        new = replace(self, texts=texts, numbers=numbers)
        return replace(new, history=(*self.history, (now, new.count - self.count)))

    @lazy
    def _sorted(self) -> dict[str, tuple[Array, Array]]:
        """For each kind of code, the hashes and their quick parts."""
        hashes = {"S": np.frombuffer(self.texts, _HASH), "u": np.frombuffer(self.numbers, _HASH)}
        return {kind: (some, leading_bits(some, 8 * _SIEVE_BYTES)) for kind, some in hashes.items()}

    def _sieved(self, codes: Array) -> Array:
        return mix(positions(codes) ^ np.frombuffer(self.salt, "<u8", 1)) >> np.uint64(64 - 8 * _SIEVE_BYTES)

    def _hashes(self, codes: Array) -> Array:
        size, listed = _HASH.itemsize - _SIEVE_BYTES, code_bytes(codes).view(f"V{codes.itemsize}").ravel().tolist()
        slow = b"".join([blake2b(code, digest_size=size, salt=self.salt).digest() for code in listed])
        parts = code_bytes(self._sieved(codes))[:, -_SIEVE_BYTES:], np.frombuffer(slow, np.uint8).reshape(-1, size)
        return np.hstack(parts).view(_HASH).ravel()


Erasures = Sequence[ErasedKeys]


def _both_codes(keys: Array) -> tuple[Array, Array]:
    """The codes of the keys as text, and as integers where they can be written so."""
    if not keys.dtype.hasobject:
        return key_codes(np.array([b"%d" % key for key in keys.tolist()], object)), key_codes(keys)
    integers = map(int, filter(_INTEGER.fullmatch, keys.tolist()))
    fitting = [integer % (1 << 64) for integer in integers if -(1 << 63) <= integer < 1 << 64]
    return key_codes(keys), key_codes(np.array(fitting, np.uint64))
