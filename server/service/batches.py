"""Small lookups of one version that arrive together are read together.

Most of a small lookup's cost is the same for one key as for a hundred: the NumPy calls, and for Redis a thread's
turn and a round trip. No clock is waited on: a batch is read once a few turns of the event loop have added nothing.
"""

import asyncio
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial

from kvexport.server.service.lookups import Lookup, read_together
from kvexport.server.service.queues import Queue
from kvexport.snapshots.queries import Rows
from kvexport.snapshots.snapshot import Snapshot

# Beyond these there is little to save, and Redis would work while we wait rather than beside us.
_KEYS_PER_ENTRY = 512
_BATCH_KEYS = 8192
_BATCH_LOOKUPS = 32
_TURNS = 3  # A request takes this many from its socket to here, so a batch waits as many for the next one.


@dataclass
class _Batch:
    lane: Queue | None
    room: int  # So many more keys may join.
    lookups: list[Lookup] = field(default_factory=list)
    futures: list[asyncio.Future[list[Rows]]] = field(default_factory=list)
    turns_left: int = 0

    @property
    def full(self) -> bool:
        return self.room <= 0 or len(self.lookups) == _BATCH_LOOKUPS

    def finish(self, read: Callable[[], list[list[Rows] | Exception]]) -> None:
        try:
            outcomes = read()
        except Exception as error:
            outcomes = [error] * len(self.futures)
        for future, outcome in zip(self.futures, outcomes, strict=True):
            if not future.done():
                future.set_exception(outcome) if isinstance(outcome, Exception) else future.set_result(outcome)


class Batches:
    def __init__(self) -> None:
        self._open: dict[Snapshot, _Batch] = {}

    def read(self, lookup: Lookup, lane: Queue | None) -> asyncio.Future[list[Rows]]:
        """Without a lane, the reading happens on the event loop."""
        loop = asyncio.get_running_loop()
        batch = self._open.get(lookup.snapshot)
        if batch is None or batch.full:
            batch = self._open[lookup.snapshot] = _Batch(lane, min(_KEYS_PER_ENTRY * len(lookup.queries), _BATCH_KEYS))
            loop.call_soon(self._gather, batch)
        batch.lookups.append(lookup)
        batch.futures.append(future := loop.create_future())
        batch.room -= lookup.keys
        batch.turns_left = _TURNS
        return future

    def _gather(self, batch: _Batch) -> None:
        if batch.turns_left and not batch.full:
            batch.turns_left -= 1
            asyncio.get_running_loop().call_soon(self._gather, batch)
            return
        if self._open.get(snapshot := batch.lookups[0].snapshot) is batch:
            del self._open[snapshot]
        read = partial(read_together, batch.lookups)
        if batch.lane:
            asyncio.ensure_future(batch.lane.run(read, len(batch.lookups))).add_done_callback(
                lambda done: batch.finish(done.result)
            )
        else:
            batch.finish(read)
