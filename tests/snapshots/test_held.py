"""What a snapshot that is kept can count on: it outlives a compaction, and shares its runs with other versions."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from kvexport.backends import warming
from kvexport.format.batch import Batch
from kvexport.streams.compaction import compact
from kvexport.tables.opened import Opener
from kvexport.tables.slabs import writer as slabs
from kvexport.writer import shares
from tests.support.tables import as_dict, random_table, scanned, write_table

KEYS, VECTORS = random_table(600)


def streamed(store, rounds):
    """Each round negates every row, so a compaction writes the whole table again."""
    with store.writer("m") as writer:
        writer.add_rows("t", KEYS, VECTORS)
        writer.add("bias", np.float32([0]))
    with store.stream("m", interval=600, keep=99) as stream:
        for step in range(1, rounds + 1):
            stream.add_rows("t", np.r_[KEYS, np.arange(400)], np.r_[VECTORS, VECTORS[:400]] * step, step=step)
            stream.add("bias", np.float32([step]), step=step)
            stream.flush()


def compact_and_prune(store):
    compact(store._model("m"), Opener())
    store.prune("m", keep=1, keep_full=0)
    assert not [name for name in store._model("m").shelf.names() if "batch" in name]


@pytest.mark.parametrize("cache_mb", [None, 1])
@pytest.mark.parametrize(
    "read",
    [
        lambda held: held.lookup("t", iter(KEYS[:1])).vectors[0, 0] / VECTORS[0, 0],
        lambda held: (
            held.lookup_many({"t": iter(KEYS[:1]), "again": {"table": "t", "keys": [0]}})["t"].vectors[0, 0]
            / VECTORS[0, 0]
        ),
        lambda held: np.frombuffer(scanned(held)[KEYS[0]], np.float32)[0] / VECTORS[0, 0],
        lambda held: held.tensor("bias")[0],
        lambda held: next(held.tensor_blocks("bias"))[0],
        lambda held: 2 * held.preload(60),
    ],
    ids=["lookup", "many", "scan", "tensor", "blocks", "preload"],
)
def test_a_snapshot_outlives_the_batches_of_its_version(store, store_url, cache_mb, read):
    streamed(store, 2)
    held = kvexport.open_store(store_url, cache_mb=cache_mb).snapshot("m")
    compact_and_prune(store)
    assert read(held) == 2


def test_a_scan_goes_on_where_a_compaction_met_it(lmdb, lmdb_url, monkeypatch):
    monkeypatch.setattr(slabs, "SLAB_BYTES", 2000)
    monkeypatch.setattr(shares, "SHARE_BYTES", 2000)
    streamed(lmdb, 1)
    scan = kvexport.open_store(lmdb_url).snapshot("m").scan("t")
    batches = [next(scan)]
    compact_and_prune(lmdb)
    keys, rows = map(np.concatenate, zip(*batches, *scan, strict=True))
    assert len(keys) == 1000
    assert as_dict(keys, rows) == as_dict(np.r_[KEYS, np.arange(400)], np.r_[VECTORS, VECTORS[:400]])


def test_a_snapshot_does_not_follow_its_number_to_another_version(lmdb, lmdb_url, tmp_path):
    streamed(lmdb, 1)
    held, home = kvexport.open_store(lmdb_url).snapshot("m"), lmdb_url.removeprefix("lmdb://")
    Path(home).rename(tmp_path / "gone")
    for _ in range(2):
        write_table(kvexport.open_store(lmdb_url), KEYS, -VECTORS)
    with pytest.raises(kvexport.StoreError):
        held.lookup("t", KEYS)


def test_versions_read_each_batch_once_in_whatever_order_they_are_opened(lmdb, lmdb_url, monkeypatch):
    write_table(lmdb, KEYS, VECTORS)
    with lmdb.stream("m", interval=600, keep=99) as stream:
        for step in range(20):
            stream.add_rows("t", KEYS[[0, step + 1]], np.full((2, 8), step, np.float32), step=step)
            stream.flush()
    loaded, load, held = [], Batch.load, []
    monkeypatch.setattr(Batch, "load", lambda shelf, name: (loaded.append(name), load(shelf, name))[1])
    with kvexport.open_store(lmdb_url) as reader:
        for step in np.random.default_rng(0).permutation(20).tolist():
            held.append(reader.snapshot("m", step + 2))
            expected = np.r_[step, np.arange(step + 1), VECTORS[step + 2 :, 0]]
            assert_array_equal(held[-1].lookup("t", KEYS).vectors[:, 0], expected)
    assert len(loaded) == len(set(loaded)) == 20


@pytest.mark.parametrize("fits", [False, True])
def test_only_a_preload_warms_a_version_and_only_if_it_fits(lmdb, monkeypatch, fits):
    warmed = []
    monkeypatch.setattr(warming, "fits_in_memory", lambda size: fits)
    write_table(lmdb, KEYS, VECTORS)
    monkeypatch.setattr(warming, "_hint", warmed.append)
    assert_array_equal((snapshot := lmdb.snapshot("m")).lookup("t", KEYS).vectors, VECTORS)
    assert not warmed
    assert snapshot.preload() and snapshot.preload()
    assert len(warmed) == fits
