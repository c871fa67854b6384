"""Text: CSV and its like, and word vectors as word2vec, GloVe and fastText write them. A file, or its parts."""

import re
from collections import Counter
from dataclasses import replace

from kvexport.checkpoints.checkpoint import Checkpoint, SavedEntry, Table
from kvexport.checkpoints.columns.compression import compression_of
from kvexport.checkpoints.columns.delimited import Delimited
from kvexport.checkpoints.columns.layout import Layout
from kvexport.checkpoints.columns.parts import Dataset, Joined, files_of, named_datasets_in, table_name
from kvexport.checkpoints.columns.sheet import COUNT_NAME, MEASURE_NAME, is_key_name
from kvexport.checkpoints.columns.text import TextFile, quoted
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.vectors.choice import Choice, choose
from kvexport.checkpoints.vectors.readings import readings_of, settled
from kvexport.checkpoints.vectors.table import read_table
from kvexport.errors import CheckpointError

_THOUSANDS = re.compile(r"[+-]?[1-9][0-9]{0,2},[0-9]{3}")


def recognise(source: Location, options: ReadOptions) -> bool:
    return bool(_datasets(source, options))


def read(source: Location, options: ReadOptions) -> Checkpoint:
    datasets = _datasets(source, options) if source.is_dir() else named_datasets_in(source)
    if not datasets:
        raise CheckpointError(f"{source} holds no parts of delimited text, such as part-00000.csv")
    checkpoint = Checkpoint("delimited text", [], files_of(datasets))
    checkpoint.entries = [_read(dataset, options, checkpoint) for dataset in datasets]
    if [file.parent for file in checkpoint.files] == [source]:  # A lone part answers to both names.
        name = table_name(checkpoint.files[0])
        checkpoint.entries = [replace(checkpoint.entries[0], name=name, short_name=source.name)]
        checkpoint.findings = [finding._replace(entry=None) for finding in checkpoint.findings]
    return checkpoint


def _datasets(source: Location, options: ReadOptions) -> list[Dataset]:
    def is_table(layout: Layout) -> bool:
        kinds = Counter(column.kind for column in layout.columns)
        has_values = kinds["float"] > 1 or kinds["list"] > 0
        return bool(options.delimiter or options.key_column or layout.header) or kinds["text"] <= 1 or has_values

    def holds_vectors(file: Location) -> bool:
        return any(is_table(reading.layout) for reading in readings_of(TextFile(file, options.encoding), options))

    return [dataset for dataset in named_datasets_in(source) if holds_vectors(dataset.largest.file)]


def _read(dataset: Dataset, options: ReadOptions, checkpoint: Checkpoint) -> SavedEntry:
    text = TextFile(dataset.largest.file, options.encoding)
    model = Delimited(text, layout := settled(text, options), is_read_again=True)
    if layout.may_have_header and not options.header:
        raise CheckpointError(
            f"{text.file}: its first row counts 0, 1, 2, as a header may. Pass --header yes if it names the columns, "
            "or --header no if it is data"
        )
    # Above `7,0.1,0.2,0.9`, the names `id,vector,norm` are too few for a header, but still tell of the norm.
    names = [name.strip(' "') for title in layout.titles[-1:] for name in title.split(layout.dialect.delimiter)]
    if names and is_key_name(names[0]) and not (layout.header or options.vector_column):
        for name in (name for name in names if MEASURE_NAME.fullmatch(name) or COUNT_NAME.fullmatch(name)):
            raise CheckpointError(
                f"{text.file}: its header has {quoted(name)}, but not a name for each column. Pass --vector-column "
                f"with the range of the values, among the columns A:{model.columns[-1].name}"
            )
    if layout.promised_rows and not compression_of(text.file):
        text.file.require(0, layout.promised_rows, f"the shortest text for {layout.promised_rows} rows")
    sheet = Joined(dataset, model, model.like)
    if options.format == "word2vec" and not options.vector_column:
        options = replace(options, key_column=options.key_column or model.columns[0].name)
    choice = choose(sheet.columns, options, model.origin, layout.promised_dim)
    commas = [cell for column in choice.vector for cell in column.cells if "," in cell]
    if model.decimal_comma and commas and all(map(_THOUSANDS.fullmatch, commas)):
        raise CheckpointError(
            f"{text.file}: the comma in {quoted(commas[0])} could mark decimals or thousands; save the numbers with "
            "decimal points, and without marks for thousands"
        )
    if len(dataset.parts) > 1 or not choice.key or not _are_words(model, choice, options):
        return read_table(dataset.name, sheet, options, checkpoint.findings, choice)
    checkpoint.format = "word vectors (text)"
    words = choice._replace(key=replace(choice.key, spelling="string"))
    table = read_table(dataset.name, sheet, options, checkpoint.findings, words)
    assert isinstance(table, Table)
    return replace(table, streams=[replace(stream, keep="first") for stream in table.streams])


def _are_words(sheet: Delimited, choice: Choice, options: ReadOptions) -> bool:
    """Words are strings, even `42`, and one that is repeated keeps its first vector."""
    if options.format or options.key_column or options.vector_column:
        return options.format == "word2vec"
    layout, (first, *others) = sheet.layout, sheet.columns
    is_bare = layout.dialect.delimiter == " " and not (layout.header or layout.dialect.quotes or sheet.decimal_comma)
    are_values = choice.key is first and choice.vector == others and others[0].is_numeric
    return is_bare and are_values and not (first.kind == "float" and first.is_whole)
