"""Reading checkpoints from a real S3 server."""

import numpy as np
import pytest

import kvexport
from kvexport.checkpoints.files import Location
from tests.checkpoints.loading import CORPUS, assert_refused, assert_same, load, opened, source_of
from tests.checkpoints.remote import CASES, MATRIX, npy
from tests.support.s3 import s3_server

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        yield server


@pytest.mark.parametrize("case", CASES)
def test_s3_gives_what_the_disk_does(s3, case):
    s3.client.put(str(CORPUS / case), f"runs/{case}", recursive=True)
    source, options = source_of(case)
    assert_same(load(f"s3://runs/{case}/{source}", **options), load(CORPUS / case / source, **options))


def test_an_export_from_s3(s3, lmdb_url):
    s3.client.pipe("runs/export/item_vectors.npy", npy(np.asfortranarray(MATRIX)))
    kvexport.export("s3://runs/export", store=lmdb_url, model="items", workers=1)
    with kvexport.open_store(lmdb_url) as store:
        assert np.array_equal(store.snapshot("items").tensor("item_vectors"), MATRIX)


def test_a_range_of_rows_fetches_only_those(s3):
    s3.client.pipe("runs/a b+é/m.npy", npy(MATRIX))
    s3.client.pipe("runs/a b+é/", b"")
    [stream] = opened("s3://runs/a b+é/").entries[0].streams
    s3.ranges.clear()
    [block] = stream.read_range(5000, 5002)
    assert np.array_equal(block.values, MATRIX[5000:5002])
    assert s3.ranges == ["bytes=80128-80159"]


def test_a_failed_read_is_tried_again_but_not_for_ever(s3, monkeypatch):
    monkeypatch.setattr("kvexport.checkpoints.remote_failures.FIRST_WAIT", 0)
    s3.client.pipe("runs/flaky.npy", npy(MATRIX))
    s3.failures = 3
    assert_same(load("s3://runs/flaky.npy"), {"flaky": MATRIX})
    s3.failures = 4
    assert_refused("s3://runs/flaky.npy", "s3://runs/flaky.npy: cannot read it.* and got 1")


def test_a_stamp_changes_with_the_object(s3):
    s3.client.pipe("runs/stamped", b"old")
    location = Location.parse("s3://runs/stamped")
    before = location.stamp()
    s3.client.pipe("runs/stamped", b"new")
    assert location.stamp() != before


@pytest.mark.parametrize("url", ["s3://runs/absent", "s3://no-bucket/model"])
def test_a_missing_object(s3, url):
    assert_refused(url, f"{url}: no such file")
