"""Plans: how each staged entry will be stored, and where its records will come from."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace

from msgspec.structs import replace as changed

from kvexport.errors import CheckpointError
from kvexport.findings import Finding, note
from kvexport.format.codes import EVERYTHING
from kvexport.format.form import Form
from kvexport.format.manifest import Entry, Layer
from kvexport.format.records import Records
from kvexport.options import ContentOptions
from kvexport.versions.model import Model
from kvexport.workers.workspace import Workspace
from kvexport.writer.feeds import Feed
from kvexport.writer.feeds.rows import RowFeed
from kvexport.writer.feeds.slices import SliceFeed, check_coverage, packed_strings
from kvexport.writer.feeds.stored import StoredFeed
from kvexport.writer.forms import choose
from kvexport.writer.key_maps import check_counts
from kvexport.writer.staging import Part, Staged
from kvexport.writer.tally import Tally


@dataclass(frozen=True)
class Plan:
    name: str
    entry: Entry  # It has the layers that stay. The feed makes one more.
    feed: Feed
    base: Entry | None = None  # An entry of the same form, to write only the difference from.
    partial: bool = False  # Whether the base's records stay unless the feed mentions them.
    counted: bool = False  # Whether the entry has its totals already, which its records must then fit.
    same_as: str | None = None  # An entry whose records serve this one too.

    def records(self, workspace: Workspace) -> Iterator[Records]:
        """All of them, for a look before they are written."""
        return self.feed.clip(EVERYTHING).records(workspace, EVERYTHING, Tally())


def plan_all(
    workspace: Workspace, part: Part, options: ContentOptions, base: Mapping[str, Entry], *, partial: bool
) -> list[Plan]:
    """If the part is `partial`, what it does not mention stays as in the base."""
    plans: dict[str, Plan] = {}
    mapped = {key_map.matrix for key_map in part.key_maps.values()}
    exact = _tied_but_stored_apart(part, options)
    for name, staged in part.entries.items():
        if name in mapped and staged.declared.table is None and not (partial and name in base):
            staged.declared = changed(staged.declared, table=True)
        twin = staged.declared.same_as
        if twin:
            staged = changed(part.entries[twin], declared=staged.declared)
        chosen = replace(options, dtype=None) if (twin or name) in exact else options
        plan = _plan(workspace, name, staged, chosen, base.get(name), partial and not staged.declared.every_row)
        tied = twin and (plans[twin].entry.form, plans[twin].entry.table) == (plan.entry.form, plan.entry.table)
        plans[name] = replace(plan, same_as=twin) if tied else plan
    check_counts(part, {**base, **{name: plan.entry for name, plan in plans.items()}})
    return list(plans.values())


def _tied_but_stored_apart(part: Part, options: ContentOptions) -> set[str]:
    """The first names of tied weights for which --dtype differs. They are kept as they are, and so stay one."""

    def stored(name: str) -> str:
        return choose(name, part.entries[name].declared, options, None).form.stored

    twins = ((name, staged.declared.same_as) for name, staged in part.entries.items())
    return {twin for name, twin in twins if twin and stored(name) != stored(twin)}


def _plan(
    workspace: Workspace, name: str, staged: Staged, options: ContentOptions, old: Entry | None, partial: bool
) -> Plan:
    declared, slices = staged.declared, [*staged.slices, *staged.unstaged]
    shape = declared.shape
    if declared.dtype == "string":
        check_coverage(name, shape, slices)
        slices = packed_strings(workspace, name, shape, slices)
        shape = (sum(one.box.size for one in slices),)
    entry = choose(name, declared, options, old if partial else None, shape[0] if declared.dtype == "string" else 0)
    if partial and old:  # Like a streamed row, it is laid over an export from before its step.
        entry = changed(entry, step=old.step)
    base = old if old and (old.form, old.table) == (entry.form, entry.table) else None

    if declared.key_type or staged.runs:
        if slices:
            raise CheckpointError(f"{name!r} was given both rows and slices; give it one or the other")
        if partial and old and not base:
            raise CheckpointError(
                f"{name!r} is stored otherwise than these rows would be ({old.form.stored} of width {old.form.width}, "
                f"against {entry.form.stored} of width {entry.form.width}); a delta cannot change that"
            )
        return Plan(name, entry, RowFeed(name, entry, staged.runs, options.on_duplicate or "error"), base, partial)

    under = base if partial and sum(one.box.size for one in slices) < entry.form.length else None
    if not under:
        check_coverage(name, shape, slices)
    # Rows that come quantised pass as the bytes that they are.
    form = Form.dense_table("uint8", "uint8", shape) if declared.quantised else entry.form
    return Plan(name, entry, SliceFeed(name, form, shape, slices, under), base, partial=bool(under))


def plan_stored(model: Model, entries: Mapping[str, Entry]) -> list[Plan]:
    """Plans that write stored entries anew, and check them against their digests."""
    plans, first_with = [], dict[tuple[Layer, ...], str]()
    for name, entry in entries.items():
        twin = first_with.setdefault(entry.layers, name) if entry.layers else name
        feed, empty = StoredFeed(model, name, entry), changed(entry, layers=())
        plans.append(Plan(name, empty, feed, counted=True, same_as=None if twin == name else twin))
    return plans


def new_entries(plans: Sequence[Plan], base: Mapping[str, Entry]) -> Iterator[Finding]:
    for plan in plans:
        if plan.name not in base and not (plan.entry.is_vocabulary or plan.entry.hidden):
            kind = "table" if plan.entry.table else "tensor"
            yield note(f"this delta adds the {kind} {plan.name!r}, which its base lacks; check the name for a typo")
