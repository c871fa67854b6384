# cython: language_level=3, auto_pickle=False
"""What keeps bytes readable while the GIL is released."""

cimport cython
from cpython.buffer cimport PyBUF_SIMPLE, PyBuffer_Release, PyObject_GetBuffer
from cpython.mem cimport PyMem_Calloc, PyMem_Free


class LayerError(Exception):
    """A layer is not as it was written. Layers have no names, so the entry that uses it adds its own."""


@cython.final
@cython.freelist(256)
cdef class Buffer:
    """Contiguous bytes, which can neither move nor go while this lives."""

    def __dealloc__(self):
        if self.view.buf:
            PyBuffer_Release(&self.view)
        else:
            PyMem_Free(self.data)


cdef Buffer buffer_of(source):
    cdef Buffer buffer = Buffer.__new__(Buffer)
    PyObject_GetBuffer(source, &buffer.view, PyBUF_SIMPLE)
    buffer.data, buffer.size = <u8*>buffer.view.buf, buffer.view.len
    return buffer


cdef Buffer scratch(size_t size):
    """So many zeros."""
    cdef Buffer buffer = Buffer.__new__(Buffer)
    buffer.data, buffer.size = <u8*>PyMem_Calloc(size, 1), size
    if not buffer.data:
        raise MemoryError
    return buffer


cdef class Guard:
    """A mapping may be read only within its guard. The GIL protects the count, so entering costs next to nothing."""

    def admit(self):
        """Raise unless the mapping may be read. Every reader calls this until it sets `admitted`."""

    def __enter__(self):
        self.enter()

    def __exit__(self, kind, error, traceback):
        self.readers -= 1

    cdef int enter(self) except -1:
        self.readers += 1  # This comes first, so that whoever clears the flag cannot miss a reader who saw it.
        if not self.admitted:
            try:
                self.admit()
            except BaseException:
                self.readers -= 1
                raise
        return 0
