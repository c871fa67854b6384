"""Copying a version to another store or model. Its records are laid out anew, and checked against its digests."""

from __future__ import annotations

from msgspec.structs import replace

from kvexport.erasure.record import require_cleared
from kvexport.findings import hold
from kvexport.format.catalog import LIVE, Version
from kvexport.options import WriteOptions
from kvexport.versions.admission import WAITS
from kvexport.versions.lease import Lease
from kvexport.versions.model import Model
from kvexport.workers.tasks import Progress
from kvexport.writer.dbwriter import DBWriter
from kvexport.writer.gate import act
from kvexport.writer.plan import plan_stored
from kvexport.writer.publish import Origin
from kvexport.writer.report import Report
from kvexport.writer.staging import Part


def copy(source: Model, version: Version, target: Model, options: WriteOptions, progress: Progress | None) -> Report:
    require_cleared(source, version)
    original, catalog = source.manifest(version), source.catalog()
    origin = Origin(version.source, version.step, version.fingerprint, version.lineage, version.run)
    with DBWriter(Lease.begin(target), options, origin, recorded=original.options, progress=progress) as writer:
        if version.number not in (*catalog.promoted, *catalog.previously_live, catalog.labels.get(LIVE)):
            failed = (reason for reason in version.held_back if reason not in WAITS)
            act((hold(f"its original is held back: {reason}") for reason in failed), writer.draft_report)
        writer.add_plans(plan_stored(source, {name: replace(e, step=None) for name, e in original.entries.items()}))
        writer.add_part(Part(key_maps=original.key_maps))
        return writer.publish()
