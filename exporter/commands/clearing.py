"""Rewriting the kept versions: without erased keys, or without the rows of versions that were pruned."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass, field

from msgspec.structs import replace

from kvexport.erasure.record import read_erased
from kvexport.errors import StoreError
from kvexport.format.catalog import Catalog, Version, export_of
from kvexport.format.manifest import Manifest
from kvexport.versions.cleanup import sweep
from kvexport.versions.lease import Lease
from kvexport.versions.model import Model
from kvexport.versions.presence import check_present
from kvexport.versions.successors import successor, swap_in
from kvexport.workers.tasks import HERE, Progress, Runner
from kvexport.workers.workspace import Workspace
from kvexport.writer.report import log
from kvexport.writer.rewrite import Rewriter


@dataclass
class Cleared:
    rewriter: Rewriter
    rewritten: set[int] = field(default_factory=set)
    unreached: dict[int, list[str]] = field(default_factory=dict)  # By version: entries that may keep erased rows.


def clear(lease: Lease, progress: Progress | None) -> Cleared:
    """Rewrites the versions that may hold erased keys."""
    model, catalog = lease.model, lease.model.catalog()
    erased = read_erased(model, catalog)
    oldest = min((version.erasure for version in catalog.versions), default=erased.erasure)
    rewriter = Rewriter(Runner(Workspace(model, lease.export), HERE, progress), erased.since(oldest))
    return _rewrite(lease, rewriter, lambda version: version.erasure < erased.erasure, erased.erasure)


def repack(model: Model) -> None:
    """Frees the rows of pruned versions that share a segment or a batch with rows that are still in use."""
    try:
        versions = model.catalog().versions
        # An export's own manifest uses all that it wrote.
        whole = {export_of(version.manifest) for version in versions if ".manifest-" in version.manifest}
        objects = {name for version in versions for name in model.manifest(version).objects()}
        sound = {name for name in objects if export_of(name) in whole}
        if sound != objects:
            with Lease.begin(model) as lease:
                rewriter = Rewriter(Runner(Workspace(model, lease.export), HERE), (), sound=sound)
                if _rewrite(lease, rewriter, set(versions).__contains__, 0).rewritten:
                    sweep(model)
    except StoreError as error:
        log.warning("some rows of pruned versions may still be in the store; prune again. The cause: %s", error)


def _rewrite(lease: Lease, rewriter: Rewriter, is_due: Callable[[Version], bool], erasure: int) -> Cleared:
    model, cleared = lease.model, Cleared(rewriter)

    def due(catalog: Catalog) -> list[Version]:
        return list(filter(is_due, catalog.versions))

    def succeed(versions: list[Version]) -> list[Version]:
        olds, successors, last = list(map(model.stored, versions)), [], None
        clearings = rewriter.rewritten([old.manifest for old in olds], [version.full for version in versions])
        for version, old, (manifest, unreached) in zip(versions, olds, clearings, strict=True):
            if manifest != old.manifest:
                cleared.rewritten.add(version.number)
            # The manifests that one amends may have an erased key's code, as the first of a slab.
            if manifest != old.manifest or (erasure and old.is_amendment):
                version, last = successor(lease, version, manifest, last if version.streamed else None)
            if unreached:
                cleared.unreached[version.number] = unreached
            successors.append(version if unreached else replace(version, erasure=max(erasure, version.erasure)))
        model.shelf.prefetch(list(rewriter.segments))
        check_present(model, Manifest({}, rewriter.segments, {}))
        return successors

    swap_in(lease, due, succeed)
    return cleared
