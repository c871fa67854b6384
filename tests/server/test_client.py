"""Both clients against a real server, with the snapshot as the oracle."""

import asyncio
import re
import socket
import subprocess
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path

import httpx
import ml_dtypes
import numpy as np
import pytest
import trustme
from numpy.testing import assert_array_equal

import kvexport
from kvexport.server.client.entries import Entry
from tests.support.redis import HOST, free_port, wait_until
from tests.support.server import Server
from tests.support.tables import random_table, write_table

KEYS, VECTORS = random_table(500)
EDGES = [0, -1, 2**53 + 1, 2**63 - 1, -(2**63)]
WORDS = ["", "naïve", b"\xff\x00", "x" * 600]
TENSORS = {
    "dense/kernel": np.arange(24, dtype=np.float32).reshape(2, 3, 4),
    "..": np.array(7),
    "a b?#%2F/../é": np.arange(3).astype(ml_dtypes.bfloat16),
    "texts": np.array([[b"a\x00", b""], [b"\xff", b"b"]], object),
    "empty": np.zeros((0, 3)),
}


@pytest.fixture(scope="module")
def store(tmp_path_factory):
    with kvexport.open_store(tmp_path_factory.mktemp("client") / "store") as store:
        with store.writer("m", default_vector="t=9") as writer:
            writer.add_rows("t", KEYS, VECTORS)
            writer.add_rows("edges", EDGES, VECTORS[:5].astype(ml_dtypes.bfloat16))
            writer.add_rows("unsigned", [2**64 - 1], VECTORS[:1].astype(np.float16))
            writer.add_rows("words", WORDS, VECTORS[:4])
            for name, values in TENSORS.items():
                writer.add(name, values)
        write_table(store, KEYS, -VECTORS, stage=True, label="canary", allow_changes=True)
        yield store


@pytest.fixture(scope="module")
def server(store):
    with Server(store.location, "--max-keys", 200, "--max-body-mb", 0.01, "--access-log") as server:
        yield server


class Awaited:
    def __init__(self, client, loop):
        self._client, self._loop = client, loop

    def __getattr__(self, name):
        return lambda *args, **kwargs: self._loop.run_until_complete(getattr(self._client, name)(*args, **kwargs))


@pytest.fixture(params=["sync", "async"])
def connect(request):
    with ExitStack() as stack:
        loop = asyncio.new_event_loop()
        stack.callback(loop.close)

        def connect(url, **options):
            if request.param == "sync":
                return stack.enter_context(kvexport.Client(url, **options))
            client = Awaited(kvexport.AsyncClient(url, **options), loop)
            stack.callback(client.aclose)
            return client

        yield connect


@pytest.fixture
def client(connect, server):
    return connect(server.url)


@contextmanager
def proxy(server, before=lambda number: None):
    """`before` may act ahead of a request, or answer it: with a status, or "hang up". Gives the URL and the callers."""
    callers = []

    class Handler(BaseHTTPRequestHandler):
        protocol_version = "HTTP/1.1"
        disable_nagle_algorithm = True

        def do_POST(self):
            body = self.rfile.read(int(self.headers["content-length"]))
            callers.append(self.client_address)
            if (action := before(len(callers))) == "hang up":
                self.close_connection = True
                return
            reply = (
                httpx.Response(action, html="<p>")
                if action
                else server.http.post(self.path, content=body, headers=dict(self.headers))
            )
            self.send_response(reply.status_code)
            for name in ("content-type", "content-length"):
                self.send_header(name, reply.headers[name])
            self.end_headers()
            self.wfile.write(reply.content)

    with ThreadingHTTPServer((HOST, 0), Handler) as http:
        threading.Thread(target=http.serve_forever, args=(0.01,), daemon=True).start()
        yield f"http://{HOST}:{http.server_port}", callers
        http.shutdown()


def assert_same(rows, expected):
    assert_array_equal(rows.vectors, expected.vectors, strict=True)
    assert_array_equal(rows.found, expected.found, strict=True)
    assert rows.vectors.flags.writeable


BAGS = [KEYS[start : start + start % 7].tolist() + [5] * (start % 2) for start in range(300)]
LOOKUPS = [
    ("t", [KEYS[3], 5, KEYS[3]], {}),
    ("t", np.tile(KEYS, 3), {"dtype": "float16"}),
    ("t", range(4), {"missing": "default"}),
    ("t", [], {}),
    ("t", [], {"combiner": "sum"}),
    ("t", BAGS, {"combiner": "mean", "weights": [np.arange(1, len(bag) + 1) for bag in BAGS]}),
    ("t", [[]] * 300, {"combiner": "max"}),
    ("t", KEYS.reshape(-1, 5), {"combiner": "sqrtn"}),
    ("t", KEYS, {"combiner": "sum", "offsets": [0, *range(0, 500, 3), 500], "weights": np.arange(500) / 4}),
    ("t", np.abs(KEYS), {"combiner": "mean", "offsets": np.arange(0, 500, 5), "weights": np.arange(1, 501) / 7}),
    ("words", WORDS, {"combiner": "sum", "offsets": [0, 1]}),
    ("edges", [*EDGES, 2**53, "-1"], {}),
    ("unsigned", np.array([2**64 - 1, 1], np.uint64), {}),
    ("words", [*WORDS, np.str_("naïve"), "absent"] * 30, {}),
    ("texts", [1, 9], {}),
]


@pytest.mark.parametrize("max_keys", [7, 20_000])
def test_lookups_equal_the_snapshots_however_they_are_split(connect, server, store, max_keys):
    client, snapshot = connect(server.url, max_keys=max_keys), store.snapshot("m")
    for table, keys, options in LOOKUPS:
        assert_same(client.lookup("m", table, keys, **options), snapshot.lookup(table, keys, **options))


def test_several_tables(client, store):
    tables = {"t": {"keys": BAGS, "combiner": "sum"}, "unsigned": [], "edges": EDGES * 90, "words": iter(WORDS)}
    rows, snapshot = client.lookup_many("m", tables, dtype="float32"), store.snapshot("m")
    assert {name: table.version for name, table in rows.items()} == dict.fromkeys(tables, 1)
    assert_same(rows["t"], snapshot.lookup("t", BAGS, combiner="sum"))
    assert_same(rows["edges"], snapshot.lookup("edges", EDGES * 90, dtype="float32"))
    assert_same(rows["words"], snapshot.lookup("words", WORDS))
    assert rows["unsigned"].vectors.shape == (0, 8)


@pytest.mark.parametrize("max_keys", [1, 7, 20_000])
def test_scores_equal_the_snapshots_however_they_are_split(connect, server, store, max_keys):
    tables = {
        "to one": {"table": "t", "keys": KEYS[:150], "dot": "history"},
        "none": {"table": "t", "keys": [], "dot": "history"},
        "history": {"table": "t", "keys": [KEYS[:120]], "combiner": "mean"},
        "in pairs": {"table": "t", "keys": BAGS[:40], "combiner": "sum", "cosine": "t"},
        "t": KEYS[100:140],
        "more pairs": {"table": "t", "keys": KEYS[:40], "dot": "t"},
        "to a vector": {"table": "words", "keys": WORDS * 3, "cosine": VECTORS[0]},
        "to doubles": {"table": "words", "keys": WORDS, "cosine": [0.1] * 8},
    }
    rows = connect(server.url, max_keys=max_keys).lookup_many("m", tables)
    assert list(rows) == list(tables)
    for name, expected in store.snapshot("m").lookup_many(tables).items():
        assert_same(rows[name], expected)


def test_more_entries_than_a_request_may_have(client):
    assert len(client.lookup_many("m", {str(number): {"table": "t", "keys": []} for number in range(1100)})) == 1100


@pytest.mark.parametrize(
    ("entry", "message"),
    [({"dot": "two"}, "against the 2"), ({"dot": "absent"}, "entry of vectors"), ({"dots": 1}, "can only have")],
)
def test_entries_that_do_not_fit_are_refused_though_their_portions_would(connect, server, entry, message):
    with pytest.raises(ValueError, match=message):
        connect(server.url, max_keys=2).lookup_many(
            "m", {"t": {"keys": [1, 2, 3]} | entry, "two": {"table": "t", "keys": [1, 2]}}
        )


def test_bags_go_in_binary():
    entry = Entry({"keys": [[1, 2], [3]], "combiner": "sum", "weights": [[1, 0.5], [2]]}).part(0, 2)
    expected = np.int64([1, 2, 3]), np.int64([0, 2]), np.float32([1, 0.5, 2])
    assert [entry.keys, entry.offsets, entry.weights] == [array.tobytes() for array in expected]


@pytest.mark.parametrize("version", [2, "canary"])
def test_another_version(client, version):
    vectors, _, number = client.lookup("m", "t", KEYS, version=version)
    assert number == client.describe("m", version).version == 2
    assert_array_equal(vectors, -VECTORS)


@pytest.mark.parametrize("version", [None, 2, "canary"])
def test_the_contents_of_a_version(client, version):
    contents, described = client.contents("m", version), client.describe("m", version)
    for field in "model", "version", "tables", "tensors":
        assert getattr(contents, field) == getattr(described, field)
    with pytest.raises(kvexport.NotFoundError, match="no version"):
        client.contents("m", 9)


def test_tensors_and_descriptions(client, store):
    for name, values in TENSORS.items():
        assert_array_equal(client.tensor("m", name), values, strict=True)
    for index in (1, np.s_[:, ::-2, -1], np.s_[1:]):
        assert_array_equal(client.tensor("m", "dense/kernel", index), TENSORS["dense/kernel"][index])
    described = client.describe("m")
    assert "m" in client.models()
    assert (described.tables, described.versions) == (store.snapshot("m").tables, store.history("m").versions)


@pytest.mark.parametrize(
    ("kind", "arguments", "options"),
    [
        ("model", ("absent", "t", [1]), {}),
        ("model", ("../m", "t", [1]), {}),
        ("version", ("m", "t", [1]), {"version": 9}),
        ("table", ("m", "absent", []), {}),
        ("key", ("m", "t", [*KEYS, 5]), {"missing": "error"}),
    ],
)
def test_what_is_not_found(client, kind, arguments, options):
    with pytest.raises(kvexport.NotFoundError) as caught:
        client.lookup(*arguments, **options)
    assert caught.value.kind == kind


@pytest.mark.parametrize(
    ("table", "keys", "options", "message"),
    [
        ("t", np.array([1.5]), {}, "1.5"),
        ("t", [np.True_], {}, "True"),
        ("t", [2**64], {}, "range"),
        ("t", [object()], {}, "neither"),
        ("unsigned", np.array([-1]), {}, "-1"),
        ("unsigned", [[-1]], {"combiner": "sum"}, "-1"),
        ("t", np.array([2**63], np.uint64), {}, "range"),
        ("t", [1, True], {}, "True"),
        ("words", [1], {}, "strings"),
        ("words", "word", {}, "list"),
        ("t", [1], {"weights": [1]}, "combiner"),
        ("t", [[1, 2]], {"combiner": "sum", "weights": [[1]]}, "weights"),
        ("t", [[1], range(201)], {"combiner": "sum"}, "--max-keys"),
    ],
)
def test_a_bad_request(client, table, keys, options, message):
    with pytest.raises(ValueError, match=message):
        client.lookup("m", table, keys, **options)


@pytest.mark.parametrize("prune", [False, True])
def test_a_split_lookup_stays_on_one_version(connect, server, store, tmp_path, prune):
    """If that version is pruned midway, it starts over on the new one."""
    model = f"swap-{tmp_path.name}"
    write_table(store, KEYS, VECTORS, model)

    def swap(number):
        if number == 2:
            write_table(store, KEYS, -VECTORS, model, keep=1 if prune else None)
            wait_until(lambda: server.http.get(f"/v1/models/{model}/tables/t?key=1").json().get("version") == 2, "v2")

    with proxy(server, swap) as (url, callers):
        rows = connect(url, max_keys=100).lookup(model, "t", KEYS)
    assert rows.version == (2 if prune else 1)
    assert_array_equal(rows.vectors, -VECTORS if prune else VECTORS)
    assert len(callers) >= 5
    assert len(set(callers)) == 1  # One connection.


def test_passing_failures_are_retried(connect, server):
    with proxy(server, {1: 503, 2: "hang up", 3: 429}.get) as (url, _):
        assert_array_equal(connect(url).lookup("m", "t", KEYS[:3]).vectors, VECTORS[:3])


@pytest.mark.parametrize(("status", "tries"), [(503, 3), (500, 1), (404, 1), (200, 1)])
def test_a_lasting_failure_is_a_store_error(connect, server, status, tries):
    with proxy(server, lambda _: status) as (url, callers), pytest.raises(kvexport.StoreError, match=url):
        connect(url, retries=2).lookup("m", "t", [1])
    assert len(callers) == tries


def test_no_server_and_a_silent_one(connect):
    with pytest.raises(kvexport.StoreError, match=f"from http://{HOST}.*ConnectError"):
        connect(f"http://user:secret@{HOST}:{free_port()}", retries=1).models()
    with socket.create_server((HOST, 0)) as silent, pytest.raises(kvexport.StoreError, match="Timeout"):
        connect(f"http://{HOST}:{silent.getsockname()[1]}", timeout=0.1, retries=0).models()


def test_a_deadline_ends_a_call_whatever_the_server_does(connect, server):
    def trickle():
        with listener.accept()[0] as connection, suppress(OSError):
            connection.sendall(b"HTTP/1.1 200 OK\r\ncontent-length: 1000000\r\n\r\n")
            while not ended.wait(0.01):
                connection.sendall(b" ")

    ended = threading.Event()
    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=trickle, daemon=True).start()
        client = connect(f"http://{HOST}:{listener.getsockname()[1]}", timeout=3600, retries=10**6, deadline=0.2)
        for _ in ("trickling", "silent"):
            with pytest.raises(kvexport.StoreError, match="Timeout"):
                client.models()
        ended.set()
    with proxy(server, lambda _: 503) as (url, _), pytest.raises(kvexport.StoreError):
        connect(url, retries=10**6, deadline=0.2).lookup("m", "t", [1])


def test_it_fails_over_and_stays_with_the_server_that_answers(connect, server):
    with proxy(server, lambda _: 503) as (failing, callers):
        client = connect([f"http://{HOST}:{free_port()}", failing, f"{server.url}/"], retries=0, max_keys=100)
        for _ in range(2):
            assert_array_equal(client.lookup("m", "t", KEYS).vectors, VECTORS)
    assert len(callers) == 1
    with socket.create_server((HOST, 0)) as silent:
        client = connect([f"http://{HOST}:{silent.getsockname()[1]}", server.url], timeout=3600, deadline=2)
        assert "m" in client.models()


def test_headers_go_with_every_request(connect, server):
    numbers = iter(range(9))
    connect(server.url, headers={"X-Request-Id": "fixed"}).models()
    connect(server.url, headers=lambda: {"X-Request-Id": f"call-{next(numbers)}"}).models()
    assert "id=fixed" in server.log and "id=call-0" in server.log


def test_tls_and_api_keys(connect, store, tmp_path):
    authority, ca, pem = trustme.CA(), tmp_path / "ca.pem", tmp_path / "server.pem"
    authority.cert_pem.write_to_path(ca)
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem)
    trust = httpx.create_ssl_context()
    authority.configure_trust(trust)
    with Server(store.location, "--tls-cert", pem, env={"KVEXPORT_API_KEYS": "sésame"}, verify=trust) as server:
        assert connect(server.url, api_key="sésame\n", ca_bundle=ca).lookup("m", "t", KEYS).found.all()
        with pytest.raises(ValueError, match="API key"):
            connect(server.url, api_key="wrong", ca_bundle=ca).models()
        with pytest.raises(kvexport.StoreError, match="CERTIFICATE_VERIFY_FAILED"):
            connect(server.url, api_key="sésame", retries=0).models()
        assert server.stop() == 0 and "timeout graceful shutdown exceeded" not in server.log


def test_threads_and_tasks_can_share_a_client(server):
    async def gather():
        async with kvexport.AsyncClient(server.url) as client:
            return await asyncio.gather(*(client.lookup("m", "t", [key]) for key in KEYS[:40]))

    with kvexport.Client(server.url) as client, ThreadPoolExecutor(8) as pool:
        threaded = list(pool.map(lambda key: client.lookup("m", "t", [key]), KEYS[:40]))
    for results in (threaded, asyncio.run(gather())):
        assert_array_equal(np.concatenate([rows.vectors for rows in results]), VECTORS[:40])


def test_it_imports_no_web_framework_and_no_store_driver():
    script = "import sys, kvexport; kvexport.Client(); print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert "httpx" in loaded
    assert not {"fastapi", "starlette", "uvicorn", "redis", "lmdb", "rocksdict"} & set(loaded)


def test_the_manuals_examples(server, store):
    root, names = Path(__file__).parents[2], {}
    store.export(root / "examples" / "recommender.npz")
    section = (root / "docs/reference/http.md").read_text().partition("\n## The Python client")[2]
    (code,) = re.findall(r"```python\n(.*?)```", section, re.DOTALL)
    exec(code.replace("http://127.0.0.1:8000", server.url), names)
    assert names["rows"].found.tolist() == [True, True, False]
    assert names["found"]["best"].keys.shape == (5,)
