"""A sheet is a file's columns. What is known of a column before any is chosen: its name, kind and first cells."""

import re
from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from itertools import islice, pairwise
from typing import Any, Literal, NamedTuple, TypeVar

from kvexport.checkpoints.columns.syntax import Kind, is_whole
from kvexport.dtypes import DType
from kvexport.findings import Finding

SAMPLE_ROWS = 200
KEYS, VALUES = "@keys", "@values"  # The columns of a JSON object or a dict.

# In order of preference.
KEY_NAMES = (
    re.compile(r"(?i)_?id|keys?|ids"),
    re.compile(r"(?i:word|token|term|(?:user|item|movie|product)(?:id)?|.*[ _.-](?:ids?|key)|@keys)|.*[a-z]I[dD]"),
    re.compile(r"(?i)(?:sku|asin|isbn|[uip]id|[ug]uid|node|word|token|user|item)s?|entity|.*id:token"),
)
VECTOR_NAME = re.compile(r"(?i)(?:embedding|emb|vector|vec|feature|factor)s?")
INDEX_NAME = re.compile(r"|index|level_0|Unnamed: [0-9.]+|__index_level_[0-9]+__")  # What pandas adds.
ROW_NAME = re.compile(r"(?i)(.*[ _])?(row|index|idx)|row[ _]?(id|index|idx|no|num|number)")
COUNT_NAME = re.compile(
    r"(?i)(.*[ _.])?(counts?|cnt|freq|frequency|size|clicks|views|popularity|degree|rank|label|class|cluster|category"
    r"|target|year|epoch|steps?|timestamp)|(n|num)(_.*)?"
)
MEASURE_NAME = re.compile(
    r"(?i)(.*[ _.])?(norm|l[12]|magnitude|score|prob|probability|confidence|distance|similarity|loss|idf|bias)"
)
_NUMBERED_NAME = re.compile(r"([^0-9]*(?:[0-9]+[^0-9]+)*?)([0-9]{1,9})\]?")

Item = TypeVar("Item")


@dataclass(frozen=True, eq=False)
class Column:
    position: int | None  # None where it is not among the file's own: a partition, or a range that pandas noted.
    name: str
    kind: Kind
    cells: Sequence[str] = ()  # The first, as text.
    lettered: bool = False  # The name is ours, so it says nothing, though the 238th is ID.
    spelling: Literal["loose", "exact", "string"] = "loose"
    """Loose text may be padded, and 7.0 is 7. Exact text is as it is written. Strings are never integers either."""
    dtype: DType | None = None  # Of its numbers, where the file has types.
    partition: bool = False  # It comes from directories named `name=value`.

    def is_called(self, *patterns: re.Pattern[str]) -> bool:
        return not self.lettered and any(pattern.fullmatch(self.name) for pattern in patterns)

    @property
    def is_numeric(self) -> bool:
        return self.kind in ("integer", "float")

    @cached_property
    def is_whole(self) -> bool:
        return all(map(is_whole, self.cells)) if self.cells else self.kind == "integer"

    @property
    def repeats(self) -> bool:
        return len(set(self.cells)) < len(self.cells)

    @property
    def descends(self) -> bool:
        return self.is_whole and all(float(a) >= float(b) for a, b in pairwise(self.cells))

    @property
    def first_of_count(self) -> int | None:
        """Where its cells count up by one, the first."""
        numbers = list(map(float, self.cells)) if self.is_whole else []
        return int(numbers[0]) if numbers and all(n == numbers[0] + at for at, n in enumerate(numbers)) else None


class Block(NamedTuple):
    cells: Sequence[Any]  # A pyarrow array for each column that was asked for: text, numbers or lists of numbers.
    place: str  # Such as "ids.csv, line".
    numbers: Sequence[int]  # Of each row there.

    def where(self, row: int) -> str:
        return f"{self.place} {self.numbers[row]}"


class Sheet(ABC):
    origin: str  # For messages.
    columns: Sequence[Column]
    rows: int | None = None  # If the file says.

    @abstractmethod
    def blocks(self, keys: Sequence[Column], values: Sequence[Column] = ()) -> Iterator[Block]:
        """The cells of those columns. Text in `keys` stays text, while text in `values` may come parsed."""

    def pieces(self) -> Sequence["Sheet"]:
        """Stretches of its rows that can be read apart, in order."""
        return [self]

    def doubts(self) -> Iterable[Finding]:
        return ()


def cell_text(cell: object) -> str:
    return cell.decode(errors="replace") if isinstance(cell, bytes) else str(cell)


def is_key_name(name: str) -> bool:
    return any(pattern.fullmatch(name) for pattern in (*KEY_NAMES, INDEX_NAME))


def letters(position: int) -> str:
    """A column's name as a spreadsheet gives it: A, B, C."""
    return (letters(position // 26 - 1) if position >= 26 else "") + chr(ord("A") + position % 26)


def families(columns: Sequence[Column]) -> list[list[Column]]:
    """Runs such as v0, v1, v2, each in the order of its numbers."""
    runs: dict[str, list[tuple[int, Column]]] = defaultdict(list)
    for column in columns:
        if not column.is_called(INDEX_NAME) and (parts := _NUMBERED_NAME.fullmatch(column.name)):
            runs[parts[1]].append((int(parts[2]), column))
    for column in columns:  # pandas reads a repeated name as v, v.1, v.2.
        if min((number for number, _ in runs.get(f"{column.name}.", ())), default=0) == 1:
            runs[f"{column.name}."].append((0, column))
    found = ([column for _, column in sorted(run, key=lambda pair: pair[0])] for run in runs.values() if len(run) > 1)
    return [family for family in found if any(column.is_numeric for column in family)]


def batched(items: Iterable[Item], size: int) -> Iterator[list[Item]]:
    iterator = iter(items)
    while batch := list(islice(iterator, size)):
        yield batch
