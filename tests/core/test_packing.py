"""The loops of an export, against NumPy and the CRC library, and with arguments that do not fit."""

import google_crc32c
import hiredis
import numpy as np
import pytest
from numpy.testing import assert_array_equal

from kvexport.core import packing

WIDTHS = [1, 3, 4, 7, 31, 32, 33, 256, 1001]


def random_rows(count, width):
    return np.random.default_rng(width).integers(256, size=(count, width), dtype=np.uint8)


@pytest.mark.parametrize("width", WIDTHS)
def test_rows_are_copied_between_views_with_gaps(width):
    random, rows = np.random.default_rng(0), random_rows(50, width + 8)[:, 8:]
    numbers, places = random.integers(50, size=30), random.permutation(40)[:30]
    out, expected = np.zeros((2, 40, width + 5), np.uint8)
    packing.copy_rows(rows, numbers, out[:, 2:-3], places)
    expected[places, 2:-3] = rows[numbers]
    assert_array_equal(out, expected)


@pytest.mark.parametrize("width", WIDTHS)
def test_sums_pad_the_last_word_with_zeros(width):
    rows = random_rows(9, width)
    words = np.pad(rows, ((0, 0), (0, -width % 4))).view(np.uint32)
    weights = np.random.default_rng(0).integers(2**64, size=words.shape[1], dtype=np.uint64)
    assert_array_equal(packing.weighted_sums(rows, weights), (words * weights).sum(axis=1))


@pytest.mark.parametrize("width", WIDTHS)
@pytest.mark.parametrize("tails", [None, [b"", b"tail", b"a longer tail"]])
def test_a_page_ends_with_its_tag_and_its_crc(width, tails):
    codes, values, edges, place = random_rows(6, 16), random_rows(6, width), np.array([0, 0, 1, 5]), 2**32 - 2
    for number, page in enumerate(packing.pack_pages(codes, values, edges, place, tails)):
        body = np.hstack([codes, values])[edges[number] : edges[number + 1]].tobytes() + (tails or [b""] * 3)[number]
        tagged = body + ((place + number + len(body) + 8) % 2**32).to_bytes(4, "little")
        assert page == tagged + google_crc32c.extend(0x48674BC7, tagged).to_bytes(4, "little")
    assert number == 2


@pytest.mark.parametrize("sizes", [[0], [9, 10, 99, 100, 12345], [1] * 1000])
def test_a_command_is_framed_as_hiredis_frames_it(sizes):
    words = tuple(random_rows(1, size).tobytes() for size in sizes)
    assert packing.pack_command(words) == hiredis.pack_command(words)
    for wrong in (None, "text"):
        with pytest.raises(TypeError):
            packing.pack_command([*words, wrong])


def test_a_slot_names_the_last_record_of_an_earlier_one():
    positions = np.sort(np.random.default_rng(0).integers(2**63, size=300, dtype=np.uint64))
    slots = (positions - positions[0]) >> np.uint64(55)
    packing.write_directory(directory := np.ones(int(slots[-1]) + 1, np.uint32), positions, 55)
    assert_array_equal(directory, np.maximum(slots.searchsorted(np.arange(len(directory))) - 1, 0))


ROWS, ONE, SUMS = np.zeros((2, 8), np.uint8), np.array([0]), np.zeros(2, np.uint64)


@pytest.mark.parametrize(
    ("function", "arguments"),
    [
        (packing.copy_rows, (ROWS, ONE + 2, ROWS, ONE)),
        (packing.copy_rows, (ROWS, ONE, ROWS, ONE - 1)),
        (packing.copy_rows, (ROWS, ONE, ROWS, ONE[:0])),
        (packing.copy_rows, (ROWS, ONE, ROWS[:, :4], ONE)),
        (packing.copy_rows, (ROWS[:, ::-1], ONE, ROWS, ONE)),
        (packing.weighted_sums, (ROWS, SUMS[:1])),
        (packing.write_checks, (ROWS, SUMS, SUMS, 0)),
        (packing.write_directory, (np.zeros(0, np.uint32), SUMS, 0)),
        (packing.write_directory, (np.zeros(1, np.uint32), SUMS, 64)),
        (packing.pack_pages, (ROWS, ROWS[:1], np.array([0, 2]), 0, None)),
        (packing.pack_pages, (ROWS, ROWS, np.array([0, 3]), 0, None)),
        (packing.pack_pages, (ROWS, ROWS, np.array([2, 1]), 0, None)),
        (packing.pack_pages, (ROWS, ROWS, np.array([0, 2]), 0, [])),
    ],
)
def test_what_would_reach_out_of_bounds_is_refused(function, arguments):
    with pytest.raises(ValueError):
        function(*arguments)
