"""Giving versions new manifests under their old numbers, as compaction and erasure do, while others go on writing."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from msgspec.structs import replace

from kvexport.format.catalog import Catalog, Version, object_name
from kvexport.format.manifest import Manifest
from kvexport.versions.lease import Lease
from kvexport.versions.model import Stored


def swap_in(
    lease: Lease, due: Callable[[Catalog], list[Version]], succeed: Callable[[list[Version]], Sequence[Version]]
) -> None:
    """Replaces all the versions that are due by their successors, in one change that also ends the lease.

    A stream may add more meanwhile. It is then made to wait, and `succeed` is called again for those.
    """
    model, successors = lease.model, dict[Version, Version]()

    def left(catalog: Catalog) -> list[Version]:
        return [version for version in due(catalog) if version not in successors]

    def prepare(catalog: Catalog) -> None:
        versions = left(catalog)
        successors.update(zip(versions, succeed(versions), strict=True))

    def swap(catalog: Catalog) -> bool:
        lease.check(catalog)
        if left(catalog):
            lease.claim_turn(catalog)
            return False
        catalog.versions = [successors.get(version, version) for version in catalog.versions]
        del catalog.pending[lease.export]
        return True

    model.steadily(prepare)
    while not model.update(swap):
        model.steadily(prepare)


def successor(lease: Lease, version: Version, manifest: Manifest, base: Stored | None = None) -> tuple[Version, Stored]:
    """Stores the manifest, as what differs from `base` if there is one."""
    stored = lease.model.store_manifest(object_name(lease.export, "rewritten"), manifest, base)
    requires = tuple(dict.fromkeys((*version.requires, *stored.requires())))
    changed = replace(version, manifest=stored.name, rows=manifest.rows(), nbytes=manifest.nbytes(), requires=requires)
    return changed, stored
