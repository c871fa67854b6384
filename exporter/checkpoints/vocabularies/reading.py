"""One way to take ids and their rows from a sheet, and which of several fits a matrix."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal

import numpy as np

from kvexport.checkpoints.checkpoint import Tensor
from kvexport.checkpoints.columns.keys import Survey, Where, as_keys
from kvexport.checkpoints.columns.records import TensorSheet
from kvexport.checkpoints.columns.sheet import Column, Sheet, cell_text
from kvexport.checkpoints.columns.text import quoted
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.vocabularies.ids import IdRows, Ids, Vocabulary
from kvexport.dtypes import Array, KeyType
from kvexport.errors import CheckpointError, UnreachableError
from kvexport.findings import Finding

_RESERVED = 4  # Rows that may come before those of a few ids.

Trust = Literal["stated", "usual", "likely", "possible"]


@dataclass
class Extent:
    """What one pass over the ids tells."""

    survey: Survey
    count: int = 0
    distinct: int = 0  # At most so many rows have ids.
    low: tuple[float, str] = (math.inf, "")  # The lowest row, and its id.
    high: tuple[int, str] = (-1, "")
    ascends: bool = True  # Whether each row is the one after the last.
    is_identity: bool = True  # Whether each id is its own row number.
    fault: str | None = None

    @property
    def length(self) -> int:
        return self.high[0] + 1

    @property
    def span(self) -> float:
        return self.length - self.low[0]


@dataclass(frozen=True, eq=False)
class Reading:
    sheet: Sheet
    ids: Column
    rows: Column | None = None  # None goes by the order of the ids.
    selector: str = ""  # What states this reading, after the source and a colon.
    trust: Trust = "stated"
    """Stated rows need only lie in the matrix, and usual ones be unlike counts.

    Likely ones must cover most of it, and possible ones reach its end.
    """
    first_row: int = 0
    advice: str = ""  # For when the number of ids is wrong.
    limit: float = math.inf  # Of the ids that are worth reading.
    # What only tokenizers have:
    is_padded: bool = False  # The matrix may have more rows.
    added: Mapping[str, int] = field(default_factory=dict)  # Tokens that the sheet lacks.
    added_from: Sequence[Location] = ()
    unknown_row: int | None = None

    def blocks(self) -> Iterator[tuple[Any, Array, Where]]:
        """The ids' cells, and their rows."""
        row = 0
        for block in self.sheet.blocks([self.ids, self.rows] if self.rows else [self.ids]):
            # A tensor's blocks may come in any order.
            row = block.numbers[0] - 1 if isinstance(self.sheet, TensorSheet) and block.numbers else row
            if count := len(block.numbers):
                in_order = np.arange(row, row + count, dtype=np.int64) + self.first_row
                yield block.cells[0], _row_numbers(block.cells[1], block.where) if self.rows else in_order, block.where
                row += count

    @cached_property
    def extent(self) -> Extent:
        found = Extent(Survey(self.ids))
        try:
            for ids, rows, where in self.blocks():
                found.survey.see(ids, where)
                first = found.length if found.count else rows[0]
                found.distinct += len(np.unique(rows)) if self.rows else len(rows)
                found.ascends &= np.array_equal(rows, np.arange(first, first + len(rows)))
                found.is_identity = found.is_identity and list(map(cell_text, ids.to_pylist())) == list(map(str, rows))
                low, high = ((int(rows[at]), cell_text(ids[at].as_py())) for at in (rows.argmin(), rows.argmax()))
                found.count, found.low, found.high = found.count + len(rows), min(found.low, low), max(found.high, high)
                if found.count > self.limit:
                    break
        except UnreachableError:
            raise
        except CheckpointError as error:
            found.fault = str(error)
        return found

    @property
    def length(self) -> int:
        """The rows that a matrix needs for these ids."""
        return max(self.extent.length, *(row + 1 for row in self.added.values()), 0)

    def misfit(self, matrix: Tensor) -> str | None:
        """Why these cannot be the matrix's ids."""
        found, height, origin = self.extent, matrix.shape[0], self.sheet.origin
        has = f"{matrix.name!r} has {height} rows"
        if found.fault or not found.count:
            return found.fault or f"{origin} holds no ids"
        if not self.rows and not self.is_padded and self.length != height:
            start = f" from row {self.first_row}" * bool(self.first_row)
            return (
                f"{origin} lists {found.count} ids{start}, but {has}. A list has one id for each row. {self.advice}"
                "If the first rows have none, as for padding, pass --first-row; otherwise give each id its row, in a "
                "JSON object or a column named row"
            )
        for row, key in (found.low, found.high):
            if not 0 <= row < height:
                return f"{origin} gives the id {quoted(key)} the row {row}, but {has}, numbered from 0"
        if self.length > height:
            return f"{origin} needs {self.length} rows with its added tokens, but {has}"
        covers = found.count <= found.span and found.count * 2 > height
        if self.trust == "possible":
            covers = found.count == found.span and self.length == height and (covers or found.low[0] <= _RESERVED)
        if self.trust == "usual" and self.rows and _are_counts(self.rows, found, height):
            return (
                f"{origin} gives its ids the numbers {', '.join(self.rows.cells[:5]):.60}, which look like counts. If "
                f"they are rows, give the source as FILE:{self.selector}; if the ids are in the order of the rows, as "
                f"FILE:{self.selector}:-"
            )
        if self.trust in ("likely", "possible") and not covers:
            return f"{origin} has {found.count} ids, but {has}. If :{self.selector} gives their rows, add that to it"
        return None

    def vocabulary(self, stated_type: KeyType | None, findings: list[Finding]) -> Vocabulary:
        key_type = stated_type or ("string" if self.added else self.extent.survey.key_type(findings))
        trim = self.ids.spelling == "loose" and not stated_type
        added = {token: row for token, row in self.added.items() if not self.extent.low[0] <= row < self.extent.length}

        def read() -> Iterator[IdRows]:
            yield from (IdRows(as_keys(ids, where, key_type, trim=trim), rows) for ids, rows, where in self.blocks())
            yield IdRows.of([token.encode() for token in added], list(added.values()))

        return Vocabulary(Ids(self.sheet.origin, read), key_type, self.extent.count + len(added), self.length)

    def __str__(self) -> str:
        rows = "in their order" if not self.rows else f"the rows {', '.join(self.rows.cells[:3]):.60}"
        return f"the ids {', '.join(map(quoted, self.ids.cells[:3]))} ({rows})"


def settled(readings: Sequence[Reading], matrix: Tensor, first_row: int | None, flag: Callable[[str], str]) -> Reading:
    """The only one that fits. `flag` tells how to state a selector."""
    if first_row is not None:
        lists = [r for r in readings if not r.rows or (r.extent.ascends and r.extent.low[0] == 0)]
        if not lists:
            raise CheckpointError(f"{readings[0].sheet.origin} gives each id its row, so leave --first-row out")
        readings = [replace(r, rows=None, first_row=first_row) for r in lists if not r.first_row]
    fitting = [reading for reading in readings if not reading.misfit(matrix)]
    if not fitting:
        raise CheckpointError(readings[0].misfit(matrix))
    fitting = [reading for reading in fitting if not reading.ids.repeats] or fitting
    best = [reading for reading in fitting if reading.trust != "possible"] or fitting
    if not any(reading.rows for reading in best):  # A shuffled numbering speaks against the order, even if it misfits.
        best += [r for r in readings if r.rows and r.extent.span == r.extent.count and not r.extent.ascends]
    different = {_meaning(reading): reading for reading in reversed(best)}
    if len(different) > 1 and len(set(map(_digest, different.values()))) > 1:  # A file may hold a map and its reverse.
        choices = "; ".join(f"{flag(one.selector)} gives {one}" for one in [*reversed(different.values())][:6])
        either_way = any(one.ids is other.rows for one in best for other in best)
        raise CheckpointError(
            f"{best[0].sheet.origin} fits {matrix.name!r} in more than one way"
            f"{', such as from id to row and from row to id' * either_way}, so say which is right: {choices}"
        )
    return best[0]


def _are_counts(numbers: Column, found: Extent, height: int) -> bool:
    """Counts crowd on a few values. Or, having no 0, they repeat though each id could have a row, or fall with gaps."""
    repeat = found.distinct < found.count and 0 <= height - found.count <= min(_RESERVED, height // 4)
    fall = numbers.descends and found.distinct < found.span
    return found.distinct * 2 < min(found.count, height) > 2 or (
        found.low[0] > 0 and found.count > 2 and (repeat or fall)
    )


def _meaning(reading: Reading) -> object:
    found = reading.extent
    ids = reading.sheet.origin, reading.ids.position, reading.ids.cells[0], found.count
    return None if found.is_identity else (ids, found.low[0] if found.ascends else reading.rows)


def _digest(reading: Reading) -> object:
    """Equal for readings that give the same ids the same rows, in whatever order."""
    blocks = (zip(map(cell_text, ids.to_pylist()), rows.tolist(), strict=True) for ids, rows, _ in reading.blocks())
    are_strings = bool(reading.extent.survey.others) or reading.ids.spelling == "string"
    return are_strings, sum(hash(f"{row} {key}") for pairs in blocks for key, row in pairs)


def _row_numbers(cells: Any, where: Where) -> Array:
    try:
        return as_keys(cells, where, "int64")
    except CheckpointError as error:
        raise CheckpointError(
            f"{str(error).partition(';')[0]}, so it is not a row number. Name the column that holds the rows, as "
            "FILE:COLUMN:ROW_COLUMN, or go by the order of the file with FILE:COLUMN:-"
        ) from error
