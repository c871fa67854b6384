"""An erased id leaves its key map, and takes with it a row that was its alone."""

from pathlib import Path

import numpy as np
import pytest

from tests.checkpoints.by_id import CASES, case_of
from tests.erasure.traces import contents, held, without
from tests.support.tables import random_table, scanned

NUMBERS, VECTORS = random_table(40)
IDS = [f"user-{number:x}" for number in NUMBERS]


def write(store, ids=IDS, rows=None, **options):
    with store.writer("m", **options) as writer:
        writer.add("t", VECTORS)
        writer.add_keys("t", ids, rows)


def blanked(*rows):
    matrix = VECTORS.copy()
    matrix[list(rows)] = 0
    return matrix.tolist()


def test_the_id_and_its_row_go_from_old_and_new_versions(store, store_url):
    write(store)
    with store.writer("m", "live") as writer:
        writer.add_rows("t", IDS[:2], -VECTORS[:2])
    before, traces = contents(store), [IDS[0], VECTORS[0], -VECTORS[0]]
    assert all(held(store_url, *traces))
    store.erase("m", "t", IDS[:1])
    assert contents(store) == without(before, IDS[0])

    write(store)
    with store.writer("m", "live") as writer:  # Its trainer has not heard of the erasure.
        writer.add_keys("t", IDS[:1], [0])
        writer.add_rows("t", IDS[:2], -VECTORS[:2])
        writer.add_rows("t", IDS[:1], -VECTORS[:1])
    assert store.snapshot("m", 3).tensor("t").tolist() == blanked(0)
    assert list(contents(store).values()) == list(without(before, IDS[0]).values()) * 2
    assert not any(held(store_url, *traces))


def test_a_shared_row_goes_with_the_last_of_its_ids(lmdb):
    rows = [0, *range(39)]
    write(lmdb, rows=rows)
    assert "keeps some rows" in lmdb.erase("m", "t", IDS[:1]).warnings[0]
    write(lmdb, rows=rows)
    assert [lmdb.snapshot("m", number).tensor("t").tolist() for number in (1, 2)] == [blanked()] * 2
    assert lmdb.erase("m", "t", IDS[1:2]).warnings == []
    write(lmdb, rows=rows)
    assert [lmdb.snapshot("m", number).tensor("t").tolist() for number in (1, 2, 3)] == [blanked(0)] * 3


@pytest.mark.parametrize("pruned", [False, True])
def test_a_row_that_went_to_another_id_loses_only_what_it_held_before(lmdb, lmdb_url, pruned):
    write(lmdb)
    with lmdb.writer("m", "live") as writer:
        writer.delete_rows("t", IDS[:2])
        writer.add_keys("t", ["heir"], [0])
        writer.add_rows("t", ["heir"], -VECTORS[9:10])
    if pruned:
        lmdb.delete("m", 1)
    before = contents(lmdb)
    lmdb.erase("m", "t", IDS[:2])
    assert contents(lmdb) == without(before, *IDS[:2])
    assert not any(held(lmdb_url, *IDS[:2], *VECTORS[:2]))


@pytest.fixture
def run(tmp_path):
    np.savez(tmp_path / "model.npz", t=VECTORS, u=-VECTORS)
    (tmp_path / "ids.txt").write_text("\n".join(IDS))
    return tmp_path / "model.npz"


def test_tables_that_share_their_ids_are_erased_one_by_one(lmdb, lmdb_url, run):
    options = {"keys": {"*": "ids.txt"}, "unknown_row": {"t": 1}}
    lmdb.export(run, "m", **options)
    lmdb.export(run, "other", **options)
    before = {table: contents(lmdb, table)[1] for table in "tu"}
    assert "'u' has the same ids" in lmdb.erase("m", "t", IDS[:2]).warnings[0]
    lmdb.export(run, "m", **options)
    lmdb.export(run, "m", delta=True)
    lmdb.copy("other", lmdb, as_model="m")
    lmdb.delete("other")
    assert list(contents(lmdb, "t").values()) == [without(before, *IDS[:2])["t"]] * 4
    assert list(contents(lmdb, "u").values()) == [before["u"]] * 4
    for version in (1, 2, 3, 4):
        snapshot = lmdb.snapshot("m", version)
        assert lmdb.verify("m", version, against=run).problems == {}
        assert snapshot.tensor("t").tolist() == blanked(0)  # Row 1 is also that of unknown ids.
        assert snapshot.lookup("t", IDS[:1], missing="default").vectors.tolist() == VECTORS[1:2].tolist()
    lmdb.erase("m", "u", IDS[:2])
    assert not any(held(lmdb_url, *IDS[:2], VECTORS[0], -VECTORS[0], -VECTORS[1]))


@pytest.mark.parametrize("by_id", [False, True])
def test_tied_tables_lose_the_row_together(lmdb, lmdb_url, tmp_path, by_id):
    source, names = Path(__file__).parents[1] / "corpus/torch_state_dict/model", ("user_emb.weight", "decoder.weight")
    lmdb.export(source, "plain")
    expected = lmdb.snapshot("plain").tensor(names[0])
    row, expected[4] = expected[4].copy(), 0
    lmdb.delete("plain")
    (tmp_path / "ids.txt").write_text("".join(f"user{number}\n" for number in range(len(expected))))
    keys = {names[0]: str(tmp_path / "ids.txt")} if by_id else None
    lmdb.export(source, "m", keys=keys)
    assert held(lmdb_url, row) == [True]
    lmdb.erase("m", names[0], ["user4"] if by_id else [4])
    lmdb.export(source, "m", keys=keys)
    for version in (1, 2):
        assert [lmdb.snapshot("m", version).tensor(name).tolist() for name in names] == [expected.tolist()] * 2
        assert lmdb.verify("m", version, against=source).problems == {}
    assert held(lmdb_url, row) == [False]


def test_an_id_is_never_taken_for_a_row_number(lmdb):
    with lmdb.writer("m") as writer:
        writer.add("t", VECTORS, table=True)
    write(lmdb, list(range(39, -1, -1)), allow_changes=True)
    lmdb.erase("m", "t", [3])  # Version 2 tells whose each row of that very matrix is.
    assert [lmdb.snapshot("m", number).tensor("t").tolist() for number in (1, 2)] == [blanked(36)] * 2


KERAS = [("keras-3-every-option", "model.keras")]
OTHERS = [(path.parent.name, case_of(path.parent.name)["source"]) for path in sorted(CASES.glob("*/model"))]


@pytest.mark.parametrize(("name", "source"), KERAS + OTHERS)
def test_the_key_maps_that_frameworks_save(lmdb, monkeypatch, name, source):
    """They go by short names, and have every kind of fallback."""
    monkeypatch.chdir(CASES / name)
    options = case_of(name).get("options", {})
    lmdb.export(source, "m", **options)
    tables = [table for table in lmdb.snapshot("m").tables.values() if table.matrix]
    for hashed in (table for table in tables if table.keyed_by == "hash"):
        with pytest.raises(ValueError, match="hashes its ids"):
            lmdb.erase("m", hashed.name, [1])
    expected = {t.name: scanned(lmdb.snapshot("m"), t.name) for t in tables if t.keyed_by != "hash"}
    for table in tables:
        if rows := expected.get(table.name):
            lmdb.erase("m", table.short_name or table.name, [rows.popitem()[0]])
    lmdb.export(source, "m", **options)
    for version in (1, 2):
        assert {table: scanned(lmdb.snapshot("m", version), table) for table in expected} == expected
        assert lmdb.verify("m", version, against=source).problems == {}
