"""A request's entries as a snapshot takes them: raw bytes become arrays, and the keys are counted."""

from typing import Any

import numpy as np
from msgspec.structs import replace

from kvexport.dtypes import Array, DType
from kvexport.errors import RequestError
from kvexport.server.messages import TableQuery
from kvexport.server.service.limits import check_keys, check_top
from kvexport.server.settings import Settings
from kvexport.snapshots.info import TableInfo

_SCORES = ("dot", "cosine")
# The options that hold numbers, and the type that those have when they come as raw bytes.
_RAW_TYPES: dict[str, DType] = {"offsets": np.dtype("<i8"), **dict.fromkeys(("weights", *_SCORES), np.dtype("<f4"))}
_KEY_TYPES: dict[str, DType] = {"int64": np.dtype("<i8"), "uint64": np.dtype("<u8")}


def of_keys(given: Any, info: TableInfo) -> Any:
    if isinstance(given, bytes):
        if info.key_type == "string":
            raise RequestError(f"the keys of {info.name!r} are strings, not integers or raw bytes")
        return _raw(given, _KEY_TYPES[info.key_type], "keys", info)
    if not isinstance(given, list | np.ndarray):
        raise RequestError(f"the keys of {info.name!r} must be a list (with a combiner, of lists), not {given!r:.80}")
    return given


def with_options(asked: TableQuery, info: TableInfo, settings: Settings) -> tuple[TableQuery, int, int]:
    """Give the entry, the number of its keys or of its bags if those are more, and that of the keys it excludes."""
    if asked.top is not None:
        check_top(asked.top, settings)
        return _search(asked, info, settings)
    if not (asked.offsets is asked.weights is asked.dot is asked.cosine is None):
        asked = replace(asked, **{field: _numbers(getattr(asked, field), field, info) for field in _RAW_TYPES})
    if asked.combiner is None or asked.offsets is not None:
        keys = of_keys(asked.keys, info)
        return replace(asked, keys=keys), max(len(keys), 0 if asked.offsets is None else len(asked.offsets)), 0
    if not isinstance(asked.keys, list):
        raise RequestError(
            f"with a combiner, the keys of {info.name!r} must be a list of lists or have offsets, "
            f"not {asked.keys!r:.80}"
        )
    check_keys(len(asked.keys), settings)
    bags = [of_keys(bag, info) for bag in asked.keys]
    return replace(asked, keys=bags), max(len(bags), sum(map(len, bags))), 0


def _search(asked: TableQuery, info: TableInfo, settings: Settings) -> tuple[TableQuery, int, int]:
    def is_nested(given: Any, raw: type) -> bool:
        """Whether it has a list for each query, which may be of the type `raw`."""
        if nested := isinstance(given, list) and bool(given) and isinstance(given[0], list | np.ndarray | raw):
            check_keys(len(given), settings)
        return nested

    changes: dict[str, Any] = {"keys": None if asked.keys is None else of_keys(asked.keys, info)}
    for kind in _SCORES:
        is_batch = is_nested(given := getattr(asked, kind), bytes)
        changes[kind] = [_numbers(one, kind, info) for one in given] if is_batch else _numbers(given, kind, info)
    exclude = [] if asked.exclude is None else asked.exclude
    lists = exclude if is_nested(exclude, list if info.key_type == "string" else bytes) else [exclude]
    lists = changes["exclude"] = [of_keys(keys, info) for keys in lists]
    return replace(asked, **changes), 0 if asked.keys is None else len(changes["keys"]), sum(map(len, lists))


def _numbers(given: Any, field: str, info: TableInfo) -> Any:
    if isinstance(given, bytes):
        return _raw(given, _RAW_TYPES[field], field, info)
    if not isinstance(given, list | np.ndarray | None) and not (isinstance(given, str) and field in _SCORES):
        raise RequestError(f"for {info.name!r}, {field} must be a list, not {given!r:.80}")
    return given


def _raw(given: bytes, dtype: DType, field: str, info: TableInfo) -> Array:
    try:
        return np.frombuffer(given, dtype)
    except ValueError:
        raise RequestError(
            f"for {info.name!r}, the {len(given)} bytes of {field} are not whole {dtype} values"
        ) from None
