"""Tables that are saved as codes or as shared rows, with what turns them into the model's vectors beside them."""

import re
from collections import defaultdict

import numpy as np

from kvexport.checkpoints.checkpoint import Tensor
from kvexport.checkpoints.weights.rows import computed, whole
from kvexport.checkpoints.weights.siblings import Siblings
from kvexport.dtypes import Array, is_float
from kvexport.errors import CheckpointError

FLOAT32 = np.dtype(np.float32)
TABLE = re.compile(r"(emb|wte|table)(?![^/]*(proj|linear|dense|fc|mlp|kernel))", re.IGNORECASE)
# A module, and what quantisers keep in it beside the codes.
SCALE = re.compile(r"(.*?)(?:[./](?:weight|int8))?[._/](scales?(?:_inv)?|zero_points?|q?zeros|absmax|SCB)")
CODES = re.compile(r"(.*?)(?:[./](?:q?weight|weight_packed|int8_data))?")


def apply_scales(siblings: Siblings) -> None:
    """Transformers and DeepRec multiply a table's codes by a scale. What other quantisers do is not known here."""
    beside = defaultdict[str, list[Tensor]](list)
    for name, tensor in siblings.tensors.items():
        if match := SCALE.fullmatch(name):
            beside[match[1]].append(tensor)
    for name, codes in list(siblings.tensors.items()) if beside else ():
        module = match[1] if (match := CODES.fullmatch(name)) else name
        are_codes = codes.dtype.kind in "iu" or (is_float(codes.dtype) and codes.dtype.itemsize == 1)
        if not (are_codes and len(codes.shape) == 2 and TABLE.search(module)) or codes.quantised or codes.refusal:
            continue
        if scales := beside.get(module):
            _scale(siblings, codes, module, scales)


def _scale(siblings: Siblings, codes: Tensor, module: str, scales: list[Tensor]) -> None:
    scale, (rows, dim) = scales[0], codes.shape
    known: dict[str, list[tuple[int, ...]]] = {
        f"{module}.weight_scale": [(), (1,), (rows, 1)],
        f"{module}/int8_scale": [(dim,)],
    }
    is_signed_byte = codes.dtype.itemsize == 1 and codes.dtype.kind != "u"
    if len(scales) > 1 or not is_signed_byte or scale.shape not in known.get(scale.name, ()):
        why = f"it holds codes that {scale.name!r} turns into vectors in a way that kvexport does not know"
        siblings.doubt(codes.name, f"{why}; save the table before it is quantised, and export that with --dtype")
        return
    factors = whole(scale)

    def scaled(numbers: slice, saved: Array) -> Array:
        return saved.astype(FLOAT32) * (factors()[numbers] if len(scale.shape) == 2 else factors()).astype(FLOAT32)

    siblings.rebuild(computed(codes, FLOAT32, [codes], scaled), scale)


def apply_model2vec(siblings: Siblings) -> None:
    """Its token i has the vector `embeddings[mapping[i]] * weights[i]`, where either of those two may be left out."""
    tensors = siblings.tensors
    matrix = tensors.get("embeddings") or tensors.get("embedding.weight")
    mapping, weights = tensors.get("mapping"), tensors.get("weights")
    present = [part for part in (mapping, weights) if part]
    if not (matrix and len(matrix.shape) == 2 and present and siblings.checkpoint.format == "safetensors"):
        return
    tokens = (mapping or matrix).shape[:1]
    if any(part.shape != tokens for part in present) or (mapping and mapping.dtype.kind not in "iu"):
        return
    with siblings.refusing(matrix.name):
        is_alone = len(siblings.checkpoint.entries) == 1 + len(present)
        has_tokenizer = (siblings.file.parent / "tokenizer.json").is_file()
        if not ((is_alone and has_tokenizer) or siblings.config("config.json").get("model_type") == "model2vec"):
            if is_alone:
                why = f"with {present[0].name!r} beside it, it looks like model2vec's, whose vectors depend on both"
                siblings.doubt(matrix.name, f"{why}; export it from the directory that has its config.json")
            return
        shared = whole(matrix)

        def vectors(_: slice, saved: Array, scales: Array | None = None) -> Array:
            if mapping and not 0 <= saved.min() <= saved.max() < matrix.shape[0]:
                raise CheckpointError(f"{siblings.file}: 'mapping' names a row that {matrix.name!r} lacks")
            rows = shared()[saved] if mapping else saved
            return rows if scales is None else rows * scales[:, None].astype(np.float64)

        dtype = np.promote_types(matrix.dtype, FLOAT32) if weights else matrix.dtype
        siblings.rebuild(computed(matrix, dtype, present if mapping else [matrix, *present], vectors), *present)
