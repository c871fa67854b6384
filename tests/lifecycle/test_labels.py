import numpy as np
import pytest

import kvexport
from tests.support.stores import objects
from tests.support.tables import as_dict, random_table, scanned, write_table

KEYS, VECTORS = random_table(100)


@pytest.fixture
def store(store_url):
    with kvexport.open_store(store_url) as opened:
        write_table(opened, KEYS, VECTORS)
        yield opened


def test_stage_then_promote_then_roll_back(store):
    report = write_table(store, KEYS, -VECTORS, stage=True, label="canary", source="run7", step=9)
    assert (report.live, report.held_back, store.history("m").labels) == (False, [], {"live": 1, "canary": 2})
    write_table(store, KEYS, VECTORS)
    assert store.promote("m", "canary") == 2
    assert [store.rollback("m"), store.rollback("m")] == [3, 1]
    with pytest.raises(kvexport.NotFoundError, match="live before this one"):
        store.rollback("m")
    second = store.history("m").versions[1]
    assert (second.source, second.step, second.rows, second.nbytes) == ("run7", 9, 100, 4000)


def test_a_hold_lasts_until_someone_promotes(store):
    write_table(store, KEYS, -VECTORS)
    store.rollback("m", hold=True)
    held = write_table(store, KEYS, VECTORS, base="live")
    assert not held.live and "on hold" in held.held_back[0]
    store.promote("m", 3, label="canary")
    assert not write_table(store, KEYS, VECTORS).live
    store.promote("m", 3)
    assert write_table(store, KEYS, VECTORS).live


WITH_NAN = np.where(np.arange(8) == 3, np.float32("nan"), VECTORS)


@pytest.mark.parametrize(
    ("rows", "vectors", "strict", "lenient", "reason"),
    [
        (100, WITH_NAN, {}, {"allow_nan": True}, "NaN in 100 of its 100 rows"),
        (89, VECTORS, {"max_row_drop": 0.1}, {"max_row_drop": 0.11}, "fell from 100 to 89"),
        (100, VECTORS * np.float32(1.5), {"max_drift": 0.49}, {"max_drift": 0.51}, "drifted by 0.5"),
    ],
)
def test_a_check_keeps_a_version_staged(store, rows, vectors, strict, lenient, reason):
    report = write_table(store, KEYS[:rows], vectors[:rows], label="canary", **strict)
    assert reason in report.held_back[0]
    assert (report.version, report.live, store.history("m").labels) == (2, False, {"live": 1})
    assert write_table(store, KEYS[:rows], vectors[:rows], **lenient).live


def test_a_delta_is_checked_for_nan_and_can_repair_it(store):
    assert not write_table(store, KEYS[:1], WITH_NAN[:1], base="live").live
    assert write_table(store, KEYS[:1], VECTORS[:1], base=2).live


def test_prune_spares_labels_bases_and_exports_in_progress(store, store_url):
    write_table(store, KEYS[:1], -VECTORS[:1], base="live")
    write_table(store, KEYS, VECTORS, stage=True, label="canary")
    write_table(store, KEYS, 2 * VECTORS, stage=True)
    with store.writer("m", base=4, stage=True) as writer:
        writer.add_rows("t", KEYS[:1], VECTORS[:1])
        assert store.prune("m", keep=0) == [1, 4]
    assert scanned(store.snapshot("m")) == as_dict(KEYS, [-VECTORS[0], *VECTORS[1:]])
    assert scanned(store.snapshot("m", 5)) == as_dict(KEYS, [VECTORS[0], *2 * VECTORS[1:]])
    store.unlabel("m", "canary")
    assert write_table(store, KEYS, VECTORS, keep=1).pruned == [2, 3, 5]
    assert objects(store_url) == {"manifest": 1, "segment": 1}


@pytest.mark.parametrize("was_read", [False, True])
def test_a_reader_of_a_pruned_version_gets_right_rows_or_an_error(store, was_read):
    old = store.snapshot("m")
    if was_read:
        old.lookup("t", KEYS)
    write_table(store, KEYS, -VECTORS, keep=1)
    if was_read and not store.remote:
        assert np.array_equal(old.lookup("t", KEYS).vectors, VECTORS)
    else:
        with pytest.raises(kvexport.StoreError):
            old.lookup("t", KEYS)


def test_delete_frees_everything_but_never_gives_a_number_again(store, store_url):
    with pytest.raises(ValueError, match="labelled live"):
        store.delete("m", 1)
    doomed = store.writer("m")
    doomed.add("w", VECTORS)
    assert (store.models(), store.delete("m"), store.models()) == (["m"], [1], [])
    with pytest.raises(kvexport.ConflictError):
        doomed.finish()
    with pytest.raises(kvexport.NotFoundError, match="no model 'm'"):
        store.snapshot("m")
    assert not objects(store_url)
    assert write_table(store, KEYS, VECTORS).version == 2


def test_a_table_with_all_new_keys_has_drifted(store):
    assert "drifted by inf" in write_table(store, KEYS + 1, VECTORS, max_drift=10).held_back[0]
