import subprocess
import sys
import traceback

import pytest

from kvexport.backends.connect import open_backend
from kvexport.backends.errors import StoreError


def test_directory_urls(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.delenv("KVEXPORT_STORE", raising=False)
    assert open_backend(None).location == f"lmdb://{tmp_path}/kvexport-data"
    assert open_backend("a b/c").location == open_backend("LMDB://a%20b/c").location == f"lmdb://{tmp_path}/a b/c"
    assert open_backend("rocksdb:///abs/dir").location == "rocksdb:///abs/dir"
    assert open_backend(open_backend("50%41?").location).location == f"lmdb://{tmp_path}/50%2541%3F"
    monkeypatch.setenv("KVEXPORT_STORE", "rocksdb://chosen")
    assert open_backend(None).location == f"rocksdb://{tmp_path}/chosen"
    assert list(tmp_path.iterdir()) == []


@pytest.mark.parametrize(
    ("url", "location"),
    [
        ("redis://:s3cret@127.0.0.1:1/3?prefix=a", "redis://127.0.0.1:1/3?prefix=a"),
        ("redis://s3cret@127.0.0.1:1", "redis://127.0.0.1:1"),
        ("redis://app:s3@cret@[::1]:1?protocol=3", "redis://app@[::1]:1?protocol=3"),
        ("rediss://127.0.0.1:1?password=s3cret&ssl_password=s3cret", "rediss://127.0.0.1:1"),
        ("unix://:s3cret@/absent/redis.sock?db=2", "unix:///absent/redis.sock?db=2"),
        (
            "redis+sentinel://:s3cret@127.0.0.1:1,127.0.0.1:2/main/4?sentinel_password=s3cret",
            "redis+sentinel://127.0.0.1:1,127.0.0.1:2/main/4",
        ),
    ],
)
def test_redis_locations_have_no_password(url, location):
    assert open_backend(url).location == location


@pytest.mark.parametrize(
    ("url", "message"),
    [
        ("memcached://:s3cret@127.0.0.1", "Unknown store scheme 'memcached'"),
        ("redis:/:s3cret@127.0.0.1", "no '://'"),
        ("localhost:6379", "no '://'"),
        ("lmdb://", "names no directory"),
        ("lmdb://dir?map_size=1", "Unknown option 'map_size'"),
        ("redis://:s3cret@127.0.0.1?prefx=a", "Unknown option 'prefx'"),
        ("redis://127.0.0.1?ssl_ca_certs=ca.pem", "Unknown option 'ssl_ca_certs'"),
        ("redis://127.0.0.1/three", "malformed"),
        ("redis://127.0.0.1?timeout=soon", "malformed"),
        ("rediss://127.0.0.1?ssl_cert_reqs=sometimes", "malformed"),
        ("redis://127.0.0.1?timeout=0", "above zero"),
        ("redis://app:s3cret", "malformed"),
        ("redis://:s3cret/x@127.0.0.1", "Percent-encode"),
        ("redis://:1#s3cret@127.0.0.1", "Percent-encode"),
        ("redis://:1?s3cret@127.0.0.1", "Percent-encode"),
        ("redis+sentinel://127.0.0.1:1", "names no service"),
        ("unix://redis.sock", "absolute path"),
    ],
)
def test_bad_urls_are_explained_without_their_password(url, message):
    with pytest.raises(StoreError, match=message) as caught:
        open_backend(url)
    assert "s3cret" not in "".join(traceback.format_exception(caught.value))


@pytest.mark.parametrize(("scheme", "driver"), [("lmdb", "lmdb"), ("rocksdb", "rocksdict"), ("redis", "hiredis")])
def test_only_the_needed_driver_is_imported(scheme, driver):
    program = (
        f"import sys; from kvexport.backends.connect import open_backend; open_backend('{scheme}://localhost');"
        "print(*sys.modules.keys() & {'lmdb', 'rocksdict', 'hiredis'})"
    )
    assert subprocess.check_output([sys.executable, "-c", program], text=True).strip() == driver
