"""How a file's first lines are laid out under one delimiter: titles, a line of counts, a header, and columns."""

import csv
import re
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, takewhile
from statistics import median_high, multimode

from kvexport.checkpoints.columns.cells import QUOTED, Dialect
from kvexport.checkpoints.columns.sheet import SAMPLE_ROWS, VECTOR_NAME, Column, is_key_name, letters
from kvexport.checkpoints.columns.syntax import INTEGER, cell_kind, is_fraction, is_whole, numbers_in, usual_kind

# The number of rows and perhaps their width, as word2vec and OpenKE begin.
_COUNTS = re.compile(r" *([0-9]{1,12})(?:[ \t,;]+([1-9][0-9]{0,5}))?[ \t,;]*")
_MISSING = re.compile(r"(?i)#?n/?a|<na>|null|none|\\n|#.*[!?]")
_JUDGED_ROWS = 20

Record = list[str]
IsName = Callable[[str], bool]


@dataclass(frozen=True)
class Layout:
    dialect: Dialect
    above: Sequence[str]  # The lines before the first row.
    titles: Sequence[str]  # Those of them that are neither the header nor the counts.
    header: Record | None
    rows: Sequence[Record]  # A sample.
    lines: Sequence[str]  # On which those rows begin.
    promised_rows: int | None
    promised_dim: int | None

    @cached_property
    def columns(self) -> list[Column]:
        width, header = self.dialect.width, self.header
        cells = [[row[at] for row in self.rows if at < len(row)] for at in range(width)]
        kinds = [usual_kind(map(cell_kind, column[:50])) for column in cells]
        if header is None:
            names = [letters(at) if kinds[at] != "other" else "" for at in range(width)]
        else:  # R gives its row names no name.
            names = [""] * (len(header) == width - 1 and kinds[-1] != "other") + header + [""] * width
        return [
            Column(at, names[at], kinds[at], cells[at], header is None, "string" if is_marked else "loose")
            for at in range(width)
            if names[at] or kinds[at] != "other"
            for is_marked in [bool(header and names[at]) and kinds[at] == "integer" and self._quotes_only(cells[at])]
        ]

    @property
    def may_have_header(self) -> bool:
        """Whether a first row such as `film,0,1,2` could as well name the columns."""
        if self.header is not None or self.promised_rows is not None or len(self.rows) < 2:
            return False
        first, second = (numbers_in(row[not is_whole(row[0]) :]) for row in self.rows[:2])
        first = first if _counts_from(first, 0) else numbers_in(self.rows[0][1:])
        below = [float(cell) for cell in second if is_whole(cell)]
        goes_on = len(below) == len(second) and (len(first) in below[:2] or set(below) <= set(range(len(first))))
        return len(first) > 1 + is_fraction(self.rows[0][-1]) and _counts_from(first, 0) and not goes_on

    def _quotes_only(self, cells: Sequence[str]) -> bool:
        """A writer that quotes these digits, but not the numbers beside them, says that they are strings."""
        bare = QUOTED.sub("", self.lines[0])
        is_quoted = all(f'"{cell}"' in line for cell, line in zip(cells, self.lines, strict=False))
        return is_quoted and any(map(str.isdigit, bare))


def find_layout(
    sample: Sequence[str], delimiter: str, has_header: bool | None, is_name: IsName = is_key_name, joins: bool = True
) -> Layout | None:
    """`is_name` tells a header where no numbers set the rows apart from it."""
    filled = [line.lstrip(" ") for line in sample if line.strip()]
    dialect = Dialect(delimiter, quotes=delimiter != " " or all(QUOTED.match(line) for line in filled[-3:]))
    found = _records(dialect, sample)
    if not found:
        return None
    usual = list(found.values())[len(found) // 2 :][:_JUDGED_ROWS]
    width = multimode(map(_spaced_width if delimiter == " " else len, usual))[0]
    values, cells = median_high(map(_values, usual)), median_high(min(width, _filled(row)) for row in usual)

    def is_row(record: Record) -> bool:
        return _values(record) * 2 > values if values else len(record) == width and _filled(record) * 2 > cells

    def may_be_row(record: Record) -> bool:
        """A damaged row must not pass for a title."""
        is_full = _filled(record) == cells > 1 and delimiter != " "
        return is_row(record) or is_full or sum(map(is_fraction, record)) * 2 >= _filled(record)

    counted, rows, dim = -1, None, None
    for at, record in islice(found.items(), min(_JUDGED_ROWS, len(found) - 1)):
        counts = [int(n) if n else None for n in line.groups()] if (line := _COUNTS.fullmatch(sample[at])) else None
        if counts and _is_count(counts[1], usual[len(usual) // 2], delimiter):
            counted, (rows, dim) = at, counts
        if counted == at or may_be_row(record):
            break
    after = [at for at in found if at > counted]
    first = next((at for at in after if is_row(found[at])), None)
    if first is None:
        return None
    start = next(at for at in after if may_be_row(found[at]))
    named = None
    if has_header is not False:
        named = _header({at: found[at] for at in after}, first, cells, bool(values), delimiter, is_name)
        named = start if has_header and named is None else named
    elif start > 0 and (earlier := find_layout(sample, delimiter, None, is_name, joins)) and earlier.header:
        start = len(earlier.above) - 1  # What looks like a header is said to be a row.
    header = None if named is None else [name for name in found[named] if name != "#"]  # From np.savetxt.
    start = start if named is None else named + 1
    if delimiter == " " and dim and width not in (dim, 2):
        width = dim + 1
    elif header and delimiter != " ":
        width, header[0] = max(width, len(header)), header[0].removeprefix("# ")
    elif header and len(header) <= min(map(len, usual)) and (len(header) >= width or is_name(header[0])):
        width = len(header)
    has_more_text = any(cell_kind(cell) == "text" for cell in usual[0][len(usual[0]) - width + 1 :])
    dialect = dialect._replace(width=width, joins=joins and not has_more_text)
    body = _records(dialect, sample[start:])
    titles = [sample[at] for at in found if at < start and at not in (named, counted)]
    lines = [sample[start + at] for at in body]
    return Layout(dialect, sample[:start], titles, header, list(body.values()), lines, rows, dim)


def _records(dialect: Dialect, lines: Sequence[str]) -> dict[int, Record]:
    found = {}
    with suppress(csv.Error):  # The sample may end within quotes.
        for at, record in islice(dialect.records(lines, 0), SAMPLE_ROWS):
            if record:
                found[at] = [cell.strip() for cell in record]
    return found


def _spaced_width(record: Record) -> int:
    """All words before a line's numbers are one cell."""
    numbers = sum(1 for _ in takewhile(lambda cell: cell_kind(cell) != "text", reversed(record)))
    return min(numbers + 1, len(record)) if numbers else len(record)


def _is_count(dim: int | None, row: Record, delimiter: str) -> bool:
    """Whether a line of one or two integers above such a row gives the number of rows, and their width."""
    numbers = len(numbers_in(row))
    if dim is None:
        return _filled(row) > 1
    if numbers > 2 or _filled(row) > 2:
        return delimiter == " " or dim in (numbers, numbers - 1)
    # Two integers could as well be the first row of a table with two columns.
    return dim <= numbers and (cell_kind(row[-1]) == "list" or (delimiter == " " and is_fraction(row[-1])))


def _header(found: dict[int, Record], first: int, cells: int, valued: bool, mark: str, is_name: IsName) -> int | None:
    """The line that names the columns, given the `first` that looks like a row."""
    rows = [record for at, record in found.items() if at >= first][:_JUDGED_ROWS]
    keyed = [at for at in islice(found, _JUDGED_ROWS) if any(map(is_name, filter(None, found[at])))]
    # Names after a blank line show that what looked like a first row is a title.
    for at in [*found][1:3] if _values(rows[0]) < 2 else ():
        if at > first and at - 1 not in found and at in keyed and not _values(found[at]):
            return at
    if _names_by_number(rows[0], rows[1:], is_name) or (not valued and any(map(is_name, rows[0]))):
        return first
    fitting = [at for at in found if at < first and _names(found[at], rows, cells, is_name)]
    fitting = [at for at in fitting if mark != " " or _is_no_title(found[at], is_name)]
    return max([at for at in fitting if at in keyed] or fitting, default=None)


def _names(record: Record, below: Sequence[Record], cells: int, is_name: IsName) -> bool:
    """Whether a record above the rows could name their columns."""
    if len(record) == 2 and not record[0]:  # A pandas Series.
        return True
    # Over `7,0.1,0.2`, the names `id,vector` are no names of columns, nor R's, which leave out the first.
    if len(record) < cells and record[0] and is_name(record[0]) and is_fraction(below[0][min(1, len(below[0]) - 1)]):
        return False
    is_damaged_row = any(map(_MISSING.fullmatch, record))
    is_wide = _filled(record) >= max(min(2, cells), cells - 1)
    return is_wide and not is_damaged_row and (not _values(record) or _names_by_number(record, below, is_name))


def _is_no_title(record: Record, is_name: IsName) -> bool:
    """Spaces part the words of a title too."""
    is_sentence = record[0].istitle() and record[-1].isalpha()
    has_name = any(map(is_name, record)) or any(map(VECTOR_NAME.fullmatch, record))
    return not is_sentence and (has_name or sum(name[-1:].isdigit() for name in record) > 1)


def _names_by_number(record: Record, below: Sequence[Record], is_name: IsName) -> bool:
    """Whether a record such as `id,0,1,2` is a header. Two signs must agree."""
    numbers = [cell for cell in record if cell_kind(cell) not in ("text", "other")]
    if not numbers or not all(map(INTEGER.fullmatch, numbers)) or len(set(numbers)) < len(numbers):
        return False
    named = is_name(record[0]) or is_key_name(record[0])
    counts = _counts_from(numbers, 0) or (_counts_from(numbers, 1) and (named or len(numbers) > 3))
    places = [at for at, cell in enumerate(record) if INTEGER.fullmatch(cell)]
    under = [[cell_kind(row[at]) for row in below if at < len(row)] for at in places]
    kinds = [kind for column in under[len(numbers) == len(record) :] for kind in column]
    is_unlike = kinds.count("integer") * 10 < len(kinds) or any(usual_kind(column) == "text" for column in under[:1])
    is_unlike = is_unlike or (counts and len(numbers) > 2 and "float" in kinds)
    return (counts and (len(numbers) > 1 or not record[0])) + named + is_unlike >= 2


def _counts_from(numbers: Sequence[str], low: int) -> bool:
    return all(is_whole(number) and float(number) == at for at, number in enumerate(numbers, low))


def _values(record: Record) -> int:
    return sum(cell_kind(cell) not in ("text", "other") for cell in record)


def _filled(record: Record) -> int:
    return sum(map(bool, record))
