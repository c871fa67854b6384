"""Sheets of text. pyarrow parses each block of regular lines, and `cells` cuts the others, or finds their fault."""

import csv
import re
from collections import deque
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor, wait
from contextlib import ExitStack, suppress
from dataclasses import dataclass, replace
from itertools import chain, count, islice
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pyarrow.csv as pa_csv

from kvexport.checkpoints.columns.cells import DELIMITERS
from kvexport.checkpoints.columns.compression import compression_of
from kvexport.checkpoints.columns.layout import Layout
from kvexport.checkpoints.columns.sheet import Block, Column, Sheet
from kvexport.checkpoints.columns.text import BLOCK_CHARACTERS, ENDS, TextFile, quoted
from kvexport.checkpoints.files import Location
from kvexport.errors import CheckpointError
from kvexport.findings import Finding, hold, note

_THREADS = 2
_SWAP_MARKS = str.maketrans(",.", ".,")  # A point among decimal commas is then refused, not guessed at.
_LAST_NUMBER = re.compile(r"[0-9]*[.,]?[-+0-9eE]*[0-9]\.?\Z")
_DECIMALS = re.compile(r"[0-9](?:[.,](?=[0-9])([-+0-9eE]*)|\.?$)")
_MEND = "Mend the line, or copy the file again if it was cut short"


@dataclass
class Delimited(Sheet):
    text: TextFile
    layout: Layout
    is_read_again: bool = False  # With its values, so a scan of the keys need not look past them.

    def __post_init__(self) -> None:
        self.origin, self.columns, self.rows = str(self.text.file), self.layout.columns, self.layout.promised_rows
        cells = [cell for column in self.columns if column.kind == "float" for cell in column.cells]
        self.decimal_comma = sum("," in cell for cell in cells) > sum("." in cell for cell in cells)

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
        last = _LAST_NUMBER.search(tail.replace(b"\0", b"").decode("latin-1"))
        if last and self.columns[-1].kind in ("float", "list") and self._is_short(last[0]):
            yield hold(
                f"{file} seems to be cut short: it ends in {quoted(last[0])}, which is shorter than its other numbers, "
                "with no line end. Copy it again or, if it is whole, end its last line"
            )

    def _is_short(self, number: str) -> bool:
        """Whether hardly any other value has so few decimals, or all others of its column have one greater number."""
        floats = [column for column in self.columns if column.kind in ("float", "list")]
        decimals = [[len(found) for cell in c.cells[:-1] for found in _DECIMALS.findall(cell)] for c in floats]
        every, lasts, own = [*chain(*decimals)], decimals[-1], len(_DECIMALS.findall(number)[-1])
        is_rare = len(every) > 3 and sum(length <= own for length in every) * 100 < len(every)
        return is_rare or (len(lasts) > 7 and own < min(lasts) == max(lasts))

    def blocks(self, keys: Sequence[Column], values: Sequence[Column] = ()) -> Iterator[Block]:
        rows = 0
        for block in (future.result() for future in self._parsed_ahead(keys, values)):
            rows += len(block.numbers)
            yield block
        if self.rows not in (None, rows):
            raise CheckpointError(
                f"{self.origin}: its first line promises {self.rows} rows, but it has {rows}. "
                "Copy it again or, if it was edited on purpose, correct or remove that line"
            )

    def _parsed_ahead(self, keys: Sequence[Column], values: Sequence[Column]) -> Iterator[Future[Block]]:
        pool = ThreadPoolExecutor(_THREADS)
        with self.text.open() as file, ExitStack() as stack:
            # The garbage collector may end an abandoned read in any thread, where to join others can deadlock.
            stack.callback(pool.shutdown, wait=False)
            waiting, numbers = deque[Future[Block]](), count(len(list(islice(file, len(self.layout.above)))) + 1)
            rest = (line for line, _ in zip(self.text.lines(file), numbers, strict=False))
            longest = max(map(len, self.text.sample), default=0)
            for lines in self.text.batches(file, BLOCK_CHARACTERS // (longest + 64) + 1):
                first, *_ = islice(numbers, len(lines))
                if self._is_closed(lines):
                    waiting.append(pool.submit(self._parse, lines, first, keys, values))
                else:  # It may take more lines, so the next block waits for it.
                    waiting.append(pool.submit(self._cut, lines, first, keys, values, rest))
                    wait(waiting)
                if len(waiting) > _THREADS:
                    yield waiting.popleft()
            yield from waiting

    def _is_closed(self, lines: Sequence[str]) -> bool:
        """Whether the last record ends here, and each quote stands at the edge of a cell."""
        if self.columns[-1].kind == "list" and "]" not in lines[-1] and any("[" in line for line in lines):
            return False
        if not (quoting := [line for line in lines if '"' in line] * self.layout.dialect.quotes):
            return True
        codes = np.frombuffer("".join(["\n", *quoting, "\n"]).encode(), np.uint8)
        quotes, edges = np.flatnonzero(codes == ord('"')), list(f'\n"{self.layout.dialect.delimiter}'.encode())
        beside = np.concatenate([codes[quotes[::2] - 1], codes[quotes[1::2] + 1]])
        return len(quotes) % 2 == 0 and bool(np.isin(beside, edges).all())

    def _parse(self, lines: list[str], first: int, keys: Sequence[Column], values: Sequence[Column]) -> Block:
        delimiter = self.layout.dialect.delimiter
        with suppress(pa.ArrowInvalid):
            if delimiter in (*DELIMITERS, " " * (self.columns[-1].kind != "list")) and not lines[0].startswith("("):
                cells = self._regular(lines, keys, values)
                if len(cells[0]) == len(lines) and not any(map(_has_odd_cell, cells[: len(keys)])):
                    return Block(cells, f"{self.origin}, line", range(first, first + len(lines)))
        return self._cut(lines, first, keys, values)

    def _regular(self, lines: list[str], keys: Sequence[Column], values: Sequence[Column]) -> list[Any]:
        delimiter, width, quotes, _ = self.layout.dialect
        if delimiter == " ":
            lines = [line.rstrip(" \n") + "\n" for line in lines]
        elif self.is_read_again and not values and keys[0].position == 0 and not any('"' in line for line in lines):
            lines, width = [line[: line.find(delimiter)] + "\n" for line in lines], 1
        types = {str(c.position): pa.float64() if c.is_numeric else pa.string() for c in values}
        types = {str(c.position): pa.string() for c in keys} | types
        data, point = "".join(lines).encode(), "," if self.decimal_comma else "."
        table = pa_csv.read_csv(
            pa.py_buffer(data),
            pa_csv.ReadOptions(use_threads=False, block_size=len(data) + 1, column_names=[*map(str, range(width))]),
            pa_csv.ParseOptions(delimiter=delimiter, quote_char=quotes and '"'),
            pa_csv.ConvertOptions(column_types=types, include_columns=[*types], null_values=[], decimal_point=point),
        )
        return [column.chunk(0) if column.num_chunks == 1 else column.combine_chunks() for column in table.columns]

    def _cut(
        self, lines: list[str], first: int, keys: Sequence[Column], values: Sequence[Column], more: Iterable[str] = ()
    ) -> Block:
        dialect, needed = self.layout.dialect, (self.columns[-1].position or 0) + 1
        place, numbers, rows, number, gap = f"{self.origin}, line", [], [], first - 1, 0
        try:
            for number, cells in dialect.records((line.rstrip(ENDS) for line in lines), first, more):
                if not cells:
                    gap = gap or number
                    continue
                if gap and not keys:
                    raise CheckpointError(f"{place} {gap} is empty, and skipping it would renumber the rows. {_MEND}")
                if len(cells) < needed or any(map(str.strip, cells[needed:])):
                    tab = ". If its key ends in a number, put a tab after the key" * (dialect.delimiter == " ")
                    raise CheckpointError(f"{place} {number} has {len(cells)} cells, not {needed}. {_MEND}{tab}")
                numbers.append(number)
                rows.append(cells)
        except csv.Error as error:
            raise CheckpointError(f"{place} {number + 1}: the quotes from here on do not pair up. {_MEND}") from error
        texts = [[row[column.position or 0] for row in rows] for column in (*keys, *values)]
        for at, column in enumerate(values, len(keys)):
            if self.decimal_comma and column.is_numeric:
                texts[at] = [cell.translate(_SWAP_MARKS) for cell in texts[at]]
        return Block([pa.array(cells, pa.string()) for cells in texts], place, numbers)


def _has_odd_cell(keys: Any) -> bool:
    """Such as that of a blank row, or one that holds the tab which ends a word."""
    shortest = pc.min(pc.binary_length(pc.ascii_ltrim(keys, " "))).as_py()
    return not shortest or bool(pc.match_substring(keys, "\t").true_count)
