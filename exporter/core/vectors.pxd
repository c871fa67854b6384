from kvexport.core.buffers cimport Buffer, u8


cdef class Decoder:
    cdef size_t width, row_bytes
    cdef int encoding, bits
    cdef Buffer table
    cdef void run(self, const u8* rows, size_t count, float* out) noexcept nogil
