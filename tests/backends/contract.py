"""What every backend must do. A suite inherits `Contract` and gives it a `url` fixture."""

import mmap
import threading
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

import numpy as np
import pytest

from kvexport.backends.connect import open_backend
from kvexport.backends.contract import MAX_BUCKETS, MAX_VALUE_BYTES, Load
from kvexport.backends.errors import StoreError
from tests.backends.forks import run_in_child
from tests.backends.records import Table, make_records, new_name, scan_all, strings, write_segment
from tests.support.redis import wait_until


class Contract:
    @pytest.fixture
    def backend(self, url):
        with closing(open_backend(url)) as backend:
            yield backend

    @pytest.fixture
    def shelf(self, backend):
        return backend.shelf("ranker")

    def test_a_new_store_is_empty(self, backend, shelf):
        assert (backend.models(), shelf.catalog(), shelf.names(), shelf.get("absent")) == ([], None, [], None)

    def test_location_opens_the_same_store(self, backend, shelf):
        shelf.swap_catalog(None, b"one")
        with closing(open_backend(backend.location)) as other:
            assert other.shelf("ranker").catalog() == b"one"

    def test_catalog_is_swapped_only_from_what_was_expected(self, shelf):
        assert not shelf.swap_catalog(b"", b"never")
        assert shelf.swap_catalog(None, b"\0\xff\r\n")
        assert not shelf.swap_catalog(None, b"never")
        assert not shelf.swap_catalog(b"other", b"\0\xff\r\n")
        assert shelf.swap_catalog(b"\0\xff\r\n", b"")
        assert shelf.catalog() == b""
        assert not shelf.swap_catalog(None, b"never")

    def test_racing_swaps_lose_no_update(self, url, shelf):
        def increment(_):
            with closing(open_backend(url)) as backend:
                own = backend.shelf("ranker")
                for _ in range(10):
                    while not own.swap_catalog(seen := own.catalog(), b"%d" % (int(seen or 0) + 1)):
                        pass

        with ThreadPoolExecutor(4) as pool:
            list(pool.map(increment, range(4)))
        assert shelf.catalog() == b"40"

    def test_models_are_kept_apart_whatever_their_names(self, backend):
        names = [".x", "-", "Ranker", "ranker", "rankeR", "catalogs", "objects", "a..b", "X" * 128]
        for name in names:
            assert backend.shelf(name).swap_catalog(None, name.encode())
            backend.shelf(name).put("same", [name.encode()])
        backend.shelf("no-catalog").put("same", [b"x"])
        assert backend.models() == sorted(names)
        for name in names:
            assert backend.shelf(name).catalog() == backend.shelf(name).get("same") == name.encode()

    @pytest.mark.parametrize("durable", [True, False])
    def test_blobs_are_joined_replaced_and_read_by_range(self, shelf, durable):
        floats = np.arange(4, dtype=np.float32)
        shelf.put("blob", [b"something longer than what replaces it"], durable=durable)
        shelf.put("blob", [b"ab", floats.data, b""], durable=durable)
        whole = b"ab" + floats.tobytes()
        assert shelf.get("blob") == whole
        for start, size in [(0, 0), (0, 1), (3, 0), (3, 5), (10, 1 << 40), (17, 1), (18, 1), (99, 1)]:
            assert shelf.get("blob", start, size) == whole[start : start + size]
            assert shelf.get("blob", start) == whole[start:]
            assert shelf.get("absent", start, size) is None

    def test_empty_and_large_blobs(self, shelf):
        large = np.random.default_rng(0).bytes(33 << 20)
        shelf.put("empty", [])
        shelf.put("large", [large])
        assert shelf.get("empty") == b""
        assert shelf.get("large") == large
        shelf.remove(["large"])

    @pytest.mark.parametrize("key_bytes", [8, 16])
    def test_fetch_keeps_order_repeats_and_gaps_across_segments(self, shelf, key_bytes):
        keys, values = make_records(30, key_bytes=key_bytes)
        first = shelf.open_segment(write_segment(shelf, {0: (keys[:10], values[:10]), 2: (keys[10:20], values[10:20])}))
        last = shelf.open_segment(write_segment(shelf, {MAX_BUCKETS - 1: (keys[20:], values[20:])}))
        asked = [(last, MAX_BUCKETS - 1, [25, 0]), (first, 0, [3, 15, 1, 3]), (first, 1, [3]), (first, 2, [])]
        probes = [(segment, bucket, strings(keys[some])) for segment, bucket, some in [*asked, (first, 2, [15])]]
        rows = strings(values)
        found = list(shelf.fetch(probes))
        assert found == [rows[25], None, rows[3], None, rows[1], rows[3], None, rows[15]]
        assert list(shelf.fetch([(first, 2, strings(keys[[12]]))])) == [rows[12]]
        assert list(shelf.fetch([])) == []
        assert scan_all(last, MAX_BUCKETS - 1) == (strings(keys[20:]), rows[20:])

    def test_awkward_bytes_come_back_exactly(self, shelf):
        names = [bytes(8), b"\r\n$8\r\n\0\0", b"#" + bytes(7), b"00000012", b"12345678", b"\xff" * 8]
        keys = np.frombuffer(b"".join(names), np.uint8).reshape(-1, 8)
        values = [b"\0", b"007", b"\r\n", b"12", b"-ERR\0\0", b"x" * 64_000]
        segment = shelf.open_segment(write_segment(shelf, {0: (keys, values), 1: (keys, keys)}))
        assert list(shelf.fetch([(segment, 0, names), (segment, 1, names)])) == values + names
        assert scan_all(segment, 0) == (names, values)

    def test_the_largest_value(self, shelf):
        keys, values = make_records(1, MAX_VALUE_BYTES)
        name = write_segment(shelf, {0: (keys, values)})
        assert list(shelf.fetch([(shelf.open_segment(name), 0, strings(keys))])) == [values.tobytes()]
        shelf.remove([name])

    def test_scan_is_ordered_bounded_and_resumable(self, shelf):
        keys, values = make_records(20_000, 500)
        name = write_segment(shelf, {4: make_records(5), 5: (keys, values), 7: make_records(5)})
        segment = shelf.open_segment(name)
        assert scan_all(segment, 5) == (strings(keys), strings(values))
        assert max(sum(map(len, batch)) for _, batch in segment.scan(5)) <= 5 << 20
        assert scan_all(segment, 5, bytes(keys[19_000]))[0] == strings(keys[19_000:])
        assert scan_all(segment, 5, bytes(keys[19_000]) + b"\0")[0] == strings(keys[19_001:])
        assert scan_all(segment, 5, b"\xff" * 8) == scan_all(segment, 6) == ([], [])
        assert list(shelf.fetch([(segment, 5, strings(keys))])) == strings(values)
        assert segment.count() == 20_010
        shelf.remove([name])

    def test_thousands_of_buckets(self, shelf):
        table = Table(shelf, buckets=4096, rows=1)
        table.check()
        assert shelf.open_segment(table.name).count() == 4096

    def test_a_segment_without_records(self, shelf):
        keys, values = make_records(1)
        with closing(shelf.create_segment("empty", range(2))) as writer:
            writer.write(0, keys[:0], values[:0])
            writer.seal()
        segment = shelf.open_segment("empty")
        assert (segment.count(), list(segment.scan(0)), list(shelf.fetch([(segment, 1, strings(keys))]))) == (
            0,
            [],
            [None],
        )

    def test_a_writer_keeps_no_reference_to_its_buffers(self, shelf):
        keys, values = (array.copy() for array in make_records(10))
        asked, expected = keys.copy(), strings(values)
        with closing(shelf.create_segment("reused", range(1))) as writer:
            writer.write(0, keys, values)
            keys[:] = values[:] = 0
            writer.seal()
        assert list(shelf.fetch([(shelf.open_segment("reused"), 0, strings(asked))])) == expected

    def test_a_repeated_key_is_refused(self, shelf):
        keys, values = make_records(3)
        with pytest.raises(StoreError):
            write_segment(shelf, {0: (keys[[0, 1, 1]], values)})

    @pytest.mark.parametrize("state", ["unknown", "unsealed", "removed"])
    def test_only_a_whole_segment_can_be_read(self, shelf, state):
        keys, values = make_records(5000, 256)
        name = new_name()
        if state != "unknown":
            with closing(shelf.create_segment(name, range(1))) as writer:
                writer.write(0, keys, values)
                if state == "removed":
                    writer.seal()
                    shelf.remove([name])
        with pytest.raises(StoreError):
            shelf.fetch([(shelf.open_segment(name), 0, strings(keys[:1]))])
        with pytest.raises(StoreError):
            list(shelf.open_segment(name).scan(0))
        with pytest.raises(StoreError):
            shelf.open_segment(name).count()

    def test_count_notices_removal_under_an_open_segment(self, shelf):
        name = Table(shelf).name
        segment = shelf.open_segment(name)
        shelf.remove([name])
        with pytest.raises(StoreError):
            segment.count()

    def test_every_object_is_listed_and_can_be_removed(self, shelf):
        kept, sealed = Table(shelf), Table(shelf)
        shelf.put("blob", [b"x"])
        with closing(shelf.create_segment("unsealed", range(3))) as writer:
            writer.write(1, *make_records(10))
        shelf.swap_catalog(None, b"catalog")
        assert sorted(shelf.names()) == sorted([kept.name, sealed.name, "blob", "unsealed"])
        shelf.remove({sealed.name, "blob", "unsealed", "unknown"})
        shelf.remove([])
        assert (shelf.names(), shelf.get("blob"), shelf.catalog()) == ([kept.name], None, b"catalog")
        kept.check()

    def test_threads_open_read_and_drop_one_segment(self, url, shelf):
        table = Table(shelf, buckets=2, rows=5)

        def read(_):
            with closing(open_backend(url)) as backend:
                for _ in range(50):
                    table.check(backend.shelf("ranker"))
                    table.check()

        with ThreadPoolExecutor(8) as pool:
            list(pool.map(read, range(8)))

    def test_threads_scan_without_touching_other_memory(self, shelf):
        tables = [Table(shelf, rows=2000) for _ in range(4)]

        def scan(table, segment):
            assert scan_all(segment, 0) == (strings(table.keys), table.values)

        for _ in range(10):
            segments = [shelf.open_segment(table.name) for table in tables]
            with ThreadPoolExecutor(8) as pool:
                list(pool.map(scan, tables * 2, segments * 2))
            # New mappings take the addresses of those that the scans made and gave up.
            blocks = [mmap.mmap(-1, 1 << 17, flags=mmap.MAP_PRIVATE) for _ in range(32)]
            for block in blocks:
                block.write(b"\1" * len(block))
            list(map(scan, tables, segments))
            assert all(block.find(b"\0", 0) == -1 for block in blocks)
            del segments

    def test_forked_children_read_beside_their_parent(self, shelf):
        tables = [Table(shelf, rows=rows) for rows in (5, 6, 7)]
        segments = [shelf.open_segment(table.name) for table in tables]
        tables[0].check()

        def read(table):
            for _ in range(200):
                table.check()

        with run_in_child(read, tables[1]), run_in_child(read, tables[2]):
            read(tables[0])
        assert [segment.count() for segment in segments] == [5, 6, 7]

    def test_a_fork_while_threads_open_read_write_and_close(self, backend, shelf):
        held, reopened = Table(shelf, rows=500), Table(shelf, rows=7)
        segment = shelf.open_segment(held.name)
        done = threading.Event()

        def scan():
            assert scan_all(segment, 0)[1] == held.values

        def write():
            table = Table(shelf, rows=3)
            table.check()
            shelf.swap_catalog(shelf.catalog(), table.name.encode())
            shelf.remove([table.name])

        jobs = [held.check, reopened.check, scan, write]

        def repeat(job):
            while not done.is_set():
                job()

        def child():
            for job in jobs:
                job()
            backend.close()

        with ThreadPoolExecutor(len(jobs)) as pool:
            running = [pool.submit(repeat, job) for job in jobs]
            try:
                for _ in range(15):
                    with run_in_child(child):
                        pass
            finally:
                done.set()
        for thread in running:
            thread.result()

    def test_a_child_reads_a_segment_that_was_unfinished_at_the_fork(self, shelf):
        keys, values = make_records(10)

        def child():
            wait_until(lambda: shelf.get("sealed"), "the parent")
            assert scan_all(shelf.open_segment("rows"), 0) == (strings(keys), strings(values))

        with closing(shelf.create_segment("rows", range(1))) as writer:
            writer.write(0, keys, values)
            with run_in_child(child):
                writer.seal()
                shelf.put("sealed", [b"yes"])

    def test_a_child_cannot_use_its_parents_writer(self, shelf):
        keys, values = make_records(10)

        def child():
            for call in (lambda: writer.write(0, keys[5:], values[:5]), writer.seal):
                with pytest.raises(StoreError, match="forked"):
                    call()

        with closing(shelf.create_segment("rows", range(1))) as writer:
            writer.write(0, keys[:5], values[:5])
            with run_in_child(child):
                pass
            writer.write(0, keys[5:], values[5:])
            writer.seal()
        assert scan_all(shelf.open_segment("rows"), 0) == (strings(keys), strings(values))

    @pytest.mark.parametrize("records", [0, 1, 1000, 10**7, 10**12])
    def test_bucket_count_is_a_power_of_two(self, backend, records):
        count = backend.bucket_count(Load(records, 8, 256))
        assert count.bit_count() == 1 and count <= MAX_BUCKETS

    def test_room_is_estimated(self, backend):
        needed, warnings = backend.check_room([Load(10_000, 8, 256), Load(0, 8, 4)])
        assert 264 * 10_000 <= needed <= 1.6 * 264 * 10_000
        assert warnings == []
