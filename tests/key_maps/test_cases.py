"""Checkpoints with known answers by raw id, through a store and all that can be done with a version."""

import pytest

import kvexport
from tests.checkpoints.by_id import CASES, assert_served, case_of
from tests.support.stores import quick_on_lmdb

KERAS = [(path.parent.name, saved) for path in sorted(CASES.glob("*/saved")) for saved in ("model.keras", "saved")]
OTHERS = [(path.parent.name, case_of(path.parent.name)["source"]) for path in sorted(CASES.glob("*/model"))]
every_case = pytest.mark.parametrize(("name", "source"), KERAS + OTHERS)


@pytest.fixture
def case(name, monkeypatch):
    monkeypatch.chdir(CASES / name)
    return {"options": {}, "warned": [], **case_of(name)}


@quick_on_lmdb
@every_case
def test_answers_are_the_models(store, case, source):
    warnings = store.export(source, "m", **case["options"]).warnings
    assert len(warnings) == len(case["warned"])
    assert [layer for layer in case["warned"] if not any(layer in warning for warning in warnings)] == []
    assert_served(store.snapshot("m"), case)


@every_case
def test_they_outlast_a_delta_a_copy_and_the_memory_tier(lmdb, redis_url, case, source):
    lmdb.export(source, "m", **case["options"])
    assert lmdb.export(source, "m", delta=True).bytes_written == 0
    assert lmdb.verify("m", against=source).problems == {}
    with kvexport.open_store(redis_url, cache_mb=16) as other:
        lmdb.copy("m", other)
        assert other.snapshot("m").preload(wait=30)
        assert_served(other.snapshot("m"), case)


@every_case
@pytest.mark.parametrize("out", ["out.safetensors", "out.parquet"])
def test_a_restored_version_gives_the_same_answers(lmdb, tmp_path, case, source, out):
    before = lmdb.export(source, "m", **case["options"])
    lmdb.restore("m", tmp_path / out)
    after = lmdb.export(tmp_path / out, "again")
    assert_served(lmdb.snapshot("again"), case)
    assert (after.keyed_by, after.rows, after.tensors) == (before.keyed_by, before.rows, before.tensors)
    assert lmdb.verify("again", against=tmp_path / out).problems == {}
