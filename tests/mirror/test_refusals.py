"""Damage never goes live, and no mistake makes a mirror lose data."""

import shutil

import pytest

import kvexport
from kvexport.checkpoints.remote import without_secrets
from kvexport.errors import ConflictError, NotFoundError, OptionError, StoreError
from kvexport.mirror.store import Mirror
from tests.mirror.ends import contents, files, live, mirrored, objects, path_of, publish, update
from tests.support.damage import flip_a_bit, overwrite
from tests.support.tables import random_table


def refused(source, target, message, error=ConflictError):
    before = files(target)
    with pytest.raises(error, match=message):
        mirrored(source, target)
    assert files(target) == before


@pytest.mark.parametrize("delta", [False, True])
@pytest.mark.parametrize("kind", ["lmdb", "rocksdb"])
def test_rows_that_are_damaged_at_the_source_go_nowhere(source, bucket, target, kind, delta):
    source, target = (url.replace("lmdb://", f"{kind}://") for url in (source, target))
    publish(source, 1)
    mirrored(source, bucket, target)
    _, vectors = publish(source, 2, rows=10, max_row_drop=1, **({"base": "live"} if delta else {}))
    flip_a_bit(source, vectors[7].tobytes())
    for url in (target, bucket):
        before = files(url)["/models/m/catalog"]
        with pytest.raises(StoreError, match=r"version 2 of 'm' cannot be mirrored.*damaged"):
            mirrored(source, url)
        assert files(url)["/models/m/catalog"] == before
    with kvexport.open_store(source) as store:
        store.rollback("m")
        store.delete("m", 2)
    mirrored(source, bucket, target)
    assert objects(target) == objects(bucket) == objects(source)


def test_a_repaired_source_gets_through(route):
    _, vectors = publish(route[0], 1)
    sound = objects(route[0])
    flip_a_bit(route[0], vectors[7].tobytes())
    with pytest.raises(StoreError, match="damaged"):
        mirrored(*route)
    for name, data in sound.items():
        (path_of(route[0]) / name[1:]).write_bytes(data)
    mirrored(*route)
    assert objects(route[-1]) == sound


@pytest.mark.parametrize("harm", ["flipped", "cut", "missing"])
def test_no_harmed_file_of_a_bucket_goes_live(source, bucket, target, harm):
    publish(source, 1)
    mirrored(source, bucket, target)
    old = set(objects(bucket))
    publish(source, 2, base="live", rows=5)
    mirrored(source, bucket)
    for name, data in objects(bucket).items():
        if name in old:
            continue
        file = path_of(bucket) / name[1:]
        if harm == "flipped":
            overwrite(file, len(data) // 2, bytes([data[len(data) // 2] ^ 1]))
        else:
            file.write_bytes(data[:-1]) if harm == "cut" else file.unlink()
        with pytest.raises(StoreError, match="version 2 of 'm' cannot be mirrored"):
            mirrored(bucket, target)
        assert live(target) == 1
        for path in set(objects(target)) - old:
            shutil.rmtree(path_of(target) / "/".join(path.split("/")[1:5]), ignore_errors=True)
            (path_of(target) / path[1:]).unlink(missing_ok=True)
        if harm == "flipped":
            file.unlink()
        assert mirrored(source, bucket)[0].objects_sent == 1
    mirrored(bucket, target)
    assert contents(target) == contents(source)


def test_what_the_target_loses_is_sent_again(source, target, monkeypatch):
    monkeypatch.setattr("kvexport.mirror.model.SURVEY_SECONDS", 0)
    publish(source, 1)
    update(mirror := Mirror(source, target))
    for name in objects(target):
        (path_of(target) / name[1:]).unlink()
        update(mirror)
        assert objects(target) == objects(source)
    shutil.rmtree(path_of(target))
    update(mirror)
    assert contents(target) == contents(source)


def test_a_rollback_gets_through_when_the_source_has_lost_what_the_target_has(source, target):
    publish(source, 1)
    old = set(objects(source))
    publish(source, 2)
    mirrored(source, target)
    good = objects(target)
    [data_file] = [name for name in good.keys() - old if name.endswith(".mdb")]
    (path_of(source) / data_file[1:]).write_bytes(b"")
    with kvexport.open_store(source) as store:
        store.rollback("m")
    mirrored(source, target)
    assert live(target) == 1 and objects(target) == good


def test_one_bad_model_holds_up_no_other(source, target):
    for seed, model in enumerate("ab"):
        publish(source, seed, model=model)
    (path_of(source) / "models/a/catalog").write_bytes(b"")
    failure, result = Mirror(source, target).update()
    assert "damaged" in str(failure) and result.live == live(target, "b") == 1


@pytest.mark.parametrize("write", ["export", "label", "rollback", "unfinished export"])
def test_a_target_that_someone_else_wrote_to(source, target, write):
    publish(source, 1)
    publish(source, 2)
    mirrored(source, target)
    with kvexport.open_store(target) as store:
        if write == "export":
            publish(target, 3)
            publish(source, 4)
            publish(source, 5, keep=1)
        elif write == "label":
            store.promote("m", 1, label="mine")
        elif write == "rollback":
            store.rollback("m")
        else:
            with store.writer("m") as writer:
                writer.add_rows("t", *random_table(5))
                refused(source, target, "an export to the target is in progress")
        refused(source, target, "something other than a mirror.*--model m --replace")
    mirrored(source, target, model="m", replace=True)
    assert contents(target) == contents(source) and objects(target) == objects(source)


def test_swapped_arguments(route):
    publish(route[0], 1)
    mirrored(*route)
    publish(route[0], 2)
    refused(route[1], route[0], "something other than a mirror")


def test_another_source_or_an_older_one(source, bucket, target, tmp_path):
    other, backup = f"lmdb://{tmp_path}/other", tmp_path / "backup"
    publish(source, 1)
    shutil.copytree(path_of(source), backup)
    publish(source, 2)
    for url in (target, bucket):
        mirrored(source, url)
    for seed, message in enumerate(["older", "other versions", "is a mirror of"]):
        publish(other, 10 + seed, keep=1)
        for url in (target, bucket):
            refused(other, url, message)
    shutil.rmtree(path_of(source))
    backup.rename(path_of(source))
    refused(source, target, "older than the target")


def test_a_source_that_is_missing_empty_or_no_store(source, bucket, target, tmp_path):
    for url in (source, bucket):
        with pytest.raises(NotFoundError, match="there is no model in"):
            mirrored(url, target)
    assert list(tmp_path.iterdir()) == []
    publish(source, 1)
    mirrored(source, target)
    path_of(bucket).mkdir()
    refused(bucket, target, "there is no model", NotFoundError)
    (path_of(bucket) / "notes.txt").touch()
    refused(bucket, target, "not a kvexport store", StoreError)
    refused(source, bucket, "not a kvexport store", StoreError)
    refused(source, f"lmdb://{path_of(bucket)}", "not a kvexport store", StoreError)


def test_the_targets_own_models_stay(source, target):
    publish(source, 1)
    publish(target, 2, model="own")
    before = contents(target, "own")
    mirrored(source, target)
    assert contents(target, "own") == before


def test_a_plain_copy_is_taken_over(source, target):
    publish(source, 1)
    shutil.copytree(path_of(source), path_of(target))
    publish(source, 2)
    assert mirrored(source, target)[0].objects_sent == 2
    publish(source, 3, keep=1)
    mirrored(source, target)
    assert contents(target) == contents(source)


def test_a_target_of_another_kind(source, bucket, target, rocksdb_url):
    publish(source, 1)
    mirrored(source, bucket)
    publish(rocksdb_url, 2)
    refused(rocksdb_url, target, "another kind. Give a new directory as rocksdb://DIR", StoreError)
    refused(rocksdb_url, bucket, "another kind", StoreError)
    refused(bucket, rocksdb_url, "another kind", StoreError)
    refused(source, f"lmdb://{path_of(rocksdb_url)}", "is a rocksdb store", StoreError)


def test_addresses_that_cannot_be_mirrored(source, bucket, redis_url):
    for url, message in [
        (redis_url.replace("://", "://me:hunter2@"), "is a Redis store.*kvexport copy"),
        ("s3://me:hunter2@runs/x", "in the environment"),
        ("http://127.0.0.1/store", "cannot use this http"),
        (f"{source}/inner", "same directory"),
        ("", "cannot be empty"),
    ]:
        for ends in [(source, url), (url, source)]:
            with pytest.raises(OptionError, match=message) as caught:
                Mirror(*ends)
            assert "hunter2" not in str(caught.value)
    with pytest.raises(OptionError, match="must be a store on this machine"):
        Mirror(bucket, f"{bucket}2")


def test_an_azure_container_is_no_login(source):
    url = "abfs://models@account.dfs.core.windows.net/store"
    assert without_secrets(url) == url
    with pytest.raises(StoreError, match="needs another package"):
        Mirror(source, url)
    with pytest.raises(ValueError, match="in the environment"):
        Mirror(source, "abfs://ann:hunter2@account/store")
