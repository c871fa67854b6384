"""What each label points at, kept fresh in the background so that no request has to read a catalog."""

import asyncio
import logging
from collections.abc import Awaitable, Callable, Hashable
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import partial
from time import monotonic
from typing import Any, NamedTuple, TypeVar
from weakref import WeakKeyDictionary

from kvexport.backends.errors import BadObjectError
from kvexport.errors import EntryError, NotFoundError, StoreError
from kvexport.format.catalog import LIVE
from kvexport.server.service import metrics
from kvexport.server.service.errors import OverloadedError
from kvexport.server.service.queues import Queue
from kvexport.server.settings import Settings
from kvexport.snapshots.snapshot import Snapshot
from kvexport.store import Store
from kvexport.versions.history import ModelInfo

FRESH_SECONDS = 1.0  # With an older reading, a request reads the catalog itself or fails, but for --serve-stale.
_HEAD_START_SECONDS = 0.3  # The memory tier may always load a new version for this long while the old one answers.
_POLL_SECONDS = 0.05
_ARRIVAL_POLL_SECONDS = 0.25
_IDLE_SECONDS = 10.0
_STREAM_LOG_SECONDS = 60.0  # A stream makes a version every second, and the log names one this often.
_MAX_PINNED = 16  # This many versions stay open besides the live ones.

VersionName = tuple[str, int | str]  # This is a model with a number or a label.
Result = TypeVar("Result")

# The number of the version that answers the request in hand, for its reply and the log, also if the request fails.
answering: ContextVar[int | None] = ContextVar("answering", default=None)

log = logging.getLogger(__name__)


class _Target(NamedTuple):
    """What the catalog says that a name points at."""

    number: int
    snapshot: Snapshot | None  # There is none while its manifest cannot be read.
    fault: str = ""


@dataclass(slots=True)
class _Reading:
    snapshot: Snapshot
    read: float  # The catalog last showed that it may answer then.
    used: float
    current: float  # Its name last pointed at it then.
    successor: Snapshot | None = None  # Its name points at this now: a later version, or a new manifest of its own.
    handover: asyncio.Task[None] | None = None
    awaiting: bool = False  # It stands in for a version whose objects are not all there.
    withdrawn: bool = False  # The catalog has shown that it may answer no longer.
    stale: bool = False  # The log has said that it answers without the catalog.


class Versions:
    """Only the event loop may use it."""

    def __init__(self, store: Store, catalogs: Queue, openings: Queue, settings: Settings) -> None:
        self.models: list[ModelInfo] = []  # These are from the last survey that succeeded.
        # Why a table of these failed to open. Each of its lookups tries again, which the event loop must not do.
        self.partly_open: WeakKeyDictionary[Snapshot, str] = WeakKeyDictionary()
        self._store = store
        self._catalogs = catalogs
        self._openings = openings
        self._settings = settings
        self._readings: dict[VersionName, _Reading] = {}
        self._announced: dict[str, float] = {}  # When the log last named each model's live version.
        self._flights: dict[Hashable, asyncio.Future[Any]] = {}

    async def snapshot(self, model: str, version: int | str | None) -> Snapshot:
        name = (model, LIVE if version is None else version)
        reading, now = self._readings.get(name), monotonic()
        if not reading and (live := self._readings.get((model, LIVE))) and self._is_stale(live):
            reading = live if str(version) == str(live.snapshot.version) else None  # Its number needs no catalog.
        if reading and self._may_answer(reading, now):
            reading.used = now
            return reading.snapshot
        if (name, False) in self._flights:
            with suppress(NotFoundError):  # That read may have begun before the version was stored.
                return await asyncio.shield(self._load(name))
        return await asyncio.shield(self._load(name))

    async def read(
        self, model: str, version: int | str | None, reader: Callable[[Snapshot], Awaitable[Result]]
    ) -> Result:
        """Read from the version. If that was replaced and pruned since we last looked, read from its successor."""
        snapshot = await self.snapshot(model, version)
        while True:
            answering.set(snapshot.version)
            try:
                return await reader(snapshot)
            except (EntryError, BadObjectError) as error:  # The version may have been pruned.
                name, failed = (model, LIVE if version is None else version), snapshot
                for _ in range(2):  # The first reading may be one that began before the change.
                    if snapshot is failed:
                        snapshot = await asyncio.shield(self._load(name, at_once=True))
                if snapshot is failed:
                    if isinstance(error, EntryError):  # The version is still there, so what it lacks is damage.
                        metrics.damaged_reads.labels(model, error.table).inc()
                    raise

    async def survey(self) -> list[ModelInfo]:
        """Read the history of every model that is not lost or damaged, and start opening new versions."""
        return await asyncio.shield(self._once("survey", self._survey))

    async def refresh(self) -> None:
        """Confirm the readings that still hold, and start replacing the others."""
        started = monotonic()
        for name in self._pinned():
            if started - self._readings[name].used > _IDLE_SECONDS:
                del self._readings[name]
        for name, target in (await self._catalogs.run(partial(self._peek, list(self._readings)))).items():
            if (reading := self._readings.get(name)) and not self._confirm(name, reading, target, started):
                self._load(name)

    def serves_stale(self) -> bool:
        """Whether some live version answers only because of --serve-stale."""
        return any(map(self._is_stale, self._live().values()))

    def report(self) -> None:
        """Say in the metrics and the log how far the live versions are behind their catalogs."""
        now, lags = monotonic(), {}
        for model, reading in self._live().items():
            number, awaited = reading.snapshot.version, now - reading.current if reading.awaiting else 0
            lags[model] = metrics.Lag(number, awaited, now - reading.read)
            if self._is_stale(reading) and not reading.stale:
                reading.stale = True
                message = "The catalog of %s cannot be read. Version %d answers for up to %g s more (--serve-stale)"
                log.warning(message, model, number, self._settings.serve_stale)
        metrics.show_lags(lags)

    def _may_answer(self, reading: _Reading, now: float) -> bool:
        return now - reading.read < FRESH_SECONDS + (0 if reading.withdrawn else self._settings.serve_stale)

    def _is_stale(self, reading: _Reading) -> bool:
        now = monotonic()
        return now - reading.read >= FRESH_SECONDS and self._may_answer(reading, now)

    def _confirm(self, name: VersionName, reading: _Reading, target: _Target | None, seen: float) -> bool:
        """Whether a version may answer on: it is current, or its successor is on its way. A rollback ends that."""
        if seen < reading.read:
            return True  # The catalog has been read again since.
        if target and target.number < reading.snapshot.version:
            target = None
        successor = target.snapshot if target and target.snapshot is not reading.snapshot else None
        if reading.handover and reading.successor and (not successor or successor.version < reading.successor.version):
            reading.handover.cancel()
            reading.handover = None
        reading.successor = successor
        if target and target.snapshot is reading.snapshot:
            reading.current, reading.awaiting = seen, False
        elif successor:
            reading.handover = reading.handover or asyncio.create_task(self._hand_over(name, reading))
        elif not (target and self._awaits(reading, target.number, target.fault)):
            reading.withdrawn = True
            return False
        if reading.stale:
            log.info("The catalog of %s can be read again", name[0])
        reading.read, reading.withdrawn, reading.stale = seen, False, False
        return True

    def _awaits(self, reading: _Reading, number: int, fault: str) -> bool:
        """Whether a version may stand in for one that is not whole. It may hold erased keys, so that has an end."""
        left = reading.current + self._settings.arrival_timeout - monotonic()
        model, served = reading.snapshot.model, reading.snapshot.version
        if left > 0 and not reading.awaiting:
            message = "Version %d of %s is not whole yet, so %d answers for up to %.0f s (--arrival-timeout): %s"
            log.warning(message, number, model, served, left, fault)
        elif left <= 0 and reading.awaiting:
            message = "Version %d of %s is still not whole, and %d answers no longer (--arrival-timeout): %s"
            log.error(message, number, model, served, fault)
        reading.awaiting = left > 0
        return reading.awaiting

    async def _hand_over(self, name: VersionName, reading: _Reading) -> None:
        """Switch once the successor is whole and searchable, and the memory tier has it or has had its time."""
        try:
            while (successor := reading.successor) and self._readings.get(name) is reading:
                current = reading.read
                with suppress(OverloadedError):
                    loaded = await self._open(successor)
                    with suppress(StoreError):  # Damage fails the searches that meet it.
                        await self._openings.run(successor.preload_searches)
                    if self._readings.get(name) is reading and self._is_due(reading, successor, loaded):
                        self._switch(name, _Reading(successor, reading.read, reading.used, current))
                        return
                await asyncio.sleep(_ARRIVAL_POLL_SECONDS if reading.awaiting else _POLL_SECONDS)
        finally:
            if reading.handover is asyncio.current_task():
                reading.handover = None

    def _is_due(self, reading: _Reading, successor: Snapshot, loaded: bool) -> bool:
        if successor in self.partly_open:
            # A damaged version does not wait, since it passes its damage on to every delta over it.
            is_sound = reading.snapshot not in self.partly_open
            return not (is_sound and self._awaits(reading, successor.version, self.partly_open[successor]))
        # A new manifest under the same number may be an erasure's, which does not wait for --warm-up.
        warm_up = self._settings.warm_up if successor.version > reading.snapshot.version else 0
        return loaded or monotonic() > reading.current + max(warm_up, _HEAD_START_SECONDS)

    async def _survey(self) -> list[ModelInfo]:
        self.models = await self._catalogs.run(partial(read_models, self._store, StoreError))
        for model in self.models:
            if model.live is not None and (model.name, LIVE) not in self._readings:
                self._load((model.name, LIVE))
            if self._settings.cache_mb:
                self._keep_warm(model)
        for reading in self._readings.values():
            if reading.snapshot in self.partly_open:  # What it lacked may have arrived.
                self._once(("again", reading.snapshot), partial(self._open, reading.snapshot))
        return self.models

    def _keep_warm(self, model: ModelInfo) -> None:
        """A staged version is loaded into whatever memory is spare, so that promoting it slows no lookup."""
        newest = model.versions[-1].version if model.versions else 0
        if model.live is not None and newest > model.live:
            if reading := self._readings.get((model.name, newest)):
                reading.used = monotonic()
            else:
                self._load((model.name, newest))

    def _load(self, name: VersionName, *, at_once: bool = False) -> asyncio.Future[Snapshot]:
        """Read the catalog now. With `at_once`, a version does not stand in for its successor."""
        return self._once((name, at_once), partial(self._replace, name, at_once))

    async def _replace(self, name: VersionName, at_once: bool) -> Snapshot:
        started = monotonic()
        try:
            target = await self._catalogs.run(partial(self._find, name))
        except NotFoundError:
            self._readings.pop(name, None)
            raise
        before, latest = self._readings.get(name), target.snapshot
        stands = before and self._confirm(name, before, target, started)
        if before and stands and (before.snapshot is latest or not at_once):
            return before.snapshot
        if not latest:
            if not stands:
                self._readings.pop(name, None)
            raise BadObjectError(target.fault)
        await self._open(latest, _HEAD_START_SECONDS if before and not at_once else 0)
        if not (before := self._readings.get(name)) or before.current <= started:
            self._switch(name, _Reading(latest, started, started, started))
        return latest

    def _switch(self, name: VersionName, reading: _Reading) -> None:
        before = self._readings.get(name)
        if name[1] == LIVE and not (before and before.snapshot is reading.snapshot):
            self._announce(before.snapshot if before else None, reading.snapshot)
        self._readings[name] = reading
        for oldest in sorted(self._pinned(), key=lambda pinned: self._readings[pinned].used)[:-_MAX_PINNED]:
            del self._readings[oldest]

    def _announce(self, old: Snapshot | None, new: Snapshot) -> None:
        is_streaming = old and old.has_streamed_rows and new.has_streamed_rows and old.version <= new.version
        is_quiet = is_streaming and monotonic() < self._announced[new.model] + _STREAM_LOG_SECONDS
        if not is_quiet:
            self._announced[new.model] = monotonic()
        log.log(logging.DEBUG if is_quiet else logging.INFO, "Version %d of %s is live", new.version, new.model)

    async def _open(self, snapshot: Snapshot, wait: float = 0) -> bool:
        """Open every table in a thread, which on LMDB touches all its pages. False while the memory tier is loading."""
        try:
            loaded = await asyncio.shield(
                self._once(snapshot, lambda: self._openings.run(partial(snapshot.preload, wait)))
            )
        except StoreError as error:  # A damaged table fails its own lookups, not those of the others.
            self.partly_open[snapshot] = str(error)
            return True
        self.partly_open.pop(snapshot, None)
        return loaded

    def _find(self, name: VersionName) -> _Target:
        """A StoreError from here means that the catalog could not be read."""
        try:
            snapshot = self._store.snapshot(*name)
        except BadObjectError as error:
            for info in self._store.history(name[0]).versions:
                if str(name[1]) in (str(info.version), *info.labels):
                    return _Target(info.version, None, str(error))
            raise
        return _Target(snapshot.version, snapshot)

    def _peek(self, names: list[VersionName]) -> dict[VersionName, _Target | None]:
        """A name that points at nothing has None, and one whose catalog cannot be read is left out."""
        found: dict[VersionName, _Target | None] = {}
        for name in names:
            try:
                found[name] = self._find(name)
            except NotFoundError:
                found[name] = None
            except StoreError:
                continue
        return found

    def _live(self) -> dict[str, _Reading]:
        return {model: reading for (model, version), reading in self._readings.items() if version == LIVE}

    def _pinned(self) -> list[VersionName]:
        return [name for name in self._readings if name[1] != LIVE]

    def _once(self, key: Hashable, start: Callable[[], Awaitable[Result]]) -> asyncio.Future[Result]:
        """All who want the same thing at the same time share one read."""

        async def fly() -> Result:
            try:
                return await start()
            finally:
                del self._flights[key]

        if key not in self._flights:
            flight = self._flights[key] = asyncio.ensure_future(fly())
            flight.add_done_callback(lambda done: done.cancelled() or done.exception())  # Nobody may be waiting.
        return self._flights[key]


def read_models(store: Store, *ignored: type[Exception]) -> list[ModelInfo]:
    models = []
    for name in store.models():
        with suppress(NotFoundError, *ignored):  # It may have been deleted since it was listed.
            models.append(store.history(name))
    return models
