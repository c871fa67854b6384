"""What a name in a lookup stands for."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport

ROWS = np.arange(8, dtype=np.float32).reshape(4, 2)
WRAPPED = [
    "user_emb.weight",
    "module.user_emb.weight",
    "_orig_mod.module.user_emb.weight",
    "state_dict.model._orig_mod.user_emb.weight",
    "model_state_dict.user_emb._fsdp_wrapped_module.weight",
]
ZCH = "ebc._embedding_module.embedding_bags.user.weight"


@pytest.mark.parametrize("saved", WRAPPED)
def test_a_name_answers_with_or_without_a_wrappers_words(lmdb, tmp_path, saved):
    np.savez(tmp_path / "c.npz", **{saved: ROWS})
    (tmp_path / "users.txt").write_text("7\n3\n9\n1\n")
    lmdb.export(tmp_path / "c.npz", "m", keys={"user_emb.weight": tmp_path / "users.txt"})
    for asked in WRAPPED:
        assert_array_equal(lmdb.snapshot("m").lookup(asked, [3]).vectors, ROWS[[1]])
        assert_array_equal(lmdb.snapshot("m").tensor(asked), ROWS)


def test_names_that_differ_only_in_a_wrapper_stay_apart(lmdb):
    with lmdb.writer("m") as writer:
        writer.add("model.emb", ROWS)
        writer.add("module.emb", -ROWS)
        writer.add("submodule.other", ROWS)
    snapshot = lmdb.snapshot("m")
    assert_array_equal(snapshot.tensor("module.emb"), -ROWS)
    for name in ("emb", "other", "subother"):
        with pytest.raises(kvexport.NotFoundError):
            snapshot.lookup(name, [0])


def test_a_matrix_with_ids_takes_them_under_every_name(lmdb, tmp_path):
    mch = "ebc._managed_collision_collection._managed_collision_modules.user._mch_"
    buffers = {f"{mch}sorted_raw_ids": [1, 2, 3, 2**63 - 1], f"{mch}remapped_ids_mapping": [1, 2, 0, 3]}
    np.savez(tmp_path / "c.npz", **{ZCH: ROWS}, **buffers)
    lmdb.export(tmp_path / "c.npz", "m")
    snapshot = lmdb.snapshot("m")
    for name in ("user", ZCH):
        vectors, found = snapshot.lookup(name, [3, 0])
        assert (vectors[0].tolist(), found.tolist()) == (ROWS[0].tolist(), [True, False])
        assert snapshot.tables[name].keyed_by == "key map"
        assert snapshot.table_info(name, by_row=True).keyed_by == "row number"
        assert_array_equal(snapshot.lookup(name, [3, 0], by_row=True).vectors, ROWS[[3, 0]])
        assert_array_equal(snapshot.lookup_many({name: {"keys": [3], "by_row": True}})[name].vectors, ROWS[[3]])


def test_a_keyed_table_has_no_row_numbers(lmdb):
    with lmdb.writer("m") as writer:
        writer.add_rows("t", [3, 2, 1, 0], ROWS)
    with pytest.raises(ValueError, match="no numbers"):
        lmdb.snapshot("m").lookup("t", [0], by_row=True)
