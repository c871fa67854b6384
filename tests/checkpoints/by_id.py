"""Looks ids up in a checkpoint as its readers describe it, with no store."""

import json
import shutil
from pathlib import Path

import numpy as np

from kvexport.checkpoints.checkpoint import Table
from kvexport.format.encodings import ENCODINGS
from kvexport.keys import as_keys
from tests.checkpoints.loading import contents, opened

CASES = Path(__file__).parent / "raw_ids"


def case_of(name):
    return json.loads((CASES / name / "case.json").read_text("utf-8"))


def copied(name, directory):
    """The source of a copy of the case."""
    return shutil.copytree(CASES / name, directory / name) / case_of(name)["source"]


def entry_named(checkpoint, name):
    [entry] = [entry for entry in checkpoint.entries if name in (entry.name, entry.short_name)]
    return entry


def values_of(tensor, *how):
    rows = contents(tensor, *how)
    return ENCODINGS[tensor.quantised.encoding].decode(rows, tensor.quantised.dim) if tensor.quantised else rows


def key_map_named(checkpoint, name):
    [key_map] = [key_map for key_map in checkpoint.key_maps if key_map.name == name]
    return key_map


def rows_by_id(key_map, *how):
    return {key: np.frombuffer(row, np.int64).item() for key, row in contents(key_map.vocabulary, *how).items()}


def look_up(checkpoint, name, keys, *how):
    """Whether each key is found, and its vector, the model's fallback, or None."""
    key_map = next((key_map for key_map in checkpoint.key_maps if key_map.name == name), None)
    entry = entry_named(checkpoint, key_map.matrix if key_map else name)
    others = [None] * len(keys)
    if isinstance(entry, Table):
        known = {key: np.frombuffer(row, entry.dtype) for key, row in contents(entry, *how).items()}
    elif key_map:
        matrix, ids = values_of(entry, *how), as_keys(keys, key_map.key_type)
        keys, others = ids.tolist(), matrix[key_map.fallback.rows(ids)] if key_map.fallback else others
        if not key_map.vocabulary:
            return [True] * len(keys), others
        known = {key: matrix[row] for key, row in rows_by_id(key_map, *how).items()}
    else:
        known = dict(enumerate(values_of(entry, *how)))
    return [key in known for key in keys], [known.get(key, other) for key, other in zip(keys, others, strict=True)]


def answers(checkpoint, name, keys, *how):
    """As `look_up`, in plain lists."""
    found, vectors = look_up(checkpoint, name, keys, *how)
    return found, [vector if vector is None else vector.astype(np.float64).tolist() for vector in vectors]


def assert_answers(checkpoint, case, *how):
    for want in case["lookups"]:
        assert answers(checkpoint, want["table"], want["keys"], *how) == (want["found"], want["vectors"]), want["table"]


def assert_as_keras_answered(source, unsaved=()):
    """`unsaved` names the layers whose vocabularies this Keras leaves out of the file."""
    case = json.loads((source.parent / "case.json").read_text())
    checkpoint, layers = opened(source), [*case["asked"], *unsaved]
    assert_answers(checkpoint, {"lookups": [want for want in case["lookups"] if want["table"] not in unsaved]})
    assert not {key_map.name for key_map in checkpoint.key_maps}.intersection(layers)
    asked = [finding.text for finding in checkpoint.findings if finding.kind == "refusal" and finding.unless_keyed]
    assert len(asked) == len(checkpoint.findings) == len(layers), checkpoint.findings
    assert [name for name in layers if not any(name in text for text in asked)] == []


def assert_served(snapshot, case):
    for want in case["lookups"]:
        table, keys = want["table"], want["keys"]
        assert snapshot.lookup(table, keys).found.tolist() == want["found"], table
        missing = "zeros" if None in want["vectors"] or all(want["found"]) else "default"
        vectors = snapshot.lookup(table, keys, missing=missing).vectors
        expected = [vector or [0] * vectors.shape[1] for vector in want["vectors"]]
        assert vectors.tolist() == np.array(expected, vectors.dtype).tolist(), table
