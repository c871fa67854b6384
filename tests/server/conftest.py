import pytest

from tests.server.sample import write_sample
from tests.support.server import Server


@pytest.fixture(scope="session")
def sample_url(tmp_path_factory):
    url = f"lmdb://{tmp_path_factory.mktemp('sample') / 'store'}"
    write_sample(url)
    return url


@pytest.fixture(scope="session")
def sample_server(sample_url):
    with Server(sample_url) as server:
        yield server
