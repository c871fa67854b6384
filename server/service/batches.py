"""Small lookups of one version that arrive together share a thread's turn and a round trip to Redis.

No clock is waited on: a batch is read once a few turns of the event loop have added nothing.
"""

import asyncio

from kvexport.server.service.lookups import Lookup, read_together
from kvexport.server.service.queues import Queue
from kvexport.snapshots.queries import Rows
from kvexport.snapshots.snapshot import Snapshot

# Beyond these there is little to save, and Redis would work while we wait rather than beside us.
_BATCH_KEYS = 512
_BATCH_LOOKUPS = 32
_TURNS = 3  # A request takes this many from its socket to here, so a batch waits as many for the next one.


class _Batch:
    def __init__(self, queue: Queue) -> None:
        self.lookups: list[Lookup] = []
        self.is_open = True
        self.outcomes = asyncio.ensure_future(self._read(queue))

    def add(self, lookup: Lookup) -> int:
        self.lookups.append(lookup)
        self.is_open = len(self.lookups) < _BATCH_LOOKUPS and sum(one.keys for one in self.lookups) < _BATCH_KEYS
        self._turns_left = _TURNS
        return len(self.lookups) - 1

    async def _read(self, queue: Queue) -> list[list[Rows] | Exception]:
        while self.is_open and self._turns_left:
            self._turns_left -= 1
            await asyncio.sleep(0)
        self.is_open = False
        return await queue.run(lambda: read_together(self.lookups), len(self.lookups))


class Batches:
    def __init__(self, queue: Queue) -> None:
        self._queue = queue
        self._newest: dict[Snapshot, _Batch] = {}

    async def read(self, lookup: Lookup) -> list[Rows]:
        lookup.prepare()
        batch = self._newest.get(lookup.snapshot)
        if not (batch and batch.is_open):
            batch = self._newest[lookup.snapshot] = _Batch(self._queue)
        place = batch.add(lookup)
        try:
            outcome = (await asyncio.shield(batch.outcomes))[place]  # A caller that gives up leaves the others be.
        finally:
            if self._newest.get(lookup.snapshot) is batch:
                del self._newest[lookup.snapshot]
        if isinstance(outcome, Exception):
            raise outcome
        return outcome
