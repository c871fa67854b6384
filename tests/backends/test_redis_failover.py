"""Redis Cluster and Sentinel: placement, resharding and failover, on real servers."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress

import pytest

from kvexport.backends.connect import open_backend
from kvexport.backends.contract import Load
from kvexport.backends.errors import StoreError
from kvexport.backends.redis.keys import KeyNames
from tests.backends.records import Table, make_records, strings
from tests.support.redis import HOST, RedisCluster, Sentinel, free_port, wait_until


def readable(table):
    """Right rows or an error, never anything else."""
    with suppress(StoreError):
        table.check()
        return True
    return False


@pytest.mark.parametrize(("prefix", "stored"), [("plain", "plain"), ("{app}", "%7Bapp%7D")])
def test_buckets_spread_over_the_primaries(redis_cluster, prefix, stored):
    backend = open_backend(f"{redis_cluster.url}?prefix={prefix}")
    assert backend.bucket_count(Load(10, 8, 64)) == 1
    buckets = backend.bucket_count(Load(1000, 8, 64))
    table = Table(backend.shelf("spread"), buckets, rows=2)
    table.check()
    shares = [len(node.client().keys(f"{stored}:*:{table.name}:*")) for node in redis_cluster.primaries]
    assert shares == pytest.approx([buckets / 3] * 3, rel=0.15)


def test_any_node_will_do_as_a_seed(redis_cluster, cluster_url):
    table = Table(open_backend(cluster_url).shelf("ranker"), buckets=8)
    table.check(open_backend(cluster_url.replace(redis_cluster.url, redis_cluster.replicas[1].url)).shelf("ranker"))


def test_room_is_checked_on_every_primary(redis_cluster):
    small = redis_cluster.primaries[2]
    small.client().config_set("maxmemory", "500mb")
    try:
        open_backend(redis_cluster.url).check_room([Load(2_000_000, 8, 256)])
        with pytest.raises(StoreError, match=f"not enough memory.*{small.port}"):
            open_backend(redis_cluster.url).check_room([Load(5_000_000, 8, 256)])
    finally:
        small.client().config_set("maxmemory", 0)


def test_resharding():
    with RedisCluster(replicas=False) as cluster:
        shelf = open_backend(cluster.url).shelf("ranker")
        table = Table(shelf, buckets=8)
        shelf.swap_catalog(None, b"0")
        keys = KeyNames("kvexport")
        slots = [keys.catalogs.slot, keys.objects("ranker").slot, keys.bucket("ranker", table.name, 3).slot]
        for swap, slot in enumerate(slots):
            with cluster.migrating(slot, next(node for node in cluster.nodes if node is not cluster.owner(slot))):
                table.check()
                written = Table(shelf, buckets=8)
                assert shelf.swap_catalog(b"%d" % swap, b"%d" % (swap + 1))
            written.check()
            assert (shelf.open_segment(table.name).count(), shelf.catalog()) == (800, b"%d" % (swap + 1))
        errors = {name for node in cluster.nodes for name in node.client().info("errorstats")}
        assert {"errorstat_ASK", "errorstat_MOVED"} <= errors


def ride_through(url, outage):
    """Start a segment, lose the primary of its first bucket, and finish it while a reader keeps asking."""
    shelf = open_backend(url).shelf("ranker")
    table = Table(open_backend(url, timeout=1).shelf("ranker"), buckets=8)
    assert shelf.swap_catalog(None, b"before")
    keys, values = make_records(10_000, 256)
    with closing(shelf.create_segment("rows", range(8))) as writer, ThreadPoolExecutor() as pool, outage():
        reader = pool.submit(wait_until, lambda: readable(table), "reads to recover")
        writer.write(0, keys, values)
        writer.seal()
        reader.result()
        assert shelf.swap_catalog(b"before", b"after")
        assert list(shelf.fetch([(shelf.open_segment("rows"), 0, strings(keys))])) == strings(values)


@pytest.mark.heavy
@pytest.mark.parametrize("outage", ["killed", "frozen"])
def test_cluster_failover(outage):
    with RedisCluster("--cluster-replica-validity-factor", 0, node_timeout=1500) as cluster:
        ride_through(cluster.url, getattr(cluster.primaries[0], outage))


@pytest.mark.heavy
def test_sentinel_failover():
    with Sentinel() as group:
        url = group.url.replace("://", f"://{HOST}:{free_port()},") + "/2"  # The first Sentinel is down.
        ride_through(url, group.primary.killed)
        assert group.replica.client(db=2).dbsize() > 0 == group.replica.client().dbsize()
        with pytest.raises(StoreError, match="no service named 'other'"):
            open_backend(group.url.replace(group.service, "other"), timeout=0.2).models()


def test_the_catalog_follows_a_planned_sentinel_failover():
    with Sentinel() as group:
        shelf = open_backend(group.url).shelf("ranker")
        assert shelf.swap_catalog(None, b"before")
        sentinel = group.sentinel.client()
        sentinel.execute_command("SENTINEL", "FAILOVER", group.service)
        ask = ("SENTINEL", "GET-MASTER-ADDR-BY-NAME", group.service)
        wait_until(lambda: int(sentinel.execute_command(*ask)[1]) == group.replica.port, "the failover")
        assert shelf.swap_catalog(b"before", b"after")
        assert open_backend(group.replica.url).shelf("ranker").catalog() == b"after"
