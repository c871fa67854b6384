"""A table of a version, as an embedding layer uses it."""

from __future__ import annotations

import threading
from collections import Counter
from collections.abc import Hashable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import lru_cache
from typing import Any

import numpy as np
import torch
from torch.nn import functional

from kvexport.dtypes import Array
from kvexport.errors import NotFoundError
from kvexport.keys import show_key
from kvexport.snapshots.info import TableInfo, TensorInfo
from kvexport.snapshots.queries import OnMissing, Rows
from kvexport.torch.arrays import as_tensor
from kvexport.torch.entries import takes_ids
from kvexport.torch.origins import values_of
from kvexport.torch.sources import Source
from kvexport.torch.watch import watched
from kvexport.torch.weights import Weight

Ids = Any  # A tensor, or for a table of string ids, an array or a list.
Padding = int | str | None

_COUNTING = threading.Lock()


@dataclass
class TableOptions:
    """What holds for the tables of every version."""

    device: torch.device
    missing: Mapping[Weight, OnMissing]
    padding: Mapping[Weight, Padding]
    missing_ids: Counter[str] = field(default_factory=Counter)


class _Ahead(threading.local):
    """The rows that one thread has fetched for its next lookups, by the content of their keys."""

    def __init__(self) -> None:
        self.rows: dict[Hashable, list[Rows]] = {}


class Table:
    def __init__(self, source: Source, info: TensorInfo, weight: Weight, options: TableOptions) -> None:
        self.source, self.name, self.weight, self.takes_ids = source, info.name, weight, takes_ids(info)
        self.dtype, self.device, self.ahead = weight.tensor.dtype, options.device, _Ahead()
        table = info if isinstance(info, TableInfo) else None
        self.takes_strings = bool(table and table.key_type == "string")
        self._missing = options.missing.get(weight, "default" if table and table.has_default else "error")
        self._has_matrix, self._options, self._layer_padding = bool(table and table.matrix), options, weight.padding_row
        self._padding_vectors: dict[int, Array] = {}

    def keys(self, ids: Ids) -> Array:
        if self.weight.zero_collision:
            ids = self.weight.zero_collision.preprocess(ids)
        keys: Array = values_of(ids) if isinstance(ids, torch.Tensor) else np.array(ids, object)
        return keys

    def entry(self, keys: Array) -> dict[str, Any]:
        """It never fails for a missing key, since that may be padding, or a wrong guess of `prefetch`."""
        missing = "default" if self._missing == "default" else "zeros"
        return {"table": self.name, "keys": keys.ravel(), "missing": missing}

    def embedding(
        self, ids: Ids, padding_idx: int | None = None, max_norm: float | None = None, norm_type: float = 2, **_: Any
    ) -> torch.Tensor:
        keys = self.keys(ids)
        rows = self._rows(ids, keys, self._layer_padding if padding_idx is None else padding_idx)[0]
        if max_norm is not None:
            rows = functional.embedding(_places(keys.size, self.device), rows, max_norm=max_norm, norm_type=norm_type)
        return rows if keys.ndim == 1 else rows.reshape(*keys.shape, rows.shape[1])

    def bags(self, ids: Ids, padding_idx: int | None) -> tuple[torch.Tensor, torch.Tensor, int | None]:
        """Give a small table, the ids' places in it and its padding row. PyTorch pools those as it would the whole."""
        keys = self.keys(ids)
        (rows, is_padding), places = self._rows(ids, keys, padding_idx, for_bags=True), _places(keys.size, self.device)
        first = int(is_padding.argmax()) if is_padding is not None and is_padding.any() else None
        if first is not None:
            places = places.masked_fill(torch.from_numpy(is_padding).to(self.device), first)
        return rows, places if keys.ndim == 1 else places.reshape(keys.shape), first

    def _rows(
        self, ids: Ids, keys: Array, padding_idx: int | None, *, for_bags: bool = False
    ) -> tuple[torch.Tensor, Array | None]:
        """Give a row for each key, and which keys pad. Rows fetched ahead serve once, as the model may alter them."""
        padding_row = None if padding_idx is None else padding_idx % len(self.weight.tensor)
        if (watch := watched.get()) and isinstance(ids, torch.Tensor) and not self.weight.zero_collision:
            if self.takes_ids:
                watch.saw_ids(self.weight.name, ids, padding_row, self._options.padding.get(self.weight, padding_row))
            else:
                watch.saw_row_numbers(self.weight.name, ids)
        ready, keys = self.ahead.rows.get(_content(keys)), keys.ravel()
        vectors, found = ready.pop() if ready else self.source.lookup({"rows": self.entry(keys)})[0]
        is_padding = None
        if padding_row is not None and self.takes_ids:
            vectors, found, is_padding = self._padded(keys, vectors, found, padding_row, for_bags)
        elif padding_row is not None:
            is_padding = keys == padding_row
        if not found.all():
            self._note_missing(keys[~found])
        return as_tensor(vectors, self.dtype, self.device), is_padding

    def _padded(
        self, keys: Array, vectors: Array, found: Array, row: int, for_bags: bool
    ) -> tuple[Array, Array, Array]:
        """The padding row has no id, so callers pad with its number, as in training, unless they chose another id."""
        is_chosen = self.weight in self._options.padding
        padding_id = self._options.padding.get(self.weight, "" if self.takes_strings else row)
        vector, is_padding = self._padding_vector(row, vectors), np.asarray(keys == padding_id)
        is_alike = (vectors == vector).all(1)
        # A bag leaves padding out, so there it matters whether an id has the padding row or only an equal one.
        in_doubt = found & ((is_padding & ~is_alike) | (for_bags & is_alike & ~is_padding))
        if not is_chosen and in_doubt.any():
            raise ValueError(
                f"{show_key(keys[in_doubt][0])} is an id of {self.weight.name!r}, but may also be its padding; "
                f"say which id pads, as with padding={{{self.weight.name!r}: -1}}, or None if none does"
            )
        falls_on_padding = is_alike & ~found & (self._missing == "default")
        return np.where(is_padding[:, None], vector, vectors), found | is_padding, is_padding | falls_on_padding

    def _padding_vector(self, row: int, like: Array) -> Array:
        if row not in self._padding_vectors:
            entry = {"table": self.name, "keys": [row], "by_row": True, "missing": "error"}
            stored = self.source.lookup({"row": entry})[0].vectors[0] if self._has_matrix else None
            self._padding_vectors[row] = np.zeros(like.shape[1], like.dtype) if stored is None else stored
        return self._padding_vectors[row]

    def _note_missing(self, keys: Array) -> None:
        with _COUNTING:
            self._options.missing_ids[self.weight.name] += len(keys)
        if self._missing == "error":
            others = f" and {len(keys) - 1} more" if len(keys) > 1 else ""
            raise NotFoundError(f"the table {self.name!r} lacks the key {show_key(keys[0])}{others}", "key")


def fetch_ahead(wanted: Iterable[tuple[Table | None, Sequence[Ids]]]) -> None:
    """Read in one lookup the ids that these tables will be asked for. None stands for a weight that was loaded."""
    asked = [(table, table.keys(ids)) for table, batches in wanted if table for ids in batches]
    if all(table.ahead.rows.get(_content(keys)) for table, keys in asked):
        return
    found = asked[0][0].source.lookup({str(number): table.entry(keys) for number, (table, keys) in enumerate(asked)})
    for table, _ in asked:
        table.ahead.rows.clear()
    for (table, keys), rows in zip(asked, found, strict=True):
        table.ahead.rows.setdefault(_content(keys), []).append(rows)


@lru_cache(64)
def _places(count: int, device: torch.device) -> torch.Tensor:
    return torch.arange(count, device=device)


def _content(keys: Array) -> Hashable:
    """A tensor's identity would not do, since the model may change its ids in place."""
    return tuple(keys.flat) if keys.dtype.hasobject else (keys.dtype, keys.tobytes())
