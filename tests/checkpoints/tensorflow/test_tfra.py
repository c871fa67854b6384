"""TFRA's tables, where the corpus has no case: mostly what is missing or damaged."""

import os
import shutil
import struct

import numpy as np
import pytest

from kvexport.errors import CheckpointError
from tests.checkpoints.loading import assert_found
from tests.checkpoints.tensorflow.reading import CORPUS, Read, copy_of, firsts, rows
from tests.support.bundles import write_bundle


def write_files(directory, stem, keys, values):
    (directory / f"{stem}-keys").write_bytes(keys if isinstance(keys, bytes) else np.asarray(keys).tobytes())
    (directory / f"{stem}-values").write_bytes(values.tobytes())


def inline(text):
    return (bytes([len(text) << 2]) + text).ljust(24, b"\0")


def shard(stem, *keys):
    return {f"{stem}-keys": np.array(keys, np.int64), f"{stem}-values": rows(*keys)}


def test_the_types_of_bare_files_are_asked_for(tmp_path):
    write_files(tmp_path, "t", np.int32([4, 8]), rows(1, 2, dim=4).astype(np.float16))
    values, keys = Read(tmp_path).said.splitlines()
    assert values.startswith("refusal") and "--value-dtype t=float16" in values
    assert keys.startswith("refusal") and "--key-dtype t=int64 or --key-dtype t=int32" in keys
    for flags in ({"key_dtype": "int32"}, {"dim": "t=4"}):
        read = Read(tmp_path, value_dtype="float16", **flags)
        assert (firsts(read["t"]), read.said) == ({4: 1, 8: 2}, "")


def test_keys_whose_upper_halves_repeat_have_64_bits(tmp_path):
    write_files(tmp_path, "t", np.int64([4, 8]), rows(1, 2, dim=4))
    read = Read(tmp_path, value_dtype="float32")
    assert (firsts(read["t"]), read.said) == ({4: 1, 8: 2}, "")


@pytest.mark.parametrize("source", ["a_mht_1of2-keys", "a_mht_2of2-values", "a"])
def test_any_file_of_a_table_gives_all_of_that_table(tmp_path, source):
    for key, stem in enumerate(["a_mht_1of2", "a_mht_2of2", "b_mht_1of2"]):
        write_files(tmp_path, stem, [key], rows(key))
    assert {name: firsts(table) for name, table in Read(tmp_path / source).everything().items()} == {"a": {0: 0, 1: 1}}


@pytest.mark.parametrize(
    "directory",
    ["tfra_hkv_bfloat16/model/variables/TFRADynamicEmbedding", "tfra_string_key_files/model/TFRADynamicEmbedding"],
)
def test_directory_of_files_takes_types_from_the_checkpoint_beside_it(directory):
    alone, whole = Read(CORPUS / directory), Read((CORPUS / directory).parent)
    assert len(alone.optimizer_state) == 1
    assert not alone.said
    for name, table in alone.everything().items():
        assert firsts(table) == firsts(whole[name])


def test_files_that_an_unfinished_save_has_replaced_are_held(tmp_path):
    model = copy_of("tfra_string_key_files", tmp_path)
    for file in model.rglob("*"):
        os.utime(file, (1e9, 1e9))
    assert not Read(model).said
    next(model.glob("*/*-values")).touch()
    assert_found(Read(model).checkpoint, "hold", "parts of two")


def test_last_copy_wins_in_a_file_saved_in_append_mode(tmp_path):
    write_files(tmp_path, "t_mht_1of1", [5, 6, 5], rows(1, 2, 3))
    assert firsts(Read(tmp_path)["t"]) == {5: 3, 6: 2}


def test_string_keys_are_told_from_integers(tmp_path):
    words = [b"", "東京".encode(), b"x" * 22]
    write_files(tmp_path, "words", b"".join(map(inline, words)), rows(0, 1, 2, dim=6))
    write_files(tmp_path, "ids", [4, 0, 8], rows(0, 1, 2, dim=6))
    read = Read(tmp_path)
    assert (list(read["words"]), list(read["ids"])) == (words, [4, 0, 8])


def test_string_key_written_as_a_pointer_is_refused(tmp_path):
    write_files(tmp_path, "t", inline(b"a") + struct.pack("<3Q", 30 << 2 | 1, 31, 0x55D0_0000_1000), rows(0, 1, dim=6))
    with pytest.raises(CheckpointError, match=r"t-keys: key number 1 is lost.*pointer"):
        Read(tmp_path)["t"]


@pytest.mark.parametrize(
    ("lost", "message"),
    [
        ("*rank1_size2-*", "rank1_size2-keys is missing"),
        ("*rank0_size2-values", "rank0_size2-values is missing"),
        ("a2a-parameter_mht*", "'a2a-parameter' was saved by TFRA's FileSystemSaver"),
    ],
)
def test_missing_files_are_refused(tmp_path, lost, message):
    model = copy_of("tfra_ranks", tmp_path)
    for file in model.glob(f"*/{lost}"):
        file.unlink()
    with pytest.raises(CheckpointError, match=message):
        Read(model).everything()


@pytest.mark.parametrize(
    ("other", "message"),
    [
        ("t_mht_1of1_rank0_size2-keys", "different numbers of shards or ranks"),
        ("t_mht_1of1_rank1_size1-keys", "has 2 shards, but their names say 1"),
        ("t_mht_1of1_rank0_size1-keys.tmp", "still being saved"),
    ],
)
def test_files_of_another_save_are_refused(tmp_path, other, message):
    write_files(tmp_path, "t_mht_1of1_rank0_size1", [1], rows(1))
    (tmp_path / other).touch()
    with pytest.raises(CheckpointError, match=message):
        Read(tmp_path)


def test_truncated_file_is_refused(tmp_path):
    model = copy_of("tfra_v1_files", tmp_path)
    file = model / "TFRADynamicEmbedding-3/user_fs_mht_2of2_rank0_size1-values"
    file.write_bytes(file.read_bytes()[:720])
    with pytest.raises(CheckpointError, match=f"{file.name} has 720 bytes"):
        Read(model).everything()


def test_each_checkpoint_gets_the_files_of_its_own_step(tmp_path):
    model = copy_of("tfra_de_checkpoint_files", tmp_path)
    (model / "TFRADynamicEmbedding-1").rename(model / "TFRADynamicEmbedding-00000001")
    shutil.rmtree(model / "TFRADynamicEmbedding-2")
    assert Read(model / "ckpt-1").checkpoint.files[-1].parent.name == "TFRADynamicEmbedding-00000001"
    with pytest.raises(CheckpointError, match="TFRADynamicEmbedding-2 does not have its files"):
        Read(model).everything()


def test_older_checkpoint_is_not_mixed_with_files_that_a_later_save_overwrote(tmp_path):
    model = copy_of("tfra_string_key_files", tmp_path)
    for file in list(model.glob("ckpt-1.*")):
        shutil.copy(file, model / file.name.replace("ckpt-1", "ckpt-2"))
    with pytest.raises(CheckpointError, match="overwritten by every save"):
        Read(model / "ckpt-1")


def test_missing_shard_in_the_bundle_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="'t' lacks its part 2"):
        Read(write_bundle(tmp_path / "m", shard("t/t_mht_1of2", 1))).everything()


def test_slots_are_told_from_tables_with_like_names(tmp_path):
    stems = ["u/u", "u_2/u_2", "u_linear/u_linear", "m_1/u_m", "accum/u_custom_accum", "slot/u_Adam_slot"]
    tensors = {name: value for stem in stems for name, value in shard(f"{stem}_mht_1of1", 1, 2).items()}
    assert Read(write_bundle(tmp_path / "m", tensors)).optimizer_state == {"u_m", "u_custom_accum", "u_Adam_slot"}


def test_variables_of_one_name_are_not_merged(tmp_path):
    tensors = shard("a/tables_of_t/0/.ATTRIBUTES/table", 1, 2) | shard("b/tables_of_t/0/.ATTRIBUTES/table", 3, 4)
    tables = Read(write_bundle(tmp_path / "m", tensors)).everything()
    assert {name: list(table) for name, table in tables.items()} == {"a/tables_of_t": [1, 2], "b/tables_of_t": [3, 4]}


def test_placeholders_of_the_redis_backend_are_held(tmp_path):
    tensors = shard("t/t_mht_1of2", 1) | shard("t/t_mht_2of2", 2)
    assert_found(Read(write_bundle(tmp_path / "m", tensors)).checkpoint, "hold", "table_store_mode")
