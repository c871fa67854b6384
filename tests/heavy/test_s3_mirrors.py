"""Mirrors through a real S3 server."""

import signal
import uuid
from operator import itemgetter

import pytest
from werkzeug.wrappers import Response

import kvexport
from kvexport.errors import NotFoundError, StoreError
from kvexport.mirror.places import Bucket
from kvexport.mirror.store import Mirror
from tests.mirror.ends import contents, files, following, holds, live, mirrored, objects, publish, update
from tests.support.redis import wait_until
from tests.support.s3 import fail_when, s3_server

pytestmark = pytest.mark.heavy


@pytest.fixture(scope="module")
def s3():
    with s3_server() as server:
        yield server


@pytest.fixture
def route(s3, tmp_path):
    return f"lmdb://{tmp_path}/source", f"s3://runs/{uuid.uuid4().hex}/a b", f"lmdb://{tmp_path}/target"


@pytest.mark.parametrize("kind", ["lmdb", "rocksdb"])
def test_versions_rollbacks_and_prunes_follow(route, kind):
    source, bucket, target = route = [url.replace("lmdb://", f"{kind}://") for url in route]
    publish(source, 1, model="Ranker")
    mirrored(*route)
    _, vectors = publish(source, 2, model="Ranker", label="canary")
    assert mirrored(*route)[0].objects_sent == 2
    assert contents(target, "Ranker") == contents(source, "Ranker") and holds(bucket, vectors[0].tobytes())
    with kvexport.open_store(source) as store:
        store.rollback("Ranker")
        store.promote("Ranker", 1, label="canary")
        store.prune("Ranker", keep=0)
    mirrored(*route)
    assert contents(target, "Ranker") == contents(source, "Ranker")
    assert objects(target) == objects(bucket) == objects(source)


def test_a_streamed_row_is_erased_from_the_bucket(route):
    keys, vectors = publish(route[0], 1, run="r", step=1)
    rows = [vectors[0].tobytes(), (vectors[0] + 1).tobytes()]
    with kvexport.open_store(route[0]) as store:
        with store.stream("m", run="r") as stream:
            stream.add_rows("t", keys, vectors + 1, step=2)
        mirrored(*route)
        assert all(holds(url, row) for url in route for row in rows)
        store.erase("m", "t", keys[:1])
    mirrored(*route)
    assert not any(holds(url, row) for url in route for row in rows)
    assert contents(route[2]) == contents(route[0])


def test_an_idle_pass_fetches_nothing(s3, route, monkeypatch):
    publish(route[0], 1)
    mirrors = [Mirror(*route[:2], "m"), Mirror(*route[1:], "m")]
    for mirror in mirrors * 2:
        update(mirror)
    methods = []
    fail_when(monkeypatch, s3, lambda environ: methods.append(environ["REQUEST_METHOD"]), None)
    assert [update(mirror) for mirror in mirrors] == [[], []] and methods == ["HEAD", "HEAD"]


def test_a_damaged_object_does_not_go_live_and_is_sent_again(s3, route):
    source, bucket, target = route
    publish(source, 1)
    mirrored(*route)
    old = objects(bucket)
    publish(source, 2)
    mirrored(source, bucket)
    [(name, data)] = [item for item in objects(bucket).items() if item[0].endswith(".mdb") and item[0] not in old]
    for damaged in (data[:-1] + bytes([data[-1] ^ 1]), data[:100]):
        s3.client.pipe(bucket + name, damaged)
        with pytest.raises(StoreError, match="is damaged"):
            mirrored(bucket, target)
        assert live(target) == 1
    mirrored(*route)
    assert contents(target) == contents(source)


def test_the_catalog_is_swapped_in_one_step(route, monkeypatch):
    source, bucket, target = route
    write = Bucket.write

    def overtaken(place, path, data, **condition):
        if path.endswith("catalog"):
            monkeypatch.setattr(Bucket, "write", write)
            publish(source, 9, keep=1)
            mirrored(source, bucket)
        write(place, path, data, **condition)

    for seed in (1, 2):  # Without a catalog in the bucket, and with one.
        publish(source, seed)
        monkeypatch.setattr(Bucket, "write", overtaken)
        mirrored(*route)
        assert contents(target) == contents(source)


def test_the_parts_of_a_killed_upload_are_cleared(s3, route):
    source, bucket, _ = route
    publish(source, 1)
    mirrored(source, bucket)
    for key in (f"{bucket.removeprefix('s3://runs/')}/models/m/objects/old.segment/data.mdb", "someone-elses"):
        s3.client.call_s3("create_multipart_upload", Bucket="runs", Key=key)
    mirrored(source, bucket)
    assert [upload["Key"] for upload in s3.client.list_multipart_uploads("runs")] == ["someone-elses"]


def test_a_wrong_bucket_or_a_refusal_loses_nothing(s3, route, monkeypatch):
    source, bucket, target = route
    publish(source, 1)
    mirrored(*route)
    before = files(target)
    with pytest.raises(StoreError, match="cannot write it"):
        mirrored(source, "s3://typo/store")
    for url in ("s3://typo/store", f"{bucket}-typo"):
        with pytest.raises((NotFoundError, StoreError), match=r"there is no model|cannot read it"):
            mirrored(url, target)
    fail_when(monkeypatch, s3, lambda environ: True, Response("", 403))
    with pytest.raises(StoreError, match="cannot read it"):
        mirrored(bucket, target)
    assert files(target) == before


def test_sidecars_ride_out_an_outage_and_a_kill(s3, route, monkeypatch, tmp_path):
    source, bucket, target = route
    sender, receiver = tmp_path / "sender", tmp_path / "receiver"
    publish(source, 1)
    with following(bucket, target, receiver) as sidecar:
        with following(source, bucket, sender):
            wait_until(lambda: "1 is live" in receiver.read_text(), "the first version", timeout=120)
            with monkeypatch.context() as patch:
                fail_when(patch, s3, lambda environ: environ["PATH_INFO"].endswith(".mdb"), Response("", 403))
                publish(source, 2, keep=1)
                wait_until(lambda: "data.mdb: cannot write it" in sender.read_text(), "the failure")
        assert live(target) == 1
        with following(source, bucket, sender):
            wait_until(lambda: "2 is live" in receiver.read_text(), "the second version", timeout=120)
        sidecar.send_signal(signal.SIGTERM)
        assert sidecar.wait(60) == 0
    assert contents(target) == contents(source)


@pytest.mark.parametrize("service", ["Ceph", "Backblaze"])
def test_services_that_take_conditions_otherwise(s3, route, monkeypatch, service):
    app, conditions = s3.app, []

    def like_it(environ, start_response):
        condition = environ.get("HTTP_IF_MATCH") or environ.get("HTTP_IF_NONE_MATCH")
        if environ["REQUEST_METHOD"] == "PUT" and condition and (service == "Backblaze" or '"' in condition):
            code, status = ("PreconditionFailed", 412) if service == "Ceph" else ("NotImplemented", 501)
            environ["wsgi.input"].read(int(environ["CONTENT_LENGTH"]))
            return Response(f"<Error><Code>{code}</Code><Message>No</Message></Error>", status)(environ, start_response)
        if environ["REQUEST_METHOD"] == "PUT" and environ["PATH_INFO"].endswith("/catalog"):
            conditions.append(bool(condition))
        return app(environ, start_response)

    monkeypatch.setattr(s3, "app", like_it)
    for number in (1, 2):
        publish(route[0], number)
        mirrored(*route)
    assert contents(route[2]) == contents(route[0]) and conditions == [service == "Ceph"] * 2


def test_unfinished_uploads_are_listed_page_by_page_and_without_a_prefix(s3, route, monkeypatch):
    place = Bucket("s3", route[1].removeprefix("s3://"))
    call, prefix = place._driver.call_s3, route[1].removeprefix("s3://runs/")
    for number in range(3):
        call("create_multipart_upload", Bucket="runs", Key=f"{prefix}/m/objects/{number}")

    def like_minio_in_pages(method, **asked):
        if method != "list_multipart_uploads":
            return call(method, **asked)
        listed = [] if "Prefix" in asked else sorted(call(method, Bucket="runs")["Uploads"], key=itemgetter("Key"))
        first, *rest = [upload for upload in listed if upload["Key"] > asked.get("KeyMarker", "")]
        return {"Uploads": [first], "IsTruncated": bool(rest), "NextKeyMarker": first["Key"], "NextUploadIdMarker": ""}

    monkeypatch.setattr(place._driver, "call_s3", like_minio_in_pages)
    place.abort_uploads("m")
    assert not [one for one in call("list_multipart_uploads", Bucket="runs").get("Uploads", []) if prefix in one["Key"]]
