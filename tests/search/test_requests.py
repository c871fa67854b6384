"""What a search can be asked, what it refuses, and what it keeps in memory."""

import gc
import json
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
from click.testing import CliRunner
from numpy.testing import assert_array_equal

import kvexport
from kvexport.cli import main
from kvexport.search import memory
from tests.support.damage import flip_a_bit
from tests.support.tables import random_table, write_table

KEYS, VECTORS = random_table(2000, 64)
ITEMS = {"a": [3, 0], "b:1": [2, 2], "c": [0, 1], "d": [-1, 0], b"\xff": [-2, -2]}
SEARCH = {"t": {"top": 5, "dot": VECTORS[0]}}


@pytest.fixture
def shop(lmdb):
    with lmdb.writer("m") as writer:
        writer.add_rows("item", list(ITEMS), np.float32(list(ITEMS.values())))
        writer.add_rows("user", [7, 8], np.float32([[1, 0], [0, 1]]))
        writer.add("wide", np.ones((2, 3), np.float32))
    return lmdb.snapshot("m")


@pytest.fixture
def sketched(monkeypatch):
    rows, sketch_of = [], memory.sketch_of
    monkeypatch.setattr(memory, "sketch_of", lambda *given: rows.append(one := sketch_of(*given)) or one)
    return lambda: [rows.pop(0).rounded.count for _ in list(rows)]


def best(snapshot, query=None, **entry):
    found = snapshot.lookup_many({"q": query or {"table": "user", "keys": [7]}, "item": {"top": 2, **entry}})["item"]
    return found.keys.tolist(), found.scores.tolist()


def test_by_a_users_row_a_history_or_a_vector(shop):
    assert best(shop, dot="q") == best(shop, dot=[1, 0]) == (["a", "b:1"], [3, 2])
    history = {"table": "item", "keys": [["a", "c", "new"]], "combiner": "mean"}
    assert best(shop, history, dot="q", exclude={"a", "c"}) == (["b:1", "d"], [4, -1.5])
    assert best(shop, cosine=[-1, -1], top=1) == ([b"\xff"], [1])


def test_a_batch_has_a_row_for_each_query(shop):
    users = {"table": "user", "keys": [7, 8]}
    assert best(shop, users, dot="q") == ([["a", "b:1"], ["b:1", "c"]], [[3, 2], [2, 1]])
    assert best(shop, users, dot="q", exclude=[["a"], []])[0] == [["b:1", "c"]] * 2
    assert best(shop, dot=[[1, 0]])[0] == [["a", "b:1"]]
    assert best(shop, {"table": "user", "keys": []}, dot="q") == ([], [])


def test_among_keys(shop):
    assert best(shop, dot="q", keys=["d", "c", "new", "c", "a"], exclude=["a"]) == (["c", "d"], [0, -1])
    assert best(shop, dot="q", keys=[]) == ([], [])
    with pytest.raises(kvexport.NotFoundError, match="'new'"):
        best(shop, dot="q", keys=["new"], missing="error")


@pytest.mark.parametrize(
    ("entry", "said"),
    [
        ({}, "either dot or cosine"),
        ({"dot": "q", "cosine": "q"}, "either dot or cosine"),
        *(({"dot": "q", "top": top}, "from 1 to 10,000") for top in (0, 10_001, True, 1.5, "3")),
        ({"dot": "q", "top": None, "keys": ["a"], "exclude": ["a"]}, "exclude needs it too"),
        *(({"dot": vector}, "2 finite numbers") for vector in ([1], [[1, 2], [1]], [1, np.nan], [], 3, [True, 1])),
        ({"dot": "nobody"}, "an entry of vectors"),
        ({"dot": "item"}, "an entry of vectors"),
        ({"dot": "q", "table": "wide"}, "cannot be scored"),
        ({"dot": "q", "combiner": "sum"}, "cannot go with a combiner"),
        ({"dot": "q", "exclude": [7]}, "not a string"),
        ({"dot": "q", "exclude": "a"}, "must be a list"),
        ({"dot": "q", "exclude": [["a"], ["c"]]}, "2 lists of keys, but there are 1"),
        ({"dot": [[1, 0], [0, 1]], "top": 5, "exclude": [["a"], []]}, "only 4 keys"),
        ({"dot": np.ones((500, 2)), "top": 10_000}, "split them"),
    ],
)
def test_a_search_that_cannot_be_meant_is_refused(shop, entry, said):
    with pytest.raises(ValueError, match=said):
        best(shop, **entry)


def test_versions_share_what_they_keep_and_a_commit_adds_only_its_rows(store, sketched):
    write_table(store, KEYS, VECTORS)
    with ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: store.snapshot("m").lookup_many(SEARCH), range(4)))
    assert sketched() == [2000] and store.search_bytes() < VECTORS.nbytes / 3
    with store.stream("m", interval=600) as stream:
        for key in (1, 2):
            stream.add_rows("t", [key], VECTORS[:1] * (1 + key))
            stream.flush()
            assert store.snapshot("m").lookup_many(SEARCH)["t"].keys[0] == key
            assert sketched() == [1]


def test_a_new_version_gets_ready_for_the_tables_that_were_searched(lmdb, sketched):
    write_table(lmdb, KEYS, VECTORS)
    lmdb.snapshot("m").preload_searches()
    assert sketched() == []
    lmdb.snapshot("m").lookup_many(SEARCH)
    before = lmdb.search_bytes()
    write_table(lmdb, KEYS, -VECTORS)
    lmdb.snapshot("m").preload_searches()
    assert sketched() == [2000, 2000]
    lmdb.snapshot("m").lookup_many(SEARCH)
    gc.collect()
    assert (sketched(), lmdb.search_bytes()) == ([], before)


def test_the_budget(lmdb_url):
    with kvexport.open_store(lmdb_url, search_mb=0.2) as store:
        for model in "ab":
            write_table(store, KEYS, VECTORS, model)
        for model in "aba":
            assert store.snapshot(model).lookup_many(SEARCH)["t"].keys[0] == KEYS[0]
            assert 0 < store.search_bytes() <= 0.2 * 2**20
        write_table(store, *random_table(4000, 64))
        with pytest.raises(ValueError, match=r"needs 0\.31 MiB of memory, and the budget is 0\.20 MiB"):
            store.snapshot("m").lookup_many(SEARCH)
        assert store.snapshot("m").lookup_many({"t": SEARCH["t"] | {"keys": [1]}})["t"].keys.size == 0


def test_a_damaged_row_fails_the_search_even_if_it_would_not_be_returned(store, store_url):
    write_table(store, KEYS, VECTORS)
    flip_a_bit(store_url, VECTORS[(VECTORS @ VECTORS[0]).argmin()].tobytes())
    with kvexport.open_store(store_url) as again, pytest.raises(kvexport.StoreError):
        again.snapshot("m").lookup_many(SEARCH)


def test_a_returned_row_is_checked_again(redis_url):
    with kvexport.open_store(redis_url) as store:
        write_table(store, KEYS, VECTORS)
        assert_array_equal(store.snapshot("m").lookup_many(SEARCH)["t"].keys[:1], KEYS[:1])
        flip_a_bit(redis_url, VECTORS[0].tobytes())
        with pytest.raises(kvexport.DamageError):
            store.snapshot("m").lookup_many(SEARCH)


def test_from_a_shell(shop, lmdb_url):
    def search(*words):
        return CliRunner().invoke(main, ["search", "m", "item", "--store", lmdb_url, "--top", "2", *words])

    assert search("--like", "user:7").output == "a: 3.0\nb:1: 2.0\n"
    assert search("--like", "b:1", "--exclude", "b:1").output == "a: 6.0\nc: 2.0\n"
    assert json.loads(search("--like", "item:d", "--cosine", "--json").output)["tables"]["item"]["keys"] == [
        "d",
        "\\xff",
    ]
    assert "lacks the key 9" in search("--like", "user:9").output
