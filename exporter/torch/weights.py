"""A model's weights: all that its state_dict holds."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from fnmatch import fnmatchcase
from typing import TypeVar

import torch
from torch import nn

from kvexport.torch.torchrec import ZeroCollision, zero_collision_layers
from kvexport.wrappers import unwrapped

Value = TypeVar("Value")


@dataclass(eq=False)
class Weight:
    tensor: torch.Tensor
    names: list[str] = field(default_factory=list)  # A tied weight has several.
    layers: list[nn.Module] = field(default_factory=list)  # The embedding layers whose table it is.
    is_table: bool = False  # Nothing but embedding layers holds it.
    zero_collision: ZeroCollision | None = None

    @property
    def name(self) -> str:
        return self.names[0]

    @property
    def padding_row(self) -> int | None:
        return next((layer.padding_idx for layer in self.layers if layer.padding_idx is not None), None)


def weights_of(model: nn.Module) -> list[Weight]:
    """Those of managed-collision modules are left out, since a version has key maps in their place."""
    zero_collision = dict(zero_collision_layers(model))
    mappers = tuple({unwrapped(f"{table.path}.") for table in zero_collision.values()})
    weights: dict[int, Weight] = {}
    for name, value in model.state_dict(keep_vars=True).items():
        if unwrapped(name).startswith(mappers):
            continue
        if not isinstance(value, torch.Tensor):
            raise ValueError(
                f"the state_dict has a {type(value).__name__} as {name!r}, but a store holds only tensors; "
                "keep that state in a buffer, and use the model as it is before any quantising"
            )
        if nn.parameter.is_lazy(value):
            raise ValueError(f"{name!r} belongs to a lazy layer and has no shape yet; give the layer its sizes")
        weights.setdefault(id(value), Weight(value)).names.append(name)
    used_whole = set()
    for module in model.modules():
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False)):
            if not (isinstance(module, nn.Embedding | nn.EmbeddingBag) and tensor is module.weight):
                used_whole.add(id(tensor))
            elif weight := weights.get(id(tensor)):
                weight.layers.append(module)
                weight.zero_collision = weight.zero_collision or zero_collision.get(module)
    for key, weight in weights.items():
        weight.is_table = bool(weight.layers) and key not in used_whole
    return list(weights.values())


def by_table(tables: Sequence[Weight], option: str, given: Mapping[str, Value]) -> dict[Weight, Value]:
    """An option names a table by its layer or weight. A name wins over a glob, and a long glob over a short."""
    values: dict[Weight, Value] = {}
    for pattern in sorted(given, key=lambda pattern: ("*" not in pattern, len(pattern))):
        globs = (unwrapped(pattern), unwrapped(f"{pattern}.weight"))
        chosen = [
            weight
            for weight in tables
            if any(fnmatchcase(unwrapped(name), glob) for name in weight.names for glob in globs)
        ]
        if not chosen:
            raise ValueError(f"{option} has {pattern!r}, which matches no embedding layer of the model")
        values |= dict.fromkeys(chosen, given[pattern])
    return values
