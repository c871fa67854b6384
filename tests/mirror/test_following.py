"""A mirror follows its source, whatever happens there between passes or during one."""

import json
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress

import pytest

import kvexport
from kvexport.mirror import transfer
from kvexport.mirror.places import Bucket, Directory, Place
from kvexport.mirror.store import Mirror
from tests.mirror.ends import contents, following, holds, live, mirrored, objects, path_of, publish, update
from tests.support.redis import wait_until
from tests.support.tables import random_table, run


@pytest.mark.parametrize("kind", ["lmdb", "rocksdb"])
def test_a_models_whole_life(route, kind):
    source, *_, target = route = [url.replace("lmdb://", f"{kind}://") for url in route]
    mirrors = [Mirror(route[at - 1], route[at]) for at in range(1, len(route))]

    def follow():
        [result] = [update(mirror) for mirror in mirrors][-1]
        assert contents(target) == contents(source)
        assert all(objects(url) == objects(source) for url in route)
        return result

    keys, vectors = publish(source, 1, label="first")
    assert follow().objects_sent == 2
    with kvexport.open_store(source) as store:
        with store.writer("m", base="live") as writer:
            writer.add_rows("t", keys[:3], vectors[:3] + 1)
            writer.delete_rows("t", keys[3:5])
        assert follow().objects_sent == 3
        publish(source, 3, stage=True)
        follow()
        store.rollback("m", hold=True)
        assert (follow().objects_sent, live(target)) == (0, 1)
        store.prune("m", keep=1)
        assert follow().objects_removed == 3
        store.delete("m")
    assert [update(mirror) for mirror in mirrors][-1][0].versions == 0
    assert all(objects(url) == {} for url in route)


def test_each_model_or_only_one(route):
    for seed, model in enumerate(["m", "M", "objects"]):
        publish(route[0], seed, model=model)
    assert [result.model for result in mirrored(*route, model="M")] == ["M"]
    assert [result.model for result in mirrored(*route) if result.changed] == ["m", "objects"]
    assert all(contents(route[-1], model) == contents(route[0], model) for model in ["m", "M", "objects"])


def test_an_export_in_progress_is_left_out(route):
    publish(route[0], 1)
    before = objects(route[0])
    with kvexport.open_store(route[0]) as store, store.writer("m") as writer:
        writer.add_rows("t", *random_table(50, seed=2))
        (path_of(route[0]) / "models/m/objects/unfinished.blob").write_bytes(b"?")
        mirrored(*route)
    with kvexport.open_store(route[-1]) as store:
        assert store.history("m").exports_in_progress == 0
    assert objects(route[-1]) == before


def test_a_pass_reads_only_what_is_new(source, target, monkeypatch):
    for seed in range(5):
        publish(source, seed)
    update(mirror := Mirror(source, target))
    read, paths = Place.read, []
    monkeypatch.setattr(Place, "read", lambda place, path: paths.append(path) or read(place, path))
    monkeypatch.setattr(Directory, "inventory", None)
    assert update(mirror) == [] and set(paths) == {"models/m/catalog"}
    before = set(objects(source))
    publish(source, 5)
    update(mirror)
    assert len(set(paths)) == 4 and not {f"/{path}" for path in paths} & before


@pytest.mark.parametrize("to_bucket", [False, True])
@pytest.mark.parametrize("step", ["send_blob", "_sizes", "_check_sizes"])
def test_a_prune_during_a_pass(source, bucket, target, monkeypatch, step, to_bucket):
    _, vectors = publish(source, 1)
    real = getattr(transfer, step)

    def after_a_prune(*arguments):
        monkeypatch.setattr(transfer, step, real)
        publish(source, 2, keep=1)
        return real(*arguments)

    monkeypatch.setattr(transfer, step, after_a_prune)
    route = (source, bucket, target) if to_bucket else (source, target)
    mirrored(*route)
    mirrored(*route)
    assert contents(target) == contents(source)
    assert not any(holds(url, vectors[0].tobytes()) for url in route)


class Killed(BaseException):
    pass


def test_a_mirror_that_dies_at_any_request_harms_nothing_and_resumes(route, monkeypatch, tmp_path):
    source, target = route[0], route[-1]
    publish(source, 1)
    mirrored(*route)
    old = contents(target)
    for url in route[1:]:
        shutil.copytree(path_of(url), f"{path_of(url)}-before")
    publish(source, 2, keep=1)
    ask, left = Place._ask, 0

    def dying(*arguments):
        nonlocal left
        if (left := left - 1) < 0:
            raise Killed
        return ask(*arguments)

    for survived in range(4, 200, 2):
        for url in route[1:]:
            shutil.rmtree(path_of(url))
            shutil.copytree(f"{path_of(url)}-before", path_of(url))
        with monkeypatch.context() as patch, suppress(Killed):
            left = survived
            patch.setattr(Place, "_ask", dying)
            patch.setattr(Directory, "remove", lambda *arguments: None)
            mirrored(*route)
        assert contents(target) in (old, contents(source))
        mirrored(*route)
        assert all(objects(url) == objects(source) for url in route) and live(target) == 2
        if left >= 0:
            break
    assert left >= 0


def test_what_a_killed_mirror_sent_is_not_sent_again(source, bucket, target, monkeypatch):
    publish(source, 1)
    for url, kind in [(target, Directory), (bucket, Bucket)]:
        with monkeypatch.context() as patch, pytest.raises(TypeError):
            patch.setattr(kind, "swap_catalog", None)
            mirrored(source, url)
        [result] = mirrored(source, url)
        assert (result.changed, result.objects_sent, result.live) == (True, 0, 1)


def test_two_mirrors_on_one_target(source, target):
    publish(source, 0)
    mirrors = [Mirror(source, target), Mirror(source, target)]
    with ThreadPoolExecutor(2) as threads:
        for seed in range(1, 5):
            publish(source, seed, keep=1)
            results = [result for results in threads.map(update, mirrors) for result in results]
            assert sum(result.objects_sent for result in results) == 2
            assert contents(target) == contents(source)


def test_a_mirror_that_is_overtaken_does_not_take_a_bucket_back(source, bucket, target, monkeypatch):
    publish(source, 1)
    swap = Bucket.swap_catalog

    def overtaken(*arguments):
        monkeypatch.setattr(Bucket, "swap_catalog", swap)
        publish(source, 2, keep=1)
        mirrored(source, bucket)
        return swap(*arguments)

    monkeypatch.setattr(Bucket, "swap_catalog", overtaken)
    mirrored(source, bucket, target)
    assert contents(target) == contents(source)


def test_the_command(source, target):
    publish(source, 1)
    assert json.loads(run("mirror", source, path_of(target), "--json").stdout)["objects_sent"] == 2
    assert run("mirror", source, target).stdout == "m: 1 version, 1 is live; up to date\n"
    result = run("mirror", source, target, "--model", "typo")
    assert result.returncode == 1 and "no model 'typo'" in result.stderr


def test_follow_waits_for_its_source_rides_out_its_loss_and_ends_on_sigterm(source, target, tmp_path):
    log, away = tmp_path / "log", tmp_path / "away"

    def logged(text):
        wait_until(lambda: text in log.read_text(), text)

    with following(source, target, log) as process:
        logged("Will try again: there is no model in")
        publish(source, 1)
        logged("1 is live")
        path_of(source).rename(away)
        logged("Will try again: there is no model 'm'")
        assert live(target) == 1
        publish(f"lmdb://{away}", 2)
        away.rename(path_of(source))
        logged("2 is live")
        process.send_signal(signal.SIGTERM)
        assert process.wait(60) == 0
    assert contents(target) == contents(source)
