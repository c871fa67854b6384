"""Erasing from versions that a stream made, and while it makes more."""

import numpy as np
import pytest
from click.testing import CliRunner

import kvexport
from kvexport.cli import main
from tests.erasure.traces import contents, held, without
from tests.support.stores import objects
from tests.support.tables import as_dict, checkpoint, random_table, scanned, write_table

KEYS, VECTORS = random_table(40)
TEXTS = [f"{key:x}@example.org" for key in KEYS]


def write_base(store, keys=KEYS, **options):
    with store.writer("m", run="r", step=0, **options) as writer:
        writer.add_rows("t", keys, VECTORS)


@pytest.mark.parametrize("keys", [KEYS, TEXTS], ids=["integers", "strings"])
def test_batches_and_steps_lose_the_keys(store, store_url, keys):
    write_base(store, keys)
    with store.stream("m", run="r", interval=600) as stream:
        for step in range(1, 5):
            stream.add_rows("t", keys[step - 1 : step + 4], VECTORS[step - 1 : step + 4] + step, step=step)
            if step == 3:
                stream.delete_rows("t", keys[:1], step=step)
            stream.flush()
        before, batches = contents(store), objects(store_url)["batch"]
        traces = [*keys[:2], *VECTORS[:2], *(VECTORS[:2] + 1), VECTORS[1] + 2]
        assert all(held(store_url, *traces))

        assert store.erase("m", "t", keys[:2]).exports_in_progress == 0

        assert contents(store) == without(before, *keys[:2])
        assert objects(store_url)["batch"] == batches  # The versions still share them.
        assert not any(held(store_url, *traces))
        stream.add_rows("t", keys[:3], -VECTORS[:3], step=5)
        stream.delete_rows("t", keys[1:2], step=5)
    assert store.snapshot("m").lookup("t", keys[:3]).found.tolist() == [False, False, True]
    assert store.verify("m").ok
    assert not any(held(store_url, *traces, -VECTORS[0]))


def test_a_stream_goes_on_during_the_rewrite_and_under_the_next_export(lmdb, lmdb_url, tmp_path):
    write_base(lmdb)
    with lmdb.stream("m", run="r", interval=600) as stream:
        steps = [3, 2, 1]

        def commit(*_):
            if steps:
                stream.add_rows("t", KEYS[:2], VECTORS[:2] + steps[-1], step=steps.pop())
                stream.flush()

        commit()
        lmdb.erase("m", "t", KEYS[:1], progress=commit)
        assert not steps
        assert not any(KEYS[0] in rows for rows in contents(lmdb).values())
        lmdb.export(checkpoint(tmp_path, {"t": (KEYS, -VECTORS)}), "m", run="r", step=0)
    assert scanned(lmdb.snapshot("m")) == as_dict(KEYS[1:], [VECTORS[1] + 3, *-VECTORS[2:]])
    assert not any(held(lmdb_url, KEYS[0], -VECTORS[0], *(VECTORS[0] + step for step in range(4))))


@pytest.mark.parametrize("ids", [None, TEXTS], ids=["by row", "by id"])
def test_a_streamed_matrix(lmdb, lmdb_url, ids):
    with lmdb.writer("m", run="r", step=0) as writer:
        writer.add("t", VECTORS, table=True)
        if ids:
            writer.add_keys("t", ids)
    keys = (ids or range(40))[:2]
    with lmdb.stream("m", run="r", interval=600) as stream:
        stream.add_rows("t", list(keys), VECTORS[:2] + 1, step=1)
        stream.flush()
        lmdb.erase("m", "t", list(keys[:1]))
        stream.add_rows("t", list(keys), VECTORS[:2] + 2, step=2)
    for step in range(3):
        snapshot = lmdb.snapshot("m", step + 1)
        assert lmdb.verify("m", step + 1).ok
        assert snapshot.lookup("t", list(keys)).found.tolist() == [False, True]
        assert np.array_equal(snapshot.tensor("t"), [np.zeros(8), VECTORS[1] + step, *VECTORS[2:]])
    assert not any(held(lmdb_url, TEXTS[0], *(VECTORS[0] + step for step in range(3))))


@pytest.mark.parametrize("pruned", [False, True])
def test_a_batch_loses_the_keys_of_a_table_that_has_left_the_log(lmdb, lmdb_url, pruned):
    write_base(lmdb)
    with lmdb.stream("m", run="r", interval=600) as stream:
        stream.add_rows("t", KEYS[:1], -VECTORS[:1], step=1)
        stream.add_rows("u", [1], VECTORS[-1:], step=1)
    write_table(lmdb, KEYS[1:], 2 * VECTORS[1:], base="live")  # So many rows that the table is written whole.
    if pruned:
        lmdb.delete("m", 2)
    before = contents(lmdb)
    lmdb.erase("m", "t", KEYS[:1])
    assert contents(lmdb) == without(before, KEYS[0])
    assert not any(held(lmdb_url, KEYS[0], -VECTORS[0]))


def test_a_mirror_hides_the_keys_and_then_loses_their_bytes(lmdb, lmdb_url, tmp_path):
    def mirror(*_):
        assert CliRunner().invoke(main, ["mirror", lmdb_url, url]).exit_code == 0
        with kvexport.open_store(url) as mirrored:
            return mirrored.snapshot("m").lookup("t", KEYS[:2]).found.tolist(), held(url, VECTORS[0])

    url, seen = f"lmdb://{tmp_path / 'mirror'}", []
    write_base(lmdb)
    lmdb.erase("m", "t", KEYS[:1], progress=lambda *_: seen or seen.append(mirror()))
    assert [*seen, mirror()] == [([False, True], [True]), ([False, True], [False])]
