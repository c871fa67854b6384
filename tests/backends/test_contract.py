import pytest

from tests.backends.contract import Contract


class TestContract(Contract):
    @pytest.fixture(params=["lmdb", "rocksdb", "redis", "cluster"])
    def url(self, request):
        return request.getfixturevalue(f"{request.param}_url")
