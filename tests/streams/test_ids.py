"""Streamed rows belong to ids, whatever happens to row numbers."""

import numpy as np
import pytest

import kvexport
from tests.support.stores import objects
from tests.support.streams import export, listed, push, rows, served, streaming
from tests.support.tables import scanned

IDS = ["ann", "bob", "cy", "di"]


def export_ids(store, step, numbers, names=("emb",), size=4, **options):
    """Each row holds the step, and its own number in the last digit."""
    with store.writer("m", run="run7", step=step, **options) as full:
        for name in names:
            full.add(name, rows(*range(step, step + size)))
            full.add_keys(name, list(numbers), list(numbers.values()))
    return full.report


def test_a_new_id_needs_no_row_and_passes_through_all_that_reads_a_version(store, storing, tmp_path):
    export_ids(store, 100, {"ann": 0, "bob": 1}, size=2)
    with streaming(store) as stream:
        stream.add_rows("emb", ["cy", "di", "ann"], rows(1, 2, 3), step=110)
        stream.flush()
        stream.delete_rows("emb", ["di"], step=120)
    assert export_ids(store, 105, {"bob": 0, "ann": 1}, size=2).live
    with store.writer("m", base="live") as delta:
        delta.add_rows("emb", ["cy", "bob"], rows(4, 5))
    live = store.snapshot("m")
    assert (served(store, "emb", IDS), list(live.tables), live.tables["emb"].rows) == ([3, 5, 4, None], ["emb"], 3)
    store.copy("m", store, as_model="copied")
    for format in ("safetensors", "parquet"):
        store.restore("m", tmp_path / format, format=format)
        store.export(tmp_path / format, format)
    for model in ("m", "copied", "safetensors", "parquet"):
        assert store.verify(model).ok and scanned(store.snapshot(model), "emb") == scanned(live, "emb")


def test_a_rolled_back_eviction_does_not_give_its_id_the_newcomers_vector(lmdb, storing):
    export_ids(lmdb, 100, {"ann": 0, "bob": 1})
    with streaming(lmdb) as stream:
        stream.delete_rows("emb", ["bob"], step=110)
        stream.add_keys("emb", ["cy"], [1])
        stream.flush()
        lmdb.rollback("m")
        stream.add_rows("emb", [1], rows(7), step=120, by_row=True)
    lmdb.resume("m")
    assert served(lmdb, "emb", IDS) == [100, 101, 7, None]


@pytest.mark.parametrize("step", [105, 110])
def test_row_numbers_after_an_export_that_renumbers(lmdb, step):
    export_ids(lmdb, 100, {"ann": 0, "bob": 1})
    stream = streaming(lmdb)
    stream.add_rows("emb", [0], rows(1), step=110, by_row=True)
    stream.flush()
    export_ids(lmdb, step, {"ann": 1, "bob": 0})
    stream.add_rows("emb", [1], rows(2), step=120, by_row=True)
    if step < 110:  # The trainer went on with its numbers after that checkpoint.
        stream.close()
        assert served(lmdb, "emb", IDS[:2]) == [1, 2]
    else:
        with pytest.raises(kvexport.CheckpointError, match="two meanings"):
            stream.close()
        assert served(lmdb, "emb", IDS[:2]) == [111, 110]


def test_tables_grow(lmdb, storing):
    export_ids(lmdb, 100, {"ann": 0})
    with streaming(lmdb) as stream:
        stream.add_keys("emb", ["bob"], [5], step=110)
        stream.add_rows("emb", [5], rows(1), by_row=True)
        stream.add("plain", rows(1, 1))
        stream.flush()
        export_ids(lmdb, 105, {"ann": 0, "cy": 7}, size=8)
        stream.add_rows("emb", [5, 7], rows(2, 3), step=120, by_row=True)
        stream.add("plain", rows(1, 1, 1))
        stream.add_rows("plain", [2], rows(4))
    assert served(lmdb, "emb", IDS) + served(lmdb, "plain", [1, 2]) == [105, 2, 3, None, 1, 4]


def test_shared_ids_stay_shared_and_an_erasure_parts_them(lmdb, tmp_path):
    np.savez(tmp_path / "m.npz", t=rows(1, 2), u=rows(3, 4), ids=np.array(IDS[:2]))
    lmdb.export(tmp_path / "m.npz", "m", keys={"[tu]": "ids"}, run="run7", step=0)
    with streaming(lmdb) as stream:
        stream.delete_rows("t", ["bob"], step=1)
        stream.add_keys("t", ["cy"], [1])
        stream.add_rows("t", [1], rows(5), by_row=True)
        stream.flush()
        assert served(lmdb, "t", IDS) + served(lmdb, "u", IDS) == [1, None, 5, None, 3, None, None, None]
        stream.add_rows("u", [1], rows(6), by_row=True)
    lmdb.erase("m", "t", ["ann", "bob"])
    assert served(lmdb, "t", IDS) + served(lmdb, "u", IDS) == [None, None, 5, None, 3, None, 6, None]
    assert all(lmdb.verify("m", version).ok for version in listed(lmdb))


def test_an_erased_row_is_not_refilled_after_an_export_that_renumbers(lmdb):
    export_ids(lmdb, 100, {"ann": 0, "bob": 1})
    lmdb.erase("m", "emb", ["bob"])
    with streaming(lmdb) as stream:
        stream.add_rows("emb", [0], rows(1), step=120, by_row=True)
        stream.flush()
        assert export_ids(lmdb, 110, {"ann": 2, "bob": 0}).live
        stream.add_rows("emb", [0, 1], rows(2, -7), step=130, by_row=True)
    assert served(lmdb, "emb", ["ann", "bob"]) == [2, None]
    assert -7 not in lmdb.snapshot("m").tensor("emb")


def test_later_steps_reach_a_table_whose_name_gained_a_wrapper(lmdb):
    export_ids(lmdb, 100, {"ann": 0, "bob": 1})
    with streaming(lmdb) as stream:
        stream.add_rows("emb", [1], rows(1), step=120, by_row=True)
        stream.flush()
        assert export_ids(lmdb, 110, {"ann": 1, "bob": 0}, ["_orig_mod.emb"]).live
        stream.add_rows("emb", [1], rows(3), step=130, by_row=True)
        stream.add_rows("emb", ["cy"], rows(2), step=130)
    assert (list(lmdb.snapshot("m").tables), served(lmdb, "emb", IDS)) == (["_orig_mod.emb"], [111, 3, 2, None])


def test_a_rollback_holds_and_ends_no_stream_whatever_it_takes_away(lmdb):
    export(lmdb)
    with streaming(lmdb) as stream:
        stream.add_rows("new", [1], rows(1), step=110)
        stream.add("matrix", rows(*range(8)))
        stream.flush()
        lmdb.rollback("m")
        for step in (120, 130):
            stream.delete_rows("new", [1], step=step)
            stream.add_rows("matrix", [0, 7], rows(2, 2))
            assert stream.flush() == 1
    export(lmdb, step=130, run="run8")
    export(lmdb, step=140, run="run8")
    back = lmdb.rollback("m")
    with streaming(lmdb, "run8") as stream:  # Nothing of this run was streamed yet.
        assert push(stream, 1, 1, 150) == back


def test_a_restart_holds_back_an_export_of_abandoned_steps(lmdb):
    export(lmdb)
    with streaming(lmdb) as stream:
        push(stream, 1, 666, 200)
        with streaming(lmdb) as lagging_rank:
            push(lagging_rank, 2, 666, 190)
    with lmdb.writer("m", run="run7", step=180) as abandoned, streaming(lmdb) as stream:
        abandoned.add_rows("user", range(20), rows(*[666] * 20))
        with pytest.raises(kvexport.ConflictError, match="resync=True"):
            push(stream, 3, 3, 101)
        with stream.restart():
            stream.add_rows("user", [1, 2], rows(0, 0))
        stream.flush()
        push(stream, 3, 3, 101)
    assert "has restarted" in " ".join(abandoned.report.held_back)
    assert served(lmdb, "user", [1, 2, 3]) == [0, 0, 3]
    assert export(lmdb, 50, step=100).live and served(lmdb, "user", [1, 2, 3]) == [50, 50, 3]


def test_no_retention_removes_a_nightly_that_is_behind(lmdb, monkeypatch):
    export(lmdb)
    catch_up = kvexport.streams.catch_up.catch_up
    with streaming(lmdb, keep_full=0) as stream:
        push(stream, 1, 1, 200)
        monkeypatch.setattr("kvexport.streams.catch_up.catch_up", lambda *a: (push(stream, 2, 2), catch_up(*a))[1])
        assert export(lmdb, 50, step=150).live
    assert served(lmdb, "user", [0, 1, 2]) == [50, 1, 2]


def test_a_small_commit_stores_little_however_many_tables_there_are(lmdb):
    with streaming(lmdb) as stream:
        for table in range(260):
            stream.add_rows(f"table{table}", [1], rows(1), step=1)
        stream.flush()
        shelf = lmdb._model("m").shelf
        before = set(shelf.names())
        stream.add_rows("table0", [1], rows(2))
    assert sum(len(shelf.get(name)) for name in set(shelf.names()) - before) < 4096
    lmdb.prune("m", keep=1, keep_full=0)
    assert (listed(lmdb), objects(lmdb.location)["manifest"]) == ([2], 2)
    assert served(lmdb, "table0", [1]) + served(lmdb, "table259", [1]) == [2, 1]


def test_a_name_with_two_meanings_makes_no_new_table(lmdb):
    export_ids(lmdb, 100, {"ann": 0}, ["module.emb", "model.emb"])
    with streaming(lmdb) as stream:
        for target in (stream, delta := lmdb.writer("m", base="live")):
            with pytest.raises(kvexport.CheckpointError, match="could mean"):
                target.add_rows("emb", ["ann"], rows(1))
        delta.abort()


def test_a_copy_of_a_version_that_is_held_back_is_held_back(lmdb):
    export_ids(lmdb, 100, {"ann": 0})
    held = export_ids(lmdb, 110, {"ann": 0}, ["other"]).version
    assert not lmdb.copy("m", lmdb, held, as_model="copied").live
    lmdb.promote("m", held)
    assert lmdb.copy("m", lmdb, held, as_model="copied").live


def test_an_export_is_held_while_a_restarted_trainer_has_given_no_step(lmdb):
    export(lmdb)
    with streaming(lmdb) as stream:
        with stream.restart():
            stream.add_rows("user", [1], rows(7))
        stream.flush()
        assert not export(lmdb, 666, step=105).live
        push(stream, 2, 8, 201)
    assert served(lmdb, "user", [1, 2]) == [7, 8]


def test_a_restart_may_drop_all_the_ids_that_were_streamed(lmdb):
    export_ids(lmdb, 100, {"ann": 0})
    with streaming(lmdb) as stream:
        stream.add_rows("emb", IDS, rows(1, 1, 1, 1), step=110)
        stream.flush()
        with stream.restart():
            stream.delete_rows("emb", IDS[1:])
    assert served(lmdb, "emb", IDS) == [1, None, None, None]


@pytest.fixture
def crashed(lmdb):
    """Its trainer goes on from the checkpoint of step 110, so versions 3 and 4 are of abandoned steps."""
    export(lmdb)
    with streaming(lmdb) as stream:
        for key, value, step in ((1, 1, 110), (2, 666, 120), (3, 666, 130)):
            push(stream, key, value, step)
    with streaming(lmdb) as stream:
        yield stream


def restart(stream, *keys):
    with stream.restart():
        stream.add_rows("user", keys, rows(*[0] * len(keys)))


@pytest.mark.parametrize("resumes_first", [False, True])
@pytest.mark.parametrize("rollbacks", [1, 2, 3])
def test_a_rollback_before_a_restarted_trainers_first_step_brings_nothing_back(lmdb, crashed, rollbacks, resumes_first):
    restart(crashed, 2, 3)
    assert [lmdb.rollback("m") for _ in range(rollbacks)] == [4, 3, 2][:rollbacks]
    if resumes_first:
        lmdb.resume("m")
    push(crashed, 4, 4, 111)
    lmdb.resume("m")
    assert served(lmdb, "user", [1, 2, 3, 4]) == [1, 0, 0, 4]
    assert lmdb.rollback("m", to_step=125) == 6
    assert lmdb.rollback("m", to_full=True) == 1


def test_a_restart_during_a_pause_leaves_no_way_back_to_abandoned_steps(lmdb, crashed):
    lmdb.rollback("m")
    restart(crashed, 2)
    push(crashed, 4, 4, 111)
    lmdb.resume("m")
    assert lmdb.rollback("m") == 2


def test_a_second_restart_abandons_the_first(lmdb, crashed):
    restart(crashed, 3)
    restart(crashed, 2)
    push(crashed, 4, 4, 111)
    assert [lmdb.rollback("m"), lmdb.rollback("m")] == [6, 2]


def test_no_rollback_goes_to_a_nightly_of_abandoned_steps(lmdb, crashed):
    export(lmdb, 666, step=130)
    restart(crashed, *range(20))
    push(crashed, 4, 4, 111)
    assert lmdb.rollback("m", to_full=True) == 1


@pytest.mark.parametrize("with_delta", [False, True])
@pytest.mark.parametrize("has_stepped", [False, True])
def test_a_stream_never_goes_on_over_abandoned_steps_that_were_promoted(lmdb, crashed, has_stepped, with_delta):
    restart(crashed, 2, 3)
    if has_stepped:
        push(crashed, 4, 4, 111)
    lmdb.promote("m", 4)
    if with_delta:
        with lmdb.writer("m", base="live") as delta:
            delta.add_rows("user", [9], rows(9))
    with pytest.raises(kvexport.ConflictError, match="resync=True"), crashed:
        push(crashed, 5, 5, 112)
    with streaming(lmdb) as stream:
        restart(stream, 2, 3)
        push(stream, 5, 5, 111)
    assert served(lmdb, "user", [2, 3, 5]) == [0, 0, 5]


def test_a_restart_never_lies_over_another_version_than_it_was_compared_with(lmdb, crashed):
    with pytest.raises(kvexport.ConflictError, match="during the restart"), crashed, crashed.restart():
        lmdb.rollback("m")
    assert listed(lmdb) == [1, 2, 3, 4]
