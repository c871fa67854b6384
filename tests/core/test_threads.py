"""Lookups without the GIL, beside other threads, forks, new versions and the closing of their store."""

import gc
import sys
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from kvexport.core.lookup import Table
from kvexport.format.codes import key_codes
from tests.backends.forks import run_in_child
from tests.support.redis import wait_until
from tests.support.runs import memory_entry, rows_of
from tests.support.tables import random_table, write_table
from tests.support.threads import repeating

KEYS, VECTORS = random_table(3000, 16)


def test_another_thread_runs_during_a_lookup():
    table = Table(np.float32, 16, keyed=memory_entry(key_codes(KEYS), VECTORS))
    keys, woken, ran, interval = np.tile(KEYS, 30), threading.Event(), [], sys.getswitchinterval()
    (thread := threading.Thread(target=lambda: ran.append(woken.wait()))).start()
    sys.setswitchinterval(1000)  # This thread keeps the GIL unless it lets go.
    try:
        woken.set()
        assert any(rows_of(table, keys) and ran for _ in range(2000))
    finally:
        sys.setswitchinterval(interval)
        thread.join()


def test_threads_and_forked_children_get_the_rows_of_their_versions_under_a_stream(store):
    states, seen = {1: VECTORS}, set()

    def look_up():
        snapshot = store.snapshot("m")
        assert_array_equal(snapshot.lookup("t", KEYS).vectors, states[snapshot.version])
        seen.add(snapshot.version)

    write_table(store, KEYS, VECTORS)
    with store.stream("m", interval=600, keep=99) as stream, repeating(*[look_up] * 4):
        for version in range(2, 5):
            states[version] = states[version - 1] + (np.arange(len(KEYS)) % version == 0)[:, None]
            stream.add_rows("t", KEYS[::version], states[version][::version], step=version)
            assert stream.flush() == version
            with run_in_child(look_up):
                wait_until(lambda version=version: version in seen, "a lookup of the new version")


@pytest.mark.parametrize("cache_mb", [None, 0.05, 4])
def test_a_store_is_closed_and_dropped_during_reads(store_url, cache_mb):
    def look_up():
        try:
            assert_array_equal(held[0].lookup("t", KEYS).vectors, VECTORS)
        except kvexport.StoreError as error:
            assert not isinstance(error, kvexport.DamageError)
        done.append(None)

    with kvexport.open_store(store_url) as store:
        write_table(store, KEYS, VECTORS)
        held, done = [store.snapshot("m")], []
    with repeating(*[look_up] * 3):
        for _ in range(5):
            with kvexport.open_store(store_url, cache_mb=cache_mb) as store:
                held[0] = store.snapshot("m")
                held[0].preload()
                wait_until(lambda enough=len(done) + 4: len(done) > enough, "lookups")  # noqa: B008
            del store
            gc.collect(1)
