"""Tables with a low-rank update (LoRA) beside them. The model looks up `base + factor * A @ B`."""

import math
import re
from collections import defaultdict
from typing import Any

import numpy as np

from kvexport.checkpoints.checkpoint import Tensor
from kvexport.checkpoints.weights.rows import computed, whole
from kvexport.checkpoints.weights.siblings import Siblings
from kvexport.dtypes import Array, is_float
from kvexport.errors import CheckpointError

# A module, and what PEFT adds to it if it is an embedding. A whole state_dict has the adapter's name after that.
ADAPTER = re.compile(r"(.*?)\.([a-z]+_embedding_[ABR]|lora_magnitude_vector|trainable_tokens_delta)(\..+)?")
PEFT_PREFIX = "base_model.model."
LITERAL_PATTERN = re.compile(r"\^?(\w|\\?\.)+")
MERGE = "save the model after merge_and_unload()"


def with_update(base: Tensor, a: Tensor, b: Tensor, factor: float, *, transposed: bool = False) -> Tensor:
    (rows, rank), (same_rank, dim) = (part.shape[:: -1 if transposed else 1] for part in (a, b))
    if (rows, dim, rank) != (*base.shape, same_rank) or not all(is_float(part.dtype) for part in (base, a, b)):
        shapes = ", ".join(f"{part.dtype} {list(part.shape)}" for part in (base, a, b))
        raise CheckpointError(f"it does not fit its LoRA update ({shapes}); merge them in the model, and save that")
    all_a, all_b = whole(a), whole(b)

    def merged(numbers: slice, saved: Array) -> Array:
        left, right = (all_a().T[numbers], all_b().T) if transposed else (all_a()[numbers], all_b())
        # In float64, so that the rounded sum does not depend on how the rows are cut into blocks.
        sums: Array = saved.astype(np.float64) + factor * (left.astype(np.float64) @ right.astype(np.float64))
        return sums

    return computed(base, base.dtype, [base], merged)


def merge_adapters(siblings: Siblings) -> None:
    """Adapters on other layers stay as they are, since nothing is looked up in those."""
    tensors, adapters = siblings.tensors, defaultdict[str, dict[str, Tensor]](dict)
    for name, tensor in list(tensors.items()):
        if match := ADAPTER.fullmatch(name):
            adapters[match[1]][match[2] + (match[3] or "")] = tensor
        elif name.endswith(".lora_A") and (base := tensors.get(name.removesuffix("lora_A") + "weight")):
            # loralib's layers. A Linear's A is as wide as its weight, and an Embedding's as its weight is tall.
            is_embedding = len(base.shape) == 2 and tensor.shape[1:] == base.shape[:1] != base.shape[1:]
            if is_embedding:
                siblings.doubt(base.name, f"it has the LoRA update {name!r}, which loralib adds to it only on eval()")
    for module, parts in adapters.items():
        if all(part.startswith("lora_magnitude_vector") for part in parts):
            continue
        base = tensors.get(f"{module}.base_layer.weight") or tensors.get(f"{module}.weight")
        if base:
            with siblings.refusing(base.name):
                _merge(siblings, module, base, parts)
        elif not siblings.has(f"{module}.base_layer.weight", f"{module}.weight"):  # Else it is wanted as saved.
            for part in parts.values():
                siblings.doubt(part.name, f"it is PEFT's update to a table that is not in the file; {MERGE}")


def _merge(siblings: Siblings, module: str, base: Tensor, parts: dict[str, Tensor]) -> None:
    config = siblings.config("adapter_config.json") if siblings.file.name.startswith("adapter_model") else {}
    a, b = parts.get("lora_embedding_A"), parts.get("lora_embedding_B")
    if not (a and b and len(parts) == len(a.shape) == len(b.shape) == 2 and config.get("peft_type") == "LORA"):
        why = "only plain LoRA, saved by save_pretrained() with its adapter_config.json, can be added here"
        siblings.doubt(base.name, f"the model adds PEFT's {min(parts)!r} to it, and {why}; {MERGE}")
    elif not base.refusal:
        own_name, rank = module.removeprefix(PEFT_PREFIX), max(1, a.shape[0])
        factor = _alpha(config, own_name) / (math.sqrt(rank) if config.get("use_rslora") else rank)
        siblings.rebuild(with_update(base, a, b, factor, transposed=True), a, b)
        siblings.change(base.name, short_name=f"{own_name}.weight")


def _alpha(config: dict[str, Any], module: str) -> float:
    """The first pattern that ends the module's name counts. One from a file is never run as a regular expression."""
    for pattern, alpha in (config.get("alpha_pattern") or {}).items():
        if not LITERAL_PATTERN.fullmatch(pattern):
            raise CheckpointError(f"its LoRA alpha depends on the regular expression {pattern!r:.100}; {MERGE}")
        if f".^{module}".endswith("." + (name := pattern.replace("\\", ""))) or f".{module}".endswith(f".{name}"):
            return float(alpha)
    if "lora_alpha" not in config:
        raise CheckpointError(f"adapter_config.json does not give its lora_alpha; {MERGE}")
    return float(config["lora_alpha"])
