"""The names that an export gives to tables and to models."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kvexport import CheckpointError

ROWS = np.arange(8, dtype=np.float32).reshape(4, 2)


@pytest.fixture
def save(tmp_path):
    def save(path="c.npz", **arrays):
        (tmp_path / path).parent.mkdir(exist_ok=True)
        np.savez(tmp_path / path, **arrays or {"user_emb": ROWS})
        return tmp_path / path

    return save


def test_a_renamed_table_keeps_its_ids_and_its_name_from_night_to_night(lmdb, save, tmp_path):
    (tmp_path / "users.txt").write_text("ann\nbob\neve\njoe\n")
    options = {"keys": {"emb_*": tmp_path / "users.txt"}, "rename": {"emb_*": "user"}, "dtype": {"user": "float16"}}
    lmdb.export(save(emb_0101=ROWS), "m", **options)
    assert lmdb.export(source := save(emb_0102=-ROWS), "m", delta=True).live
    snapshot = lmdb.snapshot("m")
    assert (list(snapshot.tables), snapshot.tables["user"].stored_dtype) == (["user"], "float16")
    assert_array_equal(snapshot.lookup("user", ["bob"]).vectors, -ROWS[[1]])
    assert lmdb.verify("m", against=source).ok


def test_a_prefix_can_be_renamed(lmdb, save):
    source = save(**{"state_dict.ranker.user_emb": ROWS, "state_dict.ranker.bias": ROWS[0], "step": np.array(1)})
    lmdb.export(source, "m", rename="ranker.*=*", workers=2)
    assert set(lmdb.snapshot("m").tensors) == {"user_emb", "bias", "step"}


@pytest.mark.parametrize(
    ("rename", "said"),
    [("c=d", "--rename c=d matches nothing"), ("a=b", "2 things the name 'b'"), ("?=c", "2 things"), ("a", "OLD=NEW")],
)
def test_a_rename_that_cannot_be_meant_is_refused(lmdb, save, rename, said):
    with pytest.raises(ValueError, match=said):
        lmdb.export(save(a=ROWS, b=ROWS), "m", rename=rename)


@pytest.mark.parametrize("option", ["include", "exclude", "table", "no_table", "by_row", "dtype", "default_vector"])
def test_a_glob_that_matches_nothing_is_refused(lmdb, save, option):
    typo = {"dtype": {"usr*": "int8"}, "default_vector": {"usr*": 0}}.get(option, ["usr*", "user*"])
    with pytest.raises(CheckpointError, match=r"'usr\*' matches nothing"):
        lmdb.export(save(user_emb=ROWS, item_emb=ROWS), "m", **{option: typo})
    assert lmdb.models() == []


def test_a_name_from_a_file_does_not_replace_another_sources_model(lmdb, save):
    assert lmdb.export(save("ads7/model.npz")).live and lmdb.export(save("ads12/model.npz")).live
    with pytest.raises(CheckpointError, match=r"came from .*ads12/model\.npz\. Pass --model model"):
        lmdb.export(save("search/model.npz"), keep=1)
    assert len(lmdb.history("model").versions) == 2
    assert lmdb.export(save("search/model.npz"), "model").live
    with lmdb.writer("written") as writer:
        writer.add("user_emb", ROWS)
    with pytest.raises(CheckpointError, match="came from a writer"):
        lmdb.export(save("written.npz"))


@pytest.mark.parametrize("by_row", ["weights", "item"])
def test_a_table_stays_one_under_a_plain_name(lmdb, save, by_row):
    source = save(user_emb=ROWS[:3], weights=ROWS, item_ids=np.array([7, 3, 9, 1]))
    lmdb.export(source, "m", rename={"user_emb": "user", "weights": "item"}, by_row=by_row)
    assert set(lmdb.snapshot("m").tables) == {"user", "item"}
