"""Small tables, and ways to put them into a store and get them back."""

import subprocess
import sys

import numpy as np

from tests.support.bundles import embedding_variable, write_bundle


def random_table(rows, dim=8, seed=0, dtype=np.float32):
    rng = np.random.default_rng(seed)
    keys = rng.integers(-(2**63), 2**63 - 1, rows)
    return keys, rng.standard_normal((rows, dim)).astype(dtype)


def write_table(store, keys, vectors, model="m", name="t", **options):
    with store.writer(model, **options) as writer:
        writer.add_rows(name, keys, vectors)
    return writer.report


def as_dict(keys, vectors):
    return {key: vector.tobytes() for key, vector in zip(np.asarray(keys).tolist(), vectors, strict=True)}


def scanned(snapshot, name="t"):
    rows = {}
    for keys, vectors in snapshot.scan(name):
        assert not rows.keys() & set(keys.tolist())
        rows.update(as_dict(keys, vectors))
    return rows


def checkpoint(directory, tables, tensors=None, step=1):
    """A DeepRec-style checkpoint of keyed tables, each given as (keys, vectors)."""
    directory.mkdir(parents=True, exist_ok=True)
    entries = dict(tensors or {})
    for name, (keys, vectors) in tables.items():
        entries.update(embedding_variable(name, np.asarray(keys), vectors))
    write_bundle(directory / f"model.ckpt-{step}", entries)
    return directory


def command(*arguments):
    return [sys.executable, "-m", "kvexport", *map(str, arguments)]


def run(*arguments, **settings):
    return subprocess.run(command(*arguments), capture_output=True, text=True, timeout=120, **settings)
