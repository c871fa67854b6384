from dataclasses import replace

import numpy as np
import pytest
from numpy.testing import assert_allclose

import kvexport
from kvexport.checkpoints.judges import interpret
from kvexport.checkpoints.options import ReadOptions
from kvexport.checkpoints.weights import rows
from tests.checkpoints.loading import assert_same, load, opened
from tests.checkpoints.weights.saving import floats, only_table, refusals, saved

MODULE = "base_model.model.tower.item_emb."
TABLE, A, B = MODULE + "base_layer.weight", MODULE + "lora_embedding_A", MODULE + "lora_embedding_B"
ADAPTER = {TABLE: floats(9, 6), A: floats(4, 9, seed=1), B: floats(6, 4, seed=2)}
CONFIG = {"peft_type": "LORA", "r": 4, "lora_alpha": 12}


def adapter(directory, tensors=ADAPTER, **config):
    saved(directory / "adapter_model.safetensors", tensors, adapter_config=CONFIG | config)
    return directory


def merged(factor):
    return ADAPTER[TABLE] + factor * (ADAPTER[B] @ ADAPTER[A]).T


@pytest.mark.parametrize("block_bytes", [100, 1 << 20])
@pytest.mark.parametrize(
    ("config", "factor"),
    [
        ({}, 3),
        ({"use_rslora": True}, 6),
        ({"alpha_pattern": {"emb": 1, "^item_emb": 1, "item_emb": 2}}, 0.5),
        ({"alpha_pattern": {"^tower\\.item_emb": 8}}, 2),
    ],
)
def test_the_update_is_added(tmp_path, monkeypatch, block_bytes, config, factor):
    monkeypatch.setattr(rows, "BLOCK_BYTES", block_bytes)
    name, table = only_table(adapter(tmp_path, **config))
    assert (name, table.dtype) == (TABLE, np.float32)
    assert_allclose(table, merged(factor), atol=1e-5)


def test_it_is_served_under_the_models_own_name_and_follows_the_config(tmp_path, lmdb):
    for alpha in (12, 4):
        assert lmdb.export(adapter(tmp_path / "run", lora_alpha=alpha), "m").live
        assert_allclose(lmdb.snapshot("m").lookup("tower.item_emb.weight", [8]).vectors, merged(alpha / 4)[8:], 1e-4)
    assert lmdb.verify("m", against=tmp_path / "run").problems == {}


@pytest.mark.parametrize(
    ("tensors", "config", "refused"),
    [
        pytest.param({A: ADAPTER[A], B: ADAPTER[B]}, {}, {A, B}, id="no base"),
        pytest.param(ADAPTER | {MODULE + "lora_magnitude_vector": floats(6)}, {}, {TABLE}, id="DoRA"),
        pytest.param(ADAPTER, {"peft_type": "ADALORA"}, {TABLE}, id="another method"),
        pytest.param(ADAPTER, {"alpha_pattern": {"(a+)+$": 1}}, {TABLE}, id="a regular expression"),
        pytest.param(
            {TABLE: ADAPTER[TABLE], MODULE + "trainable_tokens_delta": floats(2, 6)}, {}, {TABLE}, id="tokens"
        ),
        pytest.param({TABLE: ADAPTER[TABLE], A + ".a": ADAPTER[A], B + ".a": ADAPTER[B]}, {}, {TABLE}, id="state_dict"),
    ],
)
def test_what_the_files_do_not_determine_is_refused(tmp_path, tensors, config, refused):
    found = refusals(adapter(tmp_path, tensors, **config))
    assert found.keys() == refused and all("merge_and_unload()" in text for text in found.values())


def test_an_adapter_without_its_config_is_refused_unless_it_is_wanted_as_saved(tmp_path, lmdb):
    source = saved(tmp_path / "adapter_model.safetensors", ADAPTER)
    with pytest.raises(kvexport.CheckpointError, match=f"adapter_config.json.*--as-saved {TABLE}"):
        lmdb.export(source, "m")
    assert_same(load(source, as_saved=TABLE), ADAPTER)


def test_a_tensor_that_was_tied_to_the_base_keeps_the_base(tmp_path):
    checkpoint = opened(adapter(tmp_path), as_saved="*")
    base = next(entry for entry in checkpoint.entries if entry.name == TABLE)
    checkpoint.entries = [*checkpoint.entries, replace(base, name="head.weight", same_as=TABLE)]
    interpret(checkpoint, ReadOptions(as_saved="head.*"))
    assert [(entry.name, entry.same_as) for entry in checkpoint.entries] == [(TABLE, None), ("head.weight", None)]


def test_loralibs_embedding_is_refused_and_other_layers_are_left_alone(tmp_path):
    linear = {"fc.weight": floats(9, 6), "fc.lora_A": floats(4, 6), "fc.lora_B": floats(9, 4)}
    linear |= {
        "q.base_layer.weight": floats(6, 6),
        "q.lora_A.weight": floats(4, 6),
        "q.lora_magnitude_vector": floats(6),
    }
    embedding = {"emb.weight": floats(9, 6), "emb.lora_A": floats(4, 9), "emb.lora_B": floats(6, 4)}
    assert refusals(saved(tmp_path / "m.safetensors", linear | embedding)).keys() == {"emb.weight"}
