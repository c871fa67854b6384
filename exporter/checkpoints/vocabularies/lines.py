"""Text with one id on each line, perhaps below a title, a count or a header."""

import re
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import takewhile
from typing import Literal

import pyarrow as pa

from kvexport.checkpoints.columns.cells import QUOTED
from kvexport.checkpoints.columns.sheet import SAMPLE_ROWS, Block, Column, Sheet, is_key_name
from kvexport.checkpoints.columns.syntax import NUMBER, stands_out
from kvexport.checkpoints.columns.text import ENDS, TextFile, quoted
from kvexport.checkpoints.vocabularies.reading import Reading
from kvexport.errors import CheckpointError

WHOLE_LINES = "@lines"
BLOCK_LINES = 1 << 15
_MOST_ABOVE = 5
_HEADER = re.compile(r"(?i)(.*[ _])?(names?|labels?|titles?|e?mail|customers?|accounts?|sku|token|word)|V1|sep=.")
_CSV_HEADER = re.compile(r"(?i)x|_c0|col(umn)?_?[01]|values?|text|class(es)?|categor(y|ies)|vocab(ulary)?|isbn1[03]")
_IN_APOSTROPHES = re.compile("'(.*)'")
_PAIR = re.compile(r"(.+?)(?:::?|=)([0-9]{1,18})")
_FIELDS = re.compile(r".*\t.*|[0-9]+[ ,;].+")


@dataclass
class Lines(Sheet):
    text: TextFile
    blanks: Literal["none", "between", "all"]  # Which blank lines are ids.
    skip: int = 0
    padding: str = ""  # What is stripped from each line.
    quotes: re.Pattern[str] | None = None  # Those that are dropped.
    rows: int | None = None  # As a first line counts them.

    def __post_init__(self) -> None:
        [(self.numbers, cells)] = self._cells([self.text.sample[: self.skip + SAMPLE_ROWS]])
        self.origin = str(self.text.file)
        are_numbers = self.blanks != "all" and all(NUMBER.fullmatch(cell.strip()) for cell in cells)
        column = Column(0, "A", "integer" if are_numbers else "text", cells, True, "exact")
        if self.quotes and (self.quotes is not QUOTED or not is_csv(self.text)):
            column = replace(column, kind="text", spelling="string")
        elif are_numbers or self.quotes:
            column = replace(column, spelling="loose")
        self.columns = [column]

    def blocks(self, keys: Sequence[Column], values: Sequence[Column] = ()) -> Iterator[Block]:
        count = 0
        with self.text.open() as file:
            for numbers, cells in self._cells(self.text.batches(file, BLOCK_LINES)):
                count += len(cells)
                yield Block([pa.array(cells, pa.string())], f"{self.origin}, line", numbers)
        if self.rows not in (None, count):
            raise CheckpointError(f"{self.origin} lists {count + 1} ids, and the first is not the number of the others")

    def _cells(self, batches: Iterable[list[str]]) -> Iterator[tuple[Sequence[int], list[str]]]:
        cells, end, padding = list[str](), 1, self.padding + ENDS
        for lines in batches:
            cells, end = (
                cells + [line.strip(padding) for line in lines[max(0, self.skip + 1 - end) :]],
                end + len(lines),
            )
            if self.quotes:
                cells = [inside[1].replace('""', '"') if (inside := self.quotes.fullmatch(c)) else c for c in cells]
            numbers = range(end - len(cells), end)
            filled = [at for at, cell in enumerate(cells) if cell.strip(" \t") or self.blanks == "all"]
            done = filled[-1] + 1 if filled else 0  # Blank lines wait until an id follows them.
            kept = filled if self.blanks == "none" and len(filled) < done else None
            yield ([numbers[at] for at in kept], [cells[at] for at in kept]) if kept else (numbers[:done], cells[:done])
            cells = cells[done:]

    def reading(self, selector: str, advice: str = "") -> Reading:
        return Reading(self, self.columns[0], selector=selector, advice=advice)


def is_csv(text: TextFile) -> bool:
    return ".csv" in text.file.name.lower()


def readings_of_lines(text: TextFile, selector: str | None, height: int | None) -> list[Reading]:
    """A matrix's rows tell which reading is right. Without them, every line that may not be an id makes another."""
    if selector == WHOLE_LINES:
        return [Lines(text, "all").reading(WHOLE_LINES)]
    filled = [line for line in text.sample if line.strip()]
    usual = filled[len(filled) // 2 :]
    # What every line has is no part of an id.
    marks = "".join(mark for mark in " \t,;" if all(mark in (line[0], line[-1]) for line in usual))
    fitting = (one for one in (QUOTED, _IN_APOSTROPHES) if all(one.fullmatch(line.strip(marks)) for line in usual))
    quotes = next(fitting, QUOTED if is_csv(text) else None)
    plain = Lines(text, "none", padding=marks and marks + " \t", quotes=quotes)
    cells = [cell.strip() for cell in plain.columns[0].cells]
    names = ["@1", *cells[:_MOST_ABOVE]]  # The selector for each number of lines above the ids.

    def below(above: int, advice: str = "", count: int | None = None) -> list[Reading]:
        sheets = [replace(plain, skip=plain.numbers[above - 1] if above else 0, rows=count)]
        if height and not is_csv(text):  # A blank line may be the empty id.
            sheets = [replace(sheets[0], blanks="between"), *sheets * (len(filled) < len(text.sample))]
        return [sheet.reading(names[above], advice) for sheet in sheets]

    if selector is not None:
        if (name := selector.removesuffix(":-")) not in names:
            raise CheckpointError(f"{text.file} has one column, and no {selector!r}; use @1 if it has no header")
        return below(names.index(name))
    if len(cells) > 1 and (all(map(_FIELDS.fullmatch, cells[1:])) or _are_pairs(cells, height or 0)):
        raise CheckpointError(
            f"{text.file}: lines such as {quoted(cells[1])} seem to hold more than an id. Part their fields with "
            f"tabs or, if each whole line is an id, add :{WHOLE_LINES} to the source"
        )
    least, most = _lines_above(plain, cells, for_rows=bool(height))
    advice = "If the first line is a header, pass FILE:COLUMN. "
    if least:
        advice = f"The line {quoted(cells[least - 1])} was taken for a header; if it is an id, add :@1 to the source. "
    readings = [reading for above in range(least, most + 1) for reading in below(above, advice)]
    count = int(cells[0]) if cells and re.fullmatch("[1-9][0-9]{0,10}", cells[0]) else 0
    is_near = count > 1 and (not height or abs(height - count) < _MOST_ABOVE)
    advice = "Its first line was taken for their number; if it is an id, add :@1 to the source. "
    counted = [one for one in below(1, advice, count) if not one.extent.fault] if is_near else []
    # Among the numbers up to a few times their count, one that equals the count is no surprise.
    stands_out = any(r.extent.survey.others or r.extent.survey.highest > 4 * count > 80 for r in counted)
    return counted if height and stands_out else readings + counted


def _are_pairs(cells: Sequence[str], height: int) -> bool:
    """As `pear:2` and `fig:0` are, an id and its row, but not `user:2` and `user:0`."""
    pairs = [pair for pair in map(_PAIR.fullmatch, cells) if pair and int(pair[2]) < height]
    return all(len({pair[side] for pair in pairs}) == len(cells) for side in (1, 2))


def _lines_above(sheet: Lines, cells: Sequence[str], *, for_rows: bool) -> tuple[int, int]:
    """How many of the first lines are surely no ids, and how many may be none."""
    rest, csv = cells[max(1, min(_MOST_ABOVE, len(cells) // 2)) :], is_csv(sheet.text)
    are_numbers = bool(rest) and all(map(NUMBER.fullmatch, rest))

    def is_name(cell: str) -> bool:
        is_known = is_key_name(cell) or bool(_HEADER.fullmatch(cell)) or (csv and bool(_CSV_HEADER.fullmatch(cell)))
        return is_known and not (len(rest) > 2 and all(map(is_key_name, rest)))

    def is_unlike(cell: str) -> bool:
        # In a short list every line below must speak for a header.
        below = rest if are_numbers or len(rest) > 20 else cells[cells.index(cell) + 1 :]
        return is_name(cell) or stands_out(cell, below)

    def is_doubtful(at: int) -> bool:
        cell, is_apart = cells[at], sheet.text.sample[sheet.numbers[at] :][:1] == [""]
        is_title = not are_numbers and (is_apart or (" " in cell and not any(" " in other for other in rest)))
        is_pandas = cell == "0" and (csv or not (for_rows and are_numbers))
        is_word = csv and not for_rows and cell.replace(" ", "_").isidentifier()
        return is_unlike(cell) or is_title or (at == 0 and (is_pandas or is_word))

    first = range(min(_MOST_ABOVE, max(bool(cells), len(cells) - 1)))
    doubtful = list(takewhile(is_doubtful, first))
    most = max(len(doubtful), next((at + 1 for at in first if is_name(cells[at])), 0))
    if for_rows:  # A header never becomes an id.
        return max((at + 1 for at in doubtful if is_unlike(cells[at])), default=0), most
    has_header = most and (is_name(cells[most - 1]) or (are_numbers and " " in cells[most - 1]))
    is_plain = has_header and (are_numbers or csv) and all(" " in title for title in cells[: most - 1])
    return most if is_plain else 0, most
