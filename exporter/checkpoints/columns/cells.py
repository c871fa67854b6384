"""Lines of text, cut into cells."""

import csv
import re
from collections.abc import Iterable, Iterator
from functools import cache
from itertools import chain
from typing import NamedTuple

from kvexport.checkpoints.columns.syntax import INTEGER, NUMBER, is_fraction
from kvexport.checkpoints.columns.text import MAX_LINE

DELIMITERS = ("\t", "\x01", ";", "|", ",")  # Those of CSV proper. A space and marks such as ":" are cut otherwise.
QUOTED = re.compile(r'"((?:[^"]|"")*)"')
_OPEN_LIST = re.compile(r"(?:[^\w\[]|array\()\[[-+0-9.e, ]*[0-9.], *$|[^\w\[]\[[-+0-9.e ]*[0-9.] *$")
# As Spark's saveAsTextFile and Python print a pair.
_TUPLE = re.compile(r"\((?:'(?P<quoted>[^']*)'|(?P<key>[^,()']+)), ?(?P<vector>\[[^\[\]]*\]|[-+0-9.eE, ]+)\)")
# Not str.split: a word may hold a non-breaking space. Quotes, brackets and the commas of a list hold a cell together.
_WORD = re.compile(
    r'^[^ \t"\[][^ \t]*|(?:"(?:[^"]|"")+"|(?:[\w.]+\()?\[[-+.0-9 \[][^\]]*\]+\)?)(?![^ \t])'
    r"|(?:(?<=[0-9]), +(?=[-+.0-9])|[^ \t])+"
)


class Dialect(NamedTuple):
    delimiter: str
    width: int = 0  # The usual number of cells, once it is known.
    quotes: bool = True  # In a file of words, `"a"` is meant with its quotes.
    joins: bool = False  # Whether the words that a line has too many all belong to its first cell.

    def records(
        self, lines: Iterable[str], first: int = 1, more: Iterable[str] = ()
    ) -> Iterator[tuple[int, list[str]]]:
        """The line and cells of each record. The last may go on in `more`. Raises csv.Error for unpaired quotes."""
        numbered = enumerate(lines, first)
        following = chain((line for _, line in numbered), more)
        return ((number, self._cut(line, following)) for number, line in numbered if line.strip(" "))

    def _cut(self, line: str, following: Iterator[str]) -> list[str]:
        delimiter = self.delimiter
        if not line.lstrip(delimiter + ' \t"'):
            return []
        if delimiter == "," and (pair := _TUPLE.fullmatch(line)):
            return [pair["key"] or pair["quoted"], pair["vector"]]
        if "[" in line and "]" not in line and ('"' not in line or delimiter == " ") and _OPEN_LIST.search(line):
            while "]" not in line and len(line) < MAX_LINE and (more := next(following, None)) is not None:
                line += " " + more  # NumPy prints a list over several lines.
        if delimiter == " ":
            return self._cut_at_spaces(line)
        if delimiter not in DELIMITERS:
            return _cut_at_mark(line, delimiter)
        if "[" in line and delimiter != "\t" and line.count('"', 0, line.find("[")) % 2 == 0:
            line = _bare_list(delimiter).sub(lambda found: f'"{found[1]}"' if delimiter in found[1] else found[0], line)
        if '"' not in line or not self.quotes or self._has_stray_quote(line):
            return line.split(delimiter)
        csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE))  # The default is too small for a long vector.
        whole = (part.rstrip(" ") + "\n" for part in chain([line], following))
        return next(csv.reader(whole, delimiter=delimiter, strict=True, skipinitialspace=f'{delimiter} "' in line))

    def _has_stray_quote(self, line: str) -> bool:
        """Whether a full row has a cell such as `"` or `"Big" Al`, written raw. A quote would swallow the next rows."""
        cells = line.split(self.delimiter)
        odd = [cell for cell in cells if '"' in cell and not QUOTED.fullmatch(cell.strip(" "))]
        is_stray = len(odd) == 1 and (odd[0] is cells[0] or odd[0].count('"') > 1 or odd[0] == '"')
        return is_stray and len(cells) >= max(self.width, 2)

    def _cut_at_spaces(self, line: str) -> list[str]:
        word, tab, rest = line.rstrip(" \t").partition("\t")
        if tab and self.width in (0, len(rest.split()) + 1) and not re.search(r'["\[]|, ', rest):
            return [word.strip(" ") or word, *rest.split()]
        cells = list(filter(None, line.split(" ")))
        if len(cells) == self.width and not (tab or '"' in line or "[" in line or ", " in line):
            return cells
        words = list(_WORD.finditer(line))
        cells, extra = (
            [_unquoted(word[0], self.quotes or at > 0) for at, word in enumerate(words)],
            len(words) - self.width,
        )
        if self.joins and extra == -1 and line.startswith(" "):  # The word is empty, or is itself spaces.
            return [line[: words[0].start() - 1], *cells]
        if self.joins and extra > 0:
            # In "route 66 0.1 0.2" the 66 is unlike the values; in "cat 0.5 0.1 0.2" nothing sets the 0.5 apart.
            last, values = cells[extra], cells[extra + 1 :]
            if not NUMBER.fullmatch(last) or (INTEGER.fullmatch(last) and all(map(is_fraction, values))):
                return [line[words[0].start() : words[extra].end()], *values]
        return cells


def _unquoted(word: str, always: bool) -> str:
    inside = QUOTED.fullmatch(word)
    return inside[1].replace('""', '"') if inside and (always or re.search('[ "]', inside[1])) else word


@cache
def _bare_list(delimiter: str) -> re.Pattern[str]:
    return re.compile(rf"(?:^|(?<=[{delimiter}])) *(\[[^\[\]]*\]) *(?=[{delimiter}]|$)")


def _cut_at_mark(line: str, mark: str) -> list[str]:
    """A mark such as ":" stands between every two values, or once before the vector; then the key may hold it too."""
    key, found, vector = line.rpartition(mark)
    cells = line.split(mark) if not found or NUMBER.fullmatch(vector.strip()) else [key, vector]
    return [inside[1] if (inside := QUOTED.fullmatch(cell.strip(" "))) else cell for cell in cells]
