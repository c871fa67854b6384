"""A DBWriter's add_keys, and its deltas to tables that have key maps."""

import random

import numpy as np
import pytest

import kvexport
from kvexport import CheckpointError
from tests.checkpoints.by_id import CASES, case_of
from tests.key_maps.runs import IDS, KEYS, assert_holds, save, vectors_of


def test_ids_name_rows_in_their_order_or_as_stated(store):
    with store.writer("m") as writer:
        writer.add_keys("user", IDS)
        writer.add("user", vectors_of(IDS))
        writer.add("word", vectors_of([0, 1, 2]))
        writer.add_keys("word", [], [])
        writer.add_keys("word", ["b", "B"], [2, 2])
        writer.add_keys("word", ["7"], [1])
    snapshot = store.snapshot("m")
    assert_holds(snapshot, IDS, ["user"])
    assert snapshot.tensor("user").tolist() == vectors_of(IDS).tolist()
    assert snapshot.lookup("word", ["B", "7", "b"]).vectors.tolist() == vectors_of([2, 1, 2]).tolist()


@pytest.mark.parametrize(
    ("calls", "message"),
    [
        ([("user", [1, 2])], "'user' has 6 rows, but was given 2 ids"),
        ([("user", [1, 2, 3]), ("user", [4, 5, 6])], "the ids of user came in several lists"),
        ([("user", [1, 2], [0])], "2 ids need as many rows, not 1"),
        ([("user", [1], [-1])], "the row -1 is out of range"),
        ([("user", [1], [6])], "reach row 6, which is out of range: 'user' has 6 rows"),
        ([("user", [1], [0.5])], "0.5 is not an integer"),
        ([("user", [9, 8, 7, 6, 5, 9])], "'ids of user' gives the id 9 to two rows, 0 and 5"),
        ([("user", [1], [0]), ("user", ["a"], [1])], "'a' is not an integer"),
        ([("typo", [1])], "no matrix 'typo'"),
        ([("keyed", [1], [0])], "no matrix 'keyed'"),
    ],
)
def test_bad_ids_are_refused_with_the_numbers(store, calls, message):
    def write():
        with store.writer("m") as writer:
            writer.add("user", vectors_of(IDS))
            writer.add_rows("keyed", [1], vectors_of([1]))
            for call in calls:
                writer.add_keys(*call)

    with pytest.raises(CheckpointError, match=message):
        write()
    assert store.models() == []


def test_no_chain_of_deltas_gives_an_id_the_row_of_another(store_url):
    choose, owners = random.Random(0), {table: list(IDS) for table in KEYS}
    with kvexport.open_store(store_url, cache_mb=8) as store:
        store.export(save("one"), "m", keys=KEYS)
        for new in range(100, 116):
            table, row, how = choose.choice(list(KEYS)), choose.randrange(len(IDS)), new % 3
            ids = owners[table]
            with store.writer("m", base="live", keep=2, allow_changes=True) as writer:
                old, ids[row] = ids[row], new
                if how == 0:
                    choose.shuffle(ids)
                    writer.add_keys(table, ids)
                    writer.add(table, vectors_of(ids, table))
                else:
                    writer.delete_rows(table, [old])
                    writer.add_keys(table, [new], [row])
                if how == 1:
                    writer.add_rows(table, [new, ids[row - 1]], vectors_of([new, ids[row - 1]], table))
                if how == 2:
                    writer.add_slice(table, (len(IDS), 4), (row, 0), vectors_of([new], table))
            assert store.snapshot("m").preload(wait=30)
            for name, held in owners.items():
                assert_holds(store.snapshot("m"), held, [name])
        assert store.verify("m").ok


@pytest.mark.parametrize(("changed", "other"), [("user", "extra"), ("extra", "user")])
def test_an_allowed_change_to_shared_ids_stays_with_its_table(store, changed, other):
    store.export(save("one"), "m", keys=KEYS)
    with store.writer("m", base="live", keep=1, allow_changes=True) as writer:
        writer.delete_rows(changed, IDS[:1])
    assert_holds(store.snapshot("m"), IDS[1:], [changed])
    assert_holds(store.snapshot("m"), IDS, [other])


def test_rows_go_only_to_ids_that_have_one(lmdb, monkeypatch):
    lmdb.export(save("one"), "m", keys=KEYS)
    with pytest.raises(kvexport.NotFoundError), lmdb.writer("m", base="live") as writer:
        writer.add_rows("user", [0], vectors_of([0]))
    writer = lmdb.writer("m", base="live")
    writer.delete_rows("user", [3])
    with pytest.raises(CheckpointError, match="the id 3 has no row"):
        writer.add_rows("user", [3], vectors_of([3]))
    writer.abort()
    monkeypatch.setattr("kvexport.writer.key_maps.MAX_CHANGED_IDS", 1)
    writer = lmdb.writer("m", base="live")
    writer.add_keys("user", [3, 50], [0, 1])
    with pytest.raises(CheckpointError, match="over 1 ids"):
        writer.add_rows("user", [3], vectors_of([3]))
    writer.abort()


def test_a_matrix_cannot_shrink_from_under_its_ids_or_its_fallback(lmdb):
    lmdb.export(save("one"), "m", keys=KEYS, unknown_row="user=5")
    for table, ids in (("extra", None), ("user", [7, 8])):
        writer = lmdb.writer("m", base="live")
        writer.add(table, vectors_of([7, 8]))
        if ids:
            writer.add_keys(table, ids)
        with pytest.raises(CheckpointError, match=r"reach row 5.* has 2 rows"):
            writer.finish()


@pytest.mark.parametrize("method", ["add_keys", "delete_rows"])
def test_a_hashing_layer_has_no_ids_to_change(lmdb, method):
    lmdb.export(CASES / "keras-2.13-nested/model.keras", "m")
    with pytest.raises(CheckpointError, match="hashes its ids"), lmdb.writer("m", base="live") as writer:
        getattr(writer, method)("bucket", ["a"])


def test_a_quantised_table_takes_ids_and_new_rows(store):
    store.export(CASES / "torchrec_quantised/model/model.pt", "m", **case_of("torchrec_quantised")["options"])
    matrix, row = store.snapshot("m").tensor("t_item"), np.arange(32, dtype=np.float32)[None] % 16
    with store.writer("m", base="live", allow_changes=True) as writer:
        writer.add_keys("t_item", ["a", "b"], [4, 2])
        writer.add_rows("t_item", ["b"], row)
    assert store.snapshot("m").lookup("t_item", ["a", "b"]).vectors.tolist() == [matrix[4].tolist(), *row.tolist()]


def test_the_parts_of_a_job_each_give_their_ids(store):
    for part, rows in enumerate((slice(0, 3), slice(3, 6))):
        with store.writer("m", job="full", part=part, parts=2) as writer:
            writer.add_slice("user", (6, 4), (rows.start, 0), vectors_of(IDS[rows]))
            writer.add_keys("user", IDS[rows], range(6)[rows])
    store.commit("m", "full")
    assert_holds(store.snapshot("m"), IDS, ["user"])
    for part in range(2):
        with store.writer("m", base="live", job="delta", part=part, parts=2) as writer:
            writer.delete_rows("user", [IDS[part]])
            writer.add_keys("user", [70 + part], [part])
            writer.add_rows("user", [70 + part], vectors_of([70 + part]))
    store.commit("m", "delta")
    assert_holds(store.snapshot("m"), [70, 71, *IDS[2:]], ["user"])


def test_parts_that_each_count_rows_from_0_are_refused(lmdb):
    for part in range(2):
        with lmdb.writer("m", job="j", part=part, parts=2) as writer:
            writer.add_slice("user", (6, 4), (3 * part, 0), vectors_of(IDS[3 * part :][:3]))
            writer.add_keys("user", IDS[3 * part :][:3])
    with pytest.raises(CheckpointError, match="several lists"):
        lmdb.commit("m", "j")


def test_a_delta_gives_an_id_and_its_row_to_a_matrix_that_is_no_table(lmdb):
    with lmdb.writer("m", no_table="user") as writer:
        writer.add("user", vectors_of(IDS))
        writer.add_keys("user", IDS)
    with lmdb.writer("m", base="live") as writer:
        writer.delete_rows("user", [IDS[0]])
        writer.add_keys("user", [70], [0])
        writer.add_rows("user", [70], vectors_of([70]))
    assert np.array_equal(lmdb.snapshot("m").lookup("user", [70, IDS[1]]).vectors, vectors_of([70, IDS[1]]))
