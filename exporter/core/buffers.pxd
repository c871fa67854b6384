from libc.stdint cimport uint8_t as u8, uint32_t as u32, uint64_t as u64
from libc.string cimport memcpy

cdef extern from *:
    const u64 GOLDEN "0x9E3779B97F4A7C15ULL"
    u64 swapped "__builtin_bswap64"(u64) noexcept nogil
    void prefetch "__builtin_prefetch"(const void*) noexcept nogil


cdef class Buffer:
    cdef Py_buffer view
    cdef u8* data
    cdef size_t size


cdef Buffer buffer_of(source)
cdef Buffer scratch(size_t size)


cdef class Guard:
    cdef public Py_ssize_t readers
    cdef public bint admitted, cold
    cdef int enter(self) except -1


cdef struct Code:
    u64 position
    u64 rest  # Only the code of a string has more than its position.


cdef inline u32 load32(const u8* at) noexcept nogil:
    cdef u32 word
    memcpy(&word, at, 4)
    return word


cdef inline u64 load64(const u8* at) noexcept nogil:
    cdef u64 word
    memcpy(&word, at, 8)
    return word


cdef inline Code code_at(const u8* at, size_t size) noexcept nogil:
    """Pages, slabs and NumPy all hold 8 bytes little-endian, and 16 big-endian."""
    if size == 8:
        return Code(load64(at), 0)
    return Code(swapped(load64(at)), swapped(load64(at + 8)))


cdef inline bint same(Code one, Code other) noexcept nogil:
    return (one.position == other.position) & (one.rest == other.rest)


cdef inline bint above(Code one, Code other) noexcept nogil:
    return (one.position > other.position) | (one.position == other.position) & (one.rest > other.rest)


cdef inline size_t last_not_above(const u8* codes, size_t count, size_t step, size_t size, Code code) noexcept nogil:
    """Among sorted codes that are `step` bytes apart. It is 0 if all are above."""
    cdef size_t place = 0, half
    while count > 1:
        half = count // 2
        place += half * (not above(code_at(codes + (place + half) * step, size), code))
        count -= half
    return place


cdef inline u64 mix(u64 word) noexcept nogil:
    """One step of SplitMix64."""
    word += GOLDEN
    word = (word ^ word >> 30) * 0xBF58476D1CE4E5B9ULL
    word = (word ^ word >> 27) * 0x94D049BB133111EBULL
    return word ^ word >> 31
