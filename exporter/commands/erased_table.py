"""The table that a name stands for in `erase`, `erased` and `lift`."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from functools import partial

import numpy as np
from msgspec.structs import replace

from kvexport.dtypes import Array
from kvexport.erasure.hashes import ErasedKeys, Erasures
from kvexport.erasure.id_tensors import origins
from kvexport.erasure.reach import Reach, tables_in
from kvexport.erasure.record import read_erased
from kvexport.errors import NotFoundError, RequestError, StoreError
from kvexport.format.catalog import LIVE, Catalog
from kvexport.format.codes import key_codes
from kvexport.format.manifest import Manifest
from kvexport.format.records import batches_of
from kvexport.keys import Keys, as_keys, as_sequence
from kvexport.snapshots.info import TableInfo
from kvexport.snapshots.snapshot import Snapshot
from kvexport.tables.tensors import has_whole_rows
from kvexport.versions.model import Model
from kvexport.wrappers import unwrapped


@dataclass(frozen=True)
class ErasedTable:
    """As the live version has it, or else the newest that does."""

    model: Model
    manifest: Manifest
    name: str
    info: TableInfo

    def keys(self, keys: Keys) -> Array:
        """Without repeats. Keys from a file or a command line are bytes, also where they stand for integers."""
        return np.unique(self.typed(keys))

    def typed(self, keys: Keys) -> Array:
        listed = as_sequence(keys)
        if self.info.key_type != "string":
            texts = isinstance(listed, list) or listed.dtype.kind in "OS"
            listed = [_decoded(key) for key in listed] if texts else listed
        return as_keys(listed, self.info.key_type)

    def described(self) -> ErasedKeys:
        """For the record, without keys or salt."""
        if self.info.keyed_by == "hash":
            raise RequestError(
                f"{self.name!r} hashes its ids, so it stores none, and many ids share each row. To erase a row for "
                "all of them, give its number with --by-row"
            )
        matrix = self.info.matrix or self.name
        twins = Reach((), self.manifest).twins(matrix)
        own = {*twins, *(name for name, key_map in self.manifest.key_maps.items() if key_map.matrix in twins)}
        others = tuple(unwrapped(name) for name in tables_in(self.manifest) if name not in own)
        other_name = self.info.short_name if matrix == self.name else matrix
        table = ErasedKeys(self.name, self.info.dense, b"", other_name, width=self.info.dim, others=others)
        return replace(table, id_tensors=tuple(self._id_tensors(table)))

    def _id_tensors(self, table: ErasedKeys) -> Iterator[str]:
        """Those of every kept export, since a later one may keep such a tensor and take its ids from elsewhere."""
        for version in (one for one in self.model.catalog().versions if not one.streamed):
            with suppress(StoreError):  # It was pruned just now, or the rewrite reports its damage.
                manifest = self.model.manifest(version)
                yield from (source for name in Reach([table], manifest).mapped for source in origins(manifest, name))

    def has(self, keys: Array) -> tuple[Array, Array]:
        """Which keys it has rows for, and which were erased before."""
        lookup = partial(Snapshot.of(self.model, 0, self.manifest).lookup, self.name, by_row=self.info.dense)
        found = [lookup(keys[batch]).found for batch in batches_of(len(keys), self.info.dim * 8)]
        erased, codes = np.zeros(len(keys), bool), key_codes(keys)
        for earlier in self.reached_by(read_erased(self.model, self.model.catalog()).tables):
            erased |= earlier.has(codes)
        return np.concatenate([np.zeros(0, bool), *found]), erased

    def reached_by(self, erasures: Erasures) -> Erasures:
        reach = Reach(erasures, self.manifest)
        drop = (reach.keyed | reach.mapped).get(self.name) or reach.dense.get(self.info.matrix or self.name)
        return drop.erased if drop else ()

    def sharing_ids(self) -> list[str]:
        key_maps = self.manifest.key_maps
        vocabulary = key_maps[self.name].vocabulary if self.name in key_maps else None
        same = (name for name, key_map in key_maps.items() if vocabulary and key_map.vocabulary == vocabulary)
        return [name for name in same if key_maps[name].matrix != self.info.matrix]


def find_table(model: Model, name: str, *, by_row: bool = False) -> ErasedTable:
    def find(catalog: Catalog) -> ErasedTable:
        refusals = []
        for version in filter(None, [model.require(catalog).find(LIVE), *reversed(catalog.versions)]):
            manifest = model.manifest(version)
            try:
                info = Snapshot.of(model, version.number, manifest).table_info(name, by_row=by_row)
            except NotFoundError as error:
                refusals.append(error)
            else:
                return _checked(model, manifest, info)
        raise refusals[0]

    return model.steadily(find)


def keys_as_texts(model: Model, table: str, keys: Keys) -> Array:
    """The record has each key as text too, so that form serves for every table."""
    listed = as_sequence(keys)
    with suppress(NotFoundError, RequestError):  # As in `erase`, "007" is 7 in a table of integers.
        listed = find_table(model, table).typed(listed).tolist()
    texts = [str(key) if isinstance(key, int | np.integer) and not isinstance(key, bool) else key for key in listed]
    return as_keys(texts, "string")


def _checked(model: Model, manifest: Manifest, info: TableInfo) -> ErasedTable:
    if not info.dense:
        return ErasedTable(model, manifest, manifest.key_maps_over().get(info.name, [info.name])[0], info)
    if not has_whole_rows(manifest.entries[info.name].form):
        raise RequestError(f"{info.name!r} is a tensor of strings or of very long rows, which cannot be erased singly")
    if any(manifest.key_maps[name].vocabulary for name in Reach((), manifest).key_maps_over(info.name)):
        raise RequestError(f"{info.name!r} has ids, and the next export may give its rows to others; erase by id")
    return ErasedTable(model, manifest, info.name, info)


def _decoded(key: object) -> object:
    return key.decode(errors="replace") if isinstance(key, bytes) else key
