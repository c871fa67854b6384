"""Small lookups of the same tables that arrive together are read together.

Most of a small lookup's cost is the same for one key as for a hundred: the NumPy calls, and for Redis a thread's
turn and a round trip. Nothing waits for company: a batch holds what one turn of the event loop has brought.
"""

from __future__ import annotations

import asyncio
from collections.abc import Hashable
from dataclasses import dataclass, field
from functools import partial

from kvexport.reading.snapshot import Rows
from kvexport.server.lanes import Lane, settle
from kvexport.server.lookups import Lookup, read_together

# Beyond these there is little to save, and Redis would work while we wait rather than beside us.
_BATCH_KEYS = 512
_BATCH_LOOKUPS = 32


@dataclass
class _Batch:
    lookups: list[Lookup] = field(default_factory=list)
    futures: list[asyncio.Future[dict[str, Rows]]] = field(default_factory=list)
    keys: int = 0

    def succeed(self, results: list[dict[str, Rows]]) -> None:
        for future, rows in zip(self.futures, results, strict=True):
            settle(future, rows, None)

    def fail(self, error: BaseException) -> None:
        for future in self.futures:
            settle(future, None, error)

    def finish(self, read: asyncio.Future[list[dict[str, Rows]]]) -> None:
        if error := read.exception():
            self.fail(error)
        else:
            self.succeed(read.result())


class Batches:
    """Without a lane, the reading happens on the event loop."""

    def __init__(self, lane: Lane | None) -> None:
        self._lane = lane
        self._open: dict[Hashable, _Batch] = {}

    def read(self, lookup: Lookup) -> asyncio.Future[dict[str, Rows]]:
        loop = asyncio.get_running_loop()
        batch = self._open.get(lookup.kind)
        if batch is None or batch.keys >= _BATCH_KEYS or len(batch.lookups) == _BATCH_LOOKUPS:
            batch = self._open[lookup.kind] = _Batch()
            loop.call_soon(self._run, batch)
        batch.lookups.append(lookup)
        batch.futures.append(future := loop.create_future())
        batch.keys += lookup.keys
        return future

    def _run(self, batch: _Batch) -> None:
        self._open.pop(batch.lookups[0].kind, None)
        try:
            if self._lane:
                self._lane.run(partial(read_together, batch.lookups), len(batch.lookups)).add_done_callback(
                    batch.finish
                )
            else:
                batch.succeed(read_together(batch.lookups))
        except Exception as error:
            batch.fail(error)
