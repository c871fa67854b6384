"""Searches: entries of a request that ask for a table's best keys."""

from __future__ import annotations

from numbers import Integral
from typing import Any

import numpy as np
from msgspec import Struct

from kvexport.dtypes import Array
from kvexport.errors import RequestError
from kvexport.keys import as_keys
from kvexport.search.candidates import Sketches
from kvexport.search.memory import SearchMemory
from kvexport.search.ranking import Best, Ranking
from kvexport.snapshots.pooling import finite_numbers
from kvexport.snapshots.tables import MappedTable, Table

MAX_TOP = 10_000
MAX_RESULTS = 1 << 22  # Of one entry: `top` times its queries.


class Search(Struct):
    top: int
    cosine: bool
    partner: str | Array  # The name of another entry, one vector, or a batch of them.
    excluded: list[Array]  # Sorted keys: one list for all queries, or one for each.
    is_among: bool  # It chooses among the entry's keys.
    narrow: bool  # Its scores are float32.
    queries: int = 1
    rows: int = 0  # That each query is scored against.


def search_of(table: Table, top: Any, dot: Any, cosine: Any, exclude: Any, keys: Array | None, narrow: bool) -> Search:
    if not isinstance(top, Integral) or isinstance(top, bool) or not 0 < int(top) <= MAX_TOP:
        raise RequestError(f"top takes a whole number from 1 to {MAX_TOP:,}, not {top!r:.40}; exclude needs it too")
    if (dot is None) == (cosine is None):
        raise RequestError("top needs either dot or cosine: the name of another entry, or a vector")
    partner = _partner(cosine if dot is None else dot, table.info.dim)
    rows = table.info.rows if keys is None else len(keys)
    search = Search(int(top), dot is None, partner, _excluded(exclude, table), keys is not None, narrow, rows=rows)
    if not isinstance(partner, str):
        set_queries(search, len(np.atleast_2d(partner)))
    return search


def set_queries(search: Search, count: int) -> None:
    if len(search.excluded) not in (1, count):
        raise RequestError(f"exclude has {len(search.excluded)} lists of keys, but there are {count} queries")
    if count * search.top > MAX_RESULTS:
        raise RequestError(f"{count:,} queries for the top {search.top:,} are over {MAX_RESULTS:,} results; split them")
    search.queries = count


def queries_of(vectors: Array) -> Array:
    """Another entry's vectors. Only several of them are a batch."""
    if vectors.dtype.kind in "Oc":
        raise RequestError("only real numbers can be searched with")
    return vectors[0] if len(vectors) == 1 else vectors


def best(table: Table, search: Search, vectors: Array, among: tuple[Array, Array], memory: SearchMemory) -> Best:
    """`vectors` is one query or a batch, and `among` has the entry's keys that were found, with their rows."""
    queries = np.atleast_2d(vectors).astype(np.float64)
    if not np.isfinite(queries).all():
        raise RequestError(f"{table.name!r} cannot be searched with a vector that has NaN or infinity")
    excluded = search.excluded * (len(queries) if len(search.excluded) == 1 else 1)
    ranking = Ranking(table.read, queries, excluded, search.top, search.cosine, search.narrow)
    found = ranking.among(*among) if search.is_among else ranking.of_all(sketches_of(table, memory), table.info.rows)
    if len(lengths := {len(one.keys) for one in found}) > 1:
        raise RequestError(f"exclude leaves one query only {min(lengths)} keys, and others more; lower top")
    shape = (len(found), max(lengths, default=0))[vectors.ndim == 1 :]
    keys = np.array([one.keys for one in found], among[0].dtype).reshape(shape)
    scores = np.array([one.scores for one in found], np.float32 if search.narrow else np.float64).reshape(shape)
    return Best(_as_given(keys) if keys.dtype.hasobject else keys, scores)


def sketches_of(table: Table, memory: SearchMemory, *, evicting: bool = True) -> Sketches:
    key_dtype = as_keys([], table.key_type).dtype
    if not table.is_compiled:
        raise RequestError(f"the rows of {table.name!r} are empty or too wide to be searched")
    if isinstance(table, MappedTable) and not table.vocabulary:
        raise RequestError(f"{table.name!r} hashes its ids, so they cannot be listed; give keys to choose among")
    if not isinstance(table, MappedTable):
        return Sketches(key_dtype, *memory.sketches(table.name, [table.stored], evicting=evicting))
    parts = [part.stored for part in (table.matrix, table.vocabulary, table.added) if part]
    matrix, vocabulary, *added = memory.sketches(table.name, parts, evicting=evicting)
    return Sketches(key_dtype, added[0] if added else (), matrix, vocabulary)


def _partner(given: Any, dim: int) -> str | Array:
    if isinstance(given, str):
        return given
    wrong = f"a search takes the name of another entry, a vector of {dim} finite numbers, or a list of such vectors"
    given = given.detach().cpu().double() if hasattr(given, "detach") else given  # A tower's output, in PyTorch.
    listed = np.asarray(given) if hasattr(given, "__array__") else given
    is_batch = _is_nested(listed)
    vectors = [finite_numbers(vector, wrong) for vector in (listed if is_batch else [listed])]
    if {len(vector) for vector in vectors} != {dim}:
        raise RequestError(wrong)
    return np.array(vectors if is_batch else vectors[0], np.float64)


def _excluded(given: Any, table: Table) -> list[Array]:
    lists = given if _is_nested(given) else [() if given is None else given]
    return [np.unique(as_keys(keys, table.key_type)) for keys in lists]


def _is_nested(given: Any) -> bool:
    if isinstance(given, list | tuple) and given:
        return isinstance(given[0], list | tuple | set | frozenset) or getattr(given[0], "ndim", 0) > 0
    return getattr(given, "ndim", 0) == 2


def _as_given(keys: Array) -> Array:
    """Strings come back as text. Those that are not UTF-8 stay bytes, so that each can be looked up again."""

    def text(key: bytes) -> str | bytes:
        try:
            return key.decode()
        except UnicodeDecodeError:
            return key

    return np.fromiter(map(text, keys.ravel()), object, keys.size).reshape(keys.shape)
