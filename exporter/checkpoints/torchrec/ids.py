"""The ids of TorchRec's MCH, MPZCH and virtual tables.

The options that place ids are not saved. So a fallback is given only if a sample of the saved ids lies where it says.
"""

from collections.abc import Callable, Mapping
from itertools import accumulate, pairwise
from typing import NamedTuple

import numpy as np

from kvexport.checkpoints.checkpoint import KeyedRows, Stream, Table, Tensor
from kvexport.checkpoints.weights.rows import joint_stream, read_rows, sample, side_by_side
from kvexport.dtypes import Array, raw_bytes
from kvexport.errors import CheckpointError
from kvexport.format.fallbacks import BucketHash, Fallback, FixedRow, ShardRows

MCH_EMPTY = MCH_INPUT_HASH_SIZE = 2**63 - 1
MPZCH_EMPTY = -1
# The buffers that hold an id for each slot, by the last part of their names, with the value of a slot that is free.
EMPTY_SLOTS = {"_mch_sorted_raw_ids": MCH_EMPTY, "_hash_zch_identities": MPZCH_EMPTY, "weight_id": None}
MAX_SEGMENTS = 1 << 16
MAX_BUCKETS_TRIED = 1 << 16
TELLING_IDS = 32
RUNS, RUN_ROWS = 16, 1024
MISFIT = "its ids do not lie where an input_hash_size of {} sends them; give the model's with --input-hash-size"


class Ids(NamedTuple):
    """What could be made of a table's mapping."""

    origin: str
    vocabulary: Table | None  # None if the mapping cannot be followed.
    fallback: Fallback | None = None
    doubt: str = ""  # Why it cannot be followed, or why the model's fallback is not known.


Buffers = Mapping[str, Tensor]  # By the last part of their names.


def ids_of(weight: Tensor, buffers: Buffers, input_hash_size: int | None) -> Ids:
    if any(name.endswith("_itp_address_lookup") for name in buffers):
        return Ids("TorchRec ITEP", None, doubt="kvexport does not read the addresses of pruned rows")
    if "_mch_sorted_raw_ids" in buffers or "_mch_remapped_ids_mapping" in buffers:
        return _mch(weight, buffers, MCH_INPUT_HASH_SIZE if input_hash_size is None else input_hash_size)
    if "_hash_zch_identities" in buffers:
        return _mpzch(weight, buffers, input_hash_size or 0)
    if "weight_id" in buffers:
        return _virtual(weight, _column(weight, buffers, "weight_id"))
    return Ids("a managed-collision module", None, doubt=f"kvexport does not know its buffers {sorted(buffers)!s:.200}")


def _mch(weight: Tensor, buffers: Buffers, input_hash_size: int) -> Ids:
    ids, mapping = (_column(weight, buffers, name) for name in ("_mch_sorted_raw_ids", "_mch_remapped_ids_mapping"))
    stream = joint_stream(
        [ids, mapping], lambda _, keys, rows: [_pairs(keys, rows, MCH_EMPTY)], lambda: _require_own_rows(ids, mapping)
    )
    found = Ids("TorchRec MCH", _vocabulary(weight, stream))
    bounds = _shard_bounds(ids, buffers.get("_output_segments_tensor"))
    slots, keys = sample(ids, RUNS, RUN_ROWS, bounds[:-1])
    keys, shards = keys.ravel(), np.searchsorted(bounds, slots, side="right") - 1
    if ((keys[1:] < keys[:-1]) & (shards[1:] == shards[:-1])).any():
        return found._replace(doubt="its ids are not sorted within the shards that the checkpoint shows")
    last_rows = tuple(bound - 1 for bound in bounds[1:])
    if len(last_rows) == 1:
        return found._replace(fallback=FixedRow(last_rows[0]))
    fallback, owned = ShardRows(last_rows, input_hash_size), keys != MCH_EMPTY
    if (fallback.rows(keys[owned]) != np.array(last_rows)[shards[owned]]).any():
        return found._replace(doubt=MISFIT.format(input_hash_size))
    return found._replace(fallback=fallback)


def _shard_bounds(ids: Tensor, segments: Tensor | None) -> list[int]:
    if segments is None:  # Early releases did not save them.
        bounds = [0, *accumulate(stream.rows for stream in ids.streams)]
    else:
        bounds = [bound for bound in _integers(segments, MAX_SEGMENTS) if bound >= 0]
    if bounds[:1] != [0] or bounds[-1] != ids.shape[0] or any(low >= high for low, high in pairwise(bounds)):
        raise CheckpointError(
            f"it has {ids.shape[0]} rows, but its shards are bounded by {bounds!s:.200}, so it is damaged or one "
            "rank's part; save it whole or with torch.distributed.checkpoint"
        )
    return bounds


def _require_own_rows(ids: Tensor, mapping: Tensor) -> None:
    used, count = np.zeros(ids.shape[0], bool), 0
    for _, (keys, rows) in side_by_side([ids, mapping], 0, len(used)):
        owned = _pairs(keys, rows, MCH_EMPTY).vectors
        if len(outside := owned[(owned < 0) | (owned >= len(used))]):
            raise CheckpointError(f"{mapping.name!r} names row {outside[0]} of {len(used)}; copy or save it again")
        used[owned] = True
        count += len(owned)
    if count != used.sum():
        raise CheckpointError(f"{mapping.name!r} gives {count} ids only {used.sum()} rows; copy or save it again")


def _mpzch(weight: Tensor, buffers: Buffers, input_hash_size: int) -> Ids:
    ids, rows = _column(weight, buffers, "_hash_zch_identities"), weight.shape[0]
    if ids.dtype != np.int64:
        return Ids("TorchRec MPZCH", None, doubt=f"its identities are {ids.dtype}, so they are hashes of the ids")
    found = Ids("TorchRec MPZCH", _vocabulary(weight, joint_stream([ids], _in_own_row(MPZCH_EMPTY))))
    slots, keys = sample(ids, RUNS, RUN_ROWS)
    owned = keys.ravel() != MPZCH_EMPTY
    seen = _Slots(keys.ravel()[owned], slots[owned], slots[~owned])

    saved = _integers(buffers["_hash_zch_bucket"], 1) if "_hash_zch_bucket" in buffers else []
    if saved and not 0 < saved[0] <= rows:
        raise CheckpointError(f"it has {rows} rows in {saved[0]} buckets; copy or save it again")
    counts = saved or range(1, min(rows, MAX_BUCKETS_TRIED) + 1)
    rules = [BucketHash(count, rows // count, input_hash_size) for count in counts if rows % count == 0]
    fitting = [rule for rule in rules if seen.in_their_buckets(rule) and seen.reached_by_probing(rule)]
    # A full table also fits one bucket, but many ids do not fit several by chance.
    if len(fitting) == 1 or (fitting and not len(seen.empty) and len(seen.ids) >= TELLING_IDS):
        return found._replace(fallback=fitting[-1])
    if fitting:
        return found._replace(doubt="its number of buckets is not saved, and its ids do not tell")
    if not saved:
        return found._replace(
            vocabulary=None,
            doubt="its ids fit no number of buckets. With inference_dispatch_div_train_world_size they are not the "
            "model's ids; otherwise give its --input-hash-size",
        )
    if (np.diff(seen.ids % saved[0]) >= 0).all() and not input_hash_size:
        return found._replace(doubt="its ids do not lie where they hash to, as with opt-in or with uneven buckets")
    if rules and seen.in_their_buckets(rules[0]):
        return found._replace(doubt="its ids do not lie where they hash to, as with opt-in")
    if rules and (np.diff(seen.slots[np.argsort(seen.ids)] // rules[0].bucket_rows) >= 0).all():
        return found._replace(doubt=MISFIT.format(input_hash_size))
    return found._replace(
        vocabulary=None,
        doubt="the saved ids do not belong to their buckets. With inference_dispatch_div_train_world_size they are "
        "not the model's ids; otherwise --input-hash-size is wrong",
    )


class _Slots(NamedTuple):
    """A sample of an MPZCH table."""

    ids: Array
    slots: Array  # Theirs.
    empty: Array  # Ascending.

    def in_their_buckets(self, rule: BucketHash) -> bool:
        return bool((rule.buckets_of(self.ids) == self.slots // rule.bucket_rows).all())

    def reached_by_probing(self, rule: BucketHash) -> bool:
        """An id takes the first free slot from the one it hashes to, round its bucket, so none between is empty."""
        homes = rule.rows(self.ids)
        starts = homes - homes % rule.bucket_rows
        before_slot, before_home, before_start, before_end = np.searchsorted(
            self.empty, [self.slots, homes, starts, starts + rule.bucket_rows]
        )
        return not (before_slot - before_home + (homes > self.slots) * (before_end - before_start)).any()


def _virtual(weight: Tensor, ids: Tensor) -> Ids:
    origin = "TorchRec weight_id"
    count = min(weight.shape[0], 8)
    if count > 1 and sum(stream.rows for stream in weight.streams) == weight.shape[0]:
        heads = raw_bytes(read_rows(weight, 0, count)).reshape(count, -1)[:, :8]
        if heads.any() and heads.tobytes() == read_rows(ids, 0, count).tobytes():
            return Ids(origin, None, doubt="its rows hold more than vectors; save it without backend_return_whole_row")
    return Ids(origin, _vocabulary(weight, joint_stream([ids], _in_own_row(None))))


def _column(weight: Tensor, buffers: Buffers, name: str) -> Tensor:
    """The buffer that has an integer for each row of the weight."""
    column, rows = buffers.get(name), weight.shape[0]
    if column is None:
        raise CheckpointError(f"its {name} is missing; save the whole state_dict")
    if column.shape not in ((rows,), (rows, 1)) or column.dtype not in (np.int32, np.int64):
        raise CheckpointError(
            f"it has {rows} rows, but its {name} is {column.dtype} {list(column.shape)}; save both from one model"
        )
    return column


def _integers(buffer: Tensor, most: int) -> list[int]:
    if buffer.dtype.kind != "i" or not 0 < buffer.nbytes <= most * buffer.dtype.itemsize or not buffer.shape:
        raise CheckpointError(f"{buffer.name!r} cannot be {buffer.dtype} {list(buffer.shape)}; copy or save it again")
    return list(map(int, read_rows(buffer, 0, buffer.shape[0]).ravel()))


def _vocabulary(weight: Tensor, stream: Stream[KeyedRows]) -> Table:
    return Table(weight.name, np.dtype(np.int64), 1, "int64", [stream])


def _in_own_row(empty: int | None) -> Callable[[int, Array], list[KeyedRows]]:
    return lambda first, keys: [_pairs(keys, np.arange(first, first + len(keys)), empty)]


def _pairs(keys: Array, rows: Array, empty: int | None) -> KeyedRows:
    keys, rows = keys.ravel().astype(np.int64, copy=False), rows.reshape(-1, 1).astype(np.int64, copy=False)
    return KeyedRows(keys, rows) if empty is None else KeyedRows(keys[keys != empty], rows[keys != empty])
