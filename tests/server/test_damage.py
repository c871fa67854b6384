"""Damage in a packed store is a 503 that names the table and is counted, while the other tables answer."""

import os
import re
from pathlib import Path

import numpy as np
import pytest

import kvexport
from tests.server.load import all_at_once
from tests.server.sample import LOOKUP, failure, lookup, rows, scrape
from tests.support.server import Server
from tests.support.stores import quick_on_lmdb

USER = np.random.default_rng(0).standard_normal((1, 32)).astype(np.float32)


def write(url, mapped=False):
    """The user's table comes in a version of its own, so that it shares no segment with the item's."""
    with kvexport.open_store(url) as store:
        with store.writer("ranker") as writer:
            if mapped:
                writer.add("user", USER, table=True)
                writer.add_keys("user", [7])
            else:
                writer.add_rows("user", [7], USER)
        with store.writer("ranker", base="live") as writer:
            writer.add_rows("item", [7], np.ones((1, 5), np.float32))


def harm(url, redis_server, how):
    """Flip a bit of the user's row, or cut short or remove the file or field that holds it."""
    row, harmed = USER.tobytes(), 0
    if url.startswith("redis"):
        with redis_server.client() as client:
            for bucket in client.keys(f"{url.partition('prefix=')[2]}*segment*"):
                for field, page in client.hgetall(bucket).items():
                    if row in page:
                        changed = page[:-1] if how == "cut" else page.replace(row, bytes([row[0] ^ 1]) + row[1:])
                        client.hdel(bucket, field) if how == "removed" else client.hset(bucket, field, changed)
                        harmed += 1
    else:
        for path in filter(Path.is_file, Path(url.partition("://")[2]).rglob("*")):
            if (at := path.read_bytes().find(row)) >= 0:
                with path.open("r+b") as file:
                    os.pwrite(file.fileno(), bytes([row[0] ^ 1]), at) if how == "flipped" else file.truncate(at // 2)
                if how == "removed":
                    path.unlink()
                harmed += 1
    assert harmed == 1


@quick_on_lmdb
@pytest.mark.parametrize(("how", "mapped"), [("flipped", False), ("flipped", True), ("cut", False), ("removed", False)])
def test_a_damaged_table_is_named_and_counted_while_the_others_answer(store_url, redis_server, how, mapped):
    write(store_url, mapped)
    harm(store_url, redis_server, how)
    with Server(store_url) as server:
        infer = {"inputs": [{"name": "user", "shape": [1], "datatype": "INT64", "data": [7]}]}
        for response in (
            lookup(server, "user", [7]),
            lookup(server, "user", [7] * 5000),
            server.http.post(LOOKUP, json={"tables": {"item": {"keys": [7]}, "who": {"table": "user", "keys": [7]}}}),
            server.http.post("/v2/models/ranker/infer", json=infer),
        ):
            assert failure(response) == (503, "store_unavailable")
            assert re.search("'user' (is damaged|cannot be read)", response.json()["error"])
        replies = all_at_once(server, [{"tables": {name: {"keys": [7]}}} for name in ("user", "item") * 10])
        assert [status for status, _ in replies] == [503, 200] * 10
        assert rows(lookup(server, "item", [7]))["vectors"] == [[1] * 5]
        damaged = {key[1:]: n for key, n in scrape(server).items() if key[0] == "kvexport_damaged_reads_total"}
        assert damaged == {("ranker", "user"): 14}
    assert "Traceback" not in server.log


@pytest.mark.parametrize("how", ["flipped", "cut"])
def test_damage_to_a_file_that_is_already_mapped(lmdb_url, how):
    write(lmdb_url)
    with Server(lmdb_url) as server:
        assert rows(lookup(server, "user", [7]))["found"] == [True]
        harm(lmdb_url, None, how)
        for count in (1, 200):
            assert "'user' is damaged" in lookup(server, "user", [7] * count).json()["error"]
        assert rows(lookup(server, "item", [7]))["found"] == [True]
