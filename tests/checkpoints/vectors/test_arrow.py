import numpy as np
import pyarrow as pa
import pytest

from kvexport.checkpoints.columns import arrow
from tests.checkpoints.loading import assert_refused
from tests.checkpoints.vectors.tables import matrix_of, rows_of

VECTORS = [[n + 0.5, -n] for n in range(50)]
LISTS = {"title": ["x"] * 50, "embedding": VECTORS, "id": range(50)}
COLUMNS = {"v1": -np.arange(50, dtype=np.float32), "id": range(50), "v0": np.arange(50, dtype=np.float32) + 0.5}


def write(path, columns, new=pa.ipc.new_file):
    table = pa.table(columns)
    with new(str(path), table.schema, options=pa.ipc.IpcWriteOptions(compression="lz4")) as writer:
        writer.write_table(table, max_chunksize=20)
    return path


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
@pytest.mark.parametrize("columns", [LISTS, COLUMNS], ids=["lists", "columns"])
def test_files_and_streams_are_read_across_batches_and_blocks(tmp_path, monkeypatch, columns, new):
    monkeypatch.setattr(arrow, "BLOCK_BYTES", 1000)
    assert rows_of(write(tmp_path / "t.arrow", columns, new)) == list(enumerate(VECTORS))


def test_vectors_without_keys_are_a_matrix(tmp_path):
    assert matrix_of(write(tmp_path / "t.feather", {"v": VECTORS})) == VECTORS


def test_a_saved_hugging_face_dataset_needs_all_its_parts(tmp_path):
    (tmp_path / "state.json").write_text("{}")
    write(tmp_path / "data-00000-of-00002.arrow", pa.table(LISTS).slice(0, 30), pa.ipc.new_stream)
    assert_refused(tmp_path, "has 1 of its 2 parts")
    write(tmp_path / "data-00001-of-00002.arrow", pa.table(LISTS).slice(30), pa.ipc.new_stream)
    assert rows_of(tmp_path) == list(enumerate(VECTORS))


@pytest.mark.parametrize("new", [pa.ipc.new_file, pa.ipc.new_stream])
def test_a_truncated_file_is_refused(tmp_path, new):
    path = write(tmp_path / "t.arrow", LISTS, new)
    path.write_bytes(path.read_bytes()[:-40])
    assert_refused(path, "cannot read it as Arrow")
