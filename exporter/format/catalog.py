"""The catalog: a model's versions, labels and exports in progress. It is all that ever changes in a store."""

from __future__ import annotations

import operator
import uuid

from msgspec import Struct
from msgspec.structs import replace

from kvexport.format.envelope import ERASURES, STREAMS
from kvexport.names import NUMBER

LIVE = "live"
BEHIND = "its run has streamed later steps, which have to be laid over it first"
COMPACTION, CATCH_UP = "compaction", "catching up"  # Kinds of work in progress.


class Version(Struct, frozen=True, omit_defaults=True, gc=False):
    number: int
    manifest: str  # A random name: a restored store may repeat a number, but never this.
    created: float
    rows: int
    nbytes: int
    bytes_written: int
    source: str | None = None
    step: int | None = None
    base: int | None = None
    fingerprint: str | None = None  # Of the checkpoint's files.
    lineage: str | None = None  # Of the full checkpoint that an incremental one lies over, with the options.
    held_back: tuple[str, ...] = ()
    requires: tuple[str, ...] = ()  # The features that its manifest uses.
    run: str | None = None  # The training run that its rows come from.
    streamed: bool = False
    over: int | None = None  # In a delta that is no whole checkpoint: the full version that it descends from.
    compacted: bool = False
    erasure: int = 0  # It holds no key of the erasures up to this one.

    @property
    def full(self) -> int:
        """A full version holds a whole checkpoint, even if it is stored as the difference from another."""
        return self.over or self.number


class Pending(Struct, frozen=True):
    """An export in progress. While it is listed, clean-up spares its objects and its base."""

    owner: str
    expires: float
    machine: str | None = None  # With `pid`, the process to look for; None for a job of many writers.
    pid: int = 0
    base: Version | None = None
    live: int | None = None  # What was live at the start, which a delta expects to replace.
    work: str | None = None  # The job's name, or what a resumed export must have in common with this one.
    parts: int = 0
    scratch: str | None = None  # A directory outside the store.
    head: Version | None = None  # The model's head at the start.
    turn: float = 0  # Until this time, other writers that take turns wait for this one.


class Event(Struct, frozen=True, array_like=True):
    """A move of a label."""

    at: float
    command: str
    by: str  # user@host
    label: str
    old: int | None
    new: int | None


class Catalog(Struct):
    next_version: int = 1
    versions: list[Version] = []
    labels: dict[str, int] = {}
    previously_live: list[int] = []  # Most recent last.
    hold: bool = False
    pending: dict[str, Pending] = {}
    removed: list[str] = []  # The fingerprints of the last versions that went, which `watch` must not bring back.
    waiting: list[int] = []  # Versions that were held back, each of which has all of the one before. Newest last.
    paused: str | None = None  # The run whose updates wait after a rollback.
    rolled_back: bool = False  # The live version came by a rollback, so whatever stream comes next is paused.
    # The open ones, each with its run as its work. Each is under the id of its next commit, which so needs no lease.
    streams: dict[str, Pending] = {}
    restarted: int = 0  # The last version with which a trainer started again.
    # Versions with steps that a restart gave up, and whether that is sure. It is once the trainer has given a step.
    abandoned: dict[int, bool] = {}
    positions: dict[str, int] = {}  # How far streams have read each of their sources.
    promoted: dict[int, float] = {}  # When versions went live, if that was not when they were made.
    rewinds: int = 0  # How often a rollback or a promotion has put another version in the head's place.
    erased: str | None = None  # The blob with the record of erased keys.
    erasure: int = 0  # The number of the last erasure.
    events: list[Event] = []  # The last moves of its labels, oldest first.

    def copy(self) -> Catalog:
        members = {name: getattr(self, name) for name in self.__struct_fields__}
        return replace(
            self, **{name: value.copy() for name, value in members.items() if isinstance(value, list | dict)}
        )

    def requires(self) -> tuple[str, ...]:
        """All that any version requires. A release that could not read a manifest would prune its objects."""
        bases = [pending.base for pending in self.pending.values() if pending.base]
        features = set[str]().union(*{version.requires for version in (*self.versions, *bases)})
        features |= {feature for feature, used in ((STREAMS, self.positions), (ERASURES, self.erased)) if used}
        return tuple(sorted(features))

    def objects(self) -> set[str]:
        """Those that no manifest names."""
        return {self.erased} if self.erased else set()

    def may_hold_erased(self, version: Version) -> bool:
        return self.erased is not None and version.erasure < self.erasure

    def in_use(self) -> set[Version]:
        """The listed versions, and those that an export in progress builds on."""
        return {*self.versions, *(pending.base for pending in self.pending.values() if pending.base)}

    def find(self, wanted: int | str) -> Version | None:
        number: int | None
        if isinstance(wanted, str):
            number = int(wanted) if NUMBER.fullmatch(wanted) else self.labels.get(wanted)
        else:
            number = operator.index(wanted)
        return next((version for version in reversed(self.versions) if version.number == number), None)

    def head(self) -> Version | None:
        """The version that the next delta lies over: the live one, or the newest that waits to follow it."""
        return self.find(self.waiting[-1] if self.waiting else LIVE)

    def replace_version(self, version: Version) -> None:
        self.versions = [version if listed.number == version.number else listed for listed in self.versions]

    def labels_of(self, number: int) -> list[str]:
        return sorted(label for label, target in self.labels.items() if target == number)

    def point(self, label: str, number: int) -> None:
        if label == LIVE and self.labels.get(LIVE, number) != number:
            self.previously_live.append(self.labels[LIVE])
        if label == LIVE:
            self.waiting, self.rolled_back = [], False
        self.labels[label] = number

    def forget(self, numbers: set[int]) -> None:
        gone = [version.fingerprint for version in self.versions if version.number in numbers and version.fingerprint]
        self.removed = [*self.removed, *gone][-32:]
        self.versions = [version for version in self.versions if version.number not in numbers]
        self.previously_live = [number for number in self.previously_live if number not in numbers]
        self.waiting = [number for number in self.waiting if number not in numbers]
        self.promoted = {number: at for number, at in self.promoted.items() if number not in numbers}
        self.abandoned = {number: sure for number, sure in self.abandoned.items() if number not in numbers}


def object_name(export: str, kind: str) -> str:
    """No two attempts share a name, so a late retry cannot touch what was published."""
    return f"{export}.{kind}-{uuid.uuid4().hex[:12]}"


def export_of(name: str) -> str:
    """The export that an object is from."""
    return name.partition(".")[0]
