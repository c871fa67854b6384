"""Bringing a segment's pages into memory, and unmapping them. Neither driver offers it; this works on Linux only."""

import ctypes
import mmap
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from pathlib import Path

_HINT_BYTES = 128 << 10  # At one hint Linux reads no more than the disk's read-ahead, and this is its default.


def page_in(files: Sequence[Path]) -> None:
    """Unless they would push out much of what is being served: RocksDB drops all that it writes from the page cache."""
    import psutil

    sizes = [file.stat().st_size for file in files]
    if hasattr(os, "posix_fadvise") and sum(sizes) <= psutil.virtual_memory().available // 2:
        for file, size in zip(files, sizes, strict=True):
            with file.open("rb") as opened:
                for start in range(0, size, _HINT_BYTES):
                    os.posix_fadvise(opened.fileno(), start, _HINT_BYTES, os.POSIX_FADV_WILLNEED)


def mappings_of(descriptor: int) -> list[range]:
    """The addresses at which this process has the file mapped, shared and read-only."""
    with suppress(OSError):
        path = os.fsencode(Path(f"/proc/self/fd/{descriptor}").readlink())
        lines = (line.split(maxsplit=5) for line in Path("/proc/self/maps").read_bytes().splitlines())
        spans = (fields[0].split(b"-") for fields in lines if fields[1] == b"r--s" and fields[5:] == [path])
        return [range(int(start, 16), int(stop, 16)) for start, stop in spans]
    return []


def release(mappings: Iterable[range]) -> None:
    for mapping in mappings:
        ctypes.CDLL(None).madvise(ctypes.c_void_p(mapping.start), ctypes.c_size_t(len(mapping)), mmap.MADV_DONTNEED)
