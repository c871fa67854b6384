"""Parquet files, and directories of them as Spark writes. Arrow files are read in the same way."""

from collections.abc import Sequence

from kvexport.checkpoints.checkpoint import Checkpoint, SavedEntry
from kvexport.checkpoints.columns.parts import Dataset, Joined, datasets_in, files_of, is_parquet
from kvexport.checkpoints.entries import checkpoint_of, or_unreadable
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.errors import CheckpointError
from kvexport.findings import Finding


def recognise(source: Location) -> bool:
    return any(file.head(4) == b"PAR1" for file in files_of(datasets_in(source, is_parquet)))


def read(source: Location, options: ReadOptions) -> Checkpoint:
    return read_typed("Parquet", source, datasets_in(source, is_parquet), options)


def read_typed(format: str, source: Location, datasets: Sequence[Dataset], options: ReadOptions) -> Checkpoint:
    from kvexport.checkpoints.columns.arrow import Arrow  # Late, so that other formats do not pay for pyarrow.
    from kvexport.checkpoints.vectors.table import read_table

    def table(dataset: Dataset) -> SavedEntry:
        model = Arrow(dataset.largest.file, format == "Parquet")
        return read_table(dataset.name, Joined(dataset, model, model.like), options, findings)

    if not datasets:
        raise CheckpointError(f"{source} holds no {format} files")
    findings: list[Finding] = []
    tables = [or_unreadable(one.name, False, table, one) if len(datasets) > 1 else table(one) for one in datasets]
    checkpoint = checkpoint_of(format, tables, files_of(datasets))
    checkpoint.findings += findings
    return checkpoint
