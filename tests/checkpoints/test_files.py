"""Finding a checkpoint, and staying inside it."""

import json
import os
import pickle
import struct
import subprocess
import sys

import numpy as np
import pytest

from kvexport.checkpoints.files import Location
from kvexport.errors import CheckpointError
from tests.checkpoints.loading import CORPUS, assert_refused, assert_same, copy_of, load, opened

SHARD = "model-00001-of-00003.safetensors"


@pytest.mark.parametrize("name", ["../x", "a/../../x", "{outside}/x", "x\0"])
def test_an_index_cannot_name_a_file_outside(tmp_path, name):
    directory = copy_of("safetensors_sharded", tmp_path)
    (directory / SHARD).rename(tmp_path / "x")
    index = directory / "model.safetensors.index.json"
    index.write_text(index.read_text().replace(f'"{SHARD}"', json.dumps(name.format(outside=tmp_path))))
    assert_refused(directory, "outside its directory")


def test_a_link_cannot_lead_outside(tmp_path):
    directory = copy_of("safetensors_sharded", tmp_path)
    (directory / SHARD).symlink_to((directory / SHARD).rename(tmp_path / "x"))
    assert_refused(directory, "link that leads outside")
    (directory / "up").symlink_to(tmp_path)
    with pytest.raises(CheckpointError, match="link that leads outside"):
        Location.parse(directory) / "up/x"


def test_links_inside_and_to_the_directory_work(tmp_path):
    directory = copy_of("safetensors_sharded", tmp_path)
    (directory / SHARD).symlink_to((directory / SHARD).rename(directory / "real"))
    (tmp_path / "latest").symlink_to(directory)
    assert_same(load(tmp_path / "latest"), load(CORPUS / "safetensors_sharded/model"))


def test_a_hugging_face_cache_works_but_its_blobs_cannot_be_a_way_out(tmp_path):
    repository = tmp_path / "hub/models--team--ranker"
    snapshot = repository / "snapshots/3f9a"
    snapshot.mkdir(parents=True)
    blobs = copy_of("safetensors_sharded", tmp_path).rename(repository / "blobs")
    for number, file in enumerate(list(blobs.iterdir())):
        file.rename(blobs / str(number))
        (snapshot / file.name).symlink_to(f"../../blobs/{number}")
    assert_same(load(snapshot), load(CORPUS / "safetensors_sharded/model"))
    blobs.symlink_to(blobs.rename(tmp_path / "elsewhere"))
    assert_refused(snapshot, "link that leads outside")


def test_a_directory_gives_its_only_checkpoint_and_names_several(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(2))
    (tmp_path / "metrics.csv").write_text("step,loss,auc\n1,0.5,0.6\n2,0.4,0.7\n")
    assert list(load(tmp_path)) == ["a"]
    copy_of("dcp_dtensor", tmp_path)
    assert_refused(tmp_path, r"several checkpoints; pass the path of one: a.npy \(numpy\), model \(dcp\)")
    assert list(load(tmp_path, format="numpy")) == ["a"]


def test_what_is_no_checkpoint(tmp_path):
    assert_refused(tmp_path / "absent", "no such file")
    (tmp_path / "empty").touch()
    assert_refused(tmp_path / "empty", "is empty")
    (tmp_path / "noise").write_bytes(bytes(range(256)))
    assert_refused(tmp_path / "noise", "unknown format")
    assert_refused(tmp_path / "noise", "--format takes", format="onnx")


def test_a_pipe_is_not_waited_for(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    assert_refused(tmp_path / "pipe", "not a regular file", format="numpy")


@pytest.mark.parametrize("failure", [struct.error("short"), MemoryError(), OSError("bad disk")])
def test_a_stray_failure_in_a_stream_names_the_source(monkeypatch, failure):
    [stream] = opened(CORPUS / "npy_plain/model").entries[0].streams

    def fail(*args):
        raise failure

    monkeypatch.setattr("kvexport.checkpoints.views.View._gather", fail)
    for blocks in (stream.read(), stream.read_range(0, 1)):
        with pytest.raises(CheckpointError, match=r"item_vectors\.npy"):
            list(blocks)


def test_a_file_that_shrinks_is_noticed(tmp_path):
    np.save(tmp_path / "a.npy", np.ones(1000))
    [stream] = opened(tmp_path / "a.npy").entries[0].streams
    os.truncate(tmp_path / "a.npy", 500)
    with pytest.raises(CheckpointError, match="ends at byte 500"):
        list(stream.read())


@pytest.mark.parametrize("path", ["/data/model.pt", "s3://bucket/run/model.pt"])
def test_a_location_can_be_sent_to_a_worker(path):
    location = pickle.loads(pickle.dumps(Location.parse(path)))
    assert (location.parent / location.name) == location == Location(path)


def test_recognising_imports_nothing_heavy():
    script = (
        "import sys; from tests.checkpoints.loading import CORPUS, opened; opened(CORPUS / 'safetensors_single/model');"
        "print(*{'h5py', 'pyarrow', 'fsspec', 'torch'} & set(sys.modules))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], cwd=CORPUS.parents[1], text=True).split() == []


@pytest.mark.parametrize(
    ("source", "shown"),
    [
        ("https://ann:SECRET@host/run/a.npy?signature=SECRET", "https://host/run/a.npy"),
        ("https://ann@corp:SECRET@host:8443/a.npy", "https://host:8443/a.npy"),
        ("s3://KEY:SE/CRET@bucket/a.npy", "s3://bucket/a.npy"),
        ("simplecache::https://SECRET@host/a.npy?SECRET", "simplecache::https://host/a.npy"),
        ("/home/https:/ann:SECRET@host/a.npy?signature=SECRET", "/home/https:/host/a.npy"),
        ("hf://org/model@v2/a.npy", "hf://org/model@v2/a.npy"),
        ("/runs/12:30/what?/a@b.npy", "/runs/12:30/what?/a@b.npy"),
    ],
)
def test_a_location_shows_no_login_or_signature(source, shown):
    location = Location.parse(source)
    assert str(location) == shown
    assert "CRET" not in repr([location, vars(location)["_remote"], location.parent, Location.parse(location)])
