"""Tensors, slices, partition strategies and optimizer state."""

import cramjam
import google_crc32c
import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kvexport.checkpoints.files import Location
from kvexport.checkpoints.tensorflow.index import read_index
from kvexport.errors import CheckpointError
from tests.checkpoints.tensorflow.reading import Read, flip, rows
from tests.support.bundles import MAGIC, Blocks, Sliced, field, masked, varint, write_bundle, write_index

VALUE = "/.ATTRIBUTES/VARIABLE_VALUE"
MATRIX = np.arange(69, dtype=np.float32).reshape(23, 3)
WORDS = np.array([b"", b"a\0", "東京".encode(), b"x" * 20_000, b"\xff", b"y" * 128], object).reshape(3, 2)


def by_mod(matrix, count):
    parts = [matrix[number::count] for number in range(count)]
    starts = np.cumsum([0, *map(len, parts)]).tolist()
    return Sliced(matrix.shape, {(starts[n], 0)[: matrix.ndim]: part for n, part in enumerate(parts)})


def edit_index(prefix, edit):
    index = f"{prefix}.index"
    write_index(index, edit(read_index(Location(index))))


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("ranges", [None, 2])
@pytest.mark.parametrize("big_endian", [False, True])
def test_tensors_come_back_in_either_byte_order(tmp_path, big_endian, ranges):
    kinds = ("int16", "complex64", "bool", ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn)
    tensors = {np.dtype(kind).name: MATRIX.astype(kind) for kind in kinds} | {"words": WORDS}
    cut = {
        "streamed": Blocks("float32", (23, 3), np.array_split(MATRIX, 4)),
        "cut": Sliced((23, 3), {(0, 0): MATRIX[:, :1], (9, 1): MATRIX[9:, 1:], (0, 1): MATRIX[:9, 1:]}),
        "cut words": Sliced((3, 2), {(0, 0): WORDS[:, :1], (0, 1): WORDS[:, 1:]}),
    }
    read = Read(write_bundle(tmp_path / "m", tensors | cut, shards=3, big_endian=big_endian), ranges=ranges)
    for name, tensor in (tensors | {"streamed": MATRIX, "cut": MATRIX, "cut words": WORDS}).items():
        assert (read[name].dtype, read[name].tolist()) == (tensor.dtype, tensor.tolist())


def test_snappy_index_block(tmp_path):
    prefix = write_bundle(tmp_path / "m", {"w": MATRIX})
    index = tmp_path / "m.index"
    table = bytearray()

    def add(pairs):
        block = b"".join(b"\0" + varint(len(k)) + varint(len(v)) + k + v for k, v in pairs) + bytes(4) + b"\1\0\0\0"
        stored = bytes(cramjam.snappy.compress_raw(block)) + b"\1"
        handle = varint(len(table)) + varint(len(stored) - 1)
        table.extend(stored + masked(google_crc32c.value(stored)))
        return handle

    data = add(read_index(Location(str(index))).items())
    handles = add([]) + add([(b"x", data)])
    index.write_bytes(table + handles.ljust(40, b"\0") + MAGIC)
    assert_array_equal(Read(prefix)["w"], MATRIX)


@pytest.mark.parametrize("ranges", [None, 2])
@pytest.mark.parametrize("tensor", [MATRIX, WORDS, by_mod(MATRIX, 4)], ids=["numbers", "strings", "mod"])
def test_wrong_checksum_names_the_file_and_the_tensor(tmp_path, tensor, ranges):
    prefix = write_bundle(tmp_path / "m", {"emb": tensor})
    flip(f"{prefix}.data-00000-of-00001", -1)
    with pytest.raises(CheckpointError, match=r"m\.data-00000-of-00001: 'emb.*checksum 0x"):
        Read(prefix, ranges=ranges, partition_strategy="mod").everything()


def test_truncated_data_is_refused_on_opening(tmp_path):
    prefix = write_bundle(tmp_path / "m", {"w": MATRIX})
    (tmp_path / "m.data-00000-of-00001").write_bytes(bytes(100))
    with pytest.raises(CheckpointError, match="0 to 276, but the file has 100"):
        Read(prefix)


@pytest.mark.parametrize(
    ("second", "message"),
    [((3, 0), "outside its shape"), ((1, 0), r"\[0:2, 0:2\] and \[1:3, 0:2\], which overlap"), (None, "4 of its 8")],
)
def test_slices_must_cover_their_tensor(tmp_path, second, message):
    slices = {corner: rows(1, 2) for corner in ((0, 0), second) if corner}
    with pytest.raises(CheckpointError, match=rf"m\.index: 'w'.*{message}"):
        Read(write_bundle(tmp_path / "m", {"w": Sliced((4, 2), slices)})).everything()


@pytest.mark.parametrize(
    ("key", "extra", "message"),
    [
        (b"w", field(2, field(2, field(1, 2**40))), "has 276 bytes, but float32"),
        (b"w", field(2, field(2, field(1, -1))), "impossible shape"),
        (b"w", field(3, 1), "data file 1 of 1"),
        (b"", field(1, 2**31 - 1), "is missing"),
        (b"", field(3, field(2, 2)), "bundle format 2"),
    ],
)
def test_claims_of_the_index_are_checked(tmp_path, key, extra, message):
    prefix = write_bundle(tmp_path / "m", {"w": MATRIX})
    edit_index(prefix, lambda records: records | {key: records[key] + extra})
    with pytest.raises(CheckpointError, match=message):
        Read(prefix).everything()


def test_variant_is_left_out_with_a_note(tmp_path):
    prefix = write_bundle(tmp_path / "m", {"w": MATRIX})
    edit_index(prefix, lambda records: records | {b"iterator": field(1, 21)})
    read = Read(prefix)
    assert list(read.entries) == ["w"]
    assert "note: 'iterator' is left out: it is a variant" in read.said


@pytest.mark.usefixtures("any_block_size")
@pytest.mark.parametrize("ranges", [None, 1, 6])
@pytest.mark.parametrize("count", [2, 5, 23])
def test_mod_puts_a_table_and_its_slots_in_id_order(tmp_path, count, ranges):
    names = ["emb", "emb/Adam", "training/Adagrad/emb/accumulator"]
    prefix = write_bundle(tmp_path / "m", dict.fromkeys(names, by_mod(MATRIX, count)))
    read = Read(prefix, ranges=ranges, partition_strategy="emb=mod")
    for name in names:
        assert_array_equal(read[name], MATRIX)
    assert not read.said


def test_bare_mod_spares_what_is_not_looked_up_by_id(tmp_path):
    spared = {"dense/kernel": by_mod(MATRIX, 3), "offsets": by_mod(MATRIX[:, 0], 3), f"t{VALUE}": by_mod(MATRIX, 3)}
    prefix = write_bundle(tmp_path / "m", {"emb": by_mod(MATRIX, 3), **spared})
    read = Read(prefix, partition_strategy="mod")
    assert_array_equal(read["emb"], MATRIX)
    for name, sliced in spared.items():
        assert_array_equal(read[name], np.concatenate(list(sliced.slices.values())))
    assert [(finding.kind, finding.entry) for finding in read.checkpoint.findings] == [("refusal", "offsets")]
    assert_array_equal(Read(prefix, partition_strategy="offsets=mod")["offsets"], MATRIX[:, 0])


def test_a_strategy_that_nothing_shows_is_asked_for(tmp_path):
    same_either_way = {"dense/kernel": by_mod(MATRIX, 3), "row_each": by_mod(MATRIX, 23)}
    uneven = Sliced((23, 3), {(0, 0): MATRIX[:3], (3, 0): MATRIX[3:]})
    prefix = write_bundle(tmp_path / "m", {"emb": by_mod(MATRIX, 3), "uneven": uneven, **same_either_way})
    [finding] = Read(prefix).checkpoint.findings
    assert (finding.kind, finding.entry) == ("refusal", "emb")
    assert "--partition-strategy emb=mod" in finding.text and "--partition-strategy emb=div" in finding.text
    assert not Read(prefix, partition_strategy="div").said
    (tmp_path / "m.meta").write_bytes(b"not a graph")
    assert Read(prefix).checkpoint.findings == [finding]


def test_mod_is_refused_for_partitions_that_it_cannot_have_filled(tmp_path):
    prefix = write_bundle(tmp_path / "m", {"emb": Sliced((23, 3), {(0, 0): MATRIX[:3], (3, 0): MATRIX[3:]})})
    with pytest.raises(CheckpointError, match=r"\[3, 20\] rows"):
        Read(prefix, partition_strategy="mod")


def test_tf1_optimizer_state(tmp_path):
    state = ["emb/Adam_1", "emb/adam_v", "emb/my_optimizer", "dnn/emb/t_0/Adagrad", "training/Ftrl/iter", "beta1_power"]
    weights = ["emb", "emb/ExponentialMovingAverage", "Adapter/kernel", "bn/momentum", "global_step"]
    read = Read(write_bundle(tmp_path / "m", dict.fromkeys(state + weights, MATRIX)))
    assert read.optimizer_state == set(state)
    assert read.said.startswith("note: 'emb/my_optimizer': taken for optimizer state")


def test_tf2_optimizer_state(tmp_path):
    state = ["opt/_iterations", "opt/_variables/2", "net/w/.OPTIMIZER_SLOT/sgd/momentum", "sgd/iter"]
    weights = ["net/w", "net/iter", "opt/_trainable_variables/0", "options/scale"]
    read = Read(write_bundle(tmp_path / "m", {name + VALUE: MATRIX for name in state + weights}))
    assert read.optimizer_state == {name + VALUE for name in state}
