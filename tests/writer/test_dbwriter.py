import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kvexport import CheckpointError, NotFoundError
from kvexport.writer import shares
from kvexport.writer.sort import runs
from tests.support.tables import as_dict, random_table, scanned, write_table

ONES = np.ones((2, 4), np.float32)


@pytest.mark.parametrize(
    ("keys", "absent"),
    [
        ([0, -1, 2**31, 2**53 + 1, 2**63 - 1, -(2**63)], [1, 2**53, 2**63 - 2]),
        ([0, 2**63, 2**64 - 1], [1, 2**63 - 1]),
        (["", "a", "a\0", "x" * 70_000, "日本語", "{a}:b\r\n", b"\xff"], ["\0", "b", "x" * 69_999]),
    ],
)
def test_keys_come_back_exactly(store, keys, absent):
    vectors = random_table(len(keys))[1]
    write_table(store, keys, vectors)
    rows = store.snapshot("m").lookup("t", [*keys[::-1], *absent, keys[0]])
    assert_array_equal(rows.vectors, [*vectors[::-1], *np.zeros((len(absent), 8)), vectors[0]])
    assert rows.found.tolist() == [True] * len(keys) + [False] * len(absent) + [True]
    assert set(scanned(store.snapshot("m"))) == {key.encode() if isinstance(key, str) else key for key in keys}


@pytest.mark.parametrize("strings", [False, True])
def test_a_table_larger_than_every_buffer(store, monkeypatch, strings):
    for module, name, size in [
        (runs, "RUN_BYTES", 200_000),
        (runs, "SORT_BYTES", 4000),
        (runs, "MAX_SORT_BYTES", 4000),
        (shares, "SHARE_BYTES", 100_000),
    ]:
        monkeypatch.setattr(module, name, size)
    keys, vectors = random_table(13_000)
    keys = keys.astype(bytes) if strings else keys
    with store.writer("m", on_duplicate="last") as writer:
        writer.add_rows("t", keys[:500], -vectors[:500])
        for part in np.array_split(np.arange(len(keys)), 9):
            writer.add_rows("t", keys[part], vectors[part])
    assert scanned(store.snapshot("m")) == as_dict(keys, vectors)
    assert_array_equal(store.snapshot("m").lookup("t", keys).vectors, vectors)


@pytest.mark.parametrize(
    "values",
    [
        np.float32(3),
        np.zeros((0, 4), np.float16),
        np.zeros((3, 0)),
        np.arange(100_003, dtype=">i4"),
        np.arange(2 * 3 * 40_001, dtype=np.uint8).reshape(2, 3, -1).transpose(2, 0, 1),
        np.array([[1 + 2j]], np.complex64),
        np.array([True, False]),
        np.linspace(-1, 1, 6).astype(ml_dtypes.bfloat16).reshape(2, 3),
        np.array([np.nan, -0.0, np.inf]),
    ],
    ids=lambda values: f"{values.dtype}{list(values.shape)}",
)
def test_tensors_come_back_bit_for_bit(store, values):
    with store.writer("m", allow_nan=True) as writer:
        writer.add("../{odd} name\n", values)
    got = store.snapshot("m").tensor("../{odd} name\n")
    assert (got.shape, got.dtype.name, got.tobytes()) == (
        values.shape,
        values.dtype.name,
        values.astype(got.dtype).tobytes(),
    )


def test_string_tensors_are_bytes(store):
    with store.writer("m") as writer:
        writer.add("scalar", "é")
        writer.add_slice("words", (2, 2), (0, 1), [[b"b\0"], [""]])
        writer.add_slice("words", (2, 2), (0, 0), [["a"], ["c"]])
    snapshot = store.snapshot("m")
    assert snapshot.tensor("scalar").item() == "é".encode()
    assert snapshot.tensor("words").tolist() == [[b"a", b"b\0"], [b"c", b""]]
    assert snapshot.lookup("words", [1, 2]).vectors.tolist() == [[b"c", b""], [b"", b""]]


@pytest.mark.parametrize("table", [False, True])
def test_slices_on_any_axis_make_a_matrix_that_answers_every_way(store, monkeypatch, table):
    monkeypatch.setattr(shares, "SHARE_BYTES", 100_000)
    matrix = random_table(9001, 24)[1]
    with store.writer("m") as writer:
        for rows, columns in [
            (np.s_[4000:9001], np.s_[5:24]),
            (np.s_[0:4000], np.s_[0:24]),
            (np.s_[4000:9001], np.s_[0:5]),
        ]:
            writer.add_slice("w", matrix.shape, (rows.start, columns.start), matrix[rows, columns], table=table)
    snapshot = store.snapshot("m")
    assert ("w" in snapshot.tables) == table
    assert_array_equal(snapshot.tensor("w"), matrix)
    assert scanned(snapshot, "w") == as_dict(range(9001), matrix)
    rows = snapshot.lookup("w", [9000, 0, -1, 9001, 4000, 0])
    assert_array_equal(rows.vectors, [matrix[9000], matrix[0], np.zeros(24), np.zeros(24), matrix[4000], matrix[0]])
    assert rows.found.tolist() == [True, True, False, False, True, True]
    for index in (np.s_[3990:4010, 2:7], np.s_[-1], np.s_[::-997, 3], np.s_[5:5]):
        assert_array_equal(snapshot.tensor("w", index), matrix[index], strict=True)


def test_the_caller_may_reuse_its_arrays(lmdb):
    keys, block = np.array([1, 2]), ONES.copy()
    with lmdb.writer("m") as writer:
        writer.add_rows("t", keys, block)
        writer.add("w", block)
        keys += 2
        block[:] = 5
    assert_array_equal(lmdb.snapshot("m").lookup("t", [1, 2]).vectors, ONES)
    assert_array_equal(lmdb.snapshot("m").tensor("w"), ONES)


@pytest.mark.parametrize(("policy", "kept"), [("first", 1), ("last", 3)])
def test_a_policy_settles_repeated_keys(lmdb, policy, kept):
    report = write_table(lmdb, [7, 8, 7, 7], np.array([1.0, 9, 2, 3]), on_duplicate=policy)
    assert lmdb.snapshot("m").lookup("t", [7, 8]).vectors.tolist() == [[kept], [9]]
    assert report.warnings == ["'t': left out 2 rows that repeat a key, such as 7"]


def test_a_key_repeated_with_the_same_row_counts_once(lmdb):
    assert write_table(lmdb, [7, 7], ONES).rows == 1


BAD_CALLS = {
    "two different rows for the key -7": lambda w: w.add_rows("t", [-7, -7], ONES * np.float32([[1], [2]])),
    "for the key 'a'": lambda w: (w.add_rows("t", ["a"], ONES[:1]), w.add_rows("t", ["a"], -ONES[:1])),
    "width 4.*width 3": lambda w: (w.add_rows("t", [1, 2], ONES), w.add_rows("t", [3, 4], ONES[:, :3])),
    "float32.*float64": lambda w: (w.add_rows("t", [1, 2], ONES), w.add_rows("t", [3, 4], ONES.astype(float))),
    "unequal width": lambda w: w.add_rows("t", [1, 2], [[1.0], [1.0, 2.0]]),
    "3 keys": lambda w: w.add_rows("t", [1, 2, 3], ONES),
    "1.5": lambda w: w.add_rows("t", [1, 1.5], ONES),
    "True": lambda w: w.add_rows("t", [True, 2], ONES),
    "-1 is out of range": lambda w: w.add_rows("t", [-1, 2**63], ONES),
    "leave a gap.*8 elements.*has 12": lambda w: w.add_slice("w", (3, 4), (0, 0), ONES),
    "overlap.*16 elements": lambda w: (w.add_slice("w", (3, 4), (0, 0), ONES), w.add_slice("w", (3, 4), (1, 0), ONES)),
    "overlaps another": lambda w: (w.add_slice("w", (4, 4), (0, 0), ONES), w.add_slice("w", (4, 4), (1, 0), ONES)),
    "does not lie within": lambda w: w.add_slice("w", (3, 4), (2, 0), ONES),
    "cannot also be a float32 tensor": lambda w: (w.add_slice("w", (4, 4), (0, 0), ONES), w.add("w", ONES)),
    "only in a delta": lambda w: w.delete_rows("t", [1]),
    "nothing to export": lambda w: None,
}


@pytest.mark.parametrize("message", BAD_CALLS)
def test_bad_input_is_named_and_changes_nothing(lmdb, message):
    write_table(lmdb, [1, 2], ONES)
    before = lmdb.history("m")
    with pytest.raises(CheckpointError, match=message), lmdb.writer("m") as writer:
        BAD_CALLS[message](writer)
    assert lmdb.history("m") == before


def test_a_writer_whose_error_was_swallowed_cannot_publish(lmdb):
    with pytest.raises(CheckpointError, match="has failed"), lmdb.writer("m") as writer:
        writer.add_rows("t", [1, 2], ONES)
        with pytest.raises(CheckpointError):
            writer.add_rows("t", [3], ONES)
    assert lmdb.models() == []


def test_nothing_shows_before_finish_or_after_abort(store):
    writer = store.writer("m")
    writer.add_rows("t", [1, 2], ONES)
    with pytest.raises(NotFoundError):
        store.snapshot("m")
    writer.abort()
    with pytest.raises(CheckpointError, match="aborted"):
        writer.finish()
    assert write_table(store, [1, 2], ONES).version == 1


def test_a_snapshot_never_changes(store):
    write_table(store, [1, 2], ONES)
    first = store.snapshot("m")
    write_table(store, [1, 3], 2 * ONES)
    assert scanned(first) == as_dict([1, 2], ONES)
    assert (first.version, store.snapshot("m").version, store.snapshot("m", version="1").version) == (1, 2, 1)


@pytest.mark.parametrize("name", ["", "..", "a/b", "a b", "é", "x" * 129, "m\n"])
def test_a_model_name_never_becomes_a_path(lmdb, name):
    with pytest.raises(ValueError, match="cannot name a model"):
        lmdb.writer(name)
    with pytest.raises(NotFoundError):
        lmdb.snapshot(name)
