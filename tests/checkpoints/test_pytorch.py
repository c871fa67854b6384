"""Pickles and archives made by hand. tests/heavy/test_torch_files.py has those that PyTorch writes."""

import pickle
import subprocess
import sys
import zipfile
from argparse import Namespace
from collections import OrderedDict

import ml_dtypes
import numpy as np
import pytest

import kvexport
from tests.checkpoints.loading import CORPUS, assert_refused, assert_same, contents, copy_of, in_halves, load, opened

FLOATS = np.arange(6, dtype=np.float32)


def plain(value):
    """The opcodes that push a value."""
    return pickle.dumps(value, 2)[2:-1]


def tensor(shape=(2, 3), strides=(3, 1), offset=0, key="0", kind=b"Float"):
    storage = b"(" + plain("storage") + b"ctorch\n" + kind + b"Storage\n" + plain(key) + plain("cpu") + b"K\6tQ"
    return (
        b"ctorch._utils\n_rebuild_tensor_v2\n(" + storage + plain(offset) + plain(shape) + plain(strides) + b"\x89NtR"
    )


def mapping(*pairs):
    return b"}(" + b"".join(plain(key) + value for key, value in pairs) + b"u"


@pytest.fixture
def archive(tmp_path):
    def write(opcodes, data=FLOATS.tobytes(), byteorder="little"):  # noqa: B008
        with zipfile.ZipFile(tmp_path / "model.pt", "w") as file:
            file.writestr("any/data.pkl", b"\x80\2" + opcodes + b".")
            file.writestr("any/data/0", data)
            file.writestr("any/byteorder", byteorder)
        return tmp_path / "model.pt"

    return write


def test_nothing_is_imported_or_called(archive, tmp_path):
    call = b"cos\nmkdir\n" + plain((str(tmp_path / "ran"),)) + b"R"
    path = archive(mapping(("call", call), ("import", b"ctabnanny\ncheck\n"), ("w", tensor())))
    assert_same(load(path), {"w": FLOATS.reshape(2, 3)})
    assert not (tmp_path / "ran").exists()
    assert "tabnanny" not in sys.modules


DOUBLINGS = b"2\x86" * 80  # Each makes a pair of what came before.


@pytest.mark.parametrize(
    "bystander",
    [b"N" + DOUBLINGS, b"N" + b"\x85" * 50_000, b"}N" + DOUBLINGS + b"Ns", b"]2a", b"Nr\xff\xff\xff\xff"],
    ids=["wide", "deep", "key", "cycle", "memo"],
)
def test_a_tangle_without_tensors_is_passed_over(archive, bystander):
    assert list(load(archive(mapping(("other", bystander), ("w", tensor()))))) == ["w"]


@pytest.mark.parametrize(
    ("opcodes", "message"),
    [
        (tensor() + DOUBLINGS, "too many paths"),
        (tensor() + b"\x85" * 5000, "more than 100 deep"),
        (b"\x8e" + (1 << 60).to_bytes(8, "little"), "claims 1152921504606846976 bytes"),
        (b"\x82\1", "EXT1 is unsupported"),
        (b"R", "damaged pickle"),
        (tensor(offset=1), "takes bytes 4 to 28"),
        (tensor(strides=(-3, 1), offset=3), "impossible offset or strides"),
        (tensor((1 << 20, 1 << 20), (0, 0)), "expands 24 stored bytes"),
        (tensor((-1, 3)), "impossible shape"),
        (tensor(key="../../secret"), "lacks its member"),
        (mapping(("a.b", tensor()), ("a", mapping(("b", tensor())))), "both named 'a.b'"),
        (mapping(("w", b"ctorch._utils\n_rebuild_sparse_tensor\n)R")), "'w' is a sparse tensor"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_refused(archive, opcodes, message):
    assert_refused(archive(opcodes), message)


def test_too_many_values_are_refused(archive, monkeypatch):
    monkeypatch.setattr("kvexport.checkpoints.pytorch.unpickler.MAX_COST", 1000)
    assert_refused(archive(b"}" * 300), "past the limit")


@pytest.mark.parametrize(("kind", "dtype"), [(b"Float", np.float32), (b"BFloat16", ml_dtypes.bfloat16)])
def test_written_on_a_big_endian_host(archive, kind, dtype):
    values = FLOATS.astype(dtype)
    swapped = values.view(f"u{values.itemsize}").byteswap().tobytes()
    assert_same(load(archive(tensor(kind=kind), swapped, "big")), {"model": values.reshape(2, 3)})


def test_only_identical_views_are_tied(archive):
    path = archive(mapping(("a", tensor()), ("turned", tensor((3, 2), (1, 3))), ("b", tensor())))
    assert [entry.same_as for entry in opened(path).entries] == [None, None, "a"]


@pytest.mark.parametrize(("case", "step"), [("torch_unknown_classes", 12), ("dcp_dtensor", 3), ("torch_nested", None)])
def test_step(case, step):
    assert opened(CORPUS / case / "model").step == step


@pytest.mark.parametrize("case", ["torch_views", "torch_legacy", "torch_shards", "dcp_sharded_tensor", "dcp_torchrec"])
def test_ranges_give_the_same_as_whole_streams(case):
    source = CORPUS / case / "model"
    assert_same({entry.name: contents(entry, in_halves) for entry in opened(source).entries}, load(source))


@pytest.mark.parametrize("name", ["", ".metadata", "__1_0.distcp"])
def test_a_distributed_checkpoint_opens_whole_from_any_of_its_files(name):
    checkpoint = opened(CORPUS / "dcp_torchrec/model" / name)
    assert {file.name for file in checkpoint.files} == {".metadata", "__0_0.distcp", "__1_0.distcp"}
    assert {entry.short_name for entry in checkpoint.entries if entry.embedding} == {"t_geo", "t_item", "t_user"}


@pytest.mark.parametrize(("name", "message"), [(".metadata", "did not finish"), ("__1_0.distcp", "which is missing")])
def test_a_distributed_checkpoint_needs_all_its_files(tmp_path, name, message):
    directory = copy_of("dcp_torchrec", tmp_path)
    (directory / name).unlink()
    assert_refused(directory, message)


def test_metadata_cannot_lead_out_of_its_directory(tmp_path):
    directory = copy_of("dcp_torchrec", tmp_path)
    (directory / "__1_0.distcp").rename(tmp_path / "_0.distcp")
    metadata = directory / ".metadata"
    metadata.write_bytes(metadata.read_bytes().replace(b"__1_0.distcp", b"../_0.distcp"))
    assert_refused(directory, "outside its directory")


def test_what_cannot_be_read_can_be_excluded(archive, lmdb_url):
    path = archive(mapping(("w", tensor()), ("graph", b"ctorch._utils\n_rebuild_sparse_tensor\n)R")))
    with pytest.raises(kvexport.CheckpointError, match="--exclude graph"):
        kvexport.export(path, store=lmdb_url)
    kvexport.export(path, store=lmdb_url, model="m", exclude="graph")
    with kvexport.open_store(lmdb_url) as store:
        assert list(store.snapshot("m").tensors) == ["w"]


def test_a_name_is_text_to_the_shell(archive):
    name = "it's $(echo RAN)"
    [finding] = opened(archive(mapping((name, b"ctorch._utils\n_rebuild_sparse_tensor\n)R")))).findings
    command = "printf %s " + finding.text.partition("--exclude ")[2]
    assert subprocess.run(["sh", "-c", command], capture_output=True, text=True, check=True).stdout == name


@pytest.mark.parametrize("protocol", [2, 4])
def test_lists_and_dicts_of_ids_are_offered(archive, protocol):
    maps = {"item": OrderedDict({np.int64(907): 0, 42: np.uint8(1)}), "user": ("ann", np.str_("bo"))}
    others = {"unordered": {1, 2}, "losses": [0.5, 0.25], "flags": [True, False], "empty": []}
    saved = {"maps": maps, "args": Namespace(skus=["a", "b"]), "classes": np.array(["x"], object), **others}
    checkpoint = opened(archive(pickle.dumps(saved, protocol)[2:-1]))
    assert {name: values() for name, values in checkpoint.containers.items()} == {
        "maps.item": {907: 0, 42: 1},
        "maps.user": ["ann", "bo"],
        "args.skus": ["a", "b"],
    }
    assert contents(*checkpoint.entries).tolist() == [b"x"]


def test_numpy_scalars_from_python_2_are_read(archive):
    scalar = b"cnumpy.core.multiarray\nscalar\n(" + plain(np.dtype("<i2")) + b"U\2\x8b\3tR"
    checkpoint = opened(archive(mapping(("ids", b"(" + scalar + b"l"), ("w", tensor()))))
    assert checkpoint.containers["ids"]() == [907]
