"""Arrow files (Feather) and streams, and directories of them."""

from kvexport.checkpoints.checkpoint import Checkpoint
from kvexport.checkpoints.columns.parts import Dataset, is_arrow, named_datasets_in
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.vectors.parquet import read_typed


def recognise(source: Location) -> bool:
    return bool(_datasets(source))


def read(source: Location, options: ReadOptions) -> Checkpoint:
    return read_typed("Arrow", source, _datasets(source), options)


def _datasets(source: Location) -> list[Dataset]:
    return [dataset for dataset in named_datasets_in(source) if is_arrow(dataset.largest.file)]
