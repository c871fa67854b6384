"""The wrapping of every stored document: a format number and a checksum around a msgpack body."""

from typing import TypeVar

import msgspec
from xxhash import xxh3_64_intdigest

from kvexport.backends.contract import Blobs
from kvexport.backends.errors import BadObjectError, GoneError
from kvexport.errors import StoreError

FORMAT = 3
KEY_MAPS, QUANTISED, PACKED, STREAMS, ERASURES = _OF_2 = ("key-maps", "quantised", "packed", "streams", "erasures")
ADDED_IDS, BLANK_ROWS, AMENDMENTS = _OF_3 = ("added-ids", "blank-rows", "amendments")
FEATURES = _OF_2 + _OF_3

Document = TypeVar("Document")


class _Numbered(msgspec.Struct):
    format: int  # All that a later format is sure to share with this one.


class _Envelope(_Numbered, omit_defaults=True):
    checksum: int
    body: bytes
    requires: tuple[str, ...] = ()


def pack(document: object, requires: tuple[str, ...] = ()) -> bytes:
    body = msgspec.msgpack.encode(document)
    return msgspec.msgpack.encode(_Envelope(FORMAT, xxh3_64_intdigest(body), body, requires))


def unpack(data: bytes, kind: type[Document], what: str) -> Document:
    try:
        number = msgspec.msgpack.decode(data, type=_Numbered).format
        if number > FORMAT:
            raise StoreError(
                f"{what} is in stored format {number}, but this kvexport reads formats up to {FORMAT}; upgrade kvexport"
            )
        envelope = msgspec.msgpack.decode(data, type=_Envelope)
        if number < 1 or xxh3_64_intdigest(envelope.body) != envelope.checksum:
            raise BadObjectError(f"{what} is damaged: its checksum is wrong")
        if unknown := [feature for feature in envelope.requires if feature not in FEATURES]:
            raise StoreError(f"{what} requires {unknown[0]!r:.80}, which this kvexport lacks; upgrade kvexport")
        return msgspec.msgpack.decode(envelope.body, type=kind)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise BadObjectError(f"{what} is damaged: {error}") from error


def load(blobs: Blobs, name: str, kind: type[Document], what: str) -> Document:
    data = blobs.get(name)
    if data is None:
        raise GoneError(f"{what} is gone from the store: it was pruned, evicted or deleted")
    return unpack(data, kind, what)
