"""The version that a server has answers on, for a bounded time, while objects or the catalog are missing."""

import asyncio
import gc
import shutil
import weakref
from pathlib import Path

import numpy as np
import pytest

import kvexport
from kvexport.errors import NotFoundError, StoreError
from kvexport.server.messages import LookupRequest, TableQuery
from kvexport.server.service import metrics, versions
from kvexport.server.service.errors import NotReadyError
from kvexport.server.service.service import Service
from kvexport.server.settings import Settings
from tests.support.redis import RedisServer


def publish(url, value, **options):
    with kvexport.open_store(url) as store, store.writer("m", **options) as writer:
        writer.add_rows("t", [7], np.full((1, 4), value, np.float32))


def gauge(name):
    return {s.name: s.value for family in metrics.report() for s in family.samples}.get(f"kvexport_{name}")


async def value(service):
    request = LookupRequest({"t": TableQuery([7])})
    try:
        return await service.lookup("m", request, lambda answer: answer.tables["t"].vectors[0, 0], as_text=False)
    except StoreError:
        return None


async def until(condition):
    while not condition():
        await asyncio.sleep(0.01)


async def until_value(service, wanted):
    while await value(service) != wanted:
        await asyncio.sleep(0.01)


def served(url, scenario, **settings):
    async def main():
        service = Service(Settings(url, **settings), metrics.report)
        async with service.running():
            await asyncio.wait_for(scenario(service), 60)

    asyncio.run(main())


class Copy:
    """A store, and a copy of it that is brought up to date a file at a time."""

    def __init__(self, folder, scheme="lmdb"):
        self.origin, self.copy = folder / "origin", folder / "copy"
        self.source, self.url = f"{scheme}://{self.origin}", f"{scheme}://{self.copy}"
        publish(self.source, 1)
        shutil.copytree(self.origin, self.copy)

    def bring_catalog(self):
        shutil.copy(self.origin / "models/m/catalog", self.copy / ".catalog")
        (self.copy / ".catalog").rename(self.copy / "models/m/catalog")

    def missing(self):
        files = (path.relative_to(self.origin) for path in self.origin.rglob("*") if path.is_file())
        return sorted(path for path in files if not (self.copy / path).exists() and (self.origin / path).stat().st_size)

    def bring(self, path, share=1):
        data = (self.origin / path).read_bytes()
        (self.copy / path).parent.mkdir(exist_ok=True)
        (self.copy / path).write_bytes(data[: int(len(data) * share)])

    def bring_rest(self):
        for path in sorted(self.origin.rglob("*")):
            if path.is_file() and not (self.copy / path.relative_to(self.origin)).exists():
                self.bring(path.relative_to(self.origin))


@pytest.fixture(autouse=True)
def quick_polls(monkeypatch):
    monkeypatch.setattr(versions, "_ARRIVAL_POLL_SECONDS", 0.01)


@pytest.mark.parametrize("scheme", ["lmdb", "rocksdb"])
@pytest.mark.parametrize("manifest_first", [False, True])
def test_the_old_version_answers_until_the_last_byte_has_arrived(tmp_path, caplog, scheme, manifest_first):
    async def scenario(service):
        assert await value(service) == 1
        service.versions.report()
        copy.bring_catalog()
        await until(lambda: "Version 2 of m is not whole yet" in caplog.text and gauge("awaiting_objects_seconds"))
        for path in sorted(copy.missing(), key=lambda path: len(path.parts), reverse=not manifest_first):
            for share in (0, 0.5):
                copy.bring(path, share)
                await service.versions.refresh()
                await asyncio.sleep(0.02)
                assert (await value(service), gauge("served_version")) == (1, 1), path
            await service.check_ready()
            copy.bring(path)
        copy.bring_rest()
        await until_value(service, 2)
        await until(lambda: (gauge("served_version"), gauge("awaiting_objects_seconds")) == (2, 0))

    copy = Copy(tmp_path, scheme)
    publish(copy.source, 2)
    served(copy.url, scenario)


def test_dense_weights_are_awaited_too(tmp_path, caplog):
    async def scenario(service):
        assert await value(service) == 1
        for path in copy.missing():
            if path.parent.name == "objects":
                copy.bring(path)
        copy.bring_catalog()
        await until(lambda: "Version 2 of m is not whole yet" in caplog.text)
        assert (await service.versions.snapshot("m", None)).version == 1
        copy.bring_rest()
        await until(lambda: gauge("served_version") == 2)

    copy = Copy(tmp_path)
    with kvexport.open_store(copy.source) as store, store.writer("m", base="live") as writer:
        writer.add("bias", np.ones(3, np.float32))
    served(copy.url, scenario)


def test_a_stream_is_followed_and_its_old_versions_are_let_go(lmdb_url):
    async def scenario(service):
        snapshots = weakref.WeakSet()
        for number in range(2, 12):
            stream.add_rows("t", [7], np.full((1, 4), number, np.float32))
            stream.flush()
            await service.versions.refresh()
            await until_value(service, number)
            snapshots.add(await service.versions.snapshot("m", None))
        await until(lambda: gc.collect() >= 0 and len(snapshots) <= 1)

    publish(lmdb_url, 1)
    with kvexport.open_store(lmdb_url) as store, store.stream("m") as stream:
        served(lmdb_url, scenario)


@pytest.mark.parametrize("has_manifest", [False, True])
def test_waiting_for_objects_has_an_end(tmp_path, has_manifest):
    async def scenario(service):
        assert await value(service) == 1
        for path in copy.missing():
            if has_manifest and path.parent.name == "objects":
                copy.bring(path)
        copy.bring_catalog()
        await until_value(service, None)
        copy.bring_rest()
        await until_value(service, 2)
        await until(lambda: not service.versions.partly_open)

    copy = Copy(tmp_path)
    publish(copy.source, 2)
    served(copy.url, scenario, arrival_timeout=0.5)


def test_a_rollback_waits_for_no_objects(tmp_path):
    async def scenario(service):
        assert await value(service) == 2
        kvexport.open_store(copy.source).promote("m", 1)
        copy.bring_catalog()
        await until_value(service, None)

    copy = Copy(tmp_path)
    shutil.rmtree(copy.copy / "models/m/objects")
    first = copy.missing()
    publish(copy.source, 2)
    (copy.copy / "models/m/objects").mkdir()
    for path in set(copy.missing()) - set(first):
        copy.bring(path)
    copy.bring_catalog()
    served(copy.url, scenario, serve_stale=1000)


def test_a_new_manifest_under_the_same_number_is_awaited_and_followed(tmp_path):
    async def scenario(service):
        assert await value(service) == 1
        old = weakref.ref(await service.versions.snapshot("m", None))
        assert (await service.versions.snapshot("m", 1)) is old()
        copy.bring_catalog()
        await until(lambda: service.versions.report() or gauge("awaiting_objects_seconds"))
        assert await value(service) == 1
        copy.bring_rest()
        await until_value(service, 5)
        while (await service.versions.snapshot("m", 1)) is old():
            await asyncio.sleep(0.01)
        await until(lambda: gc.collect() >= 0 and old() is None)

    copy = Copy(tmp_path)
    shutil.rmtree(copy.origin)
    publish(copy.source, 5)
    served(copy.url, scenario, warm_up=1000, cache_mb=1)


def test_a_version_that_stands_in_never_gives_an_erased_key(tmp_path):
    async def scenario(service):
        assert await value(service) == 1
        copy.bring_catalog()
        while await value(service) == 1:  # It fails while the record of erased keys is missing, or else hides them.
            await asyncio.sleep(0.01)
        copy.bring_rest()
        await until_value(service, 0)

    copy = Copy(tmp_path)
    kvexport.open_store(copy.source).erase("m", "t", [7])
    served(copy.url, scenario)


def test_rows_in_memory_outlast_redis_with_serve_stale(caplog):
    async def scenario(service):
        assert await value(service) == 1
        assert await asyncio.to_thread((await service.versions.snapshot("m", None)).preload, 30)
        with redis.client() as client:
            client.shutdown(nosave=True)
        await until(lambda: "The catalog of m cannot be read" in caplog.text)
        assert await value(service) == 1 and gauge("catalog_age_seconds") >= versions.FRESH_SECONDS
        await service.check_ready()

    with RedisServer() as redis:
        publish(redis.url, 1)
        served(redis.url, scenario, serve_stale=1000, cache_mb=1, store_timeout=1)


@pytest.mark.parametrize("serve_stale", [0, 0.3])
def test_serving_without_the_catalog_has_an_end(lmdb_url, serve_stale):
    async def scenario(service):
        assert await value(service) == 1
        whole = catalog.read_bytes()
        catalog.write_bytes(whole[:20])
        await until_value(service, None)
        service.versions.report()
        assert gauge("catalog_age_seconds") >= versions.FRESH_SECONDS + serve_stale
        with pytest.raises(NotReadyError):
            await service.check_ready()
        catalog.write_bytes(whole)
        await until_value(service, 1)

    publish(lmdb_url, 1)
    catalog = Path(lmdb_url.removeprefix("lmdb://"), "models/m/catalog")
    served(lmdb_url, scenario, serve_stale=serve_stale)


def test_a_deleted_model_is_not_served_stale(lmdb_url):
    async def scenario(service):
        assert await value(service) == 1
        kvexport.open_store(lmdb_url).delete("m")
        with pytest.raises(NotFoundError):
            await until_value(service, None)

    publish(lmdb_url, 1)
    served(lmdb_url, scenario, serve_stale=1000)


def test_the_worker_that_is_furthest_behind_shows_in_the_metrics():
    def report(*lag):
        metrics.show_lags({"m": metrics.Lag(*lag)})
        return metrics.report()

    summed = {s.name: s.value for f in metrics.summed([report(4, 0, 9), report(3, 2, 1)]) for s in f.samples}
    names = ("served_version", "awaiting_objects_seconds", "catalog_age_seconds")
    assert [summed[f"kvexport_{name}"] for name in names] == [3, 2, 9]


def test_a_stale_version_answers_to_its_number(tmp_path):
    async def scenario(service):
        assert await value(service) == 2
        (tmp_path / "store/models/m/catalog").unlink()
        await until(service.versions.serves_stale)
        for number in 2, "2":
            assert (await service.versions.snapshot("m", number)).version == 2
        with pytest.raises(StoreError):
            await service.versions.snapshot("m", 1)

    for number in 1, 2:
        publish(url := f"lmdb://{tmp_path}/store", number)
    served(url, scenario, serve_stale=1000)
