"""A lookup request is measured against one snapshot and the limits, then checked, read and answered."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

import numpy as np
from msgspec import Struct
from msgspec.structs import replace

from kvexport.dtypes import Array
from kvexport.errors import EntryError, RequestError
from kvexport.server.messages import LookupRequest, TableQuery
from kvexport.server.service import metrics
from kvexport.server.service.limits import check_aliases, check_keys, check_reply, reply_bytes
from kvexport.server.settings import MIB, Settings
from kvexport.snapshots import queries
from kvexport.snapshots.info import TableInfo
from kvexport.snapshots.queries import Query, Rows
from kvexport.snapshots.snapshot import Snapshot

# A small lookup takes a few milliseconds at most.
_SMALL_KEYS = 4096
_SMALL_ENTRIES = 64
_SMALL_REPLY_BYTES = 2 * MIB

# The options that hold numbers, and the type that those have when they come as raw bytes.
_RAW_TYPES = {"offsets": "int64", "weights": "float32", "dot": "float32", "cosine": "float32"}


class Answer(Struct):
    model: str
    version: int
    tables: dict[str, Rows]


class Lookup:
    """Making one only measures the request, which is quick enough for the event loop however large that is."""

    def __init__(self, snapshot: Snapshot, request: LookupRequest, as_text: bool, settings: Settings) -> None:
        self.snapshot = snapshot
        self.queries: dict[str, Query] = {}
        self._request = request
        self._entries: dict[str, Any] = {}
        if len(request.tables) > _SMALL_ENTRIES:
            check_aliases(sum(asked.table is not None for asked in request.tables.values()))
        keys, size, tables, is_small = 0, 0.0, snapshot.tables, len(request.tables) <= _SMALL_ENTRIES
        for name, asked in request.tables.items():
            info = snapshot.table_info(name if asked.table is None else asked.table, by_row=asked.by_row)
            self._entries[name], rows = _entry(asked, info, settings)
            keys += rows
            # Rows that are pooled or scored are still read, so they count although the reply lacks them.
            size += reply_bytes(info, rows * info.dim, as_text and asked.dot is None and asked.cosine is None)
            is_small &= info.name in tables  # A plain matrix is read in chunks far larger than its rows.
        check_keys(keys, settings)
        check_reply(size, settings)
        self.keys, self.small = keys, is_small and keys <= _SMALL_KEYS and size <= _SMALL_REPLY_BYTES

    def prepare(self) -> None:
        """Check the keys and options. That comes before a shared read, so a bad key fails only its own request."""
        self.queries = self.snapshot.prepare(self._entries, self._request.missing or "zeros", self._request.dtype)

    def answer(self, read: list[Rows]) -> Answer:
        model = self.snapshot.model
        found = [(query.table.name, rows.found) for query, rows in zip(self.queries.values(), read, strict=True)]
        metrics.count_keys(model, self._request.version, found)  # Also the misses that fail the request.
        return Answer(model, self.snapshot.version, queries.answer(self.queries, read))

    def alone(self) -> Answer:
        self.prepare()
        return self.answer(self.snapshot.read(list(self.queries.values())))


def read_together(lookups: Sequence[Lookup]) -> list[list[Rows] | Exception]:
    """Give each prepared lookup of one snapshot its rows, or the error that is its own."""
    try:
        read = iter(lookups[0].snapshot.read([query for lookup in lookups for query in lookup.queries.values()]))
    except (EntryError, RequestError) as error:
        if len(lookups) == 1:
            return [error]
        return [read_together([lookup])[0] for lookup in lookups]
    return [list(islice(read, len(lookup.queries))) for lookup in lookups]


def _entry(asked: TableQuery, info: TableInfo, settings: Settings) -> tuple[TableQuery, int]:
    """Give the entry with arrays for its raw bytes, and the number of its keys, or of its bags if those are more."""
    if not (asked.offsets is asked.weights is asked.dot is asked.cosine is None):
        asked = replace(asked, **{field: _numbers(getattr(asked, field), field, info) for field in _RAW_TYPES})
    if asked.combiner is None or asked.offsets is not None:
        keys = _keys(asked.keys, info)
        return replace(asked, keys=keys), len(keys) if asked.offsets is None else max(len(keys), len(asked.offsets))
    if not isinstance(asked.keys, list):
        raise RequestError(
            f"with a combiner, the keys of {info.name!r} must be a list of lists or have offsets, "
            f"not {asked.keys!r:.80}"
        )
    check_keys(len(asked.keys), settings)
    bags = [_keys(bag, info) for bag in asked.keys]
    return replace(asked, keys=bags), max(len(bags), sum(map(len, bags)))


def _keys(given: Any, info: TableInfo) -> Any:
    if isinstance(given, bytes):
        if info.key_type == "string":
            raise RequestError(f"the keys of {info.name!r} are strings, not integers or raw bytes")
        return _raw(given, info.key_type, "keys", info)
    if not isinstance(given, list | np.ndarray):
        raise RequestError(f"the keys of {info.name!r} must be a list (with a combiner, of lists), not {given!r:.80}")
    return given


def _numbers(given: Any, field: str, info: TableInfo) -> Any:
    if isinstance(given, bytes):
        return _raw(given, _RAW_TYPES[field], field, info)
    if not isinstance(given, list | np.ndarray | None) and not (isinstance(given, str) and field in ("dot", "cosine")):
        raise RequestError(f"for {info.name!r}, {field} must be a list, not {given!r:.80}")
    return given


def _raw(given: bytes, dtype: str, field: str, info: TableInfo) -> Array:
    try:
        return np.frombuffer(given, dtype)
    except ValueError:
        raise RequestError(
            f"for {info.name!r}, the {len(given)} bytes of {field} are not whole {dtype} values"
        ) from None
