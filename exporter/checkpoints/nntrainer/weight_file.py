"""Where each weight lies in a `.bin`. The file has no names or shapes, so every byte must be accounted for."""

import math
import struct
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from kvexport.checkpoints.columns.text import quoted
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.nntrainer.graph import weights_in_order
from kvexport.checkpoints.nntrainer.ini import Description, Section
from kvexport.checkpoints.nntrainer.layers import Weight
from kvexport.dtypes import DType
from kvexport.errors import CheckpointError

_DTYPES: dict[str, DType] = {"fp32": np.dtype("<f4"), "fp16": np.dtype("<f2")}
_ADAM = b"adam"
_COUNTERS = struct.Struct("<II")  # Epoch and iteration.
_MAX_EPOCH = 1 << 23  # The bits of any normal float32 make a larger number, so a stray weight is not taken for one.


@dataclass(frozen=True)
class Stored:
    names: tuple[str, ...]  # Its own, then those under which other layers share it.
    shape: tuple[int, ...]
    dtype: DType
    trained: bool = False
    embedding: bool = False
    optimizer: bool = False

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


class Contents(NamedTuple):
    arrays: tuple[tuple[int, Stored], ...]  # With their offsets.
    iteration: int | None


def locate(description: Description, file: Location, shared_weights: str | None) -> Contents:
    declared = list(weights_in_order(description))
    # A fully connected layer's bias had the weights' type until August 2025, and the activations' since.
    older = [(layer, w._replace(precision="weight") if w.precision == "activation" else w) for layer, w in declared]
    layouts = list(dict.fromkeys(_layout(description, weights, shared_weights) for weights in (declared, older)))
    fitting = [contents for layout in layouts if (contents := _fit(layout, file))]
    if len(fitting) > 1:
        raise CheckpointError(f"{file}: its size fits biases of either type in model_tensor_type; save it as FP32-FP32")
    if not fitting:
        raise CheckpointError(
            f"{file} has {file.size} bytes, but {description.model.file.name} describes "
            f"{sum(stored.nbytes for stored in layouts[0])} bytes of weights, and neither Adam's state nor the "
            "counters explain the difference. It is truncated, belongs to another model, or has the layout of "
            "an NNTrainer from before 2022; save it again with a current one"
        )
    return fitting[0]


def _layout(
    description: Description, declared: Sequence[tuple[Section, Weight]], shared_weights: str | None
) -> tuple[Stored, ...]:
    arrays: dict[str, Stored] = {}
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    for place, (layer, weight) in enumerate(declared):
        owner, name = layer.text("shared_from", layer.name), f"{layer.name}:{weight.name}"
        if owner not in description.layers:
            raise layer.fault(f"is shared_from {quoted(owner)}, which is not a layer")
        shared = f"{owner}:{weight.name}"
        trained = weight.trained and layer.flag("trainable", True)
        dtype = _dtype(description.model, layer, weight)
        new = Stored((shared,), weight.shape, dtype, trained, embedding=layer.text("type") == "embedding")
        known = arrays.setdefault(shared, new)
        if (known.shape, known.dtype) != (new.shape, new.dtype):
            raise layer.fault(f"shares {quoted(shared)}, but needs another shape or type")
        arrays[shared] = replace(
            known, names=tuple(dict.fromkeys([*known.names, name])), trained=known.trained or trained
        )
        first.setdefault(shared, place)
        last[shared] = place if trained else last.get(shared, place)
    orders = {"first": list(first), "last": sorted(last, key=last.__getitem__)}
    if shared_weights is None and orders["first"] != orders["last"]:
        name = next(a for a, b in zip(*orders.values(), strict=True) if a != b)
        raise CheckpointError(
            f"{description.model.file}: the order of the weights is ambiguous, because others lie between the "
            f"layers that share {quoted(name)}. Pass --shared-weights last if it was saved in training by an "
            "NNTrainer from November 2024 or later, else --shared-weights first"
        )
    return tuple(arrays[name] for name in orders[shared_weights or "first"])


def _dtype(model: Section, layer: Section, weight: Weight) -> DType:
    weights, _, activations = model.text("model_tensor_type", "fp32-fp32").partition("-")
    if layer.text("type") == "weight":
        own = layer.text("tensor_dtype", "fp32")
    else:
        own = layer.text("weight_dtype", weights if layer.flag("packed", True) else activations)
    name = {"weight": own, "activation": activations, "fp32": "fp32"}[weight.precision]
    if name not in _DTYPES:
        raise layer.fault(f"has weights of type {quoted(name.upper())}; only FP32 and FP16 are read, so save it as one")
    return _DTYPES[name]


def _fit(weights: tuple[Stored, ...], file: Location) -> Contents | None:
    """After the weights may come the tag `adam` with or without moments, and then the counters."""
    arrays = _one_after_another(weights, 0)
    end = sum(stored.nbytes for stored in weights)
    if file.size >= end + len(_ADAM) and file.read(end, len(_ADAM)) == _ADAM:
        end += len(_ADAM)
        trained = [stored for stored in weights if stored.trained]
        for candidates in (trained, [stored for stored in trained if len(stored.names) == 1]):
            moments = [  # Newer files leave out the moments of shared weights.
                Stored((f"{stored.names[0]}:adam_{moment}",), stored.shape, _DTYPES["fp32"], optimizer=True)
                for stored in candidates
                for moment in "mv"
            ]
            if file.size == end + sum(stored.nbytes for stored in moments) + _COUNTERS.size:
                arrays += _one_after_another(moments, end)
                end = file.size - _COUNTERS.size
                break
    if file.size == end + _COUNTERS.size:
        epoch, iteration = _COUNTERS.unpack(file.read(end, _COUNTERS.size))
        return Contents(arrays, iteration) if epoch < _MAX_EPOCH else None
    return Contents(arrays, None) if file.size == end else None


def _one_after_another(arrays: Sequence[Stored], offset: int) -> tuple[tuple[int, Stored], ...]:
    placed = []
    for stored in arrays:
        placed.append((offset, stored))
        offset += stored.nbytes
    return tuple(placed)
