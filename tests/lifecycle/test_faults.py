"""Whatever fails and whenever, the live version is wholly old or wholly new."""

import errno
import os
from contextlib import suppress
from itertools import count
from pathlib import Path

import numpy as np
import pytest

import kvexport
from kvexport.streams import catch_up, compaction
from kvexport.tables.opened import Opener
from kvexport.versions import lease
from tests.backends.disks import run_on_small_disk
from tests.support.redis import RedisCluster, RedisServer
from tests.support.stores import Fault, objects, quick_on_lmdb
from tests.support.streams import NEVER, push, rows, served
from tests.support.tables import as_dict, checkpoint, random_table, scanned, write_table

KEYS, VECTORS = random_table(60)


def state(number):
    vectors = VECTORS.copy()
    vectors[:5] += number
    return {"t": (KEYS[: 60 - number], vectors[: 60 - number]), "u": (KEYS, -vectors)}


def live_state(url, model):
    with kvexport.open_store(url) as store:
        rows = {name: scanned(store.snapshot(model), name) for name in "tu"}
        assert all(store.verify(model, info.version).ok for info in store.history(model).versions)
    (number,) = (n for n in range(3) if rows == {name: as_dict(*table) for name, table in state(n).items()})
    return number


OPERATIONS = {
    "export": (lambda store, model, source: store.export(source, model), 2),
    "delta": (lambda store, model, source: store.export(source, model, delta=True), 2),
    "promote": (lambda store, model, source: store.promote(model, 1), 0),
    "prune": (lambda store, model, source: store.prune(model, keep=1), 1),
}


@pytest.mark.parametrize("kind", ["once", "after it took effect", "lasting"])
@pytest.mark.parametrize("operation", OPERATIONS)
@pytest.mark.heavy
def test_every_backend_call_may_fail(store_url, tmp_path, operation, kind):
    act, outcome = OPERATIONS[operation]
    sources = [checkpoint(tmp_path / str(number), state(number)) for number in range(3)]
    with kvexport.open_store(store_url) as healthy:
        for at in count():
            model, fault = f"m{at}", Fault(at, after=kind.startswith("after"), lasting=kind == "lasting")
            healthy.export(sources[0], model)
            healthy.export(sources[1], model, delta=True)
            with fault.store(store_url) as failing:
                try:
                    act(failing, model, sources[2])
                    allowed = {outcome}
                except kvexport.StoreError:
                    allowed = {1, outcome}
            assert live_state(store_url, model) in allowed
            if not fault.happened:
                break
            act(healthy, model, sources[2])
            healthy.prune(model, keep=1)
            assert live_state(store_url, model) == outcome
    assert at > 3


@pytest.fixture
def no_turns(monkeypatch):
    """A writer that could not hand its turn back would keep the next one waiting for seconds."""
    monkeypatch.setattr(lease, "is_turn_free", lambda _: True)


@pytest.mark.parametrize("told_by", ["positions", "an evicted id"])
def test_a_streams_calls_count_once_whichever_reply_is_lost(store, store_url, no_turns, told_by):
    first, second = ({"log": 1}, {"log": 2}) if told_by == "positions" else ({}, {})
    for at in count():
        model, fault = f"m{at}", Fault(at, after=True)
        with store.writer(model) as full:
            full.add("emb", rows(0, 0))
            full.add_keys("emb", ["old"], [0])
        with fault.store(store_url) as failing:
            try:
                stream = failing.stream(model, interval=NEVER)
            except kvexport.StoreError:
                continue
            with stream.together(first):
                stream.add_rows("emb", ["old"], rows(1))
                stream.delete_rows("emb", [] if first else ["old"])  # Then its row cannot be written a second time.
                stream.add_keys("emb", ["new"], [1])
            with suppress(kvexport.StoreError):
                stream.flush()
            if not fault.happened:
                stream._stop()
                break
            with stream, stream.together(second):
                stream.add_rows("emb", ["new"], rows(2))
        assert served(store, "emb", ["old", "new"], model=model) == [1 if first else None, 2]
        assert stream.positions == second
    assert at > 8


STREAM_OPERATIONS = {
    "compaction": (lambda store, model: compaction.compact(store._model(model), Opener()), [0, 1, 2]),
    "catching up": (lambda store, model: store.promote(model, 4), [50, 50, 2]),
    "rollback": (lambda store, model: store.rollback(model, to_step=140), [0, 1, 0]),
    "erasure": (lambda store, model: store.erase(model, "user", [2]), [0, 1, None]),
}


@quick_on_lmdb
@pytest.mark.parametrize("operation", STREAM_OPERATIONS)
def test_every_backend_call_on_a_streamed_model_may_fail(store_url, no_turns, monkeypatch, operation):
    """There are many calls, so the backends share them out, unless KVEXPORT_TEST_EVERY_CALL is set."""
    act, outcome = STREAM_OPERATIONS[operation]
    monkeypatch.setattr(catch_up, "LAST_ROUND_BYTES", 0)
    first = ["lmdb", "rocksdb", "redis"].index(store_url.partition(":")[0])
    with kvexport.open_store(store_url) as healthy:
        for at in count() if os.environ.get("KVEXPORT_TEST_EVERY_CALL") else count(first, 3):
            model, fault = f"m{at}", Fault(at, after=True, lasting=at % 2 == 1)
            write_table(healthy, range(3), rows(0, 0, 0), model, "user", run="run7", step=100)
            with healthy.stream(model, interval=NEVER) as stream:
                push(stream, 1, 1, 140)
                push(stream, 2, 2, 160)
            write_table(healthy, range(3), rows(50, 50, 50), model, "user", run="run7", step=150, stage=True)
            with fault.store(store_url) as failing:
                try:
                    act(failing, model)
                    allowed = [outcome]
                except kvexport.StoreError:
                    allowed = [[0, 1, 2], outcome]
            assert served(healthy, "user", range(3), model=model) in allowed
            if not fault.happened:
                break
            if operation != "catching up" or served(healthy, "user", range(3), model=model) != outcome:
                act(healthy, model)
            assert served(healthy, "user", range(3), model=model) == outcome
            assert healthy.verify(model).ok
    assert at > 2


def test_ctrl_c_at_any_call_leaves_nothing_behind(lmdb_url, tmp_path):
    old, new = (checkpoint(tmp_path / str(number), state(number)) for number in range(2))
    for at in count():
        model, fault = f"m{at}", Fault(at, after=True, error=KeyboardInterrupt)
        kvexport.export(old, store=lmdb_url, model=model)
        with suppress(KeyboardInterrupt):
            fault.store(lmdb_url).export(new, model)
        versions = live_state(lmdb_url, model) + 1
        assert versions == 2 or objects(lmdb_url, model) == {"manifest": 1, "segment": 1}
        if not fault.happened:
            break


def disturbed(store, source, disturb, when):
    """Export, with `disturb` called once: when the writing has begun, or when it has ended."""
    pending = [disturb]

    def progress(stage, done, total):
        if (
            stage == "writing"
            and pending
            and (done == total and objects(store.location)["receipt"] if when == "ended" else done > 0)
        ):
            pending.pop()()

    report = store.export(source, "m", progress=progress)
    assert not pending
    return report


@pytest.mark.parametrize("persistent", [True, False])
def test_redis_restarts_during_an_export(tmp_path, persistent):
    keys, vectors = random_table(40_000, 64)
    source = checkpoint(tmp_path, {"t": (keys, vectors)})
    with RedisServer(persistent=persistent) as server, kvexport.open_store(server.url) as store:
        write_table(store, KEYS, VECTORS)
        store.snapshot("m")
        if persistent:
            disturbed(store, source, server.restart, "begun")
            store.promote("m", 2)  # Its rows are wider.
        else:
            with pytest.raises(kvexport.StoreError):
                disturbed(store, source, server.restart, "begun")
            with pytest.raises(kvexport.StoreError, match="has lost model"):
                store.snapshot("m")
            store.export(source, "m")
        assert scanned(store.snapshot("m")) == as_dict(keys, vectors)


def test_rows_lost_before_publishing_keep_a_version_from_going_live(tmp_path):
    with RedisServer() as server, kvexport.open_store(server.url) as store, server.client() as client:
        write_table(store, KEYS, VECTORS)
        before = set(client.keys())

        def evict():
            client.delete(*(key for key in set(client.keys()) - before if b"segment" in key))

        with pytest.raises(kvexport.StoreError):
            disturbed(store, checkpoint(tmp_path, state(1)), evict, "ended")
        assert (store.snapshot("m").version, set(client.keys())) == (1, before)


def test_an_export_and_its_readers_survive_a_resharding(tmp_path):
    keys, vectors = random_table(40_000, 64)
    with RedisCluster(replicas=False) as cluster, kvexport.open_store(cluster.url) as store:

        def reshard():
            first, second, _ = cluster.primaries
            for slot in {cluster.command(first, "KEYSLOT", key) for key in first.client().scan_iter()}:
                with cluster.migrating(slot, second):
                    assert scanned(store.snapshot("m")) == as_dict(KEYS, VECTORS)

        write_table(store, KEYS, VECTORS)
        disturbed(store, checkpoint(tmp_path, {"t": (keys, vectors)}), reshard, "begun")
        store.promote("m", 2)  # Its rows are wider.
        assert np.array_equal(store.snapshot("m").lookup("t", keys).vectors, vectors)


def test_what_will_not_fit_is_refused_and_a_full_redis_still_rolls_back(tmp_path):
    with RedisServer("--maxmemory", "6mb") as server, kvexport.open_store(server.url) as store:
        write_table(store, KEYS, VECTORS)
        write_table(store, KEYS, -VECTORS)
        with pytest.raises(kvexport.StoreError, match="not enough memory"):
            store.export(checkpoint(tmp_path, {"t": random_table(20_000, 64)}), "m")
        server.client().config_set("maxmemory", 1)
        assert (store.rollback("m"), store.delete("m", 2)) == (1, [2])
        assert scanned(store.snapshot("m")) == as_dict(KEYS, VECTORS)


def fill_the_disk_during_an_export(directory, scheme, source):
    def fill():
        with pytest.raises(OSError, match=str(errno.ENOSPC)), (directory / "filler").open("wb", 0) as file:
            while True:
                file.write(bytes(4096))

    url = f"{scheme}://{directory / 'store'}"
    with kvexport.open_store(url) as store:
        write_table(store, KEYS, VECTORS)
        with pytest.raises(kvexport.StoreError, match="no space left"):
            disturbed(store, Path(source), fill, "begun")
        assert scanned(store.snapshot("m")) == as_dict(KEYS, VECTORS)
        assert objects(url) == {"manifest": 1, "segment": 1}
        (directory / "filler").unlink()
        assert store.export(source, "m").version == 2


@pytest.mark.parametrize("scheme", ["lmdb", "rocksdb"])
def test_a_full_disk(tmp_path, scheme):
    source = checkpoint(tmp_path / "source", {"t": random_table(40_000, 64)})
    (tmp_path / "disk").mkdir()
    run_on_small_disk(tmp_path / "disk", 40 << 20, fill_the_disk_during_an_export, scheme, str(source))
