import sys
import zipfile

import h5py
import numpy as np
import pytest

from tests.checkpoints.loading import CORPUS, assert_found, assert_refused, assert_same, copy_of, load, opened

MATRIX = np.arange(60, dtype=np.float32).reshape(20, 3)


@pytest.mark.parametrize(("case", "layers"), [("keras3_archive", {"user", "item"}), ("keras2_h5", {"user"})])
def test_embeddings_go_by_their_layers_names(case, layers):
    checkpoint = opened(CORPUS / case / "model")
    assert {entry.short_name for entry in checkpoint.entries if entry.embedding} == layers
    assert checkpoint.step == 3


def test_any_layout_of_a_dataset(tmp_path):
    words = np.array([b"", "東京".encode()], object)
    with h5py.File(tmp_path / "weights", "w") as file:
        file.create_dataset("packed", data=MATRIX.astype(">f4"), chunks=(7, 2), compression="gzip", shuffle=True)
        file.create_dataset("words", data=words, dtype=h5py.string_dtype())
        file["big"], file["flags"], file["empty"] = MATRIX.astype(">f4"), MATRIX > 5, MATRIX[:0]
        file["loop"], file["alias"] = file["/"], h5py.SoftLink("/big")
    expected = {"packed": MATRIX, "words": words, "big": MATRIX, "flags": MATRIX > 5, "empty": MATRIX[:0]}
    assert_same(load(tmp_path / "weights"), expected)


def test_an_archive_zipped_again_with_compression(tmp_path):
    weights = CORPUS / "keras3_weights/model/model.weights.h5"
    with zipfile.ZipFile(tmp_path / "model.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.write(weights, weights.name)
        archive.writestr("assets/words/vocabulary.txt", "a")
    assert_same(load(tmp_path / "model.zip"), load(weights))
    assert_found(opened(tmp_path / "model.zip"), "note", "vocabulary.txt")


@pytest.mark.parametrize("way", ["link", "storage", "virtual"])
def test_other_files_are_never_read(tmp_path, way):
    other = str(tmp_path / "other.h5")
    with h5py.File(other, "w") as file:
        file["w"] = MATRIX
    with h5py.File(tmp_path / "model.h5", "w") as file:
        if way == "link":
            file["w"] = h5py.ExternalLink(other, "w")
        elif way == "storage":
            file.create_dataset("w", (8,), "u1", external=[(other, 0, 8)])
        else:
            layout = h5py.VirtualLayout(MATRIX.shape, MATRIX.dtype)
            layout[:] = h5py.VirtualSource(other, "w", MATRIX.shape)
            file.create_virtual_dataset("w", layout)
    assert_refused(tmp_path / "model.h5", "'w' .* (another file|other files)")


def test_a_dataset_that_was_never_written_is_not_zeros(tmp_path):
    with h5py.File(tmp_path / "model.h5", "w") as file:
        file.create_dataset("w", (1 << 30, 64), "f4", chunks=(64, 64))
    assert_refused(tmp_path / "model.h5", "needs 274877906944 bytes, but has 0")


def test_the_working_directory_is_not_searched_for_code(tmp_path, monkeypatch):
    directory = copy_of("keras3_weights", tmp_path)
    (directory / "h5py.py").write_text("raise SystemExit")
    monkeypatch.chdir(directory)
    monkeypatch.setattr(sys, "path", list(filter(None, sys.path)))
    assert opened("model.weights.h5").step == 3


def test_a_missing_shard_is_refused(tmp_path):
    directory = copy_of("keras3_sharded_bfloat16", tmp_path)
    (directory / "model_00000.weights.h5").unlink()
    assert_refused(directory / "model_00001.weights.h5", "model_00000.weights.h5, which is missing")


def test_a_missing_extra_names_its_install_command(monkeypatch):
    monkeypatch.setitem(sys.modules, "h5py", None)
    assert_refused(CORPUS / "keras3_weights/model", r"pip install 'kvexport\[keras\]'")


def test_a_file_that_traps_the_hdf5_library_is_refused(tmp_path):
    path = copy_of("keras3_weights", tmp_path) / "model.weights.h5"
    data = bytearray(path.read_bytes())
    first_object = data.index(b"GCOL") + 16
    data[first_object : first_object + 16] = bytes(16)  # Some releases loop for ever on a heap object of no size.
    path.write_bytes(data)
    assert_refused(path, "cannot be read as HDF5")
