"""Many writers, one version."""

from concurrent.futures import ProcessPoolExecutor
from multiprocessing import get_context

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from tests.support.stores import objects
from tests.support.tables import as_dict, random_table, scanned, write_table

KEYS, VECTORS = random_table(900)


def write_rank(url, rank, sign=1, **options):
    with kvexport.open_store(url) as store, store.writer("m", job="step-5", part=rank, parts=3, **options) as writer:
        writer.add_rows("t", KEYS[rank::3], sign * VECTORS[rank::3])
        writer.add_slice("w", VECTORS.shape, (300 * rank, 0), VECTORS[300 * rank : 300 * rank + 300])


@pytest.mark.parametrize("backend", ["lmdb", "rocksdb", "redis", "cluster"])
@pytest.mark.heavy
def test_ranks_in_their_own_processes_make_one_version(request, backend):
    url = request.getfixturevalue(f"{backend}_url")
    with ProcessPoolExecutor(3, get_context("spawn")) as pool:
        list(pool.map(write_rank, [url] * 3, range(3)))
    with kvexport.open_store(url) as store:
        assert store.models() == []
        report = store.commit("m", "step-5", step=5)
        assert (report.version, report.live, store.history("m").versions[0].step) == (1, True, 5)
        assert scanned(store.snapshot("m")) == as_dict(KEYS, VECTORS)
        assert_array_equal(store.snapshot("m").tensor("w"), VECTORS)
    assert objects(url) == {"manifest": 1, "segment": 1}


def test_a_missing_part_is_named_and_a_retried_one_counts_once(store_url):
    write_rank(store_url, 0, sign=-1)
    write_rank(store_url, 2)
    with kvexport.open_store(store_url) as store:
        with pytest.raises(kvexport.CheckpointError, match=r"lacks 1 of its 3 parts: part 1\."):
            store.commit("m", "step-5")
        store.prune("m", keep=1)
        write_rank(store_url, 1)
        write_rank(store_url, 0)
        late = store.writer("m", job="step-5", part=1, parts=3)
        late.add_rows("t", KEYS, -VECTORS)
        store.commit("m", "step-5")
        with pytest.raises(kvexport.ConflictError):
            late.finish()
        with pytest.raises(kvexport.NotFoundError, match="no open job"):
            store.commit("m", "step-5")
        assert scanned(store.snapshot("m")) == as_dict(KEYS, VECTORS)


def test_a_key_in_two_parts_is_seen(store_url):
    with kvexport.open_store(store_url) as store:
        for part in (1, 0):
            write_table(store, [7], np.float32([part]), job="j", part=part, parts=2)
        with pytest.raises(kvexport.CheckpointError, match="key 7"):
            store.commit("m", "j")
        store.commit("m", "j", on_duplicate="last")
        assert store.snapshot("m").lookup("t", [7]).vectors.tolist() == [[1]]


def test_a_job_can_be_a_delta_with_a_shared_scratch_directory(redis_url, tmp_path):
    with kvexport.open_store(redis_url) as store:
        write_table(store, KEYS, VECTORS)
        for part in range(2):
            write_table(
                store,
                KEYS[[part]],
                -VECTORS[[part]],
                base="live",
                job="j",
                part=part,
                parts=2,
                scratch_dir=str(tmp_path),
            )
        assert "spool" not in objects(redis_url)
        assert store.commit("m", "j").rows_written == 2
        assert scanned(store.snapshot("m")) == as_dict(KEYS, [*-VECTORS[:2], *VECTORS[2:]])
    assert not list(tmp_path.iterdir())


def test_writers_must_agree_and_a_job_can_be_discarded(lmdb_url):
    write_rank(lmdb_url, 0)
    store = kvexport.open_store(lmdb_url)
    with pytest.raises(kvexport.ConflictError, match="begun with 3 parts"):
        store.writer("m", job="step-5", part=0, parts=4)
    with pytest.raises(ValueError, match="to the job's commit"):
        write_rank(lmdb_url, 1, dtype="int8")
    store.discard("m", "step-5")
    assert not objects(lmdb_url)


def test_a_rank_without_rows_has_no_say_in_the_key_type(lmdb_url):
    store = kvexport.open_store(lmdb_url)
    for part, keys in enumerate([[], ["a"], []]):
        write_table(store, keys, VECTORS[: len(keys)], job="j", part=part, parts=3)
    store.commit("m", "j")
    assert scanned(store.snapshot("m")) == as_dict([b"a"], VECTORS[:1])
