"""Keeping a version's key maps true to its matrices, whether this writer or its base gave them."""

from __future__ import annotations

from collections.abc import Callable, Mapping

import numpy as np
from msgspec.structs import replace

from kvexport.dtypes import Array
from kvexport.errors import CheckpointError
from kvexport.format.fallbacks import rows_needed
from kvexport.format.manifest import Entry, KeyMap, Manifest, vocabulary_name
from kvexport.keys import show_key
from kvexport.tables.tensors import has_whole_rows
from kvexport.writer.sort.runs import size_of
from kvexport.writer.staging import Part

MAX_CHANGED_IDS = 500_000
_DELETED, _UNCHANGED = -1, -2


class ChangedIds:
    """The ids that a delta has added or deleted so far, so that it can go on to write rows by id."""

    def __init__(self) -> None:
        self._rows: dict[str, dict[int | bytes, int]] = {}
        self._forgotten: set[str] = set()

    def note(self, name: str, ids: Array, rows: Array | None) -> None:
        """Without `rows`, the ids were deleted."""
        known = self._rows.setdefault(name, {})
        if name in self._forgotten or sum(map(len, self._rows.values())) + len(ids) > MAX_CHANGED_IDS:
            self._forgotten.add(name)
            return
        for key, row in zip(ids.tolist(), [_DELETED] * len(ids) if rows is None else rows.tolist(), strict=True):
            if row != _DELETED and known.get(key, _DELETED) not in (_DELETED, row):
                self._forgotten.add(name)  # Which row counts is settled only when the version is written.
            known[key] = row

    def has(self, name: str, ids: Array) -> Array:
        known = self._rows.get(name, {})
        return np.array([name in self._forgotten or key in known for key in ids.tolist()], bool)

    def row_numbers(self, name: str, ids: Array, in_base: Callable[[Array], Array] | None) -> Array:
        """`in_base` gives the rows of the other ids, unless the base's ids no longer count."""
        if name in self._forgotten:
            raise ValueError(
                f"this writer has changed over {MAX_CHANGED_IDS} ids, or given one two rows, so it cannot find rows "
                "by id; give them by their numbers, with add_slice"
            )
        known = self._rows.get(name, {})
        numbers = np.array([known.get(key, _UNCHANGED) for key in ids.tolist()], np.int64)
        if in_base:
            numbers[numbers == _UNCHANGED] = in_base(ids[numbers == _UNCHANGED])
        if len(unknown := ids[numbers < 0]):
            raise ValueError(f"the id {show_key(unknown[0])} has no row; give it one with add_keys")
        return numbers


def unshared(base: Manifest, changed: Mapping[str, KeyMap]) -> Manifest:
    """Gives each changed map a vocabulary of its own, which starts as the base's and shares its layers.

    Otherwise a table that the delta leaves alone would get the new ids over its old rows.
    """
    entries = {name: entry for name, entry in base.entries.items() if not entry.is_vocabulary}
    key_maps, first_left = dict(base.key_maps), dict[str, str]()
    for name, key_map in base.key_maps.items():
        if key_map.vocabulary:
            own = vocabulary_name(name if name in changed else first_left.setdefault(key_map.vocabulary, name))
            entries[own], key_maps[name] = base.entries[key_map.vocabulary], replace(key_map, vocabulary=own)
    return replace(base, entries=entries, key_maps=key_maps)


def check_counts(part: Part, entries: Mapping[str, Entry]) -> None:
    for name, key_map in part.key_maps.items():
        staged = part.entries.get(key_map.vocabulary or "")
        if staged and staged.declared.every_row:
            ids, rows = size_of(staged.runs).records, _matrix_rows(name, key_map, entries)
            if ids != rows:
                raise CheckpointError(f"{name!r} has {rows} rows, but was given {ids} ids; give one for each row")


def check_key_maps(manifest: Manifest) -> None:
    for name, key_map in manifest.key_maps.items():
        rows = _matrix_rows(name, key_map, manifest.entries)
        if name != key_map.matrix and name in manifest.entries:
            raise CheckpointError(f"{name!r} names both a tensor and the ids of {key_map.matrix!r}; rename one")
        named = manifest.entries[key_map.vocabulary].totals.rows_named if key_map.vocabulary else 0
        if (needed := max(named, rows_needed(key_map.fallback))) > rows:
            raise CheckpointError(
                f"the ids of {name!r} reach row {needed - 1}, which is out of range: {key_map.matrix!r} has {rows} "
                "rows. Give the ids that this matrix was trained with"
            )


def _matrix_rows(name: str, key_map: KeyMap, entries: Mapping[str, Entry]) -> int:
    matrix = entries.get(key_map.matrix)
    if matrix is None or matrix.form.key_type or len(matrix.form.shape) != 2 or not has_whole_rows(matrix.form):
        raise CheckpointError(f"ids were given for {name!r}, but this version has no matrix {key_map.matrix!r}")
    return matrix.form.shape[0]
