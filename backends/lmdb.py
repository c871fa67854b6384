"""LMDB as the driver of a segment."""

from __future__ import annotations

import errno
import mmap
import os
import shutil
import struct
import zlib
from bisect import bisect_left
from collections.abc import Iterator, Sequence
from operator import itemgetter
from pathlib import Path
from typing import Any

import lmdb
import numpy as np

from kvexport.backends.contract import Load
from kvexport.backends.forks import no_fork
from kvexport.backends.mapped import MappedFile
from kvexport.backends.segments import BUCKET_BYTES, Driver, Reader

_DATA_FILE = "data.mdb"
_HEADERS_FILE = "headers.crc"
_TREE_FILE = "tree.crc"
_PAGE_HEADER = struct.Struct("=10xHI")  # Its flags, and for a large value, how many pages that takes.
_PAGE_SIZE = struct.Struct("=40xI")  # The first page holds it.
_META = struct.Struct("=128xQ8xQ")  # In the first two pages: the root's page, and the transaction that wrote it.
_TREE_PAGE = struct.Struct("=10xHH")  # Its flags, and where the pointers to its nodes end.
_NODE = struct.Struct("=IHH")  # The size of its value, its flags, and the size of its key.
_BRANCH, _OVERFLOW = 0x01, 0x04  # Flags of a page.
_LARGE_VALUE = 0x01  # The node has the number of the page at which its value starts.
_NO_PAGE = (1 << 64) - 1
_SMALLEST_PAGE_BYTES = 4096
_PAGE_HEADER_BYTES = 16
_NODE_BYTES = 10  # This covers a record's header and the pointer to it in its page.
_FIRST_MAP_BYTES = 1 << 30
_WINDOW_BYTES = 2 << 20

# From 3.0 the package bundles two LMDBs with different file formats, and an environment variable can pick either.
_FILE_FORMAT: dict[str, Any] = {"lib_version": 0} if int(lmdb.__version__.partition(".")[0]) >= 3 else {}


class _Loader:
    """The database is open only during a call.

    Otherwise its pages would pile up as ours, and a child forked meanwhile could never open it to read.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self._map_bytes = _FIRST_MAP_BYTES
        self.append([], [])  # Even a segment without records needs its data file.

    def append(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
        try:
            with no_fork, self._open() as environment, environment.begin(write=True) as transaction:
                _, added = transaction.cursor().putmulti(zip(keys, values, strict=True), append=True)
        except lmdb.MapFullError:
            self._map_bytes *= 2
            self.append(keys, values)
            return
        except lmdb.Error as error:
            if shutil.disk_usage(self._path).free < 1 << 20:  # LMDB reports a short write as an I/O error.
                raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC)) from error
            raise
        if added != len(keys):
            raise ValueError(f"{len(keys) - added} of {len(keys)} records were repeated or out of order")

    def finish(self) -> None:
        (self._path / _TREE_FILE).write_text(_checksum_tree(self._path))

    def close(self) -> None:
        """Nothing is open between calls."""

    def _open(self) -> lmdb.Environment:
        return lmdb.open(
            str(self._path), map_size=self._map_bytes, mode=0o666, lock=False, sync=False, create=False, **_FILE_FORMAT
        )


class _PackedReader:
    """It finds the few large values in the file itself, since LMDB's binding reads every page of a value it gives."""

    def __init__(self, file: MappedFile) -> None:
        _check(file.path.parent, _TREE_FILE)
        self._file, (self._page_bytes,) = file, _PAGE_SIZE.unpack(file.read(0, _PAGE_SIZE.size))
        metas = (_META.unpack(file.read(number * self._page_bytes, _META.size)) for number in (0, 1))
        root, _ = max(metas, key=itemgetter(1))
        self._places = dict(self._walk(root)) if root != _NO_PAGE else {}
        self._keys = list(self._places)

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        return [self._file.read(*self._places[key]) if key in self._places else None for key in keys]

    def items(self, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        return ((key, self._file.read(*self._places[key])) for key in self._keys[bisect_left(self._keys, start) :])

    def view(self, key: bytes) -> memoryview:
        start, size = self._places[key]
        return self._file.data()[start : start + size]

    def count(self) -> int:
        return len(self._places)

    def close(self) -> None:
        """The file is its segment's."""

    def _walk(self, number: int) -> Iterator[tuple[bytes, tuple[int, int]]]:
        """Each key under a page of the tree, in order, with the start and the size of its value."""
        page = self._file.read(start := number * self._page_bytes, self._page_bytes)
        flags, pointers_end = _TREE_PAGE.unpack_from(page)
        for (node,) in struct.iter_unpack("=H", page[_PAGE_HEADER_BYTES:pointers_end]):
            size, node_flags, key_bytes = _NODE.unpack_from(page, node)
            key, value = page[node + _NODE.size :][:key_bytes], node + _NODE.size + key_bytes
            if flags & _BRANCH:  # Its nodes have a page's number in place of the size and flags.
                yield from self._walk(size | node_flags << 32)
            elif node_flags & _LARGE_VALUE:
                yield key, (struct.unpack_from("=Q", page, value)[0] * self._page_bytes + _PAGE_HEADER_BYTES, size)
            else:
                yield key, (start + value, size)


class _RowsReader:
    """For a segment of format 1, which has a record for each row."""

    def __init__(self, path: Path) -> None:
        self._path, self._checked = path, False
        self._environment = lmdb.open(str(path), readonly=True, lock=False, create=False, **_FILE_FORMAT)

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        with self._environment.begin() as transaction:
            return list(map(transaction.get, keys))

    def items(self, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        # A lookup that meets a bad page raises, but a cursor that steps onto one aborts the process.
        if not self._checked:
            _check(self._path, _HEADERS_FILE)
            self._checked = True
        cursor = self._environment.begin().cursor()
        return cursor.iternext() if cursor.set_range(start) else iter(())

    def view(self, key: bytes) -> memoryview:
        raise ValueError("it is not packed")

    def count(self) -> int:
        return self._environment.stat()["entries"]

    def close(self) -> None:
        self._environment.close()


def _reader(file: MappedFile, packed: bool) -> Reader:
    return _PackedReader(file) if packed else _RowsReader(file.path.parent)


def _check(path: Path, checksum_file: str) -> None:
    if _CHECKSUMS[checksum_file](path) != (path / checksum_file).read_text():
        raise ValueError(f"its data file is damaged: it does not match {checksum_file}")


def _checksum_tree(path: Path) -> str:
    """Covers all but the bytes of large values, which are skipped."""
    checksum = offset = 0
    with (path / _DATA_FILE).open("rb", buffering=0) as file:
        if hasattr(os, "posix_fadvise"):
            os.posix_fadvise(file.fileno(), 0, 0, os.POSIX_FADV_RANDOM)
        (page_bytes,) = _PAGE_SIZE.unpack(file.read(_PAGE_SIZE.size))
        while page := os.pread(file.fileno(), min(page_bytes, _WINDOW_BYTES), offset):
            flags, pages = _PAGE_HEADER.unpack_from(page)
            checksum = zlib.crc32(page[:_PAGE_HEADER_BYTES] if flags == _OVERFLOW else page, checksum)
            offset += page_bytes * (max(1, pages) if flags == _OVERFLOW else 1)
    return f"{checksum:08x}"


def _checksum_page_headers(path: Path) -> str:
    checksum = 0
    with (path / _DATA_FILE).open("rb") as file:
        size = file.seek(0, os.SEEK_END)
        for start in range(0, size, _WINDOW_BYTES):
            window = np.memmap(file, mode="r", offset=start, shape=min(_WINDOW_BYTES, size - start))
            checksum = zlib.crc32(window.reshape(-1, _SMALLEST_PAGE_BYTES)[:, :_PAGE_HEADER_BYTES].tobytes(), checksum)
    return f"{checksum:08x}"


_CHECKSUMS = {_TREE_FILE: _checksum_tree, _HEADERS_FILE: _checksum_page_headers}


def _disk_bytes(load: Load) -> int:
    room = mmap.PAGESIZE - _PAGE_HEADER_BYTES
    node = _NODE_BYTES + BUCKET_BYTES + load.key_bytes
    if node + load.value_bytes <= room // 2:
        pages = 1 / (room // (node + load.value_bytes))
    else:  # The value moves to pages of its own, and an 8-byte page number takes its place.
        pages = (node + 8) / room + -(-(_PAGE_HEADER_BYTES + load.value_bytes) // mmap.PAGESIZE)
    return int(load.records * pages * mmap.PAGESIZE)


LMDB = Driver("lmdb", _Loader, _reader, _disk_bytes, in_place=True)
