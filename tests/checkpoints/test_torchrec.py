"""TorchRec's tables, altered and in other containers. tests/heavy/test_torchrec_modules.py has the real modules."""

import json

import numpy as np
import pytest
from safetensors.numpy import save_file

from kvexport.errors import OptionError
from kvexport.format.encodings import AFFINE
from kvexport.format.fallbacks import BucketHash, FixedRow, ShardRows
from tests.checkpoints.by_id import CASES, assert_answers, case_of, entry_named, look_up, values_of
from tests.checkpoints.loading import assert_found, assert_refused, contents, in_halves, load, opened

WEIGHT = "sparse._embedding_module.embedding_bags.t.weight"
MODULE = "sparse._managed_collision_collection._managed_collision_modules.t."
EMPTY = 2**63 - 1
ROWS = np.arange(16, dtype=np.float32).reshape(8, 2)
FLOATS = np.random.default_rng(0).normal(size=(40, 48)).astype(np.float32)


@pytest.fixture
def saved(tmp_path):
    def save(tensors):
        arrays = {name: np.ascontiguousarray(values) for name, values in tensors.items() if values is not None}
        save_file(arrays, tmp_path / "model.safetensors")
        return tmp_path / "model.safetensors"

    return save


def state_of(name):
    return load(CASES / name / case_of(name)["source"])


def mch(ids=(3, 7, EMPTY, EMPTY, 60, 70, 80, EMPTY), rows=(2, 0, 1, 3, 5, 6, 4, 7), segments=(0, 4, 8, -1)):
    buffers = {"_mch_sorted_raw_ids": ids, "_mch_remapped_ids_mapping": rows, "_output_segments_tensor": segments}
    return {WEIGHT: ROWS} | {MODULE + name: values for name, values in buffers.items()}


def mpzch(rule, ids, saved_as=lambda key: key, reserved=0):
    """Ids placed by linear probing."""
    slots, size = np.full((rule.buckets, rule.bucket_rows), -1), rule.bucket_rows - reserved
    for key, bucket in zip(ids, rule.buckets_of(np.array(ids)), strict=True):
        home = BucketHash(1, size, 0).rows(np.array([saved_as(key)]))[0]
        free = next(slot % size for slot in range(home, home + size) if slots[bucket, slot % size] == -1)
        slots[bucket, free] = saved_as(key)
    return {
        WEIGHT: np.zeros((slots.size, 2), np.float32),
        MODULE + "_hash_zch_identities": slots.reshape(-1, 1),
        MODULE + "_hash_zch_bucket": [[rule.buckets]],
    }


@pytest.mark.parametrize("name", ["torchrec_mch", "torchrec_mch_sharded", "torchrec_mpzch"])
def test_a_map_is_found_across_shards_and_in_compressed_numpy(name, tmp_path):
    state = state_of(name)
    homes = {tensor: f"model-0000{number % 2 + 1}-of-00002.safetensors" for number, tensor in enumerate(state)}
    for file in set(homes.values()):
        save_file({tensor: state[tensor] for tensor in state if homes[tensor] == file}, tmp_path / file)
    (tmp_path / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))
    assert_answers(opened(tmp_path), case_of(name))
    np.savez_compressed(tmp_path / "model.npz", **state)
    assert_answers(opened(tmp_path / "model.npz"), case_of(name))


def test_blocks_of_different_lengths_are_paired(saved, monkeypatch):
    monkeypatch.setattr("kvexport.checkpoints.arrays.BLOCK_BYTES", 24)
    source = saved(mch(rows=np.array([2, 0, 1, 3, 5, 6, 4, 7], np.int32)))
    found, vectors = look_up(opened(source), "t", [80, 3, 60, 7, 70])
    assert all(found)
    assert np.array_equal(vectors, ROWS[[4, 2, 5, 0, 6]])


@pytest.mark.parametrize(
    "weight",
    ["sparse._embedding_module.embeddings.t.weight", "sparse.embeddings.t.weight", "ebc.embedding_bags.t.weight"],
)
def test_the_map_finds_its_table(saved, weight):
    [key_map] = opened(saved(mch() | {WEIGHT: None, weight: ROWS})).key_maps
    assert (key_map.name, key_map.matrix) == ("t", weight)


def test_tables_of_one_name_keep_their_own_maps_and_lose_the_short_name(saved):
    other = {"ema." + name: values for name, values in mch(ids=(1, 2, 3, EMPTY, 4, 5, 6, EMPTY)).items()}
    checkpoint = opened(saved(mch() | other))
    assert not any(entry.short_name for entry in checkpoint.entries)
    assert look_up(checkpoint, WEIGHT.removesuffix(".weight"), [1, 7])[0] == [False, True]
    assert look_up(checkpoint, "ema." + WEIGHT.removesuffix(".weight"), [1, 7])[0] == [True, False]


def test_a_sequence_table_has_a_short_name_unless_a_pooled_one_has_it(saved):
    names = ["ec.embeddings.a.weight", "ec.embeddings.b.weight", "ebc.embedding_bags.b.weight"]
    entries = opened(saved(dict.fromkeys(names, ROWS))).entries
    assert {entry.name: entry.short_name for entry in entries} == dict(zip(names, ["a", None, "b"], strict=True))


def test_mch_routing_is_checked_against_the_saved_ids(saved):
    source = saved(mch())
    assert opened(source).key_maps[0].fallback is None
    assert_found(opened(source), "note", "--input-hash-size")
    assert opened(source, input_hash_size={"t": 100}).key_maps[0].fallback == ShardRows((3, 7), 100)
    with pytest.raises(OptionError, match="--input-hash-size takes"):
        opened(source, input_hash_size="-1")


def test_mch_without_segments_is_one_shard_only_if_its_ids_ascend(saved):
    assert opened(saved(mch(ids=[*range(7), EMPTY], segments=None))).key_maps[0].fallback == FixedRow(7)
    assert_found(opened(saved(mch(segments=None))), "note", "not sorted")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"ids": (1, 2, 3)}, r"8 rows, but its _mch_sorted_raw_ids is int64 \[3\]"),
        ({"rows": None}, "_mch_remapped_ids_mapping is missing"),
        ({"segments": (0, 8, 16)}, "one rank's part"),
    ],
)
def test_a_broken_map_fails_its_table_only(saved, changes, message):
    source = saved(mch(**changes) | {"other": ROWS})
    assert_refused(source, message + ".*--exclude")
    assert np.array_equal(contents(entry_named(opened(source), "other")), ROWS)


@pytest.mark.parametrize(("row", "message"), [(0, "gives 5 ids only 4 rows"), (8, "row 8 of 8"), (-1, "row -1 of 8")])
@pytest.mark.parametrize("how", [(), (in_halves,)])
def test_each_id_has_a_row_of_its_own(saved, row, message, how):
    checkpoint = opened(saved(mch(rows=(row, 0, 1, 3, 5, 6, 4, 7))))
    with pytest.raises(ValueError, match=message):
        contents(checkpoint.key_maps[0].vocabulary, *how)


def test_the_number_of_buckets_is_told_from_the_ids(saved):
    state = {name: values for name, values in state_of("torchrec_mpzch").items() if "_bucket" not in name}
    assert_answers(opened(saved(state)), case_of("torchrec_mpzch"))
    full = mpzch(BucketHash(4, 16, 0), range(64)) | {MODULE + "_hash_zch_bucket": None}
    assert opened(saved(full)).key_maps[0].fallback == BucketHash(4, 16, 0)


def test_buckets_by_range_need_the_input_hash_size(saved):
    rule = BucketHash(4, 32, 1000)
    source = saved(mpzch(rule, range(0, 1000, 13)))
    assert_found(opened(source), "note", "--input-hash-size")
    assert opened(source).key_maps[0].fallback is None
    assert opened(source, input_hash_size=1000).key_maps[0].fallback == rule


def test_opt_in_keeps_the_ids_but_not_the_fallback(saved):
    checkpoint = opened(saved(mpzch(BucketHash(4, 32, 0), range(0, 1000, 13), reserved=4)))
    assert_found(checkpoint, "note", "opt-in")
    assert look_up(checkpoint, "t", [1])[1] == [None]
    assert look_up(checkpoint, "t", [13])[0] == [True]


@pytest.mark.parametrize(
    ("tensors", "named"),
    [
        (mpzch(BucketHash(4, 32, 0), range(0, 1000, 13), lambda key: key // 4), "inference_dispatch_div"),
        ({WEIGHT: ROWS, "sparse._itep_module.t_itp_address_lookup": range(20)}, "ITEP"),
        ({WEIGHT: ROWS, MODULE + "_novel_slots": range(8)}, "_novel_slots"),
        ({WEIGHT: ROWS, WEIGHT + "_id": ROWS.view(np.int64)}, "backend_return_whole_row"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_a_table_whose_map_cannot_be_followed_is_asked_about(saved, tensors, named):
    checkpoint = opened(saved(tensors))
    assert assert_found(checkpoint, "refusal", named)[2:] == (WEIGHT, True)
    assert not checkpoint.key_maps


def test_a_map_without_a_table_is_named(saved):
    checkpoint = opened(saved({"emb.weight": ROWS, "mlp.0.weight": ROWS, "zch._mch_sorted_raw_ids": range(8)}))
    assert assert_found(checkpoint, "refusal", "TorchRec MCH")[2:] == ("emb.weight", True)


def test_a_virtual_table_has_no_empty_slots_and_no_fallback(saved):
    checkpoint = opened(saved({WEIGHT: ROWS, WEIGHT + "_id": [[-1], [EMPTY], *([n] for n in range(10, 16))]}))
    found, vectors = look_up(checkpoint, "t", [-1, EMPTY, 15, 0])
    assert found == [True, True, True, False]
    assert np.array_equal(vectors[:3], ROWS[[0, 1, 7]])
    assert vectors[3] is None


def quantised(stored, dim, last=False, alignment=1):
    """A table's bytes, and its values."""
    encoding = AFFINE[stored]
    packed = encoding.encode(FLOATS[:, :dim])
    rows = np.roll(packed, -encoding.head_bytes, 1) if last else packed
    return np.pad(rows, [(0, 0), (0, -rows.shape[1] % alignment)]), encoding.decode(packed, dim)


@pytest.mark.parametrize("alignment", [1, 16])
@pytest.mark.parametrize("dim", [8, 24, 48])
@pytest.mark.parametrize(
    ("stored", "last"), [(stored, last) for stored in AFFINE for last in (False, True) if last or "32" not in stored]
)
def test_the_layout_is_told_from_the_rows(saved, stored, last, dim, alignment):
    rows, values = quantised(stored, dim, last, alignment)
    checkpoint = opened(saved({WEIGHT: rows}), quantised={"t": f"int{stored[-1]}:{dim}"})
    assert checkpoint.findings == []
    assert np.array_equal(values_of(checkpoint.entries[0], in_halves), values)


def test_rows_that_fit_two_layouts_need_one_to_be_named(saved):
    source = saved({WEIGHT: np.array([[1, 60, 1, 60, 0, 255, 2, 60, 2, 60]], np.uint8)})
    assert_refused(source, "t=int8:6:scale-first or .*t=int8:6:scale-last", quantised="t=int8:6")
    assert contents(opened(source, quantised="t=int8:6:scale-last").entries[0])[0, :4].tolist() == [2, 60, 2, 60]


@pytest.mark.parametrize("claim", ["int8:12", "int8:20", "int8:64", "int4:16", "float16:4"])
def test_a_wrong_width_is_refused(saved, claim):
    source = saved({WEIGHT: quantised("affine-uint8", 16, alignment=16)[0]})
    assert_refused(source, f"32 bytes do not hold {claim}", quantised=claim)


@pytest.mark.parametrize(("stored", "dim", "claim"), [("affine-uint8", 16, "int4:32"), ("affine-uint4", 32, "int8:16")])
def test_wrong_bits_of_the_right_width_are_refused_unless_the_layout_is_named(saved, stored, dim, claim):
    source = saved({WEIGHT: quantised(stored, dim)[0]})
    assert_refused(source, f"they look like --quantised t=int{stored[-1]}:{dim}", quantised=claim)
    assert opened(source, quantised=f"{claim}:scale-first").findings == []


def test_quantised_tables_are_refused_with_their_flag(saved):
    source = CASES / "torchrec_quantised/model/model.pt"
    assert_refused(source, "--quantised t_user=int8:DIM", quantised="t_item=int4:32")
    assert_refused(source, "--quantised t_item=int4:DIM", quantised="t_user=int8:16")
    assert_refused(source, "saved as int4, not int8", quantised="int8:16")
    assert_refused(saved({"w": quantised("affine32-uint8", 16, last=True)[0]}), "--quantised w=int8:DIM")


def test_other_bytes_stay_bytes(saved):
    noise = np.random.default_rng(0).integers(256, size=(64, 32), dtype=np.uint8)
    tensors = {"noise": noise, "labels": noise % 100, "mask": noise % 2, "zeros": noise * 0, WEIGHT: noise}
    loaded = load(saved(tensors), quantised="t=none")
    assert all(np.array_equal(loaded[name], values) for name, values in tensors.items())


def test_split_scales_and_biases_join_their_table(saved):
    def split(stored):
        rows, values = quantised(stored, 16)
        scales, biases = np.hsplit(rows[:, :4].view(np.float16), 2)
        return saved({WEIGHT: rows[:, 4:], WEIGHT + "_qscale": scales, WEIGHT + "_qbias": biases}), values

    source, values = split("affine-uint8")
    assert np.array_equal(values_of(*opened(source).entries), values)
    source, values = split("affine-uint4")
    assert_refused(source, "--quantised")
    assert_refused(source, "do not hold int4:32", quantised="t=int4:32")
    assert np.array_equal(values_of(*opened(source, quantised="t=int4:16").entries), values)


def test_the_option_is_checked(saved):
    source = saved({WEIGHT: ROWS})
    assert_found(opened(source, quantised="t=int8:2"), "refusal", "matches no uint8 matrix")
    for value in ("int8", "int3:8", "int8:0", "int4:8:scale32-last", "float16:8:scale-last"):
        with pytest.raises(OptionError, match="--quantised takes"):
            opened(source, quantised={"t": value})
