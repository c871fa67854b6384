"""Moving labels. Each move is one change to the catalog, so it needs no checkpoint and next to no space."""

from __future__ import annotations

import time
from functools import partial

from kvexport.errors import ConflictError, NotFoundError
from kvexport.format.catalog import LIVE, Catalog, Version
from kvexport.names import check_label
from kvexport.versions.admission import ON_HOLD, PAUSED, is_behind
from kvexport.versions.cleanup import is_abandoned
from kvexport.versions.model import Model
from kvexport.versions.presence import check_present
from kvexport.versions.targets import Target


def promote(model: Model, wanted: int | str, label: str, command: str = "promote") -> int | None:
    """Gives None, and moves nothing, if the version would go live without later steps of its run."""
    check_label(label)
    version = _present(model, lambda model, catalog: model.version(catalog, wanted))

    def move(catalog: Catalog) -> int | None:
        number, waiting = model.version(catalog, version.number).number, catalog.waiting
        if label == LIVE and is_behind(catalog, version):
            return None
        if label == LIVE and catalog.labels.get(LIVE) != number:
            catalog.promoted[number] = time.time()
        head = catalog.head()
        catalog.point(label, number)
        if label == LIVE:
            catalog.hold, catalog.paused = False, None
            if number in waiting and head and head.streamed:  # The stream may have added more since someone looked.
                catalog.waiting = [later for later in waiting if later > number]
            catalog.rewinds += catalog.head() != head
        return number

    return model.update(move, command)


def resume(model: Model) -> int:
    """The head goes live: the version that was rolled back to, with all that was streamed since."""
    catalog = model.require(model.catalog())
    head = catalog.head() or model.version(catalog, LIVE)
    if failed := [reason for reason in head.held_back if reason not in (ON_HOLD, PAUSED)] * bool(catalog.waiting):
        raise ValueError(f"version {head.number} of {model.name!r} would go live, but {failed[0]}; promote a version")
    promote(model, head.number, LIVE, "resume")
    return head.number


def rollback(model: Model, target: Target, *, hold: bool) -> int:
    seen = model.require(model.catalog())

    def move(version: Version, catalog: Catalog) -> bool:
        live, before = model.version(catalog, LIVE), seen.find(LIVE)
        only_streamed = before and live.streamed and live.full == before.full and live.number > before.number
        unmoved = before and live.number == before.number and target(model, catalog).number == version.number
        if not (unmoved or only_streamed):
            raise ConflictError(f"the live version of {model} changed during the rollback; look, then try again")
        if not catalog.find(version.number):  # The stream has pruned it just now.
            return False
        past = catalog.previously_live
        if version.number in past and version.number != live.number:
            del past[len(past) - 1 - past[::-1].index(version.number) :]
        else:
            past[:] = [number for number in past if number < version.number or version.number == live.number]
        streaming = {stream.work for stream in catalog.streams.values() if not is_abandoned(stream)}
        if (run := version.run or live.run) in streaming | {one.run for one in catalog.versions if one.streamed}:
            catalog.paused = run
        catalog.labels[LIVE], catalog.waiting, catalog.hold = version.number, [], catalog.hold or hold
        restart = catalog.find(catalog.restarted)
        if version.number in catalog.abandoned and restart and restart.run == run:  # The trainer goes on from there.
            catalog.waiting = [restart.number]
        catalog.rolled_back = True
        catalog.rewinds += 1
        return True

    while not model.update(
        partial(move, version := _present(model, target)), "rollback --hold" if hold else "rollback"
    ):
        pass
    return version.number


def remove_label(model: Model, label: str) -> None:
    if label == LIVE:
        raise ValueError("live can be moved but not removed; promote another version, or delete the model")

    def remove(catalog: Catalog) -> None:
        if model.require(catalog).labels.pop(label, None) is None:
            raise NotFoundError(f"model {model.name!r} has no label {label!r}", "version")

    model.update(remove, "unlabel")


def _present(model: Model, target: Target) -> Version:
    """A version that lost rows must never go live."""

    def checked(catalog: Catalog) -> Version:
        version = target(model, catalog)
        check_present(model, model.manifest(version))
        return version

    return model.steadily(checked)
