from kvexport.core.buffers cimport Buffer, u8, u32, u64
from kvexport.core.runs cimport Form, Probe


cdef struct Listing:
    const u8** lists
    size_t code_bytes
    u64* sieve
    size_t sieve_words
    u64* slots  # Each is 0, or has a list's number plus one and then a place in that list.
    size_t slot_count


cdef struct Overlay:
    const Listing* listing
    const Form** runs


cdef class Stack:
    cdef size_t code_bytes, value_bytes
    cdef const Form* base
    cdef Overlay* overlays
    cdef size_t overlay_count
    cdef bint has_hot_rows
    cdef readonly tuple guards
    cdef object on_read
    cdef list kept
    cdef const Form* adopt(self, run, dict guards) except NULL
    cdef void route(self, Probe* probes, size_t count) noexcept nogil
