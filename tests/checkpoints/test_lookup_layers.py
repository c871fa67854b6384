"""Keras' lookup and hashing layers, in models that write_models.py saved with Keras' own answers."""

import json
import zipfile

import msgspec
import pytest

from kvexport.errors import CheckpointError
from kvexport.format.fallbacks import Fallback, FixedRow
from tests.checkpoints.by_id import CASES, key_map_named, rows_by_id
from tests.checkpoints.loading import opened

NESTED = CASES / "keras-2.13-nested/model.keras"


def test_fallbacks_survive_a_manifest():
    fallbacks = [key_map.fallback for key_map in opened(CASES / "keras-3-every-option/saved").key_maps]
    assert len(set(map(type, filter(None, fallbacks)))) == 3
    assert msgspec.json.decode(msgspec.json.encode(fallbacks), type=list[Fallback | None]) == fallbacks


@pytest.mark.parametrize("source", [NESTED, NESTED.with_name("saved")])
def test_a_layer_that_feeds_two_embeddings_has_one_vocabulary(source):
    checkpoint = opened(source)
    assert len({key_map_named(checkpoint, name).vocabulary.name for name in ("item/wide", "item/deep")}) == 1


def test_options_override_what_is_recorded(tmp_path):
    (tmp_path / "ids.json").write_text('{"x": 5}')
    by_layer = opened(NESTED, keys={"user": tmp_path / "ids.json"}, unknown_row="item/*=4")
    user = key_map_named(by_layer, "user")
    assert (rows_by_id(user), user.fallback) == ({b"x": 5}, None)
    assert key_map_named(by_layer, "item/deep").fallback == FixedRow(4)
    by_matrix = opened(NESTED, keys={user.matrix: tmp_path / "ids.json"})
    assert {key_map.name for key_map in by_matrix.key_maps} == {user.matrix, "item/wide", "item/deep", "bucket"}
    with pytest.raises(CheckpointError, match="no matrix that has a vocabulary"):
        opened(NESTED, unknown_row="bucket=0")


def edited(tmp_path, member, edit):
    with zipfile.ZipFile(NESTED) as original, zipfile.ZipFile(tmp_path / "model.keras", "w") as copy:
        for name in original.namelist():
            copy.writestr(name, edit(original.read(name)) if member in name else original.read(name))
    return opened(tmp_path / "model.keras")


def as_subclass(config):
    return json.dumps({"class_name": "Ranker", "config": {"tower": json.loads(config)}})


@pytest.mark.parametrize(
    ("member", "edit", "lost", "reason"),
    [
        ("string_lookup", lambda text: text + b"\nmore", "user", "holds a line break"),
        ("string_lookup", lambda text: text + b"\xe9", "user", "not UTF-8"),
        ("config", lambda text: text.replace(b'"num_bins": 9', b'"num_bins": 17'), "bucket", "needs 17 rows"),
        ("config", lambda text: text.replace(b"inbound_nodes", b"edges"), "user", "does not know"),
        ("metadata", lambda text: text.replace(b"2.13", b"3.0"), "user", "not where Keras usually saves them"),
        ("config", as_subclass, "user", "inside a custom layer or model"),
    ],
)
def test_a_map_that_cannot_be_trusted_is_asked_about(tmp_path, member, edit, lost, reason):
    checkpoint = edited(tmp_path, member, edit)
    assert lost not in [key_map.name for key_map in checkpoint.key_maps]
    assert checkpoint.findings[0].kind == "refusal" and reason in checkpoint.findings[0].text


def test_a_vocabulary_saved_on_windows_is_the_same(tmp_path):
    windows = edited(tmp_path, "vocabulary.txt", lambda text: text.replace(b"\n", b"\r\n"))
    assert rows_by_id(key_map_named(windows, "user")) == rows_by_id(key_map_named(opened(NESTED), "user"))
