"""What depends on how a build of Redis counts its memory. A subclass's module has the fixture `server`."""

from contextlib import closing

import pytest

from kvexport.backends.connect import open_backend
from kvexport.backends.contract import Load
from kvexport.backends.errors import StoreError
from tests.backends.records import Table, make_records, scan_all, write_segment


def shelf_at(url, **options):
    return open_backend(url, **options).shelf("ranker")


def use_everything(url):
    backend = open_backend(url)
    shelf = backend.shelf("ranker")
    assert backend.check_room([Load(100, 8, 64)])[1] == []
    table = Table(shelf, buckets=2)
    shelf.put("blob", [b"blob"])
    assert shelf.swap_catalog(None, b"catalog")
    read_everything(url, table)
    return table


def read_everything(url, table):
    backend = open_backend(url)
    shelf = backend.shelf("ranker")
    table.check(shelf)
    segment = shelf.open_segment(table.name)
    assert (segment.count(), len(scan_all(segment, 0)[0])) == (200, 100)
    assert (backend.models(), shelf.catalog(), shelf.get("blob")) == (["ranker"], b"catalog", b"blob")


class Memory:
    @pytest.mark.parametrize(
        ("segments", "records", "value_bytes"),
        [(1, 30_000, 32), (1, 20_000, 68), (1, 9000, 256), (1, 4000, 1000), (200, 3, 560)],
    )
    def test_memory_estimate(self, server, segments, records, value_bytes):
        def used():
            memory = server.client().info("memory")
            return memory["used_memory"] - memory["mem_clients_normal"]

        use_everything(f"{server.url}?prefix=warm-up")  # Redis allocates statistics for each new command.
        before = used()
        with closing(open_backend(server.url)) as backend:
            estimate, _ = backend.check_room([Load(records, 8, value_bytes)] * segments)
            write_segment(backend.shelf("ranker"), dict.fromkeys(range(segments), make_records(records, value_bytes)))
        assert estimate == pytest.approx(used() - before, rel=0.2)

    def test_a_full_redis_still_reads_swaps_and_removes(self, server):
        shelf = shelf_at(server.url)
        table = Table(shelf)
        shelf.swap_catalog(None, b"old")
        server.client().config_set("maxmemory", 1000)
        with pytest.raises(StoreError, match="out of memory"):
            Table(shelf)
        with pytest.raises(StoreError, match="not enough memory"):
            open_backend(server.url).check_room([Load(10, 8, 64)])
        table.check()
        assert shelf.swap_catalog(b"old", b"new")
        shelf.remove(shelf.names())
        assert (shelf.catalog(), server.client().dbsize()) == (b"new", 1)
