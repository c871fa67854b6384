"""The ways in which a text file's lines can be cut into a key and a vector, and the one that fits.

Every delimiter gives a reading. None wins by being tried first: they are ranked by their flaws, and a tie is refused.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import pairwise, starmap
from statistics import multimode
from typing import NamedTuple

from kvexport.checkpoints.columns.cells import DELIMITERS
from kvexport.checkpoints.columns.layout import Layout, find_layout
from kvexport.checkpoints.columns.syntax import BRACKETED, INTEGER, NUMBER, is_fraction, numbers_in
from kvexport.checkpoints.columns.text import MAX_COLUMNS, UNMARKED, TextFile, quoted
from kvexport.checkpoints.options import ReadOptions
from kvexport.errors import CheckpointError, OptionError
from kvexport.findings import to_paste

_JUDGED_ROWS = 20
_NAMED = {"tab": "\t", "\\t": "\t", "space": " "}
_JSON_OBJECT = re.compile(r'\s*(?:\[\s*)?\{\s*"')
# Such as the colon of `42:0.1 0.2`: punctuation that nothing but numbers follows.
_MARK = re.compile(r"(->|[:=#$@^~&*>\x1f]{1,4}|\|{2,4}) *\"?[\[(]* *[+-]?\.?[0-9](?=[-+0-9.eE,;|: \t\])\"]*$)")
_MARKS = (*DELIMITERS, ":", "=", "->", "$")
_LAST_VALUE = re.compile(r"[^\w.+ -][+-]?(?:[0-9]*\.[0-9]+(?:e[+-]?[0-9]+)?|[0-9]e-[0-9]+|0)$|:-[0-9]+$", re.IGNORECASE)
_FRACTION = re.compile(r"[0-9]\.[0-9]")


class Flaws(NamedTuple):
    """The worst first."""

    key_holds_a_value: bool
    no_header: bool
    looks_miscut: bool


@dataclass(frozen=True)
class Reading:
    layout: Layout

    @property
    def delimiter(self) -> str:
        return self.layout.dialect.delimiter

    @cached_property
    def rows(self) -> list[tuple[str, list[str]]]:
        """The first cell and the numbers after it, for the first rows."""
        return [(row[0], numbers_in(row[1:])) for row in self.layout.rows[:_JUDGED_ROWS]]

    @cached_property
    def flaws(self) -> Flaws:
        layout, miscut = self.layout, self._looks_miscut()
        header = None if miscut and self.delimiter not in DELIMITERS else layout.header  # Any title has spaces.
        # Between spaces, a word with a number after it is a row too long, and is refused with its line.
        keys = [key.replace(" ", "_" if self.delimiter == " " else ":") for key in self._keys]
        ends = [key for key in keys if _LAST_VALUE.search(key)]
        holds_value = len(ends) * 2 > len(self.rows) and any(not re.search(r"\W0$", key) for key in ends)
        return Flaws(holds_value and len(header or ()) != layout.dialect.width, header is None, miscut)

    @property
    def holds_vectors(self) -> bool:
        """A log, a letter or a list of ids does not."""
        layout, rows = self.layout, self.layout.rows[:_JUDGED_ROWS]
        if len(layout.columns) < 2:
            return self.delimiter == "," and len(rows) > 1 and all(BRACKETED.match(row[0]) for row in rows[:2])
        if self.delimiter == " " and not layout.promised_dim and all("\t" in line.strip() for line in layout.lines):
            return False
        least = 1 if self.delimiter in DELIMITERS or layout.promised_dim else 2
        full = sum(len(numbers_in(row[not is_fraction(row[0]) :])) >= least for row in rows)
        return layout.columns[0].kind == "list" or full * 2 > len(rows) > len(layout.titles) - _JUDGED_ROWS

    @cached_property
    def _keys(self) -> list[str]:
        """The first cells, unless they are values or whole lists."""
        comma = "." if self.delimiter in "\t;" else ","
        cells = (key for key, _ in self.rows if not NUMBER.fullmatch(key.replace(",", comma)))
        return [cell for cell in cells if not (BRACKETED.match(cell) and cell.endswith(("]", ")")))]

    def _looks_miscut(self) -> bool:
        layout, keys, columns = self.layout, self._keys, self.layout.columns
        others = [other for other in DELIMITERS if other != self.delimiter]
        is_list_cut = any(a.kind == "list" and b.kind in ("float", "list") for a, b in pairwise(columns))
        if (
            any(len(_FRACTION.findall(title)) > 1 for title in layout.titles)
            or not _is_whole_row(*self.rows[0])
            or (bool(keys) and any(all(other in key for key in keys) for other in others))
            or any(len(c.cells) > 1 and all(cell.endswith(_MARKS) for cell in c.cells) for c in columns[:-1])
            or (is_list_cut and not layout.header)
        ):
            return True
        if len(columns) != 2 or columns[-1].kind != "list":
            return False
        # In `user:7 0.1 0.2` the 7 belongs to the key: it is unlike the values, or the key repeats without it.
        vectors = [values for _, values in self.rows if values]
        if not all(INTEGER.fullmatch(values[0]) for values in vectors):
            return False
        are_distinct = len({values[0] for values in vectors}) == len(vectors)
        is_unlike = are_distinct and any(is_fraction(value) for values in vectors for value in values)
        return is_unlike or (self.delimiter not in DELIMITERS and columns[0].repeats)

    def __str__(self) -> str:
        name = next((name for name, text in _NAMED.items() if text == self.delimiter), self.delimiter)
        key, values = self.rows[0]
        shown = ", ".join(values if len(values) <= 3 else [*values[:2], "..."])
        return f"{to_paste('--delimiter', name)} gives the key {quoted(key)} and {len(values)} values ({shown:.100})"


def readings_of(text: TextFile, options: ReadOptions) -> list[Reading]:
    """The best first."""
    delimiter = _NAMED.get(options.delimiter or "", options.delimiter)
    if delimiter is not None and (not delimiter or re.search(r'["\r\n\w.]', delimiter.replace("_", ""))):
        raise OptionError(f"--delimiter takes tab, space or punctuation such as ',' or ':', not {options.delimiter!r}")
    if options.header not in (None, "yes", "no"):
        raise OptionError(f"--header takes yes or no, not {options.header!r}")
    if _JSON_OBJECT.match(text.head):
        return []
    for number, line in enumerate(text.sample, 1):
        if len(line) > MAX_COLUMNS and "[" not in line and max(map(line.count, (*DELIMITERS, " "))) > MAX_COLUMNS:
            raise CheckpointError(
                f"{text.at(number)} has more than {MAX_COLUMNS:,} columns. Write a line for each vector, not for each "
                "of its values, or save the matrix as .npy"
            )
    delimiter = delimiter or (" " if options.format == "word2vec" else None)
    has_header = None if options.header is None else options.header == "yes"
    return _readings(tuple(text.sample), delimiter, has_header, options.key_column in (None, "A"))


def settled(text: TextFile, options: ReadOptions) -> Layout:
    readings = readings_of(text, options)
    if readings and (options.delimiter or _is_clear(*readings)):
        return readings[0].layout
    readings = [reading for reading in readings if any(starmap(_is_whole_row, reading.rows))]
    if not readings:
        raise CheckpointError(f"{text.file} has no rows of a key and numbers" + ("" if text.head else f". {UNMARKED}"))
    if len(readings) == 1 and readings[0].flaws.key_holds_a_value:
        raise CheckpointError(
            f"{text.file}: keys such as {quoted(readings[0].rows[0][0])} seem to end in a value. Pass --delimiter "
            f"with what follows the key. Only if that is the whole key: {readings[0]}"
        )
    choices = "; ".join(map(str, readings))
    raise CheckpointError(f"{text.file} has no single clear layout, so pass the flag that is right: {choices}")


@lru_cache(maxsize=1)  # A file is recognised, then read.
def _readings(sample: tuple[str, ...], stated: str | None, has_header: bool | None, joins: bool) -> list[Reading]:
    marks = [max(found, key=len) for line in sample[:_JUDGED_ROWS] if (found := _MARK.findall(line[:1000]))]
    usual = [d for d in (*DELIMITERS, " ", *multimode(marks)[:1]) if d == "," or any(d in line for line in sample)]
    layouts = (find_layout(sample, delimiter, has_header, joins=joins) for delimiter in ([stated] if stated else usual))
    readings = [Reading(layout) for layout in layouts if layout and layout.rows]
    return sorted((one for one in readings if stated or one.holds_vectors), key=_rank)


def _rank(reading: Reading) -> tuple[Flaws, bool]:
    """Of readings that give the same, spaces count only under a line of counts, as word vectors have it."""
    return reading.flaws, (reading.delimiter == " ") != bool(reading.layout.promised_dim)


def _is_clear(best: Reading, *others: Reading) -> bool:
    if best.flaws.key_holds_a_value or any(o.flaws == best.flaws and o.rows != best.rows for o in others):
        return False
    # A reading that looks miscut does not win only because the others are worse.
    return not (best.flaws.looks_miscut and best.flaws.no_header and others and best.delimiter not in DELIMITERS)


def _is_whole_row(key: str, values: Sequence[str]) -> bool:
    leaves_bracket_open = len(key) > 1 and sum(map(key.count, "([{")) > sum(map(key.count, ")]}"))
    return not leaves_bracket_open and all(map(NUMBER.fullmatch, values))
