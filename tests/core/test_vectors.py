"""Decoding, pooling and scores, against NumPy."""

import ml_dtypes
import numpy as np
import pytest
from numpy.testing import assert_allclose, assert_array_equal

from kvexport.core.vectors import COMBINERS, pool, score
from kvexport.format.form import Form

TYPES = [bool, "i1", "u1", "i2", "u2", "i4", "u4", "i8", "u8", "f2", "f4", "f8", np.longdouble]
TYPES += [ml_dtypes.bfloat16, ml_dtypes.float8_e4m3fn]


def decoded(stored, values, width):
    """As docs/internals/format.md says."""
    if stored in ("float16", "bfloat16"):
        return values.view(stored).astype(np.float32)
    if stored == "scaled-int8":
        return values[:, 4:].view(np.int8) * values[:, :4].view(np.float32)
    bits, head = int(stored[-1]), np.dtype("f4" if "32" in stored else "f2")
    scale, bias = values[:, : 2 * head.itemsize].view(head).astype(np.float32).T[:, :, None]
    codes = values[:, 2 * head.itemsize :, None] >> np.arange(0, 8, bits, np.uint8) & 2**bits - 1
    return codes.reshape(len(values), -1)[:, :width].astype(np.float32) * scale + bias


@pytest.mark.parametrize("width", [1, 7, 64])
@pytest.mark.parametrize(
    "stored", ["float16", "bfloat16", "scaled-int8", "affine-uint8", "affine-uint4", "affine-uint2", "affine32-uint8"]
)
def test_any_bytes_decode_exactly_as_the_format_says(stored, width):
    form = Form("float32", stored, width, "int64")
    values = np.random.default_rng(width).integers(0, 256, (500, form.value_bytes), np.uint8)
    with np.errstate(all="ignore"):
        assert_array_equal(form.decode(values), decoded(stored, values, width), strict=True)


@pytest.mark.parametrize("dtype", TYPES, ids=lambda dtype: np.dtype(dtype).name)
@pytest.mark.parametrize("width", [1, 13, 700])
def test_rows_of_every_real_type_are_pooled_and_scored(dtype, width):
    random = np.random.default_rng(width)
    rows = (random.integers(-100, 100, (100, width)) * (1 if np.dtype(dtype).kind in "iu" else 0.25)).astype(dtype)
    exact, weights, counted = rows.astype(float), random.random(100) + 0.5, random.random(100) < 0.8
    edges, tolerance = np.r_[0, np.sort(random.integers(101, size=20)), 100], np.abs(exact).max() * 1e-12
    for combiner in COMBINERS:
        pooled = pool(rows, combiner, np.diff(edges), weights, counted, False)
        for vector, places in zip(pooled, np.split(np.arange(100), edges[1:-1]), strict=True):
            scales = weights[places := places[counted[places]]]
            scaled = exact[places] * scales[:, None]
            divisor = {"mean": scales.sum(), "sqrtn": np.linalg.norm(scales)}.get(combiner, 1)
            expected = 0 if not len(places) else scaled.max(0) if combiner == "max" else scaled.sum(0) / divisor
            assert_allclose(vector, expected, atol=tolerance)
    for partners in (random.random((1, width)), random.random((100, width), np.float32)):
        dots = (exact * partners).sum(1)
        lengths = np.linalg.norm(exact, axis=1) * np.linalg.norm(partners.astype(float), axis=1)
        assert_allclose(score(rows, partners, False, False)[:, 0], dots, atol=tolerance)
        assert_allclose(score(rows, partners, True, True)[:, 0], dots / np.where(lengths, lengths, 1), atol=1e-7)


def test_the_maximum_keeps_a_nan_wherever_it_stands():
    rows = np.float32([[np.nan, -1, -3], [-2, np.nan, -2]])
    assert_array_equal(pool(rows, "max", [2], None, None, True), [[np.nan, np.nan, -2]])


def test_shapes_that_do_not_fit_are_refused():
    rows = np.ones((3, 2), np.float32)
    for mistake in (
        *(lambda lengths=lengths: pool(rows, "sum", lengths, None, None, True) for lengths in ([4], [2, 2], [-1, 2])),
        lambda: pool(rows, "sum", [3], [1, 2], None, True),
        lambda: pool(rows, "sum", [3], None, np.ones(2, bool), True),
        lambda: pool(rows.astype(object), "sum", [3], None, None, True),
        lambda: score(rows, rows[:2], False, True),
        lambda: score(rows, rows[:, :1], False, True),
        lambda: score(rows.astype(np.complex128), rows, False, True),
    ):
        with pytest.raises((TypeError, ValueError)):
            mistake()
