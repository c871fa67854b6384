# cython: language_level=3, auto_pickle=False, cdivision=True
"""Rows rounded to int8, and a scan of them for the rows that could score highest.

A row is its scale times its integers, give or take half a scale in each column. So its score is at most its scale times
the integers' score plus a slack, which depends on the query alone.
"""

cimport cython
from libc.math cimport INFINITY, fabs, sqrt
from libc.stdint cimport int8_t, int16_t, int64_t

from kvexport.core.buffers cimport Buffer, buffer_of, u32

import numpy as np

cdef extern from "bounds.h":
    enum: BLOCK
    u32 block_bounds(bint, const int8_t*, const int16_t*, size_t, const float*, float, float, float*) noexcept nogil
    int lowest_bit "__builtin_ctz"(u32) noexcept nogil

# Between these scales, float32 holds a bound. A smaller row rounds to zeros, and a larger one is always a candidate.
cdef double LEAST_SCALE = 1e-30, MOST_SCALE = 1e25


@cython.final
cdef class Rounded:
    """It is filled once, and then only read."""

    cdef Buffer blocks, scales, unit_scales  # The last are divided by the rows' lengths, for cosines.
    cdef readonly size_t count, width
    cdef size_t room, pairs

    def __cinit__(self, size_t room, size_t width):
        self.room, self.width, self.pairs = room, width, (width + 1) // 2
        padded = (room + BLOCK - 1) // BLOCK * BLOCK
        self.blocks = buffer_of(np.zeros((padded, 2 * self.pairs), np.int8))
        self.scales, self.unit_scales = map(buffer_of, np.zeros((2, padded), np.float32))

    def add(self, rows):
        if rows.ndim != 2 or rows.shape[1] != self.width or <size_t>len(rows) > self.room - self.count:
            raise ValueError(f"there is no room for rows of the shape {rows.shape}")
        cdef bint narrow = rows.dtype == np.float32
        cdef Buffer given = buffer_of(np.require(rows, np.float32 if narrow else np.float64, "CA"))
        cdef size_t count = len(rows), number
        with nogil:
            for number in range(count):
                if narrow:
                    append(self, <float*>given.data + number * self.width)
                else:
                    append(self, <double*>given.data + number * self.width)


cdef inline void append(Rounded to, cython.floating* row) noexcept nogil:
    cdef size_t number = to.count, at
    cdef int8_t* place = <int8_t*>to.blocks.data + (number // BLOCK * BLOCK * to.pairs + number % BLOCK) * 2
    cdef double largest = 0, squares = 0, scale, inverse
    for at in range(to.width):
        largest = max(largest, fabs(row[at]))
        squares += <double>row[at] * row[at]
    to.count += 1
    if largest == 0 and squares == 0:
        return
    scale = largest / 127
    if not (squares < INFINITY and LEAST_SCALE < scale < MOST_SCALE):  # Its integers stay zeros.
        (<float*>to.scales.data)[number] = 256 * LEAST_SCALE if scale <= LEAST_SCALE and squares < 1 else INFINITY
        (<float*>to.unit_scales.data)[number] = INFINITY
        return
    (<float*>to.scales.data)[number] = <float>scale
    (<float*>to.unit_scales.data)[number] = <float>(scale / sqrt(squares))
    inverse = 1 / scale
    for at in range(to.width):
        place[at // 2 * 2 * BLOCK + at % 2] = <int8_t>(<int>(row[at] * inverse + 128.5) - 128)


cdef struct Heap:  # The highest bounds so far, with the lowest of them on top.
    float* bounds
    int64_t* places
    size_t size


cdef inline void replace_top(Heap heap, float bound, int64_t place) noexcept nogil:
    cdef size_t at = 0, child = 1
    while child < heap.size:
        child += child + 1 < heap.size and heap.bounds[child + 1] < heap.bounds[child]
        if heap.bounds[child] >= bound:
            break
        heap.bounds[at], heap.places[at] = heap.bounds[child], heap.places[child]
        at, child = child, 2 * child + 1
    heap.bounds[at], heap.places[at] = bound, place


def candidates(list runs, queries, bint cosine, size_t depth, bint portable=False):
    """For each query, the places of the `depth` rows with the highest bounds, and a score that no other row exceeds.

    Places count through the runs, and are -1 where rows ran out. The queries are finite, and not zero.
    """
    cdef size_t count = len(queries), width = queries.shape[1], pairs = (width + 1) // 2, first = 0
    if not depth or not 0 < width < 1 << 24:
        raise ValueError(f"{depth} candidates cannot be found among rows of width {width}")
    largest = np.abs(queries).max(axis=1, keepdims=True).astype(np.float64)
    most = min(32767, (2**31 - 1) // (127 * width))  # No sum may overflow.
    steps = queries / largest * most
    integers = np.zeros((count, 2 * pairs), np.int16)
    integers[:, :width] = np.rint(steps)
    # The rows' rounding, the query's, and a hundredth more for that of the floats.
    slacks = ((np.abs(steps).sum(axis=1) + 127 * width) * 0.505).astype(np.float32)
    bounds, places = np.full((count, depth), -np.inf, np.float32), np.full((count, depth), -1, np.int64)

    cdef Buffer asked = buffer_of(integers), slack = buffer_of(slacks), kept = buffer_of(bounds), found = buffer_of(places)
    cdef Heap heaps = Heap(<float*>kept.data, <int64_t*>found.data, depth)
    cdef Rounded run
    for run in runs:
        if run.width != width:
            raise ValueError(f"rows of width {run.width} cannot be scored against queries of width {width}")
        with nogil:
            scan(run, first, cosine, <int16_t*>asked.data, <float*>slack.data, count, heaps, portable)
        first += run.count
    with np.errstate(over="ignore"):
        return places, bounds[:, 0] * (1 / np.linalg.norm(steps, axis=1) if cosine else largest[:, 0] / most)


cdef void scan(
    Rounded run, size_t first, bint cosine, const int16_t* queries, const float* slacks, size_t count, Heap heaps,
    bint portable,
) noexcept nogil:
    """Each block is read from memory once, for all the queries."""
    cdef const float* weights = <float*>(run.unit_scales.data if cosine else run.scales.data)
    cdef float[BLOCK] bounds
    cdef size_t pairs = run.pairs, start = 0, query, row
    cdef const int8_t* block
    cdef Heap heap
    cdef u32 above
    while start < run.count:
        block = <int8_t*>run.blocks.data + start * 2 * pairs
        for query in range(count):
            heap = Heap(heaps.bounds + query * heaps.size, heaps.places + query * heaps.size, heaps.size)
            above = block_bounds(
                portable, block, queries + query * 2 * pairs, pairs, weights + start, slacks[query], heap.bounds[0], bounds
            )
            while above:
                row = lowest_bit(above)
                above &= above - 1
                if start + row < run.count and bounds[row] > heap.bounds[0]:
                    replace_top(heap, bounds[row], first + start + row)
        start += BLOCK
