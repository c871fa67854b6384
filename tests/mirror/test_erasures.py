"""Erased rows leave a mirror and its bucket, and no mirror brings them back."""

import shutil

import pytest

import kvexport
from kvexport.errors import ConflictError
from kvexport.mirror.store import Mirror
from tests.mirror.ends import contents, holds, mirrored, objects, path_of, publish, update


def erase(url, keys):
    with kvexport.open_store(url) as store:
        store.erase("m", "t", keys)


@pytest.mark.parametrize("follows", [False, True])
def test_exported_and_streamed_rows_are_erased_everywhere(route, follows):
    keys, vectors = publish(route[0], 1, run="r", step=1)
    with kvexport.open_store(route[0]) as store, store.stream("m", run="r") as stream:
        stream.add_rows("t", keys[:9], vectors[:9] + 1, step=2)
    mirrors = [Mirror(route[at - 1], route[at]) for at in range(1, len(route))]
    for mirror in mirrors:
        update(mirror)
    for at in (3, 4):
        rows = [vectors[at].tobytes(), (vectors[at] + 1).tobytes()]
        assert all(holds(url, row) for url in route for row in rows)
        erase(route[0], keys[at : at + 1])
        [update(mirror) for mirror in mirrors] if follows else mirrored(*route)
        assert not any(holds(url, row) for url in route for row in rows)
        assert all(objects(url) == objects(route[0]) for url in route)
        assert contents(route[-1]) == contents(route[0])


def test_keys_are_hidden_before_the_source_has_rewritten_them(route, monkeypatch):
    keys, _ = publish(route[0], 1)
    monkeypatch.setattr("kvexport.commands.erase.clear", None)
    with pytest.raises(TypeError):
        erase(route[0], keys[:1])
    mirrored(*route)
    with kvexport.open_store(route[-1]) as store:
        assert store.snapshot("m").lookup("t", keys[:2]).found.tolist() == [False, True]


def test_a_source_from_before_an_erasure_is_refused(source, target, tmp_path):
    keys, vectors = publish(source, 1)
    shutil.copytree(path_of(source), tmp_path / "backup")
    erase(source, keys[:1])
    mirrored(source, target)
    shutil.rmtree(path_of(source))
    (tmp_path / "backup").rename(path_of(source))
    with pytest.raises(ConflictError, match="older than the target"):
        mirrored(source, target)
    assert not holds(target, vectors[0].tobytes())


def test_an_erasure_at_the_target_is_not_undone(source, target):
    keys, _ = publish(source, 1)
    mirrored(source, target)
    erase(target, keys[:1])
    with pytest.raises(ConflictError, match="something other than a mirror"):
        mirrored(source, target)
