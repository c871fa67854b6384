"""Keys as users give them, turned into arrays without rounding or wrapping any."""

import re
from collections.abc import Iterable
from typing import Any

import numpy as np

from kvexport.core.lookup import plain_integers
from kvexport.dtypes import Array, KeyType, key_type_of
from kvexport.errors import RequestError

Keys = Iterable[Any]

_DECIMAL = re.compile(r"[+-]?[0-9]{1,20}")
_RANGES = {"int64": range(-(1 << 63), 1 << 63), "uint64": range(1 << 64)}
_DTYPES = {"int64": np.dtype(np.int64), "uint64": np.dtype(np.uint64)}


def as_keys(keys: Keys, key_type: KeyType) -> Array:
    """int64, uint64, or objects that are `bytes`. A RequestError names the first key that does not fit."""
    if type(keys) is np.ndarray and keys.ndim == 1 and keys.dtype is _DTYPES.get(key_type):
        return keys
    keys = as_sequence(keys)
    if key_type == "string":
        listed = keys.tolist() if isinstance(keys, np.ndarray) else keys
        types = set(map(type, listed))
        texts = listed if types == {bytes} else map(str.encode if types == {str} else _as_text, listed)
        try:
            return np.fromiter(texts, object, len(listed))
        except UnicodeEncodeError as error:
            raise RequestError(f"the key {error.object!a:.80} is not valid Unicode") from None
    dtype = _DTYPES[key_type]
    if isinstance(keys, np.ndarray):
        if keys.dtype.kind in "iu" and all(int(end(keys, initial=0)) in _RANGES[key_type] for end in (np.min, np.max)):
            return keys.astype(dtype)
        keys = keys.tolist()
    plain = plain_integers(list(keys), dtype)
    return np.array([_as_integer(key, key_type) for key in keys], dtype) if plain is None else plain


def as_sequence(keys: Keys) -> Array | list[Any]:
    if isinstance(keys, list):
        return keys
    if hasattr(keys, "__array__"):
        array = np.asarray(keys)
        if array.ndim != 1:
            raise RequestError(f"keys must be a flat list, but these have the shape {list(array.shape)}")
        return array
    if isinstance(keys, str | bytes) or not isinstance(keys, Iterable):
        raise RequestError(f"keys must be a list, not {keys!r:.80}")
    return list(keys)


def guess_key_type(keys: Array | list[Any]) -> KeyType:
    if isinstance(keys, np.ndarray) and not keys.dtype.hasobject:
        return key_type_of(keys.dtype)
    if len(keys) and isinstance(keys[0], str | bytes):
        return "string"
    return "uint64" if any(isinstance(key, int | np.integer) and int(key) >> 63 > 0 for key in keys) else "int64"


def show_key(key: Any) -> str:
    return f"{key.decode(errors='backslashreplace')!r:.200}" if isinstance(key, bytes) else str(key)


def _as_text(key: Any) -> bytes:
    if isinstance(key, str | bytes):
        return key.encode() if isinstance(key, str) else bytes(key)
    raise RequestError(f"the key {key!r:.80} is not a string, which this table's keys are")


def _as_integer(key: Any, key_type: KeyType) -> int:
    is_number = isinstance(key, int | np.integer) and not isinstance(key, bool)
    if not is_number and not (isinstance(key, str) and _DECIMAL.fullmatch(key)):
        raise RequestError(f"the key {key!r:.80} is not an integer that fits this table's {key_type} keys")
    if int(key) not in _RANGES[key_type]:
        raise RequestError(f"the key {key!s:.80} is out of range for this table's {key_type} keys")
    return int(key)
