"""Tables that were saved in part: as several tensors, by one rank of several, or without being gathered."""

import re
from collections import defaultdict
from dataclasses import replace
from itertools import accumulate

from kvexport.checkpoints import safetensors
from kvexport.checkpoints.arrays import shifted
from kvexport.checkpoints.checkpoint import Tensor
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.pytorch import reader as pytorch
from kvexport.checkpoints.shards import SHARD_NUMBER
from kvexport.checkpoints.weights.rows import sample
from kvexport.checkpoints.weights.siblings import Siblings
from kvexport.dtypes import is_float
from kvexport.errors import CheckpointError

SHARD = re.compile(r"(.+)\.shard_(0|[1-9]\d{0,5})(\.weight|)")
# Megatron, DeepSpeed and Llama number a file or its directory so. Any other rank counts only beside a second one.
PARALLEL_RANK = re.compile(r"(?:[mt]p_rank_|^layer_\d+-model_|^consolidated\.)(\d{1,6})")
ANY_RANK = re.compile(r"(?:rank|shard|part|(?<![a-z])[mt]p)[_-]?(\d{1,6})")
FLAT = re.compile(r"(^|\.)_?flat_param(_\d+)?$")
TABLE = re.compile(r"((emb|embed|embedding|_tokens|wte|table|bag)s?([._]\d+)?|embedding_bags\.\w+)\.weight$")
MATRIX = re.compile(r"emb|table|factors|vectors", re.IGNORECASE)
NORM = re.compile(r"(norm|(?<![a-z])[lb]n)[^.]*\.weight$", re.IGNORECASE)


def join_shards(siblings: Siblings) -> None:
    """Transformers' save_pretrained cuts a very large table by rows. Elsewhere the name says nothing of the order."""
    if siblings.checkpoint.format != "safetensors" and not siblings.file.name.startswith("pytorch_model"):
        return
    tables = defaultdict[str, dict[int, Tensor]](dict)
    for name, tensor in siblings.tensors.items():
        if (match := SHARD.fullmatch(name)) and len(tensor.shape) == 2:
            tables[match[1] + match[3]][int(match[2])] = tensor
    for name, numbered in tables.items():
        if siblings.has(name):
            continue
        shards = [shard for _, shard in sorted(numbered.items())]
        *starts, rows = accumulate((shard.shape[0] for shard in shards), initial=0)
        streams = [shifted(s, (start, 0)) for shard, start in zip(shards, starts, strict=True) for s in shard.streams]
        table = replace(shards[0], name=name, shape=(rows, shards[0].shape[1]), streams=streams, embedding=True)
        siblings.rebuild(replace(table, short_name=None, refusal=None), *shards)
        with siblings.refusing(name):
            _require_all(siblings, table, numbered)


def _require_all(siblings: Siblings, table: Tensor, shards: dict[int, Tensor]) -> None:
    if len(siblings.checkpoint.files) == 1 and (of := SHARD_NUMBER.search(siblings.file.name)) and int(of[2]) > 1:
        raise CheckpointError("other files may hold more of its shard_N tensors; pass their directory")
    if lacking := set(range(len(shards))) - shards.keys():
        raise CheckpointError(f"its part shard_{min(lacking)} is missing; copy or save it again")
    if any((shard.dtype, shard.shape[1]) != (table.dtype, table.shape[1]) for shard in shards.values()):
        raise CheckpointError("its shard_N tensors differ in type or width; save it as one tensor")
    config = siblings.config("config.json") if "ngram" in table.name else {}
    count = (config.get("text_config") or config).get("split_ngram_parts")
    if count and -(-table.shape[0] // count) != shards[0].shape[0]:  # As torch.chunk cuts it.
        raise CheckpointError(f"config.json cuts it into {count} parts, but {len(shards)} are there; copy it again")


def refuse_ungathered(siblings: Siblings) -> None:
    for name, tensor in list(siblings.tensors.items()):
        if len(tensor.shape) not in (1, 2) or not is_float(tensor.dtype):
            continue
        has_bias = name.removesuffix("weight") + "bias" in siblings.tensors
        is_table = TABLE.search(name) and not (has_bias or NORM.search(name))
        is_weight = name.endswith(".weight") or TABLE.search(f"{name}.weight") or "zero_pp_rank" in siblings.file.name
        is_flat = len(tensor.shape) == 1
        is_matrix = not is_flat and (tensor.embedding or MATRIX.search(name) or len(siblings.tensors) == 1)
        if (is_weight or is_matrix) and not tensor.shape[0]:
            siblings.doubt(
                name,
                "it is empty, as DeepSpeed's ZeRO-3 and FSDP leave what they have not gathered. Convert the checkpoint "
                "with its zero_to_fp32.py, or save with stage3_gather_16bit_weights_on_model_save or a full state_dict",
            )
        elif is_flat and (is_table or FLAT.search(name)):
            siblings.doubt(
                name,
                "it is flat, like one rank's part under FSDP, and its rows cannot be told apart. Save a full "
                "state_dict, or save with torch.distributed.checkpoint",
            )


def refuse_one_rank(siblings: Siblings) -> None:
    """A matrix that another rank has too, with the same values, is whole. One that differs there is a part."""
    if siblings.checkpoint.format not in ("safetensors", "PyTorch checkpoint") or not (rank := _rank_of(siblings)):
        return
    name, other = rank
    reader = safetensors.SHARDED if siblings.checkpoint.format == "safetensors" else pytorch.SHARDED
    theirs = {entry.name: entry for entry in reader.read(other).entries} if other else {}
    for matrix in [tensor for tensor in siblings.tensors.values() if len(tensor.shape) == 2 and not tensor.refusal]:
        twin = theirs.get(matrix.name)
        if is_float(matrix.dtype) and (not other or (isinstance(twin, Tensor) and not _same(matrix, twin))):
            siblings.doubt(
                matrix.name,
                f"{name} is one rank of several, so this may be only its part of a tensor-parallel matrix. Merge the "
                "ranks with the trainer's converter, or save with torch.distributed.checkpoint",
            )


def _rank_of(siblings: Siblings) -> tuple[str, Location | None] | None:
    """The name that makes the file one rank's of several, and another rank's file if that is there."""
    file = siblings.file
    for pattern, place in ((p, place) for p in (PARALLEL_RANK, ANY_RANK) for place in (file, file.parent)):
        if not (match := pattern.search(place.name)):
            continue
        rank, before, after = int(match[1]), place.name[: match.start(1)], place.name[match.end(1) :]
        names = (f"{before}{0 if rank else 1:0{digits}}{after}" for digits in (len(match[1]), 1))
        others = (place.parent / one if place is file else place.parent / one / file.name for one in names)
        other = next(filter(Location.is_file, others), None)
        is_sure = pattern is PARALLEL_RANK and (rank or siblings.checkpoint.ranks > 1)
        return (place.name, other) if other or is_sure else None
    return None


def _same(matrix: Tensor, twin: Tensor) -> bool:
    return matrix.shape == twin.shape and len({sample(one, 4, 16)[1].tobytes() for one in (matrix, twin)}) == 1
