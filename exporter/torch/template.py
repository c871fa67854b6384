"""The model without its weights, from which a copy is made for each version."""

from __future__ import annotations

from collections.abc import Collection, Iterator, Mapping, Sequence
from copy import copy, deepcopy
from inspect import getclosurevars, isfunction
from typing import Any

import numpy as np
import torch
from torch import nn

from kvexport.torch.entries import listed
from kvexport.torch.origins import address, reachable
from kvexport.torch.stand_in import StandIn, table_of
from kvexport.torch.tables import fetch_ahead
from kvexport.torch.torchrec import RawIds, check_attachable, is_managed, layers_of, without_row_numbers
from kvexport.torch.watch import keep_fast_paths
from kvexport.torch.weights import Weight, by_table, weights_of

_PLAIN = (str, bytes, int, float, type(None), np.generic)
_MAX_COPIED_VALUES = 1000  # A vocabulary may be far too large to copy each second.


class Template:
    """The user's model is left as it is. `addresses` names its tensors that no pass may use."""

    def __init__(self, model: nn.Module, load: Sequence[str], device: torch.device) -> None:
        _check_copyable(model)
        tensors = _tensors(model)
        self._kept = {path: tensor for path, tensor in tensors.values() if tensor.grad_fn is not None}
        self._kept |= {weight.name: weight.tensor.detach() for weight in weights_of(model)}
        self.addresses = {address(tensor): name for name, tensor in self._kept.items() if address(tensor)}
        self._shared = {id(value): value for _, value in _attributes(model) if _is_large_and_plain(value)}
        self._model = _uncompiled(
            deepcopy(model, self._shared | {key: one for key, (_, one) in tensors.items()})
        ).eval()
        self.weights = weights_of(self._model)
        self.tables = [weight for weight in self.weights if weight.layers]
        for weight in by_table(self.tables, "load", dict.fromkeys([load] if isinstance(load, str) else load)):
            weight.is_table = False
        self._prepare_torchrec()
        keep_fast_paths(self._model)

        in_use = _tensors(self._model, left_out=[*self._shared, *(id(weight.tensor) for weight in self.weights)])
        if valueless := sorted({path for path, tensor in in_use.values() if tensor.is_meta}):
            raise ValueError(
                f"no state_dict has {listed(valueless)}, which the meta device left without values; "
                "make such tensors with device='cpu', or set them before attach"
            )
        unsaved = {key: tensor for key, (_, tensor) in in_use.items()}
        # A view of a weight is not copied, so that a pass which uses it is found out.
        self._shared |= {key: tensor for key, tensor in unsaved.items() if address(tensor) in self.addresses}
        self._unsaved = {key: tensor for key, tensor in unsaved.items() if key not in self._shared}
        self._device, self._no_state = device, self._model.state_dict(keep_vars=True)
        self._no_state.clear()  # It still has the modules' versions, which loading asks for.

    def filled(self, values: Mapping[Weight, torch.Tensor]) -> nn.Module:
        """Give a copy with these weights. They are loaded too, for modules that keep state in a way of their own."""
        unsaved = {key: tensor.detach().to(self._device, copy=True) for key, tensor in self._unsaved.items()}
        model = deepcopy(self._model, self._shared | unsaved | {id(w.tensor): value for w, value in values.items()})
        state = copy(self._no_state)
        state.update({name: value for w, value in values.items() if not table_of(value) for name in w.names})
        left_over = model.load_state_dict(state, strict=False, assign=True).unexpected_keys
        held = set(map(id, (*model.parameters(), *model.buffers())))
        left_over += [w.name for w, value in values.items() if isinstance(value, StandIn) and id(value) not in held]
        if left_over:
            raise ValueError(f"a copy of the model does not take {listed(left_over)}; attach the plain model")
        return model

    def _prepare_torchrec(self) -> None:
        for weight in self.weights:
            if table := weight.zero_collision:
                check_attachable(self._model, table, is_loaded=not weight.is_table)
                # Copying replaces each managed-collision collection, since the key maps do its work.
                self._shared[id(self._model.get_submodule(table.path))] = RawIds()
        for module in self._model.modules():
            if layers_of(module):
                module.register_forward_pre_hook(_fetch_collection, with_kwargs=True)
            elif is_managed(module):
                module.register_forward_hook(without_row_numbers)


def _check_copyable(model: nn.Module) -> None:
    """Watching a pass would not show a frozen module's constants, nor a closure in a branch that it does not take."""
    for path, module in model.named_modules():
        if isinstance(module, torch.jit.ScriptModule) and not hasattr(module, "training"):
            raise ValueError(f"{path or 'the model'!r} is frozen, so it would use no version; attach the plain model")
    weights = set(map(id, model.parameters()))
    for path, value in _attributes(model):
        captured = getclosurevars(value).nonlocals.values() if isfunction(value) else ()
        held = (part for one in captured for part in (one.parameters() if isinstance(one, nn.Module) else [one]))
        if not weights.isdisjoint(map(id, held)):
            raise ValueError(f"{path!r} is a closure over the model, so it would use no version; make it a method")


def _uncompiled(module: nn.Module) -> nn.Module:
    """torch.compile cannot trace a lookup, so it is taken off the parts that hold tables."""
    if not any(isinstance(part, nn.Embedding | nn.EmbeddingBag) for part in module.modules()):
        return module
    children = dict(module.named_children())
    if "_orig_mod" in children:
        return _uncompiled(children["_orig_mod"])
    for name, child in children.items():
        module.add_module(name, _uncompiled(child))
    return module


def _fetch_collection(collection: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
    features: Any = args[0] if args else kwargs.get("features")
    if hasattr(features, "length_per_key"):  # A subclass may take something other than a KeyedJaggedTensor.
        jagged = features.to_dict()
        fetch_ahead(
            (table_of(layer.weight), [jagged[name].values() for name in config.feature_names if name in jagged])
            for config, layer in layers_of(collection)
        )


def _attributes(module: nn.Module, left_out: Collection[int] = (), path: str = "") -> Iterator[tuple[str, Any]]:
    """Give what the module and those inside it hold, besides what every module has."""
    standard = vars(nn.Module())
    own = [*module.named_parameters(recurse=False), *module.named_buffers(recurse=False), *vars(module).items()]
    yield from ((path + name, value) for name, value in own if name not in standard)
    for name, child in module.named_children():
        if id(child) not in left_out:
            yield from _attributes(child, left_out, f"{path}{name}.")


def _tensors(model: nn.Module, left_out: Collection[int] = ()) -> dict[int, tuple[str, torch.Tensor]]:
    """Give every tensor that a deep copy would meet, by its id, with the attribute that leads to it."""
    seen, tensors = {*left_out, *map(id, model.modules())}, dict[int, tuple[str, torch.Tensor]]()
    for path, attribute in _attributes(model, left_out):
        tensors |= {id(one): (path, one) for one in reachable(attribute, seen) if isinstance(one, torch.Tensor)}
    return tensors


def _is_large_and_plain(value: Any) -> bool:
    sizes = list(_sizes(value))
    return all(sizes) and sum(sizes) > _MAX_COPIED_VALUES


def _sizes(value: Any) -> Iterator[int]:
    """Give the number of values in each of its leaves, or 0 for one that is not plain."""
    if isinstance(value, dict | list | tuple | set):
        for item in value.values() if isinstance(value, dict) else value:
            yield from _sizes(item)
    else:
        yield value.size if isinstance(value, np.ndarray) else isinstance(value, _PLAIN)
