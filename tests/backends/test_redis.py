"""One Redis server as it is really run: shared, limited, locked down, restarted and frozen."""

import select
import socket
import threading
import traceback
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from urllib.parse import quote

import pytest
import trustme

from kvexport.backends.connect import open_backend
from kvexport.backends.contract import Load
from kvexport.backends.errors import StoreError
from kvexport.backends.redis.keys import SLOTS, KeyNames
from tests.backends.records import Table, make_records, scan_all
from tests.backends.redis_memory import Memory, read_everything, shelf_at, use_everything
from tests.support.redis import HOST, RedisServer, free_port, wait_for_replica, wait_until

# The commands that docs/guides/stores.md lists.
READER = "+select +cluster|slots +asking +ping +hget +hkeys +hmget +hscan +hlen +exists +getrange"
WRITER = f"{READER} +hset +hdel +hexists +set +unlink +eval +role +wait +info +config|get"


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


class TestMemory(Memory):
    pass


def test_key_names():
    keys = KeyNames("kvexport")
    assert keys.catalogs.name == b"kvexport:{catalogs}"
    assert keys.objects("ranker").name == b"kvexport:{ranker}:objects"
    assert keys.blob("ranker", "a.manifest").name == b"kvexport:{a.manifest}:ranker:blob"
    assert keys.bucket("ranker", "a.rows", 1).name == b"kvexport:{bdpc}:ranker:a.rows:1"
    assert all(keys.bucket("m", "s", bucket).slot == bucket * 10125 % SLOTS for bucket in range(SLOTS))


def test_only_the_database_and_prefix_in_the_url_are_touched(server):
    other = server.client(db=3)
    other.set("theirs", "kept")
    table = use_everything(f"{server.url}/3?prefix=ours")
    assert server.client().dbsize() == 0
    assert open_backend(f"{server.url}/3").models() == []
    table.shelf.remove(table.shelf.names())
    assert sorted(other.keys()) == [b"ours:{catalogs}", b"theirs"]
    with pytest.raises(StoreError, match="out of range"):
        open_backend(f"{server.url}/99").models()


def test_connections_carry_the_client_name(server):
    with closing(open_backend(f"{server.url}?client_name=ranker")) as backend:
        backend.models()
        assert "ranker" in [client["name"] for client in server.client().client_list()]


def test_unix_socket(tmp_path_factory):
    path = tmp_path_factory.mktemp("unix") / "s"
    with RedisServer("--unixsocket", path) as server:
        use_everything(f"unix://{path}?db=2")
        assert server.client(db=2).dbsize() > 0


def test_tls_with_least_privileged_users(tmp_path, caplog):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(tmp_path / "ca.pem")
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(tmp_path / "server.pem")
    config = f"""
        tls-port {port}
        tls-cert-file {tmp_path}/server.pem
        tls-key-file {tmp_path}/server.pem
        tls-auth-clients no
        user default off
        user writer on >p@ss/w ~kvexport:* {WRITER}
        user reader on >r ~kvexport:* {READER}
    """
    with RedisServer(config=config):
        where = f"{HOST}:{port}/1?ssl_ca_certs={tmp_path}/ca.pem"
        table = use_everything(f"rediss://writer:p%40ss%2Fw@{where}")
        read_everything(f"rediss://reader:r@{where}", table)
        read_everything(f"rediss://reader:r@{where}&client_name=ranker", table)
        assert caplog.text.count("refused the client_name") == 1
        with pytest.raises(StoreError, match="lacks a permission"):
            shelf_at(f"rediss://reader:r@{where}").put("blob", [b"x"])
        with pytest.raises(StoreError, match="ssl_ca_certs"):
            shelf_at(f"rediss://reader:r@{HOST}:{port}").catalog()
        table.shelf.remove(table.shelf.names())


def test_tls_with_a_certificate_of_the_client(tmp_path):
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(ca := tmp_path / "ca.pem")
    authority.issue_cert(HOST).private_key_and_cert_chain_pem.write_to_path(pem := tmp_path / "both.pem")
    config = f"tls-port {port}\ntls-cert-file {pem}\ntls-key-file {pem}\ntls-ca-cert-file {ca}\ntls-protocols TLSv1.2"
    with RedisServer(config=config):
        url = f"rediss://{HOST}:{port}?timeout=0.5&ssl_certfile={pem}&ssl_keyfile={pem}"
        for trust in (
            "ssl_cert_reqs=none",
            f"ssl_ca_data={quote(ca.read_text())}&ssl_ciphers=HIGH&ssl_min_version=771",
            f"ssl_ca_certs={ca}&ssl_exclude_verify_flags=[VERIFY_X509_STRICT, VERIFY_X509_PARTIAL_CHAIN]",
        ):
            assert open_backend(f"{url}&{trust}").models() == []
        for wrong, message in (
            (f"rediss://{HOST}:{port}?timeout=0.5&ssl_ca_certs={ca}", "is unavailable"),
            (f"{url}&ssl_ca_certs={ca}&ssl_min_version=772", "(?i)protocol.version"),
            (f"{url}&ssl_ca_certs={ca}&ssl_include_verify_flags=VERIFY_CRL_CHECK_LEAF", "CRL"),
            (f"{url}&ssl_ca_certs={tmp_path}/absent", "cannot be used"),
        ):
            with pytest.raises(StoreError, match=message):
                open_backend(wrong).models()


def test_a_server_with_no_room_for_clients_is_waited_for():
    with RedisServer("--maxclients", 1) as server, ThreadPoolExecutor() as pool:
        with server.client() as other:
            wait_until(other.ping, "the only connection")
            models = pool.submit(open_backend(server.url, timeout=30).models)
            wait_until(lambda: other.info("stats")["rejected_connections"] > 1, "a rejection")
        assert models.result() == []


@pytest.mark.parametrize(
    ("config", "login", "message"),
    [
        ("requirepass right", ":s3cret@", "authentication failed"),
        ("requirepass right", "", "(?i)authentication"),
        ('rename-command AUTH ""', ":s3cret@", "unknown command"),  # Redis quotes the arguments.
    ],
)
def test_login_failures_hide_the_password(config, login, message):
    with RedisServer(config=config) as server, pytest.raises(StoreError, match=message) as caught:
        shelf_at(f"redis://{login}{HOST}:{server.port}").catalog()
    assert caught.value.__context__ is None
    assert "s3cret" not in "".join(traceback.format_exception_only(caught.value))


def test_a_lost_bucket_is_an_error_not_a_miss(server):
    table = Table(shelf_at(server.url), buckets=2)
    segment = table.shelf.open_segment(table.name)
    server.client().delete(KeyNames("kvexport").bucket("ranker", table.name, 1).name)
    for call in (table.fetch, segment.count, lambda: scan_all(segment, 1)):
        with pytest.raises(StoreError, match="eviction"):
            call()


def test_a_lost_row_is_noticed_by_count_and_scan(server):
    table = Table(shelf_at(server.url))
    segment = table.shelf.open_segment(table.name)
    server.client().hdel(KeyNames("kvexport").bucket("ranker", table.name, 0).name, bytes(table.keys[0]))
    for call in (segment.count, lambda: scan_all(segment, 0)):
        with pytest.raises(StoreError, match="99 records instead of 100"):
            call()


def test_rows_evicted_during_a_write_are_noticed():
    with RedisServer("--maxmemory", "6mb", "--maxmemory-policy", "allkeys-lru") as server:
        assert "allkeys-lru" in open_backend(server.url).check_room([])[1][0]
        with pytest.raises(StoreError, match="eviction"):
            Table(shelf_at(server.url), buckets=64, rows=500, value_bytes=256)


@pytest.mark.parametrize("disabled", [["CONFIG"], ["INFO"], ["CONFIG", "INFO"]])
def test_room_is_checked_with_what_commands_there_are(disabled):
    config = "".join(f'rename-command {name} ""\n' for name in [*disabled, "CLUSTER"])
    with RedisServer("--maxmemory", "10mb", config=config) as server:
        backend = open_backend(server.url)
        if len(disabled) == 2:
            assert "unchecked" in backend.check_room([Load(100_000, 8, 256)])[1][0]
        else:
            assert backend.check_room([Load(1000, 8, 256)])[1] == []
            with pytest.raises(StoreError, match="not enough memory"):
                backend.check_room([Load(100_000, 8, 256)])


def test_reads_recover_from_a_stop_a_restart_and_a_freeze():
    with RedisServer(persistent=True) as server:
        shelf = shelf_at(f"{server.url}?timeout=0.5")
        table, other = Table(shelf), Table(shelf, rows=7)
        server.restart()
        table.check()
        server.stop()
        with pytest.raises(StoreError, match="refused"):
            table.fetch()
        server.start()
        table.check()
        with server.frozen(), pytest.raises(StoreError, match="timed out"):
            table.fetch()
        other.check()  # Not the late reply to the fetch before.


def test_a_restart_that_loses_rows_fails_the_seal(server):
    keys, values = make_records(40_000, 256)
    with closing(shelf_at(server.url).create_segment("rows", range(1))) as writer:
        writer.write(0, keys[:30_000], values[:30_000])
        server.restart()
        writer.write(0, keys[30_000:], values[30_000:])
        with pytest.raises(StoreError, match="of its 40000 records"):
            writer.seal()


def test_a_thousand_callers_share_a_few_connections(server):
    table = Table(shelf_at(f"{server.url}?max_connections=8", timeout=30), rows=10)
    barrier = threading.Barrier(1000)

    def call(_):
        barrier.wait()
        table.check()

    with ThreadPoolExecutor(1000) as pool:
        list(pool.map(call, range(1000)))
    assert len(server.client().client_list()) <= 8 + 1


@contextmanager
def losing_one_reply(server, word, meanwhile):
    """A proxy that hangs up, once, instead of passing on the reply to a command that contains `word`."""
    lost = threading.Event()

    def relay(listener):
        for _ in range(2):
            with listener.accept()[0] as client, socket.create_connection((HOST, server.port)) as upstream:
                while data := (source := select.select([client, upstream], [], [])[0][0]).recv(65536):
                    (upstream if source is client else client).sendall(data)
                    if word in data and not lost.is_set():
                        upstream.recv(65536)
                        lost.set()
                        meanwhile()
                        break

    with socket.create_server((HOST, 0)) as listener:
        threading.Thread(target=relay, args=[listener], daemon=True).start()
        yield f"redis://{HOST}:{listener.getsockname()[1]}"
    assert lost.is_set()


def test_a_swap_whose_reply_is_lost_counts_once(server):
    direct = shelf_at(server.url)
    with losing_one_reply(server, b"EVAL", lambda: direct.swap_catalog(b"first", b"second")) as url:
        assert shelf_at(url).swap_catalog(None, b"first")
    assert direct.catalog() == b"second"


@pytest.mark.heavy
def test_replicas_are_waited_for(server):
    with RedisServer("--replicaof", HOST, server.port) as replica:
        wait_for_replica(server)
        table = use_everything(server.url)
        read_everything(replica.url, table)
        impatient = shelf_at(server.url, timeout=0.5)
        with replica.frozen():
            for write in (lambda: Table(impatient), lambda: impatient.put("blob", [b"x"])):
                with pytest.raises(StoreError, match="0 of its 1 replicas"):
                    write()
            assert impatient.swap_catalog(b"catalog", b"rolled back")
        with pytest.raises(StoreError, match="READONLY"):
            shelf_at(replica.url, timeout=0.5).put("blob", [b"x"])
