"""Which layout a version gets, and what needs no scratch space."""

import json
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from kvexport.commands import unstaged
from kvexport.writer import dbwriter, shares
from kvexport.writer.sort.spool import Spool
from tests.support.tables import as_dict, random_table, scanned

KEYS, VECTORS = random_table(3000)
CORPUS = Path(__file__).parents[1] / "corpus"


def test_the_layout_without_checksums_is_refused(lmdb):
    with pytest.raises(ValueError, match="--layout takes packed"):
        lmdb.writer("m", layout="rows")


@pytest.fixture
def staged_bytes(monkeypatch):
    sizes, add = [], Spool.add
    monkeypatch.setattr(Spool, "add", lambda spool, data, edges: sizes.append(len(data)) or add(spool, data, edges))
    monkeypatch.setattr(shares, "SHARE_BYTES", 20_000)
    return sizes


@pytest.mark.parametrize("options", [{}, {"dtype": "float16"}, {"no_table": "*"}, {"workers": 2}], ids=str)
@pytest.mark.parametrize("order", "CF")
def test_a_checkpoints_matrix_is_not_staged(store_url, tmp_path, staged_bytes, monkeypatch, options, order):
    monkeypatch.setattr(unstaged, "LARGE_BYTES", 1000)
    matrix = VECTORS.astype(np.float16).astype(np.float32)
    np.save(tmp_path / "emb.npy", np.asarray(matrix, order=order))
    with kvexport.open_store(store_url) as store:
        store.export(tmp_path / "emb.npy", "m", **options)
        assert_array_equal(store.snapshot("m").tensor("emb"), matrix)
    assert not staged_bytes


@pytest.mark.parametrize("case", sorted(path.parent.name for path in CORPUS.glob("[dst]*/about.json")))
def test_matrices_read_in_place_equal_those_that_were_staged(lmdb_url, monkeypatch, case):
    """Shards, partitions and views all say where their rows go in their own ways."""
    expected, about = (json.loads((CORPUS / case / name).read_bytes()) for name in ("expected.json", "about.json"))
    source, options, store = CORPUS / case / expected["source"], about.get("options", {}), kvexport.open_store(lmdb_url)
    store.export(source, "m", allow_nan=True, **options)
    monkeypatch.setattr(unstaged, "LARGE_BYTES", 1)
    store.export(source, "m", allow_nan=True, **options)
    assert store.snapshot("m", 1).tensors == store.snapshot("m", 2).tensors


def test_a_matrix_that_changes_while_it_is_written_is_refused(lmdb_url, tmp_path, monkeypatch):
    monkeypatch.setattr(unstaged, "LARGE_BYTES", 1000)
    np.save(path := tmp_path / "emb.npy", VECTORS)

    def overwrite(stage, done, total):
        if (stage, done) == ("writing", 0):
            np.save(path, -VECTORS)

    with pytest.raises(kvexport.CheckpointError, match="changed while it was being read"):
        kvexport.export(path, store=lmdb_url, model="m", progress=overwrite)
    assert kvexport.open_store(lmdb_url).models() == []


def test_a_writers_whole_table_is_not_staged(store_url, staged_bytes, monkeypatch):
    monkeypatch.setattr(dbwriter, "_LARGE_BYTES", 1000)
    with kvexport.open_store(store_url) as store:
        with store.writer("m") as writer:
            writer.add("emb", reused := VECTORS.copy())
            reused[:] = 0
            assert not staged_bytes
            writer.add_keys("emb", KEYS)
        assert (writer.report.rows_written, writer.report.warnings) == (3000, [])
        assert scanned(store.snapshot("m"), "emb") == as_dict(KEYS, VECTORS)
        for again in (
            lambda w: w.add_slice("emb", VECTORS.shape, (0, 0), VECTORS[:1]),
            lambda w: w.add_rows("emb", [0], VECTORS[:1]),
        ):
            with pytest.raises(kvexport.CheckpointError, match="'emb'"), store.writer("m") as writer:
                writer.add("emb", VECTORS)
                again(writer)
