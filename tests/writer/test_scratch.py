"""Where rows wait to be sorted: in private scratch space, or in their checkpoint's own file."""

import os
import stat

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from kvexport.commands import unstaged
from kvexport.format.codes import integer_keys
from kvexport.writer import dbwriter
from kvexport.writer.sort import runs
from tests.support.bundles import embedding_variable, write_bundle

ROWS = 20_000
KEYS = np.random.default_rng(0).integers(2**63, size=ROWS)
VECTORS = np.random.default_rng(1).standard_normal((ROWS, 32), np.float32)


def test_only_its_owner_can_read_scratch_space(lmdb, tmp_path):
    umask = os.umask(0)
    try:
        with lmdb.writer("m", scratch_dir=tmp_path) as writer:
            for number in range(8):
                writer.add_rows("t", KEYS + number, VECTORS)
            modes = {stat.filemode(path.stat().st_mode) for path in tmp_path.rglob("*")}
    finally:
        os.umask(umask)
    assert modes == {"drwx------", "-rw-------"}


@pytest.fixture
def export(lmdb, tmp_path, monkeypatch):
    """Exports with two workers. It gives the bytes that were set aside, and can act once they are."""
    monkeypatch.setattr(unstaged, "_MAPPED_BYTES", 300_000)
    monkeypatch.setattr(unstaged, "_is_on_own_disk", lambda file: True)  # The tests' files may be in memory.
    monkeypatch.setattr("kvexport.writer.shares.SHARE_BYTES", 1 << 20)

    def export(tensors, big_endian=False, meanwhile=lambda data: None, **options):
        write_bundle(tmp_path / "run/model.ckpt-1", tensors, big_endian=big_endian)
        (data,), sizes, add_part = tmp_path.glob("run/*.data-*"), [], dbwriter.DBWriter.add_part

        def measured(writer, part):
            sizes.extend(path.stat().st_size for path in tmp_path.glob("scratch/*/*spool*"))
            meanwhile(data)
            add_part(writer, part)

        monkeypatch.setattr(dbwriter.DBWriter, "add_part", measured)
        lmdb.export(tmp_path / "run", "m", workers=2, scratch_dir=tmp_path / "scratch", **options)
        return sum(sizes)

    return export


def test_plain_rows_stay_in_their_file_and_the_first_of_a_key_counts(export, lmdb):
    keys = np.r_[KEYS[:-50], KEYS[:50]]
    assert export(embedding_variable("t", keys, VECTORS)) < VECTORS.nbytes / 5
    assert_array_equal(lmdb.snapshot("m").lookup("t", KEYS[:-50]).vectors, VECTORS[:-50])
    assert lmdb.snapshot("m").tables["t"].rows == ROWS - 50


def test_rows_that_are_swapped_or_dropped_are_set_aside(export, lmdb):
    assert export(embedding_variable("t", KEYS, VECTORS), big_endian=True) > VECTORS.nbytes
    assert_array_equal(lmdb.snapshot("m").lookup("t", KEYS).vectors, VECTORS)
    export(embedding_variable("t", KEYS, VECTORS, freqs=np.arange(ROWS)), min_freq=10)
    rows = lmdb.snapshot("m").lookup("t", KEYS)
    assert_array_equal(rows.vectors[rows.found], VECTORS[10:])


def test_keys_that_crowd_into_one_partition_are_sorted_by_their_next_byte(export, lmdb, monkeypatch):
    monkeypatch.setattr(runs, "MAX_SORT_BYTES", 1 << 20)
    keys = integer_keys(KEYS.view(np.uint64) >> np.uint64(7), "int64")
    export(embedding_variable("t", keys, VECTORS))
    assert_array_equal(lmdb.snapshot("m").lookup("t", keys).vectors, VECTORS)


def overwrite(data):
    with data.open("r+b") as file:
        file.write(bytes(data.stat().st_size))


@pytest.mark.parametrize("change", [overwrite, lambda data: os.truncate(data, 1 << 20), os.unlink])
def test_a_file_that_changes_after_its_keys_were_read_publishes_nothing(export, lmdb, change):
    with pytest.raises(kvexport.CheckpointError, match=r"changed while|cannot read"):
        export(embedding_variable("t", KEYS, VECTORS), meanwhile=change)
    assert not lmdb.models()


def test_a_damaged_row_that_stays_in_its_file_fails_its_checksum(lmdb, tmp_path):
    write_bundle(tmp_path / "model.ckpt-1", embedding_variable("t", KEYS, VECTORS))
    (data,) = tmp_path.glob("*.data-*")
    data.write_bytes(data.read_bytes().replace(VECTORS[7].tobytes(), bytes(128)))
    with pytest.raises(kvexport.CheckpointError, match="checksum"):
        lmdb.export(tmp_path, "m", workers=2)
