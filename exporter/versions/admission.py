"""Entering a new version in the catalog: whether it may enter at all, and whether it goes live."""

from __future__ import annotations

from collections.abc import Callable
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from kvexport.errors import ConflictError
from kvexport.findings import to_paste
from kvexport.format.catalog import BEHIND, LIVE, Catalog, Version
from kvexport.format.envelope import STREAMS
from kvexport.versions.lease import LEASE_SECONDS, TURN_SECONDS, Lease

ON_HOLD = "the model is on hold after a rollback (promote a version to lift the hold)"
PAUSED = "its run is paused after a rollback (`kvexport resume` lets it go on)"
NO_STEP = "its run is being streamed, and without --step there is no telling which streamed rows are newer"
RESTARTED = "its trainer has restarted, so it may be of abandoned steps (export again after the trainer's next step)"
WAITS = (ON_HOLD, PAUSED, BEHIND, NO_STEP)  # These reasons say nothing against the version itself.

Result = TypeVar("Result")


class OvertakenError(ConflictError):
    """The head is no longer the one that a delta was built on. The delta may still fit the new one."""


class FencedError(ConflictError):
    """A stream may never write again."""


class ErasedError(OvertakenError):
    """Keys were erased that the new version may hold."""


class UncheckedError(ConflictError):
    """Another version went live than the one that the new version was checked against."""


class Admission(NamedTuple):
    version: Version  # It has no number yet. If it is held back, it failed a check.
    label: str | None
    stage: bool
    adds_up: bool  # Whether the next delta should lie over it, even if it is held back.
    checked_against: Version | None


def patiently(attempt: Callable[[float], Result]) -> Result:
    """Tries until it is not overtaken. It is given how long its turn should be, which is longer each time."""
    seconds = TURN_SECONDS
    while True:
        try:
            return attempt(seconds)
        except OvertakenError:
            seconds = min(2 * seconds, LEASE_SECONDS)


def admit(catalog: Catalog, lease: Lease, admission: Admission) -> Version:
    version = admission.version
    if entered := next((listed for listed in catalog.versions if listed.manifest == version.manifest), None):
        return entered  # An earlier attempt went through, though its reply was lost.
    lease.check(catalog)
    _check_unmoved(catalog, lease, admission)
    if _origin_of(catalog.find(LIVE)) != _origin_of(admission.checked_against):
        raise UncheckedError(f"another version of {lease.model} went live")
    # A stream goes on while versions are rewritten. Its new ones hide the keys, and are rewritten with the rest.
    if catalog.may_hold_erased(version) and not (version.streamed and lease.pending.base in catalog.versions):
        raise ErasedError(f"keys were erased from {lease.model} while this version was being written")
    catalog.pending.pop(lease.export, None)
    head, passed = catalog.head(), not version.held_back
    reasons = [] if admission.stage else _reasons_to_wait(catalog, version, lease.pending.head)
    version = replace(version, number=catalog.next_version, held_back=(*version.held_back, *reasons))
    catalog.next_version += 1
    catalog.versions.append(version)
    if version.over and not version.streamed and version.base in catalog.abandoned:
        catalog.abandoned[version.number] = catalog.abandoned[version.base]
    if passed and admission.label not in (None, LIVE):
        catalog.point(str(admission.label), version.number)
    if admission.stage or {BEHIND, NO_STEP, RESTARTED} & set(reasons):
        return version
    if PAUSED in reasons and version.streamed:
        catalog.paused = version.run
    if not version.held_back:
        catalog.point(LIVE, version.number)
        catalog.paused = None
    elif version.over and admission.adds_up and head and version.base == head.number:
        catalog.waiting.append(version.number)
    elif version.streamed or (passed and _is_of_run(version, head)):
        catalog.waiting = [version.number]
    return version


def is_behind(catalog: Catalog, version: Version) -> bool:
    """Whether a new full version lacks later steps of its own run, which going live would lose."""
    head = catalog.head()
    if not head or version.over or not _is_of_run(version, head) or 0 < version.number <= head.full:
        return False
    return version.step is not None and head.step is not None and version.step < head.step


def _origin_of(version: Version | None) -> int | None:
    """A stream's versions count as the one that they descend from, or no check could ever finish beside it."""
    return None if version is None else version.full if version.streamed else version.number


def _drops_later_steps(version: Version, head: Version | None) -> bool:
    """Without a run, there is no telling a nightly export that lags from a new training."""
    if head is None or version.run is not None or version.over or STREAMS not in head.requires:
        return False
    return version.step is None or head.step is None or version.step < head.step


def _is_of_run(version: Version, head: Version | None) -> bool:
    return head is not None and version.run is not None and version.run == head.run


def _reasons_to_wait(catalog: Catalog, version: Version, first_head: Version | None) -> list[str]:
    head = catalog.head()
    is_streaming = _is_of_run(version, head) and head is not None and STREAMS in head.requires
    is_paused = catalog.paused is not None and (bool(version.over) or version.run == catalog.paused)
    is_nightly = _is_of_run(version, head) and not version.over
    has_restarted = first_head is not None and first_head.number < catalog.restarted
    # Until a restarted trainer gives a step, there is no telling whether an export lies before it.
    is_restarting = head is not None and head.step is None and head.full < catalog.restarted
    reasons = {
        ON_HOLD: catalog.hold,
        PAUSED: is_paused or (catalog.rolled_back and version.streamed),
        RESTARTED: is_nightly and (has_restarted or is_restarting),
        BEHIND: is_behind(catalog, version),
        NO_STEP: is_streaming and not version.over and version.step is None,
    }
    if head and _drops_later_steps(version, head):
        reasons[
            f"it names no run, and would drop what the run {head.run!r} has streamed. To keep that, export it with "
            f"{to_paste('--run', head.run)} and its --step; to drop it, give another --run or promote this version"
        ] = True
    return [reason for reason, applies in reasons.items() if applies]


def _check_unmoved(catalog: Catalog, lease: Lease, admission: Admission) -> None:
    pending, version, live = lease.pending, admission.version, catalog.find(LIVE)
    moved = (
        f"the live version of {lease.model} moved from {pending.live} to {catalog.labels.get(LIVE)} while "
        "this delta was being written, so it was refused; run it again"
    )
    if version.streamed or (version.over and pending.head and version.base == pending.head.number):
        if catalog.head() != pending.head:
            raise OvertakenError(moved)
    elif pending.base and catalog.labels.get(LIVE) != pending.live:
        only_streamed = live and live.streamed and pending.head and live.full == pending.head.full
        if version.over or not only_streamed:
            raise ConflictError(moved)
