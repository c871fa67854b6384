"""A model's versions and labels, as users see them."""

from __future__ import annotations

from dataclasses import dataclass, field
from datetime import datetime, timezone

from kvexport.format.catalog import LIVE, Catalog


@dataclass(frozen=True)
class VersionInfo:
    version: int
    labels: list[str]
    created: datetime
    source: str | None
    step: int | None
    rows: int
    nbytes: int  # Keys and values of all that it holds.
    bytes_written: int  # Less, for a delta.
    base: int | None
    held_back: list[str]  # Why it did not go live when it was stored.
    run: str | None = None
    streamed: bool = False
    full: bool = False  # It holds a whole checkpoint, and is no update of another version.
    held: bool = False  # It was held back, and has not gone live since, by itself or beneath a delta.


@dataclass(frozen=True)
class EventInfo:
    """A move of a label. `old` is None where it is new, and `new` where it was removed."""

    at: datetime
    command: str
    by: str
    label: str
    old: int | None
    new: int | None


@dataclass(frozen=True)
class ModelInfo:
    name: str
    live: int | None
    labels: dict[str, int]
    hold: bool
    versions: list[VersionInfo]  # Oldest first.
    exports_in_progress: int  # With those that were killed and not yet pruned.
    paused: str | None = None  # The run whose stream waits after a rollback.
    held: bool = False  # A hold, a pause or a failed check keeps a newer version from going live.
    events: list[EventInfo] = field(default_factory=list)  # Oldest first.


def model_info(name: str, catalog: Catalog) -> ModelInfo:
    went_live = _went_live(catalog)
    versions = [
        VersionInfo(
            version=version.number,
            labels=catalog.labels_of(version.number),
            created=datetime.fromtimestamp(version.created, timezone.utc),
            source=version.source,
            step=version.step,
            rows=version.rows,
            nbytes=version.nbytes,
            bytes_written=version.bytes_written,
            base=version.base,
            held_back=list(version.held_back),
            run=version.run,
            streamed=version.streamed,
            full=version.over is None,
            held=bool(version.held_back) and version.number not in went_live,
        )
        for version in catalog.versions
    ]
    live = catalog.labels.get(LIVE)
    held = any(info.held or catalog.hold or catalog.paused for info in versions if info.version > (live or 0))
    events = [
        EventInfo(datetime.fromtimestamp(e.at, timezone.utc), e.command, e.by, e.label, e.old, e.new)
        for e in catalog.events
    ]
    return ModelInfo(
        name, live, catalog.labels, catalog.hold, versions, len(catalog.pending), catalog.paused, held, events
    )


def _went_live(catalog: Catalog) -> set[int | None]:
    numbers = {catalog.labels.get(LIVE), *catalog.previously_live, *catalog.promoted}
    for version in reversed(catalog.versions):
        if version.number in numbers and version.over is not None:
            numbers.add(version.base)
    return numbers
