"""What every backend does. It sees bytes: tensors, dtypes and versions are not its concern.

Each model has a shelf, which holds one mutable catalog and any number of immutable, named objects:
blobs, and segments of keyed records. Names come from kvexport (letters, digits, `.`, `_`, `-`), never from
a checkpoint. Every failure is a StoreError that names the store and no password. Everything here may be
called from several threads and processes at once, except that one segment writer belongs to one thread.
A forked child may go on using all that it inherits, but for segment writers.
"""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Sequence
from typing import NamedTuple, Protocol

import numpy as np
from numpy.typing import NDArray

from kvexport.backends.mapped import MappedFile

ByteRows = NDArray[np.uint8]  # A C-contiguous [n, width] array holds n byte strings of one length.
Values = ByteRows | Sequence[bytes]  # Each value has from 1 to MAX_VALUE_BYTES bytes.

MAX_BUCKETS = 1 << 16
MAX_VALUE_BYTES = 32 << 20
MAX_BLOB_BYTES = 256 << 20


class Load(NamedTuple):
    """The size of some records that are to be written."""

    records: int
    key_bytes: int  # Both sizes are those of one record.
    value_bytes: int


class Blobs(Protocol):
    def put(self, name: str, chunks: Sequence[bytes | memoryview], *, durable: bool = True) -> None:
        """Store the chunks, joined. Readers see all of it or none; an earlier blob of that name is replaced."""

    def get(self, name: str, start: int = 0, size: int | None = None) -> bytes | None:
        """The blob or a part of it, cut short at the blob's end; None if there is no such blob."""

    def names(self) -> list[str]:
        """Every object here, finished or not."""

    def remove(self, names: Collection[str]) -> None:
        """Free these objects, even when the store is full. Unknown names are ignored."""


class SegmentWriter(Protocol):
    def write(self, bucket: int, keys: ByteRows, values: Values) -> None:
        """Add records. Over all calls, (bucket, key) strictly ascends. Keys are 8 or 16 bytes."""

    def seal(self) -> None:
        """Return once the segment is whole and durable; raise if any record did not arrive."""

    def close(self) -> None:
        """Release handles, sealed or not. An unsealed segment can be removed but never read."""


class Segment(Protocol):
    """An open segment. Its handles are released when the last reference to it goes."""

    def scan(self, bucket: int, start: bytes = b"") -> Iterator[tuple[list[bytes], list[bytes]]]:
        """The bucket's keys from `start` on and their values, in key order, a few megabytes at a time."""

    def count(self) -> int:
        """How many records the store holds for it now, without reading them. Raises if it is not whole."""


class MappedSegment(Segment, Protocol):
    """A segment of a backend that is `in_place`."""

    @property
    def whole(self) -> MappedFile:
        """Views may be read only in this context. Entering it raises if that would crash the process."""

    def view(self, bucket: int, key: bytes) -> memoryview:
        """A value where it lies."""


Probe = tuple[Segment, int, Sequence[bytes]]  # It names a segment, a bucket, and some keys of one length.


class Shelf(Blobs, Protocol):
    def catalog(self) -> bytes | None:
        """The current catalog; None if there never was one. Writes nothing, so it works read-only."""

    def swap_catalog(self, expected: bytes | None, new: bytes) -> bool:
        """Replace the catalog, atomically and durably, if it is still `expected`. Works on a full store."""

    def create_segment(self, name: str, buckets: range) -> SegmentWriter:
        """Start a segment with these buckets (all below MAX_BUCKETS); some may stay empty. Values check themselves."""

    def open_segment(self, name: str) -> Segment:
        """This is cheap when it is already open. A segment that is gone raises here or when it is read."""

    def prefetch(self, segments: Collection[str]) -> None:
        """A hint that lookups are about to move to these segments. It never fails."""

    def fetch(self, probes: Sequence[Probe]) -> Iterable[bytes | None]:
        """The value of each key, in order. None means never written: lost data is a BadObjectError."""


class Backend(Protocol):
    @property
    def location(self) -> str:
        """The URL without its password."""

    @property
    def remote(self) -> bool:
        """Whether calls wait on a network, rather than on this machine's files."""

    @property
    def in_place(self) -> bool:
        """Whether a segment's values can be read where they lie, which suits a few very large ones."""

    @property
    def page_bytes(self) -> int:
        """The size of the smallest value whose overhead in this store is a small part of it."""

    def models(self) -> list[str]:
        """The models that have a catalog, sorted. Empty if nothing was ever stored; creates nothing."""

    def shelf(self, model: str) -> Shelf:
        """This does no I/O."""

    def bucket_count(self, load: Load) -> int:
        """Over how many buckets, a power of two, this store wants those records evenly spread."""

    def check_room(self, loads: Sequence[Load]) -> tuple[int, list[str]]:
        """The bytes that the records will take, and warnings about the store. Raises if they will not fit."""

    def close(self) -> None: ...
