from cpython.ref cimport PyObject

from kvexport.core.buffers cimport Buffer, Code, u8, u32, u64
from kvexport.core.strings cimport String

cdef enum:
    GROUP = 256  # So many probes go through each step together.


cdef enum Layout:
    MEMORY, SLABS, PAGES, ROWS


cdef struct Slab:
    const u8* rows
    const u8* codes
    const u8* directory
    size_t count, slots
    int shift
    Code first
    const bint* cold  # Whether its pages may have to come from the disk.


cdef struct Slots:
    u8* data
    size_t count, half, value_bytes, slot_bytes


cdef struct Form:  # All that a lookup needs to know of a run.
    Layout layout
    size_t code_bytes, value_bytes, row_bytes
    u64 seed
    u64 stride  # In slabs that have all of a tensor's records, each code is this much past the one before.
    const Slab* slabs
    size_t slab_count
    const u64* weights
    u64 pages, pages_per_bucket
    int bits
    Slots* hot
    PyObject* buckets


cdef struct Target:  # Where the answers of some probes go.
    u8* rows
    u8* found  # A matrix has none, since it must have every row that it is asked for.
    size_t row_bytes
    size_t group  # A record holds so many rows.
    u8* checked  # If that is several: which records have passed their check, since many probes may share one.
    size_t asked, misses  # The latter were not in memory.
    const char* fault


cdef struct Probe:  # A code, on its way to the one run that can hold it.
    Code code
    const Form* run
    Target* target
    size_t key  # Its place in the target.
    size_t number  # That of its row, in a matrix.
    bint required  # If the run lacks it, data was lost.
    const Slab* slab
    size_t place  # In the slab.


cdef class Run:
    cdef Form form
    cdef readonly tuple guards
    cdef list kept  # All that `form` points into.


cdef void settle(const Probe* probe, const u8* value) noexcept nogil
cdef bint recall(const Probe* probe) noexcept nogil
cdef void read_slabs(Probe* probes, size_t count) noexcept nogil
cdef Code stored_key(const Probe* probe) noexcept nogil
cdef size_t bucket_of(const Probe* probe) noexcept nogil
cdef int read_reply(const Probe* probes, size_t count, String reply) except -1
