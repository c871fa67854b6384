"""DeepRec's tables in a full checkpoint, and the options that drop rows."""

import struct

import ml_dtypes
import numpy as np
import pytest

from kvexport.errors import CheckpointError
from tests.checkpoints.tensorflow.reading import Read, firsts, rows
from tests.support.bundles import Sliced, bucket_offsets, embedding_variable, write_bundle

pytestmark = pytest.mark.usefixtures("any_block_size")

EXTREME_KEYS = [0, -1, 2**53 + 1, 2**63 - 1, -(2**63)]


@pytest.fixture
def save(tmp_path):
    return lambda tensors: write_bundle(tmp_path / "model.ckpt-100", tensors)


def write_ssd(prefix, label, records, layout="header-first"):
    """`records` maps each key to its row's value, frequency and step. Each follows a dead record, in two files."""
    files, places = {3: b"", 12: b""}, []
    for number, (value, freq, step) in enumerate(records.values()):
        header, vectors = struct.pack("<qq", 3 << 48 | step, freq), struct.pack("<8f", value, value, 0, 0, *[-9] * 4)
        file = 3 if number % 2 else 12
        files[file] += b"\x7f" * 48
        places.append((file, len(files[file])))
        files[file] += header + vectors if layout == "header-first" else vectors + header
    directory = prefix.with_name(f"{prefix.name}-{label}-emb_files")
    directory.mkdir()
    for file, data in files.items():
        (directory / f"{file}.emb").write_bytes(data)
    ids, offsets = np.array(places[::-1], np.int64).reshape(-1, 2).T
    listing = {"keys": np.array(list(records)[::-1], np.int64), "keys_file_id": ids, "keys_offset": offsets}
    write_bundle(f"{prefix}-{label}-ssd_record", listing, state=False)
    return directory


def test_partitions_merge_and_filtered_keys_are_left_out(save):
    read = Read(
        save(
            embedding_variable("u/part_0", EXTREME_KEYS, rows(1, 2, 3, 4, 5), filtered=[8])
            | embedding_variable("u/part_1", np.array([7], np.int32), rows(6))
            | embedding_variable("u/part_0/Adagrad", [0], rows(9))
            | embedding_variable("u/block0", [0], rows(1, dim=3))
        )
    )
    assert firsts(read["u"]) == dict(zip([*EXTREME_KEYS, 7], range(1, 7), strict=True))
    assert (set(read.entries), read.optimizer_state) == ({"u", "u/Adagrad", "u/block0"}, {"u/Adagrad"})


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (embedding_variable("u/part_2", [2], rows(2)), "lacks its part 1"),
        (embedding_variable("u/part_1", [2], rows(2, dim=3)), "unequal width.*2 float32.*3 float32"),
        (embedding_variable("u/part_1", [2, 3], rows(2)), "has 2 keys, but"),
        (embedding_variable("u", [2], rows(2)), "both whole and in parts"),
        ({"v-keys": np.arange(2), "v-versions": np.arange(2)}, "lacks its entry 'v-values'"),
        ({"u": rows(1)}, "both named 'u'"),
    ],
)
def test_inconsistent_table_is_refused(save, more, message):
    with pytest.raises(CheckpointError, match=message):
        Read(save(embedding_variable("u/part_0", [1], rows(1)) | more)).everything()


@pytest.mark.parametrize("ranges", [None, 1])
@pytest.mark.parametrize(
    ("options", "kept"),
    [
        ({"min_freq": 3}, {2, 3, 4}),
        ({"steps_to_live": 10}, {1, 2, 4}),  # Exactly 10 steps old stays, and so does a row without a step.
        ({"l2_threshold": 4.0}, {1, 2, 3}),  # Half the sum of squares is 4 for key 3.
        ({"min_freq": 3, "steps_to_live": 10, "l2_threshold": 4.0}, {2}),
    ],
)
def test_options_drop_rows_as_deeprec_would_and_slots_follow(save, options, kept, ranges):
    table = embedding_variable("u", [1, 2, 3, 4], rows(5, -3, 2, 1), freqs=[2, 3, 4, 5], versions=[190, -1, 189, 200])
    slot = embedding_variable("u/Adam", [4, 3, 2, 1], rows(0, 0, 0, 0))
    read = Read(save(table | slot | {"global_step": 200}), ranges=ranges, **options)
    assert read["u/Adam"].keys() == read["u"].keys() == kept
    assert read.checkpoint.dropped_rows == {"u": 4 - len(kept), "u/Adam": 4 - len(kept)}


@pytest.mark.parametrize("option", ["min_freq", "steps_to_live"])
@pytest.mark.parametrize("numbers", [[], [5]])
def test_option_is_refused_only_for_the_table_without_its_statistic(save, option, numbers):
    lacking = embedding_variable("u", [1, 2], rows(1, 2), freqs=numbers, versions=numbers)
    read = Read(save(lacking | embedding_variable("v", [1], rows(1), freqs=[9], versions=[100])), **{option: 2})
    assert firsts(read["v"]) == {1: 1}
    with pytest.raises(CheckpointError, match=f"'u' lacks a statistic: --{option.replace('_', '-')}"):
        read["u"]


def test_option_is_refused_without_a_deeprec_table(save):
    with pytest.raises(CheckpointError, match="no DeepRec table"):
        Read(save({"w": rows(1)}), min_freq=2)


@pytest.mark.parametrize("ranges", [None, 2])
def test_dropped_row_does_not_uncover_its_stale_copy(save, ranges):
    table = embedding_variable("u", [1, 2, 1, 2, 3], rows(0, 5, 6, 0, 7)) | {"u-partition_offset": bucket_offsets(2)}
    assert firsts(Read(save(table))["u"]) == {1: 0, 2: 5, 3: 7}
    read = Read(save(table), ranges=ranges, l2_threshold=1.0)
    assert (firsts(read["u"]), read.checkpoint.dropped_rows) == ({2: 5, 3: 7}, {"u": 1})


def test_quantised_values(save):
    int8 = np.array([[127, -2]], np.int8)
    read = Read(
        save(
            embedding_variable("a/part_0/int8_data", [1], int8)
            | embedding_variable("a/part_1/int8_data", [2], int8)
            | {"a/part_0/int8_scale": np.float32([1, 0.5]), "a/part_1/int8_scale": np.float32([2, 4])}
            | embedding_variable("b/bf16_data", [1], rows(1.5).astype(ml_dtypes.bfloat16))
            | embedding_variable("c", [1], int8)
        )
    )
    assert {key: row.tolist() for key, row in read["a/int8_data"].items()} == {1: [127, -1], 2: [254, -8]}
    assert [read.entries[name].short_name for name in ("a/int8_data", "b/bf16_data")] == ["a", "b"]
    assert [read[name][1].dtype.name for name in ("b/bf16_data", "c")] == ["bfloat16", "int8"]
    assert read.said.startswith("hold: table 'c' holds int8")


def test_hash_table_with_slices_slots_and_bloom_counters(save):
    def halves(array):
        rest = (0,) * (array.ndim - 1)
        return Sliced(array.shape, {(0, *rest): array[:2], (2, *rest): array[2:]}, hash_table=True)

    counters = np.arange(6, dtype=np.int8)
    tensors = {
        "t/ids": halves(np.array(EXTREME_KEYS)),
        "t": halves(rows(1, 2, 3, 4, 5, dim=4).reshape(5, 2, 2)),
        "t/slots/acc": halves(rows(6, 7, 8, 9, 10)),
        "t/bloom": halves(counters),
        "plain/ids": np.arange(2),
        "plain": rows(1, 2),
    }
    read = Read(save(tensors), partition_strategy="*=mod")
    assert firsts(read["t"]) == dict(zip(EXTREME_KEYS, range(1, 6), strict=True))
    assert firsts(read["t/slots/acc"]) == dict(zip(EXTREME_KEYS, range(6, 11), strict=True))
    assert (read.entries["t"].dim, read.optimizer_state) == (4, {"t/slots/acc"})
    assert read["t/bloom"].tolist() == counters.tolist()
    assert read["plain/ids"].tolist() == [0, 1]


@pytest.mark.parametrize("layout", ["header-first", "vectors-first"])
def test_rows_on_ssd_are_read_and_the_bundle_has_the_newer_copy(save, layout):
    prefix = save(embedding_variable("in/u/part_0", [1, 2], rows(1, 2)))
    write_ssd(prefix, "in_u_part_0", {key: (key * 10, 0, 0) for key in range(2, 9)}, layout)
    read = Read(prefix.parent, ssd_layout=layout)
    assert firsts(read["in/u"]) == {1: 1, 2: 2} | {key: key * 10 for key in range(3, 9)}
    assert {"3.emb", "12.emb", f"{prefix.name}-in_u_part_0-ssd_record.index"} < {f.name for f in read.checkpoint.files}


def test_rows_on_ssd_are_dropped_by_their_headers(save):
    prefix = save(embedding_variable("u", [1], rows(1), freqs=[1], versions=[100]))
    write_ssd(prefix, "u", {1: (10, 9, 100), 2: (20, 9, 100), 3: (30, 1, 100), 4: (40, 9, 50)})
    assert firsts(Read(prefix, ssd_layout="header-first", min_freq=2, steps_to_live=10)["u"]) == {2: 20}
    with pytest.raises(CheckpointError, match="lacks a statistic"):
        Read(prefix, ssd_layout="vectors-first", min_freq=2)["u"]


def test_table_that_is_on_ssd_only_needs_its_width(save):
    prefix = save({"global_step": 100})
    write_ssd(prefix, "u_part_0", {1: (10, 0, 0)})
    with pytest.raises(CheckpointError, match="Pass --dim"):
        Read(prefix, ssd_layout="header-first")
    assert firsts(Read(prefix, ssd_layout="header-first", dim="u=2")["u"]) == {1: 10}


def test_table_with_rows_on_ssd_is_never_short(save):
    prefix = save(embedding_variable("u", [1], rows(1)) | embedding_variable("u/Adagrad", [1], rows(1)))
    directory = write_ssd(prefix, "u", {2: (20, 0, 0), 3: (30, 0, 0)})
    with pytest.raises(CheckpointError, match=r"2 rows in SSD side files.*--ssd-layout"):
        Read(prefix)
    with pytest.raises(CheckpointError, match="slot 'u/Adagrad' has rows on SSD"):
        Read(prefix, ssd_layout="header-first")["u/Adagrad"]
    (directory / "3.emb").write_bytes(bytes(50))
    with pytest.raises(CheckpointError, match=r"3\.emb.*the file has 50"):
        Read(prefix, ssd_layout="header-first")["u"]
    for lost in (directory / "3.emb", prefix.with_name(f"{prefix.name}-u-ssd_record.index")):
        lost.unlink()
        with pytest.raises(CheckpointError, match=f"{lost.name} is missing"):
            Read(prefix, ssd_layout="header-first")
