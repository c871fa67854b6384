"""A version is opened away from the event loop, while the one before it answers."""

import asyncio
import logging
import threading
from pathlib import Path

import numpy as np
import pytest

import kvexport
from kvexport.backends.segments import DirectorySegment
from kvexport.errors import DamageError
from kvexport.server.messages import LookupRequest, TableQuery
from kvexport.server.service import metrics, versions
from kvexport.server.service.service import Service
from kvexport.server.settings import Settings
from tests.server.load import publish
from tests.support.tables import random_table, write_table


class Disk:
    """It notes the threads that open an LMDB file's rows, and holds them up while it is `cold`."""

    def __init__(self, monkeypatch):
        self.threads, self.warm, self.waited_for = set(), threading.Event(), threading.Event()
        self.warm.set()
        view = DirectorySegment.view

        def slow(*arguments):
            self.threads.add(threading.current_thread())
            if not self.warm.is_set():
                self.waited_for.set()
                assert self.warm.wait(60)
            return view(*arguments)

        monkeypatch.setattr(DirectorySegment, "view", slow)


@pytest.fixture
def disk(monkeypatch):
    disk = Disk(monkeypatch)
    yield disk
    disk.warm.set()
    assert disk.threads and threading.main_thread() not in disk.threads


def served(url, scenario):
    async def main():
        service = Service(Settings(url), metrics.report)

        def version(table="user"):
            request = LookupRequest({table: TableQuery([7])})
            return asyncio.wait_for(service.lookup("ranker", request, lambda a: a.version, as_text=False), 30)

        async with service.running():
            await asyncio.wait_for(scenario(service, version), 60)

    asyncio.run(main())


@pytest.mark.parametrize("ending", ["opened", "withdrawn"])
def test_the_old_version_answers_however_long_the_new_one_takes_to_open(lmdb_url, disk, monkeypatch, ending):
    async def scenario(service, version):
        assert await version() == 1
        disk.warm.clear()
        kvexport.open_store(lmdb_url).promote("ranker", 2)
        assert await asyncio.to_thread(disk.waited_for.wait, 30)
        for _ in range(5):
            await asyncio.sleep(0.1)
            assert await version() == 1
        if ending == "withdrawn":
            kvexport.open_store(lmdb_url).promote("ranker", 1)
            await service.versions.refresh()
        disk.warm.set()
        if ending == "withdrawn":
            monkeypatch.undo()
            for _ in range(10):
                await asyncio.sleep(0.03)
                assert await version() == 1
        else:
            while await version() != 2:
                await asyncio.sleep(0.01)

    monkeypatch.setattr(versions, "FRESH_SECONDS", 0.05)  # Requests then meet stale readings too.
    with kvexport.open_store(lmdb_url) as store:
        publish(store, 1)
        publish(store, 2, stage=True)
    disk.threads.clear()
    served(lmdb_url, scenario)


def test_a_version_that_was_rolled_back_does_not_stand_in(lmdb_url, disk):
    async def scenario(_, version):
        assert await version() == 2
        disk.warm.clear()
        kvexport.open_store(lmdb_url).promote("ranker", 1)
        await asyncio.sleep(versions.FRESH_SECONDS)
        answer = asyncio.ensure_future(version())
        await asyncio.sleep(0.1)
        disk.warm.set()
        assert await answer == 1

    with kvexport.open_store(lmdb_url) as store:
        publish(store, 1)
        publish(store, 2)
    disk.threads.clear()
    served(lmdb_url, scenario)


def test_a_damaged_table_leaves_no_opening_to_the_event_loop(lmdb_url, disk, monkeypatch):
    async def scenario(service, version):
        await service.versions.snapshot("ranker", None)
        assert disk.threads  # The sound table comes after the damaged one, and is open too.
        assert await version() == 2
        monkeypatch.setattr(DirectorySegment, "__init__", reopened)
        with pytest.raises(DamageError):
            await version("damaged")
        assert reopeners and threading.main_thread() not in reopeners

    def reopened(*arguments):
        reopeners.add(threading.current_thread())
        open_segment(*arguments)

    reopeners, open_segment = set(), DirectorySegment.__init__
    with kvexport.open_store(lmdb_url) as store:
        write_table(store, *random_table(9), "ranker", "damaged")
        (data,) = Path(lmdb_url.removeprefix("lmdb://")).rglob("data.mdb")
        write_table(store, *random_table(9), "ranker", "user", base="live")
    data.write_bytes(b"")
    disk.threads.clear()
    served(lmdb_url, scenario)


def test_a_read_that_stalls_while_its_version_is_pruned_goes_on_with_the_next(redis_url):
    async def scenario(service, _):
        async def stalled(snapshot):
            if snapshot.version == 1:
                publish(store, 2, keep=1)
                await asyncio.sleep(versions.FRESH_SECONDS + 0.1)
            return snapshot.lookup("user", [7]).vectors[0, 0]

        assert await service.versions.read("ranker", None, stalled) == 2

    with kvexport.open_store(redis_url) as store:
        publish(store, 1)
        served(redis_url, scenario)


def test_few_of_a_streams_versions_are_named_but_every_rollback_and_export(lmdb, lmdb_url, caplog, monkeypatch):
    async def scenario(_, version):
        async def serves(number):
            while await version() != number:
                await asyncio.sleep(0.01)

        await serves(1)
        with lmdb.stream("ranker") as stream:
            for step, seconds in enumerate([3600, 3600, 3600, 0]):
                monkeypatch.setattr(versions, "_STREAM_LOG_SECONDS", seconds)
                stream.add_rows("user", [7], row, step=step)
                await serves(stream.flush())
        monkeypatch.setattr(versions, "_STREAM_LOG_SECONDS", 3600)
        await serves(lmdb.rollback("ranker", to_step=1))
        write_table(lmdb, [7], row, "ranker", "user", run="next", step=0)
        await serves(6)

    row = np.ones((1, 2), np.float32)
    write_table(lmdb, [7], row, "ranker", "user")
    with caplog.at_level(logging.INFO, versions.log.name):
        served(lmdb_url, scenario)
    assert [record.args[0] for record in caplog.records if record.name == versions.log.name] == [1, 2, 5, 3, 6]
