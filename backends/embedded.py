"""A store in a directory. LMDB and RocksDB share all of it except the driver inside a segment."""

from __future__ import annotations

import fcntl
import shutil
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

from kvexport.backends import segments
from kvexport.backends.contract import Load, Probe, Segment, SegmentWriter, Shelf
from kvexport.backends.directory import (
    DirectoryBlobs,
    StoreErrors,
    is_disk_full,
    list_directory,
    make_directory,
    sync,
    write_atomically,
)
from kvexport.backends.errors import BadObjectError, StoreError
from kvexport.backends.warming import page_in

_MARKER_SUFFIX = ".kvexport-store"
_MIN_RESERVE_BYTES = 32 << 10


class EmbeddedBackend:
    remote = False
    page_bytes = 1024

    def __init__(self, root: Path, driver: segments.Driver) -> None:
        self.location = f"{driver.scheme}://{str(root).replace('%', '%25').replace('?', '%3F')}"
        self.driver, self.in_place = driver, driver.in_place
        self.errors = StoreErrors(self.location)
        self._root = root
        self._marker = root / (driver.scheme + _MARKER_SUFFIX)

    def models(self) -> list[str]:
        with self.errors:
            self.check_ownership()
            models = self._root / "models"
            return sorted(
                entry.partition("+")[0] for entry in list_directory(models) if (models / entry / "catalog").exists()
            )

    def shelf(self, model: str) -> Shelf:
        return EmbeddedShelf(self, self._root / "models" / _directory_name(model))

    def bucket_count(self, load: Load) -> int:
        return 1

    def check_room(self, loads: Sequence[Load]) -> tuple[int, list[str]]:
        needed = sum(map(self.driver.disk_bytes, loads))
        with self.errors:
            self.check_ownership()
            free = shutil.disk_usage(next(path for path in (self._root, *self._root.parents) if path.exists())).free
        if needed > free:
            raise StoreError(
                f"{self.location}: not enough space on the disk: the export needs about {needed / 1e6:,.1f} MB and "
                f"{free / 1e6:,.1f} MB is free. Free some, for example with `kvexport prune`"
            )
        return needed, []

    def close(self) -> None:
        """There is nothing to release, since segments own their handles."""

    def check_ownership(self) -> None:
        """Raise unless the directory is absent, empty, or a store of this driver."""
        if self._marker.exists():
            return
        entries = sorted(name for name in list_directory(self._root) if name[0] != "." and name != "lost+found")
        if not entries or self._marker.name in entries:
            return
        for entry in entries:
            if entry.endswith(_MARKER_SUFFIX):
                scheme = entry.removesuffix(_MARKER_SUFFIX)
                raise StoreError(f"{self._root} is a {scheme} store. Open it as {scheme}://{self._root}")
        raise StoreError(
            f"{self._root} is not a kvexport store and is not empty (it holds {entries[0]!r}). "
            "Choose a new or empty directory"
        )

    def claim(self) -> None:
        """Make the directory a store. The marker is empty and comes first, so racing processes all succeed."""
        if not self._marker.exists():
            self.check_ownership()
            make_directory(self._root)
            self._marker.touch()
            sync(self._root)


def _directory_name(model: str) -> str:
    """Names that differ only in case stay apart on file systems that ignore it."""
    capitals = sum(1 << position for position, letter in enumerate(model) if letter.isupper())
    return f"{model}+{capitals:x}" if capitals else model


class EmbeddedShelf(DirectoryBlobs):
    def __init__(self, backend: EmbeddedBackend, home: Path) -> None:
        super().__init__(home / "objects")
        self._backend = backend
        self._errors = backend.errors
        self._home = home

    def catalog(self) -> bytes | None:
        with self._errors, suppress(FileNotFoundError):
            self._backend.check_ownership()
            return (self._home / "catalog").read_bytes()
        return None

    def swap_catalog(self, expected: bytes | None, new: bytes) -> bool:
        with self._errors:
            self._prepare()
            with (self._home / "lock").open("ab") as lock:
                fcntl.flock(lock, fcntl.LOCK_EX)
                try:
                    if self.catalog() != expected:
                        return False
                    self._write_catalog(new)
                    return True
                finally:
                    fcntl.flock(lock, fcntl.LOCK_UN)  # Closing would leave it to a child forked meanwhile.

    def create_segment(self, name: str, buckets: range) -> SegmentWriter:
        with self._errors:
            self._prepare()
            return segments.DirectorySegmentWriter(self._path / name, self._backend.driver)

    def open_segment(self, name: str) -> Segment:
        with StoreErrors(self._backend.location, BadObjectError):
            return segments.open_segment(self._path / name, self._backend.driver)

    def prefetch(self, segments: Collection[str]) -> None:
        with suppress(OSError):
            page_in([file for name in segments for file in (self._path / name).iterdir()])

    def fetch(self, probes: Sequence[Probe]) -> list[bytes | None]:
        values: list[bytes | None] = []
        for segment, bucket, keys in probes:
            assert isinstance(segment, segments.DirectorySegment)
            values += segment.get(bucket, keys)
        return values

    def _prepare(self) -> None:
        self._backend.claim()
        super()._prepare()

    def _write_catalog(self, catalog: bytes) -> None:
        """On a full disk the reserve file gives way, so that a rollback or a prune can still be recorded."""
        path, draft, reserve = (self._home / name for name in ("catalog", "catalog.new", "reserve"))
        try:
            write_atomically(path, draft, [catalog], durable=True)
        except OSError as error:
            if not is_disk_full(error):
                raise
            reserve.unlink(missing_ok=True)
            write_atomically(path, draft, [catalog], durable=True)
        with suppress(OSError), reserve.open("ab") as file:  # The swap is done, however much of this fits.
            file.write(bytes(max(0, _MIN_RESERVE_BYTES + 2 * len(catalog) - file.tell())))
