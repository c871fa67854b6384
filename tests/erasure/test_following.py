"""An erasure follows the person to other names and other places, or says that it cannot."""

from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import kvexport
from tests.checkpoints.by_id import CASES
from tests.erasure.traces import held
from tests.support.tables import random_table, scanned, write_table

KEYS, VECTORS = random_table(8)
IDS = [f"{key:x}@example.org" for key in KEYS]


def write(store, *names, **options):
    with store.writer("m", allow_changes=True, **options) as writer:
        for name in names:
            writer.add_rows(name, KEYS, VECTORS)


def has_first(store, table, version=None):
    return store.snapshot("m", version).lookup(table, KEYS[:1]).found[0]


@pytest.mark.parametrize(
    "names", [("users", "module.users", "_orig_mod.users"), ("users_day9", "users_day10", "users_day11")]
)
def test_a_table_is_followed_to_its_earlier_and_later_names(lmdb, names):
    write(lmdb, names[0], "items_day9")
    write(lmdb, names[1], "items_day10")
    assert lmdb.erase("m", names[1], [KEYS[0], 5]).found == {names[1]: 1}
    write(lmdb, names[2], "items_day11")
    assert [has_first(lmdb, name, number) for number, name in enumerate(names, 1)] == [False] * 3
    assert has_first(lmdb, "items_day11") and lmdb.is_erased("m", names[2], KEYS[:2]).tolist() == [True, False]
    assert lmdb.lift("m", names[2], KEYS[:1]) == 1


@pytest.mark.parametrize(("old", "new"), [("user", "person"), ("table1", "table3")])
def test_a_name_that_may_be_the_tables_is_not_guessed_at(lmdb, old, new):
    write(lmdb, old, "table2")
    lmdb.erase("m", old, KEYS[:1])
    with pytest.raises(kvexport.CheckpointError, match=f"--rename {new}={old}"):
        write(lmdb, new, "table2")
    write(lmdb, "table2")
    assert has_first(lmdb, "table2")


def test_erase_fails_while_a_kept_version_may_have_the_row(lmdb, lmdb_url):
    write(lmdb, "person")
    write(lmdb, "user")
    with pytest.raises(kvexport.ConflictError, match=r"version 1 .* 'person'"):
        lmdb.erase("m", "user", KEYS[:1])
    assert not lmdb.erased("m")[0].finished and not has_first(lmdb, "user")
    lmdb.erase("m", ["user", "person"], KEYS[:1])
    assert all(table.finished for table in lmdb.erased("m")) and held(lmdb_url, VECTORS[0]) == [False]


def test_ids_and_row_numbers_are_not_taken_for_each_other(lmdb, tmp_path):
    np.savez(source := tmp_path / "m.npz", emb=VECTORS)
    lmdb.export(source, "m", keys={"emb": IDS})
    lmdb.erase("m", "emb", IDS[:1])
    with pytest.raises(kvexport.CheckpointError, match="--keys"):
        lmdb.export(source, "m", allow_changes=True)
    lmdb.export(source, "numbered")
    lmdb.erase("numbered", "emb", [1])
    with pytest.raises(kvexport.CheckpointError, match="by their ids"):
        lmdb.export(source, "numbered", keys={"emb": IDS}, allow_changes=True)


@pytest.mark.parametrize("ids", [IDS, KEYS], ids=["strings", "integers"])
def test_the_tensor_that_the_ids_came_from_loses_them(lmdb, lmdb_url, tmp_path, ids):
    np.savez(source := tmp_path / "m.npz", emb=VECTORS, user_ids=np.array(ids))
    lmdb.export(source, "m", keys={"emb": "user_ids"})
    with lmdb.stream("m") as stream:
        stream.add("user_ids", np.array(ids)[::-1], step=1)
        stream.flush()
        lmdb.erase("m", "emb", ids[:1])
        stream.add("user_ids", np.array(ids))
    lmdb.export(source, "m", keys={"emb": "user_ids"}, run="next")
    assert held(lmdb_url, ids[0], ids[1]) == [False, True]
    assert lmdb.verify("m", against=source).problems == {} and all(lmdb.verify("m", n).ok for n in (1, 2, 3))


def test_a_tensor_of_floats_loses_its_ids_too(lmdb, tmp_path):
    np.savez(source := tmp_path / "m.npz", emb=VECTORS[:2], user_ids=np.float64([5, 7]))
    lmdb.export(source, "m", keys={"emb": "user_ids"})
    lmdb.erase("m", "emb", [7])
    lmdb.export(source, "m", keys={"emb": "user_ids"})
    assert [lmdb.snapshot("m", version).tensor("user_ids").tolist() for version in (1, 2)] == [[5, -1]] * 2


@pytest.mark.parametrize("case", ["torchrec_mch_sharded", "torchrec_mpzch"])
def test_torchrecs_buffers_lose_them(lmdb, case):
    def listing():
        live = lmdb.snapshot("m")
        buffers = [name for name in live.tensors if name.endswith(("_raw_ids", "_identities"))]
        return sum(key in live.tensor(name) for name in buffers)

    lmdb.export(CASES / case / "model", "m")
    table = next(iter(lmdb.snapshot("m").key_maps()))
    key = max(scanned(lmdb.snapshot("m"), table))
    before = listing()
    lmdb.erase("m", table, [key])
    assert listing() == before - 1
    lmdb.export(CASES / case / "model", "m")
    assert listing() == before - 1


def test_a_blank_row_is_never_found_until_it_is_written(lmdb, tmp_path):
    with lmdb.writer("m") as writer:
        writer.add("t", VECTORS, table=True)
    lmdb.erase("m", "t", [2, 3])
    lmdb.copy("m", lmdb, as_model="copied")
    lmdb.restore("m", tmp_path / "out.safetensors")
    lmdb.export(tmp_path / "out.safetensors", "restored")
    lmdb.lift_all("m")
    for model in ("m", "copied", "restored"):
        write_table(lmdb, [3], 0 * VECTORS[:1], model, base="live")
        assert lmdb.snapshot(model).lookup("t", [1, 2, 3]).found.tolist() == [True, False, True]


def test_an_erased_ids_row_takes_no_write_by_number_until_another_id_has_it(lmdb, lmdb_url):
    with lmdb.writer("m") as writer:
        writer.add("t", VECTORS)
        writer.add_keys("t", IDS)
    lmdb.erase("m", "t", IDS[:1])
    with lmdb.stream("m") as stream:
        stream.add("t", -VECTORS)
        stream.flush()
        assert held(lmdb_url, -VECTORS[0], -VECTORS[1]) == [False, True]
        stream.add_keys("t", ["heir"], [0])
        stream.add_rows("t", [0], VECTORS[7:], by_row=True)
    assert lmdb.snapshot("m").lookup("t", ["heir"], missing="error").vectors.tolist() == VECTORS[7:].tolist()


def test_a_label_moves_while_its_version_is_rewritten(lmdb, monkeypatch):
    write(lmdb, "t")
    check_present, erasures = kvexport.versions.labels.check_present, [KEYS[:1]]

    def after_an_erasure(*arguments):
        with ThreadPoolExecutor(1) as thread:
            while erasures:
                thread.submit(lmdb.erase, "m", "t", erasures.pop()).result()
        check_present(*arguments)

    monkeypatch.setattr("kvexport.versions.labels.check_present", after_an_erasure)
    assert lmdb.promote("m", 1, "good") == 1


@pytest.mark.parametrize("erased", [["users_day1"], ["users_day0", "users_day1"]])
def test_a_new_table_that_is_named_like_the_erased_ones_is_refused(lmdb, erased):
    write(lmdb, *erased, "items")
    lmdb.erase("m", erased, KEYS[:1])
    with pytest.raises(kvexport.CheckpointError, match=r"'users_day2' is new and named like it"):
        write(lmdb, *erased, "users_day2", "items")
    write(lmdb, *erased, "items", "items2", "shops")
    lmdb.lift_all("m")
    write(lmdb, *erased, "users_day2")
    lmdb.erase("m", erased, KEYS[:1])
    write(lmdb, *erased, "users_day2")
    assert has_first(lmdb, "users_day2")


def test_numbered_tables_gain_another(lmdb):
    write(lmdb, "table1", "table2")
    lmdb.erase("m", "table1", KEYS[:1])
    write(lmdb, "table1", "table2", "table3")
    assert [has_first(lmdb, f"table{number}") for number in (1, 2, 3)] == [False, True, True]


@pytest.mark.parametrize("erases_first", [True, False])
def test_a_row_stays_blank_when_the_trainer_drops_only_its_id(lmdb, lmdb_url, tmp_path, erases_first):
    def export(night, ids, name="emb"):
        np.savez(tmp_path / f"{night}.npz", **{name: VECTORS * night})
        lmdb.export(tmp_path / f"{night}.npz", "m", keys={name: ids})

    others = {one: row for row, one in enumerate(IDS[:-1]) if row}  # The last row is spare.
    export(1, others | {IDS[0]: 0})
    if erases_first:
        lmdb.erase("m", "emb", IDS[:1])
    export(2, others)
    if not erases_first:
        lmdb.erase("m", "emb", IDS[:1])
    export(3, others, "_orig_mod.emb")
    export(4, others | {"heir": 0})
    assert held(lmdb_url, *(VECTORS[0] * night for night in (1, 2, 3, 4))) == [False, False, False, True]
    for night in (2, 3, 4):
        assert lmdb.snapshot("m", night).lookup("emb", [0, 7], by_row=True).found.tolist() == [night == 4, True]
    assert lmdb.verify("m", 3, against=tmp_path / "3.npz", keys={"_orig_mod.emb": others}).problems == {}


@pytest.mark.parametrize("erases_first", [True, False])
@pytest.mark.parametrize("ids", [IDS, KEYS.tolist()], ids=["strings", "integers"])
def test_a_tensor_that_once_gave_the_ids_goes_on_losing_them(lmdb, lmdb_url, tmp_path, ids, erases_first):
    np.savez(first := tmp_path / "1.npz", emb=VECTORS[:7], user_ids=np.array(ids[:7]))
    np.savez(later := tmp_path / "2.npz", emb=VECTORS, user_ids=np.array(ids[:7]))
    lmdb.export(first, "m", keys={"emb": "user_ids"})
    if not erases_first:
        lmdb.export(later, "m", keys={"emb": ids})
    lmdb.erase("m", "emb", ids[:1])
    for _ in range(2):
        lmdb.export(later, "m", keys={"emb": ids})
    assert held(lmdb_url, ids[0], ids[1]) == [False, True]


@pytest.mark.parametrize("rows", [[2, 3], list(range(8))])
def test_a_scan_leaves_out_a_blank_row(lmdb, tmp_path, rows):
    with lmdb.writer("m") as writer:
        writer.add("t", VECTORS, table=True)
    hiding = lmdb.snapshot("m")
    lmdb.erase("m", "t", rows)
    kept = [row for row in range(8) if row not in rows]
    assert sorted(scanned(hiding, "t")) == kept
    lmdb.restore("m", tmp_path / "out", format="parquet")
    lmdb.export(tmp_path / "out", "restored")
    lmdb.lift_all("m")
    assert [sorted(scanned(lmdb.snapshot(model), "t")) for model in ("m", "restored")] == [kept] * 2
