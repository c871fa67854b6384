"""A lookup request is measured against one snapshot and the limits, then checked, read and answered."""

from collections.abc import Sequence
from itertools import islice
from typing import Any

from msgspec import Struct

from kvexport.errors import EntryError, RequestError
from kvexport.search.ranking import Best
from kvexport.server.messages import LookupRequest
from kvexport.server.service import entries, metrics
from kvexport.server.service.limits import check_aliases, check_keys, check_reply, check_searches, reply_bytes
from kvexport.server.settings import MIB, Settings
from kvexport.snapshots.queries import Query, Rows
from kvexport.snapshots.snapshot import Snapshot

# A small lookup takes a few milliseconds at most.
_SMALL_KEYS = 4096
_SMALL_ENTRIES = 64
_SMALL_REPLY_BYTES = 2 * MIB


class Answer(Struct):
    model: str
    version: int
    tables: dict[str, Rows | Best]


class Lookup:
    """Making one only measures the request, which is quick enough for the event loop however large that is."""

    def __init__(self, snapshot: Snapshot, request: LookupRequest, as_text: bool, settings: Settings) -> None:
        self.snapshot = snapshot
        self.queries: dict[str, Query] = {}
        self.is_search = False
        self._request, self._as_text, self._settings = request, as_text, settings
        self._entries: dict[str, Any] = {}
        if len(request.tables) > _SMALL_ENTRIES:
            check_aliases(sum(asked.table is not None for asked in request.tables.values()))
        keys, size, tables, is_small = 0, 0.0, snapshot.tables, len(request.tables) <= _SMALL_ENTRIES
        for name, asked in request.tables.items():
            if (info := tables.get(name)) and asked.is_bare():
                self._entries[name] = bare = entries.of_keys(asked.keys, info)
                rows = len(bare)
            else:
                info = snapshot.table_info(name if asked.table is None else asked.table, by_row=asked.by_row)
                is_small &= info.name in tables  # A plain matrix is read in chunks far larger than its rows.
                self.is_search |= asked.top is not None
                self._entries[name], rows, excluded = entries.with_options(asked, info, settings)
                keys += excluded
            keys += rows
            # Rows that are pooled or scored are still read, so they count although the reply lacks them.
            size += reply_bytes(info, rows * info.dim, as_text and asked.dot is None and asked.cosine is None)
        check_keys(keys, settings)
        check_reply(size, settings)
        self.keys, self._size = keys, size
        self.is_small = is_small and keys <= _SMALL_KEYS and size <= _SMALL_REPLY_BYTES

    def prepare(self) -> None:
        """Check the keys and options. That comes before a shared read, so a bad key fails only its own request."""
        self.queries = self.snapshot.prepare(self._entries, self._request.missing or "zeros", self._request.dtype)
        if self.is_search:
            searches = [(query.search, query.table.info) for query in self.queries.values() if query.search]
            check_reply(self._size + check_searches(searches, self._as_text, self._settings), self._settings)

    def answer(self, read: list[Rows]) -> Answer:
        model = self.snapshot.model
        found = [(query.table.name, rows.found) for query, rows in zip(self.queries.values(), read, strict=True)]
        metrics.count_keys(model, self._request.version, found)  # Also the misses that fail the request.
        return Answer(model, self.snapshot.version, self.snapshot.answer(self.queries, read))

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
