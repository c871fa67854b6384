"""Fresh, empty stores. Each test process starts the Redis servers that it needs, once."""

import uuid

import pytest

import kvexport
from tests.support.redis import RedisCluster, RedisServer


@pytest.fixture(scope="session")
def redis_server():
    with RedisServer() as server:
        yield server


@pytest.fixture(scope="session")
def redis_cluster():
    with RedisCluster() as cluster:
        yield cluster


@pytest.fixture
def lmdb_url(tmp_path_factory):
    return f"lmdb://{tmp_path_factory.mktemp('lmdb') / 'store'}"


@pytest.fixture
def rocksdb_url(tmp_path_factory):
    return f"rocksdb://{tmp_path_factory.mktemp('rocksdb') / 'store'}"


@pytest.fixture
def redis_url(redis_server):
    return f"{redis_server.url}?prefix={uuid.uuid4().hex}"


@pytest.fixture
def cluster_url(redis_cluster):
    return f"{redis_cluster.url}?prefix={uuid.uuid4().hex}"


@pytest.fixture(params=["lmdb", "rocksdb", "redis"])
def store_url(request):
    return request.getfixturevalue(f"{request.param}_url")


@pytest.fixture
def store(store_url):
    with kvexport.open_store(store_url) as opened:
        yield opened


@pytest.fixture
def lmdb(lmdb_url):
    """For what happens above the backends."""
    with kvexport.open_store(lmdb_url) as opened:
        yield opened


def pytest_make_parametrize_id(val, argname):
    """A compressed file holds the time, so its bytes would give a test another name in each worker."""
    return argname if isinstance(val, bytes) else None
