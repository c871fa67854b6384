"""What is particular to TorchRec's collections. TorchRec is never imported here: a model that uses it has done so."""

from __future__ import annotations

import sys
from collections import Counter
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from torch import nn

from kvexport.dtypes import Array

_MCH_EMPTY, _MPZCH_EMPTY = 2**63 - 1, -1


class ZeroCollision(NamedTuple):
    """A table whose rows a managed-collision module deals out to raw ids."""

    table: str
    path: str  # Of the ManagedCollisionCollection.
    mapper: nn.Module

    def preprocess(self, ids: torch.Tensor) -> torch.Tensor:
        """The saved ids are those that come out of the module's `input_hash_func`."""
        jagged = sys.modules["torchrec"].JaggedTensor(ids, lengths=torch.tensor([len(ids)]))
        return self.mapper.preprocess({self.table: jagged})[self.table].values()

    def ids_of_rows(self) -> tuple[Array, int]:
        """Give each row's id, and the one that marks a free row. The names are those that an export reads."""
        state = self.mapper.state_dict()
        if (ids := state.get("_mch_sorted_raw_ids")) is not None:
            by_row = torch.empty_like(ids).scatter_(0, state["_mch_remapped_ids_mapping"], ids)
            return by_row.numpy(force=True), _MCH_EMPTY
        if (ids := state.get("_hash_zch_identities")) is not None:
            return ids.flatten().numpy(force=True).copy(), _MPZCH_EMPTY
        raise ValueError(f"the ids of {self.table!r} cannot be read from a {type(self.mapper).__name__}")


class RawIds(nn.Module):  # type: ignore[misc]
    """Takes the place of a ManagedCollisionCollection, and leaves the ids as they are."""

    def forward(self, features: Any, **_: Any) -> Any:
        return features

    def evict(self) -> dict[str, None]:
        return {}


def without_row_numbers(_: nn.Module, __: Any, output: Any) -> Any:
    """Remapped features and `need_indices` would hold raw ids where the model expects row numbers."""
    found = output[0] if isinstance(output, tuple) else output
    if isinstance(found, dict):
        found = {name: type(one)(one.values(), lengths=one.lengths()) for name, one in found.items()}
    return (found, None) if isinstance(output, tuple) else found


def check_attachable(model: nn.Module, table: ZeroCollision, *, is_loaded: bool) -> None:
    configs = model.get_submodule(table.path).embedding_configs()
    uses = Counter(name for config in configs for name in config.feature_names)
    for is_so, why in (
        (is_loaded, "its ids are in the store, so it cannot be loaded"),
        (getattr(table.mapper, "disable_fallback", False), "it has disable_fallback, which changes its bags"),
        (max(uses.values()) > 1, "tables of its collection share a feature, which TorchRec maps for only one"),
    ):
        if is_so:
            raise ValueError(f"the zero-collision table {table.table!r} cannot be attached: {why}")


def is_torchrec(module: nn.Module, file: str, *kinds: str) -> bool:
    loaded = sys.modules.get(f"torchrec.modules.{file}")
    return loaded is not None and isinstance(module, tuple(getattr(loaded, kind) for kind in kinds))


def is_managed(module: nn.Module) -> bool:
    return is_torchrec(module, "mc_embedding_modules", "BaseManagedCollisionEmbeddingCollection")


def layers_of(module: nn.Module) -> list[tuple[Any, nn.Module]]:
    """Each table's config and layer, if the module is a collection."""
    if is_torchrec(module, "embedding_modules", "EmbeddingBagCollection"):
        return [(config, module.embedding_bags[config.name]) for config in module.embedding_bag_configs()]
    if is_torchrec(module, "embedding_modules", "EmbeddingCollection"):
        return [(config, module.embeddings[config.name]) for config in module.embedding_configs()]
    return []


def zero_collision_layers(model: nn.Module) -> Iterator[tuple[nn.Module, ZeroCollision]]:
    for outer, managed in model.named_modules():
        if not is_managed(managed):
            continue
        inside = dict(managed.named_modules(prefix=outer))
        (path,) = (path for path, one in inside.items() if is_torchrec(one, "mc_modules", "ManagedCollisionCollection"))
        mappers = {
            name.rpartition(".")[2]: one
            for name, one in inside.items()
            if is_torchrec(one, "mc_modules", "ManagedCollisionModule")
        }
        for config, layer in (pair for one in inside.values() for pair in layers_of(one)):
            yield layer, ZeroCollision(config.name, path, mappers[config.name])
