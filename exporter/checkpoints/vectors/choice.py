"""Which columns of a sheet hold the key and the vector. Where two choices are equally good, the user makes it."""

from collections.abc import Sequence
from itertools import takewhile
from statistics import median
from typing import NamedTuple

from kvexport.checkpoints.columns.sheet import (
    COUNT_NAME,
    INDEX_NAME,
    KEY_NAMES,
    KEYS,
    MEASURE_NAME,
    VECTOR_NAME,
    Column,
    families,
)
from kvexport.checkpoints.columns.syntax import INTEGER, NUMBER
from kvexport.checkpoints.columns.text import quoted
from kvexport.checkpoints.options import ReadOptions
from kvexport.errors import CheckpointError
from kvexport.findings import Finding, note, to_paste
from kvexport.rules import as_list, matches

NO_KEY = "none"  # As --key-column.


class Choice(NamedTuple):
    key: Column | None  # None for a matrix, whose rows go by their numbers.
    vector: list[Column]  # One column of lists, or a column for each value.
    findings: list[Finding]


def choose(columns: Sequence[Column], options: ReadOptions, origin: str, dim: int | None = None) -> Choice:
    """Follows the flags, then the width that the file states, then the columns' names and kinds."""
    # A partition that holds several rows cannot be their key.
    columns = [c for c in columns if not (c.partition and c.repeats) or c.name == options.key_column]
    try:
        vector = _stated_vector(columns, options)
        if dim and not vector and len(columns) - dim in (0, 1) and all(c.is_numeric for c in columns[-dim:]):
            vector = list(columns[-dim:])
        if options.key_column is None:
            key = _find_key(_without(columns, vector), bool(vector))
        else:
            key = _stated_key(columns, options.key_column)
        is_stated = bool(vector := _without(vector, [key]))
        vector = vector or _find_vector(columns, key)
        unused = [c for c in _without(columns, [key, *vector]) if c.position is not None and not _is_index(c)]
        if key is None and options.key_column is None and not is_stated:
            _require_no_key(vector, unused)
        if not is_stated:
            _require_only_values(vector)
    except CheckpointError as error:
        raise CheckpointError(f"{origin}: {error}. Its columns are {_names(columns)}") from None
    text = (
        f"{origin}: the key is {quoted(key.name) if key else 'the row number'} and the vector is {_names(vector)}, "
        f"leaving out {_names(unused)}; --key-column and --vector-column choose others"
    )
    return Choice(key, vector, [note(text)] * bool(unused and not (options.key_column and options.vector_column)))


def _stated_key(columns: Sequence[Column], name: str) -> Column | None:
    named = [column for column in columns if column.name == name]
    if not named and name == NO_KEY:
        return None
    if len(named) != 1:
        raise CheckpointError(f"--key-column {name!r} names {len(named)} columns, not one")
    return named[0]


def _stated_vector(columns: Sequence[Column], options: ReadOptions) -> list[Column]:
    vector: list[Column] = []
    columns = [column for column in columns if column.name != options.key_column and column.position is not None]
    names = [column.name for column in columns]
    for glob in as_list(options.vector_column):
        named = [column for column in columns if matches(glob, column.name)]
        first, colon, last = glob.partition(":")  # FIRST:LAST, or FIRST: for all that follow.
        if not named and colon and first in names and (not last or last in names):
            named = columns[names.index(first) : names.index(last) + 1 if last else None]
        if not named:
            raise CheckpointError(f"--vector-column {glob!r} matches no column")
        vector += next((family for family in families(named) if len(family) == len(named)), named)
    if len(vector) > 1 and any(column.kind == "list" for column in vector):
        raise CheckpointError("--vector-column must name one column of lists, or columns of single numbers")
    return list(dict.fromkeys(vector))


def _find_key(columns: Sequence[Column], vector_is_known: bool) -> Column | None:
    scalars = [column for column in columns if column.kind != "list"]
    own = [column for column in scalars if not column.partition]
    if members := [c for c in own if c.name == KEYS and c.first_of_count != 0]:
        others = [c for c in own if c.is_called(*KEY_NAMES) and c.cells != members[0].cells]
        return _only([*members, *others], "keys", "--key-column")
    for pattern in KEY_NAMES:
        for group in (own, scalars):
            if named := [column for column in group if column.is_called(pattern) and column.name != KEYS]:
                return _only(named, "keys", "--key-column")

    numbered = {column for family in families(own) for column in family}
    indexes = [column for column in scalars if _is_index(column)]
    rest = [c for c in _without(own, indexes) if not (c.is_numeric and c.is_called(COUNT_NAME))]
    vector_is_known = vector_is_known or len(scalars) < len(columns)
    has_run = vector_is_known or bool(numbered)
    # Where nothing marks the vector, integer columns may be values too.
    integers = set(rest) - numbered if has_run else {*_leading(own), *own[:1]}
    fitting = [c for c in rest if c.kind == "text" or (c.kind == "integer" and c in integers)]
    for first in (c for c in rest[:1] if c.position == 0 and c.kind == "float" and c not in numbered):
        if has_run or (fitting and _is_written_apart(first, [c for c in rest[1:] if c.kind == "float"])):
            fitting.insert(0, first)  # Codes such as 250.1.
    if indexes or len(fitting) > 1:  # A column of few different cells is no rival: it holds labels.
        fitting = [c for c in fitting if not c.position or not c.repeats or len(set(c.cells)) * 2 > len(c.cells)]

    if fitting:
        key = _only(fitting, "keys", "--key-column")
        follows_values = key.is_numeric and any(c.kind in ("float", "list") for c in columns[: columns.index(key)])
        if indexes and (follows_values or indexes[-1].first_of_count != 0):
            _only([indexes[-1], key], "keys, as pandas' index holds ids or else old row numbers", "--key-column")
    elif outside := indexes[-1:] or _without(scalars, own):
        return _only(outside, "keys", "--key-column")
    elif rest and rest[0].position == 0 and (rest[0].kind == "integer" or (rest[0].is_numeric and rest[0].is_whole)):
        key = rest[0]
    else:
        return None
    is_unmarked = key.lettered or key in numbered or (key.kind == "float" and not numbered)
    if key.is_numeric and is_unmarked and not vector_is_known and _is_like_values(key, _without(own, [key])):
        raise CheckpointError(f"the first column could hold keys or values; {_ask(key)}")
    return key


def _is_index(column: Column) -> bool:
    return column.kind == "integer" and (column.is_called(INDEX_NAME) or column.name == KEYS)


def _leading(columns: Sequence[Column]) -> list[Column]:
    """Unnamed columns of distinct integers before the first fractions, as in `row,id,0.1,0.2`. They are no values."""
    leading = takewhile(lambda column: column.kind != "float", columns)
    integers = [c for c in leading if c.lettered and c.kind == "integer" and len(c.cells) > 2]
    return [c for c in integers if c.is_whole and not c.repeats] * (sum(c.kind == "float" for c in columns) > 1)


def _is_like_values(first: Column, others: Sequence[Column]) -> bool:
    if first.kind == "float":
        return not first.is_whole or all(c.is_whole for c in others) or first.repeats or len(first.cells) < 2
    mostly_zero = len(first.cells) > 2 and first.cells.count("0") * 2 > len(first.cells)
    return mostly_zero or not first.is_whole or all(c.kind == "integer" and c.is_whole for c in others)


def _require_no_key(vector: Sequence[Column], unused: Sequence[Column]) -> None:
    """Before rows go by their numbers, no column may be left that could hold their ids."""
    whole = [c for c in vector if c.is_whole and not c.repeats and len(c.cells) not in (1, 2)]
    odd = [column for column in unused if column.is_numeric] or whole * (len(whole) < len(vector))
    if odd := odd or [first for first in vector[:1] if _is_written_apart(first, vector[1:])]:
        raise CheckpointError(f"{quoted(odd[0].name)} is unlike the values; {_ask(odd[0])}")


def _is_written_apart(first: Column, others: Sequence[Column]) -> bool:
    """As codes such as 250.1 are: far larger than the values, or with far fewer decimals."""
    codes = list(filter(NUMBER.fullmatch, first.cells[:20]))
    values = [cell for column in others[:20] for cell in column.cells[:20] if NUMBER.fullmatch(cell)]
    if len(codes) < 2 or not values or first.repeats:
        return False
    is_larger = median(abs(float(code)) for code in codes) > 5 * max(abs(float(value)) for value in values)
    decimals = [[len(cell.partition(".")[2]) for cell in cells] for cells in (codes, values)]
    return is_larger or max(decimals[0]) + 2 <= median(decimals[1])


def _find_vector(columns: Sequence[Column], key: Column | None) -> list[Column]:
    columns = [c for c in _without(columns, [key, *(_leading(columns) if key else [])]) if c.position is not None]
    if lists := [column for column in columns if column.kind == "list"]:
        return [_only([c for c in lists if c.is_called(VECTOR_NAME)] or lists, "vectors", "--vector-column")]
    named = [
        column for column in columns if not column.is_called(INDEX_NAME) or (column.position and not column.is_whole)
    ]
    if found := families(named):
        _only([family[0] for family in found], "vectors' first values", "--vector-column")
        return found[0]
    numeric = [c for c in named if c.is_numeric and not (c.is_whole and c.is_called(COUNT_NAME, *KEY_NAMES))]
    if not numeric:
        raise CheckpointError("no column holds vectors, as numbers or as lists of numbers")
    return numeric


def _require_only_values(vector: Sequence[Column]) -> None:
    """Unless it is one of a run, a column of integers among fractions, or one named like `norm`, may be no value."""
    fractions = [c for c in vector if c.is_numeric and not c.is_whole and (c.kind == "float" or c.dtype is None)]

    words = [column for column in vector if len(column.name) > 1 and not (column.lettered or column.name.isdecimal())]

    def is_odd(column: Column) -> bool:
        is_apart = words == [column] and len(vector) > 2 and not column.is_called(VECTOR_NAME)  # As in x, y, weight.
        if is_apart or (column.is_called(MEASURE_NAME, COUNT_NAME) and len(column.name) > 1):
            return True
        if column.dtype is not None:
            return column.kind == "integer"
        if column is vector[-1] and len(column.cells) > 4 and len(fractions) == len(vector) - 1 > 1:
            return column.is_whole and len(set(column.cells)) > 1  # np.savetxt writes labels as floats.
        return len(column.cells) > 1 and all(map(INTEGER.fullmatch, column.cells)) and set(column.cells) != {"0"}

    is_run = not vector[0].name.isdecimal() and [len(family) for family in families(vector)] == [len(vector)]
    if fractions and not is_run and 0 < len(odd := list(filter(is_odd, vector))) < len(vector):
        values, every = _without(vector, odd), to_paste("--vector-column", f"{vector[0].name}:{vector[-1].name}")
        is_range = vector.index(values[-1]) - vector.index(values[0]) == len(values) - 1
        globs = [f"{values[0].name}:{values[-1].name}"] if is_range else [column.name for column in values[:8]]
        raise CheckpointError(
            f"{_names(odd)} is unlike the other values. If it is a score, a count or a label, pass "
            f"{' '.join(to_paste('--vector-column', glob) for glob in globs)}; if it is a value, {every}"
        )


def _without(columns: Sequence[Column], taken: Sequence[Column | None]) -> list[Column]:
    gone = set(taken)
    return [column for column in columns if column not in gone]


def _only(fitting: Sequence[Column], what: str, flag: str) -> Column:
    if len(fitting) > 1:
        flags = " or ".join(to_paste(flag, column.name) for column in fitting[:4]) if flag == "--key-column" else flag
        raise CheckpointError(f"any of {_names(fitting)} could hold the {what}; pass {flags}")
    return fitting[0]


def _ask(column: Column) -> str:
    flag = to_paste("--key-column", column.name)
    return f"pass {flag} if it holds keys, or --key-column {NO_KEY} if the rows go by their numbers"


def _names(columns: Sequence[Column]) -> str:
    names = [quoted(column.name) for column in columns]
    return ", ".join(names if len(names) <= 8 else [*names[:6], f"... {names[-1]} ({len(names)} in all)"])
