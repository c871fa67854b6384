"""Passing a new version's plans through the filters of `kvexport.erasure`, before any record is written."""

from __future__ import annotations

from collections.abc import Hashable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial

from msgspec.structs import replace as changed

from kvexport.backends.errors import BadObjectError
from kvexport.erasure.filters import Drop, Filter, loss_of
from kvexport.erasure.hashes import Erasures
from kvexport.erasure.id_tensors import id_tensors, without_ids
from kvexport.erasure.incoming import Given, Incoming, doubts
from kvexport.erasure.reach import Reach, ties_of
from kvexport.format.form import Form
from kvexport.format.manifest import Entry, KeyMap, Manifest
from kvexport.format.records import Records, overlaid
from kvexport.format.totals import Totals
from kvexport.tables.stored import StoredEntry
from kvexport.workers.workspace import Workspace
from kvexport.writer.feeds import Feed
from kvexport.writer.feeds.held import HeldFeed, records_of, tensor_of
from kvexport.writer.gate import refuse
from kvexport.writer.plan import Plan
from kvexport.writer.tally import Tally


@dataclass(frozen=True)
class FilteredFeed:
    feed: Feed
    form: Form
    filter: Filter

    def size(self) -> Totals:
        return self.feed.size()

    def clip(self, span: range) -> FilteredFeed:
        return replace(self, feed=self.feed.clip(span))

    def records(self, workspace: Workspace, span: range, tally: Tally) -> Iterator[Records]:
        batches = self.feed.records(workspace, span, tally)
        return filter(len, (self.filter.apply(batch, self.form) for batch in batches))


def leave_out(
    workspace: Workspace,
    erasures: Erasures,
    plans: Sequence[Plan],
    key_maps: Mapping[str, KeyMap],
    staying: Mapping[str, Entry],
    earlier: Manifest | None = None,
) -> tuple[list[Plan], dict[str, KeyMap]]:
    """Gives the plans and the key maps again. `staying` has the entries that the version keeps of its base.

    If it keeps none, `earlier`, or else the head, tells which rows were those of erased ids.
    """
    if not erasures and not any(entry.blank for entry in staying.values()):
        return list(plans), dict(key_maps)
    outline = Manifest({**staying, **{plan.name: plan.entry for plan in plans}}, {}, {}, dict(key_maps))
    reach = Reach(erasures, outline, _ties(plans, staying))
    by_name, key_maps = _with_own_vocabularies({plan.name: plan for plan in plans}, key_maps, reach)
    given = {
        name: Given(plan.entry, not (plan.partial and plan.base), partial(plan.records, workspace))
        for name, plan in by_name.items()
    }
    refuse(doubts(workspace.model.name, reach, given))
    if reach.mapped and not (staying or earlier):
        with suppress(BadObjectError):  # A damaged version must not keep out its successor.
            _, earlier = workspace.model.head() or (None, None)
    blank = Reach(erasures, earlier).blank_rows() if earlier else {}
    incoming = Incoming(workspace.model.shelf, reach, given, key_maps, staying, blank)
    for name, drop in id_tensors(outline, reach).items():
        if name in by_name:
            by_name[name] = without_listed_ids(workspace, name, by_name[name], drop) or by_name[name]
    filtered = (_filtered(workspace, plan, incoming) for plan in by_name.values())
    return list(filtered), key_maps


def without_listed_ids(workspace: Workspace, name: str, plan: Plan, drop: Drop) -> Plan | None:
    """The plan of a tensor of ids, which then is written whole. None if it has no erased id."""
    streams = [plan.records(workspace)]
    if plan.partial and plan.base:
        streams.append(StoredEntry(workspace.model.shelf, plan.name, plan.base).scan())
    if (ids := without_ids(name, tensor_of(plan.entry.form, overlaid(streams)), drop)) is None:
        return None
    form, records = records_of(plan.name, plan.entry.form, ids)
    return Plan(plan.name, changed(plan.entry, form=form, layers=()), HeldFeed(records))


def _with_own_vocabularies(
    plans: Mapping[str, Plan], key_maps: Mapping[str, KeyMap], reach: Reach
) -> tuple[dict[str, Plan], dict[str, KeyMap]]:
    """Only those that are given whole. The erasure itself parts the ones that are stored."""
    whole = {name for name, plan in plans.items() if not (plan.partial and plan.base)}
    listed = {name: key_map for name, key_map in key_maps.items() if key_map.vocabulary in whole}
    own, old = reach.own_vocabularies(listed), {key_map.vocabulary for key_map in listed.values()}
    parted = {name: plan for name, plan in plans.items() if name not in old}
    for name, key_map in listed.items():
        vocabulary = str(own[name].vocabulary)
        parted[vocabulary] = replace(plans[str(key_map.vocabulary)], name=vocabulary, same_as=None)
    return parted, {**key_maps, **own}


def _ties(plans: Sequence[Plan], staying: Mapping[str, Entry]) -> dict[str, Hashable]:
    ties = ties_of(Manifest(dict(staying), {}, {}))
    return ties | {plan.name: ties.get(plan.same_as, plan.same_as) for plan in plans if plan.same_as}


def _filtered(workspace: Workspace, plan: Plan, incoming: Incoming) -> Plan:
    entry = changed(plan.entry, blank=incoming.blank.get(plan.name, plan.entry.blank))
    if not (filter := incoming.filters.get(plan.name)):
        return replace(plan, entry=entry)
    if plan.counted:  # What is left must still fit the digest, or a copy could pass damage off as whole.
        lost = sum((loss_of(filter, batch, entry) for batch in plan.records(workspace)), Totals())
        entry = changed(entry, totals=entry.totals - lost)
    return replace(plan, entry=entry, feed=FilteredFeed(plan.feed, entry.form, filter))
