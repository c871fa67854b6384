"""HTTP as real clients and networks speak it: upgrades, HEAD, long headers, and clients that stall."""

import json
import select
import socket
import subprocess
import sys
from contextlib import ExitStack, suppress

import psutil
import pytest

from tests.server.load import raw_request
from tests.server.sample import LOOKUP, MSGPACK, USERS, failure, lookup, rows, scrape
from tests.support.redis import wait_until
from tests.support.server import Server

USER_7 = {"tables": {"user": {"keys": [7]}}}
POST = f"POST {LOOKUP} HTTP/1.1\r\nHost: localhost\r\n".encode()
PROBE = b"GET /healthz HTTP/1.1\r\nHost: localhost\r\n\r\n"


@pytest.fixture(scope="module")
def impatient(sample_url):
    with Server(sample_url, "--client-timeout", 1) as server:
        yield server


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), 60)


def receives(connection, wanted):
    received = b""
    while wanted not in received and (more := connection.recv(4096)):
        received += more
    return wanted in received


def is_open(server, connection):
    held = psutil.Process(server.pid).net_connections()
    return connection.getsockname() in [tuple(each.raddr) for each in held]


@pytest.mark.parametrize("headers", [[], ["-H", "Transfer-Encoding: chunked"], ["-H", "Expect: 100-continue"]])
def test_curl_may_offer_http2(sample_server, headers):
    url, body = sample_server.url + LOOKUP, json.dumps(USER_7).ljust(300_000)
    command = ["curl", "-sv", "--noproxy", "*", "--http2", *headers, "-w", "\n", "--data-binary", "@-", url, url]
    result = subprocess.run(command, input=body, capture_output=True, text=True, check=True)
    assert "Upgrade: h2c" in result.stderr
    vectors = [json.loads(line)["tables"]["user"]["vectors"] for line in result.stdout.splitlines()]
    assert vectors == [USERS[:1].tolist()] * 2


@pytest.mark.parametrize("protocol", ["h2c", "websocket"])
def test_an_upgrade_is_ignored_wherever_the_packets_are_cut(sample_server, protocol):
    request = raw_request(USER_7, "Connection: Upgrade", f"Upgrade: {protocol}")
    for cut in range(1, len(request), 7):
        with connect(sample_server) as connection:
            connection.sendall(PROBE + request[:cut])
            assert receives(connection, b'"ok"}')
            connection.sendall(request[cut:])
            assert receives(connection, b'"found":[true]')


@pytest.mark.parametrize("request_", [b"CONNECT x:1 HTTP/1.1\r\n\r\n", b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n", b"\0"])
def test_what_is_not_a_request_gets_400(sample_server, request_):
    with connect(sample_server) as connection:
        connection.sendall(request_)
        assert receives(connection, b"malformed_body")


@pytest.mark.parametrize("path", ["/", "/healthz", "/readyz", "/v2/health/ready", "/v1/models/ranker", "/v1/models/x"])
def test_head_is_get_without_the_body(sample_server, path):
    head, get = sample_server.http.head(path), sample_server.http.get(path)
    assert (head.status_code, head.content) == (get.status_code, b"")
    assert int(head.headers["Content-Length"]) == len(get.content)


def test_headers_have_a_limit(sample_server):
    url = "/v1/models/ranker/tables/words?key=" + "k" * 60_000
    assert sample_server.http.get(url, headers={"Cookie": "c" * 60_000}).is_success
    assert failure(sample_server.http.get(url, headers={"Cookie": "c" * 72_000})) == (431, "headers_too_large")


@pytest.mark.parametrize(
    ("start", "more"),
    [
        (b"GET /", b"a"),
        (POST + b"Cookie: ", b"a"),
        (POST, b"A: b\r\n"),
        (POST + b"Transfer-Encoding: chunked\r\n\r\n1\r\n{\r\n0\r\nTrailer: ", b"a"),
    ],
)
def test_headers_without_an_end_are_cut_off(sample_server, start, more):
    with connect(sample_server) as connection, pytest.raises(ConnectionError):
        connection.sendall(start + more * ((32 << 20) // len(more)))


@pytest.mark.parametrize(
    ("start", "drip"),
    [(b"", b""), (PROBE, b""), (PROBE + b"G", b""), (POST + b"Cookie: ", b"a"), (b"", b"\r\n")],
)
def test_a_connection_without_a_whole_request_is_closed(impatient, start, drip):
    def closed():
        with suppress(ConnectionError):
            connection.sendall(drip)
            return select.select([connection], [], [], 0)[0] and not connection.recv(4096)
        return True

    with connect(impatient) as connection:
        connection.sendall(start)
        wait_until(closed, "the connection to be closed")


@pytest.mark.parametrize("drip", [b"", b" "])
def test_a_body_that_stalls_or_trickles_gets_408(impatient, drip):
    with connect(impatient) as connection:
        connection.sendall(POST + b"Content-Length: 100000\r\n\r\n")
        while not select.select([connection], [], [], 0.1)[0]:
            connection.sendall(drip)
        assert receives(connection, b"request_timeout")


def test_a_client_that_stops_reading_is_dropped(impatient):
    with connect(impatient) as connection:
        connection.sendall(raw_request({"tables": {"floats": {"keys": [1] * 100_000}}}, f"Accept: {MSGPACK}"))
        assert connection.recv(12).endswith(b"200")
        wait_until(lambda: not is_open(impatient, connection), "the connection to be dropped")
    assert "Traceback" not in impatient.log


def test_idle_connections_make_way_and_leave_the_store_its_descriptors(sample_url):
    limit = "import os, resource, sys; resource.setrlimit(resource.RLIMIT_NOFILE, (200, 200))"
    prefix = [sys.executable, "-c", f"{limit}; os.execv(sys.argv[1], sys.argv[1:])"]
    with Server(sample_url, prefix=prefix) as server, ExitStack() as stack:
        idle = [stack.enter_context(connect(server)) for _ in range(250)]
        assert idle[99].recv(1) == b""
        idle[-1].sendall(raw_request(USER_7 | {"version": "canary"}))
        assert receives(idle[-1], b'"version":2')
        assert rows(lookup(server, "user", [7]))["found"] == [True]
        assert scrape(server)["kvexport_shed_connections_total",] >= 100
