"""Where each integer of a pass came from. Two features may be columns of one tensor, so this goes by element."""

from __future__ import annotations

import gc
from collections.abc import Iterable, Iterator, Mapping, Sequence
from logging import Logger
from types import BuiltinFunctionType, FunctionType, ModuleType
from typing import Any

import numpy as np
import torch
from torch.overrides import wrap_torch_function

from kvexport.dtypes import Array

# The origins of what the model came up with itself. The last is made in Python, after integers have gone there.
CONSTANT, COUNTED, REMADE = range(3)
_FIRST_MIX = 1 << 62  # No address is this high.
_SHARED_BY_ALL = (type, ModuleType, FunctionType, BuiltinFunctionType, Logger)

aten = torch.ops.aten
_FILLS = {
    *(aten.zeros, aten.zeros_like, aten.new_zeros, aten.zero_, aten.ones, aten.ones_like, aten.new_ones),
    *(aten.full, aten.full_like, aten.new_full, aten.scalar_tensor),
}
_EMPTIES = {aten.empty, aten.empty_like, aten.empty_strided, aten.new_empty, aten.new_empty_strided}
_COUNTS = {aten.argmax, aten.argmin, aten.topk, aten.nonzero, aten.searchsorted, aten.bincount}
_COPIES = {aten.to, aten._to_copy, aten.clone, aten.copy_}
_PICKS = {aten.sort, aten._unique2, aten.unique_consecutive}
_MOVED_ARGUMENTS = {
    **dict.fromkeys([aten.cat, aten.stack, aten.repeat, aten.flip, aten.roll, aten._unsafe_view], (0,)),
    **dict.fromkeys([aten.index, aten.index_select, aten.gather, aten.take, aten.masked_select], (0,)),
    **dict.fromkeys([aten.constant_pad_nd, aten.masked_fill, aten.masked_fill_], (0, 2)),
    **dict.fromkeys([aten.index_put, aten.index_put_, aten.masked_scatter, aten.masked_scatter_], (0, 2)),
    **dict.fromkeys([aten.scatter, aten.scatter_, aten.index_copy, aten.index_copy_], (0, 3)),
    aten.where: (1, 2),
}


class Origins:
    """An element's origin is the address of the one that it was copied or computed from, or else its own.

    One that is computed from several has a **mix** as its origin. Integers that leave for Python are known by their
    values when they come back.
    """

    def __init__(self, model: Any, arguments: Any) -> None:
        given = list(reachable(arguments, set()))
        self._given = _addresses(given)
        self._held = _addresses(reachable(model, set())) - self._given
        numbers = [np.ravel(one) for one in given if isinstance(one, int | float | np.generic | np.ndarray)]
        self._given_values = np.concatenate([np.zeros(0), *(one for one in numbers if one.dtype.kind in "iuf")])
        self._derived: dict[int, Array] = {}  # For each element of a storage, by that storage's address.
        self._kept: list[torch.Tensor] = []  # So that no address is used again.
        self._mixes: list[tuple[Array, Array, bool]] = []  # Each with a part, and whether that is its main one.
        self._next_mix = _FIRST_MIX
        self._left_values = self._left_origins = np.zeros(0, np.int64)
        self._made_in_python: set[int] = set()

    def of(self, tensor: torch.Tensor) -> Array:
        self._kept.append(tensor)
        start, places = address(tensor), _places(tensor)
        if start in self._derived:
            return np.asarray(self._storage(tensor)[places])
        if tensor.dtype is torch.bool or start in self._held:
            return np.full(places.shape, COUNTED if tensor.dtype is torch.bool else CONSTANT)
        return np.asarray(start + places * tensor.itemsize)

    def sources(self, origins: Array, *, main: bool = False) -> Array:
        """These with all that went into them, or only the `main` parts: of an id times a mask, that is the id."""
        found = np.union1d(origins, self._left_origins if (origins == REMADE).any() else origins)
        for mixes, parts, is_main in reversed(self._mixes) if (found >= _FIRST_MIX).any() else ():
            if (is_main or not main) and len(parts := parts[np.isin(mixes, found)]):
                found = np.union1d(found, np.append(parts, self._left_origins if (parts == REMADE).any() else parts))
        return np.asarray(found[found > REMADE])

    def leave(self, tensor: torch.Tensor) -> None:
        """Its values go to Python."""
        if self._is_followed(tensor):
            origins, values = self.of(tensor), values_of(tensor.long())
            self._left_values = np.append(self._left_values, values[origins > REMADE])
            self._left_origins = np.append(self._left_origins, origins[origins > REMADE])

    def of_index(self, indexed: torch.Tensor, index: int) -> Array:
        """A plain integer counts only in one of the model's tensors, since others are cut up by position."""
        return np.asarray(self._left_origins[(self._left_values == index) & (address(indexed) in self._held)])

    def follow(self, operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        kind = operation.overloadpacket
        if kind is aten.sort:
            self._set(result[1], np.array(COUNTED))
        result = result[1] if kind is aten.topk else result[0] if kind in _PICKS else result
        if not (isinstance(result, torch.Tensor) and address(result) and result.numel()) or result.dtype is torch.bool:
            return
        moved = [at for at in _MOVED_ARGUMENTS.get(kind, ()) if at < len(args)]
        operands = list(tensors_in([args[at] for at in moved] or ([args[1]] if kind is aten.copy_ else args)))
        followed = list(filter(self._is_followed, operands))
        if kind is aten.lift_fresh and address(result) not in self._given:
            self._made_in_python.add(address(result))
            self._kept.append(result)
        if not is_integers(result) and not (
            followed and all(map(self._is_followed, filter(torch.Tensor.dim, operands)))
        ):
            return
        is_remade = kind is aten.lift_fresh or (kind in _COPIES and not followed)
        if is_remade and address(operands[0]) in self._made_in_python:
            self._set_by_value(result, REMADE if len(self._left_origins) else CONSTANT)
        elif kind in _COPIES:
            self._set(result, self.of(operands[0]))
        elif kind in _PICKS and is_integers(result):
            values, firsts = np.unique(values_of(args[0]), return_index=True)
            self._set(result, self.of(args[0]).ravel()[firsts[np.searchsorted(values, values_of(result))]])
        elif moved:
            stand_ins = [self._as_origins(one) if at in moved else one for at, one in enumerate(args)]
            self._set(result, values_of(kind(*stand_ins, **{k: v for k, v in kwargs.items() if k != "out"})))
        elif torch.Tag.pointwise in operation.tags:
            self._follow_arithmetic(followed, result)
        elif is_integers(result) and operation.namespace == "aten" and not _keeps_origins(operation):
            self._follow_other(kind, operands, result)

    def _follow_arithmetic(self, operands: list[torch.Tensor], result: torch.Tensor) -> None:
        parts = [np.broadcast_to(self.of(one), result.shape) for one in operands]
        origins = np.array(np.maximum.reduce(parts) if parts else COUNTED)
        if (is_mixed := np.asarray(sum(part >= REMADE for part in parts) > 1)).any():
            sizes = [
                float(one.abs().max()) if (part >= REMADE).any() else -1
                for one, part in zip(operands, parts, strict=True)
            ]
            origins[is_mixed] = mixes = self._new_mixes(int(is_mixed.sum()))
            self._mixes += [(mixes, part[is_mixed], at == np.argmax(sizes)) for at, part in enumerate(parts)]
        self._set(result, origins)
        if (origins == CONSTANT).all():  # Such as ones, times an id that was given as a number.
            self._set_by_value(result, CONSTANT)

    def _follow_other(self, kind: Any, operands: list[torch.Tensor], result: torch.Tensor) -> None:
        followed = list(filter(self._is_followed, operands))
        if kind in _FILLS or (kind is aten.fill_ and len(operands) == 1):
            self._set_by_value(result, CONSTANT)
        elif not all(map(address, operands)):  # There is no telling what a sparse or nested tensor holds.
            return
        elif kind in _COUNTS or not followed:
            self._set(result, np.array(COUNTED))
        elif result.ndim or kind is aten.fill_:  # Any part may have gone into any. A total is no longer an id.
            parts = np.unique(np.concatenate([self.of(one).ravel() for one in followed]))
            mix = self._new_mixes(1)
            self._mixes.append((mix.repeat(len(parts)), parts, False))
            self._set(result, np.array(mix[0] if (parts >= REMADE).any() else parts.max(initial=CONSTANT)))

    def _set_by_value(self, tensor: torch.Tensor, otherwise: int) -> None:
        values = values_of(tensor.long())
        distinct, which = np.unique(values, return_inverse=True)
        mixes, has_left = self._new_mixes(len(distinct)), np.isin(self._left_values, distinct)
        self._mixes.append(
            (mixes[distinct.searchsorted(self._left_values[has_left])], self._left_origins[has_left], True)
        )
        is_known = np.isin(distinct, self._left_values) | np.isin(distinct, self._given_values)
        is_unreadable = not (self._given or len(self._given_values))  # Then the ids came in some other form.
        self._set(tensor, np.where(is_known | is_unreadable, mixes, otherwise)[which].reshape(values.shape))

    def _as_origins(self, argument: Any) -> Any:
        if isinstance(argument, list | tuple):
            return list(map(self._as_origins, argument))
        return torch.tensor(self.of(argument), device=argument.device) if torch.is_tensor(argument) else CONSTANT

    def _is_followed(self, tensor: torch.Tensor) -> bool:
        """Floats are while they may be ids, which ends when they meet a weight."""
        start = address(tensor)
        may_be_ids = start and tensor.dtype is not torch.bool and (start in self._derived or start in self._given)
        return is_integers(tensor) or bool(may_be_ids)

    def _new_mixes(self, count: int) -> Array:
        self._next_mix += count
        return np.arange(self._next_mix - count, self._next_mix)

    def _set(self, tensor: torch.Tensor, origins: Array) -> None:
        self._kept.append(tensor)
        self._storage(tensor)[_places(tensor)] = origins

    def _storage(self, tensor: torch.Tensor) -> Array:
        """NumPy can give two storages of different sizes one address."""
        start, size = address(tensor), tensor.untyped_storage().nbytes() // tensor.itemsize
        if len(known := self._derived.get(start, np.zeros(0, np.int64))) < size:
            own = start + np.arange(len(known), size) * tensor.itemsize
            self._derived[start] = np.append(known, np.full_like(own, CONSTANT) if start in self._held else own)
        return self._derived.get(start, known)


def address(tensor: torch.Tensor) -> int:
    """That of its storage, or 0 if it has none."""
    return int(tensor.untyped_storage().data_ptr()) if tensor.layout is torch.strided and not tensor.is_nested else 0


def is_integers(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64) and bool(address(value))


@wrap_torch_function(lambda tensor: [tensor])  # type: ignore[untyped-decorator]
def values_of(tensor: torch.Tensor) -> Array:
    """A watch sees this function instead of `numpy`, so it does not take it for the model's doing."""
    values: Array = tensor.numpy(force=True)
    return values


def reachable(value: Any, seen: set[int]) -> Iterator[Any]:
    """Give all that a deep copy would meet, but for what is inside tensors. `seen` has the ids of what to pass over."""
    waiting = [value]
    while waiting:
        if isinstance(value := waiting.pop(), _SHARED_BY_ALL) or id(value) in seen:
            continue
        if not isinstance(value, str | bytes | int | float):
            seen.add(id(value))
        yield value
        if isinstance(value, np.ndarray):
            waiting += value.ravel().tolist() if value.dtype.hasobject else []
        elif not isinstance(value, torch.Tensor):
            waiting += gc.get_referents(value)


def tensors_in(arguments: Iterable[Any]) -> Iterator[torch.Tensor]:
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from tensors_in(argument)


def _addresses(values: Iterable[Any]) -> set[int]:
    """A subclass, such as a stand-in or a nested tensor, may have no storage of its own."""
    return {address(one) for one in values if type(one) in (torch.Tensor, torch.nn.Parameter)}


def _keeps_origins(operation: Any) -> bool:
    """A view shares its storage, and an empty tensor is filled by something else."""
    return bool(operation.is_view or torch.Tag.inplace_view in operation.tags or operation.overloadpacket in _EMPTIES)


def _places(tensor: torch.Tensor) -> Array:
    """Where in its storage each element is."""
    steps = (axis * stride for axis, stride in zip(np.indices(tensor.shape, sparse=True), tensor.stride(), strict=True))
    return np.asarray(sum(steps, tensor.storage_offset()))
