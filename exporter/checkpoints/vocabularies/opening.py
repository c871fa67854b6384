"""From a source of ids to its readings. `height` is that of their matrix; without one, only the ids are wanted."""

import io
import re
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import replace

import numpy as np

from kvexport.checkpoints import numpy
from kvexport.checkpoints.checkpoint import Checkpoint, Slice, Stream, Tensor
from kvexport.checkpoints.columns.arrow import Arrow
from kvexport.checkpoints.columns.cells import DELIMITERS
from kvexport.checkpoints.columns.compression import decompressed_head
from kvexport.checkpoints.columns.delimited import Delimited
from kvexport.checkpoints.columns.json import json_sheets
from kvexport.checkpoints.columns.layout import Layout, find_layout
from kvexport.checkpoints.columns.parts import Joined, datasets_in, is_arrow, is_parquet, named_datasets_in
from kvexport.checkpoints.columns.records import Records, TensorSheet
from kvexport.checkpoints.columns.sheet import ROW_NAME, SAMPLE_ROWS, VALUES, Sheet, is_key_name
from kvexport.checkpoints.columns.syntax import NUMBER, stands_out
from kvexport.checkpoints.columns.text import UNMARKED, TextFile, TextRow
from kvexport.checkpoints.columns.yaml import yaml_sheets
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.pytorch import reader as pytorch
from kvexport.checkpoints.pytorch.plain import containers_in
from kvexport.checkpoints.pytorch.unpickler import MAX_BYTES, Unpickler
from kvexport.checkpoints.vocabularies.choice import readings_in
from kvexport.checkpoints.vocabularies.lines import WHOLE_LINES, is_csv, readings_of_lines
from kvexport.checkpoints.vocabularies.reading import Reading, Trust
from kvexport.checkpoints.vocabularies.sources import IdFile, IdSource, Saved
from kvexport.checkpoints.vocabularies.tokenizers import tokenizer_in, with_added_tokens
from kvexport.errors import CheckpointError

_JSON = re.compile(r'\s*(\{\s*"|\[\s*("|-?[0-9]+\s*,))')
_YAML = re.compile(r"(?i)\.ya?ml(\.\w+)?$")
_PICKLE = re.compile(rb"\x80[\x02-\x05]")
NOT_READ = (".pkl", ".pickle", ".model", ".xlsx")


def readings_of(source: IdSource, checkpoint: Checkpoint, encoding: str | None, height: int) -> list[Reading]:
    if isinstance(source, IdFile):
        return readings_of_file(source, encoding, height)
    if isinstance(source, Saved):
        return readings_in(_saved_sheet(checkpoint, source.name, repr(source.name)), source.selector, height)
    ids, origin = source.ids, "the value of keys"
    if isinstance(ids, np.ndarray):
        stream = Stream(len(ids), lambda: iter([Slice((0,) * ids.ndim, ids)]))
        return readings_in(TensorSheet(origin, Tensor("", ids.dtype, ids.shape, [stream])), None, height)
    readings = readings_in(Records.of(origin, ids), None, height)
    # A dict goes from id to row, unless it cannot.
    trusts: dict[Trust, Trust] = {"usual": "stated", "likely": "possible"} if isinstance(ids, dict) else {}
    return [replace(reading, trust=trusts.get(reading.trust, reading.trust)) for reading in readings]


def readings_of_file(source: IdFile, encoding: str | None, height: int | None) -> list[Reading]:
    file, selector = source
    if file.is_dir():
        return _of_directory(file, selector, encoding, height)
    if is_parquet(file) or is_arrow(file):
        return readings_in(_labels_in(Arrow(file, not is_arrow(file))), selector, height)
    if reader := next((reader for reader in (numpy, pytorch) if reader.recognise(file)), None):
        inside: Checkpoint = reader.read(file, ReadOptions())
        pickled = {finding.entry for finding in inside.findings if inside.containers and finding.kind == "refusal"}
        names = [*(entry.name for entry in inside.entries if entry.name not in pickled), *inside.containers]
        sheets = {name: _saved_sheet(inside, name, f"{file}:{name}".removesuffix(":")) for name in names}
        return _of_members(
            file, {"": sheets[names[0]]} if len(names) == 1 and not selector else sheets, selector, height
        )
    if is_pickle := _PICKLE.match(file.head(2)):  # It is only described, as torch.save's is, so nothing in it runs.
        root = Unpickler(io.BytesIO(file.read_all(MAX_BYTES)), str(file)).load()
        if isinstance(root, list | tuple) or getattr(root, "maker", "").startswith(("builtins.", "collections.")):
            found = containers_in({"": root}).items()
            sheets = {name: Records.of(f"{file}:{name}".removesuffix(":"), values()) for name, values in found}
            return _of_members(file, sheets, selector, height)
    text = TextFile(file, encoding)
    if is_pickle or file.name.lower().endswith(NOT_READ):
        raise CheckpointError(f"{file}: ids are not read from such files; save them as lines or as JSON")
    if not text.head and decompressed_head(file, 8).strip(b"\xef\xbb\xbf"):
        raise CheckpointError(f"{file} is not text; save the ids as lines or as JSON. {UNMARKED}")
    is_json = ".json" in file.name.lower() or _JSON.match(text.head)
    text = TextFile(file) if is_json else text
    if selector is None and height and (tokenizer := tokenizer_in(text)):
        readings = [tokenizer]
    elif _YAML.search(file.name) and selector != WHOLE_LINES:
        readings = _of_members(file, yaml_sheets(text), selector, height)
    elif is_json and selector != WHOLE_LINES:
        readings = _of_members(file, json_sheets(text), selector, height)
    elif height and selector in (None, "@1") and (row := TextRow(file, encoding)).fits:
        readings = readings_of_lines(row, selector, height)
    elif selector != WHOLE_LINES and (layout := _table_in(text, selector, height)):
        readings = readings_in(Delimited(text, layout), selector, height)
        if layout.header and not any(c.is_numeric or is_key_name(c.name) for c in layout.columns):
            advice = "The first line was taken for a header; if it is none, give the column's number, as FILE:@1. "
            readings = [replace(reading, advice=advice) for reading in readings]
    else:
        readings = readings_of_lines(text, selector, height)
    return with_added_tokens(text, readings) if height else readings


def _of_members(file: Location, sheets: Mapping[str, Sheet], selector: str | None, height: int | None) -> list[Reading]:
    """Each sheet is under its path in the file. One that was not named must fit exactly."""
    for path in sorted(filter(None, sheets), key=len, reverse=True):
        if selector == path or (selector or "").startswith(f"{path}:"):
            return readings_in(sheets[path], (selector or "")[len(path) + 1 :] or None, height, f"{path}:")
    whole, members = sheets.get(""), {path: sheet for path, sheet in sheets.items() if path}
    if whole and (not members or (selector or "").startswith("@") or selector in [c.name for c in whole.columns]):
        return readings_in(whole, selector, height)
    readings = readings_in(whole, None, height) if whole and whole.columns[-1].name != VALUES else []
    for path in (path for path in members if not selector and not ROW_NAME.fullmatch(path.rpartition(".")[2])):
        with suppress(CheckpointError):
            readings += [replace(one, trust="possible") for one in readings_in(members[path], None, height, f"{path}:")]
    if not sheets:
        raise CheckpointError(f"{file} holds no list or dict of integers and strings; save the ids as lines or as JSON")
    if selector is not None or not readings:
        raise CheckpointError(f"{file} holds {list(members)!s:.300}; name the one with the ids, as FILE:NAME")
    return readings


def _of_directory(folder: Location, selector: str | None, encoding: str | None, height: int | None) -> list[Reading]:
    datasets = datasets_in(folder, is_parquet) or named_datasets_in(folder)
    if len(datasets) != 1:
        raise CheckpointError(f"{folder} is a directory, and not of one table's parts; name the file of ids")
    readings = readings_of_file(IdFile(datasets[0].largest.file, selector), encoding, height)
    model = readings[0].sheet
    if len(datasets[0].parts) == 1:
        return readings
    if isinstance(model, Arrow | Delimited):
        sheet = Joined(datasets[0], model, model.like)
        if readings := [one for one in readings_in(sheet, selector, height) if one.rows or height is None]:
            return readings
    raise CheckpointError(f"{folder} is in several parts, whose order is unsure; name a column of rows, as :COLUMN")


def _table_in(text: TextFile, selector: str | None, height: int | None) -> Layout | None:
    """The layout of its columns, if its lines are more than an id each."""

    def is_name(cell: str) -> bool:
        return bool(cell) and (is_key_name(cell) if selector is None else f":{cell}:" in f":{selector}:")

    def is_table(layout: Layout) -> bool:
        columns, delimiter = layout.columns, layout.dialect.delimiter
        even = sum(len(row) == layout.dialect.width for row in layout.rows) * 10 >= len(layout.rows) * 9
        if len(columns) < 2 or (selector and any(map(is_name, layout.header or ()))):
            return len(columns) > 1
        if delimiter in "\t\x01" or (delimiter in DELIMITERS and is_csv(text)) or (selector or "@1") != "@1":
            return even
        has_numbers = any(column.is_numeric and all(map(NUMBER.fullmatch, column.cells)) for column in columns)
        return even and has_numbers and not columns[0].repeats

    def rank(layout: Layout) -> tuple[bool, bool]:
        return any(map(is_name, layout.header or ())), any(column.is_numeric for column in layout.columns)

    last = [line for line in text.sample[-SAMPLE_ROWS:] if line]
    gap = ":" if all(": " in line for line in last) else " "  # As YAML writes a map.
    delimiters = [d for d in (*DELIMITERS, gap) if any(d in line for line in last)]
    layouts = filter(None, (find_layout(text.sample, delimiter, None, is_name) for delimiter in delimiters))
    layout = max(filter(is_table, layouts), key=rank, default=None)
    if not layout:
        return None
    columns = layout.columns
    is_pandas_pair = layout.rows[:1] == [["0", "1"]] and any(c.cells[0] in c.cells[1:] for c in columns)
    # Without numbers only its shape tells a header. If that errs, the matrix has one row too many.
    is_text = height and selector is None and all(column.lettered and column.kind == "text" for column in columns)
    if is_pandas_pair or (is_text and any(stands_out(c.cells[0], c.cells[1:]) for c in columns if not c.repeats)):
        return find_layout(text.sample, layout.dialect.delimiter, has_header=True)
    if text.file.name.endswith(".vocab"):  # SentencePiece quotes nothing.
        return replace(layout, dialect=layout.dialect._replace(quotes=False))
    return layout


def _labels_in(sheet: Arrow) -> Sheet:
    """Spark's StringIndexer saves one row, which holds the list."""
    if sheet.rows != 1 or sheet.fields.names not in (["labelsArray"], ["labels"]):
        return sheet
    [labels] = next(sheet.batches(sheet.fields.names, 1)).column(0).to_pylist()
    lists = labels if sheet.fields.names == ["labelsArray"] else [labels]
    if len(lists) != 1:
        raise CheckpointError(f"{sheet.file} is a StringIndexer of {len(lists)} columns; save one's labels as JSON")
    return Records.of(sheet.origin, lists[0])


def _saved_sheet(checkpoint: Checkpoint, name: str, origin: str) -> Sheet:
    tensor = next((one for one in checkpoint.entries if one.name == name and isinstance(one, Tensor)), None)
    if tensor and not (tensor.refusal and name in checkpoint.containers):
        return TensorSheet(origin, tensor)
    return Records.of(origin, checkpoint.containers[name]())
