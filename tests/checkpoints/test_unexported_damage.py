"""Damage in one entry fails only the exports that take that entry."""

import io
import json
import zipfile

import numpy as np
import pytest

import kvexport
from tests.checkpoints.loading import CORPUS, copy_of, opened
from tests.support.bundles import Sliced, write_bundle

MATRIX = np.arange(4, dtype=np.float32).reshape(2, 2)


def npz(directory):
    data = io.BytesIO()
    np.save(data, MATRIX)
    with zipfile.ZipFile(directory / "m.npz", "w") as archive:
        archive.writestr("good.npy", data.getvalue())
        archive.writestr("bad.npy", data.getvalue()[:-4])
    return directory / "m.npz", "bad"


def safetensors(directory):
    fields = {"good": ([2, 2], [0, 16]), "bad": ([3, 2], [16, 32])}
    header = json.dumps({n: {"dtype": "F32", "shape": s, "data_offsets": o} for n, (s, o) in fields.items()}).encode()
    (directory / "m.safetensors").write_bytes(len(header).to_bytes(8, "little") + header + MATRIX.tobytes() * 2)
    return directory / "m.safetensors", "bad"


def torch_without_a_storage(directory):
    [original] = (CORPUS / "torch_nested/model").iterdir()
    with zipfile.ZipFile(original) as source, zipfile.ZipFile(directory / "m.pt", "w") as copy:
        for name in source.namelist():
            if not name.endswith("/data/1"):
                copy.writestr(name, source.read(name))
    return directory / "m.pt", opened(directory / "m.pt").findings[0].entry


def tensorflow_slices(directory):
    return write_bundle(directory / "m", {"good": MATRIX, "bad": Sliced((4, 2), {(0, 0): MATRIX})}), "bad"


def tensorflow_table(directory):
    return write_bundle(directory / "m", {"good": MATRIX, "bad-keys": np.arange(3), "bad-values": MATRIX}), "bad"


def tfra_files(directory):
    model = copy_of("tfra_ranks", directory)
    for file in model.glob("*/a2a-parameter_mht*"):
        file.unlink()
    return model, "a2a-parameter"


def hugectr(directory):
    model = copy_of("hugectr_sparse_model", directory)
    (model / "wdl0_sparse_2000.model/emb_vector").write_bytes(b"abc")
    return model, "wdl0_sparse_2000.model"


@pytest.mark.parametrize(
    "damaged", [npz, safetensors, torch_without_a_storage, tensorflow_slices, tensorflow_table, tfra_files, hugectr]
)
def test_the_rest_can_be_exported(tmp_path, lmdb_url, damaged):
    source, name = damaged(tmp_path)
    with pytest.raises(kvexport.CheckpointError, match=f"--exclude {name}"):
        kvexport.export(source, store=lmdb_url, model="m")
    assert kvexport.export(
        source, store=lmdb_url, model="m", exclude=name, **({"dim": "wdl1=8"} if damaged is hugectr else {})
    ).live
