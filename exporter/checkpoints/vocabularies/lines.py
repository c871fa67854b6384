"""Text with one id on each line, perhaps below a title, a count or a header."""

from __future__ import annotations

import re
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import cached_property, partial
from itertools import islice, takewhile

import pyarrow as pa

from kvexport.checkpoints.columns.cells import QUOTED
from kvexport.checkpoints.columns.sheet import SAMPLE_ROWS, Block, Column, Sheet, batched, is_key_name
from kvexport.checkpoints.columns.syntax import NUMBER, Kind, cell_kind, usual_kind
from kvexport.checkpoints.columns.text import TextFile, quoted
from kvexport.checkpoints.vocabularies.reading import Reading
from kvexport.errors import CheckpointError

WHOLE_LINES = "@lines"
BLOCK_LINES = 1 << 15
_MOST_ABOVE = 5
_SPECIAL = re.compile(r"(?i)[<\[_(].*|pad(ding)?|unk(nown)?|oov|none|null|nan?|mask|other|default")
_HEADER = re.compile(r"(?i)(.*[ _])?(names?|labels?|titles?|e?mail|customers?|accounts?|sku|token|word)|V1|sep=.")
_FIELDS = re.compile(r".*\t.*|[0-9]+[ ,;].+")


@dataclass
class Lines(Sheet):
    text: TextFile
    skip: int = 0
    padding: str = ""  # What is stripped from each line.
    unquotes: bool = False
    blanks: int = 0  # Which blank lines are ids: 0 none, 1 those between others, 2 all.
    promised: int | None = None

    def __post_init__(self) -> None:
        self.origin = str(self.text.file)

    @cached_property
    def columns(self) -> Sequence[Column]:
        cells = [cell for _, cell in islice(self.cells(iter(self.text.sample)), SAMPLE_ROWS)]
        kind: Kind = "text" if self.blanks == 2 or not all(map(NUMBER.fullmatch, map(str.strip, cells))) else "integer"
        if self.unquotes and not is_csv(self.text):
            return [Column(0, "A", "text", cells, True, "string")]
        is_loose = self.blanks < 2 and (kind == "integer" or (is_csv(self.text) and "" not in cells))
        return [Column(0, "A", kind, cells, True, "loose" if is_loose else "exact")]

    def cells(self, lines: Iterator[str]) -> Iterator[tuple[int, str]]:
        waiting: list[tuple[int, str]] = []
        for number, line in islice(enumerate(lines, 1), self.skip, None):
            cell = line.strip(self.padding)
            if self.blanks < 2 and (not cell.strip(" \t") or (self.unquotes and cell == '""')):
                waiting += [(number, cell)] * self.blanks
                continue
            if waiting:
                yield from waiting
                waiting.clear()
            yield number, inside[1].replace('""', '"') if self.unquotes and (inside := QUOTED.fullmatch(cell)) else cell

    def blocks(self, keys: Sequence[Column], values: Sequence[Column] = ()) -> Iterator[Block]:
        count = 0
        with self.text.open() as file:
            for batch in batched(self.cells(self.text.lines(file)), BLOCK_LINES):
                count += len(batch)
                yield Block([pa.array([cell for _, cell in batch], pa.string())], partial(self._at, batch))
        if self.promised not in (None, count):
            raise CheckpointError(f"{self.origin} lists {count + 1} ids, and the first is not the number of the others")

    def _at(self, batch: Sequence[tuple[int, str]], row: int) -> str:
        return self.text.at(batch[row][0])


def is_csv(text: TextFile) -> bool:
    return ".csv" in text.file.name.lower()


def readings_of_lines(text: TextFile, selector: str | None, *, for_rows: bool) -> list[Reading]:
    """A matrix's rows tell which reading is right. Without them, every line that may not be an id makes another."""
    if selector == WHOLE_LINES:
        return [_reading(Lines(text, blanks=2), WHOLE_LINES)]
    filled = [line for line in text.sample if line.strip()]
    usual = filled[len(filled) // 2 :]
    # What every line has is no part of an id.
    padding = "".join(mark for mark in " \t,;" if all(mark in (line[0], line[-1]) for line in usual))
    unquotes = is_csv(text) or all(QUOTED.fullmatch(line.strip(padding)) for line in usual)
    plain = Lines(text, padding=padding + " \t" * bool(padding), unquotes=unquotes)
    lines = list(islice(plain.cells(iter(text.sample)), SAMPLE_ROWS))
    rest = [cell.strip() for _, cell in lines[max(1, min(_MOST_ABOVE, len(lines) // 2)) :]]

    def below(at: int, promised: int | None = None) -> list[Reading]:
        name, skip = (lines[at - 1][1].strip(), lines[at - 1][0]) if at else ("@1", 0)
        sheet = replace(plain, skip=skip, promised=promised)
        has_blanks = for_rows and not is_csv(text) and len(filled) < len(text.sample)
        return [_reading(one, name) for one in [replace(sheet, blanks=1)] * has_blanks + [sheet]]

    if selector is not None:
        names = ["@1", *(cell.strip() for _, cell in lines[:_MOST_ABOVE])]
        if (name := selector.removesuffix(":-")) not in names:
            raise CheckpointError(f"{text.file} has one column, and no {selector!r}; use @1 if it has no header")
        return below(names.index(name))
    if len(filled) > 1 and all(_FIELDS.fullmatch(cell) for _, cell in lines[1:]):
        raise CheckpointError(
            f"{text.file}: lines such as {quoted(lines[1][1])} seem to hold more than an id. Part their fields with "
            f"tabs or, if each whole line is an id, add :{WHOLE_LINES} to the source"
        )

    kind = usual_kind(map(cell_kind, rest))
    are_numbers = bool(rest) and all(map(NUMBER.fullmatch, rest))

    def is_name(cell: str) -> bool:
        return bool(cell) and (is_key_name(cell) or bool(_HEADER.fullmatch(cell)) or (cell == "x" and is_csv(text)))

    def is_no_id(cell: str) -> bool:
        all_have_digits = len(rest) > 2 and all(re.search("[0-9]", other) for other in rest)
        is_unlike = (
            kind != cell_kind(cell) == "text" if are_numbers else all_have_digits and not re.search("[0-9]", cell)
        )
        return is_name(cell) or (is_unlike and not _SPECIAL.fullmatch(cell))

    def may_be_no_id(line: tuple[int, str]) -> bool:
        number, cell = line[0], line[1].strip()
        is_title = (" " in cell and not any(" " in other for other in rest)) or text.sample[number:][:1] == [""]
        is_pandas = cell == "0" and (is_csv(text) or not (for_rows and are_numbers))
        is_word = not for_rows and is_csv(text) and line is lines[0] and cell.replace(" ", "_").isidentifier()
        return is_no_id(cell) or (is_title and not are_numbers) or (is_pandas and line is lines[0]) or is_word

    doubted = [cell.strip() for _, cell in takewhile(may_be_no_id, lines[: min(_MOST_ABOVE, max(1, len(lines) - 1))])]
    named = [at for at, (_, cell) in enumerate(lines[:-1][:_MOST_ABOVE], 1) if is_name(cell.strip())]
    doubted = [cell.strip() for _, cell in lines[: max(len(doubted), *named[:1], 0)]]
    if for_rows:  # A header never becomes an id.
        least = sum(1 for _ in takewhile(is_no_id, doubted))
    else:
        is_plain = bool(doubted) and (are_numbers or is_csv(text)) and (is_name(doubted[-1]) or " " in doubted[-1])
        least = len(doubted) * (is_plain and all(" " in title for title in doubted[:-1]))
    readings = [reading for at in range(least, len(doubted) + 1) for reading in below(at)]
    if lines and lines[0][1].isdecimal() and len(lines[0][1]) < 12 and int(lines[0][1]) > 1:
        counted = below(1, int(lines[0][1]))
        readings += [one for one in counted if for_rows or not one.extent.fault]
    if least:
        advice = (
            f"Its first line, {quoted(doubted[0])}, was taken for a header; if it is an id, add :@1 to the source. "
        )
    else:
        advice = "If the first line is a header, pass FILE:COLUMN. "
    return [replace(reading, advice=advice) for reading in readings]


def _reading(sheet: Lines, selector: str) -> Reading:
    return Reading(sheet, sheet.columns[0], selector=selector)
