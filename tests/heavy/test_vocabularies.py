"""Key maps against real Keras, and a published model's tokenizer."""

import subprocess
import sys
from pathlib import Path

import pytest
from safetensors.numpy import load_file

import kvexport
from tests.checkpoints.by_id import assert_as_keras_answered
from tests.checkpoints.loading import opened
from tests.support.server import Server

pytestmark = pytest.mark.heavy

WRITER = Path(__file__).parents[1] / "checkpoints/vocabularies/write_models.py"
WORDS = "embeddings.word_embeddings.weight"


@pytest.mark.parametrize("keras", ["keras", "tf_keras"])
def test_ids_give_what_the_installed_keras_gives(tmp_path, keras):
    written = subprocess.run([sys.executable, WRITER, keras, tmp_path], capture_output=True, text=True)
    assert written.returncode == 0, written.stderr
    for case in ("sequential", "nested", "shared", "not_followed", "every_option"):
        # Keras 2 saves only the path of a vocabulary file.
        unsaved = ["from_file"] if (keras, case) == ("tf_keras", "every_option") else []
        assert_as_keras_answered(tmp_path / case / "model.keras", unsaved)
        assert_as_keras_answered(tmp_path / case / "saved")


@pytest.mark.parametrize("ids", ["tokenizer.json", "vocab.txt"])
def test_minilm_answers_by_token_text(monkeypatch, store_url, ids):
    monkeypatch.setenv("HF_HUB_DISABLE_TELEMETRY", "1")
    from huggingface_hub import hf_hub_download

    names = ("model.safetensors", "vocab.txt", ids)
    weights, listed, _ = (hf_hub_download("sentence-transformers/all-MiniLM-L6-v2", name) for name in names)
    [hint] = opened(weights).findings
    assert (hint.kind, hint.entry, "--keys word_embeddings=" in hint.text) == ("note", WORDS, True)
    assert kvexport.export(weights, store=store_url, model="m", keys={WORDS: ids}).warnings == []
    tokens, matrix = Path(listed).read_text("utf-8").split("\n")[:-1], load_file(weights)[WORDS]
    with Server(store_url) as server, kvexport.Client(server.url) as client:
        every = client.lookup("m", WORDS, tokens)
        some = client.lookup("m", WORDS, ["hello", "world", "no token"], missing="default")
    assert (every.found.sum(), every.vectors.tobytes()) == (30_522, matrix.tobytes())
    assert (some.found.tolist(), some.vectors.tobytes()) == ([True, True, False], matrix[[7592, 2088, 100]].tobytes())
