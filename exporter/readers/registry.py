"""Which reader opens a source.

A reader is a module with two functions:

    def recognise(source: Location) -> bool     by content, cheaply; true for a damaged file of its format too
    def read(source: Location, options: ReadOptions) -> Checkpoint
"""

import os
from importlib import import_module

from kvexport.errors import CheckpointError
from kvexport.readers.checkpoint import Checkpoint
from kvexport.readers.files import Location
from kvexport.readers.options import ReadOptions

# Tried in this order: formats with a signature come before those that are known by their look.
READERS = {
    "tensorflow": "tensorflow.reader",
    "safetensors": "safetensors",
    "dcp": "pytorch.distributed",
    "pytorch": "pytorch.reader",
    "keras": "keras",
    "numpy": "numpy",
    "parquet": "vectors.parquet",
    "hugectr": "hugectr",
    "tfra": "tensorflow.tfra_files",
    "nntrainer": "nntrainer.reader",
    "word2vec-binary": "vectors.word2vec_binary",
    "word2vec": "vectors.word2vec",
    "csv": "vectors.csv",
}


def open_checkpoint(source: str | os.PathLike[str], options: ReadOptions) -> Checkpoint:
    location = Location.parse(source)
    if options.format is not None and options.format not in READERS:
        raise CheckpointError(f"unknown format {options.format!r}; --format takes {', '.join(READERS)}")
    for name in [options.format] if options.format else READERS:
        reader = import_module(f"kvexport.readers.{READERS[name]}")
        if options.format or reader.recognise(location):
            checkpoint: Checkpoint = reader.read(location, options)
            return checkpoint
    if not location.is_file() and not location.is_dir():
        raise CheckpointError(f"{location}: no such file, directory or checkpoint prefix")
    raise CheckpointError(f"{location}: unknown format; if it is one of {', '.join(READERS)}, pass --format")
