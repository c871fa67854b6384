"""Judges the tensors of a state_dict, in whichever container it was saved."""

from kvexport.checkpoints.checkpoint import Checkpoint
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.torchrec.tables import find_tables
from kvexport.checkpoints.weights.lora import merge_adapters
from kvexport.checkpoints.weights.parts import join_shards, refuse_one_rank, refuse_ungathered
from kvexport.checkpoints.weights.scales import apply_model2vec, apply_scales
from kvexport.checkpoints.weights.siblings import Siblings

# A table is made whole before it is scaled, and scaled before an adapter is added to it.
JUDGES = (refuse_ungathered, refuse_one_rank, join_shards, apply_scales, merge_adapters, apply_model2vec)


def interpret(checkpoint: Checkpoint, options: ReadOptions) -> None:
    with Siblings(checkpoint) as siblings:
        find_tables(siblings, options)
    with Siblings(checkpoint, options.as_saved) as siblings:
        for judge in JUDGES:
            judge(siblings)
