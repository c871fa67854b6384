"""Exports with --keys, and the commands that follow them."""

import json
import logging
import shutil
from pathlib import Path

import fsspec
import numpy as np
import pytest
from click.testing import CliRunner
from safetensors.numpy import load_file

from kvexport import CheckpointError
from kvexport.cli import main
from kvexport.errors import OptionError
from tests.checkpoints.by_id import CASES
from tests.key_maps.runs import IDS, KEYS, assert_holds, save, vectors_of
from tests.support.stores import quick_on_lmdb

LATER = [3, 50, 907, 8, 64, 2]  # Two ids swap rows, and 8 takes that of 1.
MCH = CASES / "torchrec_mch/model/model.pt"
QUANTISED = CASES / "torchrec_quantised/model/model.pt"
NESTED = CASES / "keras-2.13-nested/model.keras"


def said(*arguments):
    result = CliRunner().invoke(main, list(map(str, arguments)))
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.mark.parametrize("given", ["ids.txt", "one/ids.txt"])
def test_a_delta_takes_the_ids_beside_its_own_checkpoint(store, given):
    store.export(save("one"), "m", keys=dict.fromkeys(KEYS, given))
    report = store.export(save("two", LATER), "m", delta=True)
    assert "two/ids.txt" in report.warnings[0]
    assert_holds(store.snapshot("m"), LATER)
    assert_holds(store.snapshot("m", 1), IDS)
    assert (store.verify("m", against="two").ok, store.verify("m", 1, against="one").ok) == (True, True)
    store.export(save("three", [*LATER, 11]), "m", delta=True, keep=1)
    assert_holds(store.snapshot("m"), [*LATER, 11])


def test_ids_that_lie_elsewhere_are_inherited_from_any_directory(lmdb, monkeypatch):
    save("one")
    Path("day=1").mkdir()
    Path("one/ids.txt").rename("day=1/ids.txt")
    np.savez("one/model.npz", **{"lr=1": vectors_of(IDS)})
    lmdb.export("one", "m", keys={"lr=1": "day=1/ids.txt"})
    monkeypatch.chdir("one")
    assert lmdb.export("model.npz", "m", delta=True).bytes_written == 0
    assert lmdb.snapshot("m").lookup("lr=1", [3]).vectors.tolist() == vectors_of([3]).tolist()


def test_a_table_does_not_fall_back_to_row_numbers_unnoticed(lmdb):
    lmdb.export(save("one"), "m", keys=KEYS)
    by_row = {"by_row": "extra", "keys": {"user": "ids.txt"}}
    for delta in (False, True):
        assert "'extra' is looked up by row numbers" in lmdb.export("one", "m", delta=delta, **by_row).held_back[0]


def test_credentials_are_never_stored_or_shown(lmdb, caplog):
    caplog.set_level(logging.DEBUG, "kvexport")
    url = "memory://ann:hunter2@bucket/ids.txt"
    with fsspec.open(url, "wb") as file:
        file.write((save("one") / "ids.txt").read_bytes())
    report = lmdb.export("one", "m", keys=dict.fromkeys(KEYS, url))
    assert_holds(lmdb.snapshot("m"), IDS)
    with pytest.raises(CheckpointError, match="pass --keys again") as forgotten:
        lmdb.export("one", "m", delta=True)
    with pytest.raises(OptionError, match="GLOB=SOURCE") as misspelt:
        lmdb.export("one", "m", keys=f"{url}?signature=x")
    seen = (
        report,
        lmdb.history("m"),
        lmdb.snapshot("m")._contents.manifest,
        caplog.text,
        forgotten.value,
        misspelt.value,
    )
    assert "hunter2" not in repr(seen)


@pytest.mark.parametrize("dtype", ["float16", "int8", "*=int4"])
def test_a_smaller_dtype_leaves_the_ids_exact(store, dtype):
    store.export(save("one"), "m", keys=KEYS, dtype=dtype)
    store.export(save("two", LATER), "m", delta=True)
    served = store.snapshot("m").lookup("user", LATER).vectors
    assert store.snapshot("m").tables["user"].stored_dtype == dtype.removeprefix("*=")
    assert np.allclose(served, vectors_of(LATER), rtol=0.01, atol=0.1)
    assert store.verify("m", against="two").ok
    store.restore("m", "out.safetensors")
    store.export("out.safetensors", "again")
    assert store.snapshot("again").lookup("user", LATER).vectors.tolist() == served.tolist()


def test_verify_notices_other_ids_and_another_fallback(store):
    store.export(save("one"), "m", keys=KEYS, unknown_row="user=0")
    assert list(store.verify("m", against="one", unknown_row="user=1").problems) == ["user"]
    shutil.copy(save("two", LATER) / "ids.txt", "one")
    problems = store.verify("m", against="one").problems
    assert {name: problem[:11] for name, problem in problems.items()} == dict.fromkeys(KEYS, "its ids are")


def test_diff_and_the_limits_go_by_id(store):
    store.export(save("one"), "m", keys=KEYS)
    assert store.export(save("two", LATER), "m", delta=True, max_drift=0, max_row_drop=0).live
    user = store.diff("m").tables["user"]
    assert (user.added, user.removed, user.changed, user.drift) == (1, 1, 0, 0)
    shutil.copy("one/ids.txt", "two")
    assert "drifted" in store.export("two", "m", delta=True, max_drift=0.01).held_back[0]
    with store.writer("m", base="live", max_row_drop=0.2, allow_changes=True) as writer:
        writer.delete_rows("user", [3, 50])
    assert writer.report.held_back == ["'user' fell from 6 to 4 rows, more than --max-row-drop 0.2"]


def test_a_hashing_layer_drifts_with_its_matrix(lmdb):
    lmdb.export(NESTED, "m")
    with lmdb.writer("m", base="live") as writer:
        writer.add_rows("bucket", ["a"], lmdb.snapshot("m").lookup("bucket", ["a"]).vectors + 1)
    bucket = lmdb.diff("m").tables["bucket"]
    assert (bucket.status, bucket.changed, bucket.added, 0 < bucket.drift < np.inf) == ("changed", 1, 0, True)


@pytest.mark.parametrize("options", [{"keys": KEYS}, {"delta": True}])
def test_watch_waits_for_the_ids_and_reads_them_only_when_they_change(store, options, monkeypatch):
    store.export(save("run/step-1"), "m", keys=KEYS)
    watcher = store.watcher("run", "m", **options)
    assert [*watcher.look(), *watcher.look()] == []
    (save("run/step-2", LATER) / "ids.txt").unlink()
    assert [*watcher.look(), *watcher.look()] == []
    save("run/step-2", LATER)
    assert [report.version for _ in range(3) for report in watcher.look()] == [2]
    assert_holds(store.snapshot("m"), LATER)
    readings = []
    monkeypatch.setattr("kvexport.checkpoints.vocabularies.reading.settled", readings.append)
    assert (list(watcher.look()), readings) == ([], [])


@quick_on_lmdb
def test_workers_write_what_one_process_does(store, monkeypatch):
    monkeypatch.setattr("kvexport.commands.read.PART_BYTES", 1 << 18)
    ids = np.random.default_rng(0).permutation(66_000).tolist()
    store.export(save("one", ids), "m", keys=KEYS, workers=2)
    assert_holds(store.snapshot("m"), ids)
    assert store.verify("m", against="one").ok


def test_bags_are_pooled_by_id(store):
    store.export(save("one"), "m", keys=KEYS, unknown_row="0")
    for missing, first in (("zeros", [3, 1]), ("default", [3, 1, IDS[0]])):
        pooled = store.snapshot("m").lookup("user", [[3, 1, 4], [2]], combiner="sum", missing=missing).vectors
        assert pooled.tolist() == [vectors_of(first).sum(axis=0).tolist(), vectors_of([2])[0].tolist()]


def test_the_lookup_command_takes_ids(store, store_url):
    store.export(save("one"), "m", keys=KEYS)
    assert said("lookup", "m", "user", 3, 0, "--store", store_url) == "3: 3.0 3.25 3.5 3.75\n0: not found\n"


def test_restore_writes_rows_and_shared_ids_once(store):
    store.export(save("one"), "m", keys=KEYS)
    store.restore("m", "back/model.safetensors")
    assert set(load_file("back/model.safetensors")) == {"user", "extra", "ids of user.keys", "ids of user.values"}
    assert store.export("back", "m", delta=True).bytes_written == 0
    assert_holds(store.snapshot("m"), IDS)


def test_restored_ids_outdate_those_that_a_delta_would_inherit(lmdb):
    lmdb.export(save("one"), "m", keys=KEYS)
    with lmdb.writer("m", base="live", allow_changes=True) as writer:
        writer.add("user", vectors_of(LATER))
        writer.add_keys("user", LATER)
    lmdb.restore("m", "out.safetensors")
    assert lmdb.verify("m", against="out.safetensors").problems == {}
    lmdb.export("out.safetensors", "m", delta=True)
    assert_holds(lmdb.snapshot("m"), LATER, ["user"])


def test_a_restored_matrix_is_refused_without_its_ids(lmdb):
    lmdb.export(save("one"), "m", keys=KEYS)
    lmdb.restore("m", "back", format="parquet")
    with pytest.raises(CheckpointError, match="pass the whole directory"):
        lmdb.export("back/user.parquet")


def test_a_restored_map_outdates_torchrecs_buffers(lmdb):
    lmdb.export(MCH, "m")
    [gone, *_], _ = next(lmdb.snapshot("m").scan("user_id"))
    with lmdb.writer("m", base="live") as writer:
        writer.delete_rows("user_id", [gone])
    lmdb.restore("m", "out.safetensors")
    lmdb.export("out.safetensors", "again")
    assert lmdb.snapshot("again").lookup("user_id", [gone]).found.tolist() == [False]


def test_new_ids_for_one_map_leave_those_of_its_twin(lmdb):
    Path("ids.json").write_text('{"x": 5}')
    lmdb.export(NESTED, "recorded")
    lmdb.export(NESTED, "m", keys={"item/wide": "ids.json"})
    assert lmdb.snapshot("m").tables["item/wide"].rows == 1
    assert lmdb.snapshot("m").tables["item/deep"] == lmdb.snapshot("recorded").tables["item/deep"]


def test_what_is_left_out_brings_no_warning(lmdb):
    assert lmdb.export(save("one"), "m", include="user", table="user", keys={"user": "ids.txt"}).warnings == []
    assert lmdb.export(QUANTISED, "q", quantised="t_user=int8:16", exclude="t_item").warnings == []


def test_a_short_name_is_listed_with_the_map_that_took_it(lmdb):
    lmdb.export(MCH, "m")
    snapshot = lmdb.snapshot("m")
    weight = snapshot.tables["user_id"].matrix
    assert snapshot.tables[weight].short_name is None
    assert snapshot.tensor("user_id").tobytes() == snapshot.tensor(weight).tobytes()
    assert "(user_id)" not in said("inspect", MCH)


def test_inspect_shows_what_an_export_would_refuse():
    entries = json.loads(said("inspect", QUANTISED, "--quantised", "t_user=int8:16", "--json"))["entries"]
    assert [entry["short_name"] for entry in entries if entry["refusal"]] == ["t_item"]
    shown = said("inspect", QUANTISED)
    assert (shown.count("refused"), "An export would fail" in shown) == (2, True)
