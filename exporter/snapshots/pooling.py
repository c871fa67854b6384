"""Bags of keys, each of which gives one vector, as in `EmbeddingBag` and `embedding_lookup_sparse`."""

from collections.abc import Iterable
from itertools import chain
from typing import Any, Literal, NamedTuple

import numpy as np

from kvexport.dtypes import Array, is_float
from kvexport.errors import RequestError
from kvexport.keys import Keys, as_keys, as_sequence

Combiner = Literal["sum", "mean", "sqrtn", "max"]
COMBINERS = ("sum", "mean", "sqrtn", "max")
_NOT_NUMBERS = frozenset((bool, str, bytes, list))


class Bags(NamedTuple):
    combiner: Combiner
    lengths: Array
    weights: Array | None  # There is one for each key.


def bags_of(
    keys: Keys, combiner: Combiner, weights: Iterable[Any] | None, offsets: Iterable[int] | None
) -> tuple[Keys, Bags]:
    """Gives the keys of all bags, flat. With `offsets`, which say where each bag starts, they are flat already."""
    if combiner not in COMBINERS:
        raise RequestError(f"the combiner {combiner!r:.40} is not one of {', '.join(COMBINERS)}")
    if offsets is None:
        keys, lengths = flatten(keys, "keys")
        return keys, Bags(combiner, lengths, None if weights is None else flat_weights(weights, lengths))
    keys = as_sequence(keys)
    problem = RequestError(
        f"offsets must be whole numbers that start at 0, never fall, and end within {len(keys)} keys"
    )
    try:
        edges = np.append(as_keys(offsets, "int64"), len(keys))
    except RequestError:
        raise problem from None
    if edges[0] or (edges[1:] < edges[:-1]).any():
        raise problem
    scales = None if weights is None else finite_numbers(weights, "with offsets, weights must be flat, finite numbers")
    if scales is not None and len(scales) != len(keys):
        raise RequestError(f"there are {len(scales)} weights for {len(keys)} keys")
    return keys, Bags(combiner, np.diff(edges), scales)


def flatten(bags: Iterable[Any], what: str) -> tuple[Keys, Array]:
    """The items of all bags, and each bag's length."""
    if isinstance(bags, np.ndarray) and bags.ndim == 2:
        return bags.reshape(-1), np.full(len(bags), bags.shape[1])
    try:
        listed = [as_sequence(bag) for bag in bags]
    except (TypeError, ValueError):
        raise RequestError(f"with a combiner, {what} must be a list of lists, one for each bag") from None
    return list(chain.from_iterable(listed)), np.array(list(map(len, listed)), np.intp)


def flat_weights(weights: Iterable[Any], lengths: Array) -> Array:
    flat, found = flatten(weights, "weights")
    if not np.array_equal(found, lengths):
        raise RequestError("weights must have one number for each key, bag by bag")
    return finite_numbers(flat, "weights must be finite numbers")


def finite_numbers(given: Any, problem: str) -> Array:
    # NumPy would take True for 1, and make room for the longest of any strings in every place.
    if isinstance(given, list | tuple) and not _NOT_NUMBERS.isdisjoint(map(type, given)):
        raise RequestError(problem)
    try:
        numbers = np.asarray(given)
    except ValueError:
        raise RequestError(problem) from None
    if (
        numbers.ndim != 1
        or not (numbers.dtype.kind in "iu" or is_float(numbers.dtype))
        or not np.isfinite(numbers).all()
    ):
        raise RequestError(problem)
    return numbers
