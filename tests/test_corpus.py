"""Checkpoints with known answers, end to end on every backend."""

import hashlib
import json
import re
from pathlib import Path

import numpy as np
import pytest

import kvexport
from tests.support.stores import quick_on_lmdb

CASES = sorted(path.parent for path in (Path(__file__).parent / "corpus").rglob("expected.json"))
BOOKKEEPING = re.compile(r"(shard_upsert_restore|prev_global_shard_num)$")


def sha256(data):
    return hashlib.sha256(data).hexdigest()


def as_bytes(text):
    return text.encode() if isinstance(text, str) else text


def check_tensor(snapshot, want):
    got = snapshot.tensor(want["name"])
    assert want["shape"] in (None, list(got.shape))
    if want["dtype"] == "string":
        assert got.ravel().tolist() == list(map(as_bytes, want["values"]))
    else:
        assert (got.dtype.name, sha256(got.tobytes())) == (want["dtype"], want["sha256"])


def check_table(snapshot, want, digests):
    sample = snapshot.lookup(want["name"], want["sample"]["keys"])
    assert sample.found.all()
    assert sample.vectors.dtype.name == want["dtype"]
    assert sample.vectors.astype(np.float64).tolist() == want["sample"]["vectors"]
    assert not snapshot.lookup(want["name"], want["absent_keys"]).found.any()

    batches = snapshot.scan(want["name"])
    rows = sorted(
        pair for keys, vectors in batches for pair in zip(keys.tolist(), map(np.ndarray.tobytes, vectors), strict=True)
    )
    assert len(rows) == want["rows"]
    keys = [key if isinstance(key, bytes) else b"%d" % key for key, _ in rows]
    assert sha256(b"\n".join(keys)) == digests["sha256_keys_sorted"]
    assert sha256(b"".join(row for _, row in rows)) == digests["sha256_rows_sorted_by_key"]


def check_case(case, url, with_optimizer):
    expected, about = (json.loads((case / name).read_bytes()) for name in ("expected.json", "about.json"))
    options = {"with_optimizer": with_optimizer, "allow_nan": True, **about.get("options", {})}
    if expected.get("refused"):
        with pytest.raises(kvexport.CheckpointError):
            kvexport.export(case / expected["source"], store=url, model="m", **options)
        return
    kvexport.export(case / expected["source"], store=url, model="m", **options)
    with kvexport.open_store(url) as store:
        snapshot = store.snapshot("m")
        for want in expected["tensors"] + expected["tables"]:
            shape = want.get("shape") or []
            if BOOKKEEPING.search(want["name"]) or (0 in shape and "recommenders" in expected["written_by"]):
                continue
            if want["optimizer_state"] and not with_optimizer:
                is_small = "rows" not in want and len(shape) < 2
                assert is_small or want["name"] not in {**snapshot.tables, **snapshot.tensors}
            elif "rows" in want:
                check_table(snapshot, want, about["tables"][want["name"]])
            else:
                check_tensor(snapshot, want)
        assert store.verify("m", against=case / expected["source"]).problems == {}


@quick_on_lmdb
@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
def test_everything_comes_back(case, store_url):
    check_case(case, store_url, with_optimizer=True)


@pytest.mark.parametrize("case", CASES, ids=lambda case: case.name)
@pytest.mark.heavy
def test_optimizer_state_is_left_out_on_a_cluster(case, cluster_url):
    check_case(case, cluster_url, with_optimizer=False)
