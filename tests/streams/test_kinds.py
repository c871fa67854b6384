"""Each kind of table through a stream, its compaction and a full export, and all that reads a streamed version."""

import numpy as np
import pytest

import kvexport
from tests.support.streams import export, push, rows, served, streaming
from tests.support.tables import scanned


def export_mapped(store, value, step, ids=("a", "b", "c")):
    with store.writer("m", run="run7", step=step) as full:
        full.add("emb", rows(*[value] * 5))
        full.add_keys("emb", ids, range(len(ids)))
    return full.report


def test_a_key_map(store, storing):
    export_mapped(store, 0, 100)
    with streaming(store) as stream:
        stream.add_rows("emb", ["a"], rows(1), step=140)
        stream.flush()
        stream.add_rows("emb", ["b"], rows(2), step=160)
        with stream.together():  # An id is evicted, and another takes its row.
            stream.delete_rows("emb", ["c"])
            stream.add_keys("emb", ["d", "e"], [2, 3])
            stream.add_rows("emb", ["d"], rows(3))
            stream.add_rows("emb", [3, 4], rows(4, 5), by_row=True)
        stream.flush()
        assert served(store, "emb", list("abcde")) == [1, 2, None, 3, 4]
        with stream.together():
            stream.delete_rows("emb", ["e"], step=170)
            stream.add_keys("emb", ["e"], [4])
        stream.flush()
        assert export_mapped(store, 50, 150).live
        assert served(store, "emb", list("abcde")) == [50, 2, None, 3, 5]
        assert export_mapped(store, 70, 165, ("a", "b", "d", "e")).live
    assert served(store, "emb", list("abcde")) == [70, 70, None, 70, 70]
    assert store.snapshot("m").row_numbers("emb", ["e"]).tolist() == [4]
    assert store.verify("m").ok


@pytest.mark.parametrize("dtype", ["float16", "int8", "int4"])
def test_streamed_rows_are_stored_as_an_export_would_store_them(lmdb, storing, dtype):
    old, new = np.random.default_rng(0).standard_normal((2, 6, 8), np.float32)

    def write(model, vectors, step):
        with lmdb.writer(model, run="run7", step=step, dtype=dtype) as full:
            full.add_rows("keyed", range(6), vectors)
            full.add("dense", vectors, table=True)

    write("expected", np.concatenate([new[:3], old[3:]]), 1)
    write("m", old, 100)
    with streaming(lmdb) as stream:
        for table in ("keyed", "dense"):
            stream.add_rows(table, range(3), new[:3], step=160)
    for tolerance in (0, 1e-6):  # Catching up quantises rows that were quantised before.
        for table in ("keyed", "dense"):
            got, expected = (lmdb.snapshot(model).lookup(table, range(6)).vectors for model in ("m", "expected"))
            np.testing.assert_allclose(got, expected, rtol=0, atol=tolerance)
        assert lmdb.verify("m").ok
        write("m", old, 150)
        assert lmdb.history("m").versions[-1].labels == ["live"]


def test_a_matrix_given_whole_and_then_in_rows(lmdb, storing):
    export(lmdb)
    with streaming(lmdb) as stream:
        for name in ("matrix", "small"):
            stream.add_rows(name, [0], rows(9), step=160)
            stream.add(name, rows(*[1] * 6))
            stream.add_rows(name, [1], rows(2), step=170)
    for step, whole in ((150, 1), (165, 50)):
        assert export(lmdb, 50, step=step).live
        assert served(lmdb, "matrix", range(3)) == served(lmdb, "small", range(3)) == [whole, 2, whole]


def test_the_memory_tier_follows_a_stream(redis_url, storing):
    with kvexport.open_store(redis_url, cache_mb=1) as store:
        export(store)
        before = store.snapshot("m")
        assert before.preload(wait=60)
        with streaming(store) as stream:
            for value in (1, 2, 3):
                stream.delete_rows("user", [value + 10])
                push(stream, 1, value)
                assert store.snapshot("m").preload(wait=60)
                assert served(store, "user", [0, 1, value + 10, value + 11]) == [0, value, None, 0]
        assert before.lookup("user", [1, 11]).vectors.tolist() == rows(0, 0).tolist()
        assert store.cache_stats().hits


@pytest.mark.parametrize("damage", ["missing", "flipped", "swapped"])
def test_a_damaged_batch_is_an_error_that_names_the_table(store, store_url, damage):
    export(store)
    with streaming(store) as stream:
        push(stream, 1, 1)
        push(stream, 2, 2)
    shelf, (first, second) = store._model("m").shelf, stream._committer.head.manifest.log
    data = bytes(shelf.get(second if damage == "swapped" else first))
    shelf.remove({first})
    if damage != "missing":
        shelf.put(first, [data.replace(rows(1).tobytes(), rows(3).tobytes())])
    with kvexport.open_store(store_url) as reader:
        with pytest.raises(kvexport.StoreError, match="'user'"):
            served(reader, "user", [1])
        assert served(reader, "word", ["a"]) == [0]
        assert "user" in reader.verify("m").problems
        assert export(reader, 50, step=200).live


def test_copy_restore_and_diff_of_a_streamed_version(lmdb, redis_url, tmp_path, storing):
    export(lmdb)
    with streaming(lmdb) as stream:
        stream.delete_rows("user", [2], step=101)
        stream.add("bias", np.float32([5]))
        stream.add_rows("user", [1, 99], rows(1, 2))
    difference = lmdb.diff("m")
    user = difference.tables["user"]
    assert (user.added, user.removed, user.changed) == (1, 1, 1)
    assert difference.tensors == {"small": "same", "bias": "changed"}
    lmdb.restore("m", tmp_path / "out.safetensors")
    with kvexport.open_store(redis_url) as other:
        lmdb.copy("m", other)
        other.export(tmp_path / "out.safetensors", "restored")
        for model in ("m", "restored"):
            snapshot = other.snapshot(model)
            assert scanned(snapshot, "user") == scanned(lmdb.snapshot("m"), "user")
            assert (snapshot.tensor("bias").tolist(), list(snapshot.tensors)) == ([5], list(lmdb.snapshot("m").tensors))
