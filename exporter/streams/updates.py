"""Updates: a stream's calls, kept as they were given, so that they can be applied to whichever version is the head."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from itertools import groupby
from typing import Literal

import numpy as np

from kvexport.dtypes import Array

NO_STEP = -1  # For rows of a stream that has never given a step. They take the head's, if it has one.
NOTHING = np.zeros(0, np.int64)
_OVERHEAD_BYTES = 600  # Of the objects of one update.

Call = Literal["add", "add_rows", "add_rows_by_number", "add_keys", "delete_rows"]


@dataclass(frozen=True)
class Update:
    call: Call
    name: str
    keys: Array  # Empty for a whole tensor.
    values: Array  # The tensor, the keys' vectors, or the ids' row numbers.
    steps: Array  # One for each key, or one for the tensor.

    def __len__(self) -> int:
        return len(self.steps)

    def __getitem__(self, index: Array) -> Update:
        if self.call == "add":
            return Update(self.call, self.name, self.keys, self.values, self.steps[index])
        values = self.values if self.call == "delete_rows" else self.values[index]
        return Update(self.call, self.name, self.keys[index], values, self.steps[index])

    @property
    def nbytes(self) -> int:
        texts = sum(map(len, self.keys)) + 48 * len(self.keys) if self.keys.dtype.hasobject else 0
        return self.keys.nbytes + self.values.nbytes + self.steps.nbytes + texts + _OVERHEAD_BYTES


def joined(updates: Iterable[Update]) -> Iterator[Update]:
    """As few updates as have the same effect."""
    for _, group in groupby(updates, lambda u: (u.call, u.name, u.keys.dtype, u.values.dtype, u.values.shape[1:])):
        *earlier, last = alike = list(group)
        if last.call == "add" or not earlier:
            yield last
        else:
            columns = (np.concatenate([getattr(update, of) for update in alike]) for of in ("keys", "values", "steps"))
            yield Update(last.call, last.name, *columns)
