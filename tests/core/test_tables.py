"""Stacks of runs and the ways from a key to a row, against dictionaries."""

import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kvexport.core.buffers import LayerError
from kvexport.core.lookup import Table, plain_integers
from kvexport.core.runs import Cached, HotRows, Memory
from kvexport.core.stacks import Index, Stack
from kvexport.format.codes import key_codes, numbered_codes
from tests.support.runs import Entry, memory_entry, memory_run, rows_of

KEYS = {
    "integers": np.r_[np.arange(-300, 300), -(2**63), 2**63 - 1],
    "strings": np.array([b"key %d" % number * (number % 5) + b"%d" % number for number in range(600)], object),
}


def some(random, keys, most):
    return random.choice(keys, random.integers(most), replace=False)


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("seed", range(8))
def test_the_newest_run_that_lists_a_key_decides(kind, seed):
    random, keys = np.random.default_rng(seed), KEYS[kind]
    size, stored = key_codes(keys).itemsize, {}

    def written(chosen):
        rows = random.integers(1, 256, (len(chosen), 3), np.uint8)
        stored.update(zip(chosen.tolist(), rows.tolist(), strict=True))
        run = memory_run(key_codes(chosen), rows)
        return Cached(run, HotRows(3, random.integers(2000))) if seed % 2 else run

    base, overlays = written(some(random, keys, 500)) if seed else None, []
    for _ in range(random.integers(1, 4)):
        changes, runs = [], []
        for _ in range(random.integers(12)):
            gone, chosen = np.array_split(some(random, keys, 80), 2)
            runs.append(written(chosen))
            changes.append((key_codes(chosen), key_codes(gone)))
            for key in gone.tolist():
                stored.pop(key, None)
        overlays.append((Index(size, changes), runs))
    table = Table(np.uint8, 3, keyed=Entry(size, 3, base, overlays))
    for count in (0, 1, 255, 256, 257, 2000):
        asked = random.choice(keys, count)
        rows, found = rows_of(table, asked)
        assert found.tolist() == [key in stored for key in asked.tolist()]
        assert rows.tolist() == [stored.get(key, [0, 0, 0]) for key in asked.tolist()]


@pytest.mark.parametrize("kind", KEYS)
@pytest.mark.parametrize("seed", range(16))
def test_a_key_map_with_added_ids_a_fallback_blank_rows_and_hidden_ids(kind, seed):
    random, group, has_vocabulary, default = np.random.default_rng(seed), 1 + seed % 2 * 6, seed & 2, bool(seed & 4)
    keys, matrix = random.permutation(KEYS[kind]), random.random((98, 2), np.float32) + 1
    numbers = dict(zip(keys[:200].tolist(), random.integers(98, size=200).tolist(), strict=True))
    added = dict(zip(keys[200:300].tolist(), -random.random((100, 2), np.float32) - 1, strict=True))
    blank, hidden = np.unique(random.integers(98, size=9)), set(some(random, keys, 100).tolist())
    matrix[blank] = 0

    def fallback(ids):
        return np.array([len(str(key)) * 7 % 98 for key in ids.tolist()])

    def expected(key):
        hashed = fallback(np.array([key], object))[0]
        number = numbers.get(key) if has_vocabulary else hashed
        if key not in hidden and key in added:
            return added[key], True
        if key not in hidden and number is not None and number not in blank:
            return matrix[number], True
        return matrix[hashed] * (default and bool(has_vocabulary)), False

    table = Table(
        np.float32,
        2,
        hidden=lambda ids: np.array([key in hidden for key in ids.tolist()]),
        keyed=memory_entry(key_codes(keys[200:300]), np.array([*added.values()])),
        vocabulary=memory_entry(key_codes(keys[:200]), np.c_[[*numbers.values()]]) if has_vocabulary else None,
        fallback=fallback,
        matrix=memory_entry(numbered_codes(np.arange(98 // group), 98 // group), matrix.reshape(98 // group, -1)),
        rows=98,
        group=group,
        blank=blank.tobytes(),
    )
    asked = random.choice(keys, 700)
    for got, wanted in zip(
        rows_of(table, asked, default), zip(*map(expected, asked.tolist()), strict=True), strict=True
    ):
        assert_array_equal(got, wanted)


@pytest.mark.parametrize("number", [3, -1, 2**62])
def test_a_row_number_beyond_the_matrix_is_damage_but_a_key_beyond_it_is_missing(number):
    matrix = {"matrix": memory_entry(numbered_codes(np.arange(3), 3), np.ones((3, 1), np.uint8)), "rows": 3}
    assert rows_of(Table(np.uint8, 1, **matrix), [number, 2])[1].tolist() == [False, True]
    vocabulary = memory_entry(key_codes(np.array([7])), np.array([[number]]))
    with pytest.raises(LayerError, match="names a row"):
        rows_of(Table(np.uint8, 1, vocabulary=vocabulary, **matrix), [7])


def test_a_run_that_lacks_a_code_that_it_lists_is_damaged():
    codes, rows = key_codes(np.arange(2)), np.ones((2, 1), np.uint8)
    overlay = Index(8, [(codes, codes[:0])]), [memory_run(codes[:1], rows[:1])]
    with pytest.raises(LayerError, match="missing"):
        rows_of(Table(np.uint8, 1, keyed=Entry(8, 1, memory_run(codes, rows), [overlay])), [1])


def test_parts_that_do_not_fit_each_other_are_refused():
    codes, rows = key_codes(np.arange(4)), np.ones((4, 2), np.uint8)
    entry, run = memory_entry(codes, rows), memory_run(codes, rows)
    for mistake in (
        lambda: Memory(codes, rows, 3),
        lambda: run.__init__(codes, rows, 2),
        lambda: Cached(run, HotRows(3, 100)),
        lambda: Stack(8, 3, run, []),
        lambda: Stack(8, 2, run, [(Index(8, [(codes, codes)]), [])]),
        lambda: Stack(8, 2, run, [(Index(8, [(codes, codes)]), [None])]),
        lambda: rows_of(Table(np.uint8, 3, keyed=entry), [1]),
        lambda: rows_of(Table(np.uint8, 2, keyed=entry), np.int32([1, 2])),
        lambda: rows_of(Table(np.uint8, 2, keyed=entry), np.array([b"a"], object)),
        lambda: rows_of(Table(np.uint8, 2, keyed=entry, hidden=lambda keys: np.zeros(1, bool)), [1, 2]),
        lambda: rows_of(Table(np.uint8, 2, matrix=entry, rows=4, fallback=lambda keys: keys[:1]), [1, 2]),
        lambda: rows_of(None, [1]),
    ):
        with pytest.raises((LayerError, TypeError, ValueError)):
            mistake()


def test_only_integers_that_fit_are_plain():
    signed, unsigned = np.dtype(np.int64), np.dtype(np.uint64)
    assert plain_integers([-(2**63), 2**63 - 1], signed).tolist() == [-(2**63), 2**63 - 1]
    assert plain_integers([0, 2**64 - 1], unsigned).tolist() == [0, 2**64 - 1]
    for key, dtype in ((2**63, signed), (-1, unsigned), (2**64, unsigned), (True, signed), (1.0, signed)):
        assert plain_integers([1, key], dtype) is None
