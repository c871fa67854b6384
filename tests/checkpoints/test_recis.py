import json
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.checkpoints.by_id import assert_answers, case_of, copied
from tests.checkpoints.loading import CORPUS, assert_found, assert_refused, load, opened

IDS, ROWS = np.array([5, -9]), np.arange(6, dtype=np.float32).reshape(2, 3)
TABLE = {"a.b.id/part_0_1": IDS, "a.b.embedding/part_0_1": ROWS}
SECOND = "model-000001-of-000002.safetensors"


@pytest.fixture
def sample(tmp_path):
    return copied("recis", tmp_path)


def write(directory, blocks):
    """Each block in a file of its own, with fewer files than their names count."""
    files = {f"model-{number:06}-of-000016.safetensors": number for number in range(len(blocks))}
    for file, (name, values) in zip(files, blocks.items(), strict=True):
        save_file({name: values}, directory / file)
    index = {"block_index": {name: number for number, name in enumerate(blocks)}, "file_index": files}
    (directory / "index").write_text(json.dumps(index))
    return directory


@pytest.mark.parametrize("where", ["..", "index", SECOND])
def test_it_opens_from_any_of_its_files(sample, where):
    checkpoint = opened((sample / where).resolve())
    assert checkpoint.step == 100
    assert_answers(checkpoint, case_of("recis"))


def test_slots_are_optimizer_state_and_dense_weights_are_read(tmp_path):
    state = {"a.b.sparse_adamw_exp_avg/part_0_1": ROWS, "a.b.step/part_0_1": IDS, "sparse_adamw_a.b_step^ ": IDS}
    write(tmp_path, TABLE | state | {"bias^ ": ROWS})
    dense = shutil.copy(CORPUS / "torch_state_dict/model/model.pt", tmp_path)
    assert {entry.name for entry in opened(tmp_path).entries if not entry.optimizer} == {"a.b", "bias", *load(dense)}
    assert load(tmp_path)["a.b"] == {5: ROWS[0].tobytes(), -9: ROWS[1].tobytes()}
    assert load(tmp_path)["a.b/step"].keys() == {5, -9}


def test_ids_that_were_cut_are_held_until_callers_are_said_to_cut_them_too(tmp_path):
    source = write(tmp_path, TABLE | {"a.b.id/part_0_1": np.array([7, 2**52 - 5])})
    assert_found(opened(source), "hold", "--key-dtype a.b=int64")
    assert opened(source, key_dtype="a.b=int64").findings == []


@pytest.mark.parametrize(
    ("blocks", "message"),
    [
        ({"t.id/part_0_2": IDS, "t.embedding/part_0_2": ROWS}, r"has the parts \[\(0, 2\)\] of 2"),
        ({"t.id/part_0_1": IDS}, r"t.embedding has the parts \[\]"),
        (TABLE | {"a.b.id/part_0_1": IDS[:1]}, "1 keys, but"),
        (TABLE | {"a.b.id/part_0_1": IDS.astype(np.float32)}, "not lists of int64"),
    ],
)
def test_a_table_must_be_whole(tmp_path, blocks, message):
    assert_refused(write(tmp_path, blocks), message)


@pytest.mark.parametrize(("name", "message"), [("index", "did not finish"), (SECOND, "which is missing")])
def test_every_file_is_needed(sample, name, message):
    (sample / name).unlink()
    assert_refused(sample, message)


def test_the_index_and_the_files_must_agree(sample):
    index = json.loads((sample / "index").read_text())
    index["block_index"]["head.weight^ "] = 1
    (sample / "index").write_text(json.dumps(index))
    assert_refused(sample, "does not hold it")
    del index["block_index"]["head.weight^ "]
    (sample / "index").write_text(json.dumps(index))
    assert_refused(sample, "does not list")


def test_a_save_in_progress_is_refused(sample):
    (sample.parent / "checkpoint").write_text("ckpt_50\n")
    assert_refused(sample, "does not list ckpt_100 yet")
    (sample.parent / "checkpoint").write_text("ckpt_50\nckpt_100\n")
    assert "user_id" in load(sample)
    (sample / "ckpt-0000000-0000001.data.tmp").touch()
    assert_refused(sample, "still going on")
