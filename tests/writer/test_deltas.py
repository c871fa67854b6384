from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from kvexport.writer import shares
from kvexport.writer.compare import MAX_LAYERS
from tests.support.bundles import delta_prefix, embedding_delta, write_bundle
from tests.support.tables import as_dict, checkpoint, random_table, scanned, write_table

KEYS, VECTORS = random_table(2000)


@pytest.mark.parametrize("dtype", [None, "int8"])
def test_a_compared_delta_writes_only_what_differs(store, tmp_path, monkeypatch, dtype):
    monkeypatch.setattr(shares, "SHARE_BYTES", 10_000)
    matrix = VECTORS[:500].copy()
    tensors = {"emb": matrix, "same": VECTORS[0], "moved": VECTORS[1], "gone": VECTORS[2]}
    store.export(checkpoint(tmp_path / "a", {"t": (KEYS, VECTORS), "old": (KEYS, VECTORS)}, tensors), "m", dtype=dtype)
    keys, vectors = np.append(KEYS[10:], [1, 2, 3]), np.concatenate([VECTORS[10:], VECTORS[:3]])
    vectors[:20] += 1
    matrix[7] += 1
    source = checkpoint(
        tmp_path / "b", {"t": (keys[::-1], vectors[::-1])}, {"emb": matrix, "same": VECTORS[0], "moved": VECTORS[3]}
    )

    report = store.export(source, "m", delta=True, allow_changes=True)  # The dtype is the live version's.
    store.export(source, "whole", dtype=dtype)
    delta, whole = store.snapshot("m"), store.snapshot("whole")
    assert (report.rows_written, report.rows_deleted, report.base) == (24, 10, 1)
    assert (delta.tables, delta.tensors) == (whole.tables, whole.tensors)
    assert scanned(delta) == scanned(whole)
    assert delta.lookup("t", KEYS[:11]).found.tolist() == [False] * 10 + [True]
    assert_array_equal(delta.tensor("moved"), VECTORS[3])
    assert store.verify("m", against=source).ok

    store.rollback("m")
    assert store.snapshot("m").lookup("t", KEYS).found.all()


def test_a_delta_without_a_live_version_is_a_full_export(lmdb_url, tmp_path):
    report = kvexport.export(checkpoint(tmp_path, {"t": (KEYS, VECTORS)}), store=lmdb_url, delta=True)
    assert (report.live, report.rows_written, report.base) == (True, 2000, None)


def test_the_last_call_on_a_key_counts(store):
    write_table(store, KEYS, VECTORS)
    a, b, c = KEYS[:3].tolist()
    with store.writer("m", base="live") as writer:
        writer.add_rows("t", [a, c], -VECTORS[:2])
        writer.delete_rows("t", [a, b, c, 12345])
        writer.add_rows("t", [b, c], VECTORS[10:12].tolist())
    assert scanned(store.snapshot("m")) == as_dict(KEYS[1:], [*VECTORS[10:12], *VECTORS[3:]])


def test_every_row_can_be_deleted_and_rows_added_again(store):
    write_table(store, ["a", "b"], VECTORS[:2])
    with store.writer("m", base="live", max_row_drop=1) as writer:
        writer.delete_rows("t", ["a", "b"])
    assert scanned(store.snapshot("m")) == {}
    write_table(store, ["b"], VECTORS[:1], base="live")
    assert store.snapshot("m").lookup("t", ["a", "b"]).found.tolist() == [False, True]


@pytest.mark.parametrize("table", [False, True])
def test_part_of_a_matrix_can_be_overwritten(store, table):
    with store.writer("m") as writer:
        writer.add("w", VECTORS, table=table)
    write_table(store, [1999, 5], -VECTORS[:2], name="w", base="live")
    with store.writer("m", base="live") as writer:
        writer.add_slice("w", VECTORS.shape, (10, 2), np.zeros((2, 3), np.float32))
    expected = VECTORS.copy()
    expected[[1999, 5]], expected[10:12, 2:5] = -VECTORS[:2], 0
    assert_array_equal(store.snapshot("m").tensor("w"), expected)
    with pytest.raises(kvexport.CheckpointError, match="no row 2000"):
        write_table(store, [2000], VECTORS[:1], name="w", base="live")


def test_a_delta_cannot_change_a_tables_width_or_precision(lmdb_url):
    store = kvexport.open_store(lmdb_url)
    write_table(store, KEYS, VECTORS)
    with pytest.raises(kvexport.CheckpointError, match=r"width 8.*width 3"):
        write_table(store, KEYS, VECTORS[:, :3], base="live")
    with pytest.raises(kvexport.CheckpointError, match="a delta cannot change that"):
        write_table(store, KEYS, VECTORS, base="live", dtype="int8")


def test_a_delta_is_refused_if_live_moved(store):
    write_table(store, KEYS, VECTORS)
    with pytest.raises(kvexport.ConflictError, match="moved from 1 to 2"), store.writer("m", base="live") as late:
        late.add_rows("t", KEYS[:1], -VECTORS[:1])
        write_table(store, KEYS, 2 * VECTORS, keep=1)
    assert scanned(store.snapshot("m")) == as_dict(KEYS, 2 * VECTORS)


def test_a_long_chain_is_compacted_and_survives_pruning(store):
    rng, vectors, present = np.random.default_rng(0), VECTORS.copy(), np.ones(2000, bool)
    write_table(store, KEYS, vectors)
    depths = []
    for _ in range(30):
        changed, gone = np.split(rng.choice(2000, 50, replace=False), [40])
        vectors[changed] += 1
        present[changed], present[gone] = True, False
        with store.writer("m", base="live", keep=1) as writer:
            writer.add_rows("t", KEYS[changed], vectors[changed])
            writer.delete_rows("t", KEYS[gone])
        snapshot = store.snapshot("m")
        rows = snapshot.lookup("t", KEYS)
        assert_array_equal(rows.found, present)
        assert_array_equal(rows.vectors[present], vectors[present])
        depths.append(len(snapshot._contents.entries["t"].entry.layers))
    assert (min(depths), max(depths)) == (1, MAX_LAYERS)
    assert store.verify("m").ok


def test_a_deeprec_increment_costs_only_its_own_rows(store, tmp_path):
    store.export(checkpoint(tmp_path, {"t": (KEYS, VECTORS)}, {"bias": VECTORS[0]}, step=100), "m")
    for step, touched in ((110, 10), (120, 25)):
        vectors = np.concatenate([VECTORS[:touched] + step, VECTORS[touched:]])
        entries = {**embedding_delta("t", KEYS[:touched], vectors[:touched]), "bias": VECTORS[step]}
        write_bundle(delta_prefix(tmp_path, step), entries)
        report = store.export(tmp_path, "m")
        assert (report.base, report.rows_written, report.live) == (1, touched, True)
        assert scanned(store.snapshot("m")) == as_dict(KEYS, vectors)
        assert store.verify("m", against=tmp_path).ok
    assert store.export(tmp_path, "m", dtype="float16").base is None


def test_a_short_name_in_a_delta_means_the_bases_entry(lmdb_url):
    store = kvexport.open_store(lmdb_url)
    store.export(Path(__file__).parents[1] / "corpus" / "tf2_keras_checkpoint" / "model", "m")
    write_table(store, [0], VECTORS[:1], name="user/embeddings", base="live")
    assert store.snapshot("m").tables.keys() == store.snapshot("m", 1).tables.keys()
    rows = store.snapshot("m").lookup("user/embeddings", [0, 1])
    assert rows.found.all() and np.array_equal(rows.vectors[0], VECTORS[0])


def test_what_a_delta_would_silently_lose_is_refused_or_held(lmdb_url):
    store = kvexport.open_store(lmdb_url)
    write_table(store, KEYS, VECTORS.astype(np.float16))
    with pytest.raises(kvexport.CheckpointError, match="takes add_rows"), store.writer("m", base="live") as writer:
        writer.add("t", VECTORS)
    with pytest.raises(kvexport.CheckpointError, match="overflow"):
        write_table(store, [1], [[1e6] * 8], base="live")
    write_table(store, [1], [[1] * 8], base="live")
    assert "undo the live version 2" in write_table(store, [2], [[1] * 8], base=1).held_back[0]


def test_a_writers_dtype_joins_those_that_later_deltas_inherit(lmdb_url, tmp_path):
    store, source = kvexport.open_store(lmdb_url), checkpoint(tmp_path, {"t": (KEYS, VECTORS)})
    store.export(source, "m", dtype="int8")
    write_table(store, KEYS, VECTORS, name="u", base="live", dtype={"u": "float16"})
    assert store.export(source, "m", delta=True).rows_written == 0


def test_a_slow_delta_is_rebased_over_quick_ones_on_other_tables(store):
    write_table(store, KEYS[:2], VECTORS[:2])
    write_table(store, KEYS[:2], VECTORS[:2], name="u", base="live")
    with store.writer("m", base="live") as slow:
        slow.add_rows("u", KEYS[:1], VECTORS[2:3])
        for row in (0, 1):
            write_table(store, KEYS[[row]], -VECTORS[[row]], base="live", keep=1)
    assert scanned(store.snapshot("m")) == as_dict(KEYS[:2], -VECTORS[:2])
    assert scanned(store.snapshot("m"), "u") == as_dict(KEYS[:2], VECTORS[[2, 1]])
    assert store.verify("m").ok


def test_a_delta_that_changes_nothing_still_conflicts_on_its_table(lmdb):
    write_table(lmdb, KEYS[:1], VECTORS[:1])
    with pytest.raises(kvexport.ConflictError), lmdb.writer("m", base="live") as slow:
        slow.add_rows("t", KEYS[:1], VECTORS[:1])
        write_table(lmdb, KEYS[:1], -VECTORS[:1], base="live")


@pytest.mark.parametrize("cause", ["hold", "NaN", "drift"])
def test_deltas_that_are_held_back_add_up_unless_they_broke_a_limit(lmdb, cause):
    write_table(lmdb, KEYS[:3], VECTORS[:3])
    if cause == "hold":
        write_table(lmdb, KEYS[:3], VECTORS[:3])
        lmdb.rollback("m", hold=True)
    first = VECTORS[:1] * (np.nan if cause == "NaN" else -1)
    assert not write_table(lmdb, KEYS[:1], first, base="live", max_drift=0.1 if cause == "drift" else None).live
    lmdb.promote("m", write_table(lmdb, KEYS[1:2], -VECTORS[1:2], base="live").version)
    expected = [VECTORS[0] if cause == "drift" else first[0], -VECTORS[1], VECTORS[2]]
    assert scanned(lmdb.snapshot("m")) == as_dict(KEYS[:3], expected)


def test_deltas_do_not_prune_the_full_version_under_them(lmdb):
    write_table(lmdb, KEYS[:5], VECTORS[:5])
    for row in range(4):
        write_table(lmdb, KEYS[[row]], -VECTORS[[row]], base="live", keep=3)
    assert lmdb.rollback("m", to_full=True) == 1
