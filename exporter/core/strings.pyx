# cython: language_level=3, auto_pickle=False
"""The keys and values of a trip to the store. An object for each would cost more than the lookup does."""

cimport cython
from cpython.mem cimport PyMem_Free, PyMem_Realloc
from libc.string cimport memcpy


@cython.final
@cython.no_gc
@cython.freelist(64)
cdef class Strings:
    """A sequence of `bytes` or None that leaves the bytes where they lie. An item becomes an object when asked for."""

    def __cinit__(self):
        self.kept = []

    def __dealloc__(self):
        PyMem_Free(self.items)

    def __len__(self):
        return self.count

    def __iter__(self):
        cdef size_t at
        return iter([self.item(at) for at in range(self.count)])

    def __getitem__(self, index):
        if not isinstance(index, slice):
            return self.item(range(self.count)[index])
        cdef Py_ssize_t start, stop, step
        start, stop, step = index.indices(self.count)
        if step != 1:
            raise ValueError("a slice of strings has no step")
        cdef Strings part = strings_in(self.kept)
        if start < stop:
            add_all(part, self.items + start, stop - start)
        return part

    cpdef extend(self, more):
        """Append other strings, or any iterable of `bytes` or None."""
        cdef bytes item
        if type(more) is Strings and more is not self:
            self.kept += (<Strings>more).kept
            add_all(self, (<Strings>more).items, (<Strings>more).count)
            return
        cdef tuple given = tuple(more)
        self.kept.append(given)
        self.reserve(len(given))
        for item in given:
            if item is None:
                self.add(NULL, 0)
            else:
                self.add(item, len(item))

    cdef int reserve(self, size_t more) except -1:
        if self.count + more <= self.room:
            return 0
        cdef size_t room = 2 * self.room + more + 8
        cdef String* items = <String*>PyMem_Realloc(self.items, room * sizeof(String))
        if not items:
            raise MemoryError
        self.items, self.room = items, room
        return 0

    cdef int add(self, const u8* data, size_t size) except -1:
        """The bytes must lie in something that it keeps."""
        self.reserve(1)
        self.items[self.count] = String(data, size)
        self.count += 1
        return 0

    cdef object item(self, size_t at):
        cdef String string = self.items[at]
        return (<const char*>string.data)[: string.size] if string.data else None


cdef int add_all(Strings strings, const String* items, size_t count) except -1:
    if count:
        strings.reserve(count)
        memcpy(strings.items + strings.count, items, count * sizeof(String))
        strings.count += count
    return 0


cdef Strings strings_in(owner):
    """Empty ones, to which bytes within `owner` may be added."""
    cdef Strings strings = Strings.__new__(Strings)
    strings.kept.append(owner)
    return strings


cdef Strings strings_of(given):
    if type(given) is Strings:
        return given
    cdef Strings strings = Strings.__new__(Strings)
    strings.extend(given)
    return strings
