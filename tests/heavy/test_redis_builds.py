"""The contract, and what depends on the server's internals, on Valkey and Redis 8."""

import os
import uuid
from pathlib import Path

import pytest

from tests.backends import test_redis
from tests.backends.contract import Contract
from tests.support.redis import RedisCluster, RedisServer

pytestmark = pytest.mark.heavy

TOOLS = Path(__file__).parents[2] / ".tools"
BUILDS = {
    "KVEXPORT_TEST_VALKEY": TOOLS / "valkey/bin/valkey-server",
    "KVEXPORT_TEST_REDIS8": TOOLS / "redis8/bin/redis-server",
}


@pytest.fixture(scope="module", params=BUILDS)
def binary(request):
    path = Path(os.environ.get(request.param, BUILDS[request.param])).absolute()
    assert path.exists(), (
        f"There is no {path}. Install it from conda-forge, or set {request.param} to the server's path"
    )
    return path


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


test_memory_estimate = test_redis.test_memory_estimate
test_a_full_redis_still_reads_swaps_and_removes = test_redis.test_a_full_redis_still_reads_swaps_and_removes
