"""Compressed files, known by their first bytes."""

import bz2
import gzip
import io
import lzma
import re
import zipfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any, BinaryIO

from kvexport.checkpoints.files import Location
from kvexport.checkpoints.spans import member_names
from kvexport.errors import CheckpointError

SUFFIXES = (".gz", ".bz2", ".xz", ".lzma", ".zst", ".zstd", ".lz4", ".zip")
_SIGNATURE = re.compile(
    rb"(?P<gzip>\x1f\x8b)|(?P<bzip2>BZh[1-9](?:1AY&SY|\x17rE8P\x90))|(?P<xz>\xfd7zXZ\0|]\0\0)"
    rb"|(?P<zstd>\x28\xb5\x2f\xfd)|(?P<lz4>\x04\x22\x4d\x18)|(?P<zip>PK\x03\x04)"
)


def compression_of(file: Location) -> str | None:
    return found.lastgroup if (found := _SIGNATURE.match(file.head(10))) else None


def why_unopenable(file: Location) -> str | None:
    """Follows the file's name."""
    if compression_of(file) == "zip" and len(members := _members(file)) != 1:
        return f"is a zip archive of {len(members)} files, such as {members[:4]}; unzip it and pass one"
    return None


@contextmanager
def open_decompressed(file: Location) -> Iterator[BinaryIO]:
    if reason := why_unopenable(file):
        raise CheckpointError(f"{file} {reason}")
    with file.open() as raw:
        compression = compression_of(file)
        try:
            yield io.BufferedReader(_content(file, raw, compression)) if compression else raw
        except Exception as error:  # Each decompressor has errors of its own.
            if isinstance(error, CheckpointError) or not compression:
                raise
            raise CheckpointError(f"{file}: its {compression} data is truncated or damaged; copy it again") from error


def decompressed_head(file: Location, size: int) -> bytes:
    """The first bytes of the content; empty for anything but a file that can be opened."""
    if not file.is_file() or why_unopenable(file):
        return b""
    with open_decompressed(file) as data:
        return data.read(size)


def _content(file: Location, raw: BinaryIO, compression: str) -> Any:
    if compression in ("zstd", "lz4"):
        import pyarrow as pa

        return pa.CompressedInputStream(raw, compression)
    if compression == "zip":
        return zipfile.ZipFile(raw).open(_members(file)[0])
    return gzip.open(raw) if compression == "gzip" else bz2.open(raw) if compression == "bzip2" else lzma.open(raw)


def _members(file: Location) -> list[str]:
    return [name for name in member_names(file) if not name.endswith("/") and not name.startswith("__MACOSX/")]
