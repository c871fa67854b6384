import gzip
import json
import socket

import msgpack
import pytest

from tests.server.load import raw_request
from tests.server.sample import LOOKUP, MSGPACK, failure, lookup
from tests.support.redis import wait_until
from tests.support.server import Server

MIB = 1 << 20


@pytest.fixture(scope="module")
def server(sample_url):
    flags = ["--max-body-mb", 1, "--max-reply-mb", 1 / 32, "--max-depth", 5]
    with Server(sample_url, *flags, env={"KVEXPORT_MAX_KEYS": "200"}) as server:
        yield server


def padded(size):
    return json.dumps({"tables": {"user": {"keys": [7]}}}).encode().ljust(size)


@pytest.mark.parametrize("how", ["whole", "chunked", "gzip"])
def test_body_size(server, how):
    def post(body):
        content = {"whole": body, "chunked": iter([body[:99], body[99:]]), "gzip": gzip.compress(body)}[how]
        return server.http.post(LOOKUP, content=content, headers={"Content-Encoding": "gzip"} if how == "gzip" else {})

    assert post(padded(MIB)).status_code == 200
    assert failure(post(padded(MIB + 1))) == (413, "body_too_large")


def test_a_body_that_is_declared_too_large_is_not_waited_for(server):
    with socket.create_connection(("127.0.0.1", server.port), 30) as connection:
        connection.sendall(f"POST {LOOKUP} HTTP/1.1\r\nHost: [::1]\r\nContent-Length: {10**12}\r\n\r\n{{".encode())
        assert connection.recv(1000).split()[1] == b"413"


@pytest.mark.parametrize(("media_type", "encode"), [("application/json", json.dumps), (MSGPACK, msgpack.packb)])
def test_values_are_counted_before_any_is_built(server, media_type, encode):
    def post(body, path=LOOKUP):
        return server.http.post(path, content=encode(body), headers={"Content-Type": media_type})

    for value in ([], {}, -20, "ab", [[[]]]):
        assert "more values" in post({"tables": {"user": {"keys": [value] * 70_000}}}).json()["error"]
    assert failure(post({"tables": {str(n): 0 for n in range(40_000)}})) == (413, "too_many_keys")
    assert post({"tables": {"words": {"keys": ['[{,:"\\\x90' * 300 + "\\"] * 200}}}).status_code == 200


def test_the_fullest_request_is_within_the_count_of_values(sample_server):
    assert lookup(sample_server, "tags", [[1]] * 100_000, combiner="sum", weights=[[0.5]] * 100_000).is_success


def test_keys_are_counted_over_tables_and_bags(server):
    assert lookup(server, "tags", [1] * 200).status_code == 200
    two = {"tables": {"tags": {"keys": [1] * 200}, "user": {"keys": [1]}}}
    for response in (
        server.http.post(LOOKUP, json=two),
        lookup(server, "tags", [[1] * 201], combiner="sum"),
        lookup(server, "tags", [[]] * 201, combiner="sum"),
        server.http.get("/v1/models/ranker/tables/tags", params={"key": [1] * 201}),
    ):
        assert failure(response) == (413, "too_many_keys")


def test_reply_size(server):
    def binary(count):
        return server.http.post(LOOKUP, json={"tables": {"floats": {"keys": [1] * count}}}, headers={"Accept": MSGPACK})

    assert binary(128).status_code == 200
    assert failure(binary(129)) == failure(lookup(server, "floats", [1] * 128)) == (413, "reply_too_large")
    assert failure(server.http.get("/v1/models/ranker/tensors/floats")) == (413, "reply_too_large")
    assert server.http.get("/v1/models/ranker/tensors/floats?slice=:10").status_code == 200


def test_aliases_offsets_and_scores_are_no_way_round_a_limit(server, sample_server):
    def post(tables, server=server):
        return server.http.post(LOOKUP, json={"tables": tables})

    def scored(count):
        return post({"floats": {"keys": [1] * count, "cosine": "one"}, "one": {"table": "floats", "keys": [2]}})

    def aliases(count, keys):
        return {str(number): {"table": "tags", "keys": keys} for number in range(count)}

    assert scored(125).status_code == 200  # As text, those rows would be past the limit.
    assert failure(scored(128)) == (413, "reply_too_large")
    assert lookup(server, "tags", [], combiner="sum", offsets=[0] * 200).status_code == 200
    assert post(aliases(1024, []), sample_server).status_code == 200
    for response in (
        lookup(server, "tags", [], combiner="sum", offsets=[0] * 201),
        lookup(server, "tags", [1] * 201, combiner="sum", offsets=[0]),
        lookup(server, "tags", [1] * 201, dot=[1, 1]),
        post(aliases(3, [1] * 67)),
        post(aliases(1025, []), sample_server),
    ):
        assert failure(response) == (413, "too_many_keys")


def test_nesting(server):
    assert lookup(server, "tags", [[1]], combiner="sum").status_code == 200
    assert failure(lookup(server, "tags", [[[1]]], combiner="sum")) == (422, "too_deep")
    for body, media_type in ((b"[" * 500_000, "application/json"), (b"\x91" * 500_000, MSGPACK)):
        assert failure(server.http.post(LOOKUP, content=body, headers={"Content-Type": media_type})) == (
            422,
            "too_deep",
        )


def test_replies_that_nobody_reads_do_not_pile_up(sample_url):
    body = {"tables": {"floats": {"keys": [1] * 60_000}}}  # 15 MiB, in a room of 64.
    with Server(sample_url, "--max-body-mb", 1, "--max-reply-mb", 16) as server:
        connections, statuses = [], []
        for _ in range(5):
            connections.append(socket.create_connection(("127.0.0.1", server.port), 30))
            connections[-1].sendall(raw_request(body, f"Accept: {MSGPACK}"))
            statuses.append(connections[-1].recv(12)[-3:])
        assert statuses == [b"200"] * 4 + [b"503"]
        assert lookup(server, "floats", [7] * 256).status_code == 200
        for connection in connections:
            connection.close()
        wait_until(lambda: server.http.post(LOOKUP, json=body, headers={"Accept": MSGPACK}).is_success, "room")
