"""What needs no S3 server. The rest is in tests/heavy/test_s3_checkpoints.py."""

import io
import sys
import traceback

import fsspec
import numpy as np
import pytest
from werkzeug.utils import send_file
from werkzeug.wrappers import Response

from kvexport.checkpoints.files import Location
from kvexport.checkpoints.remote import RemoteFile
from kvexport.errors import CheckpointError, UnreachableError
from tests.checkpoints.loading import CORPUS, assert_refused, assert_same, load, opened, source_of
from tests.checkpoints.remote import CASES, MATRIX, npy
from tests.support.web import Server


@pytest.mark.parametrize("name", ["../other/x", "%2e%2e/x", "x::file:///etc/hostname"])
def test_names_stay_under_the_prefix(name):
    with pytest.raises(CheckpointError, match="outside its directory"):
        Location.parse("s3://runs/model") / name


def test_secrets_in_a_url_are_used_but_never_shown(monkeypatch):
    def signed(environ, start_response):
        allowed = environ["QUERY_STRING"] == "signature=hunter2" and environ["PATH_INFO"] == "/m.npy"
        reply = (
            send_file(io.BytesIO(npy(MATRIX)), environ, "application/octet-stream") if allowed else Response("", 403)
        )
        return reply(environ, start_response)

    monkeypatch.setattr("kvexport.checkpoints.remote_failures.FIRST_WAIT", 0)
    with Server(signed) as web:
        url = f"http://me:hunter2@{web.address}/m.npy?signature=hunter2"
        assert_same(load(url), {"m": MATRIX})
        assert "hunter2" not in repr(opened(url).files)
        web.failures = 100
        for failing in (url, url.replace("m.npy", "n.npy"), "s3://me:hunter2/x@runs/m.npy"):
            with pytest.raises(CheckpointError) as caught:
                load(failing)
            assert "hunter2" not in "".join(traceback.format_exception(caught.value))


def test_a_missing_driver_names_its_install_command(monkeypatch):
    assert "gs" not in fsspec.registry  # A driver that is already loaded would try to connect.
    monkeypatch.setitem(sys.modules, "gcsfs", None)
    assert_refused("gs://bucket/model", r"pip install 'kvexport\[gcs\]'")


@pytest.mark.parametrize("case", CASES)
def test_no_reader_takes_a_failed_request_for_damage(case, monkeypatch):
    fsspec.filesystem("memory").put(str(CORPUS / case), f"/{case}", recursive=True)
    source, options = source_of(case)
    read, count, failing = RemoteFile.read, 0, None

    def flaky(*arguments):
        nonlocal count
        count += 1
        if count == failing:
            raise UnreachableError("the network is down")
        return read(*arguments)

    monkeypatch.setattr(RemoteFile, "read", flaky)
    load(f"memory:///{case}/{source}", **options)
    for failing in np.unique(np.geomspace(1, count, 10).astype(int)):  # noqa: B007
        count = 0
        with pytest.raises(UnreachableError):
            load(f"memory:///{case}/{source}", **options)
