"""The sink for a stream's small changes: the records of all entries go into one batch of the log."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from kvexport.format.batch import Batch, Logged
from kvexport.format.manifest import LOG, Entry, Layer
from kvexport.format.records import Records
from kvexport.format.totals import Totals
from kvexport.tables.stored import StoredEntry, fetch_together
from kvexport.workers.workspace import Workspace
from kvexport.writer.changes import Written
from kvexport.writer.plan import Plan
from kvexport.writer.report import Report


def into_batch(workspace: Workspace, base: Mapping[str, StoredEntry], report: Report, plans: Sequence[Plan]) -> Written:
    given = {plan.name: Records.join([*plan.records(workspace)] or [Records.none(plan.entry.form)]) for plan in plans}
    updated = [plan.name for plan in plans if plan.partial and plan.base]
    fetched = fetch_together([(base[name], given[name].codes) for name in updated])
    replaced = {
        name: Records(given[name].codes, values, given[name].texts)[found]
        for name, (values, found) in zip(updated, fetched, strict=True)
    }
    entries = {plan.name: _logged(plan, given[plan.name], replaced.get(plan.name)) for plan in plans}
    batch = Batch(workspace.new_name("batch"), {})
    for plan in plans:
        if (layer := entries[plan.name].log_layer) and not (plan.base and plan.base.log_layer == layer):
            batch.layers[layer.seed] = Logged.of(given[plan.name])
    if not batch.layers:
        return Written(entries, {})
    report.bytes_written += (nbytes := batch.store(workspace.model.shelf))
    return Written(entries, {}, (batch.name,), nbytes)


def _logged(plan: Plan, new: Records, replaced: Records | None) -> Entry:
    """The entry with these records in its log layer. Without `replaced`, they are all that it holds."""
    entry, base = plan.entry, plan.base
    totals = Totals.of(new.without_deleted(), entry.form, table=entry.table)
    if base and (not len(new) if replaced is not None else totals.same_content(base.totals)):
        return replace(entry, totals=base.totals, layers=base.layers)
    below, layer = replace(entry, totals=Totals()), None
    if base and replaced is not None:
        totals = base.totals + totals - Totals.of(replaced, entry.form, table=entry.table)
        below, layer = base.below_log(), base.log_layer
    layer = layer or Layer((), 0, 0, 0, layout=LOG, seed=secrets.randbits(63), below=below.totals)
    layers = (*below.layers, replace(layer, records=layer.records + len(new))) if len(new) else ()
    return replace(entry, totals=totals, layers=layers)
