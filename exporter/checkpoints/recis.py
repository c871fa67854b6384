"""Alibaba RecIS checkpoints: the shards of hash tables in safetensors files, an index of them, and model.pt."""

import re
from collections import defaultdict
from collections.abc import Iterator, Mapping

import msgspec
import numpy as np

from kvexport.checkpoints.arrays import RawArray, table_stream
from kvexport.checkpoints.checkpoint import Checkpoint, SavedEntry, Table, Tensor
from kvexport.checkpoints.entries import Unreadable, checkpoint_of, is_optimizer_state
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.pytorch import reader as pytorch
from kvexport.checkpoints.safetensors_header import read_header
from kvexport.checkpoints.shards import MAX_INDEX_BYTES, shard_of
from kvexport.errors import CheckpointError
from kvexport.findings import hold, to_paste
from kvexport.rules import stated

DATA = re.compile(r"model-\d{6}-of-\d{6}\.safetensors")
PENDING = re.compile(r"ckpt-\d{7}(-\d{7}\.(data|json)\.tmp|\.index\.tmp)")
PART = re.compile(r"(.+)\.([^./]+)/part_(\d{1,9})_(\d{1,9})")
PART_IN_HEADER = re.compile(rb'/part_\d+_\d+": ?\{')
STEP = re.compile(r"ckpt_(\d{1,18})")
SPARSE_OPTIMIZER = re.compile(r"sparse_ada\w+")
DENSE_SUFFIX = "^ "
MERGED_ID_BITS = 52
AGAIN = "The checkpoint is damaged, or its files are from different saves; copy or save it again"

Block = RawArray | Unreadable


class Index(msgspec.Struct):
    file_index: dict[str, int]
    block_index: dict[str, int]  # The number of each block's file.


def recognise(source: Location) -> bool:
    if not source.is_dir():
        return _belongs(source)
    return any(map(_belongs, source.children()))


def read(source: Location, options: ReadOptions) -> Checkpoint:
    directory = source if source.is_dir() else source.parent
    step = int(match[1]) if (match := STEP.fullmatch(directory.name)) else None
    _require_finished(directory, step)
    blocks, files = _blocks(directory / "index")
    found: list[SavedEntry | Unreadable] = []
    parts: dict[str, dict[str, dict[tuple[int, int], Block]]] = defaultdict(lambda: defaultdict(dict))
    for name, block in blocks.items():
        if match := PART.fullmatch(name):
            parts[match[1]][match[2]][int(match[3]), int(match[4])] = block
        else:
            found.append(_tensor(name.removesuffix(DENSE_SUFFIX), block))
    findings = []
    for table, slots in parts.items():
        found += _tables(directory, table, slots)
        if _looks_masked(slots["id"]) and not stated(options.key_dtype, "--key-dtype", table, choices=["int64"]):
            text = (
                f"the ids of {table!r} seem cut to their low {MERGED_ID_BITS} bits, as RecIS does to tables that it "
                "merges in training, so a whole id would not be found. If callers send them as they are saved, pass "
            )
            findings.append(hold(text + to_paste("--key-dtype", f"{table}=int64"), table))
    if (dense := directory / "model.pt").is_file():
        weights = pytorch.read(dense, options)
        found, files, findings = [*found, *weights.entries], [*files, dense], [*findings, *weights.findings]
    return checkpoint_of("RecIS checkpoint", found, files, step, findings)


def _belongs(file: Location) -> bool:
    if file.name == "index":
        return re.match(rb'\{\s*"(block|file)_index"', file.head(64)) is not None
    if DATA.fullmatch(file.name):
        return PART_IN_HEADER.search(file.head(1 << 16)) is not None
    return PENDING.fullmatch(file.name) is not None


def _require_finished(directory: Location, step: int | None) -> None:
    if not (directory / "index").is_file():
        raise CheckpointError(f"{directory} has no `index` file: the save did not finish, or the copy left it out")
    if pending := next((file for file in directory.children() if file.name.endswith(".data.tmp")), None):
        raise CheckpointError(f"{pending} shows that a save is still going on, or failed; save it again")
    # The checkpoint manager writes model.pt after the index, and then adds the directory to this list.
    listing = directory.parent / "checkpoint"
    lines = listing.head(1 << 20).decode(errors="replace").split() if step is not None else []
    listed = [int(match[1]) for match in map(STEP.fullmatch, lines) if match]
    if step is not None and listed and step > max(listed):
        raise CheckpointError(
            f"{listing} does not list {directory.name} yet, so its save did not finish. If it did, add that line"
        )


def _blocks(index_file: Location) -> tuple[dict[str, Block], list[Location]]:
    try:
        index = msgspec.json.decode(index_file.read_all(MAX_INDEX_BYTES), type=Index)
    except (msgspec.DecodeError, UnicodeDecodeError) as error:
        raise CheckpointError(f"{index_file} is not a RecIS index ({error!s:.200}); copy or save it again") from error
    files = {number: shard_of(index_file, name) for name, number in index.file_index.items()}
    held = {number: read_header(file).arrays for number, file in files.items()}
    for name, number in index.block_index.items():
        if name not in held.get(number, ()):
            raise CheckpointError(f"{index_file} puts {name!r} in file {number}, which does not hold it. {AGAIN}")
    for number, arrays in held.items():
        if unlisted := arrays.keys() - index.block_index.keys():
            raise CheckpointError(f"{files[number]} holds {min(unlisted)!r}, which the index does not list. {AGAIN}")
    blocks = {name: held[number][name] for name, number in sorted(index.block_index.items())}
    return blocks, [index_file, *files.values()]


def _tensor(name: str, block: Block) -> Tensor | Unreadable:
    optimizer = is_optimizer_state(name) or SPARSE_OPTIMIZER.match(name) is not None
    if isinstance(block, Unreadable):
        return Unreadable(name, block.reason, optimizer)
    return Tensor(name, block.dtype, block.shape, [block.stream()], optimizer)


def _tables(
    directory: Location, table: str, slots: Mapping[str, Mapping[tuple[int, int], Block]]
) -> Iterator[Table | Unreadable]:
    """The embedding, and each other slot as optimizer state."""
    count = max(count for shards in slots.values() for _, count in shards)
    for slot in sorted({"id", "embedding", *slots}):
        shards = sorted(slots.get(slot, ()))
        if not 0 < len(shards) == count or shards != [(shard, count) for shard in range(count)]:
            raise CheckpointError(f"{directory}: {table}.{slot} has the parts {shards!s:.200} of {count}. {AGAIN}")
    ids = [block for _, block in sorted(slots["id"].items()) if isinstance(block, RawArray)]
    if len(ids) < count or any(block.dtype != np.int64 or len(block.shape) != 1 for block in ids):
        raise CheckpointError(f"{directory}: the ids of {table!r} are not lists of int64. {AGAIN}")
    for slot in sorted(slots.keys() - {"id"}):
        name, optimizer = (table, False) if slot == "embedding" else (f"{table}/{slot}", True)
        blocks = [block for _, block in sorted(slots[slot].items())]
        if unreadable := next((block for block in blocks if isinstance(block, Unreadable)), None):
            yield Unreadable(name, unreadable.reason, optimizer)
            continue
        rows = [block for block in blocks if isinstance(block, RawArray)]
        if len({(block.dtype, block.shape[1:]) for block in rows}) > 1 or not (rows[0].shape and rows[0].row_bytes):
            raise CheckpointError(f"{directory}: the parts of {table}.{slot} are not rows of one kind. {AGAIN}")
        dtype = rows[0].dtype
        yield Table(
            name, dtype, rows[0].row_bytes // dtype.itemsize, "int64", list(map(table_stream, ids, rows)), optimizer
        )


def _looks_masked(shards: Mapping[tuple[int, int], Block]) -> bool:
    """Ids that reach the top bit that is kept, and never pass it, were hashes."""
    arrays = [block for block in shards.values() if isinstance(block, RawArray)]
    largest = max(arrays, key=lambda array: array.rows)
    ids = next(largest.blocks(0, min(largest.rows, 1024), 1024), np.zeros(1, np.int64))
    return int(ids.view(np.uint64).max()).bit_length() == MERGED_ID_BITS
