"""The contract, and what depends on the server's internals, on Valkey, Redis 8 and Apache Kvrocks."""

import os
import uuid
from pathlib import Path

import pytest

import kvexport
from kvexport.backends.connect import open_backend
from kvexport.backends.contract import Load
from tests.backends.contract import Contract
from tests.backends.redis_memory import Memory
from tests.support.redis import HOST, Kvrocks, RedisCluster, RedisServer, wait_until
from tests.support.tables import as_dict, checkpoint, random_table, run, scanned, write_table

pytestmark = pytest.mark.heavy

TOOLS = Path(__file__).parents[2] / ".tools"
BUILDS = {
    "KVEXPORT_TEST_VALKEY": TOOLS / "valkey/bin/valkey-server",
    "KVEXPORT_TEST_REDIS8": TOOLS / "redis8/bin/redis-server",
}


def installed(variable, default):
    path = Path(os.environ.get(variable, default)).absolute()
    assert path.exists(), f"There is no {path}. Install it from conda-forge, or set {variable} to the server's path"
    return path


@pytest.fixture(scope="module", params=BUILDS)
def binary(request):
    return installed(request.param, BUILDS[request.param])


@pytest.fixture(scope="module", params=[RedisServer, RedisCluster])
def deployment(request, binary):
    with request.param(binary=binary) as running:
        yield running


@pytest.fixture
def server(binary):
    with RedisServer(binary=binary) as server:
        yield server


class TestContract(Contract):
    @pytest.fixture
    def url(self, deployment):
        return f"{deployment.url}?prefix={uuid.uuid4().hex}"


class TestMemory(Memory):
    pass


def start_kvrocks(config=""):
    return Kvrocks(binary=installed("KVEXPORT_TEST_KVROCKS", TOOLS / "kvrocks/bin/kvrocks"), config=config)


@pytest.fixture(scope="module")
def kvrocks():
    with start_kvrocks() as server:
        yield server


class TestContractOnKvrocks(Contract):
    @pytest.fixture
    def url(self, kvrocks):
        return f"{kvrocks.url}?prefix={uuid.uuid4().hex}"


def test_an_export_to_kvrocks_is_read_back_after_a_restart(tmp_path):
    keys, vectors = random_table(20_000)
    with start_kvrocks() as server:
        done = run("export", checkpoint(tmp_path / "m", {"t": (keys, vectors)}), "--model", "m", "--store", server.url)
        assert done.returncode == 0, done.stderr
        server.restart()
        with kvexport.open_store(server.url) as store:
            snapshot = store.snapshot("m")
            rows = snapshot.lookup("t", [*keys[:3000], 1])
            assert rows.found.tolist() == [True] * 3000 + [False]
            assert rows.vectors[:-1].tobytes() == vectors[:3000].tobytes()
            assert scanned(snapshot) == as_dict(keys, vectors)
            assert store.verify("m").ok


def test_the_replica_of_a_kvrocks_is_waited_for():
    keys, vectors = random_table(1000)
    with start_kvrocks() as primary, start_kvrocks(f"slaveof {HOST} {primary.port}") as replica:
        wait_until(lambda: primary.client().info("replication")["connected_slaves"], "the replica")
        with kvexport.open_store(primary.url) as store, kvexport.open_store(replica.url) as copy:
            assert write_table(store, keys, vectors).warnings == []
            assert scanned(copy.snapshot("m")) == as_dict(keys, vectors)


def test_room_on_kvrocks_is_room_on_its_disk():
    with start_kvrocks("max-db-size 1") as server:  # That is 1 GiB.
        backend = open_backend(server.url)
        assert backend.check_room([Load(10**6, 8, 256)])[1] == []
        for records, limit in [(10**7, "max_db_size|disk_capacity"), (10**13, "disk_capacity")]:
            with pytest.raises(kvexport.StoreError, match=f"not enough space.*({limit})"):
                backend.check_room([Load(records, 8, 256)])
        with pytest.raises(kvexport.StoreError, match="ignores the database number"):
            open_backend(f"{server.url}/3").check_room([])
