"""verify, diff and copy."""

import numpy as np
import pytest

import kvexport
from kvexport.snapshots.diff import TableDiff, TensorDiff
from tests.support.damage import flip_a_bit, redis_field_with
from tests.support.tables import as_dict, checkpoint, random_table, scanned, write_table

KEYS, VECTORS = random_table(500)


def test_verify_finds_one_flipped_bit_and_names_the_table(store_url, tmp_path, lmdb_url):
    source = checkpoint(tmp_path, {"t": (KEYS, VECTORS), "u": random_table(500, seed=1)})
    kvexport.export(source, store=store_url, model="m")
    flip_a_bit(store_url, VECTORS[7].tobytes())
    with kvexport.open_store(store_url) as store:
        assert list(store.verify("m").problems) == ["t"]
        with pytest.raises(kvexport.StoreError):
            scanned(store.snapshot("m"))
        with pytest.raises(kvexport.StoreError):
            store.copy("m", kvexport.open_store(lmdb_url), as_model="copy")


def test_one_lost_row_fails_verification_and_promotion(redis_url):
    with kvexport.open_store(redis_url) as store:
        write_table(store, KEYS, VECTORS, stage=True)
        client, name, field = redis_field_with(redis_url, VECTORS[7].tobytes())
        client.hdel(name, field)
        assert list(store.verify("m", 1).problems) == ["t"]
        with pytest.raises(kvexport.StoreError, match="rows of 't' are missing"):
            store.promote("m", 1)
        client.delete(name)
        with pytest.raises(kvexport.StoreError):
            store.snapshot("m", 1).lookup("t", KEYS[:1])


def negated(vectors, *places):
    changed = vectors.copy()
    for place in places:
        changed[place] *= -1
    return changed


@pytest.mark.parametrize(
    ("tables", "culprit"),
    [
        ({"t": (KEYS, negated(VECTORS, (3, 1), (3, 3)))}, "t"),
        ({"t": (np.roll(KEYS, 1), VECTORS)}, "t"),
        ({"t": (KEYS[1:], VECTORS[1:])}, "t"),
        ({"t": (KEYS, VECTORS[:, :4])}, "t"),
        ({"t": (KEYS, VECTORS), "u": (KEYS, VECTORS)}, "u"),
    ],
)
def test_verify_against_another_checkpoint(lmdb_url, tmp_path, tables, culprit):
    store = kvexport.open_store(lmdb_url)
    store.export(checkpoint(tmp_path / "a", {"t": (KEYS, VECTORS)}), "m", dtype="float16")
    assert store.verify("m", against=checkpoint(tmp_path / "b", {"t": (KEYS[::-1], VECTORS[::-1])})).ok
    assert list(store.verify("m", against=checkpoint(tmp_path / "c", tables)).problems) == [culprit]


def test_diff_counts_rows_and_measures_how_far_they_moved(store_url, tmp_path):
    ones = np.ones((4, 4), np.float32)
    moved = np.float32([[1], [2], [4], [1]]) * ones
    with kvexport.open_store(store_url) as store:
        store.export(
            checkpoint(
                tmp_path / "a", {"t": ([1, 2, 3, 4], ones), "old": ([1], ones[:1])}, {"b": ones[0], "c": ones[0]}
            ),
            "m",
        )
        store.export(checkpoint(tmp_path / "b", {"t": ([1, 2, 3, 9], moved)}, {"b": ones[0], "c": moved[1]}), "m")
        found = store.diff("m", 1, 2)
    assert found.tables["t"] == TableDiff("changed", 1, 1, 2, 4.0, 6.0, pytest.approx((40 / 12) ** 0.5))
    assert found.tables["old"] == TableDiff("removed", removed=1)
    assert (found.old, found.new, found.tensors) == (1, 2, {"b": "same", "c": "changed"})


@pytest.mark.parametrize("target", ["lmdb", "rocksdb", "redis", "cluster"])
def test_copy_between_any_two_stores(request, store_url, target):
    with (
        kvexport.open_store(store_url) as store,
        kvexport.open_store(request.getfixturevalue(f"{target}_url")) as other,
    ):
        with store.writer("m", step=4, default_vector="0.5") as writer:
            writer.add_rows("t", KEYS.astype(str), VECTORS)
            writer.add("w", VECTORS)
            writer.add("empty", VECTORS[:0])
        with store.writer("m", base="live", step=5) as writer:
            writer.delete_rows("t", KEYS[:9].astype(str))
        assert store.copy("m", other, as_model="copy").live
        original, copy = store.snapshot("m"), other.snapshot("copy")
        assert (copy.tables, copy.tensors, other.history("copy").versions[0].step) == (
            original.tables,
            original.tensors,
            5,
        )
        store.delete("m")
        assert scanned(copy) == as_dict(KEYS[9:].astype(bytes), VECTORS[9:])


def test_diff_says_how_far_each_dense_weight_moved(lmdb):
    weight = np.ones((3000, 400), np.float32)
    for moved, options in ((0, {}), (0.5, {"dtype": {"weight": "float16"}})):
        weight[-1] += moved
        with lmdb.writer("m", **options) as writer:
            writer.add("weight", weight, table=False)
            writer.add("mask", np.float32([-np.inf, 1 + moved]))
            writer.add("grown", np.ones(1 + bool(moved)))
    moved = lmdb.diff("m").moved
    assert moved == {"weight": TensorDiff(0.5, pytest.approx(0.5 / 3000**0.5)), "mask": TensorDiff(0.5, 0.5)}
