"""A segment of an embedded store: a database of its own, loaded once in key order and from then on only read."""

from __future__ import annotations

import json
import os
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import ExitStack, suppress
from itertools import islice, takewhile
from operator import itemgetter
from pathlib import Path
from typing import Any, NamedTuple, Protocol

from kvexport.backends.contract import ByteRows, Load, Values
from kvexport.backends.directory import StoreErrors, draft_of, sync
from kvexport.backends.errors import BadObjectError, GoneError
from kvexport.backends.forks import SharedHandles, refuse_inherited_writer
from kvexport.backends.mapped import MappedFile
from kvexport.backends.records import SCAN_BYTES, as_bytes, rows_within, total_bytes

BUCKET_BYTES = 2
_SYNC_AHEAD_BYTES = 4 << 20
_SEAL = "seal.json"
_AFTER_EVERY_KEY = b"\xff" * 17


class Loader(Protocol):
    def append(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
        """Raises unless the keys strictly ascend."""

    def finish(self) -> None:
        """Leave a complete database in the directory; the caller syncs it."""

    def close(self) -> None: ...


class Reader(Protocol):
    def get(self, keys: Sequence[bytes]) -> list[bytes | None]: ...

    def items(self, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        """This may stop early at damage, provided that a call that starts at the damage raises."""

    def view(self, key: bytes) -> memoryview:
        """A value where it lies. Only a driver that is `in_place` has that."""

    def count(self) -> int: ...

    def close(self) -> None: ...


class Driver(NamedTuple):
    """A driver holds all that differs between embedded stores."""

    scheme: str
    loader: Callable[[Path], Loader]
    reader: Callable[[MappedFile, bool], Reader]  # It is told whether the segment is packed, unlike those of format 1.
    disk_bytes: Callable[[Load], int]
    in_place: bool


class DirectorySegmentWriter:
    def __init__(self, path: Path, driver: Driver) -> None:
        self._path = path
        self._draft = draft_of(path)
        self._errors = StoreErrors(str(path))
        self._process = os.getpid()
        self._records = 0
        self._draft.mkdir()
        self._loader = driver.loader(self._draft)
        self._syncer = ThreadPoolExecutor(1, "kvexport-sync")
        self._syncing: Future[None] | None = None
        self._unsynced_bytes = 0

    def write(self, bucket: int, keys: ByteRows, values: Values) -> None:
        refuse_inherited_writer(self._process)
        if len(keys):
            with self._errors:
                self._loader.append(_stored_keys(bucket, as_bytes(keys)), as_bytes(values))
                self._sync_ahead(total_bytes(values))
            self._records += len(keys)

    def seal(self) -> None:
        refuse_inherited_writer(self._process)
        with self._errors:
            if self._syncing:
                self._syncing.result()
            self._loader.finish()
            sizes = {file.name: file.stat().st_size for file in sorted(self._draft.iterdir())}
            (self._draft / _SEAL).write_text(json.dumps({"records": self._records, "files": sizes, "packed": True}))
            self._sync_files()
            sync(self._draft)
            self._draft.rename(self._path)
            sync(self._path.parent)

    def close(self) -> None:
        self._syncer.shutdown()
        with self._errors:
            self._loader.close()

    def _sync_ahead(self, nbytes: int) -> None:
        """The disk works while we do, which leaves little for the seal to wait for."""
        self._unsynced_bytes += nbytes
        if self._unsynced_bytes >= _SYNC_AHEAD_BYTES and (self._syncing is None or self._syncing.done()):
            if self._syncing:
                self._syncing.result()  # A failed write is reported once, to whichever sync comes first.
            self._syncing, self._unsynced_bytes = self._syncer.submit(self._sync_files), 0

    def _sync_files(self) -> None:
        for path in self._draft.iterdir():
            sync(path)


class DirectorySegment:
    def __init__(self, path: Path, seal: dict[str, Any], driver: Driver, cleanup: ExitStack) -> None:
        self._path = path
        self._errors = StoreErrors(str(path), BadObjectError)
        self._records: int = seal["records"]
        self._sizes: dict[str, int] = seal["files"]
        self._check_files()
        self.whole = MappedFile(path / _data_file(seal), max(self._sizes.values()))
        cleanup.callback(self.whole.close)
        with self.whole:
            self._reader = driver.reader(self.whole, seal.get("packed", False))
            cleanup.callback(self._reader.close)
            if (found := self._reader.count()) != self._records:
                raise self._damaged(f"it has {found} records instead of {self._records}")

    def get(self, bucket: int, keys: Sequence[bytes]) -> list[bytes | None]:
        with self._errors, self.whole:
            return self._reader.get(_stored_keys(bucket, keys))

    def view(self, bucket: int, key: bytes) -> memoryview:
        with self._errors, self.whole:
            return self._reader.view(bucket.to_bytes(BUCKET_BYTES, "big") + key)

    def scan(self, bucket: int, start: bytes = b"") -> Iterator[tuple[list[bytes], list[bytes]]]:
        prefix = bucket.to_bytes(BUCKET_BYTES, "big")
        in_bucket = (prefix + _AFTER_EVERY_KEY,).__gt__
        position, rows = prefix + start, 1  # The first record tells how many make a batch.
        while True:
            with self._errors, self.whole:
                items = list(islice(takewhile(in_bucket, self._reader.items(position)), rows))
            if not items:
                return
            values = list(map(itemgetter(1), items))
            position, rows = items[-1][0] + b"\0", rows_within(SCAN_BYTES, values)
            yield list(map(itemgetter(slice(BUCKET_BYTES, None)), map(itemgetter(0), items))), values

    def count(self) -> int:
        with self._errors:
            self._check_files()
        return self._records

    def _check_files(self) -> None:
        for name, size in self._sizes.items():
            if (found := (self._path / name).stat().st_size) != size:
                raise self._damaged(f"{name} has {found} bytes instead of {size}")

    def _damaged(self, evidence: str) -> BadObjectError:
        return BadObjectError(f"{self._path} is damaged: {evidence}")


_open_segments: SharedHandles[DirectorySegment] = SharedHandles()


def open_segment(path: Path, driver: Driver) -> DirectorySegment:
    """Every path to a segment leads to the same handle, because LMDB refuses to open a file twice."""

    def open_anew() -> tuple[DirectorySegment, Callable[[], None]]:
        with ExitStack() as cleanup:
            return DirectorySegment(path, seal, driver, cleanup), cleanup.pop_all().close

    with suppress(FileNotFoundError):
        seal = json.loads((path / _SEAL).read_bytes())
        data = (path / _data_file(seal)).stat()  # No other file gets its number while a handle keeps it open.
        return _open_segments.get((data.st_dev, data.st_ino), open_anew)
    raise GoneError(f"{path} is missing, in whole or in part: it was pruned, never finished, or lost")


def _data_file(seal: dict[str, Any]) -> str:
    """The largest, which the driver maps."""
    sizes: dict[str, int] = seal["files"]
    return max(sizes, key=sizes.__getitem__)


def _stored_keys(bucket: int, keys: Sequence[bytes]) -> list[bytes]:
    prefix = bucket.to_bytes(BUCKET_BYTES, "big")
    return [prefix + key for key in keys]
