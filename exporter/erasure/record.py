"""A model's record of erased keys: reading it, and changing it."""

from __future__ import annotations

import os
import time
from collections.abc import Callable, Sequence
from functools import partial
from typing import NamedTuple

from msgspec import Struct
from msgspec.structs import replace

from kvexport.backends.errors import BadObjectError
from kvexport.dtypes import Array
from kvexport.erasure.hashes import MAX_KEYS, ErasedKeys, Erasures
from kvexport.errors import ConflictError, RequestError, StoreError
from kvexport.findings import to_paste
from kvexport.format import envelope
from kvexport.format.catalog import Catalog, Version, object_name
from kvexport.versions.lease import Lease
from kvexport.versions.model import Model

_last_loaded: dict[str, tuple[str, Erasures]] = {}


class _Record(Struct):
    tables: list[ErasedKeys]


class Erased(NamedTuple):
    """A model's record, as of one erasure."""

    erasure: int = 0
    tables: Erasures = ()

    def since(self, erasure: int) -> Erasures:
        """What a version may still hold that was last cleared by that erasure."""
        return [keys for keys in self.tables if keys.erasure > erasure]


def read_erased(model: Model, catalog: Catalog) -> Erased:
    if catalog.erased is None:
        return Erased(catalog.erasure)
    try:
        return Erased(catalog.erasure, _load(model, catalog.erased))
    except BadObjectError as error:
        if (newer := model.catalog()).erased == catalog.erased:
            drop = to_paste("kvexport", "lift", model.name, "--all")
            raise StoreError(f"{error}. Drop it with `{drop}`, then erase again") from error
        return read_erased(model, newer)  # Another record replaced it just now.


def add(lease: Lease, wanted: Sequence[tuple[ErasedKeys, Array]]) -> int:
    """Each item describes a table, and has its keys. Gives the most keys that were new to one table.

    It counts as an erasure even if none is new, so that every version is searched again.
    """
    new_keys = 0

    def extended(tables: Erasures, erasure: int) -> Erasures:
        nonlocal new_keys
        # With one salt, tables that lose the same keys have the same hashes, and so can go on sharing their ids.
        salt, new_keys = tables[0].salt if tables else os.urandom(16), 0
        by_table = {(keys.table, keys.by_row): keys for keys in tables}
        for table, keys in wanted:
            old = by_table.get((table.table, table.by_row)) or replace(table, salt=salt)
            others = tuple(dict.fromkeys((*old.others, *table.others)))
            new = replace(old.changed(keys, time.time()), erasure=erasure, width=table.width, others=others)
            new = replace(new, id_tensors=tuple(sorted({*old.id_tensors, *table.id_tensors})))
            by_table[table.table, table.by_row], new_keys = new, max(new_keys, new.count - old.count)
        if (total := sum(keys.count for keys in by_table.values())) > MAX_KEYS:
            raise RequestError(
                f"{lease.model} would have {total:,} erased keys, above the limit of {MAX_KEYS:,}; lift those that "
                "its checkpoints and streams no longer have"
            )
        return list(by_table.values())

    _change(lease, extended)
    return new_keys


def remove(lease: Lease, choose: Callable[[Erasures], Erasures], texts: Array | None) -> int:
    """Lifts keys, given as text, from the chosen tables; without any, all of theirs. Gives how many were erased."""
    lifted = 0

    def reduced(tables: Erasures, _: int) -> Erasures:
        nonlocal lifted
        require_finished(lease.model, lease.model.catalog(), chosen := choose(tables))
        rest = [] if texts is None else [keys.changed(texts, time.time(), lift=True) for keys in chosen]
        lifted = sum(keys.count for keys in chosen) - sum(keys.count for keys in rest)
        return [*(keys for keys in tables if keys not in chosen), *(keys for keys in rest if keys.count)]

    _change(lease, reduced)
    return lifted


def is_finished(catalog: Catalog, keys: ErasedKeys) -> bool:
    return all(version.erasure >= keys.erasure for version in catalog.versions)


def require_finished(model: Model, catalog: Catalog, tables: Erasures) -> None:
    """To lift keys whose rows are only hidden would bring those rows back."""
    for keys in tables:
        if not is_finished(catalog, keys):
            raise ConflictError(
                f"erased rows of {keys.table!r} in {model} are only hidden so far, and would come back. Wait until "
                "`kvexport erase` has ended, or run it again if it was interrupted, and then lift"
            )


def require_cleared(model: Model, version: Version) -> None:
    """For those who hand a version's stored records on."""
    if model.catalog().may_hold_erased(version):
        raise StoreError(
            f"version {version.number} of {model} still holds erased keys; wait until `kvexport erase` has ended, "
            "or run it again if it was interrupted"
        )


def _change(lease: Lease, change: Callable[[Erasures, int], Erasures]) -> None:
    """Hashing may take long, so it is done outside the change of the catalog, which a stream would keep overtaking."""
    model = lease.model

    def enter(name: str | None, erasure: int, seen: Catalog, catalog: Catalog) -> bool:
        lease.check(catalog)
        if unchanged := (catalog.erased, catalog.erasure) == (seen.erased, seen.erasure):
            catalog.erased, catalog.erasure = name, erasure
        return unchanged

    while True:
        seen = model.catalog()
        new = change(read_erased(model, seen).tables, seen.erasure + 1)
        if name := object_name(lease.export, "erased") if new else None:
            model.shelf.put(name, [envelope.pack(_Record(list(new)), (envelope.ERASURES,))])
        if model.update(partial(enter, name, max([seen.erasure, *(keys.erasure for keys in new)]), seen)):
            return


def _load(model: Model, name: str) -> Erasures:
    """Each commit of a stream needs the record, so the last one is kept. Its name is random, and it never changes."""
    if (last := _last_loaded.get(model.name)) is None or last[0] != name:
        record = envelope.load(model.shelf, name, _Record, f"the record of erased keys of {model}")
        last = _last_loaded[model.name] = name, record.tables
    return last[1]
