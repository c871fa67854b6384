"""Bringing a store's files into memory before lookups need them. Files that would push out much else stay on disk."""

import mmap
import os
import threading
from collections.abc import Collection, Sequence
from contextlib import suppress
from pathlib import Path

import numpy as np

from kvexport.backends.errors import StoreError
from kvexport.backends.mapped import MappedFile
from kvexport.backends.room import fits_in_memory

_HINT_BYTES = 128 << 10  # At one hint Linux reads no more than the disk's read-ahead, and this is its default.
_TOUCH_BYTES = 16 << 20
_PATIENCE_SECONDS = 1.0


def page_in(files: Sequence[Path]) -> None:
    """Into the page cache, from which RocksDB drops what it writes."""
    if fits_in_memory(sum(file.stat().st_size for file in files)):
        for file in files:
            _hint(file)


def warm(files: Collection[MappedFile]) -> None:
    """Into this process's mappings, in the background. Files in the page cache take a moment, which is waited for."""
    fresh = [file for file in files if not file.warmed]
    if fresh and fits_in_memory(sum(file.size for file in files)):
        for file in fresh:
            file.warmed = True
        thread = threading.Thread(target=_touch_all, args=[fresh], name="kvexport-warm", daemon=True)
        thread.start()
        thread.join(_PATIENCE_SECONDS)


def _touch_all(files: list[MappedFile]) -> None:
    for file in files:
        with suppress(OSError, StoreError):  # It may have been closed, pruned or damaged, which lookups will tell.
            _hint(file.path)
            for start in range(0, file.size, _TOUCH_BYTES):
                with file:
                    np.frombuffer(file.data(), np.uint8)[start : start + _TOUCH_BYTES : mmap.PAGESIZE].max()
            file.cold = False


def _hint(file: Path) -> None:
    if hasattr(os, "posix_fadvise"):
        with file.open("rb") as opened:
            for start in range(0, file.stat().st_size, _HINT_BYTES):
                os.posix_fadvise(opened.fileno(), start, _HINT_BYTES, os.POSIX_FADV_WILLNEED)
