import time

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from kvexport.memory.budget import share_out
from tests.memory.loads import held_back, misses_in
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
        snapshot.preload()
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


def test_a_load_that_the_store_failed_is_tried_again(caplog):
    keys, vectors = random_table(40_000)
    with RedisServer(persistent=True) as server, kvexport.open_store(server.url, cache_mb=8) as store:
        write_table(store, keys, vectors)
        snapshot = store.snapshot("m")
        with server.killed():
            snapshot.preload()
            wait_until(lambda: "until it can be loaded" in caplog.text, "the load to fail")
        wait_until_whole(store, snapshot, keys)


@pytest.mark.parametrize("strings", [False, True])
def test_deltas_cost_only_their_own_rows(store_url, strings):
    keys, vectors = random_table(10_000, 64)
    keys = keys.astype(str) if strings else keys
    rng = np.random.default_rng(0)
    states = {1: np.where(np.arange(len(keys))[:, None] < 9000, vectors, 0)}
    with kvexport.open_store(store_url, cache_mb=4) as store:  # Too little for two copies.
        write_table(store, keys[:9000], vectors[:9000])
        store.snapshot("m").preload(wait=60)
        assert store.snapshot("m").lookup("t", keys).found.sum() == 9000
        assert store.cache_stats().misses == 0

        def misses_of(version):
            before, got = store.cache_stats().misses, store.snapshot("m").lookup("t", keys)
            assert_array_equal(got.vectors, states[version])
            assert_array_equal(got.found, states[version].any(axis=1))
            assert store.cache_stats().nbytes <= 4 << 20
            return store.cache_stats().misses - before

        def check(version):
            assert misses_of(version) <= 60 * 10
            wait_until(lambda: not misses_of(version), "the changed rows to be loaded")

        for version in range(2, 12):  # Enough for layers to be merged.
            written, deleted = np.split(rng.choice(len(keys), 60, replace=False), [40])
            state = states[version] = states[version - 1].copy()
            state[written], state[deleted] = vectors[written] + version, 0
            with store.writer("m", base="live") as writer:
                writer.add_rows("t", keys[written], state[written])
                writer.delete_rows("t", keys[deleted])
            check(version)
        for version in (3, 1, 11):
            store.promote("m", version)
            check(version)


def test_a_delta_that_does_not_fit_beside_its_base_keeps_its_hot_rows(lmdb_url):
    keys, vectors = random_table(10_000, 64)
    with kvexport.open_store(lmdb_url, cache_mb=3) as store:
        write_table(store, keys, vectors)
        write_table(store, keys[:4000], -vectors[:4000], base="live")
        snapshot = store.snapshot("m")
        assert misses_in(store, snapshot, keys[4000:]) == 0
        assert [misses_in(store, snapshot, keys[:1]) for _ in range(2)] == [1, 0]
        assert_array_equal(snapshot.lookup("t", keys).vectors, np.r_[-vectors[:4000], vectors[4000:]])


def test_deltas_that_outrun_a_load_do_not_start_it_again(store_url, monkeypatch):
    keys, vectors = random_table(10_000, 64)
    with kvexport.open_store(store_url, cache_mb=4) as store:
        write_table(store, keys, vectors)
        write_table(store, keys[:1], -vectors[:1], base="live")
        with held_back(monkeypatch) as scans:
            store.snapshot("m").preload()
            wait_until(lambda: scans, "the load to start")
            for row in range(1, 12):  # The version that is being loaded is merged away and pruned.
                write_table(store, keys[[row]], -vectors[[row]], base="live", keep=1)
                assert not store.snapshot("m").preload()
        assert misses_in(store, store.snapshot("m"), keys) == 0
        assert_array_equal(store.snapshot("m").lookup("t", keys).vectors, np.r_[-vectors[:12], vectors[12:]])
        assert len(scans) == 1


def test_deltas_keep_the_hot_rows_and_their_own_come_from_memory(lmdb_url):
    keys, vectors = random_table(40_000, 64)
    with kvexport.open_store(lmdb_url, cache_mb=1) as store:
        with store.writer("m") as writer:
            writer.add_rows("t", keys, vectors)
            writer.add_rows("small", keys[:20], vectors[:20])
        assert misses_in(store, store.snapshot("m"), keys[:300]) == 300
        for step in range(12):  # The small table grows and is compacted, so the room for hot rows keeps changing.
            rows = np.arange(10 * step, 10 * step + 10)
            vectors[rows] += 1
            with store.writer("m", base="live") as writer:
                writer.add_rows("t", keys[rows], vectors[rows])
                writer.add_rows("small", keys[rows], vectors[rows])
            snapshot = store.snapshot("m")
            assert misses_in(store, snapshot, keys[:300]) < 30  # Some share a slot.
            assert misses_in(store, snapshot, keys[: rows[-1] + 1]) == 0
            assert_array_equal(snapshot.lookup("t", keys[:300]).vectors, vectors[:300])


def test_opening_a_version_shares_the_room_out_once_for_all_its_tables(lmdb_url, monkeypatch):
    keys, vectors = random_table(10)
    budgets = []  # The tier of an earlier test may still share out its own.
    monkeypatch.setattr("kvexport.memory.tier.share_out", lambda *given: (budgets.append(given[0]), share_out(*given)))
    with kvexport.open_store(lmdb_url, cache_mb=7) as store:
        with store.writer("m") as writer:
            for number in range(100):
                writer.add_rows(f"t{number}", keys, vectors)
        assert store.snapshot("m").preload(wait=60)
        assert misses_in(store, store.snapshot("m"), keys, "t99") == 0
        assert budgets.count(7 << 20) == 2  # Before any table was in use, and for all of them.


def test_a_delta_does_not_take_another_tables_room(lmdb_url):
    keys, vectors = random_table(20_000, 128)
    with kvexport.open_store(lmdb_url, cache_mb=13) as store:
        with store.writer("m") as writer:
            writer.add_rows("t", keys[:4000], vectors[:4000])
            writer.add_rows("large", keys, vectors)
        assert misses_in(store, store.snapshot("m"), keys, "large") == 0
        write_table(store, keys[:1500], -vectors[:1500], base="live")
        assert misses_in(store, store.snapshot("m"), keys, "large") == 0
        assert misses_in(store, store.snapshot("m"), keys[1500:]) == 0


def test_versions_that_differ_by_deltas_share_one_copy_and_a_rollback_frees_the_deltas(lmdb_url):
    keys, vectors = random_table(10_000, 128)
    with kvexport.open_store(lmdb_url, cache_mb=9) as store:
        write_table(store, keys, vectors)
        assert misses_in(store, store.snapshot("m"), keys) == 0
        one_copy, snapshots = store.cache_stats().nbytes, []
        for row in range(4):
            write_table(store, keys[[row]], -vectors[[row]], base="live", stage=row == 3)
            snapshots.append(store.snapshot("m", row + 2))
            assert [misses_in(store, snapshot, keys) for snapshot in snapshots] == [0] * len(snapshots)
        snapshots.clear()
        store.promote("m", 1)
        assert misses_in(store, store.snapshot("m"), keys) == 0
        assert store.cache_stats().nbytes == one_copy


def test_the_room_of_a_version_that_is_let_go_of_is_passed_on(lmdb_url):
    keys, vectors = random_table(10_000, 128)
    with kvexport.open_store(lmdb_url, cache_mb=12) as store:
        for version in range(3):
            write_table(store, keys, vectors + version, stage=version > 0)
        live, older, newer = (store.snapshot("m", version) for version in (1, 2, 3))
        assert [misses_in(store, snapshot, keys) > 0 for snapshot in (live, older, newer)] == [False, False, True]
        del older
        assert misses_in(store, newer, keys) == 0


def test_older_versions_that_share_a_copy_keep_it_beside_a_new_live_one(lmdb_url):
    keys, vectors = random_table(10_000, 128)
    with kvexport.open_store(lmdb_url, cache_mb=12) as store:
        snapshots = []
        for rows, base in ((len(keys), None), (1, "live"), (len(keys), None)):
            write_table(store, keys[:rows], vectors[:rows] + len(snapshots), base=base)
            snapshots.append(store.snapshot("m"))
            snapshots[-1].preload(wait=60)
        assert [misses_in(store, snapshot, keys) for snapshot in snapshots] == [0, 0, 0]


def test_a_version_and_its_delta_that_are_opened_together_load_one_copy(lmdb_url):
    keys, vectors = random_table(10_000, 128)
    with kvexport.open_store(lmdb_url, cache_mb=12) as store:
        write_table(store, keys, vectors)
        write_table(store, keys[:1], -vectors[:1], base="live", stage=True)
        snapshots = [store.snapshot("m", version) for version in (1, 2)]
        for snapshot in snapshots:
            snapshot.preload()
        assert [misses_in(store, snapshot, keys) for snapshot in snapshots] == [0, 0]
        assert store.cache_stats().nbytes < 6 << 20
