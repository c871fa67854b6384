import json
import pickle
import zipfile
from argparse import Namespace

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from tests.checkpoints.loading import assert_refused, assert_same, load, opened
from tests.checkpoints.weights.saving import floats, only_table, refusals, saved

TABLE = floats(34, 2)
SHARDS = {f"ngram_embedding.shard_{number}.weight": TABLE[3 * number :][:3] for number in range(12)}


def torch_saved(path, **fields):
    path.parent.mkdir(parents=True, exist_ok=True)
    with zipfile.ZipFile(path, "w") as archive:
        archive.writestr("archive/data.pkl", pickle.dumps(fields))
    return path


def test_shard_n_tensors_are_one_table_across_files(tmp_path):
    homes = {name: f"model-0000{1 + number % 2}-of-00002.safetensors" for number, name in enumerate(SHARDS)}
    for file in set(homes.values()):
        saved(tmp_path / file, {name: SHARDS[name] for name in homes if homes[name] == file})
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    (tmp_path / "config.json").write_text(json.dumps({"text_config": {"split_ngram_parts": 13}}))
    name, table = only_table(tmp_path)
    assert name == "ngram_embedding.weight"
    assert_array_equal(table, TABLE)
    assert_refused(tmp_path / "model-00001-of-00002.safetensors", "pass their directory")
    assert_same(load(tmp_path, as_saved="*shard*"), SHARDS)


@pytest.mark.parametrize(
    ("lost", "message"), [([0], "shard_0 is missing"), ([7], "shard_7"), (range(8, 12), "12 parts")]
)
def test_a_missing_shard_is_refused(tmp_path, lost, message):
    tensors = {name: values for number, (name, values) in enumerate(SHARDS.items()) if number not in lost}
    assert_refused(saved(tmp_path / "model.safetensors", tensors, config={"split_ngram_parts": 12}), message)


def test_what_was_not_gathered_is_refused(tmp_path):
    empty, flat = np.zeros(0, np.float32), TABLE.ravel()
    parts = {"item_emb.weight": empty, "fc.weight": empty, "_fsdp_wrapped_module._flat_param": flat}
    parts |= {"model.embed_tokens.weight": flat, "tables.3.weight": flat, "user_table": empty}
    parts |= {"user.weight": TABLE[:0], "item_factors": TABLE[:0]}
    whole = {"country_emb.weight": TABLE, "embeddings.LayerNorm.weight": flat, "emb_norm.weight": flat, "_dummy": empty}
    whole |= {
        "pre_fc_norm_embedding.weight": flat,
        "scale_emb.weight": flat,
        "scale_emb.bias": flat,
        "queue": TABLE[:0],
    }
    found = refusals(saved(tmp_path / "model.safetensors", parts | whole))
    assert found.keys() == parts.keys()
    assert "zero_to_fp32.py" in found["item_emb.weight"] and "FSDP" in found["tables.3.weight"]


@pytest.mark.parametrize(
    "name",
    [
        "mp_rank_0{}/model_optim_rng.pt",
        "mp_rank_0{}_model_states.pt",
        "consolidated.0{}.pth",
        "model-rank-{}.pt",
        "model-tp{}.pt",
        "last-shard{}.pt",
    ],
)
def test_a_matrix_that_differs_between_ranks_is_a_part(tmp_path, name):
    files = [torch_saved(tmp_path / name.format(rank), cut=floats(3, 2, seed=rank), copied=TABLE) for rank in (0, 1)]
    for file in files:
        assert refusals(file).keys() == {"cut"}
        assert refusals(file, as_saved="cut") == {}


@pytest.mark.parametrize(
    ("name", "fields", "is_part"),
    [
        ("mp_rank_01/model_optim_rng.pt", {}, True),
        ("mp_rank_00/model_optim_rng.pt", {"args": Namespace(tensor_model_parallel_size=2)}, True),
        ("mp_rank_00_model_states.pt", {"mp_world_size": 2}, True),
        ("mp_rank_00_model_states.pt", {"mp_world_size": 1}, False),
        ("merged.pt", {"mp_world_size": 2}, False),
        ("als_rank10.pt", {}, False),
    ],
)
def test_a_rank_that_was_copied_alone(tmp_path, name, fields, is_part):
    assert bool(refusals(torch_saved(tmp_path / name, emb=TABLE, **fields))) == is_part


@pytest.mark.parametrize(
    ("tracker", "text", "step", "file"),
    [
        ("latest", "global_step3", "global_step{}", "mp_rank_00_model_states.pt"),
        ("latest_checkpointed_iteration.txt", "3\n", "iter_000000{}", "mp_rank_00/model_optim_rng.pt"),
    ],
)
def test_a_run_gives_the_save_that_was_finished_last(tmp_path, tracker, text, step, file):
    for number in (2, 3, 4):
        torch_saved(tmp_path / step.format(number) / file, module={"emb.weight": TABLE}, global_steps=number)
        torch_saved(tmp_path / step.format(number) / "zero_pp_rank_0_mp_rank_00_optim_states.pt", emb=-TABLE)
    (tmp_path / tracker).write_text(text)
    assert_same(load(tmp_path), {"module.emb.weight": TABLE})
    assert (opened(tmp_path).step, opened(tmp_path / step.format(2)).step) == (3, 2)


def test_deepspeeds_stage_3_and_its_pipelines_name_the_next_step(tmp_path):
    for rank in (0, 1):
        torch_saved(tmp_path / f"three/zero_pp_rank_{rank}_mp_rank_00_model_states.pt", items=np.zeros(0, np.float32))
    assert_refused(tmp_path / "three", "zero_to_fp32.py")
    torch_saved(tmp_path / "pipe/mp_rank_00_model_states.pt", module=None)
    torch_saved(tmp_path / "pipe/layer_01-model_states.pt", weight=TABLE)
    assert "layer_01-model_states.pt" in refusals(tmp_path / "pipe")[None]
