import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from tests.support.redis import RedisServer, wait_until
from tests.support.tables import random_table, write_table


def wait_until_whole(store, snapshot, keys):
    """Lookups are right all along, and in the end keys that were never asked for are hits."""
    for batch in np.array_split(keys, 600):
        before = store.cache_stats().misses
        assert snapshot.lookup("t", batch).found.all()
        if store.cache_stats().misses == before:
            return
        time.sleep(0.05)
    pytest.fail("the table was never loaded")


@pytest.mark.parametrize("rows", [1, 300, 40_000])
@pytest.mark.parametrize("strings", [False, True])
def test_a_table_that_fits_is_held_whole(store_url, rows, strings):
    keys, vectors = random_table(rows)
    absent = np.arange(-50, 50)
    if strings:
        keys, absent = keys.astype(str), absent.astype(str)
    with kvexport.open_store(store_url, cache_mb=8) as store:
        write_table(store, keys, vectors)
        snapshot = store.snapshot("m")
        wait_until_whole(store, snapshot, keys)
        misses = store.cache_stats().misses
        got = snapshot.lookup("t", np.concatenate([keys, absent]))
        assert_array_equal(got.vectors, np.concatenate([vectors, np.zeros((100, 8))]))
        assert got.found.tolist() == [True] * rows + [False] * 100
        assert store.cache_stats().misses == misses


def test_the_key_whose_code_ends_the_index_is_absent_unless_stored(lmdb_url):
    last = -pow(0x9E3779B97F4A7C15, -1, 2**64) % 2**64
    with kvexport.open_store(lmdb_url, cache_mb=1) as store:
        for stored in (5, last):
            write_table(store, np.array([stored], np.uint64), np.ones((1, 2), np.float32))
            assert store.snapshot("m").lookup("t", [last]).found.tolist() == [stored == last]


@pytest.mark.parametrize("dense", [False, True])
def test_hot_rows_of_a_table_ten_times_the_cache(lmdb_url, dense):
    keys, vectors = random_table(40_000, 64)
    rng = np.random.default_rng(1)
    with kvexport.open_store(lmdb_url, cache_mb=1) as store:
        with store.writer("m") as writer:
            writer.add("t", vectors, table=True) if dense else writer.add_rows("t", keys, vectors)
        snapshot = store.snapshot("m")
        for _ in range(200):
            picks = (rng.zipf(1.2, 256) - 1) % len(keys)
            got = snapshot.lookup("t", [*(picks if dense else keys[picks]).tolist(), -7])
            assert_array_equal(got.vectors[:-1], vectors[picks])
            assert got.found.tolist() == [True] * 256 + [False]
            got.vectors[:] = 9  # A caller's changes stay its own.
        stats = store.cache_stats()
        assert 0.7 < stats.hit_rate < 1
        assert 0.9 * stats.budget < stats.nbytes <= stats.budget


def test_a_new_version_takes_the_room_and_is_never_stale(lmdb_url):
    keys, vectors = random_table(3000, 64)
    with kvexport.open_store(lmdb_url, cache_mb=1) as store:
        snapshots = []
        for version in range(3):
            write_table(store, keys, vectors + version)
            snapshots.append(store.snapshot("m"))
            wait_until_whole(store, snapshots[-1], keys)
            for number, snapshot in enumerate(snapshots):
                assert_array_equal(snapshot.lookup("t", keys).vectors, vectors + number)
            assert store.cache_stats().nbytes <= 1 << 20
        with store.writer("m", base="live") as writer:
            writer.delete_rows("t", keys[:5])
        assert store.snapshot("m").lookup("t", keys).found.tolist() == [False] * 5 + [True] * 2995


def test_there_is_no_cache_unless_asked_for(lmdb_url):
    assert kvexport.open_store(lmdb_url).cache_stats() is None


def test_a_load_that_the_store_failed_is_tried_again(tmp_path, monkeypatch):
    (tmp_path / "random.py").write_text("raise SystemExit('the working directory was imported from')")
    monkeypatch.chdir(tmp_path)
    keys, vectors = random_table(40_000)
    with RedisServer(persistent=True) as server, kvexport.open_store(server.url, cache_mb=8, timeout=0.1) as store:
        write_table(store, keys, vectors)
        snapshot = store.snapshot("m")
        with server.killed():
            snapshot.preload()
            wait_until(lambda: snapshot.stored_tables()[0].failures, "the load to fail")
        wait_until_whole(store, snapshot, keys)


@pytest.mark.parametrize("strings", [False, True])
def test_a_delta_borrows_the_rows_that_it_left_alone_while_it_loads(lmdb_url, strings, monkeypatch):
    keys, vectors = random_table(40_100)
    keys = keys.astype(str) if strings else keys
    with kvexport.open_store(lmdb_url, cache_mb=8) as store:
        write_table(store, keys[100:], vectors[100:])
        write_table(store, keys[100:200], vectors[100:200] + 1, base="live")
        wait_until_whole(store, store.snapshot("m"), keys[100:])
        monkeypatch.setattr(store._library.cache, "_start_loading", lambda: None)
        with store.writer("m", base="live") as writer:
            writer.add_rows("t", keys[:150], vectors[:150] + 2)
            writer.delete_rows("t", keys[-50:])

        def check(expected, found, differing):
            misses = store.cache_stats().misses
            got = store.snapshot("m").lookup("t", keys)
            assert_array_equal(got.found, found)
            assert_array_equal(got.vectors, expected * found[:, None])
            assert store.cache_stats().misses - misses == differing
            assert store.cache_stats().nbytes <= 8 << 20

        rows = np.arange(len(keys))
        check(vectors + np.select([rows < 150, rows < 200], [2, 1]).astype("f4")[:, None], rows < len(keys) - 50, 200)
        store.promote("m", 1)  # Now it is the lender that has the extra layer.
        check(vectors, rows >= 100, 100)
