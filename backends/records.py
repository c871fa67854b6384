"""Handle batches of records without a Python statement per row."""

from __future__ import annotations

from collections.abc import Sequence

import numpy as np

from kvexport.backends.contract import Values

SCAN_BYTES = 4 << 20


def as_bytes(rows: Values) -> Sequence[bytes]:
    if not isinstance(rows, np.ndarray):
        return rows
    strings: list[bytes] = np.ascontiguousarray(rows).view(f"V{rows.shape[1]}").ravel().tolist()
    return strings


def total_bytes(rows: Values) -> int:
    return rows.nbytes if isinstance(rows, np.ndarray) else sum(map(len, rows))


def rows_within(budget: int, sample: Values) -> int:
    """How many records with values like these, keys and bookkeeping included, take about `budget` bytes."""
    return max(1, budget // (total_bytes(sample) // max(1, len(sample)) + 32))
