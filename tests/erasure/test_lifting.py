"""A lift lets keys be written again, and never brings their old rows back."""

from pathlib import Path

import pytest

import kvexport
from tests.support.tables import random_table, write_table

VECTORS = random_table(2)[1]


def test_keys_that_are_only_hidden_cannot_be_lifted(lmdb):
    def stop(*_):
        raise KeyboardInterrupt

    write_table(lmdb, [7, 8], VECTORS)
    with pytest.raises(KeyboardInterrupt):
        lmdb.erase("m", "t", [7], progress=stop)
    for lift in (lambda: lmdb.lift("m", "t", [7]), lambda: lmdb.lift_all("m", "t"), lambda: lmdb.lift_all("m")):
        with pytest.raises(kvexport.ConflictError, match="only hidden"):
            lift()
    lmdb.erase("m", "t", [7])
    assert lmdb.lift("m", "t", [7]) == 1
    assert lmdb.snapshot("m").lookup("t", [7, 8]).found.tolist() == [False, True]


@pytest.mark.parametrize(("keys", "is_the_same"), [([7, 8], True), (["007", "7"], False)])
def test_a_key_is_read_as_erase_read_it(lmdb, keys, is_the_same):
    write_table(lmdb, keys, VECTORS)
    lmdb.erase("m", "t", [b"007"])
    assert lmdb.is_erased("m", "t", [b"007", b"7"]).tolist() == [True, is_the_same]
    assert lmdb.lift("m", "t", [b"007"]) == 1


def test_a_lost_record_can_be_dropped(lmdb, lmdb_url, monkeypatch):
    write_table(lmdb, [7, 8], VECTORS)
    lmdb.erase("m", "t", [7])
    (record,) = Path(lmdb_url.removeprefix("lmdb://")).rglob("*.erased-*")
    record.unlink()
    monkeypatch.setattr("kvexport.erasure.record._last_loaded", {})
    with pytest.raises(kvexport.StoreError, match="lift m --all"):
        lmdb.erased("m")
    lmdb.lift_all("m")
    assert lmdb.erased("m") == []
