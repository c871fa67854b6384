"""Writing stored versions again without erased keys, and without the records that no version uses any more."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from typing import NamedTuple

from msgspec.structs import replace

from kvexport.format.batch import Batch, Logged
from kvexport.format.edits import Edit
from kvexport.format.erasures import Erasures
from kvexport.format.form import Form
from kvexport.format.manifest import LOG, Entry, Layer, Manifest
from kvexport.tables.layouts import layout_in
from kvexport.workers.tasks import Runner
from kvexport.writer.build import build
from kvexport.writer.feeds import Feed
from kvexport.writer.feeds.stored import StoredFeed
from kvexport.writer.leave_out import EditedFeed
from kvexport.writer.plan import Plan
from kvexport.writer.report import Report
from kvexport.writer.traces import Clearing, InBatch, Traces


class _BatchEdit(NamedTuple):
    seed: int  # Of the log layer whose records it edits.
    form: Form
    edit: Edit


class _Unsaid(Report):
    """Whatever there was to say of these rows was said when they were first written."""

    def warn(self, message: str) -> None:
        pass


class Rewriter:
    """It remembers what it wrote, so versions that shared an object share its successor."""

    def __init__(self, runner: Runner, erasures: Erasures, sound: Iterable[str] = ()) -> None:
        """The `sound` segments are known to hold nothing unused."""
        self._runner, self._model = runner, runner.workspace.model
        self.traces = Traces(self._model.shelf, erasures)
        self.report: Report = _Unsaid(self._model.name)
        self._spoilt = dict.fromkeys(sound, False)  # Whether a segment has to go, so that all its layers must move.
        self._layers: dict[tuple[Layer, Edit | None], tuple[Layer, ...]] = {}  # An empty layer has no successor.
        self.segments: dict[str, int] = {}  # How many records each new one holds.
        self._seeds: set[int] = set()  # Of the log layers that are in use.
        self._batches: dict[tuple[str, frozenset[_BatchEdit]], str] = {}
        self._batch_edits = defaultdict[str, set[_BatchEdit]](set)  # Those of all versions.

    def rewritten(self, manifests: list[Manifest]) -> list[Manifest]:
        """One that needs no change comes back equal."""
        clearings = self.traces.clearings(manifests)
        self._find_spoilt(clearings)
        for clearing in clearings:
            self._seeds |= _log_seeds(clearing.manifest)
            for batch, edits in _batch_edits(clearing).items():
                self._batch_edits[batch] |= edits
        self._write_layers(clearings)
        return list(map(self._manifest, clearings))

    def _find_spoilt(self, clearings: list[Clearing]) -> None:
        """Small entries share a segment, in which a layer outlives its last version while a neighbour is in use."""
        edited = {holder for clearing in clearings for edits in clearing.edits.values() for holder in edits}
        self._spoilt |= {name: True for holder in edited if isinstance(holder, Layer) for name in holder.segments}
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
        by_segment = defaultdict[str, dict[tuple[Layer, Edit | None], Plan]](dict)
        for clearing in clearings:
            for name, entry in clearing.manifest.all_entries().items():
                for number, layer in enumerate(entry.layers):
                    key = layer, clearing.edits.get(name, {}).get(layer)
                    moves = key[1] or (len(layer.segments) == 1 and self._spoilt[layer.segments[0]])
                    if moves and key not in self._layers and key not in by_segment[layer.segments[0]]:
                        by_segment[layer.segments[0]][key] = self._plan(name, entry, number, key[1])
        for plans in by_segment.values():
            layout = layout_in(self._model.backend)
            entries, counts = build(self._runner, list(plans.values()), layout, self.report)
            self.segments |= counts
            self._layers |= {key: entries[plan.name].layers[len(plan.entry.layers) :] for key, plan in plans.items()}

    def _plan(self, name: str, entry: Entry, number: int, edit: Edit | None) -> Plan:
        """Its name is unique, since a new layer's seed comes from that."""
        feed: Feed = StoredFeed(self._model, name, replace(entry, layers=entry.layers[: number + 1]), number)
        feed = EditedFeed(feed, entry.form, edit) if edit else feed
        return Plan(self._runner.workspace.new_name(name), replace(entry, layers=entry.layers[:number]), feed)

    def _manifest(self, clearing: Clearing) -> Manifest:
        manifest, entries, edits_of = clearing.manifest, {}, _batch_edits(clearing)
        for name, entry in manifest.all_entries().items():
            edits = clearing.edits.get(name, {})
            layers = tuple(new for old in entry.layers for new in self._layers.get((old, edits.get(old)), (old,)))
            entries[name] = replace(entry, layers=layers)
        log, seeds = [], _log_seeds(manifest)
        for name in manifest.log:  # A batch may hold records that only other versions still use.
            of_others = {edit for edit in self._batch_edits.get(name, ()) if edit.seed not in seeds}
            log.append(self._batch(name, frozenset(of_others.union(edits_of.get(name, ())))))
        return replace(manifest, log=tuple(log)).with_entries(entries, self.segments)

    def _batch(self, name: str, edits: frozenset[_BatchEdit]) -> str:
        if (name, edits) not in self._batches:
            old = Batch.load(self._model.shelf, name).layers
            new = {seed: logged for seed, logged in old.items() if seed in self._seeds}
            for seed, form, edit in edits:
                new[seed] = Logged.of(edit.apply(new[seed].records(form), form))
            successor = name if new == old else self._runner.workspace.new_name("batch")
            if successor != name:
                self.report.bytes_written += Batch(successor, new).store(self._model.shelf)
            self._batches[name, edits] = successor
        return self._batches[name, edits]


def _log_seeds(manifest: Manifest) -> set[int]:
    return {layer.seed for layer in manifest.layers() if layer.layout == LOG}


def _batch_edits(clearing: Clearing) -> dict[str, set[_BatchEdit]]:
    by_batch, entries = defaultdict[str, set[_BatchEdit]](set), clearing.manifest.all_entries()
    for name, edits in clearing.edits.items():
        for holder, edit in edits.items():
            if isinstance(holder, InBatch):
                by_batch[holder.batch].add(_BatchEdit(holder.seed, entries[name].form, edit))
    return by_batch
