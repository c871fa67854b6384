"""RocksDB as the driver of a segment: one SST file, ingested into a database of its own."""

from __future__ import annotations

import os
import tempfile
from collections import deque
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import cast

import rocksdict

from kvexport.backends.contract import Load
from kvexport.backends.forks import no_fork
from kvexport.backends.mapped import MappedFile
from kvexport.backends.segments import BUCKET_BYTES, Driver

_RECORD_OVERHEAD_BYTES = 11  # Each record has three lengths and a sequence number.
_BLOCK_BYTES = 1024
_SMALL_FILE_BYTES = 128 << 10
_SHARED_MEMORY = "/dev/shm"


def _options(*, mapped: bool = True) -> rocksdict.Options:
    """RocksDB checks a file's index only when it opens it, so in a mapped file later damage could crash the process.

    The index is therefore compressed, which makes RocksDB keep a copy. Rows rarely shrink enough
    to be stored so. Nor does a very small file's index, so such a file is not mapped.
    """
    table = rocksdict.BlockBasedOptions()
    table.disable_cache()  # Blocks are read from the page cache, which all processes share.
    table.set_block_restart_interval(8)
    table.set_block_size(_BLOCK_BYTES)  # A lookup checks a whole block, so it should be little more than one value.
    options = rocksdict.Options(raw_mode=True)
    options.set_block_based_table_factory(table)
    options.set_compression_type(rocksdict.DBCompressionType.snappy())  # It tries a small block twice as fast as LZ4.
    options.set_allow_mmap_reads(mapped)
    options.set_advise_random_on_open(False)  # Without read-ahead, a cold scan takes a disk read for every page.
    options.set_max_open_files(-1)  # Open the SST file at once and keep it open.
    options.set_max_file_opening_threads(1)
    options.set_manifest_preallocation_size(0)
    options.set_stats_dump_period_sec(0)
    options.set_stats_persist_period_sec(0)
    return options


class _Loader:
    def __init__(self, path: Path) -> None:
        self._path = path
        self._table_file = str(path / "load.sst")
        self._table: rocksdict.SstFileWriter | None = None  # RocksDB cannot finish a file without records.

    def append(self, keys: Sequence[bytes], values: Sequence[bytes]) -> None:
        if len(keys) != len(values):
            raise ValueError(f"{len(keys)} keys came with {len(values)} values")
        if self._table is None:
            self._table = rocksdict.SstFileWriter(_options())
            self._table.open(self._table_file)
        deque(map(self._table.__setitem__, keys, values), maxlen=0)

    def finish(self) -> None:
        # A database that is open for writing runs a timer thread, which a child would wait for.
        with no_fork, rocksdict.Rdict(str(self._path), _options()) as database:
            if self._table is not None:
                self._table.finish()
                moving = rocksdict.IngestExternalFileOptions()
                moving.set_move_files(True)
                database.ingest_external_file([self._table_file], moving)
        for file in list(self._path.iterdir()):
            if not (file.suffix == ".sst" or file.name.startswith(("CURRENT", "MANIFEST"))):
                file.unlink()  # A reader needs no logs, locks or options.

    def close(self) -> None:
        self._table = None


class _Reader:
    def __init__(self, data: MappedFile, packed: bool) -> None:
        mapped = not packed or data.size > _SMALL_FILE_BYTES
        # rocksdict writes a file into every directory that it opens, even read-only, so it is shown one of links.
        # Shared memory is there when the disk is full or the root file system is read-only.
        with tempfile.TemporaryDirectory(dir=_SHARED_MEMORY if os.access(_SHARED_MEMORY, os.W_OK) else None) as links:
            for file in data.path.parent.iterdir():
                Path(links, file.name).symlink_to(file)
            self._database = rocksdict.Rdict(
                links, _options(mapped=mapped), access_type=rocksdict.AccessType.read_only()
            )

    def get(self, keys: Sequence[bytes]) -> list[bytes | None]:
        with no_fork:  # It takes locks of its own while other Python threads run.
            # A batch has a fixed cost of about one more key.
            values = [self._database.get(keys[0])] if len(keys) == 1 else self._database.get(list(keys))
        return cast("list[bytes | None]", values)

    def items(self, start: bytes) -> Iterator[tuple[bytes, bytes]]:
        # The quick iterator takes a damaged block for the end; only this one can tell them apart.
        cursor = self._database.iter()
        cursor.seek(start)
        cursor.status()
        return cast("Iterator[tuple[bytes, bytes]]", self._database.items(from_key=start))

    def view(self, key: bytes) -> memoryview:
        raise ValueError("RocksDB cannot read values in place")

    def count(self) -> int:
        return sum(file["num_entries"] for file in self._database.live_files())

    def close(self) -> None:
        self._database.close()


def _disk_bytes(load: Load) -> int:
    return load.records * (_RECORD_OVERHEAD_BYTES + BUCKET_BYTES + load.key_bytes + load.value_bytes)


ROCKSDB = Driver("rocksdb", _Loader, _Reader, _disk_bytes, in_place=False)
