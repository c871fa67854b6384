"""A delta keeps tied weights one, and shared ids shared."""

from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

TIED = Path(__file__).parents[1] / "corpus" / "torch_state_dict" / "model"
NAMES = ("user_emb.weight", "decoder.weight")


@pytest.mark.parametrize("written", [NAMES[:1], NAMES[1:], NAMES])
@pytest.mark.parametrize("streamed", [False, True])
def test_what_is_written_under_one_name_of_a_weight_holds_under_all(lmdb, written, streamed):
    lmdb.export(TIED, "m", dtype={NAMES[0]: "float16"})
    expected = lmdb.snapshot("m").tensor(NAMES[0]).copy()
    for row, names in enumerate([written, NAMES[:1]]):
        expected[row] += 1
        with lmdb.stream("m") if streamed else lmdb.writer("m", base="live") as writer:
            for name in names:
                writer.add_rows(name, [row], expected[[row]])
        for name in NAMES:
            assert_array_equal(lmdb.snapshot("m").tensor(name), expected)
    assert lmdb.verify("m").ok


def test_tied_names_that_are_given_different_values_are_held(lmdb):
    lmdb.export(TIED, "m")
    weight = lmdb.snapshot("m").tensor(NAMES[0])
    for allowed in (False, True):
        with lmdb.writer("m", base="live", allow_changes=allowed) as writer:
            writer.add(NAMES[0], weight + 1)
            writer.add(NAMES[1], weight + 2)
        assert writer.report.live == allowed


def test_ids_that_are_given_to_one_name_of_a_weight_are_taken_under_all(lmdb):
    rows = lmdb.snapshot(lmdb.export(TIED, "plain").model).tensor(NAMES[0])
    with lmdb.writer("plain", base="live", allow_changes=True) as writer:
        writer.add_keys(NAMES[0], np.arange(len(rows))[::-1])
    with lmdb.writer("plain", base="live") as writer:
        writer.add_rows(NAMES[1], [0], -rows[-1:])
        writer.add_rows(NAMES[0], [0], -rows[:1], by_row=True)
    for name in NAMES:
        assert_array_equal(lmdb.snapshot("plain").lookup(name, [0, len(rows) - 1]).vectors, -rows[[-1, 0]])


def test_ids_that_only_happen_to_be_equal_are_not_shared(lmdb, tmp_path):
    np.savez(tmp_path / "c.npz", user_emb=np.eye(3, dtype=np.float32), item_emb=np.eye(3, dtype=np.float32))
    lmdb.export(tmp_path / "c.npz", "m", keys={"user_emb": [7, 8, 9], "item_emb": [7, 8, 9]})
    with lmdb.stream("m") as stream:
        stream.delete_rows("user_emb", [7])
    assert lmdb.snapshot("m").lookup("item_emb", [7]).found.all()


def test_shared_ids_change_together_or_are_held(lmdb, tmp_path):
    np.savez(tmp_path / "c.npz", mf_emb=np.eye(2, dtype=np.float32), mlp_emb=np.eye(2, dtype=np.float32))
    (tmp_path / "users.txt").write_text("ann\nbob\n")
    lmdb.export(tmp_path / "c.npz", "m", keys={"*_emb": tmp_path / "users.txt"})

    def hand_over(old, new, tables):
        with lmdb.writer("m", base="live") as writer:
            for table in tables:
                writer.delete_rows(table, [old])
                writer.add_keys(table, [new], rows=[1])
        return writer.report

    assert hand_over("bob", "eve", ["mf_emb", "mlp_emb"]).live
    assert "'mf_emb' and 'mlp_emb' share their ids" in hand_over("eve", "joe", ["mf_emb"]).held_back[0]
    assert lmdb.snapshot("m").lookup("mlp_emb", ["bob", "eve", "joe"]).found.tolist() == [False, True, False]
    assert lmdb.verify("m").ok
