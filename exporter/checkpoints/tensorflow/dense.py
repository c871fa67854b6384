"""Ordinary variables as tensors, with the rows of partitioned tables put in the order of their ids."""

from collections.abc import Collection, Mapping

from kvexport.checkpoints.arrays import shifted
from kvexport.checkpoints.checkpoint import Tensor
from kvexport.checkpoints.tensorflow.bundle import Variable
from kvexport.checkpoints.tensorflow.contents import Contents
from kvexport.checkpoints.tensorflow.names import ATTRIBUTES, short_names, tf1_optimizer_state
from kvexport.checkpoints.tensorflow.partitions import interleaved, partitioned_by_mod


def tensors(contents: Contents, tf2_state: Collection[str], own_names: Mapping[str, str]) -> list[Tensor]:
    variables = contents.variables
    shapes = {name: variable.shape for name, variable in variables.items() if ATTRIBUTES not in name}
    state = tf1_optimizer_state(shapes, contents.findings).union(tf2_state)
    short = short_names(variables, own_names)
    by_mod = partitioned_by_mod(contents, short)
    return [
        Tensor(
            name,
            variable.dtype,
            variable.shape,
            [interleaved(variable)]
            if name in by_mod
            else [shifted(part.stream(), start) for start, part in variable.parts],
            optimizer=name in state,
            embedding=None if name in state else _is_embedding(variable, own_names.get(name, "")),
            short_name=short.get(name),
        )
        for name, variable in variables.items()
    ]


def _is_embedding(variable: Variable, own_name: str) -> bool | None:
    if 0 in variable.shape:
        return False  # Such as the placeholder that TFRA's layers save beside the real table.
    # Keras 3 can save a layer's matrix under a path that says nothing.
    return True if own_name.rpartition("/")[2] == "embeddings" and len(variable.shape) == 2 else None
