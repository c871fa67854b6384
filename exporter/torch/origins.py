"""Where each integer of a pass came from. Two features may be columns of one tensor, so this goes by element."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch

from kvexport.dtypes import Array

COUNTED = -1  # The origin of a position that the model itself counted out.

aten = torch.ops.aten
_COUNTS = {aten.arange, aten.argmax, aten.argmin, aten.topk, aten.multinomial}
_COPIES = {aten.to, aten._to_copy, aten.clone, aten.copy_}
_PICKS = {aten.sort, aten._unique2, aten.unique_consecutive}
_MOVES = {
    *(aten.cat, aten.stack, aten.repeat, aten.flip, aten.roll, aten.constant_pad_nd, aten._unsafe_view),
    *(aten.index, aten.index_select, aten.gather, aten.masked_select),
}


class Origins:
    """An element's origin is the address of the one that it was copied or computed from, or else its own."""

    def __init__(self) -> None:
        self._derived: dict[int, Array] = {}  # For each element of a storage, by that storage's address.
        self._kept: list[torch.Tensor] = []  # So that no address is used again.

    def of(self, tensor: torch.Tensor) -> Array:
        self._kept.append(tensor)
        start, places = address(tensor), _places(tensor)
        return np.asarray(self._derived[start][places] if start in self._derived else start + places * tensor.itemsize)

    def follow(self, operation: Any, args: Sequence[Any], kwargs: Mapping[str, Any], result: Any) -> None:
        """A view needs nothing, as it shares its storage."""
        kind = operation.overloadpacket
        if kind is aten.sort:
            self._set(result[1], np.array(COUNTED))
        result = result[1] if kind is aten.topk else result[0] if kind in _PICKS else result
        is_copy = kind in _COPIES and is_integers(args[kind is aten.copy_]) and address(result)
        if not (is_integers(result) or is_copy) or not result.numel():
            return
        if kind in _COUNTS:
            self._set(result, np.array(COUNTED))
        elif kind in _COPIES:
            self._set(result, self.of(args[kind is aten.copy_]))
        elif kind in _PICKS:
            values, firsts = np.unique(args[0].numpy(force=True), return_index=True)
            self._set(result, self.of(args[0]).ravel()[firsts[np.searchsorted(values, result.numpy(force=True))]])
        elif kind in _MOVES:
            moved = [torch.from_numpy(self.of(one)).to(result.device) for one in tensors_in(args[:1])]
            first = moved if isinstance(args[0], list | tuple) else moved[0]
            if "out" not in kwargs:
                self._set(result, operation(first, *args[1:], **kwargs).numpy(force=True))
        elif torch.Tag.pointwise in operation.tags and (operands := list(filter(is_integers, args))):
            self._set(result, self.of(max(operands, key=lambda operand: (operand.numel(), operand.ndim))))

    def _set(self, tensor: torch.Tensor, origins: Array) -> None:
        self._kept.append(tensor)
        if (start := address(tensor)) not in self._derived:
            self._derived[start] = np.arange(start, start + tensor.untyped_storage().nbytes(), tensor.itemsize)
        self._derived[start][_places(tensor)] = origins


def address(tensor: torch.Tensor) -> int:
    """That of its storage, or 0 if it has none."""
    return int(tensor.untyped_storage().data_ptr()) if tensor.layout is torch.strided else 0


def is_integers(value: Any) -> bool:
    return isinstance(value, torch.Tensor) and value.dtype in (torch.int32, torch.int64) and bool(address(value))


def tensors_in(arguments: Iterable[Any]) -> Iterator[torch.Tensor]:
    for argument in arguments:
        if isinstance(argument, torch.Tensor):
            yield argument
        elif isinstance(argument, list | tuple):
            yield from tensors_in(argument)


def _places(tensor: torch.Tensor) -> Array:
    """Where in its storage each element is."""
    steps = (axis * stride for axis, stride in zip(np.indices(tensor.shape, sparse=True), tensor.stride(), strict=True))
    return np.asarray(sum(steps, tensor.storage_offset()))
