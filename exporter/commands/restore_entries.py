"""A version's entries as a checkpoint has them: every id names a row of its matrix."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator

import numpy as np
from msgspec.structs import replace

from kvexport.checkpoints.restored.description import Described
from kvexport.dtypes import Array
from kvexport.snapshots.snapshot import Snapshot


class Entries:
    """Ids that a stream added get new rows at the end of their matrix."""

    def __init__(self, snapshot: Snapshot) -> None:
        self._stored, self._key_maps = snapshot.without_key_maps(), snapshot.key_maps()
        self._appended = defaultdict[object, list[str]](list)  # The entries of added ids, by their matrix's tie.
        self._ids: dict[str, tuple[str, str]] = {}  # For each extended vocabulary: the stored one, and the added ids.
        self._first_rows: dict[str, int] = {}
        self.key_maps = snapshot.key_maps()
        for name, key_map in self._key_maps.items():
            if added := key_map.added:
                if added not in self._first_rows:
                    self._first_rows[added] = self._rows(key_map.matrix)
                    self._appended[self._tie(key_map.matrix)].append(added)
                self._ids[added] = str(key_map.vocabulary), added
                self.key_maps[name] = replace(key_map, vocabulary=added, added=None)

    def described(self) -> list[Described]:
        """An entry of added ids gives its name to the vocabulary that lists them with the others."""
        entries, stored = [], self._stored
        unused = {m.vocabulary for m in self._key_maps.values()} - {m.vocabulary for m in self.key_maps.values()}
        for name, info in {**stored.tensors, **stored.tables}.items():
            table = stored.tables.get(name)
            key_type = table.key_type if table and not table.dense else None
            entry = Described(name, info.dtype, info.shape, table is not None, key_type, info.short_name)
            entry = replace(entry, blank=tuple(stored.blank_rows(name).tolist()))
            if name in self._ids:
                entry = replace(
                    entry, dtype="int64", shape=(sum(stored.tables[one].rows for one in self._ids[name]), 1)
                )
            elif self._added_to(name):
                entry = replace(entry, shape=(self._rows(name), info.shape[1]))
            entries += [entry] * (name not in unused)
        return entries

    def scan(self, name: str) -> Iterator[tuple[Array, Array]]:
        if len(self._stored.blank_rows(name)):  # A checkpoint has those too, though a scan leaves them out.
            done, width = 0, self._stored.tensors[name].shape[1]
            for rows in (block.reshape(-1, width) for block in self._stored.tensor_blocks(name)):
                yield np.arange(done, done := done + len(rows)), rows
        else:
            yield from self._stored.scan(self._ids[name][0] if name in self._ids else name)
        for added in [name] if name in self._ids else self._added_to(name):
            row = self._first_rows[added]
            for ids, vectors in self._stored.scan(added):
                numbers, row = np.arange(row, row + len(ids)), row + len(ids)
                yield (ids, numbers[:, None]) if name in self._ids else (numbers, vectors)

    def tensor_blocks(self, name: str) -> Iterator[Array]:
        yield from self._stored.tensor_blocks(name)
        for added in self._added_to(name):
            yield from (vectors.reshape(-1) for _, vectors in self._stored.scan(added))

    def _added_to(self, name: str) -> list[str]:
        return self._appended.get(self._tie(name), []) if name in self._stored.tensors else []

    def _tie(self, matrix: str) -> object:
        return self._stored.tensors[matrix].shape, self._stored.tensors[matrix].digest

    def _rows(self, matrix: str) -> int:
        added = sum(self._stored.tables[name].rows for name in self._added_to(matrix))
        return self._stored.tensors[matrix].shape[0] + added
