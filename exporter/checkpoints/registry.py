"""Which reader opens a source.

A reader is a module with two functions:

    def recognise(source: Location) -> bool     by content, cheaply; true for a damaged file of its format too
    def read(source: Location, options: ReadOptions) -> Checkpoint

A reader of text cannot look at a file without its encoding and delimiter, so its `recognise` takes the options too.

Readers explain the faults that they foresee. Whatever else damage makes them raise becomes a CheckpointError here.
"""

import os
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from importlib import import_module
from itertools import islice
from types import ModuleType
from typing import Any

from kvexport.checkpoints.checkpoint import Block, Checkpoint, Stream
from kvexport.checkpoints.columns.text import UNMARKED
from kvexport.checkpoints.files import Location
from kvexport.checkpoints.judges import interpret
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.unread import why_only_a_pointer, why_unread
from kvexport.checkpoints.vocabularies.hints import hints
from kvexport.checkpoints.vocabularies.stated import apply_keys, apply_unknown_rows, stated_files
from kvexport.errors import CheckpointError, OptionError
from kvexport.findings import note

# Tried in this order: formats with a signature come before those that are known by their look.
READERS = {
    "tensorflow": "tensorflow.reader",
    "recis": "recis",
    "safetensors": "safetensors",
    "dcp": "pytorch.distributed",
    "pytorch": "pytorch.reader",
    "keras": "keras",
    "numpy": "numpy",
    "restored-parquet": "restored.parquet",
    "parquet": "vectors.parquet",
    "hugectr": "hugectr",
    "dynamicemb": "dynamicemb",
    "tfra": "tensorflow.tfra_reader",
    "nntrainer": "nntrainer.reader",
    "arrow": "vectors.arrow",
    "word2vec-binary": "vectors.word2vec_binary",
    "json": "vectors.json",
    "csv": "vectors.csv",
    "word2vec": "vectors.csv",
}
TEXT = {"json", "word2vec", "csv"}
# A vocabulary, a log or training data beside a checkpoint can look like one of these.
KNOWN_BY_LOOK = {"arrow", "word2vec-binary", *TEXT}
# These can hold a PyTorch state_dict, and so TorchRec's tables.
STATE_DICTS = {"safetensors", "dcp", "pytorch", "numpy"}
MAX_CANDIDATES = 10


def open_checkpoint(source: str | os.PathLike[str], options: ReadOptions, *, with_ids: bool = True) -> Checkpoint:
    """Without ids, --keys is not followed, which spares a reading of every id."""
    location = Location.parse(source).pinned()
    if options.format is not None and options.format not in READERS:
        raise CheckpointError(f"unknown format {options.format!r}; --format takes {', '.join(READERS)}")
    with _blaming(location):
        location, format = _find(location, options, stated_files(options, location))
        if format != "tensorflow" and (options.min_freq, options.steps_to_live, options.l2_threshold) != (None,) * 3:
            raise CheckpointError(
                f"{location} is not a DeepRec checkpoint, so it lacks what --min-freq, --steps-to-live and "
                "--l2-threshold drop rows by; leave them out"
            )
        checkpoint = _read(location, format, options)
        if format in STATE_DICTS:
            interpret(checkpoint, options)
        elif options.quantised:
            checkpoint.findings.append(note(f"--quantised does not apply to the {format} format"))
    checkpoint.entries = [_guarded(entry, location) for entry in checkpoint.entries]
    if with_ids:
        with _blaming(location):
            apply_keys(checkpoint, [location, Location.parse(source)], options)
            apply_unknown_rows(checkpoint, options)
            checkpoint.findings += list(hints(checkpoint, location, options))
    checkpoint.key_maps = [
        replace(key_map, vocabulary=key_map.vocabulary and _guarded(key_map.vocabulary, location))
        for key_map in checkpoint.key_maps
    ]
    if increment := checkpoint.increment:
        checkpoint.increment = replace(increment, changes=[_guarded(entry, location) for entry in increment.changes])
    return checkpoint


def _reader(format: str) -> ModuleType:
    return import_module(f"kvexport.checkpoints.{READERS[format]}")


def recognised(location: Location, formats: Sequence[str], options: ReadOptions) -> str | None:
    def fits(format: str) -> bool:
        recognise = _reader(format).recognise
        return bool(recognise(location, options) if format in TEXT else recognise(location))

    return next(filter(fits, formats), None)


def _find(source: Location, options: ReadOptions, id_files: Sequence[Location]) -> tuple[Location, str]:
    """What to read and as which format: the source itself, or the only checkpoint in it."""
    stated = options.format
    for by_look in (False, True):
        formats = [format for format in ([stated] if stated else READERS) if (format in KNOWN_BY_LOOK) == by_look]
        # A file of ids would make its directory pass for a table in that file's format.
        id_formats = {recognised(file, formats, options) for file in id_files if source.is_dir()}
        if format := recognised(source, [format for format in formats if format not in id_formats], options):
            return source, format
        if source.is_dir() and (candidates := _candidates(source, formats, options, id_files)):
            if len(candidates) == 1:
                return candidates[0]
            listed = ", ".join(f"{child.name} ({format})" for child, format in candidates)
            more = ", ..." if len(candidates) == MAX_CANDIDATES else ""
            raise CheckpointError(f"{source} holds several checkpoints; pass the path of one: {listed}{more}")
    source.require_access()
    if stated:
        return source, stated
    if not source.is_file() and not source.is_dir():
        raise CheckpointError(f"{source}: no such file, directory or checkpoint prefix")
    if source.is_file() and not source.size:
        raise CheckpointError(f"{source} is empty; copy or save it again")
    if reason := why_unread(source, options):
        raise CheckpointError(f"{source} {reason}")
    raise CheckpointError(f"{source}: unknown format; if it is one of {', '.join(READERS)}, pass --format. {UNMARKED}")


def _candidates(
    directory: Location, formats: Sequence[str], options: ReadOptions, skip: Sequence[Location]
) -> list[tuple[Location, str]]:
    children = (child for child in directory.children() if not child.name.startswith(".") and child not in skip)
    found = ((child, format) for child in children if (format := recognised(child, formats, options)))
    return list(islice(found, MAX_CANDIDATES))


def _read(source: Location, format: str, options: ReadOptions) -> Checkpoint:
    try:
        checkpoint: Checkpoint = _reader(format).read(source, options)
    except CheckpointError as error:
        if reason := why_only_a_pointer(source):
            raise CheckpointError(f"{source} {reason} ({error})") from error
        raise
    return checkpoint


@contextmanager
def _blaming(source: Location) -> Iterator[None]:
    try:
        yield
    except (CheckpointError, OptionError):
        raise
    except OSError as error:
        raise CheckpointError(f"{source}: cannot read it: {error!s:.300}") from error
    except Exception as error:
        raise CheckpointError(
            f"{source} is damaged, or laid out in a way that kvexport does not know "
            f"({type(error).__name__}: {error!s:.300}); copy or save it again"
        ) from error


def _guarded(entry: Any, source: Location) -> Any:
    return replace(entry, streams=[_guarded_stream(stream, source) for stream in entry.streams])


def _guarded_stream(stream: Stream[Block], source: Location) -> Stream[Block]:
    def guarded(read: Callable[..., Iterator[Block]]) -> Callable[..., Iterator[Block]]:
        def blocks(*rows: int) -> Iterator[Block]:
            with _blaming(source):
                yield from read(*rows)

        return blocks

    return replace(
        stream,
        read=guarded(stream.read),
        read_range=guarded(stream.read_range) if stream.read_range else None,
        check=_blaming(source)(stream.check) if stream.check else None,
    )
