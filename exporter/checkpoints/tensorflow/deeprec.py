"""DeepRec's two kinds of table: EmbeddingVariables and HashTables."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import replace

import numpy as np

from kvexport.checkpoints.arrays import require_same_rows
from kvexport.checkpoints.checkpoint import Table
from kvexport.checkpoints.tensorflow.bundle import Variable
from kvexport.checkpoints.tensorflow.contents import Contents, common_layout, why_not_a_table
from kvexport.checkpoints.tensorflow.deeprec_deltas import DELTA
from kvexport.checkpoints.tensorflow.deeprec_rows import FREQS, VERSIONS, Eviction, Shard, TableRows
from kvexport.checkpoints.tensorflow.deeprec_ssd import attach_side_files
from kvexport.checkpoints.tensorflow.names import split_part, tf1_optimizer_state
from kvexport.errors import CheckpointError
from kvexport.findings import hold

# Keys that were seen too rarely to be given a vector, and where each bucket of keys begins.
BOOKKEEPING = (
    "-keys_filtered",
    "-versions_filtered",
    "-freqs_filtered",
    "-partition_offset",
    "-partition_filter_offset",
    "-incr_partition_offset",
)
BUCKET_OFFSETS = (1001,)

# DeepRec's low-precision tool saves X as X/int8_data with X/int8_scale, or as X/bf16_data or X/fp16_data.
_QUANTISED = re.compile(r"(.+)/(?:int8|bf16|fp16)_data")


def tables(contents: Contents, step: int | None) -> tuple[list[Table], list[Table] | None]:
    """Every table, and the part of each that comes from a delta: None if rows are dropped, as any may then change."""
    eviction = Eviction(contents.options, _global_step(contents, step))
    stems = _embedding_variables(contents)
    shards = {stem: _shard(contents, stem, "-") for stem in stems}
    updates = {stem: _shard(contents, stem, DELTA) for stem in stems if f"{stem}{DELTA}keys" in contents.variables}
    attach_side_files(contents, shards)
    hash_tables, hash_slots = _hash_tables(contents)
    shards |= hash_tables
    if eviction and not shards:
        raise CheckpointError(
            f"{contents.prefix} has no DeepRec table for --min-freq, --steps-to-live or --l2-threshold to apply to"
        )

    groups = _partitions(contents, shards)
    rows = {}
    for name, group in groups.items():
        changed = [updates[stem] for stem in group if stem in updates]
        rows[name] = TableRows(name, [shards[stem] for stem in group], changed, eviction, contents.dropped_rows)
    widths = {name: (table.shards[0].values.width,) for name, table in rows.items() if name not in hash_slots}
    slots = {name: name.rpartition("/")[0] for name in tf1_optimizer_state(widths, contents.findings)} | hash_slots
    for slot, primary in slots.items():
        rows[slot].primary = rows.get(primary)
    merged = {}
    for name, table in rows.items():
        with contents.setting_aside(name, optimizer=name in slots):
            contents.require_all(name, [split_part(stem)[1] or 0 for stem in groups[name]])
            merged[name] = _table(contents, table, optimizer=name in slots)
    changes = [replace(table, streams=rows[name].streams(rows[name].updates)) for name, table in merged.items()]
    return list(merged.values()), None if eviction else [table for table in changes if table.rows]


def _table(contents: Contents, rows: TableRows, *, optimizer: bool) -> Table:
    shards = [*rows.shards, *rows.updates]
    dtype, dim, key_type = common_layout(rows.name, [(shard.keys, shard.values) for shard in shards])
    scaled = [shard.scale is not None for shard in shards]
    if all(scaled):
        dtype = np.dtype(np.float32)
    elif any(scaled):
        raise CheckpointError(f"{contents.prefix}: some parts of table {rows.name!r} lack their int8_scale")
    elif dtype == np.int8:
        text = f"table {rows.name!r} holds int8 values whose scale is not under DeepRec's usual name"
        contents.findings.append(hold(f"{text}, so callers would have to apply it. Export it unquantised", rows.name))
    if rows.primary and any(shard.cold for shard in rows.primary.shards):
        raise CheckpointError(f"The slot {rows.name!r} has rows on SSD, at a place in each record that nothing records")
    original = _QUANTISED.fullmatch(rows.name)
    return Table(rows.name, dtype, dim, key_type, rows.streams(shards), optimizer, original[1] if original else None)


def _global_step(contents: Contents, step: int | None) -> int:
    if contents.options.steps_to_live is None:
        return 0
    variable = contents.variables.get("global_step")
    if variable and variable.shape == () and variable.dtype.kind == "i":
        return int(variable.load())
    if step is None:
        raise CheckpointError(
            f"{contents.prefix}: --steps-to-live needs the step, but there is no global_step, and none in the name"
        )
    return step


def _embedding_variables(contents: Contents) -> list[str]:
    """tf.lookup's tables have `-keys` and `-values` too, but nothing else."""
    paired = {*contents.stems("-keys"), *contents.stems("-values")}
    marks = (f"-{VERSIONS}", f"-{FREQS}", f"{DELTA}keys", *BOOKKEEPING)
    return sorted(stem for stem in paired if any(stem + mark in contents.variables for mark in marks))


def _shard(contents: Contents, stem: str, infix: str) -> Shard:
    shard = _checked(contents.take(f"{stem}{infix}keys"), contents.take(f"{stem}{infix}values"))
    rows = shard.keys.rows
    statistics = {name: contents.variables.pop(f"{stem}{infix}{name}", None) for name in (FREQS, VERSIONS)}
    shard.statistics = {
        name: column for name, column in statistics.items() if column and _are_integers(column, (rows,))
    }
    offsets = contents.variables.get(f"{stem}-partition_offset")
    shard.offsets = offsets if offsets and _are_integers(offsets, BUCKET_OFFSETS) else None
    for suffix in BOOKKEEPING:
        contents.variables.pop(stem + suffix, None)
    scale = contents.variables.get(stem.removesuffix("_data") + "_scale")
    is_int8 = shard.values.dtype == np.int8
    if is_int8 and scale and (scale.dtype.name, scale.shape) == ("float32", (shard.values.width,)):
        shard.scale = scale.load()
    return shard


def _hash_tables(contents: Contents) -> tuple[dict[str, Shard], dict[str, str]]:
    """The tables, and the table of each slot. Bloom filters bear the same mark but have no ids, so stay tensors."""
    shards: dict[str, Shard] = {}
    slots: dict[str, str] = {}
    for name in contents.stems("/ids"):
        if contents.variables[f"{name}/ids"].is_hash_table and name in contents.variables:
            ids = contents.take(f"{name}/ids")
            slots |= {slot: name for slot in contents.variables if slot.startswith(f"{name}/slots/")}
            for member in [name, *(slot for slot, table in slots.items() if table == name)]:
                shards[member] = _checked(ids, contents.take(member))
    return shards, {split_part(slot)[0]: split_part(table)[0] for slot, table in slots.items()}


def _partitions(contents: Contents, stems: Iterable[str]) -> Mapping[str, list[str]]:
    numbered: dict[str, dict[int | None, str]] = defaultdict(dict)
    for stem in stems:
        name, number = split_part(stem)
        numbered[name][number] = stem
    for name, parts in numbered.items():
        if None in parts and len(parts) > 1:
            raise CheckpointError(f"{contents.prefix}: table {name!r} is saved both whole and in parts")
    return {name: list(parts.values()) for name, parts in numbered.items()}


def _checked(keys: Variable, values: Variable) -> Shard:
    reason = why_not_a_table(keys, values) if keys.dtype.kind == "i" else "its keys are not signed integers"
    if reason:
        raise CheckpointError(f"{values.file}: {values.name!r} is laid out as a DeepRec table, but {reason}")
    require_same_rows(keys, values)
    return Shard(keys, values)


def _are_integers(variable: Variable, shape: tuple[int, ...]) -> bool:
    return variable.dtype.kind == "i" and variable.shape == shape
