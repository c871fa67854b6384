"""Keras' Embedding layers that are quantised, or have a LoRA update. Only `.keras` and `.h5` files merge that."""

from collections.abc import Callable, Mapping

import numpy as np

from kvexport.checkpoints.checkpoint import Tensor
from kvexport.checkpoints.weights.lora import with_update
from kvexport.checkpoints.weights.rows import computed, sample
from kvexport.checkpoints.weights.siblings import Siblings
from kvexport.dtypes import Array, is_float

UNQUANTISED = "save the model before quantize(), and export that with --dtype"


def rebuild_embedding(
    siblings: Siblings, layer: Mapping[str, Tensor], lora_factor: Callable[[Tensor], float | None] = lambda _: None
) -> None:
    """`layer` has one layer's variables, by Keras' names for them. `lora_factor` is asked about its matrix B."""
    table, scale = layer["embeddings"], layer.get("embeddings_scale")
    a, b = layer.get("lora_embeddings_a"), layer.get("lora_embeddings_b")
    with siblings.refusing(table.name):
        if table.dtype.kind in "iu":
            if not (scale and scale.shape == table.shape[:1] and is_float(scale.dtype) and _is_int8(table)):
                siblings.doubt(table.name, f"Keras quantised it, and not to int8 with a scale a row; {UNQUANTISED}")
                return
            table = computed(table, np.dtype(np.float32), [table, scale], _divided)
            siblings.rebuild(table, scale)
        if a and b and (factor := lora_factor(b)) is not None:
            siblings.rebuild(with_update(table, a, b, factor), a, b)
        elif a or b:
            why = "it has a LoRA update, and no graph gives its lora_alpha"
            siblings.doubt(table.name, f"{why}; save the model as .keras, which merges them")


def _divided(_: slice, codes: Array, scales: Array) -> Array:
    rows: Array = codes / scales.astype(np.float32)[:, None]
    return rows


def _is_int8(codes: Tensor) -> bool:
    """Pairs of int4 codes are saved as int8 too. But only int8 rows reach 127, and no int4 code is -8."""
    rows = sample(codes, 4, 64)[1]
    rows, seen = rows[rows.any(axis=1)].astype(np.int16), np.unique(rows.view(np.uint8))
    are_pairs = len(seen) > 100 and not ((seen >> 4 == 8) | (seen & 15 == 8)).any()
    return codes.dtype == np.int8 and not are_pairs and (abs(rows).max(axis=1) >= 126).sum() >= 0.9 * len(rows)
