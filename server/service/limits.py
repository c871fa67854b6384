"""The limits that a request is measured against before anything is read."""

import math
from collections.abc import Iterable
from functools import cache

from kvexport.dtypes import dtype_named
from kvexport.server.service.errors import ReplyTooLargeError, SearchTooLargeError, TooManyKeysError
from kvexport.server.settings import MIB, Settings
from kvexport.snapshots.info import TableInfo, TensorInfo
from kvexport.snapshots.searches import Search

_MAX_ALIASES = 1024  # An entry costs as much as a hundred keys, and only aliases can outnumber a model's tables.
_RESULT_BYTES, _RESULT_TEXT_BYTES = 16, 40  # A key and its score.


def check_aliases(count: int) -> None:
    if count > _MAX_ALIASES:
        raise TooManyKeysError(
            f"{count} entries have a `table` field, and the limit is {_MAX_ALIASES}; split the request"
        )


def check_keys(count: int, settings: Settings) -> None:
    if count > settings.max_keys:
        limit = f"the limit is {settings.max_keys} (--max-keys)"
        raise TooManyKeysError(f"the request has {count} keys or bags, and {limit}; split it")


def most_values(settings: Settings) -> int:
    """The most values in a request. A key may come with a bag, a weight and a bag of weights.

    They are counted before they are decoded, since a value of one byte can then take 70.
    """
    return 5 * settings.max_keys + (1 << 16)


def too_many_values(settings: Settings) -> TooManyKeysError:
    return TooManyKeysError(f"the request has more values than --max-keys {settings.max_keys} allows; split it")


def check_reply(size: float, settings: Settings) -> None:
    if size > settings.max_reply_mb * MIB:
        limit = f"the limit is {settings.max_reply_mb:g} (--max-reply-mb)"
        advice = "ask for fewer keys or a slice, or for a binary format"
        raise ReplyTooLargeError(f"the rows would take about {size / MIB:.2f} MiB, and {limit}; {advice}")


def check_top(top: int, settings: Settings) -> None:
    if top > settings.max_top:
        raise SearchTooLargeError(f"top is {top}, and the limit is {settings.max_top} (--max-top)")


def check_searches(searches: Iterable[tuple[Search, TableInfo]], as_text: bool, settings: Settings) -> float:
    """Give about the room that their results take in a reply."""
    work = size = 0
    for search, info in searches:
        work += search.rows * info.dim * search.queries
        size += min(search.top, search.rows) * search.queries * (_RESULT_TEXT_BYTES if as_text else _RESULT_BYTES)
    if work > settings.max_search_work * 1e6:
        raise SearchTooLargeError(
            f"the request would score {work / 1e6:,g} million values, and the limit is {settings.max_search_work:,g} "
            "(--max-search-work); send fewer queries at once, or give keys to choose among"
        )
    return size


def reply_bytes(info: TensorInfo, values: int, as_text: bool) -> float:
    """Estimate the room that so many of a tensor's values take in a reply."""
    if info.dtype == "string":
        return values * (4 + info.nbytes / max(1, math.prod(info.shape)))
    return values * _value_bytes(info.dtype, as_text)


@cache
def _value_bytes(dtype: str, as_text: bool) -> int:
    size = dtype_named(dtype).itemsize
    return 3 * max(size, 4) if as_text else size
