"""Tensors that list a table's ids: the one that --keys took them from, and the buffers of TorchRec."""

from __future__ import annotations

import math
from collections import defaultdict

import numpy as np

from kvexport.checkpoints.torchrec.ids import EMPTY_SLOTS
from kvexport.dtypes import Array
from kvexport.erasure.filters import Drop
from kvexport.erasure.hashes import ErasedKeys
from kvexport.erasure.reach import Reach
from kvexport.format.codes import key_codes
from kvexport.format.manifest import Manifest


def id_tensors(manifest: Manifest, reach: Reach) -> dict[str, Drop]:
    """Each with the ids that it is to lose. A string for each row is taken for one too, unless it is another's."""
    taken = {source for name in manifest.key_maps for source in origins(manifest, name)}
    lost = defaultdict[str, list[ErasedKeys]](list)
    buffers, strings = defaultdict[str, list[str]](list), defaultdict[int, list[str]](list)
    for name, entry in manifest.entries.items() if reach.mapped else ():
        *path, last = name.split(".")
        if path and last in EMPTY_SLOTS:
            buffers[path[-1]].append(name)  # TorchRec keeps them under the table's name.
        elif entry.form.dtype == "string" and name not in taken:
            strings[math.prod(entry.form.shape)].append(name)
    listing = [(reach.names.get(name, name), [keys]) for keys in reach.erasures for name in keys.id_tensors]
    for name, drop in reach.mapped.items():
        key_map = manifest.key_maps[name]
        table, rows = key_map.matrix.removesuffix(".weight"), manifest.entries[key_map.matrix].form.shape[0]
        sources = {*origins(manifest, name), *buffers[table.rpartition(".")[2]], *strings[rows]}
        listing += [(source, list(drop.erased)) for source in sources]
    for source, erased in listing:
        form = manifest.entries[source].form if source in manifest.entries else None
        if form and not form.key_type and form.element.kind in "iuf":  # Strings are stored as bytes.
            for twin in reach.twins(source):
                lost[twin] += [keys for keys in erased if keys not in lost[twin]]
    return {name: Drop(tuple(erased)) for name, erased in lost.items()}


def origins(manifest: Manifest, key_map: str) -> set[str]:
    """The version's tensor that the key map's ids came from, if there is one."""
    origin = manifest.key_maps[key_map].origin
    return manifest.entries.keys() & {origin, origin.rpartition(":")[2]}


def without_ids(name: str, ids: Array, drop: Drop) -> Array | None:
    """Gives the tensor with the mark of a free slot in place of each erased id, or None if it has none."""
    is_text = ids.dtype.hasobject
    free = np.array(b"", object) if is_text else np.array(EMPTY_SLOTS.get(name.rpartition(".")[2]) or -1)
    erased = drop.has(key_codes(ids.ravel() if is_text else ids.ravel().astype(np.int64))).reshape(ids.shape)
    return np.where(erased, free.astype(ids.dtype), ids) if erased.any() else None
