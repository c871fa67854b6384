import tracemalloc
import zipfile

import numpy as np
import pytest

from tests.checkpoints.loading import assert_refused, assert_same, contents, in_halves, load, opened

CUBE = np.arange(7 * 5 * 30, dtype=np.float32).reshape(7, 5, 30)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
@pytest.mark.parametrize("block_bytes", [16, 200, 1 << 20])
def test_any_order_and_endianness_in_blocks_of_any_size(tmp_path, monkeypatch, save, block_bytes):
    monkeypatch.setattr("kvexport.checkpoints.views.BLOCK_BYTES", block_bytes)
    monkeypatch.setattr("kvexport.checkpoints.views.SEEK_BYTES", 8)
    save(tmp_path / "a.npz", c=CUBE, f=np.asfortranarray(CUBE), big=CUBE.astype(">f4", order="F"), one=CUBE[1, 1, 1])
    assert_same(load(tmp_path / "a.npz"), {"c": CUBE, "f": CUBE, "big": CUBE, "one": CUBE[1, 1, 1, ...]})


@pytest.mark.parametrize("version", [(1, 0), (2, 0), (3, 0)])
def test_every_version_by_ranges(tmp_path, version):
    with (tmp_path / "cube.npy").open("wb") as file:
        np.lib.format.write_array(file, np.asfortranarray(CUBE), version)
    [entry] = opened(tmp_path / "cube.npy").entries
    assert_same({entry.name: contents(entry, in_halves)}, {"cube": CUBE})


def test_strings_become_utf8(tmp_path):
    words = np.array([["", "東京"], ["a b", "é"]])
    np.savez(tmp_path / "a.npz", words=words.T, big=words.astype(">U3"), raw=np.array(b"\xff"), none=words[:0])
    encoded = np.array([[word.encode() for word in row] for row in words], object)
    expected = {"words": encoded.T, "big": encoded, "raw": np.array(b"\xff", object), "none": encoded[:0]}
    assert_same(load(tmp_path / "a.npz"), expected)


@pytest.mark.parametrize("save", [np.savez, np.savez_compressed])
def test_a_large_column_major_array_is_never_held_whole(tmp_path, monkeypatch, save):
    for module in ("views", "spans"):
        monkeypatch.setattr(f"kvexport.checkpoints.{module}.BLOCK_BYTES", 1 << 18)
    save(tmp_path / "a.npz", np.ones((1 << 18, 16), np.float32, order="F"))
    [stream] = opened(tmp_path / "a.npz").entries[0].streams
    tracemalloc.start()
    total = sum(int(block.values.sum()) for block in stream.read())
    peak = tracemalloc.get_traced_memory()[1]
    tracemalloc.stop()
    assert total == 1 << 22
    assert peak < 4 << 20


def test_pickles_are_refused_and_spare_the_other_arrays(tmp_path):
    np.save(tmp_path / "a.npy", np.array([{}]))
    assert_refused(tmp_path / "a.npy", "pickled objects")
    np.savez(tmp_path / "a.npz", cube=CUBE, ids=np.array([{}]))
    assert_refused(tmp_path / "a.npz", "'ids' holds pickled objects.*--exclude ids")
    assert np.array_equal(contents(opened(tmp_path / "a.npz").entries[0]), CUBE)


def test_arrays_of_objects_that_are_all_strings_or_all_integers_are_read(tmp_path):
    words, numbers = np.array(["pear", np.str_("東京"), ""], object), np.array([7, np.int32(-1), 2**62], object)
    np.savez(tmp_path / "a.npz", words=words, numbers=numbers)
    assert_same(
        load(tmp_path / "a.npz"),
        {"words": np.array([word.encode() for word in words], object), "numbers": numbers.astype(np.int64)},
    )
    np.save(tmp_path / "mixed.npy", np.array(["7", 7], object))
    assert_refused(tmp_path / "mixed.npy", "pickled objects")


def test_a_header_is_not_executed(tmp_path):
    header = f"open({str(tmp_path / 'ran')!r}, 'w')".encode()
    (tmp_path / "a.npy").write_bytes(b"\x93NUMPY\1\0" + len(header).to_bytes(2, "little") + header)
    assert_refused(tmp_path / "a.npy", "damaged .npy header")
    assert not (tmp_path / "ran").exists()


def test_arrays_saved_one_after_another_are_not_cut_short(tmp_path):
    with (tmp_path / "a.npy").open("wb") as file:
        np.save(file, CUBE)
        np.save(file, CUBE)
    assert_refused(tmp_path / "a.npy", "holds several arrays")


@pytest.mark.parametrize("blocks_of", [lambda stream: stream.read(), in_halves])
def test_a_flipped_bit_fails_the_checksum(tmp_path, blocks_of):
    np.savez(tmp_path / "a.npz", np.asfortranarray(CUBE))
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[1000] ^= 1
    (tmp_path / "a.npz").write_bytes(data)
    with pytest.raises(ValueError, match=r"a\.npz: 'arr_0.npy' has checksum"):
        contents(opened(tmp_path / "a.npz").entries[0], blocks_of)


def test_a_directory_entry_that_swallows_the_next_is_noticed(tmp_path):
    np.savez(tmp_path / "a.npz", a=CUBE, b=CUBE)
    data = bytearray((tmp_path / "a.npz").read_bytes())
    data[data.index(b"PK\1\2") + 32] = 200  # The length of its comment.
    (tmp_path / "a.npz").write_bytes(data)
    assert zipfile.ZipFile(tmp_path / "a.npz").namelist() == ["a.npy"]
    assert_refused(tmp_path / "a.npz", "overlap or repeat")
