"""Files from torch.save, alone or as the shards of a Hugging Face model."""

from dataclasses import replace

from kvexport.checkpoints.checkpoint import Checkpoint
from kvexport.checkpoints.entries import checkpoint_of
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.pytorch.containers import is_legacy, is_main_pickle, open_legacy, open_zip
from kvexport.checkpoints.pytorch.plain import containers_in
from kvexport.checkpoints.pytorch.tensors import step_in, tensors_in
from kvexport.checkpoints.pytorch.unpickler import Object
from kvexport.checkpoints.shards import ShardedFormat
from kvexport.checkpoints.spans import ZIP_MAGIC, Span, member_names
from kvexport.errors import CheckpointError


def recognise(source: Location) -> bool:
    return is_legacy(source.head(32)) or any(map(is_main_pickle, member_names(source))) or SHARDED.recognise(source)


def read(source: Location, options: ReadOptions) -> Checkpoint:
    return SHARDED.read(source)


def _read_file(file: Location) -> Checkpoint:
    head = file.head(32)
    if head.startswith(ZIP_MAGIC):
        saved, *constants = open_zip(Span.whole(file))
    elif is_legacy(head):
        saved, constants = open_legacy(file), []
    else:
        raise CheckpointError(f"{file} does not start as torch.save's files do; copy or save it again")
    tensors = tensors_in(saved, "", root_name=file.stem)
    for part in constants:
        tensors += tensors_in(part, "constants", root_name="constants")
    step = step_in(saved.root.fields()) if isinstance(saved.root, Object) else None
    return replace(
        checkpoint_of("PyTorch checkpoint", tensors, [file], step), containers=containers_in({"": saved.root})
    )


SHARDED = ShardedFormat(".bin", ("pytorch_model.bin", "adapter_model.bin", "diffusion_pytorch_model.bin"), _read_file)
