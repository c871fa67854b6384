"""Queries: what a lookup asks of one table. They are checked first, then read together, and then answered."""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple, get_args

import numpy as np
from msgspec import Struct

from kvexport.backends.errors import BadObjectError
from kvexport.core import vectors as arithmetic
from kvexport.core.lookup import look_up
from kvexport.dtypes import Array, DType, dtype_named, is_float
from kvexport.errors import EntryError, NotFoundError, RequestError
from kvexport.keys import as_keys, show_key
from kvexport.search.ranking import Best
from kvexport.snapshots.contents import Contents
from kvexport.snapshots.pooling import Bags, Combiner, bags_of, finite_numbers
from kvexport.snapshots.searches import Search, search_of, set_queries
from kvexport.snapshots.tables import Table

OnMissing = Literal["zeros", "default", "error"]
REPLY_DTYPES = ("float32", "float16")
_ON_MISSING = get_args(OnMissing)
_BARE_KEYS = (np.ndarray, list)  # These are quicker to tell than a Mapping.


class Rows(NamedTuple):
    vectors: Array  # [keys, dim], or [bags, dim] with a combiner. A score takes the place of a vector, as [n, 1].
    found: Array  # There is one for each key, also with a combiner.


as_rows = partial(tuple.__new__, Rows)  # From a pair, in a third of the time that the class takes.


class Ask(Struct):
    """An entry of a request, as it was given."""

    keys: Any = None
    table: str | None = None
    offsets: Any = None
    combiner: Combiner | None = None
    weights: Any = None
    missing: OnMissing | None = None
    dtype: str | None = None
    dot: Any = None
    cosine: Any = None
    by_row: bool = False
    top: int | None = None
    exclude: Any = None

    def is_bare(self) -> bool:
        """Whether it has only keys, as most entries do."""
        return (
            self.table is self.offsets is self.combiner is self.weights is self.missing is self.dtype is None
            and self.dot is self.cosine is self.top is self.exclude is None
            and self.by_row is False
        )


class Score(NamedTuple):
    kind: Literal["dot", "cosine"]
    partner: str | Array  # It is the name of another entry of the request, or a [1, dim] vector.


class Query(Struct):
    table: Table
    keys: Array  # They are flat, and of the table's type.
    missing: OnMissing
    dtype: str | None = None
    bags: Bags | None = None
    score: Score | None = None
    search: Search | None = None  # Its keys are then those to choose among, if any.

    @property
    def count(self) -> int:
        """How many vectors it gives."""
        return len(self.bags.lengths if self.bags else self.keys)


Searcher = Callable[[Query, Mapping[str, Rows], str], Best]  # It is given the request's rows, and its entry's name.


def prepare(contents: Contents, entries: Mapping[str, Any], missing: OnMissing, dtype: str | None) -> dict[str, Query]:
    """Checks each entry, which is an Ask, a dict of its fields, or only keys."""
    _check_options(missing, dtype)
    asked = {}
    for name, entry in entries.items():
        if type(entry) in _BARE_KEYS or not isinstance(entry, Ask | Mapping):
            table = contents.table(name)
            asked[name] = Query(table, as_keys(entry, table.key_type), missing, dtype)
        else:
            asked[name] = query(contents, name, entry if isinstance(entry, Ask) else _ask(name, entry), missing, dtype)
    for name, one in asked.items():
        if one.score and isinstance(one.score.partner, str):
            _check_partner(name, one, one.score.partner, asked.get(one.score.partner))
        elif one.search and isinstance(one.search.partner, str):
            set_queries(one.search, _check_partner(name, one, one.search.partner, asked.get(one.search.partner)))
    return asked


def query(contents: Contents, name: str, ask: Ask, missing: OnMissing, dtype: str | None) -> Query:
    """`missing` and `dtype` are those of the request."""
    table, keys, bags = contents.table(name if ask.table is None else ask.table, ask.by_row), ask.keys, None
    if ask.top is not None or ask.exclude is not None:
        return _searching(table, ask, missing if ask.missing is None else ask.missing)
    if ask.combiner is not None:
        keys, bags = bags_of(keys, ask.combiner, ask.weights, ask.offsets)
    elif ask.weights is not None or ask.offsets is not None:
        raise RequestError(f"{'offsets' if ask.weights is None else 'weights'} need a combiner")
    score = None if ask.dot is None and ask.cosine is None else _score(ask, table.info.dim)
    missing, dtype = missing if ask.missing is None else ask.missing, dtype if ask.dtype is None else ask.dtype
    _check_options(missing, dtype)
    return Query(table, as_keys(keys, table.key_type), missing, dtype, bags, score)


def read(queries: Sequence[Query]) -> list[Rows]:
    """Gives a row for each key of each query of one version."""
    wanted = [(one.table.compiled, one.keys, one.missing == "default") for one in queries if one.table.is_compiled]
    if len(queries) > 1 and len(wanted) == len(queries):
        try:
            gathered = look_up(wanted, queries[0].table.stored.shelf.fetch)
        except (BadObjectError, EntryError):
            pass  # Each is read again alone, so that the error names the table that is to blame.
        else:
            return [
                as_rows(pair)
                if one.table.is_direct and one.missing != "default"
                else Rows(one.table.finish(*pair, default=one.missing == "default"), pair[1])
                for one, pair in zip(queries, gathered, strict=True)
            ]
    return [Rows(*one.table.read(one.keys, default=one.missing == "default")) for one in queries]


def answer(queries: Mapping[str, Query], read: Iterable[Rows], best: Searcher | None = None) -> dict[str, Any]:
    """Turns the rows that were read into what each query asks for."""
    answers = dict(zip(queries, read, strict=True))
    rest = [
        (name, one) for name, one in queries.items() if one.bags or one.score or one.dtype or one.missing == "error"
    ]
    for name, one in rest:
        answers[name] = _pooled(one, answers[name])
    final = {name: Rows(_final(one, answers[name].vectors, answers), answers[name].found) for name, one in rest}
    found = {name: best(one, answers, name) for name, one in queries.items() if one.search} if best else {}
    return {**answers, **final, **found}


def require_found(table: Table, keys: Array, found: Array) -> None:
    if len(absent := keys[~found]):
        others = f" and {len(absent) - 1} more" if len(absent) > 1 else ""
        raise NotFoundError(f"the table {table.name!r} lacks the key {show_key(absent[0])}{others}", "key")


def is_narrow(dtype: DType) -> bool:
    """Whether pooled vectors and scores of such rows are float32, rather than float64."""
    if dtype.kind in "Oc":
        raise RequestError("only real numbers can be pooled or scored")
    return dtype.itemsize <= 4 and is_float(dtype)


def _ask(name: str, entry: Mapping[str, Any]) -> Ask:
    fields = {field: value for field, value in entry.items() if value is not None}
    if not fields.keys() & {"keys", "top"} or fields.keys() - Ask.__struct_fields__:
        raise RequestError(
            f"the entry {name!r:.200} needs keys or top, and can only have {', '.join(Ask.__struct_fields__)}"
        )
    return Ask(**fields)


def _check_options(missing: OnMissing, dtype: str | None) -> None:
    if missing not in _ON_MISSING:
        raise RequestError(f"missing is {missing!r:.40}, not one of {', '.join(_ON_MISSING)}")
    if dtype is not None and dtype not in REPLY_DTYPES:
        raise RequestError(f"the dtype {dtype!r:.40} is not one of {', '.join(REPLY_DTYPES)}")


def _score(ask: Ask, dim: int) -> Score:
    if ask.dot is not None and ask.cosine is not None:
        raise RequestError("an entry takes dot or cosine, not both; ask for the table under two names")
    kind, given = score = Score("cosine", ask.cosine) if ask.dot is None else Score("dot", ask.dot)
    if isinstance(given, str):
        return score
    vector = finite_numbers(given, f"{kind} must be the name of another entry, or {dim} finite numbers")
    if len(vector) != dim:
        raise RequestError(f"{kind} has {len(vector)} numbers, but the table's rows have {dim}")
    return Score(kind, vector[None].astype(np.float64))


def _searching(table: Table, ask: Ask, missing: OnMissing) -> Query:
    if ask.combiner is not None or ask.weights is not None or ask.offsets is not None:
        raise RequestError("top cannot go with a combiner; pool in another entry, and name that in dot or cosine")
    keys, narrow = (
        as_keys(() if ask.keys is None else ask.keys, table.key_type),
        is_narrow(dtype_named(table.info.dtype)),
    )
    search = search_of(table, ask.top, ask.dot, ask.cosine, ask.exclude, None if ask.keys is None else keys, narrow)
    _check_options(missing, None)
    return Query(table, keys, "zeros" if missing == "default" else missing, search=search)


def _check_partner(name: str, one: Query, partner: str, other: Query | None) -> int:
    """A score needs one vector from the entry that it names, or one for each of its own. A search takes any number."""
    if other is None or other.score or other.search:
        raise RequestError(f"{name!r} is scored against {partner!r:.200}, which must be an entry of vectors")
    if other.table.info.dim != one.table.info.dim or not (one.search or other.count in (1, one.count)):
        shapes = [[some.count, some.table.info.dim] for some in (one, other)]
        raise RequestError(f"{name!r} is {shapes[0]}, so it cannot be scored against {partner!r}, {shapes[1]}")
    return other.count


def _pooled(one: Query, rows: Rows) -> Rows:
    if one.missing == "error":
        require_found(one.table, one.keys, rows.found)
    if not one.bags:
        return rows
    counted = rows.found if one.missing == "zeros" else None
    return Rows(arithmetic.pool(rows.vectors, *one.bags, counted, is_narrow(rows.vectors.dtype)), rows.found)


def _final(one: Query, vectors: Array, pooled: Mapping[str, Rows]) -> Array:
    """Scores are taken before anything is rounded."""
    dtype = one.dtype
    if score := one.score:
        partner = pooled[score.partner].vectors if isinstance(score.partner, str) else score.partner
        is_narrow(partner.dtype)  # It must be real too.
        vectors = arithmetic.score(vectors, partner, score.kind == "cosine", is_narrow(vectors.dtype))
    elif one.bags and not dtype and is_float(one.table.stored.form.element):
        dtype = one.table.stored.form.dtype
    if not dtype or vectors.dtype == dtype_named(dtype):
        return vectors
    if vectors.dtype.kind in "Oc":
        raise RequestError(f"only real numbers can be given as {dtype}")
    with np.errstate(over="ignore", invalid="ignore"):
        converted = vectors.astype(dtype_named(dtype))
        if (~np.isfinite(converted) & np.isfinite(vectors)).any():
            raise RequestError(f"some values are too large for {dtype}; ask for a wider dtype")
    return converted
