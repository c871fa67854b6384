"""A matrix whose ids seem to lie beside it."""

import gzip
import json
import pickle
import shlex

import numpy as np
import pytest

from tests.checkpoints.loading import opened

MATRIX = np.ones((4, 2), np.float32)
IDS = np.array([42, 3, 907, 1])


def advice(source):
    """The kind and the first --keys of each finding, which must work and end the findings."""
    findings = opened(source).findings
    keys = [shlex.split(finding.text.partition("pass --keys ")[2])[0].rstrip(";") for finding in findings]
    followed = opened(source, keys=keys)
    assert (len(followed.key_maps), followed.findings, opened(source, by_row="*").findings) == (len(keys), [], [])
    return [(finding.kind, key) for finding, key in zip(findings, keys, strict=True)]


@pytest.mark.parametrize(
    ("arrays", "expected"),
    [
        ({"emb": MATRIX, "who": IDS}, [("refusal", "emb=who")]),
        ({"emb": MATRIX, "ids": np.array([2, 0, 3, 1])}, [("refusal", "emb=ids")]),
        ({"emb": MATRIX, "ids": IDS.astype(str)}, [("refusal", "emb=ids")]),
        ({"emb": MATRIX, "who": np.array(list("abcd"))}, [("note", "emb=who")]),
        (
            {"user": MATRIX, "item": MATRIX, "dense": MATRIX, "itemIds": IDS, "user_ids": IDS},
            [("refusal", "user=user_ids"), ("refusal", "item=itemIds")],
        ),
        ({"emb": MATRIX, "position_ids": IDS, "id_counts": IDS, "popularity": IDS, "steps": IDS, "b": IDS * 0.5}, []),
        ({"emb": MATRIX, "pairs": np.c_[IDS, [2, 0, 3, 1]]}, [("refusal", "emb=pairs")]),
        ({"emb": MATRIX, "who": {42: 0, 3: 1, 907: 2, 1: 3}}, [("refusal", "emb=who")]),
        ({"emb": MATRIX, "ids": np.arange(4), "cluster_ids": np.array([1, 0, 1, 2]), "keys": IDS[:2]}, []),
    ],
)
def test_a_tensor(tmp_path, arrays, expected):
    np.savez(tmp_path / "model.npz", **arrays)
    assert advice(tmp_path / "model.npz") == expected


@pytest.mark.parametrize(
    ("name", "content", "kind"),
    [
        ("anything", "42\n3\n907\n1\n", "refusal"),
        ("below/maps/a.json", '{"42": 1, "3": 2, "907": 3}', "refusal"),
        ("a.json", '{"0": 42, "1": 3, "2": 907, "3": 1}', "refusal"),
        ("a.csv", "row_idx,item_id,title\n0,907,a\n1,42,b\n2,15,c\n3,3,d\n", "refusal"),
        ("my $(words).txt", "a\nb\nc\nd\n", "note"),
        ("user2idx.json", '{"a": 1, "b": 2, "c": 3}', "note"),
        ("a.tsv.gz", gzip.compress(b"id\tlabel\n0\ta\n1\tb\n2\tc\n3\td\n"), "note"),
        ("remapped.pkl", pickle.dumps({42: 0, 3: 1, 907: 2, 1: 3}), "refusal"),
        ("counted.txt", "4\n42\n3\n907\n1\n", "refusal"),
        ("series.csv", "0\n42\n3\n907\n1\n", "refusal"),
        ("a.csv", 'item_id,genres\n42,"[1, 2]"\n3,"[1, 4]"\n907,"[2, 5]"\n1,"[1, 2]"\n', "refusal"),
        ("ids.yaml", "- 42\n- 3\n- 907\n- 1\n", "refusal"),
        ("train.yml", "lr: 0.1\nitem2idx: {42: 0, 3: 1, 907: 2, 1: 3}\n", "refusal"),
        ("config.json", json.dumps({f"use_{n}": True for n in range(90)} | {"item_ids": IDS.tolist()}), "refusal"),
        ("a.txt", "42 3 907 1\n", "refusal"),
        ("a.json", json.dumps({"columns": [0], "index": [0, 1, 2, 3], "data": IDS[:, None].tolist()}), "refusal"),
        ("train.yaml", "hidden: [512, 256, 64, 8]\ngpu_ids: [4, 5, 6, 7]\n", None),
        ("config.json", json.dumps({"eos_token_id": [7, 8, 9], "id2label": dict(enumerate("5678"))}), None),
        ("log.csv", "samples,loss\n640,0.5\n1280,0.4\n1920,0.3\n2560,0.2\n", None),
        ("state.json", json.dumps({"history": [{"step": step} for step in (1, 10, 20, 30)]}), None),
        ("ids.txt", "7\n9\n", None),
        ("ids.txt", "0\n1\n2\n3\n", None),
        ("log.csv", "step,loss\n100,0.5\n200,0.4\n300,0.3\n400,0.2\n", None),
        ("other.csv", "id,v0,v1\n7,0.5,1.5\n9,0.4,1.5\n3,0.3,1.5\n4,0.2,1.5\n", None),
        ("metadata.json", '{"epoch": 3}', None),
        ("tokenizer_config.json", '{"a": 1, "b": 2, "c": 3}', None),
        ("vocab.json", "{broken", None),
    ],
)
def test_a_file(tmp_path, name, content, kind):
    np.save(tmp_path / "emb.npy", MATRIX)
    (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
    (tmp_path / name).write_bytes(content.encode() if isinstance(content, str) else content)
    assert advice(tmp_path / "emb.npy") == [(kind, f"emb={tmp_path / name}")] * bool(kind)


@pytest.mark.parametrize("saved", [{42: 0, 3: 1, 907: 2, 1: 3}, {"items": IDS}, np.c_[[2, 0, 3, 1], IDS]])
def test_what_numpy_saves(tmp_path, saved):
    np.save(tmp_path / "emb.npy", MATRIX)
    np.save(tmp_path / "who.npy", saved)
    assert advice(tmp_path / "emb.npy") == [("refusal", f"emb={tmp_path / 'who.npy'}")]


def test_each_member_of_a_file_is_noticed(tmp_path):
    np.savez(tmp_path / "model.npz", user=np.ones((9, 2)), item=MATRIX)
    (file := tmp_path / "maps.json").write_text(json.dumps({"a": list(range(20, 29)), "b": IDS.tolist()}))
    assert advice(tmp_path / "model.npz") == [("refusal", f"user={file}:a"), ("refusal", f"item={file}:b")]
    assert [finding.entry for finding in opened(tmp_path / "model.npz", keys=f"user={file}:a").findings] == ["item"]


def test_a_map_in_the_json_of_its_matrix(tmp_path):
    content = {"item2idx": {"42": 0, "3": 1, "907": 2, "1": 3}, "vectors": (MATRIX / 2).tolist()}
    (file := tmp_path / "emb.json").write_text(json.dumps(content))
    assert advice(file) == [("refusal", f"emb={file}:item2idx")]


def test_ids_that_one_matrix_has_are_missed_only_at_its_kin(tmp_path):
    np.savez(tmp_path / "model.npz", user_mlp=MATRIX, user_gmf=MATRIX, item=MATRIX, ids=IDS)
    assert [finding.entry for finding in opened(tmp_path, keys="user_mlp=ids").findings] == ["user_gmf"]
