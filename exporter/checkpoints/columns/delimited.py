"""Sheets of text. pyarrow parses each block of regular lines, and `cells` cuts the others, or finds their fault."""

from __future__ import annotations

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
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
            waiting, read = deque[Future[Block]](), 0

            def rest() -> Iterator[str]:
                nonlocal read
                for line in self.text.lines(file):
                    read += 1
                    yield line

            deque(islice(rest(), len(self.layout.above)), 0)
            while text := file.read(BLOCK_CHARACTERS):
                last = next(self.text.lines(file), "")
                data, first = (text + last).rstrip("\x1a").removesuffix("\n").encode(), read + 1
                lines = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n"))) + 1
                read += lines + (text.endswith("\n") and not last)
                if self._is_closed(data):
                    waiting.append(pool.submit(self._parse, data, first, lines, keys, values))
                else:
                    yield from (waiting.popleft().result() for _ in range(len(waiting)))
                    yield self._cut(data, first, keys, values, rest())
                if len(waiting) > _THREADS:
                    yield waiting.popleft().result()
            yield from (block.result() for block in waiting)

    def _is_closed(self, data: bytes) -> bool:
        """Whether the last record ends here, and each quote stands at the edge of a cell."""
        if b"[" in data and data.rfind(b"[") > data.rfind(b"]"):
            return False
        if b'"' not in data or not self.layout.dialect.quotes:
            return True
        codes = np.frombuffer(b"\n" + data + b"\n", np.uint8)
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

    def _parse(self, data: bytes, first: int, lines: int, keys: Sequence[Column], values: Sequence[Column]) -> Block:
        dialect = self.layout.dialect
        types = {str(c.position): pa.string() for c in (*keys, *values)}
        types |= {str(c.position): pa.float64() for c in values if c.is_numeric}
        try:
            table = self._fields and pyarrow.csv.read_csv(
                pa.py_buffer(data),
                pyarrow.csv.ReadOptions(
                    use_threads=False, block_size=len(data) + 1, column_names=list(map(str, range(self._fields)))
                ),
                pyarrow.csv.ParseOptions(delimiter=dialect.delimiter, quote_char=dialect.quotes and '"'),
                pyarrow.csv.ConvertOptions(
                    column_types=types,
                    include_columns=list(types),
                    null_values=[],
                    decimal_point="," if self.decimal_comma else ".",
                ),
            )
        except pa.ArrowInvalid:
            table = None
        if table and len(table) == lines:
            cells = [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]
            if not any(pc.any(pc.match_substring_regex(key, '^ *$|\t|^ +"')).as_py() for key in cells[: len(keys)]):
                return Block(cells, lambda row: self.text.at(first + row))
        return self._cut(data, first, keys, values)

    def _cut(
        self, data: bytes, first: int, keys: Sequence[Column], values: Sequence[Column], more: Iterable[str] = ()
    ) -> Block:
        dialect, needed = self.layout.dialect, (self.columns[-1].position or 0) + 1
        numbers, rows, number, gap = [], [], first - 1, 0
        try:
            for number, cells in dialect.records(data.decode().split("\n"), first, more):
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
