"""gRPC on plain grpcio. Requests are spelled as bytes here, so that they do not depend on the server's own schema."""

import queue
import subprocess

import grpc
import numpy as np
import pytest
import trustme
from grpc import StatusCode

from kvexport.server.grpc.messages import parse_inference
from kvexport.server.service.errors import TooManyKeysError
from kvexport.server.settings import Settings
from tests.server.sample import USERS, WORDS, scrape
from tests.support.grpc import NO_PROXY, grpc_address
from tests.support.redis import wait_until
from tests.support.server import Server

SERVICE = "/inference.GRPCInferenceService/"
KEY = [("authorization", "Bearer secret")]
YES, NO = b"\x08\x01", b"\x08\x00"


def varint(number):
    return bytes([number]) if number < 128 else bytes([number & 127 | 128]) + varint(number >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def request(table=b"user", count=1, contents=None, raw=(), datatype=b"INT64", model=b"ranker"):
    tensor = field(1, table) + field(2, datatype) + field(3, varint(count)) + (field(5, contents) if contents else b"")
    return field(1, model) + field(5, tensor) + b"".join(field(7, part) for part in raw)


SEVEN = request(contents=field(3, b"\x07"))


def call(channel, method, body=b"", metadata=KEY, **options):
    return channel.unary_unary(SERVICE + method)(body, metadata=metadata, timeout=60, **options)


def refusal(*arguments, **options):
    with pytest.raises(grpc.RpcError) as raised:
        call(*arguments, **options)
    return raised.value.code(), dict(raised.value.trailing_metadata()).get("kvexport-code")


@pytest.fixture(scope="module")
def served(sample_url, tmp_path_factory):
    authority, pem = trustme.CA(), tmp_path_factory.mktemp("tls") / "both.pem"
    authority.issue_cert("127.0.0.1").private_key_and_cert_chain_pem.write_to_path(pem)
    flags = ["--grpc-port", 0, "--tls-cert", pem, "--api-keys", "secret", "--max-keys", 10, "--max-body-mb", 0.5]
    with Server(sample_url, *flags, "--access-log", verify=False) as server:
        server.http.headers.update(KEY)
        credentials = grpc.ssl_channel_credentials(authority.cert_pem.bytes())
        with grpc.secure_channel(grpc_address(server), credentials, NO_PROXY) as channel:
            yield server, channel
    assert "Traceback" not in server.log and "secret" not in server.log


def test_keys_come_typed_or_raw_and_rows_go_raw(served):
    _, channel = served
    rows = field(6, USERS[0].tobytes()) + field(6, b"\x01")
    assert call(channel, "ModelInfer", SEVEN).endswith(rows)
    assert call(channel, "ModelInfer", request(raw=[np.int64(7).tobytes()])).endswith(rows)
    assert call(channel, "ModelInfer", request(contents=field(8, b"7"), datatype=b"BYTES")).endswith(rows)
    word = request(b"words", contents=field(8, b"\xff\x00"), datatype=b"BYTES")
    assert WORDS[3].tobytes() in call(channel, "ModelInfer", word)
    assert (USERS[0] * 2).tobytes() in call(channel, "ModelInfer", SEVEN + field(2, b"canary"))


def test_a_search(served):
    def parameter(name, value):
        return field(4, field(1, name) + field(2, value))

    best = field(1, b"best") + field(2, b"BYTES") + field(3, b"\0") + parameter(b"top", b"\x10\x02")
    best += parameter(b"table", field(3, b"words")) + parameter(b"dot", field(3, b"words"))
    reply = call(
        served[1], "ModelInfer", request(b"words", contents=field(8, b"7"), datatype=b"BYTES") + field(5, best)
    )
    keys, scores = b"\1\0\0\0" + b"7" + b"\2\0\0\0" + b"\xff\x00", WORDS[[4, 3]] @ WORDS[4]
    assert b"best.keys" in reply and reply.endswith(field(6, keys) + field(6, scores.tobytes()))


def test_only_the_probes_need_no_key_and_all_need_tls(served):
    server, channel = served
    assert call(channel, "ServerLive", metadata=[]) == call(channel, "ServerReady", metadata=[]) == YES
    for method in ("ModelInfer", "ModelReady", "ModelMetadata", "ModelConfig", "ServerMetadata", "RepositoryIndex"):
        for metadata in ([], [("authorization", "Bearer wrong")]):
            assert refusal(channel, method, metadata=metadata) == (StatusCode.UNAUTHENTICATED, "unauthorized")
    assert [call(channel, "ModelReady", field(1, name)) for name in (b"ranker", b"other")] == [YES, NO]
    with grpc.insecure_channel(grpc_address(server), NO_PROXY) as plain:
        assert refusal(plain, "ServerLive")[0] == StatusCode.UNAVAILABLE
    assert scrape(server)["kvexport_requests_total", SERVICE + "ModelInfer", "401"] == 2


REFUSED = {
    "not protobuf": (b"\xff", StatusCode.INVALID_ARGUMENT, "malformed_body"),
    "not UTF-8": (request(model=b"\xff"), StatusCode.INVALID_ARGUMENT, "malformed_body"),
    "a table that is not UTF-8": (request(b"\xff"), StatusCode.INVALID_ARGUMENT, "invalid_request"),
    "no model": (SEVEN + field(1, "é".encode() * 9000), StatusCode.NOT_FOUND, "model_not_found"),
    "no keys": (request(), StatusCode.INVALID_ARGUMENT, "invalid_request"),
    "the wrong field": (request(contents=field(2, b"\x07")), StatusCode.INVALID_ARGUMENT, "invalid_request"),
    "typed and raw": (SEVEN + field(7, bytes(8)), StatusCode.INVALID_ARGUMENT, "invalid_request"),
    "a raw part too many": (request(raw=[bytes(8)] * 2), StatusCode.INVALID_ARGUMENT, "invalid_request"),
    "many keys": (request(count=11, raw=[bytes(88)]), StatusCode.RESOURCE_EXHAUSTED, "too_many_keys"),
    "many inputs": (field(5, b"") * 100_000, StatusCode.RESOURCE_EXHAUSTED, "too_many_keys"),
}


@pytest.mark.parametrize("case", REFUSED)
def test_a_bad_request_is_refused(served, case):
    body, *expected = REFUSED[case]
    assert list(refusal(served[1], "ModelInfer", body)) == expected


@pytest.mark.parametrize("compression", [grpc.Compression.NoCompression, grpc.Compression.Gzip])
def test_a_large_request_is_refused(served, compression):
    body = request(raw=[bytes(1 << 20)])
    assert refusal(served[1], "ModelInfer", body, compression=compression)[0] == StatusCode.RESOURCE_EXHAUSTED


@pytest.mark.parametrize(
    "body",
    [field(5, b"") * 250_000, request(contents=field(3, bytes(500_000))), request(contents=field(8, b"") * 250_000)],
    ids=["inputs", "integers", "strings"],
)
def test_values_are_counted_before_the_message_is_parsed(body):
    with pytest.raises(TooManyKeysError):
        parse_inference(body + b"\xff", Settings(max_keys=10))  # The parser would refuse that last byte.


def test_the_fullest_request_is_within_the_count_of_values():
    for datatype, contents in ((b"INT64", field(3, varint(2**62) * 100_000)), (b"BYTES", field(8, b"key") * 100_000)):
        _, inference = parse_inference(request(count=100_000, contents=contents, datatype=datatype), Settings())
        assert len(inference.lookup.tables["user"].keys) == 100_000


def test_the_trailers_name_the_request_and_the_version(served):
    server, channel = served
    _, done = channel.unary_unary(SERVICE + "ModelInfer").with_call(SEVEN, metadata=[*KEY, ("x-request-id", "r7")])
    assert dict(done.trailing_metadata()) == {"x-request-id": "r7", "kvexport-version": "1"}
    assert "version=1 id=r7" in server.log


def test_a_client_that_leaves_is_no_fault_of_the_server(served):
    def counted():
        return sum(n for key, n in scrape(server).items() if key[:2] == ("kvexport_requests_total", route))

    (server, channel), route, slow = served, SERVICE + "ModelConfig", queue.SimpleQueue()
    before = counted()
    reply = channel.stream_unary(route).future(iter(slow.get, None), metadata=KEY)
    call(channel, "ServerLive")
    reply.cancel()
    slow.put(None)
    wait_until(lambda: counted() > before, "the call to be counted")
    assert ("kvexport_requests_total", route, "500") not in scrape(server)


def test_a_second_server_cannot_share_the_port(served, sample_url):
    command = Server(sample_url, "--port", 0, "--grpc-port", grpc_address(served[0]).split(":")[1]).command
    result = subprocess.run(command, capture_output=True, text=True, timeout=60)
    assert result.returncode and "Choose another --grpc-port" in result.stderr


def test_workers_share_the_port_and_finish_their_calls_before_they_stop(sample_url):
    def refuses():
        try:
            return not call(channel, "ServerLive")
        except grpc.RpcError:
            return True

    with (
        Server(sample_url, "--grpc-port", 0, "--workers", 2, "--drain-timeout", 60) as server,
        grpc.insecure_channel(grpc_address(server), NO_PROXY) as channel,
    ):
        assert USERS[0].tobytes() in call(channel, "ModelInfer", SEVEN)
        slow = queue.SimpleQueue()
        reply = channel.stream_unary(SERVICE + "ModelInfer").future(iter(slow.get, None), timeout=60)
        wait_until(lambda: ("kvexport_requests_total", SERVICE + "ModelInfer", "200") in scrape(server), "the count")
        call(channel, "ServerLive")  # It follows the slow call on one connection, so that has begun.
        server.process.terminate()
        wait_until(refuses, "the server to refuse new calls")
        slow.put(SEVEN)
        slow.put(None)
        assert USERS[0].tobytes() in reply.result()
        assert server.process.wait(60) == 0
    assert "Traceback" not in server.log
