"""Rows that stay in their checkpoint's file, while only their keys are set aside and sorted."""

from __future__ import annotations

import mmap
from pathlib import Path

import numpy as np
from msgspec import Struct

from kvexport.backends.contract import ByteRows
from kvexport.errors import CheckpointError

ROW_NUMBER = np.dtype(np.int64)


class RowsInFile(Struct, frozen=True):
    """Some megabytes of consecutive rows."""

    path: str
    offset: int
    rows: int
    row_bytes: int

    def read(self, *, mapped: bool) -> ByteRows:
        """Mapping touches only the rows that are used. But it kills a process whose file is cut short meanwhile."""
        skipped, size = self.offset % mmap.ALLOCATIONGRANULARITY, self.rows * self.row_bytes
        try:
            with Path(self.path).open("rb") as file:
                file.seek(start := self.offset - skipped)
                if mapped:
                    data = memoryview(mmap.mmap(file.fileno(), skipped + size, access=mmap.ACCESS_READ, offset=start))
                else:
                    data = memoryview(file.read(skipped + size))
            return np.frombuffer(data, np.uint8, size, skipped).reshape(self.rows, -1)
        except (OSError, ValueError) as error:
            raise CheckpointError(
                f"{self.path} changed while it was being read ({error}); export it once it is complete"
            ) from None
