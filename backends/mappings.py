"""Unmapping the pages that an engine has read. Neither driver offers it, so this works on Linux only."""

import ctypes
import mmap
import os
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path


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
