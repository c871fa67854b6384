"""The files of a table: one file, or a directory of parts as Spark, Hive and Dask write them."""

import re
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import PurePosixPath
from typing import NamedTuple
from urllib.parse import unquote

from kvexport.checkpoints.columns.compression import SUFFIXES
from kvexport.checkpoints.columns.sheet import Block, Column, Sheet
from kvexport.checkpoints.columns.syntax import INTEGER
from kvexport.checkpoints.files import Location
from kvexport.errors import CheckpointError
from kvexport.findings import Finding, hold

MAX_PARTITION_DEPTH = 8
# As Spark, Hadoop and scripts name parts, then Beam, Dask, Hive and BigQuery. The group is the part's number.
_PART_NAME = re.compile(
    r"(?:^|[._-])(?:part|shard|chunk)[._-]?(?:[mr]-)?([0-9]+)"
    r"|[._-]?([0-9]+)-of-[0-9]|^([0-9]+)\.part|^([0-9]{6})_[0-9]|(?:^|[_-])(0{6}[0-9]{6})(?:\.|$)"
)
_LAST_NUMBER = re.compile(r"([0-9]+)\.")
_NUMBERING = re.compile(r"[0-9a-f]{8}[0-9a-f-]*|[0-9]+")  # Numbers and UUIDs.
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"
_NOT_PLAIN = {
    "_temporary": "the job that writes it has not finished; export it once it has",
    "_delta_log": "it is a Delta table, whose files include deleted rows; write it out as plain Parquet",
    ".hoodie": "it is a Hudi table, whose files include replaced rows; write it out as plain Parquet",
}


class Part(NamedTuple):
    file: Location
    partition: dict[str, str]  # From the `name=value` directories that it lies in.


class Dataset(NamedTuple):
    """The files of one table, in the order of the numbers in their names."""

    name: str
    location: Location
    parts: Sequence[Part]

    @property
    def largest(self) -> Part:
        """The part to judge the layout by, since others may have few rows or none."""
        return max(self.parts, key=lambda part: part.file.size) if len(self.parts) > 1 else self.parts[0]


@dataclass
class Joined(Sheet):
    """A dataset as one sheet. Its partitions are further columns."""

    dataset: Dataset
    model: Sheet  # That of the largest part.
    open_other: Callable[[Location], Sheet]

    def __post_init__(self) -> None:
        parts, largest, location = self.dataset.parts, self.dataset.largest, self.dataset.location
        self.origin = str(location) if len(parts) > 1 else self.model.origin
        for marker in location.children() if location.is_dir() else ():
            if marker.name in _NOT_PLAIN:
                raise CheckpointError(f"{location} holds {marker.name}, so {_NOT_PLAIN[marker.name]}")
        counts = [int(found[1]) for part in parts if (found := re.search(r"[0-9]-of-([0-9]+)", part.file.name))]
        if location.is_dir() and len(parts) < max(counts, default=0):
            raise CheckpointError(f"{location} has {len(parts)} of its {max(counts)} parts; copy the others")
        self.sheets = [self.model if part is largest else self.open_other(part.file) for part in parts]
        own = self.model.columns
        rows = min(2, self.model.rows or max((len(column.cells) for column in own), default=0))
        self.columns = [*own] + [
            Column(None, name, "integer" if INTEGER.fullmatch(value) else "text", [value] * rows, partition=True)
            for name, value in largest.partition.items()
            if all(name != column.name for column in own)
        ]

    def pieces(self) -> Sequence[Sheet]:
        return [
            _InPartition(piece, part) if part.partition else piece
            for part, sheet in zip(self.dataset.parts, self.sheets, strict=True)
            for piece in sheet.pieces()
        ]

    def blocks(self, keys: Sequence[Column], values: Sequence[Column] = ()) -> Iterator[Block]:
        return (block for piece in self.pieces() for block in piece.blocks(keys, values))

    def doubts(self) -> Iterator[Finding]:
        yield from (doubt for sheet in self.sheets for doubt in sheet.doubts())
        # A task leaves no file in a partition for which it has no rows, so there gaps are usual.
        names = [part.file.name for part in self.dataset.parts if not part.partition and self.dataset.location.is_dir()]
        numbers = sorted({int(max(found.groups(""))) for name in names if (found := _PART_NAME.search(name))})
        if not numbers and len(names) > 1:  # As in emb_3.parquet. A far larger number is an offset or a date.
            numbers = sorted({int(found[1]) for name in names if (found := _LAST_NUMBER.search(name))})
            numbers = numbers if max(numbers, default=0) <= 2 * len(numbers) else []
        first = int(numbers[:1] == [1] and not names[0].startswith("part-00"))  # Spark always writes its first.
        missing = next((wanted for wanted, number in enumerate(numbers, first) if number != wanted), None)
        if missing is not None and numbers[-1] < 1_000_000:
            yield hold(
                f"{self.dataset.location} has parts up to number {numbers[-1]}, but not number {missing}. Copy it "
                "again or, if the job wrote no such part because it had no rows for it, promote this version",
                self.dataset.name,
            )


class _InPartition(Sheet):
    def __init__(self, sheet: Sheet, part: Part) -> None:
        self._sheet, self._part, self.rows = sheet, part, sheet.rows

    def blocks(self, keys: Sequence[Column], values: Sequence[Column] = ()) -> Iterator[Block]:
        import pyarrow as pa  # Finding a table's files does without it.

        if not keys or not keys[0].partition:
            yield from self._sheet.blocks(keys, values)
            return
        if (key := self._part.partition.get(keys[0].name, _NULL_PARTITION)) == _NULL_PARTITION:
            raise CheckpointError(f"{self._part.file} has no key in its directories' names; remove those rows")
        for block in self._sheet.blocks(keys[1:], values or self._sheet.columns[-1:]):
            yield block._replace(cells=[pa.array([key] * len(block.numbers), pa.string()), *block.cells])


def table_name(file: Location) -> str:
    path = PurePosixPath(file.name)
    return PurePosixPath(path.stem).stem if path.suffix in SUFFIXES else path.stem


def datasets_in(source: Location, is_part: Callable[[Location], bool]) -> list[Dataset]:
    """Files whose names differ only in numbers are one table. So is each job's output, such as ALS's userFactors."""
    if not source.is_dir():
        return [Dataset(table_name(source), source, [Part(source, {})])]
    datasets = []
    for folder in [source, *filter(_is_job_output, _visible(source))]:
        series = defaultdict[str, list[Part]](list)
        for part in sorted(_parts(folder, is_part, {}), key=lambda part: _in_order(part.file.path)):
            series["" if part.partition else _series(part.file.name)].append(part)
        for name, parts in series.items():
            name = table_name(parts[0].file) if len(parts) == 1 else name or folder.name
            datasets.append(Dataset(folder.name if len(series) == 1 else name, folder, parts))
    return datasets


def named_datasets_in(source: Location) -> list[Dataset]:
    """For formats in which a directory may as well hold unrelated files, so that only names can mark the parts."""
    datasets = datasets_in(source, _is_named_as_part)
    return [one for one in datasets if len({_NUMBERING.sub("0", part.file.name) for part in one.parts}) == 1]


def files_of(datasets: Sequence[Dataset]) -> list[Location]:
    return [part.file for dataset in datasets for part in dataset.parts]


def is_parquet(file: Location) -> bool:
    """One that is empty or damaged is known by its name, so that its rows do not just go missing."""
    return file.name.endswith((".parquet", ".parq", ".pq")) or file.head(4) == b"PAR1"


def is_arrow(file: Location) -> bool:
    """A stream has only the mark and the length of its first message, so its name must agree."""
    head = file.head(6)
    return head == b"ARROW1" or (head.startswith(b"\xff" * 4) and file.name.endswith((".arrow", ".arrows", ".ipc")))


def _is_named_as_part(file: Location) -> bool:
    is_named = bool(_PART_NAME.search(file.name)) or "=" in file.parent.name
    return is_named and not file.name.endswith((".crc", ".md5", ".sha256"))


def _series(name: str) -> str:
    """What the names of one table's parts have in common."""
    found = _PART_NAME.search(name)
    return name[: found.start()] if found else _NUMBERING.sub("", name.partition(".")[0]).strip("_-")


def _in_order(path: str) -> str:
    return re.sub(r"[0-9]+", lambda number: number[0].zfill(20), path)


def _is_job_output(folder: Location) -> bool:
    if not folder.is_dir() or "=" in folder.name:
        return False
    return any(child.name.startswith(("_SUCCESS", "part-")) for child in folder.children())


def _parts(
    folder: Location, is_part: Callable[[Location], bool], partition: dict[str, str], depth: int = 0
) -> Iterator[Part]:
    for child in _visible(folder):
        if not child.is_dir():
            yield from [Part(child, partition)] * is_part(child)
        elif "=" in child.name:
            if depth == MAX_PARTITION_DEPTH:
                raise CheckpointError(f"{child}: partitions are nested more than {MAX_PARTITION_DEPTH} deep")
            name, value = map(unquote, child.name.split("=", 1))
            yield from _parts(child, is_part, partition | {name: value}, depth + 1)


def _visible(folder: Location) -> list[Location]:
    return [child for child in folder.children() if not child.name.startswith(("_", "."))]
