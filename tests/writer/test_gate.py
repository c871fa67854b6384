"""What is held back, and what goes live as on any ordinary night."""

import ml_dtypes
import numpy as np
import pytest
from click.testing import CliRunner

import kvexport
from kvexport.cli import main
from kvexport.writer import publish
from tests.support.tables import random_table, write_table

KEYS, ROWS = random_table(20)
MASK = np.triu(np.full((3, 3), -np.inf, np.float32), 1)


def write(store, **changed):
    """A version with each kind of entry, of which any can be given. None leaves one out."""
    options = changed.pop("options", {})
    entries = {"keyed": (KEYS, ROWS), "mapped": (ROWS, KEYS), "emb": ROWS, "bias": ROWS[0], "mask": MASK} | changed
    with store.writer("m", **options) as writer:
        for name, value in entries.items():
            if isinstance(value, np.ndarray):
                writer.add(name, value)
            elif value and np.ndim(value[0]) == 2:
                writer.add(name, value[0])
                writer.add_keys(name, value[1])
            elif value:
                writer.add_rows(name, *value)
    return writer.report


def spoilt(values, number):
    values = values.copy()
    values.flat[1] = number
    return values


CHANGES, NAN, DROP = {"allow_changes": True}, {"allow_nan": True}, {"max_row_drop": 1}
HELD = {
    "a table is gone": ({"keyed": None}, "the table 'keyed' is gone", CHANGES),
    "a matrix is gone": ({"emb": None}, "the table 'emb' is gone", CHANGES),
    "a table is no matrix": ({"emb": ROWS[0]}, "the table 'emb' is gone", CHANGES),
    "ids are forgotten": ({"mapped": ROWS}, "'mapped' is looked up by row numbers, not by ids (--keys", CHANGES),
    "ids come": ({"emb": (ROWS, KEYS)}, "'emb' is looked up by ids, not by row numbers", CHANGES),
    "a plain matrix gets ids": ({"mask": (ROWS[:3, :3], KEYS[:3])}, "'mask' is looked up by ids", CHANGES),
    "keys go": ({"keyed": ROWS}, "'keyed' is looked up by row numbers, not by keys", CHANGES),
    "keys are text": ({"keyed": (KEYS.astype(str), ROWS)}, "'keyed' has string keys, not int64", CHANGES),
    "ids are text": ({"mapped": (ROWS, KEYS.astype(str))}, "'mapped' has string keys, not int64", CHANGES),
    "rows are narrower": ({"keyed": (KEYS, ROWS[:, :2])}, "'keyed' has rows of width 2", CHANGES),
    "values are wider": ({"emb": ROWS.astype(float)}, "'emb' holds float64, not float32", CHANGES),
    "most rows go": ({"keyed": (KEYS[:9], ROWS[:9])}, "'keyed' fell from 20 to 9 rows", DROP),
    "most ids go": ({"mapped": (ROWS[:9], KEYS[:9])}, "'mapped' fell from 20 to 9 rows", DROP),
    "NaN in a table": ({"keyed": (KEYS, spoilt(ROWS, np.nan))}, "'keyed' has NaN in 1 of its 20 rows", NAN),
    "infinity in a table": ({"emb": spoilt(ROWS, np.inf)}, "'emb' has infinity in 1 of its 20 rows", NAN),
    "NaN in a tensor": ({"mask": spoilt(MASK, np.nan)}, "'mask' has NaN", NAN),
    "new infinity in a tensor": ({"bias": spoilt(ROWS[0], -np.inf)}, "'bias' has infinity", NAN),
}
ORDINARY = {
    "nothing changes": {},
    "a new table": {"more": (KEYS, ROWS)},
    "a new mask": {"another mask": MASK},
    "a larger mask": {"mask": np.pad(MASK, 1)},
    "a layer is gone": {"bias": None, "mask": None},
    "more rows": {"emb": np.r_[ROWS, ROWS], "keyed": (np.arange(99), np.resize(ROWS, (99, ROWS.shape[1])))},
    "half of the rows": {"keyed": (KEYS[:10], ROWS[:10])},
    "a new order of ids": {"mapped": (ROWS, KEYS[::-1])},
    "fewer steps": {"options": {"step": 1}},
    "a smaller stored type": {"options": {"dtype": "int8"}},
    "a table that is stored as a tensor": {"options": {"no_table": "emb"}},
    "huge finite values": {"emb": np.full_like(ROWS, 1e30)},
    "a mask with a table's name": {"embed.attn_mask": MASK},
    "a wrapper's prefix": {"emb": None, "_orig_mod.module.emb": ROWS},
}


@pytest.mark.parametrize("case", HELD)
def test_a_version_that_would_break_callers_is_held_until_it_is_allowed(lmdb, case):
    changed, reason, allowing = HELD[case]
    write(lmdb)
    others = (CHANGES | NAN | DROP).items() - allowing.items()
    report = write(lmdb, **changed, options={"label": "canary", **dict(others)})
    (said,) = report.held_back
    assert said.startswith(reason) and f"--{next(iter(allowing)).replace('_', '-')}" in said
    assert (report.live, lmdb.history("m").labels) == (False, {"live": 1})
    assert write(lmdb, **changed, options=allowing).live
    assert lmdb.promote("m", report.version) == 2


@pytest.mark.parametrize("case", ORDINARY)
def test_an_ordinary_night_goes_live(lmdb, case):
    assert write(lmdb, options={"step": 100}).live
    report = write(lmdb, **ORDINARY[case])
    assert (report.live, report.held_back) == (True, [])
    assert lmdb.snapshot("m").lookup("emb", [0]).found.all()


@pytest.mark.parametrize("other", ["emb", "module.emb"])
def test_a_name_without_its_wrapper_must_keep_its_meaning(lmdb, other):
    write(lmdb, emb=None, **{"model.emb": ROWS})
    report = write(lmdb, **{"emb": None, "model.emb": ROWS, other: -ROWS})
    assert report.held_back[0].startswith("the table 'model.emb' no longer answers to 'emb'")
    lmdb.promote("m", report.version)
    assert f"{other!r} is gone" in write(lmdb, emb=None, **{"model.emb": ROWS}).held_back[0]


def test_a_delta_is_held_only_for_the_nan_that_it_adds(lmdb):
    write_table(lmdb, KEYS, spoilt(ROWS, np.nan), allow_nan=True)
    assert write_table(lmdb, KEYS[1:2], ROWS[:1], base="live").live
    assert not write_table(lmdb, KEYS[1:2], spoilt(ROWS[:1], np.nan), base="live").live


def test_a_delta_that_resizes_a_matrix_under_its_ids_is_held(lmdb):
    write(lmdb)
    with lmdb.writer("m", base="live") as writer:
        writer.add("mapped", np.r_[ROWS[:2], ROWS])
    assert "from 20 rows to 22, but keeps its old ids" in writer.report.held_back[0]


def test_every_change_is_named(lmdb):
    write(lmdb)
    assert len(write(lmdb, keyed=None, mapped=ROWS, emb=ROWS[:, :1]).held_back) == 3


@pytest.mark.parametrize("dtype", [np.float16, ml_dtypes.bfloat16, np.float32, np.float64, np.complex64])
@pytest.mark.parametrize("value", [np.nan, -np.inf])
def test_a_delta_that_mends_the_values_of_any_float_type_goes_live(lmdb, dtype, value):
    for base, number, live in ((None, 1, True), ("live", value, False), ("live", 2, True)):
        with lmdb.writer("m", base) as writer:
            writer.add("bias", np.array([1, number], dtype))
            writer.add_rows("t", [1], np.array([[1, number]], dtype))
        assert (writer.report.live, len(writer.report.held_back)) == (live, 2 * (not live))


def test_jobs_copies_and_streams_pass_the_same_gate(store):
    write_table(store, KEYS, ROWS)
    with store.writer("m", job="j", part=0, parts=1) as writer:
        writer.add_rows("other", KEYS, ROWS)
    assert "is gone" in store.commit("m", "j").held_back[0]
    write_table(store, KEYS, ROWS[:, :1], model="narrow")
    assert "width 1" in store.copy("narrow", store, as_model="m").held_back[0]
    with store.stream("m", interval=600) as stream:
        stream.delete_rows("t", KEYS[:15])
        with pytest.raises(kvexport.CheckpointError, match="fell from 20 to 5 rows"):
            stream.flush()
        assert store.snapshot("m").version == 1
        stream.add_rows("t", KEYS[:10], ROWS[:10])
    assert store.snapshot("m").tables["t"].rows == 15


def test_a_version_is_checked_against_what_is_live_when_it_enters(lmdb, monkeypatch):
    admit = publish.Admission

    def overtaken(*fields):
        monkeypatch.setattr(publish, "Admission", admit)
        write_table(lmdb, KEYS, ROWS, name="theirs")
        return admit(*fields)

    monkeypatch.setattr(publish, "Admission", overtaken)
    assert write_table(lmdb, KEYS, ROWS).held_back[0].startswith("the table 'theirs' is gone")


@pytest.mark.parametrize("base", ["staged", "failed", "old"])
def test_a_delta_does_not_publish_its_base(lmdb, base):
    write_table(lmdb, KEYS, ROWS)
    write_table(lmdb, KEYS, -ROWS, **{"staged": {"stage": True}, "failed": {"max_drift": 0.1}, "old": {}}[base])
    live, number = lmdb.history("m").live, 1 if base == "old" else 2
    report = write_table(lmdb, KEYS[:1], ROWS[:1], base=number)
    assert report.held_back[0].startswith(f"it lies over version {number}") and lmdb.history("m").live == live
    staged = write_table(lmdb, KEYS[:1], ROWS[:1], base=number, stage=True, label="canary")
    assert staged.labels == ([] if base == "failed" else ["canary"])
    assert write_table(lmdb, KEYS[:1], ROWS[:1], base=live).live


def test_a_delta_that_adds_a_table_says_so(lmdb):
    write_table(lmdb, KEYS, ROWS, name="user")
    report = write_table(lmdb, KEYS, ROWS, name="users", base="live")
    assert report.live and "adds the table 'users', which its base lacks" in report.warnings[0]


@pytest.mark.parametrize(("step", "live"), [(None, False), (200, False), (300, True)])
def test_an_export_without_a_run_does_not_drop_later_steps(lmdb, step, live):
    write_table(lmdb, KEYS, ROWS, step=100)
    with lmdb.stream("m") as stream:
        stream.add_rows("t", KEYS[:1], -ROWS[:1], step=300)
        stream.add_rows("new", KEYS, ROWS)
    with lmdb.writer("m", step=step) as writer:
        writer.add_rows("t", KEYS, ROWS)
        writer.add_rows("new", KEYS, ROWS)
    assert writer.report.live == live
    if not live:
        assert "--run version-1" in writer.report.held_back[0]
        assert write_table(lmdb, KEYS, ROWS, step=200, run="version-1").live
        assert (lmdb.snapshot("m").lookup("t", KEYS[:1]).vectors == -ROWS[:1]).all()
        assert lmdb.snapshot("m").tables["new"].rows == 20


def test_a_nightly_that_breaks_the_contract_does_not_catch_up(lmdb):
    write(lmdb, options={"run": "r", "step": 1})
    with lmdb.stream("m") as stream:
        stream.add_rows("keyed", KEYS[:1], -ROWS[:1], step=3)
        stream.flush()
        assert not write(lmdb, emb=None, options={"run": "r", "step": 2}).live
        stream.add_rows("keyed", KEYS[:1], 2 * ROWS[:1], step=4)
    assert (lmdb.snapshot("m").lookup("keyed", KEYS[:1]).vectors == 2 * ROWS[:1]).all()
    assert "emb" in lmdb.snapshot("m").tables


@pytest.mark.parametrize("rule", ["keep", "keep_full"])
@pytest.mark.parametrize("unserved", [{"stage": True}, {"max_drift": 0}])
def test_versions_that_never_went_live_do_not_push_out_a_rollback(lmdb, rule, unserved):
    for number, options in enumerate([{}, {}, {}, unserved, unserved, unserved], 1):
        write_table(lmdb, KEYS, number * ROWS, **options, **{rule: 2})
    assert [info.version for info in lmdb.history("m").versions] == [2, 3, 5, 6]
    assert lmdb.rollback("m") == 2


def test_the_command_exits_with_3_and_inspect_tells_of_refusals(lmdb_url, tmp_path):
    def run(*words):
        return CliRunner().invoke(main, [*words, str(tmp_path / "c.npz"), "--store", lmdb_url])

    np.savez(tmp_path / "c.npz", user_emb=ROWS, item_emb=ROWS)
    assert run("export").exit_code == 0
    assert run("export", "--exclude", "item*").exit_code == 3
    assert run("export", "--exclude", "item*", "--allow-changes").exit_code == 0
    assert run("export", "--exclude", "itme*").exit_code == 1
    assert "An export would fail: --exclude 'itme*' matches nothing" in run("inspect", "--exclude", "itme*").output
