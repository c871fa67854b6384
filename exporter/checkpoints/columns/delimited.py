"""Sheets of text. pyarrow parses each block of regular lines, and `cells` cuts the others, or finds their fault."""

from __future__ import annotations

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv

from kvexport.checkpoints.columns.compression import compression_of
from kvexport.checkpoints.columns.layout import Layout
from kvexport.checkpoints.columns.sheet import Block, Column, Sheet
from kvexport.checkpoints.columns.text import BLOCK_CHARACTERS, TextFile, quoted
from kvexport.checkpoints.files import Location
from kvexport.errors import CheckpointError
from kvexport.findings import Finding, hold, note

_THREADS = 2
_SWAP_MARKS = str.maketrans(",.", ".,")  # A point among decimal commas is then refused, not guessed at.
_LAST_NUMBER = re.compile(r"[-+0-9.eE]*[0-9.]$")
_MEND = "Mend the line, or copy the file again if it was cut short"


@dataclass
class Delimited(Sheet):
    text: TextFile
    layout: Layout

    def __post_init__(self) -> None:
        self.origin = str(self.text.file)
        cells = [cell for column in self.columns if column.kind == "float" for cell in column.cells]
        self.decimal_comma = sum("," in cell for cell in cells) > sum("." in cell for cell in cells)

    @property
    def columns(self) -> Sequence[Column]:
        return self.layout.columns

    @property
    def rows(self) -> int | None:
        return self.layout.promised_rows

    def like(self, file: Location) -> Sheet:
        part = TextFile(file, self.text.stated_encoding)
        if part.sample[: len(self.layout.above)] != list(self.layout.above) and any(part.sample):
            raise CheckpointError(
                f"{file} does not begin as the largest part beside it does. The parts of a table must all have the "
                "same header, or nothing above their rows; export different tables one by one"
            )
        return replace(self, text=part)

    def doubts(self) -> Iterator[Finding]:
        """About the lines above the table, and about the end of a file that has no checksum."""
        file, titles = self.text.file, self.layout.titles
        if titles:
            yield note(f"{file}: skipped {len(titles)} line(s) above the table, from {quoted(titles[0])}")
        tail = b"" if compression_of(file) else file.read(max(0, file.size - 64), min(64, file.size))
        last = _LAST_NUMBER.search(tail.replace(b"\0", b"").decode("latin-1").replace("\n", " "))
        if last and self.columns[-1].kind in ("float", "list") and self._is_short(last[0]):
            yield hold(
                f"{file} seems to be cut short: it ends in {quoted(last[0])}, which is shorter than its other numbers, "
                "with no line end. Copy it again or, if it is whole, end its last line"
            )

    def _is_short(self, number: str) -> bool:
        """Whether hardly any other value has so few decimals, or all others of its column have one greater number."""

        def decimals(cells: Iterable[str]) -> list[int]:
            return [len(found) for cell in cells for found in re.findall(r"[0-9](?:[.,]([-+0-9eE]*)|$)", cell)]

        rows, digits = self.layout.rows[:-1], len(number.partition(".")[2])
        digits = len(number) if self.decimal_comma else digits
        every = decimals(cell for c in self.columns if c.kind in ("float", "list") for cell in c.cells[:-1])
        lasts = decimals(row[-1] for row in rows)
        is_rare = len(every) > 3 and sum(length <= digits for length in every) * 100 < len(every)
        return is_rare or (len(lasts) > 7 and digits < min(lasts) == max(lasts))

    def blocks(self, keys: Sequence[Column], values: Sequence[Column] = ()) -> Iterator[Block]:
        rows = 0
        for block in self._blocks(keys, values):
            rows += len(block.cells[0])
            yield block
        if self.rows not in (None, rows):
            raise CheckpointError(
                f"{self.origin}: its first line promises {self.rows} rows, but it has {rows}. "
                "Copy it again or, if it was edited on purpose, correct or remove that line"
            )

    def _blocks(self, keys: Sequence[Column], values: Sequence[Column]) -> Iterator[Block]:
        with self.text.open() as file, ThreadPoolExecutor(_THREADS) as pool:
            waiting, lines, size = deque[Future[Block]](), list[str](), 0
            numbered = islice(enumerate(self.text.lines(file), 1), len(self.layout.above), None)
            for number, line in numbered:
                lines.append(line)
                if (size := size + len(line) + 64) < BLOCK_CHARACTERS:
                    continue
                if self._is_closed(lines):
                    waiting.append(pool.submit(self._parse, lines, number - len(lines) + 1, keys, values))
                else:
                    yield from (waiting.popleft().result() for _ in range(len(waiting)))
                    yield self._cut(lines, number - len(lines) + 1, keys, values, (line for _, line in numbered))
                if len(waiting) > _THREADS:
                    yield waiting.popleft().result()
                lines, size = [], 0
            yield from (block.result() for block in waiting)
            if lines:
                yield (self._parse if self._is_closed(lines) else self._cut)(
                    lines, number - len(lines) + 1, keys, values
                )

    def _is_closed(self, lines: Sequence[str]) -> bool:
        """Whether the last record ends here, and each quote stands at the edge of a cell."""
        if self.columns[-1].kind == "list" and "]" not in lines[-1] and any("[" in line for line in lines):
            return False
        if not (quoting := [line for line in lines if '"' in line] * self.layout.dialect.quotes):
            return True
        codes = np.frombuffer("\n".join(["", *quoting, ""]).encode(), np.uint8)
        quotes, edges = np.flatnonzero(codes == ord('"')), list(f'\n"{self.layout.dialect.delimiter}'.encode())
        beside = np.concatenate([codes[quotes[::2] - 1], codes[quotes[1::2] + 1]])
        return len(quotes) % 2 == 0 and bool(np.isin(beside, edges).all())

    @cached_property
    def _fields(self) -> int:
        """How many a regular line has. None has if a CSV parser cuts the first lines otherwise than the layout."""
        dialect = self.layout.dialect
        quoting: Any = csv.QUOTE_MINIMAL if dialect.quotes else csv.QUOTE_NONE
        for line, row in zip(self.layout.lines[:20], self.layout.rows, strict=False):
            if (
                len(dialect.delimiter.encode()) == 1
                and len(row) == dialect.width
                and len(line) < csv.field_size_limit()
            ):
                cells = [
                    cell.strip() for cell in next(csv.reader([line], delimiter=dialect.delimiter, quoting=quoting))
                ]
                if cells[: len(row)] == row and not any(cells[len(row) :]):
                    return len(cells)
        return 0

    def _parse(self, lines: list[str], first: int, keys: Sequence[Column], values: Sequence[Column]) -> Block:
        with suppress(pa.ArrowInvalid):
            cells = self._regular(lines, keys, values) if self._fields else [[]]
            if len(cells[0]) == len(lines) and not any(map(_has_odd_cell, cells[: len(keys)])):
                return Block(cells, lambda row: self.text.at(first + row))
        return self._cut(lines, first, keys, values)

    def _regular(self, lines: list[str], keys: Sequence[Column], values: Sequence[Column]) -> list[Any]:
        delimiter, quotes = self.layout.dialect.delimiter, self.layout.dialect.quotes
        fields = self._fields
        if (
            [c.position for c in keys] == [0]
            and not values
            and delimiter != " "
            and not any('"' in line for line in lines)
        ):
            # A scan of the keys need not parse the rest of each line.
            lines, fields = [line[: line.find(delimiter)] for line in lines], 1
        data = "\n".join(lines).encode()
        types = {str(c.position): pa.float64() if c.is_numeric else pa.string() for c in values}
        types = {str(c.position): pa.string() for c in keys} | types
        names, point = list(map(str, range(fields))), "," if self.decimal_comma else "."
        table = pyarrow.csv.read_csv(
            pa.py_buffer(data),
            pyarrow.csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=names),
            pyarrow.csv.ParseOptions(delimiter=delimiter, quote_char=quotes and '"'),
            pyarrow.csv.ConvertOptions(
                column_types=types, include_columns=[*types], null_values=[], decimal_point=point
            ),
        )
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]

    def _cut(
        self, lines: list[str], first: int, keys: Sequence[Column], values: Sequence[Column], more: Iterable[str] = ()
    ) -> Block:
        dialect, needed = self.layout.dialect, (self.columns[-1].position or 0) + 1
        numbers, rows, number, gap = [], [], first - 1, 0
        try:
            for number, cells in dialect.records(lines, first, more):
                if not cells:
                    gap = gap or number
                    continue
                if gap and not keys:
                    raise CheckpointError(
                        f"{self.text.at(gap)} has only empty cells, and skipping it would renumber the rows below. "
                        "Fill it in or remove it"
                    )
                if len(cells) < needed or any(map(str.strip, cells[needed:])):
                    tab = ". If its key ends in a number, put a tab after the key" * dialect.joins
                    cause = f"has {len(cells)} cells, but the table has {needed} columns"
                    raise CheckpointError(f"{self.text.at(number)} {cause}. {_MEND}{tab * (dialect.delimiter == ' ')}")
                numbers.append(number)
                rows.append(cells)
        except csv.Error as error:
            raise CheckpointError(
                f"{self.origin}: the quotes below line {number} do not pair up ({error}). {_MEND}"
            ) from error

        def array(column: Column, is_value: bool) -> Any:
            cells = [row[column.position or 0] for row in rows]
            swaps = is_value and self.decimal_comma and column.is_numeric
            return pa.array([cell.translate(_SWAP_MARKS) for cell in cells] if swaps else cells, pa.string())

        arrays = [array(column, False) for column in keys] + [array(column, True) for column in values]
        return Block(arrays, lambda row: self.text.at(numbers[row]))


def _has_odd_cell(keys: Any) -> bool:
    """Such as that of a blank row, or one that holds the tab which ends a word."""
    return (
        not pc.min(pc.binary_length(pc.ascii_ltrim(keys, " "))).as_py() or pc.match_substring(keys, "\t").true_count > 0
    )
