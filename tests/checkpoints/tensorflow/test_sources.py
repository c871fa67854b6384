"""Which checkpoint a path means."""

import shutil

import pytest

from kvexport.checkpoints.files import Location
from kvexport.checkpoints.tensorflow import reader, tfra_files
from kvexport.errors import CheckpointError
from tests.checkpoints.tensorflow.reading import CORPUS, Read, copy_of, rows
from tests.support.bundles import field, write_bundle, write_index


def save(directory, *steps, name="model.ckpt", state=True):
    for step in steps:
        write_bundle(directory / f"{name}-{step}", {"w": rows(step)}, state=state)


@pytest.mark.parametrize("suffix", ["", ".index", ".data-00001-of-00003"])
def test_prefix_or_any_file_names_that_checkpoint(suffix):
    assert Read(CORPUS / f"tf1_partitioned/model/model.ckpt-9{suffix}").checkpoint.step == 9


@pytest.mark.parametrize("path", ["", "checkpoint", "model.ckpt-10.meta"])
def test_files_are_the_index_the_data_and_the_graph_of_partitions(path):
    names = [file.name for file in Read(CORPUS / "tf1_partitioned/model" / path).checkpoint.files]
    assert names == [
        "model.ckpt-10.index",
        *(f"model.ckpt-10.data-0000{n}-of-00003" for n in range(3)),
        "model.ckpt-10.meta",
    ]


@pytest.mark.parametrize("path", ["", "saved_model.pb", "variables", "variables/variables"])
def test_saved_model_by_any_of_its_paths(path):
    entries = Read(CORPUS / "tf2_saved_model/model" / path).checkpoint.entries
    assert [entry.short_name for entry in entries if getattr(entry, "embedding", None)] == [
        "user/embeddings",
        "item/embeddings",
    ]


def test_highest_step_wins_without_a_state_file(tmp_path):
    save(tmp_path, 9, 10, 2, state=False)
    assert Read(tmp_path).checkpoint.step == 10


@pytest.mark.parametrize(
    "line",
    [
        'model_checkpoint_path: "/gone/\\346\\250\\241-1"',
        '\ufeffmodel_checkpoint_path: "C:\\\\runs\\\\模-1"\r\nall_model_checkpoint_paths: "x"\r\n',
        'model_checkpoint_path: "../模-1"',
    ],
)
def test_state_file_chooses_within_its_own_directory(tmp_path, line):
    save(tmp_path / "run", 1, 2, name="模", state=False)
    write_bundle(tmp_path / "模-1", {"w": rows(77)})
    (tmp_path / "run/checkpoint").write_text(line, encoding="utf-8")
    read = Read(tmp_path / "run")
    assert read["w"].tolist() == [[1, 1]]
    assert "the later 模-2 is not read" in read.said


@pytest.mark.parametrize("state", [b'model_checkpoint_path: "model.ckpt-3"', b"", b"model_checkpoint_path: \xff{"])
def test_stale_state_file_gives_the_newest_with_a_note(tmp_path, state):
    save(tmp_path, 1, 2)
    (tmp_path / "checkpoint").write_bytes(state)
    read = Read(tmp_path)
    assert read.checkpoint.step == 2
    assert "names no checkpoint that is there" in read.said


def test_unrelated_checkpoints_are_not_guessed_between(tmp_path):
    save(tmp_path, 1, name="best", state=False)
    save(tmp_path, 2, name="last", state=False)
    with pytest.raises(CheckpointError, match=r"several checkpoints \(best-1, last-2\)"):
        Read(tmp_path)


def test_half_written_checkpoint_is_passed_over_or_refused(tmp_path):
    save(tmp_path, 2, 1)
    index = tmp_path / "model.ckpt-2.index"
    index.write_bytes(index.read_bytes()[:-9])
    assert Read(tmp_path).checkpoint.step == 1
    (tmp_path / "checkpoint").unlink()
    with pytest.raises(CheckpointError, match=r"ckpt-2\.index.*still being written"):
        Read(tmp_path)


@pytest.mark.parametrize("name", ["model.ckpt-10.index", "model.ckpt-10.data-00002-of-00003"])
def test_missing_file_is_named(tmp_path, name):
    model = copy_of("tf1_partitioned", tmp_path)
    (model / name).unlink()
    with pytest.raises(CheckpointError, match=f"{name} is missing"):
        Read(model)


@pytest.mark.parametrize("path", ["", "export", "export-00000-of-00001"])
def test_v1_format_is_refused_with_the_way_to_convert_it(tmp_path, path):
    write_index(tmp_path / "export-00000-of-00001", {b"": field(1, b"")})
    with pytest.raises(CheckpointError, match=r"V1 format.*write_version=2"):
        Read(tmp_path / path)


def test_nothing_to_export(tmp_path):
    model = copy_of("tf2_saved_model", tmp_path)
    shutil.rmtree(model / "variables")
    for source in (model, write_bundle(tmp_path / "empty", {})):
        with pytest.raises(CheckpointError, match="nothing to export"):
            Read(source)


@pytest.mark.parametrize("path", ["", "vectors.npy", "vectors.npy.index", "absent"])
def test_other_files_are_not_claimed(tmp_path, path):
    for name in ("vectors.npy", "vectors.npy.index", "api-keys", "last.ckpt"):
        (tmp_path / name).write_bytes(b"x" * 100)
    source = Location.parse(tmp_path / path)
    assert not reader.recognise(source)
    assert not tfra_files.recognise(source)
