"""The model at one version, and how it is loaded."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cached_property, partial
from inspect import isfunction
from typing import Any

import torch
from torch import nn

from kvexport.snapshots.info import TensorInfo
from kvexport.torch.arrays import as_tensor
from kvexport.torch.entries import listed, locate, takes_ids
from kvexport.torch.origins import address
from kvexport.torch.sources import Source
from kvexport.torch.stand_in import StandIn, table_of
from kvexport.torch.tables import Ids, Table, TableOptions, fetch_ahead
from kvexport.torch.template import Template
from kvexport.torch.watch import Proofs
from kvexport.torch.weights import Weight
from kvexport.wrappers import Names

Prefetch = Callable[..., Mapping[str, Ids]]


class Pinned:
    """The model at one `version`. Call it for a pass, or use `model` for its other methods."""

    def __init__(
        self, loader: Loader, source: Source, entries: Mapping[Weight, TensorInfo], dense: Mapping[Weight, torch.Tensor]
    ) -> None:
        self.version, self.source, self.entries, self.dense = source.version, source, entries, dense
        values = dict(dense) | {
            weight: StandIn.of(Table(source, info, weight, loader.options), dense.get(weight))
            for weight, info in entries.items()
            if weight.is_table or takes_ids(info)
        }
        self._model, self._prefetch, self._proofs = loader.template.filled(values), loader.prefetch, loader.proofs
        self._loaded = {
            address(value): weight.name for weight, value in dense.items() if _has_numeric_ids(values[weight])
        }
        self._tables = {name: table_of(value) for w, value in values.items() if w.layers for name in w.names}
        self._layers = Names({name: name for name in self._tables})

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        with torch.no_grad():
            if self._prefetch:
                wanted = self._prefetch(*args, **kwargs).items()
                fetch_ahead((self._table(name), ids if isinstance(ids, tuple) else [ids]) for name, ids in wanted)
            return self._proofs.run("", self._model, self._loaded, *args, **kwargs)

    @cached_property
    def model(self) -> nn.Module:
        return self._watched(self._model, "")

    def _watched(self, module: nn.Module, path: str) -> nn.Module:
        """Give a view of the module, whose methods and those of its parts are watched as a pass is."""
        if isinstance(module, torch.jit.ScriptModule):
            return module
        view = object.__new__(type(module))
        parts = {name: self._watched(part, f"{path}{name}.") for name, part in module.named_children()}
        vars(view).update(vars(module), _modules=vars(module)["_modules"] | parts)
        members = {**{name: getattr(type(module), name, None) for name in dir(type(module))}, **vars(module)}
        for name, member in members.items():
            is_own = isfunction(member) and not member.__module__.startswith("torch.nn.")
            if name == "forward" or (is_own and not name.startswith("_")):
                vars(view)[name] = partial(self._proofs.run, path + name, getattr(module, name), self._loaded)
        return view

    def _table(self, layer: str) -> Table | None:
        if (name := self._layers.get(f"{layer}.weight".lstrip("."))) is None:
            layers = [name.removesuffix(".weight") for name in self._tables]
            raise ValueError(f"prefetch gave {layer!r}, which is not one of {listed(layers)}")
        return self._tables[name]


@dataclass
class Loader:
    template: Template
    options: TableOptions
    prefetch: Prefetch | None
    prefix: str | None

    def __post_init__(self) -> None:
        self.proofs = Proofs(self.template.addresses)

    def load(self, source: Source, old: Pinned | None) -> Pinned:
        """Only the weights that differ from those of the `old` version are read."""
        if old and old.source == source:
            return old
        entries = {weight: infos[0] for weight, infos in locate(self.template.weights, source, self.prefix).items()}
        dense, changed = {}, {}
        for weight, info in entries.items():
            if old and takes_ids(info) != takes_ids(old.entries[weight]):
                raise ValueError(
                    f"{info.name!r} takes {'ids' if takes_ids(info) else 'row numbers'} in version "
                    f"{source.version}, unlike in version {old.version}; if its callers know that, attach again"
                )
            if weight.is_table:
                continue
            if old and old.entries[weight] == info:
                dense[weight] = old.dense[weight]
            else:
                changed[weight] = info.name
        arrays = source.load(list(changed.values()))
        for weight, name in changed.items():
            tensor = as_tensor(arrays[name], weight.tensor.dtype, self.options.device)
            dense[weight] = nn.Parameter(tensor, False) if isinstance(weight.tensor, nn.Parameter) else tensor
        return Pinned(self, source, entries, dense)


def _has_numeric_ids(value: torch.Tensor) -> bool:
    table = table_of(value)
    return table is not None and not table.takes_strings
