"""The lists, dicts and object arrays of integers and strings in an unpickled object. They may be a model's ids."""

import re
from collections import deque
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from typing import Any

import numpy as np

from kvexport.checkpoints.checkpoint import Slice, Stream, Tensor
from kvexport.checkpoints.entries import Unreadable
from kvexport.checkpoints.pytorch.unpickler import MAX_BYTES, SET, Object
from kvexport.dtypes import STRING

NUMPY_SCALAR = re.compile(r"numpy\._?core\.multiarray\.scalar")
SCALAR_DTYPE = re.compile(r"[iu][1248]|U[1-9]\d{0,3}")
MAX_NAME = 1000

Plain = int | str
Container = list[Plain] | dict[Plain, Plain]


def containers_in(roots: Mapping[str, Any]) -> dict[str, Callable[[], Container]]:
    """By the keys and attributes that lead to each, joined with dots. One that is reached twice has its first name."""
    found: dict[str, Callable[[], Container]] = {}
    pending, seen = deque(roots.items()), set()
    while pending:
        name, value = pending.popleft()
        if id(value) in seen or len(name) > MAX_NAME or (isinstance(value, Object) and value.maker == SET):
            continue
        seen.add(id(value))
        if isinstance(value, Object) and not value.items and isinstance(value.state, Object):
            pending.append((name, value.state))
        elif isinstance(value, Object | list | tuple):
            keys, items = (value.keys, value.items) if isinstance(value, Object) else (range(len(value)), value)
            if items and not any(_plain(one) is None for part in (items, keys) for one in part):
                found[name] = partial(_container, value)
                continue
            pending += (
                (f"{name}.{key}" if name else str(key), item)
                for key, item in zip(keys, items, strict=True)
                if isinstance(key, int | str) and isinstance(item, Object | list | tuple)
            )
    return found


def object_array(name: str, array: Object) -> Tensor | Unreadable:
    """From a pickled NumPy array of objects, which is how pandas gives its strings."""
    shape, _, _, objects = array.state[-4:]
    items = list(map(_plain, objects))
    if all(isinstance(item, str) for item in items) and sum(map(len, items)) <= MAX_BYTES:  # They may repeat.
        values = np.array([item.encode() for item in items], STRING).reshape(shape)
    elif all(isinstance(item, int) and item < 2**63 for item in items):
        values = np.array(items, np.int64).reshape(shape)
    else:
        return Unreadable(name, "holds pickled objects, which are never loaded; save it as numbers or as str")

    def read() -> Iterator[Slice]:
        yield Slice((0,) * values.ndim, values)

    return Tensor(name, values.dtype, values.shape, [Stream(len(values) if values.ndim else 1, read)])


def _container(value: Any) -> Container:
    if isinstance(value, Object):
        return {_plain(key): _plain(item) for key, item in value.pairs()}
    return list(map(_plain, value))


def _plain(value: Any) -> Any:
    """A string or an integer of 64 bits, also from one of NumPy's scalars. Else None."""
    if isinstance(value, Object) and NUMPY_SCALAR.fullmatch(value.maker):
        dtype, data = value.args
        if not SCALAR_DTYPE.fullmatch(dtype.args[0]):
            return None
        data = data.args[0] if isinstance(data, Object) else data  # Protocol 2 has no bytes, but Latin-1 text.
        data = data.encode("latin-1") if isinstance(data, str) else data
        return np.frombuffer(data, np.dtype(dtype.args[0]).newbyteorder(dtype.state[1])).item()
    return value if type(value) is str or (type(value) is int and -(2**63) <= value < 2**64) else None
