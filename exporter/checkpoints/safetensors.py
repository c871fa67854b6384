"""safetensors files, alone or as the shards of a Hugging Face model."""

import json

from kvexport.checkpoints.arrays import RawArray
from kvexport.checkpoints.checkpoint import Checkpoint, SavedEntry, Tensor
from kvexport.checkpoints.entries import STEP_NAMES, Unreadable, checkpoint_of, is_optimizer_state
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.restored.description import METADATA_KEY, Description
from kvexport.checkpoints.restored.safetensors import restored_entry
from kvexport.checkpoints.safetensors_header import read_header
from kvexport.checkpoints.shards import ShardedFormat
from kvexport.errors import CheckpointError


def recognise(source: Location) -> bool:
    head = source.head(10)
    # A header starts with '{"', after a length that is small enough to end in zero bytes.
    has_header = head[4:] in (b'\0\0\0\0{"', b"\0\0\0\0{}", b"\0\0\0\0{ ", b"\0\0\0\0{\n")
    is_named_so = source.name.endswith(".safetensors") and source.is_file() and not head.startswith((b"PK", b"\x80"))
    return (has_header and not source.name.endswith(".distcp")) or is_named_so or SHARDED.recognise(source)


def read(source: Location, options: ReadOptions) -> Checkpoint:
    return SHARDED.read(source)


def _read_file(file: Location) -> Checkpoint:
    arrays, metadata = read_header(file)
    if "DCP_SHARDING_INFO" in metadata and _holds_parts(file, metadata["DCP_SHARDING_INFO"]):
        raise CheckpointError(
            f"{file} holds one rank's parts of its tensors; save with enable_consolidation=True, "
            "or as an ordinary distributed checkpoint"
        )
    description = Description.decode(metadata[METADATA_KEY], file) if METADATA_KEY in metadata else None
    restored = description.entries if description else []
    found: list[SavedEntry | Unreadable] = [restored_entry(file, entry, arrays) for entry in restored]
    parts = {part for entry in restored for part in entry.parts.values()}
    found += [
        Tensor(name, array.dtype, array.shape, [array.stream()], is_optimizer_state(name))
        if isinstance(array, RawArray)
        else array
        for name, array in arrays.items()
        if name not in parts
    ]
    steps = (str(metadata.get(name)) for name in STEP_NAMES)
    checkpoint = checkpoint_of("safetensors", found, [file], next((int(s) for s in steps if s.isdecimal()), None))
    return description.with_key_maps(checkpoint) if description else checkpoint


def _holds_parts(file: Location, sharding: str) -> bool:
    """PyTorch's HuggingFaceStorageWriter records where each part starts, but not the size of the whole."""
    return file.name.startswith("shard-") or any(any(part["saved_offsets"]) for part in json.loads(sharding).values())


SHARDED = ShardedFormat(
    ".safetensors",
    ("model.safetensors", "adapter_model.safetensors", "diffusion_pytorch_model.safetensors"),
    _read_file,
)
