"""A request is read as a whole, and requests that arrive together share a read but not a failure."""

import asyncio
from collections import Counter
from contextlib import contextmanager

import numpy as np
import pytest
from numpy.testing import assert_array_equal

import kvexport
from kvexport.backends.redis import segments
from kvexport.server.messages import LookupRequest, TableQuery
from kvexport.server.service import metrics
from kvexport.server.service.service import Service
from kvexport.server.settings import Settings
from tests.support.redis import RedisCluster, RedisServer
from tests.support.server import Server

TABLES = [f"t{number}" for number in range(26)]
ROWS = np.arange(40, dtype=np.float32).reshape(10, 4)
REQUESTS = 20


def write(url, mapped=False):
    with kvexport.open_store(url) as store, store.writer("m", default_vector="t0=9") as writer:
        for number, name in enumerate(TABLES):
            if mapped and number % 2:
                writer.add(name, ROWS + number, table=True)
                writer.add_keys(name, np.arange(10) * 3)
            else:
                writer.add_rows(name, np.arange(10) * 3, ROWS + number)


@contextmanager
def nodes_of(kind):
    with RedisServer() if kind == "one node" else RedisCluster(replicas=False) as redis:
        yield redis.url, getattr(redis, "primaries", [redis])


def trips(node):
    """How often Redis read from a socket, apart from the server's polls of the catalog."""
    with node.client() as client:
        info = client.info("all")
    return info["total_reads_processed"] - info.get("cmdstat_hget", {}).get("calls", 0)


@pytest.mark.parametrize("kind", ["one node", "cluster"])
@pytest.mark.parametrize("mapped", [False, True])
def test_a_request_takes_one_round_trip_to_each_node_and_two_with_key_maps(kind, mapped):
    def ask():
        body = {"tables": {name: {"keys": [3, 6, 9]} for name in TABLES}}
        reply = server.http.post("/v1/models/m/lookup", json=body).raise_for_status().json()["tables"]
        assert [reply[name]["vectors"] for name in TABLES] == [(ROWS[1:4] + number).tolist() for number in range(26)]

    with nodes_of(kind) as (url, nodes):
        write(url, mapped)
        with Server(url) as server:
            ask()
            before = list(map(trips, nodes))
            for _ in range(REQUESTS):
                ask()
            most = max(trips(node) - count for node, count in zip(nodes, before, strict=True)) / REQUESTS
    assert most < (2 if mapped else 1) + 0.9  # Listing the models and connecting take a few reads too.


@pytest.fixture
def fetches(monkeypatch):
    """The records that each call to Redis asks for."""
    calls, fetch = [], segments.fetch

    def noted(objects, probes):
        calls.append([(segment.name, bucket, bytes(key)) for segment, bucket, keys in probes for key in keys])
        return fetch(objects, probes)

    monkeypatch.setattr(segments, "fetch", noted)
    return calls


def together(url, *requests):
    async def main():
        service = Service(Settings(url), metrics.report)
        await service.versions.snapshot("m", None)
        asked = [service.lookup("m", LookupRequest(tables), lambda a: a.tables, as_text=False) for tables in requests]
        return await asyncio.gather(*asked, return_exceptions=True)

    return asyncio.run(main())


def test_requests_share_a_read_whatever_their_options_and_a_key_is_asked_for_once(redis_url, fetches):
    write(redis_url)
    fetches.clear()
    plain, pooled, scored = together(
        redis_url,
        {"t1": TableQuery([3, 3, 6]), "again": TableQuery([3], table="t1", dtype="float16")},
        {"t1": TableQuery([[3, 6]], combiner="sum"), "t0": TableQuery([1], missing="default")},
        {"t2": TableQuery([0], dot=[1, 0, 0, 1], missing="error")},
    )
    (asked,) = fetches
    assert set(Counter(asked).values()) == {1}
    assert_array_equal(plain["t1"].vectors, ROWS[[1, 1, 2]] + 1)
    assert_array_equal(plain["again"].vectors, np.float16(ROWS[[1]] + 1), strict=True)
    assert pooled["t1"].vectors.tolist() == [(ROWS[1] + ROWS[2] + 2).tolist()]
    assert pooled["t0"].vectors.tolist() == [[9] * 4]
    assert scored["t2"].vectors.tolist() == [[7]]


def test_a_request_that_fails_takes_no_other_with_it(store_url):
    write(store_url)
    good = {"t1": TableQuery([3])}
    first, *failures, last = together(
        store_url,
        good,
        {"t1": TableQuery([0.5])},
        {"t1": TableQuery([1], missing="error")},
        {"t1": TableQuery([1], missing="default")},
        good,
    )
    assert [type(error).__name__ for error in failures] == ["RequestError", "NotFoundError", "RequestError"]
    assert first["t1"].vectors.tolist() == last["t1"].vectors.tolist() == [(ROWS[1] + 1).tolist()]


@pytest.mark.parametrize("option", TableQuery.__struct_fields__[1:])
def test_an_entry_with_any_option_is_not_bare(option):
    assert TableQuery([3]).is_bare() and not TableQuery([3], **{option: np.zeros(2)}).is_bare()


def test_a_ranking_request_needs_no_thread_on_lmdb(lmdb_url):
    async def main():
        service = Service(Settings(lmdb_url), metrics.report)
        await service.versions.snapshot("m", None)
        service.large = service._small = None
        tables = {name: TableQuery(np.arange(200 if n % 2 else 1).tobytes()) for n, name in enumerate(TABLES)}
        return await service.lookup("m", LookupRequest(tables), lambda answer: answer.tables, as_text=False)

    write(lmdb_url)
    assert [rows.found.sum() for rows in asyncio.run(main()).values()] == [1, 10] * 13
