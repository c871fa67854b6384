"""JSON Lines, and JSON documents of vectors: a file, or a directory of parts."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import partial

from kvexport.checkpoints.checkpoint import Checkpoint
from kvexport.checkpoints.columns.compression import decompressed_head
from kvexport.checkpoints.columns.json import json_sheets
from kvexport.checkpoints.columns.parts import Dataset, Joined, files_of, named_datasets_in
from kvexport.checkpoints.columns.records import Records
from kvexport.checkpoints.columns.sheet import KEYS, VALUES, Sheet, families, is_key_name
from kvexport.checkpoints.columns.text import TextFile
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.unread import NO_VECTORS
from kvexport.checkpoints.vectors.table import read_table
from kvexport.errors import CheckpointError

_COLUMN_NAME = re.compile(r"(?i)(dim|col|emb|feat|vec|factor|comp|latent|pc)\w*?[ _.-]?[0-9]+|[defvxz]_?[0-9]+|[xyz]")


def recognise(source: Location, options: ReadOptions) -> bool:
    with suppress(CheckpointError):
        return any(any(_tables(dataset, options)) for dataset in named_datasets_in(source))
    return source.is_file() and TextFile(source, options.encoding).head.lstrip().startswith("{")  # Reading says why.


def read(source: Location, options: ReadOptions) -> Checkpoint:
    entries, findings, datasets = [], [], []  # type: ignore[var-annotated]
    for dataset in named_datasets_in(source):
        tables = dict(_tables(dataset, options))
        datasets += [dataset] * bool(tables)
        for path, model in tables.items():
            sheet = Joined(dataset, model, partial(_part, path, options.encoding))
            entries.append(read_table(path if len(tables) > 1 else dataset.name, sheet, options, findings))
    if not entries:
        is_json = TextFile(source, options.encoding).looks_like_json
        raise CheckpointError(f"{source} {NO_VECTORS if is_json else 'is not JSON, nor parts of it'}")
    return Checkpoint("JSON", entries, files_of(datasets), findings=findings)


def _tables(dataset: Dataset, options: ReadOptions) -> Iterator[tuple[str, Sheet]]:
    """The outermost sheets that hold vectors."""
    text, taken = TextFile(dataset.largest.file, options.encoding), list[str]()
    for path, sheet in json_sheets(text).items() if text.looks_like_json else ():
        if not path.startswith(tuple(taken)) and _holds_vectors(sheet, options):
            taken.append(path and f"{path}.")
            yield path, sheet


def _holds_vectors(sheet: Sheet, options: ReadOptions) -> bool:
    """Settings, a vocabulary or a list of ids do not, nor an object such as {"id": [7, 9], "x": [0.1, 0.2]}."""
    columns = sheet.columns
    has_lists = any(column.kind == "list" for column in columns)
    if [column.name for column in columns] == [KEYS, VALUES] and options.key_column != KEYS:
        members = list(zip(columns[0].cells, columns[1].cells, strict=True))
        has_ids = any(name and is_key_name(name) and "." not in cell for name, cell in members)
        are_columns = len(members) > 1 and all(_COLUMN_NAME.fullmatch(name) for name, _ in members)
        return has_lists and not has_ids and not are_columns
    if has_lists or not columns or columns[0].name == KEYS:
        return has_lists
    unnamed = [column for column in columns if column.lettered and column.kind == "float"]
    return bool(families(columns) or (options.vector_column and len(columns) > 1)) or len(unnamed) > 1


def _part(path: str, encoding: str | None, file: Location) -> Sheet:
    text = TextFile(file, encoding)
    if not decompressed_head(file, 64).strip():  # Spark leaves empty parts.
        return Records.of(str(file), [])
    if not text.looks_like_json or path not in (sheets := json_sheets(text)):
        raise CheckpointError(f"{file} is not JSON like the largest part beside it; copy it again")
    return sheets[path]
