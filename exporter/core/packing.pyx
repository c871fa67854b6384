# cython: language_level=3, boundscheck=False, wraparound=False, cdivision=True
"""The loops of an export: putting rows in order, summing them, and packing them into slabs, pages and commands.

docs/internals/format.md describes the bytes.
"""

from cpython.bytes cimport PyBytes_AS_STRING, PyBytes_FromStringAndSize
from libc.stdint cimport int64_t, uint8_t, uint32_t, uint64_t
from libc.string cimport memcpy, memset

from kvexport.core.strings cimport String, Strings, strings_of

import numpy as np


cdef extern from "sums.h" nogil:
    uint64_t weighted_sum(const uint8_t *data, size_t size, const uint64_t *weights)


cdef extern from "crc.h" nogil:
    void crc32c_prepare()
    uint32_t crc32c(uint32_t earlier, const uint8_t *data, size_t size)


cdef extern from * nogil:
    void __builtin_prefetch(const void *address)


crc32c_prepare()

cdef uint64_t NEXT_CODE = 0x9E3779B97F4A7C15  # In a row's check, the next code weighs so many times its own.
cdef uint32_t CRC_RESIDUE = 0x48674BC7  # The CRC-32C of any bytes that end with their own.
cdef const char *LINE_END = b"\r\n"
cdef enum:
    AHEAD = 8  # A row is asked of memory this many rows before it is copied.
    TRAILER_BYTES = 8


def copy_rows(const uint8_t[:, :] rows, const int64_t[::1] numbers, uint8_t[:, :] out, const int64_t[::1] places):
    """It is `out[places] = rows[numbers]`, without the copy in between."""
    cdef Py_ssize_t at, count = numbers.shape[0], width = rows.shape[1]
    require(places.shape[0] == count and out.shape[1] == width, "the rows do not fit")
    require(is_unbroken(rows) and is_unbroken(out), "the bytes of a row must follow one another")
    for at in range(count):
        require(0 <= numbers[at] < rows.shape[0] and 0 <= places[at] < out.shape[0], "a row is out of range")
    with nogil:
        for at in range(count):
            if at + AHEAD < count:
                prefetch(&rows[numbers[at + AHEAD], 0], width)
                prefetch(&out[places[at + AHEAD], 0], width)
            memcpy(&out[places[at], 0], &rows[numbers[at], 0], width)


def weighted_sums(const uint8_t[:, ::1] rows, const uint64_t[::1] weights):
    """Each row's 32-bit words, each times its weight, added up."""
    cdef Py_ssize_t row
    require(4 * weights.shape[0] >= rows.shape[1], "each word needs a weight")
    result = np.empty(rows.shape[0], np.uint64)
    cdef uint64_t[::1] sums = result
    with nogil:
        for row in range(rows.shape[0]):
            sums[row] = weighted_sum(&rows[row, 0], rows.shape[1], &weights[0])
    return result


def write_checks(uint8_t[:, ::1] rows, const uint64_t[::1] value_sums, const uint64_t[::1] code_sums, uint64_t seed):
    """Ends each of a slab's rows with its check. The last row's next code is a blank one, and has a sum too."""
    cdef Py_ssize_t row, count = rows.shape[0], end = rows.shape[1] - 4
    cdef uint32_t check
    require(end >= 0 and value_sums.shape[0] == count and code_sums.shape[0] == count + 1, "each row needs its sums")
    with nogil:
        for row in range(count):
            check = (seed + value_sums[row] + code_sums[row] + code_sums[row + 1] * NEXT_CODE) >> 32
            memcpy(&rows[row, end], &check, 4)


def write_directory(uint32_t[::1] directory, const uint64_t[::1] positions, int shift):
    """Gives each of a slab's slots the number of the last record in an earlier slot, or 0. The positions ascend."""
    cdef Py_ssize_t row, slot, slots = directory.shape[0]
    cdef uint64_t own
    require(0 <= shift < 64 and slots > 0, "a directory has slots")
    with nogil:
        memset(&directory[0], 0, 4 * slots)
        for row in range(positions.shape[0]):
            own = (positions[row] - positions[0]) >> shift
            if own < <uint64_t>slots - 1:
                directory[own + 1] = row
        for slot in range(1, slots):
            directory[slot] = max(directory[slot], directory[slot - 1])


def pack_pages(
    const uint8_t[:, ::1] codes, const uint8_t[:, ::1] values, const int64_t[::1] edges, uint64_t place, list tails
):
    """A page for the records between each two edges. Its tail follows them, if there are tails, and then its trailer.

    The place is the first page's number plus its layer's seed.
    """
    cdef Py_ssize_t number, row, size, code_bytes = codes.shape[1], value_bytes = values.shape[1]
    cdef uint8_t *start
    cdef uint8_t *end
    cdef uint32_t word
    cdef bytes tail = b""
    require(codes.shape[0] == values.shape[0], "each code needs a value")
    require(tails is None or len(tails) == edges.shape[0] - 1, "each page needs a tail")
    pages = []
    for number in range(edges.shape[0] - 1):
        require(0 <= edges[number] <= edges[number + 1] <= codes.shape[0], "the edges must ascend among the records")
        if tails is not None:
            tail = tails[number]
        size = (edges[number + 1] - edges[number]) * (code_bytes + value_bytes) + len(tail) + TRAILER_BYTES
        page = PyBytes_FromStringAndSize(NULL, size)
        start = end = <uint8_t *>PyBytes_AS_STRING(page)
        for row in range(edges[number], edges[number + 1]):
            end = append(append(end, &codes[row, 0], code_bytes), &values[row, 0], value_bytes)
        end = append(end, PyBytes_AS_STRING(tail), len(tail))
        word = <uint32_t>(place + number + size)
        end = append(end, &word, 4)
        word = crc32c(CRC_RESIDUE, start, size - 4)
        append(end, &word, 4)
        pages.append(page)
    return pages


def pack_command(words, more=()):
    """A command as Redis takes it: a line with the number of its words, and for each its length and itself."""
    cdef Strings listed = strings_of(tuple(words))
    listed.extend(more)
    cdef String word
    cdef size_t size = 1 + digits(listed.count) + 2
    for word in listed.items[: listed.count]:
        if not word.data:
            raise TypeError("a word cannot be None")
        size += 1 + digits(word.size) + 2 + word.size + 2
    command = PyBytes_FromStringAndSize(NULL, size)
    cdef uint8_t *end = append_count(<uint8_t *>PyBytes_AS_STRING(command), ord("*"), listed.count)
    for word in listed.items[: listed.count]:
        end = append_count(end, ord("$"), word.size)
        end = append(append(end, word.data, word.size), LINE_END, 2)
    return command


cdef inline uint8_t *append_count(uint8_t *end, uint8_t sign, size_t count) noexcept nogil:
    cdef size_t place, places = digits(count)
    end[0] = sign
    for place in range(places):
        end[places - place], count = ord("0") + count % 10, count // 10
    return append(end + 1 + places, LINE_END, 2)


cdef inline size_t digits(size_t number) noexcept nogil:
    return 1 if number < 10 else 1 + digits(number // 10)


cdef inline void prefetch(const uint8_t *row, Py_ssize_t width) noexcept nogil:
    """The processor fetches the rest of a wide row unasked."""
    cdef Py_ssize_t line
    for line in range((min(width, 256) + 63) // 64):
        __builtin_prefetch(row + 64 * line)


cdef inline uint8_t *append(uint8_t *end, const void *data, size_t size) noexcept nogil:
    return <uint8_t *>memcpy(end, data, size) + size


cdef inline bint is_unbroken(const uint8_t[:, :] rows) noexcept:
    return rows.strides[1] == 1 or rows.shape[1] <= 1 or rows.shape[0] == 0


cdef inline int require(bint condition, str problem) except -1:
    if not condition:
        raise ValueError(problem)
