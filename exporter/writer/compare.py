"""Finding what a delta changes, and deciding which of the base's layers to rewrite with it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator, Sequence
from functools import partial

import numpy as np
from msgspec.structs import replace

from kvexport.format.codes import find
from kvexport.format.manifest import Entry
from kvexport.format.records import Records, aligned
from kvexport.format.totals import Totals
from kvexport.tables.stored import StoredEntry
from kvexport.workers.tasks import Runner
from kvexport.workers.workspace import Workspace
from kvexport.writer.feeds.stored import StoredFeed
from kvexport.writer.plan import Plan
from kvexport.writer.report import Report
from kvexport.writer.shares import Share, nbytes_of, share_out
from kvexport.writer.sort.runs import Run, RunWriter, size_of
from kvexport.writer.sort.spool import Spool
from kvexport.writer.tally import Tally

MAX_LAYERS = 8
MAX_CHANGED_RECORDS = 64_000_000  # Readers hold 9 bytes for each record in a layer above the first.


def compare(runner: Runner, plans: Sequence[Plan], report: Report, *, repack: bool) -> list[Plan]:
    """Gives the plans again. Those that had a base now feed only their changes, unless it is to be packed anew."""
    groups = list(share_out((plan for plan in plans if plan.base and not plan.same_as), runner.engine.workers))
    tasks = [(partial(_compare_shares, runner.workspace, shares), nbytes_of(shares)) for shares in groups]
    tallies, changes = defaultdict[str, Tally](Tally), defaultdict[str, list[Run]](list)
    for shares, results in zip(groups, runner.run("comparing", tasks), strict=True):
        for share, (tally, runs) in zip(shares, results, strict=True):
            tallies[share.plan.name].add(tally)
            changes[share.plan.name] += runs

    def of_changes(plan: Plan, base: Entry) -> Plan:
        tally, runs = tallies[plan.name], changes[plan.name]
        tally.tell(plan.name, report)
        report.rows_deleted += tally.deleted
        below, logged = base.below_log(), base.log_layer.records if base.log_layer else 0
        kept = layers_to_keep(below, size_of(runs).records + logged) if runs else len(base.layers)
        kept *= base.is_packed or not repack
        totals = base.totals + tally.totals if plan.partial else tally.totals
        feed = StoredFeed(runner.workspace.model, plan.name, base, kept, runs)
        return Plan(plan.name, replace(plan.entry, totals=totals, layers=base.layers[:kept]), feed, counted=True)

    return [of_changes(plan, plan.base) if plan.base and not plan.same_as else plan for plan in plans]


def _compare_shares(workspace: Workspace, shares: Sequence[Share]) -> list[tuple[Tally, list[Run]]]:
    """A task. It sets aside the records that are new or changed, and tombstones for those that are gone."""
    spool = Spool(workspace)
    results = [_compare_share(workspace, RunWriter(spool), share.plan, share.span) for share in shares]
    spool.flush()
    return results


def _compare_share(workspace: Workspace, changes: RunWriter, plan: Plan, span: range) -> tuple[Tally, list[Run]]:
    """The tally's totals are those of the feed's records, less those that a partial feed replaces."""
    assert plan.base
    tally, form, stored = Tally(), plan.entry.form, StoredEntry(workspace.model.shelf, plan.name, plan.base)
    given = plan.feed.records(workspace, span, tally)
    nothing = Records.none(form)
    for new, old in _with_replaced(given, stored) if plan.partial else aligned([given, stored.scan(span)]):
        new, old = new or nothing, old or nothing
        unchanged, at = find(old.codes, new.codes)
        unchanged[unchanged.copy()] = (new.values[unchanged] == old.values[at]).all(axis=1)
        gone = np.ones(len(old), bool)
        gone[at] = False
        changes.add(new[~unchanged])
        changes.add(Records.tombstones(old.codes[gone], form.value_bytes))
        tally.deleted += int(gone.sum())
        tally.count(new, plan.entry)
        if plan.partial:
            tally.totals -= Totals.of(old, form, table=plan.entry.table)
        workspace.advance(len(new) * form.record_bytes)
    changes.flush()
    return tally, changes.runs


def _with_replaced(given: Iterator[Records], stored: StoredEntry) -> Iterator[list[Records | None]]:
    for batch in given:
        values, found = stored.fetch(batch.codes)
        yield [batch.without_deleted(), Records(batch.codes, values, batch.texts)[found]]


def layers_to_keep(base: Entry, changed: int, most: float = 0.5) -> int:
    """How many of the base's layers stay as they are; the others are merged into the new one.

    None stays once the later layers would have more than `most` times the records of the first.
    """
    sizes = [layer.records for layer in base.layers]
    if not sizes or changed + sum(sizes[1:]) > min(sizes[0] * most, MAX_CHANGED_RECORDS):
        return 0
    kept = len(sizes)
    if kept >= MAX_LAYERS:
        # Merging only layers of a like size keeps a long chain from rewriting the same rows over and over.
        while kept >= MAX_LAYERS or (kept > 1 and sizes[kept - 1] <= changed):
            kept -= 1
            changed += sizes[kept]
    return kept
