"""A table that a load finds damaged fails its lookups, and nothing else does."""

import gc
import shutil
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from kvexport.errors import DamageError
from kvexport.memory.held import HeldLayer
from kvexport.writer import compare
from tests.memory.loads import misses_in
from tests.stores import contents as kept
from tests.support.damage import flip_a_bit, redis_field_with
from tests.support.redis import wait_until
from tests.support.server import Server
from tests.support.tables import random_table, write_table

KEYS, VECTORS = random_table(5000, 64)  # Too many to be loaded at once.


def write_two_tables(store, rows=5000):
    with store.writer("m") as writer:
        writer.add_rows("t", KEYS[:rows], VECTORS[:rows])
        writer.add_rows("u", KEYS[-100:], VECTORS[-100:] + 1)


def write_delta(store, row, **options):
    write_table(store, KEYS[[row]], -VECTORS[[row]], base="live", **options)


def assert_refused(snapshot):
    for keys in (KEYS[7:8], KEYS[90:], [0]):
        with pytest.raises(DamageError) as raised:
            snapshot.lookup("t", keys)
        assert raised.value.table == "t"
    assert_array_equal(snapshot.lookup("u", KEYS[-100:]).vectors, VECTORS[-100:] + 1)


@pytest.mark.parametrize("backend", ["lmdb", "redis"])  # RocksDB refuses a damaged block by itself.
@pytest.mark.parametrize(("rows", "first"), [(500, 1), (500, 2), (5000, 2)])
def test_a_damaged_base_fails_every_version_over_it(backend, rows, first, request, caplog):
    store_url = request.getfixturevalue(f"{backend}_url")
    with kvexport.open_store(store_url) as store:
        write_two_tables(store, rows)
        write_delta(store, 1)
        write_delta(store, 2)
    flip_a_bit(store_url, VECTORS[7].tobytes())
    with kvexport.open_store(store_url, cache_mb=8) as store:
        assert store.snapshot("m", first).preload(wait=60)
        wait_until(lambda: "the table 't' is damaged" in caplog.text, "the damage to be logged")
        gc.collect()
        store.cache_stats()  # No version is open, so the rows have gone.
        write_delta(store, 3)
        for version in (4, 3, 2, 1):
            snapshot = store.snapshot("m", version)
            assert_refused(snapshot)
            assert snapshot.preload(wait=60)
            assert_refused(snapshot)
        write_two_tables(store, rows)
        assert_array_equal(store.snapshot("m").lookup("t", KEYS[:rows]).vectors, VECTORS[:rows])


def test_a_damaged_delta_fails_its_successors_but_not_a_rollback(redis_url, monkeypatch):
    monkeypatch.setattr(compare, "MAX_LAYERS", 2)  # Each delta merges the last one away.
    with kvexport.open_store(redis_url, cache_mb=8) as store:
        write_two_tables(store)
        assert misses_in(store, store.snapshot("m"), KEYS) == 0
        write_table(store, [5], -VECTORS[:1], base="live")
        flip_a_bit(redis_url, (-VECTORS[0]).tobytes())
        store.snapshot("m").preload(wait=60)
        assert_refused(store.snapshot("m"))
        with pytest.raises(DamageError):
            write_delta(store, 1)
        store.promote("m", 1)
        assert misses_in(store, store.snapshot("m"), KEYS) == 0
        write_delta(store, 2)
        assert_array_equal(store.snapshot("m").lookup("t", KEYS[2:]).vectors, np.r_[-VECTORS[2:3], VECTORS[3:]])


def test_a_base_is_checked_when_its_delta_has_no_room(lmdb_url):
    with kvexport.open_store(lmdb_url) as store:
        write_two_tables(store)
        write_table(store, KEYS[3000:], -VECTORS[3000:], base="live")
    flip_a_bit(lmdb_url, VECTORS[7].tobytes())
    with kvexport.open_store(lmdb_url, cache_mb=1.5) as store:
        assert store.snapshot("m").preload(wait=60)
        assert_refused(store.snapshot("m"))


@pytest.mark.parametrize("rows", [500, 5000])
def test_a_record_that_cannot_be_read_fails_the_whole_table(redis_url, rows):
    with kvexport.open_store(redis_url, cache_mb=8) as store:
        write_two_tables(store, rows)
        client, name, field = redis_field_with(redis_url, VECTORS[400].tobytes())
        client.hset(name, field, b"short")
        assert store.snapshot("m").preload(wait=60)
        assert_refused(store.snapshot("m"))


def test_a_pruned_version_is_not_damage(store_url, monkeypatch, caplog):
    with kvexport.open_store(store_url, cache_mb=8) as store:
        write_two_tables(store)
        old, scan = store.snapshot("m"), HeldLayer.load

        def prune_first(*work):
            monkeypatch.setattr(HeldLayer, "load", scan)
            write_table(store, KEYS, -VECTORS, keep=1, allow_changes=True)
            return scan(*work)

        monkeypatch.setattr(HeldLayer, "load", prune_first)
        old.preload()
        # Files that are open outlive their removal.
        wait_until(lambda: "until it can be loaded" in caplog.text or old.preload(), "the load to fail or to end")
        assert store.snapshot("m").version == 2
        try:
            assert_array_equal(old.lookup("t", KEYS).vectors, VECTORS)
        except kvexport.StoreError as error:
            assert not isinstance(error, DamageError)
        assert misses_in(store, store.snapshot("m"), KEYS) == 0


def test_a_server_gives_503_for_a_table_with_a_flipped_bit(lmdb_url):
    with kvexport.open_store(lmdb_url) as store:
        write_two_tables(store)
        flip_a_bit(lmdb_url, VECTORS[7].tobytes())
        with Server(lmdb_url, "--cache-mb", 8) as server:

            def status(table):
                return server.http.get(f"/v1/models/m/tables/{table}", params={"key": KEYS[0]}).status_code

            wait_until(lambda: status("t") == 503, "the load to find the damage")
            assert [status(table) for table in "tutu"] == [503, 200] * 2
            write_two_tables(store)
            wait_until(lambda: status("t") == 200, "the new version")


def test_rows_without_checks_are_compared_with_their_digest(tmp_path):
    shutil.unpack_archive(Path(kept.__file__).parent / "format-1/lmdb.tar.gz", tmp_path)
    with kvexport.open_store(tmp_path, cache_mb=8) as store:
        assert misses_in(store, store.snapshot("Ranker"), kept.KEYS, "user") == 0
    flip_a_bit(f"lmdb://{tmp_path}", (-kept.ROWS[1]).tobytes())  # The delta has it.
    with kvexport.open_store(tmp_path, cache_mb=8) as store:
        assert store.snapshot("Ranker").preload(wait=60)
        with pytest.raises(DamageError, match="not those that were written"):
            store.snapshot("Ranker").lookup("user", kept.KEYS[5:])
        assert_array_equal(store.snapshot("Ranker", 1).lookup("user", kept.KEYS).vectors, kept.ROWS)
