"""Row numbers mean something only beside one list of ids, so a stream turns them into ids before they are stored.

The list that counts is the trainer's: that of the version that the stream began on, with what the trainer has added
and deleted since. The head's list is usually the same. It differs after a rollback, or an export that renumbers.
"""

from __future__ import annotations

from collections import ChainMap, defaultdict
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from kvexport.backends.errors import BadObjectError
from kvexport.dtypes import Array
from kvexport.erasure.filters import Blank
from kvexport.errors import EntryError
from kvexport.format.codes import find, key_codes
from kvexport.format.records import Records
from kvexport.streams.updates import NO_STEP, Update
from kvexport.tables.stored import StoredEntry
from kvexport.writer.tally import keys_of

NO_ROW = -1

Id = int | bytes


@dataclass(frozen=True)
class Ids:
    """A vocabulary in memory, in the order of its codes."""

    codes: Array
    keys: Array
    rows: Array

    @staticmethod
    def read(vocabulary: StoredEntry) -> Ids:
        records = Records.join([Records.none(vocabulary.form), *vocabulary.scan()])
        return Ids(records.codes, keys_of(records, vocabulary.form), records.values.view(np.int64).ravel())

    def rows_of(self, codes: Array) -> Array:
        rows, (known, places) = np.full(len(codes), NO_ROW), find(self.codes, codes)
        rows[known] = self.rows[places]
        return rows

    def owners(self, rows: Array) -> tuple[Array, Array]:
        """The ids that have these rows, each after the place of its row among them."""
        order, ascending = self._by_row
        first, after = ascending.searchsorted(rows), ascending.searchsorted(rows, "right")
        places = np.arange(len(rows)).repeat(after - first)
        return places, self.keys[order[first[places] + np.arange(len(places)) - places.searchsorted(places)]]

    def are_free(self, rows: Array) -> Array:
        return ~find(self._by_row[1], rows)[0]

    @cached_property
    def _by_row(self) -> tuple[Array, Array]:
        order = self.rows.argsort()
        return order, self.rows[order]


class Listing(NamedTuple):
    """A table's ids as one version has them."""

    vocabulary: StoredEntry
    rows: int  # Of its matrix.
    blank: bytes  # The rows of that which were erased.
    full: int
    full_step: int
    rewinds: int

    @property
    def digest(self) -> int:
        return self.vocabulary.entry.totals.digest

    @property
    def lineage(self) -> tuple[int, int]:
        """While it stays the same, ids change only by the calls of the run's streams and deltas."""
        return self.full, self.rewinds


class _Move(NamedTuple):
    row: int
    step: int
    is_stored: bool  # An id that could not be given its row has its vector elsewhere.


class Numbering:
    """The trainer's ids of one table. They are read only once it uses a row number."""

    def __init__(self, first: Listing) -> None:
        self._base = self._seen = first  # The moves lie over the one, and the other is the head as last known.
        self._ids: Ids | None = None
        self._moves: dict[Id, _Move] = {}
        self._attempted: dict[Id, _Move] = {}
        self._once_at = defaultdict[int, set[Id]](set)  # The ids that were ever moved to each row.
        self._theirs: Ids | None = None  # The head's ids, if it has some at other rows than the trainer.
        self._last_step = NO_STEP  # At which the trainer last used a row number.
        self._is_unsure = False
        self._head = first

    def by_id(self, updates: list[Update], head: Listing, *, may_place: bool) -> Iterator[Update]:
        """The updates, with only those row numbers that mean the same in the head. `committed` must follow."""
        calls, self._attempted, self._head = {update.call for update in updates}, {}, head
        is_own_lineage = head.lineage == self._base.lineage
        if self._ids or calls & {"add_keys", "add_rows_by_number"} or ("delete_rows" in calls and not is_own_lineage):
            self._follow(head)
        elif is_own_lineage:
            self._base, self._seen, self._moves = head, head, {}
        for update in updates:
            if update.call == "add_rows_by_number":
                yield from self._by_owner(update, head)
            elif update.call == "add_keys":
                yield update[self._placed(update, head, may_place)]
            else:
                self.note(update)
                yield update

    def note(self, update: Update, is_stored: Iterable[bool] | None = None) -> None:
        if update.call in ("add_keys", "delete_rows"):
            rows = update.values.tolist() if update.call == "add_keys" else [NO_ROW] * len(update)
            flags = [False] * len(update) if is_stored is None else is_stored
            for key, row, step, flag in zip(update.keys.tolist(), rows, update.steps.tolist(), flags, strict=True):
                self._attempted[key] = _Move(row, step, flag)
                if row != NO_ROW:
                    self._once_at[row].add(key)

    def committed(self, new: Listing | None) -> None:
        """`new` is the version that the commit made, if that is known."""
        self._moves |= self._attempted
        self._attempted = {}
        if new and self._seen.digest == self._head.digest:
            self._seen = new

    def _by_owner(self, update: Update, head: Listing) -> Iterator[Update]:
        """Rows that no id names, such as that of unknown ids, stay numbered."""
        assert self._ids
        places, ids = self._ids.owners(update.keys)
        if moves := self._all_moves():
            staying = np.array([key not in moves for key in ids.tolist()], bool)
            places, ids = places[staying], ids[staying]
        if self._is_unsure and self._theirs:
            moved = self._theirs.rows_of(key_codes(ids)) != update.keys[places]
            if (moved & (update.steps[places] >= head.full_step)).any():
                raise ValueError(
                    f"{update.name!r}: version {head.full} gives its ids other rows than they had, so a row number "
                    "has two meanings. Give rows by id, or open a new stream if the trainer has renumbered too"
                )
        if moves:
            once = ((at, row, key) for at, row in enumerate(update.keys.tolist()) for key in self._once_at.get(row, ()))
            pairs = [(at, key) for at, row, key in once if key in moves and moves[key].row == row]
            places = np.concatenate([places, np.array([at for at, _ in pairs], np.intp)])
            ids = np.concatenate([ids, np.array([key for _, key in pairs], ids.dtype)])
        self._last_step = max(self._last_step, int(update.steps.max()))
        unnamed = update.keys < head.rows
        unnamed[places] = False
        if self._theirs:  # An erased id's row has lost its name, and the head blanks it under another number.
            unnamed &= self._theirs.are_free(update.keys) & ~find(Blank(self._base.blank).rows, update.keys)[0]
        yield update[unnamed]
        yield Update("add_rows", update.name, ids, update.values[places], update.steps[places])

    def _placed(self, update: Update, head: Listing, may_place: bool) -> Array:
        """Which ids can have their rows in the head too."""
        placed: Array = (update.values < head.rows) & (may_place and not self._theirs)
        if not self._theirs and (self._rows_of(update.keys[~placed]) != NO_ROW).any():
            self._theirs = Ids.read(head.vocabulary)  # They stay at rows that the trainer takes to be free.
        self.note(update, placed.tolist())
        return placed

    def _follow(self, head: Listing) -> None:
        """Takes over what others have changed, as far as the trainer must know of it."""
        if self._ids is None:
            try:
                self._ids = Ids.read(self._base.vocabulary)
            except (BadObjectError, EntryError):  # The version is pruned, and no number has meant its ids yet.
                self._base, self._seen, self._moves, self._ids = head, head, {}, Ids.read(head.vocabulary)
        seen, self._seen = self._seen, head
        if head.digest == seen.digest:
            if not self._theirs and self._base.lineage == seen.lineage and head.full >= seen.full:
                self._base = self._base._replace(full=head.full, rewinds=head.rewinds)
            return
        theirs = Ids.read(head.vocabulary)
        if head.lineage == self._base.lineage and not self._theirs:  # Another rank, a delta or an erasure.
            self._adopt(head, theirs, {key: move for key, move in self._moves.items() if not move.is_stored})
        elif head.full > max(seen.full, self._base.full):
            later = {key: move for key, move in self._moves.items() if move.step > head.full_step}
            ours = self._rows_of(theirs.keys)
            moved = theirs.keys[(ours != NO_ROW) & (ours != theirs.rows)].tolist()
            if all(key in later for key in moved):
                self._adopt(head, theirs, later)
            else:  # A trainer that went on from the checkpoint before it was exported has not renumbered with it.
                self._is_unsure = self._last_step <= head.full_step
        self._theirs = theirs if (self._rows_of(theirs.keys) != theirs.rows).any() else None

    def _adopt(self, head: Listing, ids: Ids, moves: dict[Id, _Move]) -> None:
        self._base, self._ids, self._moves, self._is_unsure = head, ids, moves, False
        self._once_at.clear()
        for key, move in moves.items():
            self._once_at[move.row].add(key)

    def _rows_of(self, ids: Array) -> Array:
        assert self._ids
        rows, moves = self._ids.rows_of(key_codes(ids)), self._all_moves()
        for at, key in enumerate(ids.tolist() if moves else ()):
            if key in moves:
                rows[at] = moves[key].row
        return rows

    def _all_moves(self) -> Mapping[Id, _Move]:
        return ChainMap(self._attempted, self._moves) if self._attempted else self._moves
