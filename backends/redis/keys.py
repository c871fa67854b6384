"""The names of our Redis keys, and the cluster slots that they fall in."""

from __future__ import annotations

import functools
from binascii import crc_hqx
from typing import NamedTuple

import numpy as np

SLOTS = 16384
SEAL_FIELD = b"#"  # Record keys have 8 or 16 bytes, so none equals it.

# This is near SLOTS over the golden ratio, so consecutive buckets spread evenly over any range of slots.
_BUCKET_STRIDE = 10125
_TAG_LETTERS = b"abcdefghijklmnopqrst"  # These letters are enough to reach every slot.
_TAG_LENGTH = 4


class Key(NamedTuple):
    name: bytes
    slot: int


class KeyNames:
    def __init__(self, prefix: str) -> None:
        # Redis places a key by its first {...}, which has to be ours.
        self._prefix = prefix.replace("{", "%7B").replace("}", "%7D")
        self.catalogs = self._key("catalogs")

    def objects(self, model: str) -> Key:
        return self._key(model, "objects")

    def blob(self, model: str, name: str) -> Key:
        return self._key(name, model, "blob")

    def bucket(self, model: str, segment: str, bucket: int) -> Key:
        return self._key(_tag(bucket * _BUCKET_STRIDE % SLOTS), model, segment, str(bucket))

    def _key(self, tag: str, *parts: str) -> Key:
        name = ":".join((self._prefix, f"{{{tag}}}", *parts)).encode()
        return Key(name, _slot(tag.encode()))


def _slot(tag: bytes) -> int:
    return crc_hqx(tag, 0) % SLOTS


def _tag(slot: int) -> str:
    """The alphabetically first tag that falls in this slot."""
    letters = np.unravel_index(_first_tags()[slot], (len(_TAG_LETTERS),) * _TAG_LENGTH)
    return bytes(_TAG_LETTERS[letter] for letter in letters).decode()


@functools.cache
def _first_tags() -> np.typing.NDArray[np.intp]:
    """A CRC is linear, so a tag's slot is the XOR of what each of its letters contributes."""
    slots = np.zeros(1, np.uint16)
    for following in reversed(range(_TAG_LENGTH)):
        contributions = np.array([_slot(bytes([letter]) + bytes(following)) for letter in _TAG_LETTERS], np.uint16)
        slots = np.bitwise_xor.outer(slots, contributions).ravel()
    return np.unique(slots, return_index=True)[1]
