"""What a stream's calls do, and what it does when they or the store go wrong."""

import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress

import numpy as np
import pytest

import kvexport
from kvexport.errors import EntryError
from kvexport.streams import stream as streams
from kvexport.streams import upkeep
from kvexport.versions import lease
from tests.support.stores import objects
from tests.support.streams import export, listed, push, rows, served, streaming

ROUNDS = int(os.environ.get("KVEXPORT_TEST_ROUNDS", 6))


def test_a_flush_makes_one_version_of_all_calls(store, storing):
    export(store)
    with streaming(store) as stream:
        buffer = rows(1, 2, 3)
        stream.add_rows("user", [1, 99, 1], buffer, step=101)
        buffer[:] = -1
        stream.delete_rows("user", [2, 3], step=102)
        stream.add_rows("user", [3], rows(4))
        stream.add_rows("word", ["c"], rows(5))
        stream.delete_rows("word", ["a"])
        stream.add_rows("matrix", [5], rows(6))
        stream.add_rows("small", [0, 0], rows(0, 7))
        stream.add("bias", np.float32([0]))
        stream.add("bias", np.float32([8]))
        assert served(store, "user", [1]) == [0]
        assert stream.flush() == stream.flush() == 2
        assert push(stream, 2, 9, step=103) == 3
    assert served(store, "user", [0, 1, 2, 3, 99], 2) == [0, 3, None, 4, 2]
    assert served(store, "user", [1, 2]) == [3, 9]
    assert served(store, "word", ["a", "b", "c"]) == [None, 0, 5]
    assert served(store, "matrix", [4, 5]) + served(store, "small", [0, 1]) == [0, 6, 7, 0]
    assert store.snapshot("m").tensor("bias").tolist() == [8]
    assert list(store.snapshot("m").tables) == ["user", "word", "matrix"]
    assert [(v.run, v.step, v.rows) for v in store.history("m").versions][1:] == [("run7", 102, 28), ("run7", 103, 29)]
    assert all(store.verify("m", version).ok for version in (1, 2, 3))


def test_a_full_export_of_the_run_goes_live_with_the_later_steps(store, storing):
    export(store)
    with streaming(store) as stream:
        stream.add_rows("user", [1], rows(1), step=140)
        stream.add_rows("user", [2], rows(2), step=160)
        stream.delete_rows("user", [3])
        stream.add_rows("word", ["c"], rows(3))
        stream.add_rows("matrix", [0], rows(4))
        stream.add("bias", np.float32([5]))
        push(stream, 4, 6, step=201)
        report = export(store, 50, step=150)
        assert (report.live, report.held_back, report.version) == (True, [], store.history("m").live)
        assert served(store, "user", [0, 1, 2, 3, 4]) == [50, 50, 2, None, 6]
        assert served(store, "word", ["a", "c"]) + served(store, "matrix", [0, 1]) == [50, 3, 4, 50]
        assert store.snapshot("m").tensor("bias").tolist() == [5]
        push(stream, 5, 7, step=149)  # From a rank that lags.
        push(stream, 6, 8, step=202)
    export(store, 70, step=170)
    assert served(store, "user", [2, 3, 4, 5, 6]) == [70, 70, 6, 70, 8]
    assert store.verify("m").ok
    store.rollback("m", to_full=True)
    assert served(store, "user", [4, 6]) == [70, 70]


def test_it_publishes_without_a_flush(lmdb):
    export(lmdb)
    with lmdb.stream("m", interval=0.01) as stream:
        stream.add_rows("user", [1], rows(1))
        while served(lmdb, "user", [1]) != [1]:
            time.sleep(0.01)
        assert stream.run == "run7"


def test_a_stream_starts_a_model(store, storing):
    with streaming(store) as stream:
        assert stream.flush() == 0
        stream.add_rows("user", [1, 2], rows(1, 2), step=1)
        stream.delete_rows("user", [2])
        stream.add_rows("word", ["a"], rows(3), step=3)
        stream.flush()
        assert served(store, "user", [1, 2]) + served(store, "word", ["a"]) == [1, None, 3]
        assert export(store, 50, step=2).live
    assert served(store, "user", [1, 2]) + served(store, "word", ["a", "b"]) == [50, 50, 3, 50]


def test_a_stream_without_steps_goes_on_after_a_full_export(lmdb):
    export(lmdb)
    with streaming(lmdb) as stream:
        push(stream, 1, 1)
        assert export(lmdb, 50, step=150).live
        push(stream, 2, 2)
    assert served(lmdb, "user", [1, 2]) == [50, 2]


BAD_CALLS = {
    "cannot take float32 rows of width 3": lambda s: s.add_rows("user", [1], np.ones((1, 3), np.float32)),
    "cannot take float64": lambda s: s.add_rows("user", [1], np.ones((1, 4))),
    "2 keys need as many rows": lambda s: s.add_rows("user", [1, 2], rows(1)),
    "'user'": lambda s: s.add_rows("user", ["seven"], rows(1)),
    "has no row 6": lambda s: s.add_rows("matrix", [6], rows(1)),
    "has no row -1": lambda s: s.add_rows("matrix", [-1], rows(1)),
    "not deleted": lambda s: s.delete_rows("matrix", [0]),
    "no key map": lambda s: s.add_keys("matrix", ["x"], [0]),
    "no matrix": lambda s: s.add_rows("user", [0], rows(1), by_row=True),
    "'bias': it is": lambda s: s.add("bias", np.float32([1, 2])),
    "longer than": lambda s: s.add_rows("word", ["x" * 2_000_000], rows(1)),
    "not empty": lambda s: s.add_rows("", [1], rows(1)),
    "step cannot be -1": lambda s: s.add_rows("user", [1], rows(1), step=-1),
}


def test_a_bad_call_raises_and_is_left_out(lmdb):
    export(lmdb)
    with streaming(lmdb) as stream:
        stream.add_rows("user", [5], rows(5))
        for message, call in BAD_CALLS.items():
            with pytest.raises(ValueError, match=message):
                call(stream)
        stream.add_rows("user", [], [])
        stream.delete_rows("matrix", [])
    assert (served(lmdb, "user", [1, 5]), listed(lmdb)) == ([0, 5], [1, 2])
    with pytest.raises(kvexport.CheckpointError, match="closed"):
        stream.flush()
    for interval in (0, -1, float("nan"), float("inf")):
        with pytest.raises(ValueError, match="interval"):
            lmdb.stream("m", interval=interval)


def test_a_call_that_only_the_commit_finds_wrong_ends_the_stream_there(lmdb):
    export(lmdb)
    stream = streaming(lmdb)
    stream.add_rows("user", [1], rows(1))
    stream.delete_rows("usr", [1])
    stream.add_rows("user", [2], rows(2))
    for call in (stream.flush, stream.flush, stream.close):
        with pytest.raises(kvexport.CheckpointError, match="no table 'usr'"):
            call()
    assert served(lmdb, "user", [1, 2]) == [1, 0]


def test_a_refused_group_can_be_skipped_and_its_position_counts(lmdb):
    export(lmdb)
    refused = []
    with streaming(lmdb, on_refused=lambda positions, _: refused.append(positions)) as stream:
        for key, table in enumerate(["user", "usr", "user", "usr"]):
            with stream.together({"log": key}):
                stream.add_rows("user", [key], rows(1))
                stream.delete_rows(table, [99])
    assert (refused, stream.positions) == ([{"log": 1}, {"log": 3}], {"log": 3})
    assert served(lmdb, "user", range(4)) == [1, 0, 1, 0]


def test_calls_that_are_together_land_in_one_version_or_in_none(lmdb):
    export(lmdb)
    with streaming(lmdb) as stream:
        with stream.together({"log": 1}):
            stream.add_rows("user", [1], rows(1))
            assert stream.flush() == 1
            stream.add_rows("word", ["a"], rows(1))
        with pytest.raises(ZeroDivisionError), stream.together({"log": 2}):
            stream.add_rows("user", [2], rows(2))
            raise ZeroDivisionError
        assert (stream.flush(), stream.positions) == (2, {"log": 1})
        with stream.together({"log": 1}):  # A position need not move.
            stream.add_rows("user", [3], rows(3))
    assert served(lmdb, "user", [1, 2, 3]) + served(lmdb, "word", ["a"]) == [1, 0, 3, 1]
    export(lmdb, step=200)
    with streaming(lmdb) as later:
        assert later.positions == {"log": 1}


def test_only_one_stream_may_read_a_source(lmdb):
    export(lmdb)
    first, second = streaming(lmdb), streaming(lmdb)
    for value, stream in enumerate((first, second), 1):
        with stream.together({"log": value}):
            stream.add_rows("user", [1], rows(value))
    first.close()
    with pytest.raises(kvexport.ConflictError, match="another process also streams log"):
        second.close()
    assert served(lmdb, "user", [1]) == [1]


def test_an_exception_drops_what_is_not_published(lmdb, caplog):
    export(lmdb)
    with pytest.raises(ZeroDivisionError), streaming(lmdb) as stream:
        stream.add_rows("user", [1], rows(1))
        raise ZeroDivisionError
    assert (listed(lmdb), objects(lmdb.location)["batch"]) == ([1], 0)
    assert "were not published" in caplog.text


@pytest.fixture
def outage(lmdb, monkeypatch):
    """While it is set, no blob can be stored."""
    kind, down = type(lmdb._model("m").shelf), threading.Event()
    put = kind.put

    def failing(*arguments, **keywords):
        if down.is_set():
            raise kvexport.StoreError("the store is down")
        return put(*arguments, **keywords)

    monkeypatch.setattr(kind, "put", failing)
    monkeypatch.setattr(lease, "is_turn_free", lambda _: True)
    return down


def test_a_failure_in_the_background_is_raised_once_and_nothing_is_lost(lmdb, outage):
    export(lmdb)
    with streaming(lmdb) as stream:
        outage.set()
        stream.add_rows("user", [1], rows(1))
        stream._wake.set()
        while not stream._trouble:
            time.sleep(0.01)
        with pytest.raises(kvexport.StoreError, match="down"):
            stream.add_rows("user", [2], rows(2))
        stream.add_rows("user", [3], rows(3))
        outage.clear()
    assert served(lmdb, "user", [1, 2, 3]) == [1, 2, 3]


def test_a_full_buffer_takes_no_more_until_the_store_does(lmdb, outage, monkeypatch):
    monkeypatch.setattr(streams, "MAX_BUFFER_BYTES", 1)
    export(lmdb)
    with streaming(lmdb) as stream:
        outage.set()
        stream.add_rows("user", [1], rows(1))
        with pytest.raises(kvexport.StoreError, match="down"):
            stream.add_rows("user", [2], rows(2))
        outage.clear()
        stream.add_rows("user", [3], rows(3))
        assert served(lmdb, "user", [1, 2, 3]) == [1, 0, 0]
    assert served(lmdb, "user", [1, 2, 3]) == [1, 0, 3]


def test_nan_is_raised_once_and_all_goes_live_when_it_is_mended(lmdb, storing):
    export(lmdb)
    with streaming(lmdb) as stream:
        with pytest.raises(kvexport.CheckpointError, match="NaN"):
            push(stream, 1, np.nan)
        assert push(stream, 2, 2) == 1
        with pytest.raises(ValueError, match="NaN"):
            lmdb.resume("m")
        assert push(stream, 1, 1) == 4
    assert served(lmdb, "user", [1, 2]) == [1, 2]
    with streaming(lmdb, allow_nan=True) as stream:
        assert push(stream, 1, np.nan) == 5


def test_readers_ranks_deltas_exports_and_erasures_all_at_once(store, monkeypatch):
    monkeypatch.setattr(upkeep, "COMPACT_BATCHES", 2)
    export(store)
    done = threading.Event()

    def rank(number):
        with streaming(store, keep=2) as stream:
            for step in range(201, 201 + ROUNDS):
                stream.add_rows("matrix", [number], rows(step), step=step)
                stream.add_rows("user", [number, 1000 * number + step], rows(step, step))
                stream.flush()

    def meddle():
        for turn in range(ROUNDS // 6):
            assert export(store, step=150, keep=2).live
            store.erase("m", "user", [10 + turn % 10])
            with store.writer("m", base="live") as delta:
                delta.add_rows("word", ["a"], rows(7))

    def read():
        while not done.wait(0.01):
            with suppress(EntryError):  # The version may be pruned under a reader this slow.
                snapshot = store.snapshot("m")
                assert np.array_equal(*(snapshot.lookup(table, [1, 2]).vectors for table in ("user", "matrix")))

    with ThreadPoolExecutor(4) as pool:
        reader, writers = pool.submit(read), [pool.submit(rank, 1), pool.submit(rank, 2), pool.submit(meddle)]
        wait(writers)
        done.set()
    for task in (reader, *writers):
        task.result()
    steps = list(range(201, 201 + ROUNDS))
    for number in (1, 2):
        assert served(store, "user", [10, *(1000 * number + step for step in steps)]) == [None, *steps]
    assert served(store, "word", ["a"]) == [7]
    assert store.verify("m").ok
