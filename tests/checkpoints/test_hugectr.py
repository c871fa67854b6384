import os
import struct

import numpy as np
import pytest

from tests.checkpoints.loading import assert_found, assert_refused, load, opened

KEYS = np.array([9, -1, 2**53 + 1, 0])
VECTORS = np.arange(12, dtype=np.float32).reshape(4, 3)


def table(keys=KEYS, vectors=VECTORS):
    return {key: row.tobytes() for key, row in zip(keys.tolist(), vectors, strict=True)}


def sparse_model(folder, keys=KEYS, vectors=VECTORS):
    folder.mkdir()
    keys.tofile(folder / "key")
    vectors.tofile(folder / "emb_vector")
    return folder


def sok_file(path, kind, code, array):
    path.write_bytes(b" " * 256 + struct.pack(">I", kind) + b" " * 32 + struct.pack(">I", code) + array.tobytes())


def collection(parent, ids=(0, 1), half=0):
    folder = parent / "embedding_collection_0"
    folder.mkdir()
    (folder / "meta_data").write_bytes(struct.pack("<5i2i2Q2i", 2, 1, half, 0, 0, *ids, 4, 2, 3, 1))
    for index, (keys, vectors) in enumerate([(KEYS, VECTORS), (KEYS[:2], VECTORS[:2, :1])]):
        (folder / f"key{index}").write_bytes(struct.pack("<2i120x", 1, index) + keys.tobytes())
        (folder / f"weight{index}").write_bytes(struct.pack("<2i120x", 2, index) + vectors.tobytes())
    return folder


def test_the_newest_snapshot_is_read(tmp_path):
    for name in ("wdl0_sparse_900.model", "wdl1_sparse_900.model"):
        sparse_model(tmp_path / name, vectors=-VECTORS)
    newest = [sparse_model(tmp_path / f"wdl{index}_sparse_1000.model") for index in range(2)]
    (tmp_path / "wdl0_opt_sparse_1000.model").touch()
    checkpoint = opened(tmp_path)
    assert load(tmp_path) == {folder.name: table() for folder in newest}
    assert (checkpoint.step, checkpoint.entries[0].short_name, len(checkpoint.files)) == (1000, "wdl0", 4)
    sparse_model(tmp_path / "wdl0_sparse_1100.model")
    assert_refused(tmp_path, "no counterpart at the newest iteration, 1100")


def test_a_stated_width_catches_a_truncation_that_divides_evenly(tmp_path):
    folder = sparse_model(tmp_path / "users")
    assert not opened(folder, dim="3").findings
    os.truncate(folder / "emb_vector", 32)
    assert_found(opened(folder), "hold", "--dim users=2")
    assert_refused(folder, "32 bytes.*4 rows.* of 3 float32", dim="3")


def test_flags_give_other_types(tmp_path):
    keys, vectors = np.uint32([1, 2**32 - 1, 3, 4]), VECTORS.astype(np.float16)
    folder = sparse_model(tmp_path / "users", keys, vectors)
    assert load(folder, key_dtype="uint32", value_dtype="float16") == {"users": table(keys, vectors)}


@pytest.mark.parametrize(("file", "size"), [("key", 0), ("key", 31), ("emb_vector", 0), ("emb_vector", 44)])
def test_a_truncated_sparse_model_is_refused(tmp_path, file, size):
    os.truncate(sparse_model(tmp_path / "users") / file, size)
    assert_refused(tmp_path / "users", "truncated")


def test_a_sok_dump_gives_weights_and_optimizer_slots(tmp_path):
    keys, vectors = KEYS.astype(np.uint64), VECTORS.astype(np.float16)
    sok_file(tmp_path / "user_0-key", 0, 3, keys)
    sok_file(tmp_path / "user_0-weight", 1, 4, vectors)
    sok_file(tmp_path / "user_0-Adam-m", 2, 5, -VECTORS)
    assert load(tmp_path) == {"user_0": table(keys, vectors), "user_0-Adam-m": table(keys, -VECTORS)}
    assert [(e.key_type, e.optimizer) for e in opened(tmp_path).entries] == [("uint64", False), ("uint64", True)]
    sok_file(tmp_path / "user_0-weight", 1, 9, vectors)
    assert_refused(tmp_path, "element type 9")
    (tmp_path / "user_0-key").unlink()
    assert_refused(tmp_path, "user_0-key")


def test_a_collection_is_read_from_itself_or_its_parent(tmp_path):
    folder = collection(tmp_path)
    assert load(folder) == load(tmp_path) == {"table0": table(), "table1": table(KEYS[:2], VECTORS[:2, :1])}
    os.truncate(folder / "weight0", 128 + 32)
    assert_refused(folder, "truncated")


def test_a_partly_dumped_collection_is_refused(tmp_path):
    assert_refused(collection(tmp_path, ids=(0, 2)), "dump the whole collection")


def test_a_collection_marked_half_with_wide_values_needs_a_flag(tmp_path):
    folder = collection(tmp_path, half=1)
    assert_refused(folder, "marked float16")
    assert load(folder, value_dtype="float32")["table0"] == table()
