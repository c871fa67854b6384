"""DeepRec's incremental checkpoints."""

import numpy as np
import pytest

from kvexport.errors import CheckpointError
from tests.checkpoints.tensorflow.reading import Read, firsts, flip, rows, values_of
from tests.support.bundles import Sliced, delta_prefix, embedding_delta, embedding_variable, write_bundle

pytestmark = pytest.mark.usefixtures("any_block_size")


def full(directory, step, **more):
    table = embedding_variable("u", [1, 2, 3], rows(step, step, step), freqs=[1, 5, 5], versions=[step] * 3)
    return write_bundle(directory / f"model.ckpt-{step}", table | {"w": rows(step), "frozen": rows(0)} | more)


def delta(directory, step, **more):
    table = embedding_delta("u", [2, 4], rows(step, step), freqs=[1, 5])
    return write_bundle(delta_prefix(directory, step), table | {"w": rows(step)} | more)


def row_changes(name, numbers, values):
    return {f"{name}-sparse_incr_keys": np.int32(numbers), f"{name}-sparse_incr_values": values}


def test_directory_gives_the_merged_state_and_the_increment(tmp_path):
    prefix = full(tmp_path, 100)
    for step in (50, 900, 1000):
        delta(tmp_path, step)
    read = Read(tmp_path)
    increment = read.checkpoint.increment
    assert (read.checkpoint.step, firsts(read["u"])) == (1000, {1: 100, 2: 1000, 3: 100, 4: 1000})
    assert increment.base_files == Read(prefix).checkpoint.files == read.checkpoint.files[:2]
    assert read.checkpoint.files[2].name == "incremental_model.ckpt-1000.index"
    changes = {entry.name: values_of(entry) for entry in increment.changes}
    assert changes.keys() == {"u", "w"}
    assert (firsts(changes["u"]), changes["w"].tolist()) == ({2: 1000, 4: 1000}, [[1000, 1000]])


def test_an_increment_that_lacks_the_changes_of_the_one_before_is_held(tmp_path):
    full(tmp_path, 100), delta(tmp_path, 150), delta(tmp_path, 200)
    assert not Read(tmp_path).said
    write_bundle(delta_prefix(tmp_path, 250), embedding_delta("u", [4, 5], rows(7, 7), freqs=[1, 5]))
    assert Read(tmp_path).said.startswith("hold") and "lacks changes" in Read(tmp_path).said
    full(tmp_path, 220)
    assert not Read(tmp_path).said


def test_prefix_names_one_state(tmp_path):
    old, change, _ = full(tmp_path, 100), delta(tmp_path, 150), full(tmp_path, 200)
    assert firsts(Read(old)["u"]) == {1: 100, 2: 100, 3: 100}
    assert firsts(Read(change)["u"]) == {1: 100, 2: 150, 3: 100, 4: 150}
    assert firsts(Read(tmp_path)["u"]) == {1: 200, 2: 200, 3: 200}


@pytest.mark.parametrize("newer_is", ["not yet named", "gone"])
def test_delta_is_never_laid_over_an_older_checkpoint_than_its_own(tmp_path, newer_is):
    for step in (100, 200) if newer_is == "gone" else (200, 100):
        full(tmp_path, step)
        delta(tmp_path, step + 50)
    for file in tmp_path.glob("model.ckpt-200.*") if newer_is == "gone" else ():
        file.unlink()
    assert Read(tmp_path).checkpoint.step == 150


def test_delta_without_its_full_checkpoint_is_refused(tmp_path):
    with pytest.raises(CheckpointError, match="no full checkpoint before step 5"):
        Read(delta(tmp_path, 5))
    with pytest.raises(CheckpointError, match="holds only changes"):
        Read(write_bundle(tmp_path / "moved", embedding_delta("u", [1], rows(1))))


@pytest.mark.parametrize(
    ("more", "message"),
    [
        (embedding_delta("other", [1], rows(1)), "another run"),
        (row_changes("frozen", [0], rows(1, dim=3)), "another run"),
        (embedding_delta("u", [1], rows(1, dim=3)), "unequal width"),
    ],
)
def test_delta_of_another_model_is_refused(tmp_path, more, message):
    full(tmp_path, 100)
    delta(tmp_path, 150, **more)
    with pytest.raises(CheckpointError, match=message):
        Read(tmp_path).everything()


def test_options_judge_the_newest_copy_of_a_row_and_void_the_increment(tmp_path):
    full(tmp_path, 100)
    delta(tmp_path, 150)
    read = Read(tmp_path, min_freq=2)
    assert (firsts(read["u"]), read.checkpoint.dropped_rows) == ({3: 100, 4: 150}, {"u": 2})
    assert read.checkpoint.increment is None
    assert firsts(Read(tmp_path, steps_to_live=10)["u"]) == {2: 150, 4: 150}


def test_table_that_a_delta_holds_whole_voids_the_increment(tmp_path):
    full(tmp_path, 100, **{"t-keys": np.arange(2), "t-values": rows(1, 1)})
    delta(tmp_path, 150, **{"t-keys": np.arange(1), "t-values": rows(2)})
    read = Read(tmp_path)
    assert (firsts(read["t"]), read.checkpoint.increment) == ({0: 2}, None)


@pytest.mark.parametrize("ranges", [None, 4])
@pytest.mark.parametrize(("strategy", "changed"), [("div", [21, 39]), ("mod", [3, 39])])
def test_rows_of_ordinary_variables_are_patched(tmp_path, strategy, changed, ranges):
    zeros = rows(*[0] * 20)
    full(tmp_path, 100, plain=zeros, emb=Sliced((40, 2), {(0, 0): zeros, (20, 0): zeros}))
    whole = row_changes("plain", [*range(2, 20), 99], rows(*range(2, 21)))
    change = delta(tmp_path, 150, **whole, **row_changes("emb/part_1", [1, 19], rows(7, 7)))
    read = Read(tmp_path, ranges=ranges, partition_strategy=strategy)
    assert read["plain"][:, 0].tolist() == [0, 0, *range(2, 20)]
    assert np.flatnonzero(read["emb"][:, 0]).tolist() == changed
    assert {entry.name for entry in read.checkpoint.increment.changes} == {"u", "w", "plain", "emb"}
    flip(f"{change}.data-00000-of-00001", -1)
    with pytest.raises(CheckpointError, match="checksum"):
        Read(tmp_path, ranges=ranges, partition_strategy=strategy)["emb"]
