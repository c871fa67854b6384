"""Writing stored versions again without erased keys, and without the records that no version uses any more."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

from msgspec.structs import replace

from kvexport.erasure.filters import Filter
from kvexport.erasure.hashes import Erasures
from kvexport.erasure.traces import Clearing, InBatch, Traces
from kvexport.format.batch import Batch, Logged
from kvexport.format.form import Form
from kvexport.format.manifest import LOG, Entry, Layer, Manifest
from kvexport.tables.layouts import layout_in
from kvexport.workers.tasks import Runner
from kvexport.writer.build import build
from kvexport.writer.feeds import Feed
from kvexport.writer.feeds.stored import StoredFeed
from kvexport.writer.leave_out import FilteredFeed, without_listed_ids
from kvexport.writer.plan import Plan, plan_stored
from kvexport.writer.report import Report


class _BatchFilter(NamedTuple):
    seed: int  # Of the log layer whose records it is for.
    form: Form
    filter: Filter


class Rewriter:
    """It remembers what it wrote, so versions that shared an object share its successor."""

    def __init__(self, runner: Runner, erasures: Erasures, sound: Iterable[str] = ()) -> None:
        """The `sound` segments are known to hold nothing unused."""
        self._runner, self._model = runner, runner.workspace.model
        self.traces = Traces(self._model.shelf, erasures)
        self.report = Report(self._model.name)
        self._spoilt = dict.fromkeys(sound, False)  # Whether a segment has to go, so that all its layers must move.
        self._layers: dict[tuple[Layer, Filter | None], tuple[Layer, ...]] = {}  # An empty layer has no successor.
        self.segments: dict[str, int] = {}  # How many records each new one holds.
        self._id_tensors: dict[object, Entry | None] = {}  # The successors of those that need one, by content.
        self._seeds: set[int] = set()  # Of the log layers that are in use.
        self._batches: dict[tuple[str, frozenset[_BatchFilter]], str] = {}
        self._batch_filters = defaultdict[str, set[_BatchFilter]](set)  # Those of all versions.

    def rewritten(self, manifests: Sequence[Manifest], fulls: Sequence[int]) -> list[tuple[Manifest, list[str]]]:
        """Gives each again, equal if it needs no change, and with its entries that may still have erased rows."""
        clearings = self.traces.clearings(manifests, fulls)
        for clearing in clearings:
            self._clear_id_tensors(clearing)
        self._find_spoilt(clearings)
        for clearing in clearings:
            self._seeds |= _log_seeds(clearing.manifest)
            for batch, filters in _batch_filters(clearing).items():
                self._batch_filters[batch] |= filters
        self._write_layers(clearings)
        return [(self._manifest(clearing), clearing.unreached) for clearing in clearings]

    def _clear_id_tensors(self, clearing: Clearing) -> None:
        """They are written whole, as is one with records that later ones cover, since those may have an id."""
        entries, workspace = clearing.manifest.entries, self._runner.workspace
        for name in entries.keys() & self.traces.id_tensors.keys():
            entry = entries[name]
            if (key := (name, entry.form, entry.totals.digest, len(entry.layers))) not in self._id_tensors:
                (plan,) = plan_stored(self._model, {workspace.new_name(name): entry})
                cleared = without_listed_ids(workspace, name, plan, self.traces.id_tensors[name])
                has_covered = sum(layer.records for layer in entry.layers) > entry.form.records
                self._id_tensors[key] = self._built([cleared or plan])[plan.name] if cleared or has_covered else None
            if new := self._id_tensors[key]:
                entries[name] = replace(entry, form=new.form, totals=new.totals, layers=new.layers)
                clearing.manifest = replace(clearing.manifest, segments=clearing.manifest.segments | self.segments)

    def _built(self, plans: Sequence[Plan]) -> dict[str, Entry]:
        entries, counts = build(self._runner, plans, layout_in(self._model.backend), self.report)
        self.segments |= counts
        self._spoilt |= dict.fromkeys(counts, False)
        return entries

    def _find_spoilt(self, clearings: list[Clearing]) -> None:
        """Small entries share a segment, in which a layer outlives its last version while a neighbour is in use."""
        filtered = {holder for clearing in clearings for filters in clearing.filters.values() for holder in filters}
        self._spoilt |= {name: True for holder in filtered if isinstance(holder, Layer) for name in holder.segments}
        sharing, counts = defaultdict[str, set[Layer]](set), dict[str, int]()
        for clearing in clearings:
            counts |= clearing.manifest.segments
            for layer in clearing.manifest.layers():
                if len(layer.segments) == 1 and layer.segments[0] not in self._spoilt:
                    sharing[layer.segments[0]].add(layer)
        for name, layers in sharing.items():
            segment = self._model.shelf.open_segment(name)
            buckets = {layer.bucket(index) for layer in layers for index in range(1 << layer.bits)}
            self._spoilt[name] = sum(len(keys) for bucket in buckets for keys, _ in segment.scan(bucket)) < counts[name]

    def _write_layers(self, clearings: list[Clearing]) -> None:
        by_segment = defaultdict[str, dict[tuple[Layer, Filter | None], Plan]](dict)
        for clearing in clearings:
            for name, entry in clearing.manifest.all_entries().items():
                for number, layer in enumerate(entry.layers):
                    key = layer, clearing.filters.get(name, {}).get(layer)
                    moves = key[1] or (len(layer.segments) == 1 and self._spoilt[layer.segments[0]])
                    if moves and key not in self._layers and key not in by_segment[layer.segments[0]]:
                        by_segment[layer.segments[0]][key] = self._plan(name, entry, number, key[1])
        for plans in by_segment.values():
            entries = self._built(list(plans.values()))
            self._layers |= {key: entries[plan.name].layers[len(plan.entry.layers) :] for key, plan in plans.items()}

    def _plan(self, name: str, entry: Entry, number: int, filter: Filter | None) -> Plan:
        """Its name is unique, since a new layer's seed comes from that."""
        feed: Feed = StoredFeed(self._model, name, replace(entry, layers=entry.layers[: number + 1]), number)
        feed = FilteredFeed(feed, entry.form, filter) if filter else feed
        return Plan(self._runner.workspace.new_name(name), replace(entry, layers=entry.layers[:number]), feed)

    def _manifest(self, clearing: Clearing) -> Manifest:
        manifest, entries, filters_of = clearing.manifest, {}, _batch_filters(clearing)
        for name, entry in manifest.all_entries().items():
            filters = clearing.filters.get(name, {})
            layers = tuple(new for old in entry.layers for new in self._layers.get((old, filters.get(old)), (old,)))
            entries[name] = replace(entry, layers=layers)
        log, seeds = [], _log_seeds(manifest)
        for name in manifest.log:  # A batch may hold records that only other versions still use.
            of_others = {filter for filter in self._batch_filters.get(name, ()) if filter.seed not in seeds}
            log.append(self._batch(name, frozenset(of_others.union(filters_of.get(name, ())))))
        return replace(manifest, log=tuple(log)).with_entries(entries, self.segments)

    def _batch(self, name: str, filters: frozenset[_BatchFilter]) -> str:
        if (name, filters) not in self._batches:
            old = Batch.load(self._model.shelf, name).layers
            copies = {seed: old[original] for seed, original in self.traces.copied_seeds.items() if original in old}
            new = {seed: logged for seed, logged in (old | copies).items() if seed in self._seeds}
            for seed, form, filter in filters:
                new[seed] = Logged.of(filter.apply(new[seed].records(form), form))
            successor = name if new == old else self._runner.workspace.new_name("batch")
            if successor != name:
                self.report.bytes_written += Batch(successor, new).store(self._model.shelf)
            self._batches[name, filters] = successor
        return self._batches[name, filters]


def _log_seeds(manifest: Manifest) -> set[int]:
    return {layer.seed for layer in manifest.layers() if layer.layout == LOG}


def _batch_filters(clearing: Clearing) -> dict[str, set[_BatchFilter]]:
    by_batch, entries = defaultdict[str, set[_BatchFilter]](set), clearing.manifest.all_entries()
    for name, filters in clearing.filters.items():
        for holder, filter in filters.items():
            if isinstance(holder, InBatch):
                by_batch[holder.batch].add(_BatchFilter(holder.seed, entries[name].form, filter))
    return by_batch
