"""One lookup request against one snapshot: measured against the limits first, and only then read."""

from __future__ import annotations

from collections.abc import Callable
from functools import cache
from typing import Any

import numpy as np

from kvexport.dtypes import dtype_named
from kvexport.errors import NotFoundError
from kvexport.reading.info import TableInfo, TensorInfo
from kvexport.reading.snapshot import Rows, Snapshot
from kvexport.server import metrics
from kvexport.server.failures import Failure
from kvexport.server.messages import LookupReply, LookupRequest, TableQuery, TableRows
from kvexport.server.replies import JSON, Reply, document, dtype_name, spelled
from kvexport.server.settings import MIB, Settings

# A small lookup takes a few milliseconds at most.
_SMALL_KEYS = 2048
_SMALL_TABLES = 64
_SMALL_REPLY_BYTES = 2 * MIB

Render = Callable[[Snapshot, dict[str, Rows], str], Reply]


class Lookup:
    def __init__(self, snapshot: Snapshot, request: LookupRequest, media_type: str, settings: Settings) -> None:
        self._snapshot = snapshot
        self._request = request
        self._media_type = media_type
        self._tables: list[tuple[str, TableInfo, TableQuery, Any]] = []
        count, size, all_tables = 0, 0.0, True
        for name, query in request.tables.items():
            info = snapshot.table_info(name)
            if query.combiner is None:
                keys = _keys(query.keys, info)
                rows = len(keys)
            else:
                keys = _bags(query.keys, info, settings)
                rows = max(len(keys), sum(map(len, keys)))
            count += rows
            size += reply_bytes(info, rows * info.dim, media_type)
            all_tables &= info.name in snapshot.tables  # A plain matrix is read in chunks far larger than its rows.
            self._tables.append((name, info, query, keys))
        check_keys(count, settings)
        check_reply(size, settings)
        self.small = (
            all_tables and count <= _SMALL_KEYS and size <= _SMALL_REPLY_BYTES and len(self._tables) <= _SMALL_TABLES
        )

    def answer(self, render: Render) -> Reply:
        rows = {name: self._read(info, query, keys) for name, info, query, keys in self._tables}
        return render(self._snapshot, rows, self._media_type)

    def _read(self, info: TableInfo, query: TableQuery, keys: Any) -> Rows:
        read = self._snapshot.lookup
        try:
            rows = read(
                info.name,
                keys,
                missing=query.missing or self._request.missing or "zeros",
                dtype=query.dtype or self._request.dtype,
                combiner=query.combiner,
                weights=query.weights,
            )
        except NotFoundError:
            self._count(info, read(info.name, keys, combiner=query.combiner))  # These misses matter most of all.
            raise
        self._count(info, rows)
        return rows

    def _count(self, info: TableInfo, rows: Rows) -> None:
        asked = len(rows.found)
        metrics.count_keys(self._snapshot.model, info.name, asked, asked - int(np.count_nonzero(rows.found)))


def render_v1(snapshot: Snapshot, rows: dict[str, Rows], media_type: str) -> Reply:
    tables = {
        name: TableRows(
            dtype_name(vectors.dtype), vectors.shape, spelled(vectors, media_type), spelled(found, media_type)
        )
        for name, (vectors, found) in rows.items()
    }
    return document(LookupReply(snapshot.model, snapshot.version, tables), media_type)


def reply_bytes(info: TensorInfo, values: int, media_type: str) -> float:
    """About how much room that many of a tensor's values take in a reply."""
    if info.dtype == "string":
        return values * (4 + info.nbytes / max(1, int(np.prod(info.shape))))
    return values * _value_bytes(info.dtype, media_type)


def check_keys(count: int, settings: Settings) -> None:
    if count > settings.max_keys:
        limit = f"the limit is {settings.max_keys} (--max-keys)"
        raise Failure(413, "too_many_keys", f"the request has {count} keys or bags, and {limit}; split it")


def check_reply(size: float, settings: Settings) -> None:
    if size > settings.max_reply_mb * MIB:
        limit = f"the limit is {settings.max_reply_mb:g} (--max-reply-mb)"
        advice = "ask for fewer keys or a slice, or for a binary format"
        raise Failure(413, "reply_too_large", f"the reply would take about {size / MIB:.2f} MiB, and {limit}; {advice}")


@cache
def _value_bytes(dtype: str, media_type: str) -> int:
    size = dtype_named(dtype).itemsize
    return 3 * max(size, 4) if media_type == JSON else size


def _keys(given: Any, info: TableInfo) -> Any:
    if isinstance(given, list | np.ndarray):
        return given
    if not isinstance(given, bytes) or info.key_type == "string":
        raise ValueError(f"the keys of {info.name!r} must be a list (with a combiner, of lists), not {given!r:.80}")
    if len(given) % 8:
        raise ValueError(f"raw keys take 8 bytes each, but those of {info.name!r} have {len(given)} bytes")
    return np.frombuffer(given, info.key_type)


def _bags(given: Any, info: TableInfo, settings: Settings) -> Any:
    if not isinstance(given, list | np.ndarray):
        raise ValueError(f"with a combiner, the keys of {info.name!r} must be a list of lists, not {given!r:.80}")
    check_keys(len(given), settings)
    return [_keys(bag, info) for bag in given]
