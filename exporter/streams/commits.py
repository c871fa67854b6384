"""Making versions of a stream's updates."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
from msgspec.structs import replace as changed

from kvexport.backends.errors import BadObjectError
from kvexport.dtypes import Array
from kvexport.erasure.record import read_erased
from kvexport.errors import CheckpointError, ConflictError, EntryError
from kvexport.findings import note
from kvexport.format.catalog import Catalog, Version, export_of
from kvexport.keys import Keys
from kvexport.options import WriteOptions
from kvexport.streams import planner
from kvexport.streams.heads import Head, Run
from kvexport.streams.names import Names
from kvexport.streams.numbering import Numbering
from kvexport.streams.updates import NO_STEP, Call, Update
from kvexport.tables.opened import Opener
from kvexport.versions import restarts
from kvexport.versions.admission import WAITS, FencedError, OvertakenError, patiently
from kvexport.versions.lease import Lease, is_turn_free
from kvexport.versions.model import Model
from kvexport.workers.workspace import Workspace
from kvexport.writer.gate import act
from kvexport.writer.publish import Draft, Origin, publish
from kvexport.writer.report import Report, log

RESTARTED = -1  # A manifest's `full_step` from a restart until the trainer gives a step.


class HeldBackError(CheckpointError):
    """A version is stored, but failed a check. The stream's later ones will lie over it."""


@dataclass
class Group:
    """What lands in one version."""

    updates: list[Update] = field(default_factory=list)
    positions: Mapping[str, int] = field(default_factory=dict)
    rewinds: int | None = None  # In a restart: the catalog's, when the trainer was compared with the head.
    nbytes: int = 0

    @property
    def restarts(self) -> bool:
        return self.rewinds is not None

    def __bool__(self) -> bool:
        return bool(self.updates or self.positions or self.restarts)

    def extend(self, later: Group) -> None:
        self.updates += later.updates
        self.positions = {**self.positions, **later.positions}
        self.rewinds, self.nbytes = self.rewinds if self.restarts else later.rewinds, self.nbytes + later.nbytes


class Committer:
    """`checked` is for any thread, and the rest for one at a time."""

    def __init__(self, model: Model, run: str | None, options: WriteOptions, opener: Opener) -> None:
        self._model, self._options, self._opener = model, options, opener
        catalog, self.head = model.steadily(lambda catalog: (catalog, Head.of(model, opener, catalog, catalog.head())))
        self.run, self.positions = Run(model, run, catalog), dict(catalog.positions)
        self._names = self.head.names  # The newest that any thread has seen.
        self._rolled_back: list[Names] = []  # Those of the heads that rollbacks took away, which the trainer still has.
        self._rows: dict[str, int] = {}  # How far the trainer's calls have grown each matrix.
        listings = ((table, self.head.listing(table)) for table in self.head.manifest.key_maps)
        self._numberings = {table: Numbering(listing) for table, listing in listings if listing}
        self._notes = Report(model.name)  # Each is given once.
        self._held_back: Sequence[str] = ()
        self._last_attempt: tuple[str, Mapping[str, int], Sequence[str]] = "", {}, ()  # Its export, moves and tables.

    def checked(self, call: Call, name: str, keys: Keys, values: Any, step: int) -> Update:
        """Copies a call's arrays. It refuses what can be seen to be wrong without reading any row."""

        def fitted(names: Names) -> Update:
            update = names.fitted(call, name, keys, values, np.array([step]))
            if (rows := names.rows_in(update)) is not None:
                rows = max(rows, self._rows.get(update.name, 0))
                if len(outside := update.keys[update.keys.view(np.uint64) >= rows]):
                    raise ValueError(f"it has {rows} rows, so it has no row {outside[0]}")
            elif update.call == "add_keys" or (update.call == "add" and update.values.ndim == 2):
                rows = len(update.values) if update.call == "add" else int(update.values.max(initial=0)) + 1
                self._rows |= {one: max(rows, self._rows.get(one, 0)) for one in names.sharers(update.name)}
            return replace(update, keys=update.keys.copy(), values=update.values.copy())

        if not (isinstance(name, str) and name):
            raise CheckpointError(f"{name!r}: a name must be a string that is not empty")
        keys, refusals = keys if hasattr(keys, "__len__") else list(keys), []
        for names in self._known_names():
            try:
                name.encode()
                return fitted(names)
            except (ValueError, FloatingPointError) as error:
                refusals.append(error)
        raise CheckpointError(f"{name!r}: {refusals[0]}") from None

    def commit(self, group: Group) -> None:
        """The updates and the positions enter the catalog together, or neither does."""
        self._last_attempt, before = ("", {}, ()), self._held_back
        if not self._went_at_once(group):
            patiently(partial(self._in_turn, group))
        for reason in set(self._held_back).intersection(WAITS).difference(before):
            log.warning("what is streamed to %r is stored, but not live: %s", self._model.name, reason)
        if (failed := set(self._held_back) - set(WAITS)) and not set(before) - set(WAITS):
            raise HeldBackError(
                f"what is streamed to {self._model.name!r} is stored, but no longer goes live: {min(failed)}. "
                "All of it will, once later calls have put that right"
            )

    def went_through(self) -> bool:
        """Whether the last commit, which failed, is stored after all: only the store's reply may have been lost."""
        catalog, (export, moved, tables) = self._model.catalog(), self._last_attempt
        is_listed = any(export_of(version.manifest) == export for version in catalog.versions)
        # A compaction gives a version another manifest, but positions still tell.
        if not (is_listed or (moved and moved.items() <= catalog.positions.items())):
            return False
        self.positions |= moved
        for table in tables:
            self._numberings[table].committed(None)
        return True

    def _known_names(self) -> Iterator[Names]:
        """The store is asked only if a call does not fit, since an export may have come that it does fit."""
        yield self._names
        yield from self._rolled_back
        if (found := self._model.head()) and found[0] != self.head.version:
            self._names = Names(found[1])
            yield self._names

    def _went_at_once(self, group: Group) -> bool:
        """While nobody else writes, a small commit needs no turn, and so only one change of the catalog."""
        catalog = self._model.catalog()
        is_alone = catalog.head() == self.head.version and is_turn_free(catalog)
        if not (is_alone and group.nbytes <= planner.MAX_BATCH_BYTES and (lease := self.run.lease(catalog))):
            return False
        try:
            self._write(lease, group, catalog)
        except BaseException as error:
            lease.give_up()
            if isinstance(error, FencedError) or not isinstance(error, ConflictError | BadObjectError | EntryError):
                raise
            return False
        return True

    def _in_turn(self, group: Group, seconds: float) -> None:
        if not self.run.has(self._model.catalog().head()):  # Before the lease, which a deleted model must not get.
            return self._pass_over(group)
        lease = Lease.in_turn(self._model, seconds)
        try:
            lease.keep()
            if not self.run.has(lease.pending.base):
                raise OvertakenError("the model was taken back to another run")
            return self._write(lease, group, self._model.catalog())
        except BaseException:
            lease.give_up()
            raise

    def _write(self, lease: Lease, group: Group, catalog: Catalog) -> None:
        head = self._move_to(catalog, lease.pending.base)
        restarts.check(self._model, catalog, head.version, group.rewinds)
        base, step = _restarted(head, group)
        tables = base.names.by_table(self._fitted(base, group.updates, step))
        numbered = [table for table in tables if head.names.vocabulary(table)]
        self._last_attempt = lease.export, dict(group.positions.items() - self.positions.items()), numbered
        updates = list(self._current(self._by_id(head, tables, group), base.full_step))
        if not (updates or group.positions or group.restarts):
            lease.give_up()
        else:
            workspace = Workspace(self._model, lease.export, lease.pending.scratch)
            erased, report = read_erased(self._model, catalog), Report(self._model.name, warnings=self._notes.warnings)
            manifest = planner.lay_over(workspace, base, updates, group.nbytes, erased.tables, report)
            step = max([step, *(int(update.steps.max()) for update in updates)])
            origin = Origin(step=None if step == NO_STEP else step, run=self.run.name, streamed=True)
            erasure = min(erased.erasure, head.version.erasure) if head.version else erased.erasure
            also = partial(self._enter, group, NO_STEP if base is head else base.full_step)
            draft = Draft(manifest, head.manifest, origin, head.version is not None, (), erasure, head.stored, also)
            draft.restarts = group.restarts
            version, stored = publish(lease, workspace, draft, self._options, report)
            self.run.has(version)
            self.head = Head(self._model, self._opener, version, head.rewinds, stored)
            self._names, self._held_back = self.head.names, report.held_back
            self.positions |= group.positions
        for table in numbered:
            self._numberings[table].committed(self.head.listing(table))

    def _move_to(self, catalog: Catalog, version: Version | None) -> Head:
        if (version, catalog.rewinds) != (self.head.version, self.head.rewinds):
            if catalog.rewinds != self.head.rewinds:
                self._rolled_back = [self.head.names, *self._rolled_back[:3]]
            self.head = Head.of(self._model, self._opener, catalog, version)
            self._names, tables = self.head.names, self.head.manifest.table_names()  # A wrapper may have renamed some.
            self._numberings = {tables.get(table, table): one for table, one in self._numberings.items()}
        return self.head

    def _fitted(self, head: Head, updates: Sequence[Update], step: int) -> Iterator[Update]:
        """What only fits a version that was rolled back is left out with that, so that the stream can go on."""
        given_whole = set()
        for given in updates:
            update = replace(given, steps=np.full_like(given.steps, step)) if given.steps[0] == NO_STEP else given
            if self._rolled_back and update.name not in given_whole:
                update = update[_fitting(head.names, update) | ~self._fitted_before(update)]
            if len(update) < len(given):
                self._note(f"{given.name!r} was rolled back to before it could take some rows, so those are left out")
            given_whole |= {update.name} if update.call == "add" else set()
            try:
                yield from map(head.names.refitted, filter(len, [update]))
            except ValueError as error:
                raise CheckpointError(f"{update.name!r}: {error}") from None

    def _fitted_before(self, update: Update) -> Array:
        fitting: Array = np.logical_or.reduce([_fitting(names, update) for names in self._rolled_back])
        return fitting

    def _by_id(self, head: Head, tables: Mapping[str, list[Update]], group: Group) -> Iterator[Update]:
        told = {head.names.table(update.name) for update in group.updates if update.call == "add_keys"}
        for table, updates in tables.items():
            if listing := head.listing(table):
                numbering = self._numberings.get(table) or self._numberings.setdefault(table, Numbering(listing))
                # A table that is not told of an id would give it the row's old vector.
                yield from numbering.by_id(updates, listing, may_place=told.issuperset(head.names.sharers(table)))
            else:
                yield from updates

    def _current(self, updates: Iterator[Update], full_step: int) -> Iterator[Update]:
        """A stream that lags must not put older rows over a newer full export's."""
        for update in filter(len, updates):
            if update.steps.min() < full_step:
                self._note(f"it has a full export of step {full_step}, so rows of earlier steps are left out")
                update = update[update.steps >= full_step]
            yield from filter(len, [update])

    def _pass_over(self, group: Group) -> None:
        """Rows of this run cannot lie over another's. They are rolled back like the steps before them."""
        self._note(f"it was taken back to another run, so what {self.run.name!r} streams is left out")
        for table, updates in self.head.names.by_table(group.updates).items():
            for update in updates if table in self._numberings else ():
                self._numberings[table].note(update)
                self._numberings[table].committed(None)

    def _enter(self, group: Group, restart_step: int, catalog: Catalog, version: Version) -> None:
        """In the same change of the catalog as the version."""
        for source, position in group.positions.items():
            if catalog.positions.get(source) != self.positions.get(source):
                raise FencedError(f"another process also streams {source} to {self._model}; only one may")
            catalog.positions[source] = position
        self.run.enter(catalog)
        if group.restarts:
            restarts.begin(catalog, version)
        if restart_step >= 0:
            restarts.settle(catalog, version, restart_step)

    def _note(self, text: str) -> None:
        act([note(f"of the stream to {self._model.name!r}: {text}")], self._notes)


def _restarted(head: Head, group: Group) -> tuple[Head, int]:
    """The head and its step. After a restart it is like a full export from just before the next step."""
    manifest = head.manifest
    if group.restarts:
        entries = {name: changed(entry, step=None) for name, entry in manifest.entries.items()}
        manifest = changed(manifest, entries=entries, steps={}, delta_step=None).with_entries({}, {})
    elif manifest.full_step != RESTARTED:
        return head, head.step
    steps = [int(update.steps[0]) for update in group.updates if update.steps[0] != NO_STEP]
    full_step = max(0, min(steps) - 1) if steps else RESTARTED
    return head.changed(changed(manifest, full_step=full_step)), min(steps, default=NO_STEP)


def _fitting(names: Names, update: Update) -> Array:
    """Tells for each of its rows whether that version can take it."""
    try:
        update = names.refitted(update)
    except ValueError:
        return np.zeros(len(update), bool)
    if (rows := names.rows_in(update)) is not None and not names.vocabulary(update.name):
        return update.keys < rows
    is_known = names.manifest.matrix_of(update.name) in names.manifest.entries
    return np.full(len(update), is_known or update.call != "delete_rows")
