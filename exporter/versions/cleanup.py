"""Freeing space. An object goes when no listed version reaches it and no export in progress may still want it."""

from __future__ import annotations

import shutil
import socket
import time
from contextlib import suppress
from functools import cache
from pathlib import Path

from kvexport.errors import StoreError
from kvexport.format.catalog import Catalog, Pending, export_of
from kvexport.format.retention import Retention
from kvexport.versions.model import Model


def prune(model: Model, retention: Retention) -> list[int]:
    """Remove the versions that are not to be kept, and what abandoned exports left."""

    def forget_old(catalog: Catalog) -> list[int]:
        if catalog == Catalog():
            model.require(catalog)
        numbers = retention.outdated(catalog)
        catalog.forget(numbers)
        return sorted(numbers)

    removed = model.update(forget_old)
    clear_abandoned(model)
    return removed


def delete_version(model: Model, wanted: int | str) -> int:
    def forget(catalog: Catalog) -> int:
        number = model.version(catalog, wanted).number
        if labels := catalog.labels_of(number):
            raise ValueError(
                f"version {number} of {model.name!r} is labelled {', '.join(labels)}; move the label first"
            )
        catalog.forget({number})
        return number

    number = model.update(forget)
    sweep(model)
    return number


def delete_model(model: Model) -> list[int]:
    """Leaves only the count of versions, so that no number is given twice. Exports in progress will fail."""

    def empty(catalog: Catalog) -> tuple[list[int], dict[str, Pending]]:
        if not catalog.pending:
            model.require(catalog)
        numbers, pending = [version.number for version in catalog.versions], catalog.pending
        catalog.forget(set(numbers))
        catalog.labels, catalog.pending, catalog.hold, catalog.removed = {}, {}, False, []
        catalog.paused, catalog.rolled_back, catalog.positions, catalog.streams = None, False, {}, {}
        return numbers, pending

    numbers, ended = model.update(empty, "delete")
    for export, pending in ended.items():
        remove_scratch(export, pending)
    sweep(model)
    return numbers


def clear_abandoned(model: Model) -> None:
    def unregister(catalog: Catalog) -> dict[str, Pending]:
        catalog.streams = {name: stream for name, stream in catalog.streams.items() if not is_abandoned(stream)}
        ended = [export for export, pending in catalog.pending.items() if is_abandoned(pending)]
        return {export: catalog.pending.pop(export) for export in ended}

    for export, pending in model.update(unregister).items():
        remove_scratch(export, pending)
    sweep(model)


def discard(model: Model, export: str, pending: Pending) -> None:
    """End one export, unless another process has taken it over. What it did publish stays."""

    def unregister(catalog: Catalog) -> bool:
        ours = catalog.pending.get(export, pending).owner == pending.owner
        if ours:
            catalog.pending.pop(export, None)
            catalog.streams.pop(export, None)
        return ours

    ours = True
    try:
        ours = model.update(unregister)
        sweep(model, None if kept_erased_keys(model.catalog(), pending) else export)
    finally:
        if ours:
            remove_scratch(export, pending)


def sweep(model: Model, export: str | None = None) -> None:
    """Remove what nothing needs, or only that of one export."""
    # Names first: an export registers before it writes, so the catalog read next knows the owner of each.
    names = {name for name in model.shelf.names() if export in (None, export_of(name))}
    catalog = model.catalog()
    working = catalog.pending | catalog.streams
    names = {name for name in names if export_of(name) not in working} - catalog.objects()
    known = set[str]()
    for version in sorted(catalog.in_use(), key=lambda version: -version.number):
        if not names:
            break
        try:
            names.difference_update(model.objects(version, known))
        except StoreError as error:
            if version not in model.catalog().in_use():  # It was removed or rewritten just now.
                return sweep(model, export)
            raise StoreError(f"nothing was freed, since {error}. Delete that version, then prune") from error
    return model.shelf.remove(names)


def kept_erased_keys(catalog: Catalog, pending: Pending) -> bool:
    """Whether an export kept an erasure from freeing its base, and so has to do that itself."""
    return pending.base is not None and catalog.may_hold_erased(pending.base) and pending.base not in catalog.versions


def remove_scratch(export: str, pending: Pending) -> None:
    # The path comes from the store, so take care that it is a directory that this export made.
    if pending.scratch and Path(pending.scratch).name == f"kvexport-{export}":
        shutil.rmtree(pending.scratch, ignore_errors=True)


def is_abandoned(pending: Pending) -> bool:
    return pending.expires < time.time() or (pending.machine == this_machine() and not is_running_here(pending))


def is_running_here(pending: Pending) -> bool:
    import psutil

    try:
        return pending.machine == this_machine() and psutil.Process(pending.pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return not isinstance(error, psutil.NoSuchProcess)


@cache
def this_machine() -> str:
    """The same only where process ids mean the same: containers on one host differ."""
    parts = [socket.gethostname()]
    with suppress(OSError):
        parts += [
            Path("/proc/sys/kernel/random/boot_id").read_text().strip(),
            str(Path("/proc/self/ns/pid").readlink()),
        ]
    return " ".join(parts)
