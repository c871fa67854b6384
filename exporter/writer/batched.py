"""The sink for a stream's small changes: the records of all entries go into one batch of the log."""

from __future__ import annotations

import secrets
from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from kvexport.format.batch import Batch, Logged
from kvexport.format.manifest import LOG, Entry, Layer
from kvexport.format.records import Records
from kvexport.format.totals import Totals
from kvexport.tables.stored import Found, StoredEntry, fetch_together
from kvexport.workers.workspace import Workspace
from kvexport.writer.changes import Written
from kvexport.writer.plan import Plan
from kvexport.writer.report import Report


def into_batch(workspace: Workspace, base: Mapping[str, StoredEntry], report: Report, plans: Sequence[Plan]) -> Written:
    given = {plan.name: Records.join([*plan.records(workspace)] or [Records.none(plan.entry.form)]) for plan in plans}
    updated = [plan.name for plan in plans if plan.partial and plan.base and not plan.counted]
    fetched = dict(zip(updated, fetch_together([(base[name], given[name].codes) for name in updated]), strict=True))
    entries = {plan.name: _logged(plan, given[plan.name], fetched.get(plan.name)) for plan in plans}
    batch = Batch(workspace.new_name("batch"), {})
    for plan in plans:
        if (layer := entries[plan.name].log_layer) and not (plan.base and plan.base.log_layer == layer):
            batch.layers[layer.seed] = Logged.of(given[plan.name])
    if not batch.layers:
        return Written(entries, {})
    report.bytes_written += (nbytes := batch.store(workspace.model.shelf))
    return Written(entries, {}, (batch.name,), nbytes)


def _logged(plan: Plan, new: Records, replaced: Found | None) -> Entry:
    """The entry with these records in its log layer. `replaced` is what the base has under their codes."""
    entry, base, form = plan.entry, plan.base, plan.entry.form
    totals = entry.totals if plan.counted else Totals.of(new.without_deleted(), form, table=entry.table)
    if base and (not len(new) if plan.partial else totals.same_content(base.totals)):
        return replace(entry, totals=base.totals, layers=base.layers)
    if base and replaced:
        old = Records(new.codes, replaced[0], new.texts)
        totals = (
            base.totals + totals - Totals.of(old if replaced[1].all() else old[replaced[1]], form, table=entry.table)
        )
    below, layer = (base.below_log(), base.log_layer) if base and plan.partial else (Entry(form, entry.table), None)
    layer = layer or Layer((), 0, 0, 0, layout=LOG, seed=secrets.randbits(63), below=below.totals)
    layers = (*below.layers, replace(layer, records=layer.records + len(new))) if len(new) else ()
    return replace(entry, totals=totals, layers=layers)
