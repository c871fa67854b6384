"""Compressed files, known by their first bytes and opened through fsspec."""

import io
from collections.abc import Iterator
from contextlib import contextmanager
from typing import BinaryIO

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
    if compression := compression_of(file):
        import fsspec  # Late, so that local files that are not compressed do not pay for it.

        if compression not in fsspec.available_compressions():
            return f"is compressed with {compression}; run: pip install 'kvexport[compression]'"
    if compression == "zip" and len(members := _members(file)) != 1:
        return f"is a zip archive of {len(members)} files, such as {members[:4]}; unzip it and pass one"
    return None


@contextmanager
def open_decompressed(file: Location) -> Iterator[BinaryIO]:
    if reason := why_unopenable(file):
        raise CheckpointError(f"{file} {reason}")
    with file.open() as raw:
        if not (compression := compression_of(file)):
            yield raw
            return
        from fsspec.compression import compr

        try:
            member = {"filename": _members(file)[0]} if compression == "zip" else {}
            yield io.BufferedReader(compr[compression](raw, mode="rb", **member))
        except CheckpointError:
            raise
        except Exception as error:  # Each decompressor has errors of its own.
            raise CheckpointError(
                f"{file}: its {compression} data is truncated or damaged ({error}); copy it again"
            ) from error


def decompressed_head(file: Location, size: int) -> bytes:
    """The first bytes of the content; empty for anything but a file that can be opened."""
    if not file.is_file() or why_unopenable(file):
        return b""
    with open_decompressed(file) as data:
        return data.read(size)


def _members(file: Location) -> list[str]:
    return [name for name in member_names(file) if not name.endswith("/") and not name.startswith("__MACOSX/")]
