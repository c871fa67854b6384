"""An entry of a client's lookup, from which any run of its keys or bags can be sent."""

from collections.abc import Iterable, Mapping
from contextlib import suppress
from typing import Any

import msgspec
import numpy as np
from msgspec.structs import replace

from kvexport.dtypes import Array
from kvexport.keys import Keys, as_sequence
from kvexport.server.messages import LookupRequest, TableQuery, TensorsRequest
from kvexport.snapshots.pooling import bags_of, finite_numbers


class Entry:
    """Its items are its keys, or with a combiner, its bags. Each gives one vector or score."""

    def __init__(self, given: Keys | Mapping[str, Any]) -> None:
        self._whole = whole = _query(given)
        self.partner = next((name for name in (whole.dot, whole.cosine) if isinstance(name, str)), None)
        whole.dot, whole.cosine = _vector(whole.dot, "dot"), _vector(whole.cosine, "cosine")
        if whole.combiner is None:
            if whole.weights is not None or whole.offsets is not None:
                raise ValueError("weights and offsets need a combiner")
            whole.keys = as_sequence(whole.keys)
            self.keys_before = np.arange(len(whole.keys) + 1)
        else:
            keys, bags = bags_of(whole.keys, whole.combiner, whole.weights, whole.offsets)
            whole.keys, whole.weights = as_sequence(keys), bags.weights
            self._edges = np.append(0, bags.lengths.cumsum())
            self.keys_before = np.append(0, np.maximum(bags.lengths, 1).cumsum())  # An empty bag counts as a key.
        self.count = len(self.keys_before) - 1

    def part(self, start: int, stop: int) -> TableQuery:
        """Bags go flat, and numbers in binary."""
        whole = self._whole
        if whole.combiner is None:
            return replace(whole, keys=_raw_keys(whole.keys[start:stop]))
        edges = self._edges[start : stop + 1]
        flat = slice(edges[0], edges[-1])
        return replace(
            whole,
            keys=_raw_keys(whole.keys[flat]),
            weights=None if whole.weights is None else _raw_floats(whole.weights[flat]),
            offsets=(edges[:-1] - edges[0]).astype("<i8").tobytes(),
        )


def is_search(given: Keys | Mapping[str, Any]) -> bool:
    return isinstance(given, Mapping) and given.get("top") is not None


def uncut(given: Keys | Mapping[str, Any]) -> TableQuery:
    """Give all of an entry, which may be a search."""
    if not is_search(given):
        entry = Entry(given)
        return entry.part(0, entry.count)
    query = _query(given)
    return query if query.keys is None else replace(query, keys=_raw_keys(as_sequence(query.keys)))


def encode(request: LookupRequest | TensorsRequest) -> bytes:
    try:
        return msgspec.msgpack.encode(request, enc_hook=_plain)
    except OverflowError:
        raise ValueError("a key or a version is out of the range of 64-bit integers") from None


def _query(given: Keys | Mapping[str, Any]) -> TableQuery:
    fields = {k: v for k, v in given.items() if v is not None} if isinstance(given, Mapping) else {"keys": given}
    if not fields.keys() & {"keys", "top"} or fields.keys() - TableQuery.__struct_fields__:
        raise ValueError(f"an entry needs keys or top, and can only have {', '.join(TableQuery.__struct_fields__)}")
    return TableQuery(**fields)


def _plain(value: Any) -> Any:
    if hasattr(value, "tolist"):
        return value.tolist()
    if isinstance(value, Iterable):
        return list(value)
    raise ValueError(f"{value!r:.80} is neither an integer nor a string")


def _raw_keys(keys: Array | list[Any]) -> Any:
    """Raw bytes have no sign, so -1 would find the key 2**64 - 1 in a table of uint64 keys. Such keys go as numbers."""
    if isinstance(keys, list):
        integers = all(kind is int or issubclass(kind, np.integer) for kind in set(map(type, keys)))
    else:
        integers = keys.dtype.kind in "iu"
    if integers and len(keys):
        with suppress(OverflowError):
            if (numbers := np.asarray(keys, "<i8")).min() >= 0:
                return numbers.tobytes()
    return keys


def _raw_floats(numbers: Array) -> bytes | Array:
    """Those that float32 would round go as doubles."""
    with np.errstate(over="ignore"):
        narrow, wide = numbers.astype("<f4"), numbers.astype(float)
    return narrow.tobytes() if (narrow == wide).all() else wide


def _vector(given: Any, kind: str) -> Any:
    if given is None or isinstance(given, str):
        return given
    return _raw_floats(
        finite_numbers(given, f"{kind} must be the name of another entry, or a vector of finite numbers")
    )
