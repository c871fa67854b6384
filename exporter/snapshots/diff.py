"""How two versions differ."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Literal

import numpy as np

from kvexport.dtypes import Array, raw_bytes
from kvexport.snapshots.info import TableInfo, TensorInfo
from kvexport.snapshots.snapshot import Snapshot

Status = Literal["added", "removed", "changed", "same"]


@dataclass
class TableDiff:
    status: Status
    added: int = 0
    removed: int = 0
    changed: int = 0
    mean_distance: float = 0.0  # Euclidean, over the changed rows that are finite in both versions.
    max_distance: float = 0.0
    drift: float = 0.0  # |new - old| / |old| over all shared rows; infinite if they share none, or differ in width.


@dataclass
class TensorDiff:
    max_change: float  # Of one value. This and the next are over the values that are finite in both versions.
    drift: float  # |new - old| / |old|.


@dataclass
class Diff:
    old: int
    new: int
    tables: dict[str, TableDiff]
    tensors: dict[str, Status]  # Those that are not tables.
    moved: dict[str, TensorDiff]  # Those of them that hold other numbers in the same shape.


def diff(old: Snapshot, new: Snapshot) -> Diff:
    tables = {name: diff_table(old, new, name) for name in {**old.tables, **new.tables}}
    names = [name for name in {**old.tensors, **new.tensors} if name not in tables]
    tensors = {name: _status(old.tensors.get(name), new.tensors.get(name)) for name in names}
    changed = [(old.tensors[name], new.tensors[name]) for name in names if tensors[name] == "changed"]
    alike = [was.name for was, now in changed if was.shape == now.shape and "string" not in (was.dtype, now.dtype)]
    moved = {name: _diff_tensor(old, new, name) for name in alike}
    return Diff(old.version, new.version, tables, tensors, moved)


def _diff_tensor(old: Snapshot, new: Snapshot, name: str) -> TensorDiff:
    largest = moved_squares = old_squares = 0.0
    later, rest = new.tensor_blocks(name), np.zeros(0)
    for block in map(_wide, old.tensor_blocks(name)):
        while len(rest) < len(block):  # Blocks differ in size where the stored types do.
            rest = np.concatenate([rest, _wide(next(later))])
        with np.errstate(all="ignore"):
            changes, rest = np.abs(rest[: len(block)] - block), rest[len(block) :]
            finite = np.isfinite(changes)
            largest = max(largest, float(changes.max(initial=0, where=finite)))
            moved_squares += float(np.square(changes[finite]).sum())
            old_squares += float(np.square(np.abs(block[finite])).sum())
    return TensorDiff(largest, _drift(moved_squares, old_squares))


def _wide(values: Array) -> Array:
    return values.astype(complex if values.dtype.kind == "c" else float)


def _drift(moved_squares: float, old_squares: float) -> float:
    return math.sqrt(moved_squares / old_squares) if old_squares else math.inf if moved_squares else 0.0


def diff_table(old: Snapshot, new: Snapshot, name: str) -> TableDiff:
    if any(len(snapshot.key_maps_over(name)) > 1 for snapshot in (old, new)):  # Each map has a line of its own.
        old, new = old.without_key_maps(), new.without_key_maps()
    before, after = _as_table(old, name), _as_table(new, name)
    result = TableDiff(_status(before, after))
    if result.status == "same":
        return result
    if before and after and before.keyed_by == after.keyed_by == "hash" and _hash(old, name) == _hash(new, name):
        return diff_table(old.without_key_maps(), new.without_key_maps(), str(after.matrix))  # Ids cannot be listed.
    shared = 0
    if before and after and after.keyed_by != "hash" and (before.key_type == "string") == (after.key_type == "string"):
        shared = _compare_rows(old, new, name, result)
    if before and after and before.rows and after.rows and not shared:
        result.drift = math.inf
    result.added, result.removed = (max(info.rows - shared, 0) if info else 0 for info in (after, before))
    return result


def _hash(snapshot: Snapshot, name: str) -> object:
    """What decides the row of each id."""
    name = snapshot.table_info(name).name
    key_map = snapshot.key_maps()[(snapshot.key_maps_over(name) or [name])[0]]
    return key_map.matrix, key_map.fallback


def _compare_rows(old: Snapshot, new: Snapshot, name: str, result: TableDiff) -> int:
    shared = measured = 0
    distance_sum = moved_squares = old_squares = 0.0
    key_type = old.table_info(name).key_type
    for keys, vectors in new.scan(name):
        if key_type not in ("string", keys.dtype.name):  # Only the keys that both integer types hold can be shared.
            keys, vectors = keys[keys.view(np.int64) >= 0], vectors[keys.view(np.int64) >= 0]
        earlier, found = old.lookup(name, keys)
        earlier, vectors = earlier[found], vectors[found]
        shared += len(vectors)
        if earlier.shape != vectors.shape:
            result.changed += len(vectors)
            moved_squares = math.inf
            continue
        with np.errstate(all="ignore"):
            wide_old, wide_new = _wide(earlier), _wide(vectors)
            distances, norms = (np.linalg.norm(rows, axis=1) for rows in (wide_new - wide_old, wide_old))
        changed = (_bytes(earlier) != _bytes(vectors)).any(axis=1) if earlier.dtype == vectors.dtype else distances != 0
        finite = np.isfinite(distances) & np.isfinite(norms)
        moved = distances[changed & finite]
        result.changed += int(changed.sum())
        result.max_distance = max(result.max_distance, float(moved.max(initial=0)))
        measured += len(moved)
        distance_sum += float(moved.sum())
        moved_squares += float(np.square(moved).sum())
        old_squares += float(np.square(norms[finite]).sum())
    result.mean_distance = distance_sum / max(measured, 1)
    result.drift = _drift(moved_squares, old_squares)
    return shared


def _bytes(rows: Array) -> Array:
    return raw_bytes(rows).reshape(len(rows), rows.shape[1] * rows.itemsize)


def _as_table(snapshot: Snapshot, name: str) -> TableInfo | None:
    tensor = snapshot.tensors.get(name)
    is_matrix = tensor is not None and len(tensor.shape) == 2 and tensor.dtype != "string"
    return snapshot.table_info(name) if name in snapshot.tables or is_matrix else None


def _status(before: TensorInfo | None, after: TensorInfo | None) -> Status:
    if before is None or after is None:
        return "added" if before is None else "removed"
    same = (before.dtype, before.shape, before.digest) == (after.dtype, after.shape, after.digest)
    return "same" if same else "changed"
