"""Stores that earlier releases wrote open whole, and can be built on."""

import shutil
import subprocess
from pathlib import Path

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from kvexport.format.envelope import FORMAT
from tests.checkpoints.by_id import assert_served, case_of
from tests.stores.contents import BY_ID, KEYS, LEARNING, ROWS, STREAMED, TENSORS, WHOLE_STEPS, WORDS, export_users
from tests.support.redis import RedisServer
from tests.support.tables import as_dict, scanned, write_table


@pytest.fixture(params=["lmdb", "rocksdb", "redis"])
def kept_url(request, tmp_path, number):
    kind = request.param
    kept = Path(__file__).parent / f"format-{number}"
    if kind == "redis":
        shutil.copy(kept / "dump.rdb", tmp_path)
        with RedisServer("--dir", tmp_path) as server:
            yield server.url
    else:
        subprocess.run(["tar", "-xzf", kept / f"{kind}.tar.gz", "-C", tmp_path], check=True)
        yield f"{kind}://{tmp_path}"


@pytest.mark.parametrize("number", range(1, FORMAT + 1))
def test_a_kept_store(kept_url, number):
    with kvexport.open_store(kept_url) as store:
        history = store.history("Ranker")
        assert (history.labels, history.versions[0].step) == ({"first": 1, "live": 2}, 7)
        assert store.models() == sorted(
            ["Ranker", *((*BY_ID, STREAMED) if number > 1 else ()), *[LEARNING] * (number > 2)]
        )
        assert store.verify("Ranker", 1).ok and store.verify("Ranker", 2).ok

        live = store.snapshot("Ranker")
        assert scanned(live, "user") == as_dict([0, 99, *KEYS[2:]], [*-ROWS[:2], *ROWS[2:]])
        assert_array_equal(live.lookup("user", [-1, 99], missing="default").vectors, [[0.5] * 4, -ROWS[1]])
        assert_array_equal(live.lookup("words", WORDS).vectors, ROWS[:3])
        assert_array_equal(live.lookup("small", [2**64 - 1]).vectors, WHOLE_STEPS)
        assert_array_equal(live.lookup("half", KEYS).vectors, ROWS, strict=True)
        assert_array_equal(live.lookup("dense/kernel", [3]).vectors, ROWS.T[3:])
        for name, values in TENSORS.items():
            assert_array_equal(live.tensor(name), values, strict=True)

        assert store.rollback("Ranker") == 1
        write_table(store, [-1], np.ones((1, 4), np.float32), "Ranker", "user", base="live", keep=1)
        assert scanned(store.snapshot("Ranker", 3), "user") == as_dict(
            KEYS, [ROWS[0], np.ones(4, np.float32), *ROWS[2:]]
        )


def layouts(store, table):
    model = store._model("Ranker")
    entry = model.manifest(model.catalog().find("live")).entries[table]
    return ["rows" if layer.layout == "rows" else "packed" for layer in entry.layers]


@pytest.mark.parametrize("number", [1])
def test_rows_without_checksums_take_packed_deltas_streams_and_erasures(kept_url):
    with kvexport.open_store(kept_url) as store:
        write_table(store, KEYS[2:3], -ROWS[2:3], "Ranker", "user", base="live")
        assert layouts(store, "user") == ["rows", "rows", "packed"]
        with store.stream("Ranker") as stream:
            stream.add_rows("user", KEYS[3:4], -ROWS[3:4], step=8)
        store.erase("Ranker", "user", [99, KEYS[4]])
        expected = as_dict([0, *KEYS[2:4], *KEYS[5:]], [-ROWS[0], *-ROWS[2:4], *ROWS[5:]])
        assert scanned(store.snapshot("Ranker"), "user") == expected
        assert all(store.verify("Ranker", info.version).ok for info in store.history("Ranker").versions)


@pytest.mark.parametrize("number", [1])
def test_a_delta_packs_everything_on_request(kept_url):
    with kvexport.open_store(kept_url) as store:
        before = scanned(store.snapshot("Ranker"), "user")
        write_table(store, [0], -ROWS[:1], "Ranker", "user", base="live", layout="packed")
        assert layouts(store, "words") == layouts(store, "user") == ["packed"]
        assert scanned(store.snapshot("Ranker"), "user") == before


@pytest.mark.parametrize("number", [1])
def test_a_whole_checkpoint_is_packed_even_as_a_delta(kept_url, tmp_path_factory):
    with kvexport.open_store(kept_url) as store:
        store.restore("Ranker", source := tmp_path_factory.mktemp("restored") / "model.safetensors")
        assert store.export(source, "Ranker", delta=True).live
        assert layouts(store, "user") == layouts(store, "emb") == ["packed"]


@pytest.mark.parametrize("number", range(2, FORMAT + 1))
def test_kept_key_maps_and_quantised_rows(kept_url):
    with kvexport.open_store(kept_url) as store:
        for name in BY_ID:
            assert store.verify(name).ok
            assert_served(store.snapshot(name), case_of(name))


@pytest.mark.parametrize("number", range(2, FORMAT + 1))
def test_a_kept_stream(kept_url):
    with kvexport.open_store(kept_url) as store:
        live = store.snapshot(STREAMED)
        assert live.version == 4 and store.verify(STREAMED).ok
        assert scanned(live, "user") == as_dict([0, 99, *KEYS[2:]], [*-ROWS[:2], *ROWS[2:]])
        assert_array_equal(live.lookup("words", WORDS).vectors, ROWS[:3])
        assert_array_equal(live.tensor("long"), TENSORS["long"], strict=True)
        with store.stream(STREAMED, "run7") as stream:
            assert stream.positions == {"updates": 3}
            stream.add_rows("user", [-1], ROWS[:1], step=4)
        assert_array_equal(store.snapshot(STREAMED).lookup("user", [-1]).vectors, ROWS[:1])


def go_on_learning(store, expected):
    """The export is of step 1 and numbers its ids anew, so what was streamed by row number must follow the ids."""
    assert store.verify(LEARNING).ok and scanned(store.snapshot(LEARNING), "user") == as_dict(
        list(expected), list(expected.values())
    )
    with store.stream(LEARNING, "run7") as stream:
        stream.add_rows("user", ["gil", "di"], -ROWS[5:7], step=4)
    export_users(store, ["cy", "di", "bob", "ann"], 1)
    expected |= {b"ann": ROWS[3] + 1, b"gil": -ROWS[5]}
    assert store.verify(LEARNING).ok and scanned(store.snapshot(LEARNING), "user") == as_dict(
        list(expected), list(expected.values())
    )


def test_a_stream_by_row_number_of_format_2_goes_on(tmp_path):
    subprocess.run(["tar", "-xzf", Path(__file__).parent / "format-2/learning.tar.gz", "-C", tmp_path], check=True)
    with kvexport.open_store(tmp_path) as store:
        go_on_learning(store, {b"ann": -ROWS[1], b"eve": -ROWS[2], b"cy": -ROWS[3]})


@pytest.mark.parametrize("number", range(3, FORMAT + 1))
def test_kept_added_ids_blank_rows_and_amendments(kept_url):
    with kvexport.open_store(kept_url) as store:
        assert store.snapshot(LEARNING).lookup("user", [2, 3], by_row=True).found.tolist() == [True, False]
        go_on_learning(store, {b"ann": -ROWS[1], b"eve": -ROWS[2], b"cy": -ROWS[3], b"flo": -ROWS[4]})
