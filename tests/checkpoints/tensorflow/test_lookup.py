"""tf.lookup's tables."""

import numpy as np
import pytest

from kvexport.errors import CheckpointError
from tests.checkpoints.tensorflow.reading import CORPUS, Read, firsts, rows
from tests.support.bundles import Sliced, write_bundle

pytestmark = pytest.mark.usefixtures("any_block_size")


def buckets(directory, keys):
    column = np.array(keys, object if isinstance(keys[0], bytes) else np.int64)[:, None]
    return write_bundle(directory / "m", {"t-keys": column, "t-values": rows(*range(len(keys)))})


def test_repeats_far_apart_are_the_empty_and_deleted_keys(tmp_path):
    read = Read(buckets(tmp_path, [-2, *range(1, 50), *[-1] * 13, -2]))
    assert firsts(read["t"]) == {key: key for key in range(1, 50)}
    assert not read.said


def test_string_markers_are_compared_exactly(tmp_path):
    assert firsts(Read(buckets(tmp_path, [b"\0", b"", b"\0", b"\0\0"]))["t"]) == {b"": 1, b"\0\0": 3}


def test_single_deleted_bucket_needs_its_flag(tmp_path):
    prefix = buckets(tmp_path, [-1, -1, -1, 3, -2, 5, -1, -1])
    assert "note: table 't': if just one key was removed" in Read(prefix).said
    for flags in ({"deleted_key": "-2"}, {"empty_key": "t=-1", "deleted_key": "t=-2"}):
        read = Read(prefix, **flags)
        assert firsts(read["t"]) == {3: 3, 5: 5}
        assert not read.said


def test_flags_meant_for_another_table_do_not_let_markers_through():
    read = Read(CORPUS / "tf1_hash_tables/model", empty_key="-1", deleted_key="-2")
    assert (len(read["dense_by_id"]), len(read["dense_by_word"]), len(read["by_id"])) == (55, 27, 77)


@pytest.mark.parametrize("keys", [[1, 2, 3, -1], [1, 1, 2, 2, 3, 3, 4, 5]])
def test_markers_that_cannot_be_told_are_asked_for(tmp_path, keys):
    with pytest.raises(CheckpointError, match="Pass --empty-key and --deleted-key"):
        Read(buckets(tmp_path, keys)).everything()


@pytest.mark.parametrize(
    ("keys", "values"), [(np.arange(2), np.array([b"a", b"b"], object)), (np.eye(2, dtype=np.int64), rows(1, 2))]
)
def test_table_without_numeric_rows_under_single_keys_stays_as_tensors(tmp_path, keys, values):
    read = Read(write_bundle(tmp_path / "m", {"t-keys": keys, "t-values": values}))
    assert (read["t-keys"].tolist(), read["t-values"].tolist()) == (keys.tolist(), values.tolist())
    assert "table 't' is kept as the tensors" in read.said


@pytest.mark.parametrize("ranges", [None, 4])
def test_table_that_was_sliced_to_fit_its_files(tmp_path, ranges):
    keys, values = np.arange(30) * 7, np.arange(90.0).reshape(30, 3)
    tensors = {
        "t-keys": Sliced((30,), {(0,): keys[:11], (11,): keys[11:]}),
        "t-values": Sliced((30, 3), {(0, 0): values[:, :1], (0, 1): values[:20, 1:], (20, 1): values[20:, 1:]}),
    }
    table = Read(write_bundle(tmp_path / "m", tensors, shards=2), ranges=ranges)["t"]
    assert np.array_equal([table[key] for key in keys], values)


def test_keys_and_values_must_be_as_many(tmp_path):
    with pytest.raises(CheckpointError, match="has 3 keys, but 't-values' has 2 rows"):
        Read(write_bundle(tmp_path / "m", {"t-keys": np.arange(3), "t-values": rows(1, 2)})).everything()
