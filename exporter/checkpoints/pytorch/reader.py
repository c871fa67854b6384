"""Files from torch.save, alone, as the shards of a Hugging Face model, or as DeepSpeed and Megatron lay them out."""

import re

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
from kvexport.findings import note, refusal

FIRST_RANK = (
    "mp_rank_00_model_states.pt",
    "zero_pp_rank_0_mp_rank_00_model_states.pt",
    "mp_rank_00/model_optim_rng.pt",
)
TRACKERS = ("latest", "latest_checkpointed_iteration.txt")  # They name the last save that was finished.
LAYER_FILE = re.compile(r"layer_\d+.*model_states\.pt")


def recognise(source: Location) -> bool:
    is_file = is_legacy(source.head(32)) or any(map(is_main_pickle, member_names(source)))
    return is_file or SHARDED.recognise(source) or bool(_first_rank(source))


def read(source: Location, options: ReadOptions) -> Checkpoint:
    file = None if SHARDED.recognise(source) else _first_rank(source)
    checkpoint = SHARDED.read(file or source)
    if file and (apart := [one.name for one in file.parent.children() if LAYER_FILE.fullmatch(one.name)]):
        text = f"DeepSpeed saved some layers apart from {file}; pass the file of the one with the table: {apart[:5]}"
        checkpoint.findings.append(note(text) if checkpoint.entries else refusal(text))
    return checkpoint


def _first_rank(directory: Location) -> Location | None:
    """The first rank's weights in what DeepSpeed or Megatron saved: one step's directory, or the run's."""
    if not directory.is_dir():
        return None
    for tracker in (file for file in directory.children() if file.name in TRACKERS):
        if re.fullmatch(r"\w[\w.=-]*", tag := tracker.head(256).decode("utf-8-sig", "replace").strip()):
            directory /= f"iter_{tag:0>7}" if tracker.name != "latest" and tag.isdecimal() else tag
            break
    return next(filter(Location.is_file, (directory / name for name in FIRST_RANK)), None)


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
    fields = saved.root.fields() if isinstance(saved.root, Object) else {}
    checkpoint = checkpoint_of("PyTorch checkpoint", tensors, [file], step_in(fields))
    checkpoint.containers = containers_in({"": saved.root})
    settings = fields["args"].fields() if isinstance(fields.get("args"), Object) else {}
    ranks = settings.get("tensor_model_parallel_size") or fields.get("mp_world_size")
    checkpoint.ranks = ranks if isinstance(ranks, int) else 1
    return checkpoint


SHARDED = ShardedFormat(".bin", ("pytorch_model.bin", "adapter_model.bin", "diffusion_pytorch_model.bin"), _read_file)
