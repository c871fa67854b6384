"""Reads whole checkpoints through the readers alone, with no store."""

import json
import shutil
from pathlib import Path

import numpy as np
import pytest

from kvexport.checkpoints.checkpoint import Table
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.registry import open_checkpoint
from kvexport.errors import CheckpointError

CORPUS = Path(__file__).parents[1] / "corpus"


def opened(source, **options):
    return open_checkpoint(source, ReadOptions(**options))


def said(checkpoint):
    """Its findings, each on a line that starts with its kind."""
    return "\n".join(f"{finding.kind}: {finding.text}" for finding in checkpoint.findings)


def assert_found(checkpoint, kind, text):
    [finding] = checkpoint.findings
    assert finding.kind == kind and text in finding.text, finding
    return finding


def load(source, **options):
    """Each tensor as an array, and each table as {key: row bytes}."""
    return {entry.name: contents(entry) for entry in opened(source, **options).entries}


def contents(entry, blocks_of=lambda stream: stream.read()):
    blocks = (block for stream in entry.streams for block in blocks_of(stream))
    if isinstance(entry, Table):
        return {key: row.tobytes() for keys, rows in blocks for key, row in zip(keys.tolist(), rows, strict=True)}
    whole, times = np.zeros(entry.shape, entry.dtype), np.zeros(entry.shape, int)
    for start, values in blocks:
        assert values.dtype == entry.dtype
        index = (*(slice(low, low + size) for low, size in zip(start, values.shape, strict=True)), ...)
        whole[index] = values
        times[index] += 1
    assert (times == 1).all(), f"{entry.name} is not covered exactly once"
    return whole


def in_halves(stream):
    """A stream as two workers would read it."""
    yield from stream.read_range(stream.rows // 2, stream.rows)
    yield from stream.read_range(0, stream.rows // 2)
    if stream.check:
        stream.check()


def comparable(value):
    if isinstance(value, dict):
        return value
    return value.dtype.name, value.shape, value.tolist() if value.dtype.hasobject else value.tobytes()


def assert_same(got, expected):
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        assert comparable(got[name]) == comparable(value), name


def assert_refused(source, message, **options):
    with pytest.raises(CheckpointError, match=message):
        load(source, **options)


def source_of(case):
    """Where a case's checkpoint is, relative to the case, and the options that reading it needs."""
    source = json.loads((CORPUS / case / "expected.json").read_text("utf-8"))["source"]
    options = json.loads((CORPUS / case / "about.json").read_text("utf-8")).get("options", {})
    return source, {name: value for name, value in options.items() if hasattr(ReadOptions, name)}


def copy_of(case, directory):
    return Path(shutil.copytree(CORPUS / case / "model", directory / "model"))
