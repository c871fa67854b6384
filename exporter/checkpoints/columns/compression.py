"""Compressed files, known by their first bytes and opened through fsspec."""

from __future__ import annotations

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO, cast

from kvexport.checkpoints.files import Location
from kvexport.checkpoints.spans import ZIP_MAGIC, member_names
from kvexport.errors import CheckpointError

SUFFIXES = (".gz", ".bz2", ".xz", ".lzma", ".zst", ".zstd", ".lz4", ".zip")
_SIGNATURES = {
    "gzip": (b"\x1f\x8b",),
    "bz2": tuple(b"BZh%d%b" % (level, block) for level in range(1, 10) for block in (b"1AY&SY", b"\x17rE8P\x90")),
    "xz": (b"\xfd7zXZ\0",),
    "lzma": (b"]\0\0",),
    "zstd": (b"\x28\xb5\x2f\xfd",),
    "lz4": (b"\x04\x22\x4d\x18",),
    "zip": (ZIP_MAGIC,),
}


def compression_of(file: Location) -> str | None:
    """By fsspec's name for it."""
    head = file.head(10)
    return next((name for name, signatures in _SIGNATURES.items() if head.startswith(signatures)), None)


def why_unopenable(file: Location) -> str | None:
    """Follows the file's name."""
    compression = compression_of(file)
    if compression and compression not in _openers():
        return f"is compressed with {compression}; run: pip install 'kvexport[compression]'"
    if compression == "zip" and len(members := _members(file)) != 1:
        return f"is a zip archive of {len(members)} files, such as {members[:4]}; unzip it and pass one"
    return None


@contextmanager
def open_decompressed(file: Location) -> Iterator[BinaryIO]:
    if reason := why_unopenable(file):
        raise CheckpointError(f"{file} {reason}")
    with file.open() as raw:
        yield _decompressed(file, raw)


def decompressed_head(file: Location, size: int) -> bytes:
    """The first bytes of the content; empty for anything but a file that can be opened."""
    if not file.is_file() or why_unopenable(file):
        return b""
    with open_decompressed(file) as data:
        return data.read(size)


def stored_size(file: Location, size: int) -> int:
    """About how many of the file's bytes hold the first `size` bytes of its content."""
    with file.open() as raw, _decompressed(file, raw) as data:
        data.read(size)
        return raw.tell()


def _openers() -> dict[str, Any]:
    from fsspec.compression import compr  # Late, so that local files that are not compressed do not pay for fsspec.

    return dict(compr)


def _members(file: Location) -> list[str]:
    return [name for name in member_names(file) if not name.endswith("/") and not name.startswith("__MACOSX/")]


def _decompressed(file: Location, raw: BinaryIO) -> BinaryIO:
    compression = compression_of(file)
    return cast(BinaryIO, io.BufferedReader(_Content(file, raw, compression))) if compression else raw


class _Content(io.RawIOBase):
    """Reads forwards only, and gives one error for the many that the decompressors raise."""

    def __init__(self, file: Location, raw: BinaryIO, compression: str) -> None:
        self._file, self._compression = file, compression
        member = {"filename": _members(file)[0]} if compression == "zip" else {}
        with self._naming_damage():
            self._data = _openers()[compression](raw, mode="rb", **member)

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        with self._naming_damage():
            data = self._data.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)

    @contextmanager
    def _naming_damage(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError:
            raise
        except Exception as error:
            raise CheckpointError(
                f"{self._file}: its {self._compression} data is truncated or damaged ({error}); copy it again"
            ) from error
