from kvexport.core.buffers cimport u8


cdef struct String:
    const u8* data  # NULL stands for None.
    size_t size


cdef class Strings:
    cdef String* items
    cdef size_t count, room
    cdef list kept  # All that the items point into.
    cdef int reserve(self, size_t more) except -1
    cdef int add(self, const u8* data, size_t size) except -1
    cdef object item(self, size_t at)
    cpdef extend(self, more)


cdef Strings strings_in(owner)
cdef Strings strings_of(given)
