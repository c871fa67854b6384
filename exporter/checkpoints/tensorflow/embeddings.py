"""The variables that together make the table of a Keras Embedding, which a bundle keeps apart."""

import re
from collections import defaultdict
from collections.abc import Mapping
from functools import cache

from kvexport.checkpoints.checkpoint import Tensor
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.tensorflow import protos
from kvexport.checkpoints.tensorflow.graph import Body, Op, meta_graphs_in
from kvexport.checkpoints.weights.keras import rebuild_embedding
from kvexport.checkpoints.weights.siblings import Siblings

VARIABLE = re.compile(r"(.*/|)(embeddings|embeddings_scale|lora_embeddings_[ab])(?:_\d+)?")


def rebuild_embeddings(siblings: Siblings, own_names: Mapping[str, str], graph: Location) -> None:
    layers = defaultdict[str, list[tuple[str, Tensor]]](list)
    for name, tensor in siblings.tensors.items():
        if match := VARIABLE.fullmatch(own_names.get(name, "")):
            layers[match[1]].append((match[2], tensor))

    @cache
    def factors() -> dict[str, float | None]:
        if not graph.is_file():
            return {}
        siblings.checkpoint.files = [*siblings.checkpoint.files, graph]
        ops = (op for meta_graph in meta_graphs_in(graph)[:1] for op in Body.of(meta_graph.graph).ops())
        return dict(filter(None, map(lora_update, ops)))

    for variables in layers.values():
        tables = [tensor for role, tensor in variables if role == "embeddings" and len(tensor.shape) == 2]
        if len(tables) == 1 and len(variables) > 1:
            rebuild_embedding(siblings, dict(variables), lambda b: factors().get(own_names[b.name]))
        for table in tables if 1 < len(tables) < len(variables) else ():
            why = "layers of one name have scales or LoRA updates, and it is not clear which are its own"
            siblings.doubt(table.name, f"{why}; rename them, or save the model as .keras")


def lora_update(op: Op) -> tuple[str, float | None] | None:
    """For `... + factor * (A @ B)`, the name of B and the factor. Keras had no factor before it had lora_alpha."""
    if op.kind != "AddV2":
        return None
    product, factor = op.input(1).source(), [1.0]
    if product.kind == "Mul":
        factor = product.input(0).source().attribute("value").tensor.floats
        product = product.input(1).source()
    product = product.input(0) if product.kind == "Reshape" else product  # For ids with several axes.
    b = product.input(1).source() if "MatMul" in product.kind else op
    name = protos.text(b.attribute("shared_name").text)
    return (name, factor[0] if len(factor) == 1 else None) if "lora_embeddings_b" in name else None
