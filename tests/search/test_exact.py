"""A search gives what scoring every row would, whatever the table is made of."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

import kvexport
from kvexport.core import rounded
from tests.support.stores import quick_on_lmdb

COUNT, DIM = 1500, 13
RANDOM = np.random.default_rng(0)
ROWS = RANDOM.normal(size=(COUNT, DIM)).astype(np.float32)
QUERIES = np.r_[RANDOM.normal(size=(3, DIM)), np.zeros((1, DIM)), np.eye(DIM)[:1] * 1e-20]
INTEGERS = RANDOM.permutation(10 * COUNT)[:COUNT] - 5 * COUNT
KEYS = {
    "int64": INTEGERS,
    "uint64": INTEGERS.astype(np.uint64),
    "string": np.array([f"né {key}" for key in INTEGERS], object),
}


def by_scoring_all(snapshot, keys, query, top, kind="dot", **entry):
    keys = np.unique(keys)
    scores, found = snapshot.lookup_many({"t": {"keys": keys, kind: query, **entry}})["t"]
    order = np.argsort(-scores[found, 0], kind="stable")[:top]
    return keys[found][order], scores[found, 0][order]


def assert_exact(snapshot, keys, tops=(1, 20), **entry):
    for kind in ("dot", "cosine"):
        for top in tops:
            best = snapshot.lookup_many({"t": {"top": top, kind: QUERIES, **entry}})["t"]
            for query, ours, scores in zip(QUERIES, *best, strict=True):
                expected = by_scoring_all(snapshot, keys, query, top, kind, **entry)
                assert ours.tolist() == expected[0].tolist()
                assert_array_equal(scores, expected[1], strict=True)


def write(store, kind, keys, rows, **options):
    with store.writer("m", **options) as writer:
        if kind == "keyed":
            writer.add_rows("t", keys, rows)
        else:
            writer.add("t", rows, table=kind != "tensor")
        if kind == "mapped":
            writer.add_keys("t", keys)
    return keys if kind in ("keyed", "mapped") else np.arange(len(rows))


def test_the_answer_is_that_of_plain_arithmetic(store):
    write(store, "keyed", INTEGERS, ROWS)
    best = store.snapshot("m").lookup_many({"t": {"top": 50, "dot": QUERIES[0]}})["t"]
    scores = ROWS @ QUERIES[0]
    assert_array_equal(best.keys, INTEGERS[np.argsort(-scores)[:50]])
    assert_allclose(best.scores, np.sort(scores)[::-1][:50], rtol=1e-6)


@pytest.mark.parametrize(
    ("kind", "key_type"),
    [*((kind, key_type) for kind in ("keyed", "mapped") for key_type in KEYS), ("dense", "int64"), ("tensor", "int64")],
)
@quick_on_lmdb
def test_under_deltas_streams_and_erasures(store, kind, key_type):
    keys = write(store, kind, KEYS[key_type], ROWS)

    def leaders(count):
        return by_scoring_all(store.snapshot("m"), keys, QUERIES[0], count)[0]

    first = store.snapshot("m")
    assert_exact(first, keys, (1, 20, 10_000))
    with store.writer("m", base="live") as writer:  # Most of what leads in the base is now stale.
        writer.add_rows("t", leaders(300), ROWS[:300] / 100)
    assert_exact(store.snapshot("m"), keys)
    with store.stream("m", interval=600) as stream:
        for step in range(3):
            stream.add_rows("t", keys[step * 5 : step * 5 + 10], ROWS[step : step + 10] * (3 - step), step=step)
            if kind in ("keyed", "mapped"):
                stream.delete_rows("t", leaders(30)[10:])
            stream.flush()
            assert_exact(store.snapshot("m"), keys)
    if kind != "tensor":
        store.erase("m", "t", erased := leaders(3))
        for snapshot in (first, store.snapshot("m")):
            assert_exact(snapshot, keys)
            found = snapshot.lookup_many({"t": {"top": 10_000, "dot": QUERIES[0]}})["t"].keys
            assert not set(erased) & set(found)


SHAPES = {
    "very different lengths": ROWS * 10.0 ** RANDOM.integers(-44, 36, (COUNT, 1)),
    "one large column": ROWS * np.r_[1e4, np.ones(DIM - 1)],
    "nearly all alike": 1 + ROWS / 1e4,
    "few distinct rows": ROWS[np.arange(COUNT) % 3],
    "mostly zeros": ROWS * (np.arange(COUNT) % 200 == 0)[:, None],
    "NaN and infinity": np.where(
        np.arange(ROWS.size).reshape(ROWS.shape) % 997 == 0, [np.nan, np.inf, -np.inf, *[1] * 10], ROWS
    ),
}


@pytest.mark.parametrize("shape", SHAPES)
@pytest.mark.parametrize("kind", ["keyed", "mapped"])
def test_rows_that_rounding_suits_badly(lmdb, kind, shape):
    write(lmdb, kind, INTEGERS, SHAPES[shape].astype(np.float32), allow_nan=True)
    assert_exact(lmdb.snapshot("m"), INTEGERS, (1, 20, 1400))


@pytest.mark.parametrize("stored", ["float16", "bfloat16", "int8", "int4"])
@pytest.mark.parametrize("kind", ["keyed", "dense"])
def test_tables_that_are_stored_smaller(lmdb, kind, stored):
    keys = write(lmdb, kind, INTEGERS, ROWS, dtype=stored)
    assert_exact(lmdb.snapshot("m"), keys)


@pytest.mark.parametrize("dtype", [np.float64, np.float16, ml_dtypes.bfloat16, np.int8, np.int64])
def test_other_types_of_values(lmdb, dtype):
    write(lmdb, "keyed", INTEGERS, (ROWS * 9).astype(dtype))
    assert_exact(lmdb.snapshot("m"), INTEGERS)


def test_rows_with_several_ids_or_none(lmdb):
    with lmdb.writer("m") as writer:
        writer.add("t", ROWS)
        writer.add_keys("t", INTEGERS[:300], np.arange(300) % 100 * 7)
    assert_exact(lmdb.snapshot("m"), INTEGERS)
    assert_exact(lmdb.snapshot("m"), np.arange(COUNT), by_row=True)


def test_a_table_without_rows(lmdb):
    write(lmdb, "keyed", INTEGERS[:0], ROWS[:0])
    assert lmdb.snapshot("m").lookup_many({"t": {"top": 3, "dot": QUERIES}})["t"].keys.shape == (len(QUERIES), 0)


def test_through_the_memory_tier(redis_url):
    with kvexport.open_store(redis_url, cache_mb=8) as store:
        write(store, "mapped", INTEGERS, ROWS)
        assert store.snapshot("m").preload(wait=30)
        assert_exact(store.snapshot("m"), INTEGERS)


@pytest.mark.parametrize("cosine", [False, True])
@pytest.mark.parametrize("width", [1, 2, 7, 64, 1000])
def test_no_row_that_is_left_out_exceeds_the_ceiling_on_any_processor(width, cosine):
    random = np.random.default_rng(width)
    rows, queries = random.standard_cauchy((200, width)), np.r_[random.normal(size=(4, width)), np.ones((1, width))]
    rows[0] = 1  # With the last query, this gives the largest sum that there can be.
    runs = [rounded.Rounded(77, width), rounded.Rounded(130, width)]
    for run, some in zip([runs[0], runs[1], runs[1]], np.split(rows, [77, 100]), strict=True):
        run.add(some)
    scores = queries @ rows.T
    if cosine:
        scores /= np.outer(np.linalg.norm(queries, axis=1), np.linalg.norm(rows, axis=1))
    places, ceilings = rounded.candidates(runs, queries, cosine, 20)
    for ours, theirs in zip((places, ceilings), rounded.candidates(runs, queries, cosine, 20, True), strict=True):
        assert_array_equal(ours, theirs)
    np.put_along_axis(scores, places, -np.inf, axis=1)
    assert (scores.max(axis=1) <= ceilings).all()
    with pytest.raises(ValueError, match="no room"):
        runs[0].add(rows[:1])
