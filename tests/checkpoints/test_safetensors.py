import json

import ml_dtypes
import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.checkpoints.loading import (
    CORPUS,
    assert_found,
    assert_refused,
    assert_same,
    contents,
    copy_of,
    in_halves,
    load,
    opened,
)

WEIGHTS = {"emb": np.arange(12, dtype=np.float32).reshape(4, 3), "half": np.ones(2, ml_dtypes.bfloat16)}
INDEX = "model.safetensors.index.json"


def crafted(path, header, data=bytes(8)):
    text = (header if isinstance(header, str) else json.dumps(header)).encode()
    path.write_bytes(len(text).to_bytes(8, "little") + text + data)
    return path


def field(start, stop, shape=(1,), dtype="F32"):
    return {"dtype": dtype, "shape": shape, "data_offsets": [start, stop]}


@pytest.fixture
def sharded(tmp_path):
    return copy_of("safetensors_sharded", tmp_path)


def test_reads_what_the_library_wrote_under_any_name(tmp_path):
    save_file(WEIGHTS, tmp_path / "weights", metadata={"step": "40"})
    checkpoint = opened(tmp_path / "weights")
    assert_same({entry.name: contents(entry, in_halves) for entry in checkpoint.entries}, WEIGHTS)
    assert checkpoint.step == 40


def test_optimizer_state_is_known_by_name(tmp_path):
    state = ["optimizer.state.0.sum", "w.exp_avg_sq", "optim_g.state.1.step"]
    weights = ["opt.decoder.embed_tokens.weight", "optimal.weight", "optimizer", "state.weight"]
    save_file({name: np.zeros(1) for name in state + weights}, tmp_path / "a.safetensors")
    assert {entry.name for entry in opened(tmp_path).entries if entry.optimizer} == set(state)


@pytest.mark.parametrize(
    ("header", "message"),
    [
        ({"a": field(0, 4), "b": field(2, 6)}, "'b' starts at 2, but the data before it ends at 4"),
        ({"a": field(4, 8)}, "'a' starts at 4"),
        ({"a": field(0, 4)}, "but its tensors end at"),
        ({"a": field(0, 8)}, r"has 8 bytes, but F32 \[1\] needs 4"),
        ({"a": field(0, 1 << 40, [1 << 38])}, "but the file has"),
        ({"a": field(0, 8, [-1, -2])}, "impossible shape"),
        ({"a": field(0, 8, [16], "F4")}, "'a' has the unsupported dtype F4"),
        ({"a": 3}, "damaged header"),
        ('{"a": 1, "a": 2}', "lists 'a' twice"),
        pytest.param('{"a":' + "[" * 100_000, "damaged", id="nested"),
    ],
)
def test_a_header_that_misdescribes_the_data_is_refused(tmp_path, header, message):
    assert_refused(crafted(tmp_path / "bad.safetensors", header), message)


def test_a_git_lfs_pointer_is_explained(tmp_path):
    (tmp_path / "model.safetensors").write_text("version https://git-lfs.github.com/spec/v1\n")
    assert_refused(tmp_path, "git lfs pull")


def test_one_ranks_part_is_not_taken_for_the_whole(tmp_path):
    sharding = json.dumps({"emb": {"saved_offsets": [4, 0]}})
    save_file(WEIGHTS, tmp_path / "part.safetensors", metadata={"DCP_SHARDING_INFO": sharding})
    assert_refused(tmp_path, "one rank's parts")


def test_shards_open_from_the_directory_or_the_index_or_without_one(sharded):
    expected = load(CORPUS / "safetensors_sharded/model")
    assert {file.name for file in opened(sharded).files} == {path.name for path in sharded.iterdir()}
    assert_same(load(sharded / INDEX), expected)
    (sharded / INDEX).unlink()
    assert_same(load(sharded), expected)


def test_one_shard_alone_is_noted(sharded):
    assert_found(opened(sharded / "model-00002-of-00003.safetensors"), "note", "one of 3 shards")


def test_a_missing_shard_is_refused_with_or_without_the_index(sharded):
    (sharded / "model-00002-of-00003.safetensors").unlink()
    assert_refused(sharded, "model-00002-of-00003.safetensors, which is missing")
    (sharded / INDEX).unlink()
    assert_refused(sharded, "shards are missing")


def test_a_shard_from_another_save_is_refused(sharded):
    save_file(WEIGHTS, sharded / "model-00002-of-00003.safetensors")
    assert_refused(sharded, "does not hold it")


def test_a_whole_model_beside_shards_is_ambiguous(sharded):
    save_file(WEIGHTS, sharded / "model.safetensors")
    assert_refused(sharded, "holds both")


def test_safetensors_is_preferred_to_the_same_model_in_pytorch_shards(tmp_path):
    directory = copy_of("torch_shards", tmp_path)
    save_file(WEIGHTS, directory / "model.safetensors")
    assert_same(load(directory), WEIGHTS)
    assert opened(directory).findings == []
    np.save(directory / "items.npy", np.ones(3))
    assert_found(opened(directory), "note", "but not items.npy")
