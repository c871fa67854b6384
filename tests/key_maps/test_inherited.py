"""A delta takes up the last export's --keys, but never the last checkpoint's ids."""

import shutil
from pathlib import Path

import pytest

from kvexport import CheckpointError
from tests.key_maps.runs import IDS, KEYS, assert_holds, save

LATER = IDS[::-1]


def test_a_checkpoint_without_its_own_file_is_refused(lmdb):
    lmdb.export(save("one"), "m", keys=KEYS)
    (save("two", LATER) / "ids.txt").unlink()
    with pytest.raises(CheckpointError, match=r"lacks the ids 'ids\.txt'"):
        lmdb.export("two", "m", delta=True)


def test_ids_above_a_checkpoint_are_its_own_unless_the_next_shares_them(lmdb):
    shutil.move(save("one/model") / "ids.txt", "one")
    lmdb.export("one/model", "m", keys=dict.fromkeys(KEYS, "one/ids.txt"))
    assert lmdb.export(shutil.copytree("one/model", "one/later/model"), "m", delta=True).live
    lmdb.export("one/model", "m", delta=True)
    shutil.move(save("two/model", LATER) / "ids.txt", "two")
    lmdb.export("two/model", "m", delta=True)
    assert_holds(lmdb.snapshot("m"), LATER)


def test_a_numbered_file_is_not_taken_beside_a_later_one(lmdb):
    shutil.move(save("one") / "ids.txt", "ids-1.txt")
    lmdb.export("one", "m", keys=dict.fromkeys(KEYS, "ids-1.txt"))
    shutil.move(save("two", LATER) / "ids.txt", "ids-2.txt")
    with pytest.raises(CheckpointError, match=r"there is ids-2\.txt"):
        lmdb.export("two", "m", delta=True)


def test_ids_from_python_are_not_recorded_and_must_be_given_again(lmdb):
    Path(save("one") / "ids.txt").unlink()
    lmdb.export("one", "m", keys=dict.fromkeys(KEYS, IDS), workers=2)
    assert_holds(lmdb.snapshot("m"), IDS)
    with pytest.raises(CheckpointError, match="was ids from Python, which are never stored; pass --keys again"):
        lmdb.export("one", "m", delta=True)
    assert lmdb.export("one", "m", delta=True, keys=dict.fromkeys(KEYS, IDS)).bytes_written == 0
