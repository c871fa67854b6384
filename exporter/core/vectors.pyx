# cython: language_level=3, auto_pickle=False, cdivision=True
"""Arithmetic on rows: decoding, pooling and scores. It goes row by row, so it needs no memory beyond its result."""

cimport cython
from libc.math cimport sqrt
from libc.stdint cimport int8_t, int32_t, int64_t
from libc.string cimport memcpy, memset

from kvexport.core.buffers cimport buffer_of, load32, load64, scratch

from functools import lru_cache

import numpy as np

cdef enum:
    FLOATS, SCALED, AFFINE, AFFINE32  # Encodings.

cdef enum:
    SUM, MEAN, SQRTN, MAX

cdef enum:
    LANES = 8  # A sum is taken in so many parts, whatever the processor, so that it is the same everywhere.
    BRIEF = 1 << 16  # So few elements take less time than getting the GIL back may.

COMBINERS = ("sum", "mean", "sqrtn", "max")


@lru_cache
def _values_of(dtype):
    """Every value of a type of one or two bytes as float32, by its bits. So NumPy defines the unusual types."""
    with np.errstate(all="ignore"):
        return buffer_of(np.arange(256**dtype.itemsize).astype(f"u{dtype.itemsize}").view(dtype).astype(np.float32))


cdef inline float tabled(const u8* table, const u8* at) noexcept nogil:
    return (<const float*>table)[at[0] | at[1] << 8]


cdef inline float float_at(const u8* at) noexcept nogil:
    cdef float value
    memcpy(&value, at, 4)
    return value


@cython.final
cdef class Decoder:
    """Turns stored rows into float32."""

    def __cinit__(self, int encoding, size_t width, int bits, head_bytes, dtype):
        if not 0 < width < 1 << 30 or dtype.itemsize != 2 or bits not in (2, 4, 8, 16):
            raise ValueError(f"rows of {width} values of {bits} bits cannot be decoded")
        self.encoding, self.width, self.bits, self.table = encoding, width, bits, _values_of(dtype)
        self.row_bytes = head_bytes + (width * bits + 7) // 8

    @staticmethod
    def floats(width, dtype):
        """Rows of a type of two bytes."""
        return Decoder(FLOATS, width, 16, 0, dtype)

    @staticmethod
    def scaled(width):
        """A float32 scale, then int8 multiples of it."""
        return Decoder(SCALED, width, 8, 4, np.dtype(np.float16))

    @staticmethod
    def affine(width, bits, scale_bytes):
        """A scale and a bias of 2 or 4 bytes each, then unsigned codes."""
        return Decoder(AFFINE if scale_bytes == 2 else AFFINE32, width, bits, 2 * scale_bytes, np.dtype(np.float16))

    def __call__(self, values):
        cdef Buffer rows = buffer_of(values)
        cdef size_t count = rows.size // self.row_bytes
        decoded = np.empty((count, self.width), np.float32)
        cdef Buffer out = buffer_of(decoded)
        with nogil:
            self.run(rows.data, count, <float*>out.data)
        return decoded

    cdef void run(self, const u8* rows, size_t count, float* out) noexcept nogil:
        cdef size_t width = self.width, at, _
        cdef const u8* table = self.table.data
        cdef float scale
        for _ in range(count):
            if self.encoding == FLOATS:
                for at in range(width):
                    out[at] = tabled(table, rows + 2 * at)
            elif self.encoding == SCALED:
                scale = float_at(rows)
                for at in range(width):
                    out[at] = <int8_t>rows[4 + at] * scale
            elif self.encoding == AFFINE:
                expand(rows + 4, self.bits, tabled(table, rows), tabled(table, rows + 2), out, width)
            else:
                expand(rows + 8, self.bits, float_at(rows), float_at(rows + 4), out, width)
            rows, out = rows + self.row_bytes, out + width


cdef inline void expand(const u8* codes, int bits, float scale, float bias, float* out, size_t width) noexcept nogil:
    cdef size_t at
    if bits == 8:
        for at in range(width):
            out[at] = codes[at] * scale + bias
    else:
        for at in range(width):
            out[at] = (codes[at * bits // 8] >> (at * bits % 8) & ((1 << bits) - 1)) * scale + bias


@cython.final
@cython.internal
cdef class Matrix:
    """Rows of real numbers of any type, which are read one at a time as float64."""

    cdef Buffer rows, table, wide
    cdef size_t count, width, size
    cdef Py_UCS4 kind

    def __cinit__(self, rows):
        if rows.dtype.kind in "OcSU" or not rows.dtype.isnative:
            raise TypeError(f"{rows.dtype} is no type of real numbers")
        if rows.itemsize > 8:
            rows = rows.astype(np.float64)
        self.count, self.width = rows.shape
        self.rows, self.size, self.kind = buffer_of(np.ascontiguousarray(rows)), rows.itemsize, rows.dtype.kind
        self.table = _values_of(rows.dtype) if self.size <= 2 else self.rows
        self.wide = scratch(8 * (self.width + LANES))  # It ends in zeros, up to a whole number of lanes.

    cdef const double* row(self, size_t number) noexcept nogil:
        cdef const u8* row = self.rows.data + number * self.width * self.size
        cdef const u8* table = self.table.data
        cdef double* wide = <double*>self.wide.data
        cdef size_t width = self.width, at
        if self.size == 4 and self.kind == "f":
            for at in range(width):
                wide[at] = float_at(row + 4 * at)
        elif self.size == 1:
            for at in range(width):
                wide[at] = (<const float*>table)[row[at]]
        elif self.size == 2:
            for at in range(width):
                wide[at] = tabled(table, row + 2 * at)
        elif self.kind == "f":
            memcpy(wide, row, 8 * width)
        elif self.size == 4:
            for at in range(width):
                wide[at] = <double><int32_t>load32(row + 4 * at) if self.kind == "i" else <double>load32(row + 4 * at)
        else:
            for at in range(width):
                wide[at] = <double><int64_t>load64(row + 8 * at) if self.kind == "i" else <double>load64(row + 8 * at)
        return wide


cdef inline void put(u8* out, size_t at, double value, bint narrow) noexcept nogil:
    if narrow:
        (<float*>out)[at] = <float>value
    else:
        (<double*>out)[at] = value


cdef struct Pooling:
    int combiner
    const int64_t* lengths
    size_t bags
    const double* weights
    const u8* counted
    double* sums
    u8* out
    bint narrow


def pool(rows, combiner, lengths, weights, counted, bint narrow):
    """One vector for each bag of rows, as float32 if `narrow` and else as float64.

    Rows that are not `counted` are left out of their bags. A bag with nothing in it gives zeros.
    """
    cdef Matrix matrix = Matrix(rows)
    lengths = np.array(lengths, np.int64)
    cdef Buffer bags = buffer_of(lengths), sums = scratch(8 * matrix.width)
    cdef Buffer scales = None if weights is None else buffer_of(np.array(weights, np.float64))
    cdef Buffer marks = None if counted is None else buffer_of(counted)
    cdef size_t left = matrix.count, bag
    for bag in range(bags.size // 8):
        if (<size_t*>bags.data)[bag] > left:
            raise ValueError("the bags have more keys than there are rows")
        left -= (<size_t*>bags.data)[bag]
    if scales is not None and scales.size != 8 * matrix.count or marks is not None and marks.size != matrix.count:
        raise ValueError("each row needs one weight and one mark")
    pooled = np.empty((bags.size // 8, matrix.width), np.float32 if narrow else np.float64)
    cdef Buffer out = buffer_of(pooled)
    cdef int kind = COMBINERS.index(combiner)
    cdef Pooling work = Pooling(
        kind, <int64_t*>bags.data, bags.size // 8, NULL, NULL, <double*>sums.data, out.data, narrow
    )
    if scales is not None:
        work.weights = <double*>scales.data
    if marks is not None:
        work.counted = marks.data
    if matrix.count * matrix.width < BRIEF:
        pool_bags(matrix, &work)
    else:
        with nogil:
            pool_bags(matrix, &work)
    return pooled


cdef void pool_bags(Matrix matrix, const Pooling* work) noexcept nogil:
    cdef size_t width = matrix.width, start = 0, bag, number, at, added
    cdef double* sums = work.sums
    cdef const double* row
    cdef double weight, divisor, value
    for bag in range(work.bags):
        memset(sums, 0, 8 * width)
        added, divisor = 0, 0
        for number in range(start, start + work.lengths[bag]):
            if work.counted and not work.counted[number]:
                continue
            row, weight = matrix.row(number), work.weights[number] if work.weights else 1
            if work.combiner == MAX and added:
                for at in range(width):
                    value = row[at] * weight
                    sums[at] = value if value > sums[at] or value != value else sums[at]
            else:
                for at in range(width):
                    sums[at] += row[at] * weight
            added += 1
            divisor += weight if work.combiner == MEAN else weight * weight
        start += work.lengths[bag]
        divisor = divisor if work.combiner == MEAN else sqrt(divisor) if work.combiner == SQRTN else 1
        for at in range(width):
            put(work.out, bag * width + at, sums[at] / divisor if divisor else 0, work.narrow)


def score(rows, partners, bint cosine, bint narrow):
    """Each row's dot product or cosine with its partner, or with the only one, as [n, 1] float32 or float64.

    The cosine with a vector of zeros is 0.
    """
    cdef Matrix ours = Matrix(rows), theirs = Matrix(partners)
    if theirs.width != ours.width or theirs.count not in (1, ours.count):
        raise ValueError(f"rows of the shape {rows.shape} cannot be scored against {partners.shape}")
    scores = np.empty((ours.count, 1), np.float32 if narrow else np.float64)
    cdef Buffer out = buffer_of(scores)
    if ours.count * ours.width < BRIEF:
        score_rows(ours, theirs, cosine, out.data, narrow)
    else:
        with nogil:
            score_rows(ours, theirs, cosine, out.data, narrow)
    return scores


cdef void score_rows(Matrix ours, Matrix theirs, bint cosine, u8* out, bint narrow) noexcept nogil:
    cdef const double* row
    cdef const double* partner = NULL
    cdef double value, lengths, partner_length = 0
    cdef size_t width = ours.width, number
    for number in range(ours.count):
        if number < theirs.count:
            partner = theirs.row(number)
            partner_length = sqrt(dot(partner, partner, width)) if cosine else 0
        row = ours.row(number)
        value = dot(row, partner, width)
        if cosine:
            lengths = sqrt(dot(row, row, width)) * partner_length
            value = value / lengths if lengths else 0
        put(out, number, value, narrow)


cdef inline double dot(const double* one, const double* other, size_t width) noexcept nogil:
    cdef double[LANES] sums
    cdef size_t group
    cdef int lane
    memset(sums, 0, sizeof(sums))
    for group in range((width + LANES - 1) // LANES):
        for lane in range(LANES):
            sums[lane] += one[group * LANES + lane] * other[group * LANES + lane]
    return ((sums[0] + sums[4]) + (sums[2] + sums[6])) + ((sums[1] + sums[5]) + (sums[3] + sums[7]))
