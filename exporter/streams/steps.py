"""Entries of steps. Nobody looks their rows up, so a commit spares itself counting them, and compaction does it."""

from __future__ import annotations

from msgspec.structs import replace

from kvexport.format.manifest import Entry
from kvexport.format.records import Records
from kvexport.format.totals import Totals
from kvexport.tables.stored import StoredEntry


def counted(steps: StoredEntry) -> Entry:
    """The entry with totals that include its log."""
    if not steps.below:
        return steps.entry
    logged = steps.logged()
    values, found = steps.below.fetch(logged.codes)
    replaced = Records(logged.codes, values, logged.texts)[found]
    new, old = (Totals.of(some, steps.form, table=False) for some in (logged.without_deleted(), replaced))
    return replace(steps.entry, totals=steps.below.entry.totals + new - old)
