"""A save over an older one that stopped half way, and whole checkpoints whose file times a copy has changed."""

import itertools
import json
import os
import shutil

import numpy as np
import pytest
from safetensors.numpy import save_file

from tests.checkpoints.loading import CORPUS, assert_found, assert_refused, assert_same, load, opened

# PyTorch wrote these one after another to the relative path run/latest; see tests/corpus/write_overwritten.py.
SAVES = CORPUS.parent / "checkpoints" / "overwritten"
FILES = (".metadata", "__0_0.distcp", "__0_1.distcp")
OLD = {"user": np.full((4, 2), 1, np.float32), "item": np.full((3, 2), 1, np.float32)}
HOUR = 3600


def set_times(directory, times):
    for name, time in times.items():
        os.utime(directory / name, (1e9 + time, 1e9 + time))


def saved(directory):
    shutil.copytree(SAVES / "old", directory)
    set_times(directory, dict.fromkeys((*FILES, "."), 0))
    return directory


def rewrite(directory, name, save="new"):
    (directory / name).write_bytes((SAVES / save / name).read_bytes())


@pytest.fixture
def original(tmp_path):
    return saved(tmp_path / "run" / "latest")


@pytest.mark.parametrize("name", FILES[1:])
def test_a_mix_is_refused_where_it_was_saved(original, name):
    rewrite(original, name)
    assert_refused(original, f"{name} was rewritten after .metadata")


def test_a_mix_that_was_moved_is_held(original, tmp_path):
    rewrite(original, FILES[1])
    assert_found(opened(original.rename(tmp_path / "moved")), "hold", "__0_0.distcp was rewritten")


def test_files_that_were_all_rewritten_are_of_one_save(original):
    for name in FILES[1:]:
        rewrite(original, name)
    assert opened(original).findings == []


def test_a_mix_is_held_where_it_was_saved_even_if_a_copy_could_take_as_long(original, monkeypatch):
    monkeypatch.setattr("kvexport.checkpoints.file_times.SLOW_COPY", 0.01)
    set_times(original, {FILES[1]: HOUR})
    assert_found(opened(original), "hold", "parts of two")


def test_a_download_that_was_resumed_a_day_later_goes_live(original):
    set_times(original, {FILES[1]: 24 * HOUR, ".": 24 * HOUR})
    assert opened(original).findings == []


def test_the_advice_to_touch_the_metadata_works(original):
    (original / FILES[1]).touch()
    assert_refused(original, "touch .*/.metadata")
    (original / ".metadata").touch()
    assert opened(original).findings == []


def test_a_longer_file_is_refused_whatever_its_time(original):
    rewrite(original, FILES[1], "grown")
    set_times(original, {FILES[1]: 0})
    assert_refused(original, "but .metadata describes .* different saves")


def test_a_draft_of_the_metadata_is_refused(original):
    (original / ".metadata.tmp").touch()
    assert_refused(original, ".metadata.tmp shows that a save")


def test_files_left_by_an_older_save_with_more_ranks_are_ignored(original):
    shutil.copy(SAVES / "new" / FILES[1], original / "__1_0.distcp")
    assert_same(load(original), OLD)


@pytest.mark.parametrize("order", list(itertools.permutations(FILES)))
@pytest.mark.parametrize("place", ["run/latest", "elsewhere"])
@pytest.mark.parametrize("directory_time", [2 * HOUR, -HOUR], ids=["new files", "over an older copy"])
def test_a_whole_checkpoint_opens_after_a_copy_in_any_order(tmp_path, order, place, directory_time):
    copy = saved(tmp_path / place)
    set_times(copy, {name: turn * HOUR for turn, name in enumerate(order)} | {".": directory_time})
    assert_same(load(copy), OLD)
    assert opened(copy).findings == []


@pytest.mark.parametrize("second", ["old", "new"])
def test_ranks_that_did_not_coordinate_must_be_of_one_step(tmp_path, second):
    for rank, save in enumerate(["old", second]):
        metadata = (SAVES / save / ".metadata").read_bytes()
        for part in (0, 1):
            shutil.copy(SAVES / save / f"__0_{part}.distcp", tmp_path / f"__{rank}_{part}.distcp")
        (tmp_path / f"__{rank}.metadata").write_bytes(metadata.replace(b"__0_", b"__%d_" % rank))
    if second == "old":
        assert_same(load(tmp_path), OLD)
    else:
        assert_refused(tmp_path, "is of step 1, but __1.metadata of step 2")


def save_shards(directory, steps):
    homes = {name: f"model-0000{number}-of-00002.safetensors" for number, name in enumerate(OLD, 1)}
    for (name, file), step in zip(homes.items(), steps, strict=True):
        save_file({name: OLD[name]}, directory / file, {"step": str(step)})
    (directory / "model.safetensors.index.json").write_text(json.dumps({"weight_map": homes}))


def test_shards_of_different_steps_are_refused(tmp_path):
    save_shards(tmp_path, [2, 1])
    assert_refused(tmp_path, "is of step 2, but .* of step 1")


@pytest.mark.parametrize(
    ("first", "second", "index", "is_held"),
    [
        pytest.param(0, 1, 1, False, id="as saved"),
        pytest.param(HOUR, 0, 0, True, id="interrupted"),
        pytest.param(HOUR, 60, 60.2, True, id="interrupted, and the index followed slowly"),
        pytest.param(HOUR, HOUR, 0, False, id="only the index is old"),
        pytest.param(0.5, 0, 0.1, False, id="copied in any order"),
        pytest.param(20, 0, 10, False, id="fetched one by one over a slow link"),
        pytest.param(0, HOUR, 0, False, id="the last shard arrives late"),
        pytest.param(9, HOUR, 0, False, id="the index arrives first"),
    ],
)
def test_shards_are_held_only_when_their_times_show_two_saves(tmp_path, first, second, index, is_held):
    save_shards(tmp_path, [1, 1])
    set_times(tmp_path, dict(zip(sorted(tmp_path.iterdir()), (first, second, index), strict=True)))
    assert [finding.kind for finding in opened(tmp_path).findings] == ["hold"] * is_held


def test_a_large_shard_may_take_its_time(tmp_path):
    save_shards(tmp_path, [1, 1])
    first, *others = sorted(tmp_path.iterdir())
    save_file({"user": np.zeros((1 << 22, 2), np.float32)}, tmp_path / first)
    set_times(tmp_path, {first: 3, **dict.fromkeys(others, 0)})
    assert opened(tmp_path).findings == []
    set_times(tmp_path, {first: 30})
    assert_found(opened(tmp_path), "hold", "parts of two")


def test_shards_without_an_index_are_judged_by_the_last(tmp_path):
    save_shards(tmp_path, [1, 1])
    (tmp_path / "model.safetensors.index.json").unlink()
    set_times(tmp_path, {"model-00002-of-00002.safetensors": 0})
    assert_found(opened(tmp_path), "hold", "parts of two")


def test_a_commit_in_hugging_faces_cache_may_have_changed_one_shard(tmp_path):
    snapshot = tmp_path / "snapshots" / ("c0" * 20)
    snapshot.mkdir(parents=True)
    save_shards(snapshot, [1, 1])
    set_times(snapshot, {"model-00002-of-00002.safetensors": 0, "model.safetensors.index.json": 0})
    assert opened(snapshot).findings == []
