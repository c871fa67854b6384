"""The proof that a copy of the model computes with its version: the first pass of each kind is watched, op by op."""

from __future__ import annotations

import threading
from collections.abc import Callable, Hashable, Mapping, Sequence
from contextvars import ContextVar
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import nn
from torch.overrides import TorchFunctionMode, wrap_torch_function
from torch.utils._python_dispatch import TorchDispatchMode

from kvexport.dtypes import Array
from kvexport.torch.origins import CONSTANT, COUNTED, REMADE, Origins, address, is_integers, tensors_in, values_of

MAX_KINDS = 1024  # Beyond it they are forgotten, and watched again.

aten = torch.ops.aten
_INDEX_ARGUMENT = {
    **dict.fromkeys([aten.embedding, aten._embedding_bag, aten._embedding_bag_forward_only], 1),
    **dict.fromkeys([aten.index, aten.index_put, aten.index_put_, aten.take], 1),
    **dict.fromkeys([aten.index_select, aten.gather, aten.index_fill, aten.index_fill_], 2),
    **dict.fromkeys([aten.index_add, aten.index_add_, aten.index_copy, aten.index_copy_], 2),
    **dict.fromkeys([aten.scatter, aten.scatter_, aten.scatter_add, aten.scatter_add_], 2),
    **dict.fromkeys([aten.scatter_reduce, aten.scatter_reduce_], 2),
}
_EXITS = (torch.Tensor.tolist, torch.Tensor.numpy, torch.Tensor.__array__)
_ONE_AT_A_TIME = threading.RLock()  # The compiler's stance is one for all threads.

watched: ContextVar[Watch | None] = ContextVar("watched", default=None)


class Proofs:
    """The kinds of pass that have been watched and found right. They hold for every version."""

    def __init__(self, template: Mapping[int, str]) -> None:
        self._template = template
        self._kinds: set[Hashable] = set()

    def run(
        self, name: str, method: Callable[..., Any], loaded: Mapping[int, str], /, *args: Any, **kwargs: Any
    ) -> Any:
        kind = name, _kind_of(args), _kind_of(kwargs)
        if kind in self._kinds:
            return method(*args, **kwargs)
        origins = Origins(method, (args, kwargs))
        watch = Watch(self._template, loaded, origins)
        outer = watched.set(watch)
        try:
            with _ONE_AT_A_TIME, torch.compiler.set_stance("force_eager"), watch, _Exits(origins):
                result = method(*args, **kwargs)
        finally:
            watched.reset(outer)
            watch.judge()  # It also explains a pass that failed, or one whose code caught the error.
        self._kinds = {kind} | (self._kinds if len(self._kinds) < MAX_KINDS else set())
        return result


class Watch(TorchDispatchMode):  # type: ignore[misc]
    """One pass. `template` names the template's tensors by address, and `loaded` the loaded matrices that have ids."""

    supports_higher_order_operators = True

    def __init__(self, template: Mapping[int, str], loaded: Mapping[int, str], origins: Origins) -> None:
        super().__init__()
        self._template, self._loaded, self._origins = template, dict(loaded), origins
        self._kept: list[torch.Tensor] = []  # So that their addresses stay theirs.
        self._fault: str | None = None
        self._ids: list[tuple[str, Array, int | None]] = []
        self._row_numbers: list[tuple[str, Array]] = []
        self._comparisons: list[tuple[Any, Array]] = []

    def saw_ids(self, table: str, ids: torch.Tensor, padding_row: int | None, padding_id: object) -> None:
        """The row is what padded them in training, and the id what does now."""
        origins, values = self._origins.of(ids), values_of(ids)
        self._ids.append((table, origins, None if padding_id == padding_row else padding_row))
        if len(constants := values[np.isin(origins, (CONSTANT, REMADE)) & (values != padding_id)]):
            self._refuse(
                f"{table!r} takes ids, but the pass gives it the constant {constants[0]}, which in training was a row "
                "number; pass the id in or, if it pads, give the layer that padding_idx"
            )

    def saw_row_numbers(self, table: str, numbers: torch.Tensor) -> None:
        self._row_numbers.append((repr(table), self._origins.of(numbers)))

    def __torch_dispatch__(
        self, operation: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        kwargs = kwargs or {}
        tensors = list(tensors_in([*args, *kwargs.values()]))
        if any(type(one).__torch_dispatch__ is not torch.Tensor.__torch_dispatch__ for one in tensors):
            return NotImplemented  # A stand-in or a nested tensor goes first, and what it does then comes here.
        for tensor in tensors:
            if tensor.is_meta or address(tensor) in self._template:
                name = repr(self._template[address(tensor)]) if address(tensor) in self._template else "a weight"
                self._refuse(
                    f"the pass uses {name} of the model that was given to attach, and not the version's. A copy of the "
                    "model still reaches it, as through a compiled method, a closure, a global or a fused collection; "
                    "attach the plain model, with torch.compile only around whole modules"
                )
        if not hasattr(operation, "overloadpacket"):  # Such as torch.cond, which takes functions.
            return operation(*(partial(self._inside, one) if callable(one) else one for one in args), **kwargs)
        if any(map(is_integers, tensors)):
            # Under inference_mode, composite operations arrive whole.
            if (result := self._inside(operation.decompose, *args, **kwargs)) is not NotImplemented:
                return result
            self._note_integers(operation.overloadpacket, args)
        if operation.overloadpacket is aten._local_scalar_dense:
            self._origins.leave(args[0])
        elif operation.overloadpacket is aten.select:
            self._saw_index(args[0], self._origins.of_index(args[0], args[2]))
        result = operation(*args, **kwargs)
        self._origins.follow(operation, args, kwargs, result)
        self._follow_loaded(tensors, result)
        return result

    def judge(self) -> None:
        if self._fault:
            raise ValueError(self._fault)
        sources = self._origins.sources
        row_numbers = [(other, sources(numbers)) for other, numbers in self._row_numbers]
        for table, origins, former_padding in self._ids:
            if (origins == COUNTED).any():
                raise ValueError(
                    f"{table!r} takes ids, but the pass gives it positions that it counted itself, as with arange or "
                    f"topk; pass the ids in, or use the whole weight with load=[{table!r}]"
                )
            ids = sources(origins, main=True)
            for other, numbers in row_numbers:
                if np.isin(numbers, ids).any():
                    raise ValueError(
                        f"the raw ids of {table!r} also index {other}, which takes row numbers; "
                        "export that as an embedding table with the same keys"
                    )
            masks = (sources(compared, main=True) for value, compared in self._comparisons if value == former_padding)
            if any(np.isin(compared, ids).any() for compared in masks):
                raise ValueError(
                    f"the pass compares the ids of {table!r} with {former_padding}, which no longer pads them; "
                    "make its mask from the id that you gave as padding"
                )

    def _inside(self, function: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        with self:
            return function(*args, **kwargs)

    def _follow_loaded(self, operands: Sequence[torch.Tensor], result: Any) -> None:
        """What is computed from a matrix with ids and has its shape, such as its normalised rows, has those ids too."""
        for operand in (one for one in operands if address(one) in self._loaded):
            for output in (one for one in tensors_in([result]) if one.shape == operand.shape and address(one)):
                self._loaded[address(output)] = self._loaded[address(operand)]
                self._kept.append(output)

    def _note_integers(self, kind: Any, args: Sequence[Any]) -> None:
        if kind in (aten.eq, aten.ne, aten.gt) and is_integers(args[0]) and isinstance(args[1], int):
            self._comparisons.append((args[1], self._origins.of(args[0])))
        if kind is aten.eq and all(map(is_integers, args)) and (self._origins.of(args[1]) == COUNTED).any():
            self._row_numbers.append(("a one-hot vector", self._origins.of(args[0])))
        if (at := _INDEX_ARGUMENT.get(kind)) is None:
            return
        for numbers in map(self._origins.of, filter(is_integers, tensors_in([args[at]]))):
            self._saw_index(args[0], numbers)

    def _saw_index(self, indexed: torch.Tensor, numbers: Array) -> None:
        if (numbers >= REMADE).any():
            self._row_numbers.append((f"a tensor of shape {list(indexed.shape)}", numbers))
            if table := self._loaded.get(address(indexed)):
                self._refuse(
                    f"{table!r} takes ids, but the pass picks its rows by number; call its layer, or use [ids]"
                )

    def _refuse(self, fault: str) -> None:
        self._fault = fault
        raise ValueError(fault)


class _Exits(TorchFunctionMode):  # type: ignore[misc]
    """Tells of the values that go to Python without any operation."""

    def __init__(self, origins: Origins) -> None:
        super().__init__()
        self._origins = origins

    def __torch_function__(
        self, function: Any, types: Any, args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if function in _EXITS and type(args[0]) is torch.Tensor:
            self._origins.leave(args[0])
        return function(*args, **kwargs or {})


def keep_fast_paths(model: nn.Module) -> None:
    """Under `_Exits` an encoder takes the path of a compiled one, which gives padding other values. So it is hidden."""
    for path, module in model.named_modules():
        if isinstance(module, nn.TransformerEncoder) and "_orig_mod" not in path.split("."):
            forward = wrap_torch_function(lambda _, *args, **kwargs: [*args, *kwargs.values()])(type(module).forward)
            module.__class__ = type(type(module).__name__, (type(module),), {"forward": forward})


def _kind_of(value: Any, depth: int = 4) -> Hashable:
    """What a model's code is likely to branch on: the arguments' structure, their flags, and none, one or many rows."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.ndim, value.is_nested or min(value.numel(), 2)
    if value is None or isinstance(value, bool | str):
        return value
    if isinstance(value, int):
        return int, max(-1, min(value, 16))
    if depth and isinstance(value, list | tuple):
        items = value if isinstance(value, tuple) else [item for item in value[:1] if not isinstance(item, str | int)]
        return min(len(value), 2), *(_kind_of(item, depth - 1) for item in items)
    if depth and isinstance(fields := value if isinstance(value, Mapping) else getattr(value, "__dict__", 0), Mapping):
        return type(value), *((name, _kind_of(field, depth - 1)) for name, field in fields.items())
    return type(value).__qualname__
