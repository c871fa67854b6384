# cython: language_level=3, auto_pickle=False, cdivision=True
"""Runs: immutable sets of records, and how a code is found in each kind. docs/internals/format.md has the layouts.

Stored bytes are never trusted. Sizes are checked when a run is made, and each place that is read from a run is
brought within them before it is used.
"""

from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.string cimport memcpy, memset
from posix.mman cimport POSIX_MADV_WILLNEED, posix_madvise
from posix.unistd cimport _SC_PAGESIZE, sysconf

from kvexport.core.buffers cimport (
    GOLDEN, Guard, above, buffer_of, code_at, last_not_above, load32, load64, mix, prefetch, same, scratch, swapped
)

from functools import lru_cache

from xxhash import xxh3_128_digest

from kvexport.core.buffers import LayerError

cdef extern from "sums.h":
    u64 weighted_sum(const u8* data, size_t size, const u64* weights) noexcept nogil

cdef extern from "crc.h":
    void crc32c_prepare()
    u32 crc32c(u32 earlier, const u8* data, size_t size) noexcept nogil

cdef size_t MOST_BYTES = 1 << 30  # Of a value. Below this, no size of a run overflows.


cdef class Run:
    def __cinit__(self):
        self.guards, self.kept = (), []


cdef int begin(Run run, Layout layout, size_t code_bytes, size_t value_bytes) except -1:
    if run.form.code_bytes:
        raise TypeError("a run never changes")
    if code_bytes not in (8, 16) or not 0 < value_bytes <= MOST_BYTES:
        raise LayerError(f"no record has a code of {code_bytes} bytes and a value of {value_bytes}")
    run.form.layout, run.form.code_bytes, run.form.value_bytes = layout, code_bytes, value_bytes
    return 0


cdef u8* keep(Run run, Buffer buffer) except? NULL:
    run.kept.append(buffer)
    return buffer.data


cdef void settle(const Probe* probe, const u8* value) noexcept nogil:
    """Answer a probe with its record's value, or with NULL if the run lacks it."""
    cdef Target* target = probe.target
    cdef u8* row = target.rows + probe.key * target.row_bytes
    if value and target.group > 1:
        value += probe.number % target.group * target.row_bytes
    if value:
        memcpy(row, value, target.row_bytes)
        if target.found:
            target.found[probe.key] = True
    else:
        memset(row, 0, target.row_bytes)
        if probe.required:
            target.fault = "a record that was written is missing"


cdef inline void arrive(const Probe* probe, const u8* value) noexcept nogil:
    """Settle a probe with what the store has."""
    settle(probe, value)
    if probe.run.hot and (value or not probe.required):
        offer(probe.run.hot, probe.code, value)


include "slabs.pxi"
include "pages.pxi"
include "hot.pxi"
