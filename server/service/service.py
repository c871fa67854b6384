"""One worker's store, and where each piece of work on it runs: on the event loop, or in which queue."""

import asyncio
import logging
import math
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import asynccontextmanager, suppress
from functools import partial
from time import monotonic
from typing import TypeVar

from prometheus_client import generate_latest

from kvexport.dtypes import Array
from kvexport.errors import NotFoundError, RequestError, StoreError
from kvexport.server.messages import LookupRequest
from kvexport.server.service import metrics
from kvexport.server.service.batches import Batches
from kvexport.server.service.errors import NotReadyError, OverloadedError
from kvexport.server.service.limits import check_reply, reply_bytes
from kvexport.server.service.lookups import Answer, Lookup
from kvexport.server.service.queues import Queue
from kvexport.server.service.versions import Versions, answering, read_models
from kvexport.server.settings import Settings
from kvexport.snapshots.snapshot import Snapshot
from kvexport.store import open_store
from kvexport.tables.tensors import Index, selection
from kvexport.versions.history import ModelInfo

_REFRESH_SECONDS = 0.1
_REPORT_SECONDS = 0.2
_SURVEY_SECONDS = 1.0
_SCRAPE_PATIENCE_SECONDS = 0.5
_PROBE_PATIENCE_SECONDS = 1.0
_QUIET_SECONDS = 10.0  # A failing store is logged at most this often.

Encoded = TypeVar("Encoded")
EncodeTensor = Callable[[int, Array], Encoded]  # It is given the version's number and the values.

log = logging.getLogger(__name__)


class Service:
    """Rows go to the caller's `encode` in the thread that read them, so that few large results exist at once."""

    def __init__(self, settings: Settings, all_metrics: metrics.Gather) -> None:
        self.settings = settings
        self._all_metrics = all_metrics
        self._store = open_store(
            settings.store, cache_mb=settings.cache_mb, search_mb=settings.search_mb, timeout=settings.store_timeout
        )
        # The queues are separate, so that neither small lookups nor new versions ever queue behind slow requests.
        self._small = Batches(Queue(16, settings))
        self.large = Queue(4, settings)
        self._searches = Queue(2, settings)
        self._catalogs = Queue(8, settings)
        self.versions = Versions(self._store, self._catalogs, Queue(8, settings), settings)
        self._memory_meter = metrics.MemoryMeter(self._store)
        self._complained = -math.inf
        self._failed_probes: dict[str, float] = {}

    @asynccontextmanager
    async def running(self) -> AsyncIterator[None]:
        chores = [
            asyncio.create_task(self._repeat(self.versions.refresh, _REFRESH_SECONDS)),
            asyncio.create_task(self._repeat(self.versions.survey, _SURVEY_SECONDS)),
            asyncio.create_task(self._repeat(self._report, _REPORT_SECONDS)),
        ]
        yield
        for chore in chores:
            chore.cancel()

    def lookup(
        self, model: str, request: LookupRequest, encode: Callable[[Answer], Encoded], *, as_text: bool
    ) -> Awaitable[Encoded]:
        """`as_text` says that `encode` spells the numbers out, which makes the reply larger."""

        async def read(snapshot: Snapshot) -> Encoded:
            lookup = Lookup(snapshot, request, as_text, self.settings)
            if lookup.is_search or not lookup.is_small:
                return await (self._searches if lookup.is_search else self.large).run(lambda: encode(lookup.alone()))
            if self._store.remote or snapshot in self.versions.partly_open:  # The read may stall.
                return encode(lookup.answer(await self._small.read(lookup)))
            return encode(lookup.alone())

        return self.versions.read(model, request.version, read)

    def tensor(
        self, model: str, version: str | None, name: str, index: Index, encode: EncodeTensor[Encoded], *, as_text: bool
    ) -> Awaitable[Encoded]:
        async def read(snapshot: Snapshot) -> Encoded:
            info = snapshot.tensor_info(name)
            check_reply(reply_bytes(info, math.prod(selection(info.shape, index)[1]), as_text), self.settings)
            return await self.large.run(lambda: encode(snapshot.version, snapshot.tensor(name, index)))

        return self.versions.read(model, version, read)

    def models(self) -> Awaitable[list[ModelInfo]]:
        return self._catalogs.run(partial(read_models, self._store))

    def model_names(self) -> Awaitable[list[str]]:
        """With those whose catalog is damaged."""
        return self._catalogs.run(self._store.models)

    def history(self, model: str) -> Awaitable[ModelInfo]:
        return self._catalogs.run(partial(self._store.history, model))

    async def snapshot_now(self, model: str, version: int | str) -> Snapshot:
        """Unlike `versions.snapshot`, this reads the catalog every time."""
        snapshot = await self._catalogs.run(partial(self._store.snapshot, model, version))
        answering.set(snapshot.version)
        return snapshot

    async def check_ready(self) -> None:
        """Read one record. One damaged model must not take the servers of all the others out of service."""
        if self.versions.serves_stale():
            return  # Otherwise a load balancer would drop every server just when --serve-stale is needed.
        deadline = monotonic() + _PROBE_PATIENCE_SECONDS
        try:
            live = [model.name for model in self.versions.models or await self.versions.survey() if model.live]
            for model in sorted(live, key=lambda name: self._failed_probes.get(name, 0)):
                try:
                    with suppress(NotFoundError):
                        await self.versions.read(model, None, lambda found: self._catalogs.run(found.probe))
                        return
                except StoreError as error:
                    self._failed_probes[model] = monotonic()
                    if monotonic() > deadline:
                        raise
                    self.record(error)
        except StoreError as error:
            self.record(error)
            raise NotReadyError("the store is unreachable or has lost data; the log says more") from None
        finally:
            answering.set(None)  # A probe needs no key, so it names no version.
        raise NotReadyError("no model has a live version that can be read; export one")

    async def metrics_page(self) -> bytes:
        with suppress(StoreError, OverloadedError, asyncio.TimeoutError):  # Metrics matter most when the store is down.
            await asyncio.wait_for(self.versions.survey(), _SCRAPE_PATIENCE_SECONDS)
        await self._report()
        return await asyncio.to_thread(lambda: generate_latest(metrics.Page(self._all_metrics(), self.versions.models)))

    def record(self, error: Exception) -> None:
        """Count or log an error, unless it is the caller's own."""
        if isinstance(error, OverloadedError):
            metrics.shed_requests.inc()
        elif isinstance(error, StoreError):
            metrics.store_errors.inc()
            if monotonic() - self._complained > _QUIET_SECONDS:
                self._complained = monotonic()
                log.warning("The store failed: %s", error)
        elif not isinstance(error, RequestError | NotFoundError | NotReadyError):
            log.error("The server failed", exc_info=error)

    async def _report(self) -> None:
        self.versions.report()
        self._memory_meter.read()

    async def _repeat(self, chore: Callable[[], Awaitable[object]], seconds: float) -> None:
        while True:
            try:
                with suppress(OverloadedError):  # The queue may have room the next time.
                    await chore()
            except Exception as error:
                self.record(error)
            await asyncio.sleep(seconds)
