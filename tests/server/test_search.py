"""Searches over every protocol, with the snapshot as the oracle."""

import asyncio
import threading

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from kvexport.search import memory
from kvexport.server.messages import LookupRequest, TableQuery
from kvexport.server.service import metrics
from kvexport.server.service.service import Service
from kvexport.server.settings import Settings
from tests.server.sample import FLOATS, LOOKUP, TAGS, failure, lookup, rows, scrape
from tests.support.server import Server
from tests.support.tables import random_table, write_table

BEST = {"table": "tags", "top": 3}
TWO = np.float32([[1, 0], [-1, 0.5]])
SEARCHES = {
    "a vector": {"best": BEST | {"dot": [1, -0.1], "exclude": {7}}},
    "a batch": {"best": BEST | {"cosine": TWO, "exclude": [[7, 6], []]}},
    "a batch of one": {"best": BEST | {"dot": TWO[:1], "exclude": np.array([7])}},
    "an entry": {"user": [7], "best": {"table": "user", "top": 9, "dot": "user", "exclude": range(-1, 1)}},
    "bags": {"seen": {"table": "tags", "keys": [[1], [2, 3]], "combiner": "mean"}, "best": BEST | {"dot": "seen"}},
    "among keys": {"best": BEST | {"dot": [1, 1], "keys": np.array([2, 99, 4, 0, 1])}},
    "among none": {"best": BEST | {"dot": [1, 1], "keys": []}},
    "strings": {"words": {"top": 9, "dot": [1, 1], "exclude": [b"7", ""]}},
    "unsigned": {"wide/ids": {"top": 1, "dot": [1, 1, 1, 1]}},
    "many": {"floats": {"top": 1200, "cosine": [1.0] * 64}},
}


@pytest.mark.parametrize("case", SEARCHES)
def test_both_clients_give_what_the_snapshot_does(sample_server, sample_url, case):
    async def awaited():
        async with kvexport.AsyncClient(sample_server.url) as client:
            return await client.lookup_many("ranker", SEARCHES[case])

    with kvexport.open_store(sample_url) as store, kvexport.Client(sample_server.url, max_keys=1) as client:
        expected = store.snapshot("ranker").lookup_many(SEARCHES[case])
        for found in (client.lookup_many("ranker", SEARCHES[case]), asyncio.run(awaited())):
            assert [(name, one.version) for name, one in found.items()] == [(name, 1) for name in expected]
            for name, result in expected.items():
                for field, values in result._asdict().items():
                    assert_array_equal(getattr(found[name], field), values, strict=True)


def test_in_json(sample_server):
    best = rows(lookup(sample_server, "tags", None, top=2, dot=TWO.tolist(), exclude=["7"]))
    assert best == {
        "key_type": "int64",
        "dtype": "float32",
        "shape": [2, 2],
        "keys": [[6, 5], [0, 1]],
        "scores": [[12, 10], [0.5, -0.5]],
    }
    assert rows(lookup(sample_server, "words", None, top=2, dot=[1, 1]))["keys"] == ["7", {"b64": "/wA="}]
    assert scrape(sample_server)["kvexport_search_bytes",] > 0


@pytest.mark.parametrize(
    "fields",
    [
        {"top": 0},
        {"top": True},
        {"top": None},
        {"dot": None},
        {"dot": [[1, 1], 1]},
        {"dot": [[1, 1], "ab"]},
        {"dot": [[1, 1], None]},
        {"dot": {}},
        {"exclude": 7},
        {"exclude": {"7": 1}},
        {"exclude": [[1], 2]},
        {"exclude": [1, [2]]},
        {"exclude": [[1], [2]]},
        {"keys": "12"},
        {"combiner": "sum"},
    ],
)
def test_a_bad_search_is_refused(sample_server, fields):
    response = sample_server.http.post(LOOKUP, json={"tables": {"best": BEST | {"dot": [1, 1]} | fields}})
    assert failure(response) == (422, "invalid_request")


def tensor(name, values, datatype="INT64", **parameters):
    shape, data = np.shape(values), np.ravel(values).tolist()
    return {"name": name, "shape": shape, "datatype": datatype, "data": data, "parameters": parameters}


def test_the_inference_protocol(sample_server):
    def infer(*inputs):
        reply = sample_server.http.post("/v2/models/ranker/infer", json={"inputs": inputs}).json()
        return reply.get("error") or {
            out["name"]: np.reshape(out["data"], out["shape"]).tolist() for out in reply["outputs"]
        }

    seen = tensor("seen", [[7, 6], [0, 7]], table="tags", combiner="sum")
    found = infer(seen, tensor("best", [], table="tags", top=1, dot="seen", exclude="seen"))
    assert list(found) == ["seen", "seen.found", "best.keys", "best.scores"]
    assert found["best.keys"] == [[5], [6]]
    assert found["best.scores"] == [[TAGS[5] @ (TAGS[7] + TAGS[6])], [TAGS[6] @ (TAGS[0] + TAGS[7])]]
    among = tensor("tags", [], top=1, dot="query", keys="among")
    assert infer(among, tensor("query", TWO, "FP32"), tensor("among", [2, 3]))["tags.keys"] == [[3], [2]]
    assert infer(among, tensor("query", TWO[0], "FP32"), tensor("among", [])) == {"tags.keys": [], "tags.scores": []}
    assert "the shape [0]" in infer(tensor("tags", [1], top=1, dot="query"), tensor("query", TWO, "FP32"))


def test_limits(sample_url):
    flags = "--max-top", 5, "--max-search-work", 0.1, "--search-mb", 0.01, "--max-keys", 20
    with Server(sample_url, *flags) as server:
        assert lookup(server, "tags", None, top=5, dot=[1, 1], exclude=[1] * 20).is_success
        assert failure(lookup(server, "tags", None, top=6, dot=[1, 1])) == (413, "search_too_large")
        assert failure(lookup(server, "tags", [1], top=5, dot=[1, 1], exclude=[1] * 20)) == (413, "too_many_keys")
        query = [1] * FLOATS.shape[1]
        assert "0.192 million" in lookup(server, "floats", None, top=1, dot=[query] * 2).json()["error"]
        assert "--search-mb" in lookup(server, "floats", None, top=1, dot=query).json()["error"]
        assert rows(lookup(server, "floats", [4], top=1, cosine=[query] * 2))["keys"] == [[4], [4]]


def served(url, scenario):
    async def main():
        service = Service(Settings(url, queue_timeout=60), metrics.report)

        def ask(encode=lambda answer: answer.version, **fields):
            return service.lookup("m", LookupRequest({"t": TableQuery(**fields)}), encode, as_text=False)

        async with service.running():
            await asyncio.wait_for(scenario(ask), 60)

    asyncio.run(main())


def test_lookups_are_answered_while_searches_take_every_thread(lmdb, lmdb_url):
    async def scenario(ask):
        release = threading.Event()
        searches = asyncio.gather(*(ask(lambda _: release.wait(), top=1, dot=[1] * 8) for _ in range(20)))
        try:
            assert await ask(keys=[7]) == await ask(keys=[7] * 5000) == 1
            assert not searches.done()
        finally:
            release.set()
        await searches

    write_table(lmdb, *random_table(9))
    served(lmdb_url, scenario)


def test_a_new_version_takes_over_only_once_it_can_be_searched(lmdb, lmdb_url, monkeypatch):
    async def scenario(ask):
        assert await ask(top=1, dot=[1] * 8) == 1
        monkeypatch.setattr(memory, "sketch_of", slow)
        write_table(lmdb, *random_table(10))
        try:
            assert await asyncio.to_thread(began.wait, 30)
            assert await ask(top=1, dot=[1] * 8) == await ask(keys=[7]) == 1
        finally:
            may_end.set()
        while await ask(keys=[7]) != 2:
            await asyncio.sleep(0.01)
        monkeypatch.delattr(memory, "sketch_of")
        assert await ask(top=1, dot=[1] * 8) == 2

    def slow(*arguments):
        began.set()
        may_end.wait()
        return sketch_of(*arguments)

    began, may_end, sketch_of = threading.Event(), threading.Event(), memory.sketch_of
    write_table(lmdb, *random_table(9))
    served(lmdb_url, scenario)
