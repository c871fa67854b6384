"""Copying a version to another store or model. Its records are laid out anew, and checked against its digests."""

from __future__ import annotations

from msgspec.structs import replace

from kvexport.erasure.record import require_cleared
from kvexport.format.catalog import Version
from kvexport.options import WriteOptions
from kvexport.versions.lease import Lease
from kvexport.versions.model import Model
from kvexport.workers.tasks import Progress
from kvexport.writer.dbwriter import DBWriter
from kvexport.writer.plan import plan_stored
from kvexport.writer.publish import Origin
from kvexport.writer.report import Report
from kvexport.writer.staging import Part


def copy(source: Model, version: Version, target: Model, options: WriteOptions, progress: Progress | None) -> Report:
    require_cleared(source, version)
    original = source.manifest(version)
    origin = Origin(version.source, version.step, version.fingerprint, version.lineage, version.run)
    with DBWriter(Lease.begin(target), options, origin, recorded=original.options, progress=progress) as writer:
        writer.add_plans(plan_stored(source, {name: replace(e, step=None) for name, e in original.entries.items()}))
        writer.add_part(Part(key_maps=original.key_maps))
        return writer.publish()
