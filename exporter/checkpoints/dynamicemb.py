"""NVIDIA DynamicEmb dumps: a directory for each collection, with headerless files for each table and rank."""

import re
from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from kvexport.checkpoints.arrays import RawArray, table_stream
from kvexport.checkpoints.checkpoint import Checkpoint, Table
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.dtypes import DType
from kvexport.errors import CheckpointError
from kvexport.findings import to_paste

INT64, FLOAT32 = np.dtype("<i8"), np.dtype("<f4")
# What is saved under keys: the files of those keys, and its type.
CONTENTS: dict[str, tuple[str, DType]] = {
    "emb_values": ("emb_keys", FLOAT32),
    "emb_scores": ("emb_keys", INT64),
    "emb_opt_values": ("emb_keys", FLOAT32),
    "counter_frequencies": ("counter_keys", INT64),
}
FILE = re.compile(rf"([^.].*)_(emb_keys|counter_keys|{'|'.join(CONTENTS)})\.rank_(\d{{1,9}})\.world_size_(\d{{1,9}})")
COLLECTION = re.compile(r"model(\..+)?")
ARGUMENTS = "_opt_args.json"
UNFINISHED = "The dump is unfinished or damaged; copy or dump it again"


def recognise(source: Location) -> bool:
    if not source.is_dir():
        return FILE.fullmatch(source.name) is not None and source.is_file()
    return any(map(_holds_tables, [source, *_collections(source)]))


def read(source: Location, options: ReadOptions) -> Checkpoint:
    if not recognise(source):
        raise CheckpointError(f"{source} holds no DynamicEmb files, such as TABLE_emb_keys.rank_0.world_size_1")
    root = source if source.is_dir() else source.parent
    directories = {"": root} if _holds_tables(root) else {f"{found.name}.": found for found in _collections(root)}
    dumps = [dump for prefix, directory in directories.items() for dump in _dumps(directory, prefix)]
    tables = [table for dump in dumps for table in dump.tables(options)]
    return Checkpoint("DynamicEmb dump", tables, [file for dump in dumps for file in dump.files])


def _collections(root: Location) -> list[Location]:
    return [child for child in root.children() if COLLECTION.fullmatch(child.name) and child.is_dir()]


def _holds_tables(directory: Location) -> bool:
    return any(FILE.fullmatch(file.name) for file in directory.children())


class _Dump:
    """The files of one table."""

    def __init__(self, directory: Location, prefix: str, table: str, matches: list[re.Match[str]]) -> None:
        self.directory, self.table, self.name = directory, table, prefix + table
        self.files = [directory / match[0] for match in matches]
        self.kinds = {match[2] for match in matches}
        sizes = sorted({int(match[4]) for match in matches})
        if len(sizes) > 1:
            raise CheckpointError(
                f"{directory}: {table!r} has files from dumps of {sizes} ranks; remove those of the older dump"
            )
        if not sizes:
            raise CheckpointError(f"{directory} has {table}{ARGUMENTS}, but none of that table's rows. {UNFINISHED}")
        self.ranks = sizes[0]
        if stray := next((match[0] for match in matches if int(match[3]) >= self.ranks), None):
            raise CheckpointError(f"{directory / stray} names a rank that its dump does not have; remove it")

    def tables(self, options: ReadOptions) -> Iterator[Table]:
        stated = options.dim_of(self.name, self.table)
        if not (table := self._table("emb_values", self.name, stated)):
            raise CheckpointError(
                f"{self.directory}: {self.table!r} has no values, so its width is unknown. If the dump is finished "
                f"and the table is empty, pass {to_paste('--dim', f'{self.table}=N')}"
            )
        yield replace(table, short_name=self.table if self.name != self.table else None)
        for kind in CONTENTS:
            name = f"{self.name}/{kind.removeprefix('emb_')}"
            if kind != "emb_values" and kind in self.kinds and (state := self._table(kind, name, None)):
                yield replace(state, optimizer=True)

    def _table(self, kind: str, name: str, dim: int | None) -> Table | None:
        """None if it has no values and no stated width, like the state of an optimizer that keeps none."""
        key_kind, dtype = CONTENTS[kind]
        ranks = [(self._file(key_kind, rank), self._file(kind, rank)) for rank in range(self.ranks)]
        counts = [keys.size // INT64.itemsize for keys, _ in ranks]
        has_values = any(values.size for _, values in ranks)
        if not (dim or has_values) and (kind == "emb_opt_values" or not any(keys.size for keys, _ in ranks)):
            return None
        dim = dim or max(1, ranks[counts.index(max(counts))][1].size // (max(*counts, 1) * dtype.itemsize))
        streams = []
        for count, (keys, values) in zip(counts, ranks, strict=True):
            if keys.size % INT64.itemsize or values.size != count * dim * dtype.itemsize:
                raise CheckpointError(
                    f"{values} has {values.size} bytes and its keys have {keys.size}, which are not as many rows of "
                    f"{dim} {dtype.name} values as int64 keys. {UNFINISHED}"
                )
            arrays = RawArray(name, keys, 0, INT64, (count,)), RawArray(name, values, 0, dtype, (count, dim))
            streams.append(table_stream(*arrays))
        return Table(name, dtype, dim, "int64", streams)

    def _file(self, kind: str, rank: int) -> Location:
        file = self.directory / f"{self.table}_{kind}.rank_{rank}.world_size_{self.ranks}"
        if not file.is_file():
            raise CheckpointError(f"{file} is missing. Let the dump finish, and gather every rank's files")
        return file


def _dumps(directory: Location, prefix: str) -> list[_Dump]:
    matches: dict[str, list[re.Match[str]]] = defaultdict(list)
    for file in directory.children():
        if match := FILE.fullmatch(file.name):
            matches[match[1]].append(match)
        elif file.name.endswith(ARGUMENTS) and not file.name.startswith("."):
            matches.setdefault(file.name.removesuffix(ARGUMENTS), [])
    return [_Dump(directory, prefix, table, found) for table, found in matches.items()]
