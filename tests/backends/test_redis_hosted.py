"""The limits and habits of hosted and compatible servers, imitated with a real Redis."""

import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager

import pytest
import trustme

import kvexport
from kvexport.backends.connect import open_backend
from kvexport.backends.errors import StoreError
from kvexport.backends.redis.keys import KeyNames
from tests.backends.forks import run_in_child
from tests.backends.records import Table, make_records, strings, write_segment
from tests.support.redis import HOST, SLOTS, RedisCluster, RedisServer, free_port, proxy, wait_for_replica, wait_until
from tests.support.tables import random_table, write_table


@pytest.fixture
def server():
    with RedisServer() as server:
        yield server


@pytest.fixture
def replica(server):
    with RedisServer("--replicaof", HOST, server.port) as replica:
        wait_for_replica(server)
        yield replica


@pytest.mark.parametrize(
    ("reply", "problem"),
    [
        (b"*2\r\n$1\r\n2\r\n$1\r\nx\r\n", "a value for each field"),
        (b"+OK\r\n", "a value for each field"),
        (b"*3\r\n$1\r\n2\r\n:1\r\n$-1\r\n", "does not speak the Redis protocol"),
        (b"-ERR no \xff\r\n", "replied: ERR no"),
    ],
)
def test_a_wrong_reply_to_a_lookup_is_an_error_and_the_next_lookup_is_right(server, reply, problem):
    wrong = []
    with proxy(server, lambda words: wrong.pop() if wrong and words[0] == b"HMGET" else None) as url:
        shelf = open_backend(url).shelf("ranker")
        keys, values = make_records(2, 4)
        probes = [(shelf.open_segment(write_segment(shelf, {0: (keys, values)})), 0, strings(keys))]
        wrong.append(reply)
        with pytest.raises(StoreError, match=problem):
            shelf.fetch(probes)
        assert list(shelf.fetch(probes)) == strings(values)


def test_no_command_has_more_than_3999_arguments(server):
    with proxy(server, lambda words: b"-ERR too many arguments\r\n" if len(words) > 3999 else None) as url:
        shelf = open_backend(url).shelf("ranker")
        keys, values = make_records(10_000, 4)
        segment = shelf.open_segment(write_segment(shelf, {0: (keys, values), 1: (keys, strings(values))}))
        for bucket in (0, 1):
            assert list(shelf.fetch([(segment, bucket, strings(keys))])) == strings(values)
        server.client().hset(KeyNames("kvexport").objects("ranker").name, mapping=dict.fromkeys(range(4000), "0 0"))
        shelf.remove(shelf.names())
    assert server.client().dbsize() == 0


@pytest.mark.heavy
def test_a_role_of_two_elements_as_dragonfly_gives(server, replica):
    role = b"*2\r\n+master\r\n*1\r\n*3\r\n+127.0.0.1\r\n+6380\r\n+stable_sync\r\n"
    with proxy(server, lambda words: role if words == [b"ROLE"] else None) as url:
        Table(open_backend(url).shelf("ranker")).check()
        with replica.frozen(), pytest.raises(StoreError, match="0 of its 1 replicas"):
            Table(open_backend(url, timeout=0.5).shelf("ranker"))


def test_dragonflys_cache_mode_draws_a_warning(server):
    info = b"maxmemory:0\r\nmaxmemory_policy:eviction"
    with proxy(server, lambda words: b"$%d\r\n%b\r\n" % (len(info), info) if words == [b"INFO"] else None) as url:
        assert "may evict" in open_backend(url).check_room([])[1][0]


@pytest.mark.parametrize("write", [Table, lambda shelf: shelf.swap_catalog(None, b"catalog")])
def test_a_write_waits_until_there_are_enough_replicas(server, write):
    client = server.client()
    client.config_set("min-replicas-to-write", 1)
    with ThreadPoolExecutor() as pool:
        writing = pool.submit(write, open_backend(server.url).shelf("ranker"))
        wait_until(lambda: "errorstat_NOREPLICAS" in client.info("errorstats"), "a refusal")
        client.config_set("min-replicas-to-write", 0)
        assert writing.result()


@pytest.mark.parametrize("verb", ["WAIT", "ROLE"])
def test_a_refusal_to_wait_for_replicas_is_reported_once(server, replica, verb, caplog):
    server.client().execute_command("ACL", "SETUSER", "default", f"-{verb}")
    with kvexport.open_store(server.url) as store:
        (warning,) = write_table(store, *random_table(10)).warnings
    assert f"refuses {verb}" in warning
    caplog.clear()
    Table(open_backend(server.url).shelf("ranker")).shelf.swap_catalog(None, b"catalog")
    assert caplog.messages == [warning]


def test_a_child_forked_while_the_routes_are_looked_up_can_look_them_up(server):
    asked, stall, resume = [], threading.Event(), threading.Event()

    def answer(words):
        if words[0] == b"CLUSTER":
            asked.append(words)
            if len(asked) == 2:
                stall.set()
                resume.wait(60)

    with proxy(server, answer) as url, ThreadPoolExecutor() as pool:
        shelf = open_backend(url, timeout=60).shelf("ranker")
        shelf.catalog()
        swap = pool.submit(shelf.swap_catalog, None, b"parent")  # A swap always looks the routes up first.
        assert stall.wait(60)
        with run_in_child(shelf.swap_catalog, b"other", b"child"):
            pass
        resume.set()
        assert swap.result()
    assert len(asked) == 3


@contextmanager
def tls_cluster(directory, names, *arguments):
    """A cluster of one node that announces its IP address, with a certificate for `names`. Yields its URL."""
    authority, port = trustme.CA(), free_port()
    authority.cert_pem.write_to_path(directory / "ca.pem")
    authority.issue_cert(*names).private_key_and_cert_chain_pem.write_to_path(pem := directory / "server.pem")
    config = f"""
        tls-port {port}
        tls-cert-file {pem}
        tls-key-file {pem}
        tls-ca-cert-file {directory}/ca.pem
        tls-auth-clients no
        tls-cluster yes
        cluster-enabled yes
        cluster-port {free_port()}
        cluster-announce-ip {HOST}
    """
    with RedisServer(*arguments, config=config) as node:
        RedisCluster.command(node, "ADDSLOTSRANGE", 0, SLOTS - 1)
        wait_until(lambda: b"cluster_state:ok" in RedisCluster.command(node, "INFO"), "the cluster to form")
        yield f"rediss://localhost:{port}?ssl_ca_certs={directory}/ca.pem"


@pytest.mark.heavy
@pytest.mark.parametrize("name", ["node.invalid", HOST])
def test_a_certificate_may_carry_the_announced_hostname_or_the_address(tmp_path, name):
    with tls_cluster(tmp_path, ["localhost", name], "--cluster-announce-hostname", "node.invalid") as url:
        Table(open_backend(url).shelf("ranker")).check()


@pytest.mark.heavy
@pytest.mark.parametrize("arguments", [[], ["--cluster-announce-hostname", "node.invalid"]])
def test_a_certificate_for_another_name_is_refused_with_advice(tmp_path, arguments):
    with tls_cluster(tmp_path, ["localhost"], *arguments) as url:
        with pytest.raises(StoreError, match="cluster-announce-hostname") as caught:
            open_backend(url).models()
        assert "authority" not in str(caught.value)
        assert open_backend(f"{url}&ssl_check_hostname=false").models() == []
