"""What stands in for a table's weight. The layer's own code runs, and PyTorch hands its lookups to the stand-in."""

from __future__ import annotations

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch.nn import functional

from kvexport.torch.tables import Table

aten = torch.ops.aten
_PROPERTIES = ("shape", "dtype", "device", "ndim", "layout", "requires_grad", "is_cuda", "is_meta", "is_sparse")
_METHODS = ("size", "dim", "numel", "is_floating_point", "__len__", "new_zeros", "new_ones", "new_full", "new_tensor")
_NEED_NO_VALUES = {
    *(getattr(torch.Tensor, name).__get__ for name in _PROPERTIES),
    *(getattr(torch.Tensor, name) for name in _METHODS),
}


class StandIn(torch.Tensor):  # type: ignore[misc]
    """It has a table's shape and dtype, and takes the room of one number, which no operation can read."""

    table: Table
    filler: torch.Tensor
    whole: torch.Tensor | None  # A loaded matrix that has ids. Its lookups still go to the store, which knows them.

    @staticmethod
    def of(table: Table, whole: torch.Tensor | None = None) -> StandIn:
        filler = torch.zeros((), dtype=table.dtype, device=table.device).expand(table.weight.tensor.shape)
        stand_in = StandIn(filler)
        stand_in.table, stand_in.filler, stand_in.whole = table, filler, whole
        return stand_in

    def __repr__(self) -> str:
        return f"<the table {self.table.name!r} of version {self.table.source.version}>"

    @classmethod
    def __torch_function__(
        cls, function: Callable[..., Any], types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        if function is functional.embedding and _looks_up(args[1], args[0]):
            return args[1].table.embedding(args[0], **kwargs)
        if function is functional.embedding_bag and _looks_up(args[1], args[0]):
            rows, places, padding = args[1].table.bags(args[0], kwargs.get("padding_idx"))
            return function(places, rows, **kwargs | {"padding_idx": padding})
        is_indexed = function is torch.Tensor.__getitem__ and getattr(args[1], "dtype", 0) in (torch.int32, torch.int64)
        if is_indexed and _looks_up(args[0], args[1]):
            return args[0].table.embedding(args[1])
        if function in _NEED_NO_VALUES:
            return function(args[0].filler, *args[1:], **kwargs)
        return function(*_with_values(args), **_with_values(kwargs))

    @classmethod
    def __torch_dispatch__(
        cls, operation: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        """What gets past `__torch_function__` ends here, such as the lookups of jagged ids or of TorchScript."""
        kind = operation.overloadpacket
        if kind is aten.embedding and _looks_up(args[0], args[1]):
            return NotImplemented if args[1].is_nested else args[0].table.embedding(args[1])
        if kind in (aten.embedding_bag, aten._embedding_bag_forward_only) and _looks_up(args[0], args[1]):
            padding_idx = args[8] if len(args) > 8 and args[8] != -1 else None
            rows, places, padding = args[0].table.bags(args[1], padding_idx)
            return operation(rows, places, *args[2:8], *([] if padding is None else [padding]))
        return operation(*_with_values(args), **_with_values(kwargs or {}))


def table_of(weight: torch.Tensor) -> Table | None:
    return weight.table if isinstance(weight, StandIn) else None


def _looks_up(weight: Any, ids: Any) -> bool:
    """A tensor cannot hold string ids, so for a loaded matrix of tokens it holds row numbers."""
    if not isinstance(weight, StandIn):
        return False
    return weight.whole is None or not (weight.table.takes_strings and isinstance(ids, torch.Tensor))


def _with_values(given: Any) -> Any:
    if type(given) in (list, tuple):
        return type(given)(map(_with_values, given))
    if isinstance(given, Mapping):
        return {name: _with_values(value) for name, value in given.items()}
    if isinstance(given, StandIn) and given.whole is None:
        name = given.table.weight.name
        raise TypeError(
            f"the model uses all of {name!r}, a table that stays in the store, and not only rows of it; "
            f"attach it with load=[{name!r}]"
        )
    return given.whole if isinstance(given, StandIn) else given
