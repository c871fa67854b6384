"""One store with a memory tier, used from many threads and across forks."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from tests.backends.forks import run_in_child
from tests.memory.loads import held_back, misses_in
from tests.support.redis import wait_until
from tests.support.stores import quick_on_lmdb
from tests.support.tables import random_table, write_table
from tests.support.threads import repeating

KEYS, VECTORS = random_table(6000, 64)


@quick_on_lmdb
@pytest.mark.parametrize("cache_mb", [0.5, 4])
def test_threads_get_the_rows_of_their_versions_while_versions_change(store_url, cache_mb):
    states, asked = {1: VECTORS}, []
    with kvexport.open_store(store_url, cache_mb=cache_mb) as store:

        def look_up(rng):
            snapshot, picks = store.snapshot("m"), rng.zipf(1.3, 200) % len(KEYS)
            assert_array_equal(snapshot.lookup("t", KEYS[picks]).vectors, states[snapshot.version][picks])
            asked.append(len(picks))

        def look_after():
            store.snapshot("m").preload()
            assert store.cache_stats().nbytes <= cache_mb * 2**20

        write_table(store, KEYS, VECTORS)
        with repeating(look_after, *(lambda rng=rng: look_up(rng) for rng in map(np.random.default_rng, range(5)))):
            for version in range(2, 13):
                rows, base = (slice(None), None) if version == 4 else (slice(version, 3 * version), "live")
                state = states[version] = states[version - 1].copy()
                state[rows] += 1
                write_table(store, KEYS[rows], state[rows], base=base, keep=99)
                wait_until(lambda enough=len(asked) + 20: len(asked) > enough, "lookups")  # noqa: B008
        stats = store.cache_stats()
        assert stats.hits + stats.misses == sum(asked)
        assert stats.hits > 0


def test_a_child_forked_beside_lookups_of_hot_rows_gets_right_rows(lmdb_url):
    with kvexport.open_store(lmdb_url, cache_mb=0.5) as store:
        write_table(store, KEYS, VECTORS)
        snapshot = store.snapshot("m")
        snapshot.preload()

        def look_up():
            assert_array_equal(snapshot.lookup("t", KEYS).vectors, VECTORS)

        look_up()
        with repeating(look_up):
            for _ in range(30):
                with run_in_child(look_up):
                    pass


@pytest.mark.parametrize("preloads", [False, True])
def test_a_child_forked_during_a_load_loads_for_itself(lmdb_url, monkeypatch, preloads):
    def in_child():
        monkeypatch.undo()
        if preloads:
            assert snapshot.preload(wait=50)
        wait_until(lambda: snapshot.lookup("t", KEYS) and store.cache_stats().nbytes > VECTORS.nbytes, "the load")
        write_table(store, KEYS, -VECTORS, stage=True)
        assert misses_in(store, store.snapshot("m", 2), KEYS) == 0

    with kvexport.open_store(lmdb_url, cache_mb=8) as store:
        write_table(store, KEYS, VECTORS)
        snapshot = store.snapshot("m")
        with held_back(monkeypatch) as scans:
            snapshot.preload()
            wait_until(lambda: scans, "the load to start")
            with run_in_child(in_child):
                pass
        assert misses_in(store, snapshot, KEYS) == 0
        assert len(scans) == 1
