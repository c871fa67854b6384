# cython: language_level=3, auto_pickle=False
"""Redis's replies to the commands that fetch records. hiredis reads all others, but makes an object of each value.

A reply is never trusted: no byte is looked at before it has arrived, and no count is believed ahead of its items.
"""

cimport cython
from cpython.bytearray cimport PyByteArray_FromStringAndSize
from libc.string cimport memcpy

from kvexport.core.buffers cimport Buffer, buffer_of, u8
from kvexport.core.strings cimport Strings, strings_in

cdef size_t FIRST_BLOCK_BYTES = 64 << 10
cdef size_t BLOCK_BYTES = 4 << 20  # Allocators reuse one large block, but give several small ones back to the system.
cdef size_t LINE_BYTES = 64 << 10
cdef Py_ssize_t DIGITS = 9  # Redis holds no value over 512 MiB.


class ProtocolError(Exception):
    """The bytes are not the replies that were due."""


def read_arrays(size_t count, read_into):
    """So many replies. An array of values gives `Strings`, and a status or an error its line, with the + or -.

    `read_into` puts some bytes at the start of a buffer, and tells how many.
    """
    cdef Reader reader = Reader.__new__(Reader)
    reader.read_into, reader.blocks = read_into, []
    replies = [reader.reply() for _ in range(count)]
    if reader.at != reader.filled:
        raise ProtocolError("there are more replies than commands")
    return replies


@cython.final
@cython.internal
cdef class Reader:
    """Bytes arrive in blocks, and values stay there. One that would cross a block's end moves to the next block."""

    cdef object read_into, view
    cdef list blocks
    cdef u8* data  # That of the last block.
    cdef size_t at, filled, size

    cdef object reply(self):
        cdef Strings values
        cdef Py_ssize_t count, size
        if self.peek(0) in b"+-":
            return self.line()
        if (count := self.number(b"*")) < 0:
            raise ProtocolError("an array is null")
        values = strings_in(self.blocks)
        for _ in range(count):
            size = self.number(b"$")
            if size < 0:
                values.add(NULL, 0)
            else:
                values.add(self.take(size), size)
        return values

    cdef bytes line(self):
        cdef size_t size
        for size in range(LINE_BYTES):
            if self.peek(size) in b"\r\n":
                return self.take(size)[:size]
        raise ProtocolError("a line does not end")

    cdef Py_ssize_t number(self, u8 sign) except -2:
        """A line with the sign and a count, or with -1."""
        cdef Py_ssize_t number = 0, size = 1
        cdef int digit
        if self.peek(0) != sign:
            raise ProtocolError("a reply is not an array of values")
        if self.peek(1) == b"-" and self.peek(2) == b"1":
            self.take(3)
            return -1
        while size <= DIGITS:
            digit = self.peek(size) - ord("0")
            if not 0 <= digit <= 9:
                break
            number, size = 10 * number + digit, size + 1
        if size == 1:
            raise ProtocolError("a count is not a number")
        self.take(size)
        return number

    cdef inline const u8* take(self, size_t size) except NULL:
        """So many bytes, which the end of a line must follow."""
        if self.peek(size + 1) != b"\n" or self.peek(size) != b"\r":
            raise ProtocolError("a line or a value is longer than it may be")
        self.at += size + 2
        return self.data + self.at - size - 2

    cdef inline int peek(self, size_t ahead) except -1:
        if self.at + ahead >= self.filled:
            self.receive(ahead + 1)
        return self.data[self.at + ahead]

    cdef int receive(self, size_t wanted) except -1:
        """Wait until so many unread bytes lie together."""
        cdef size_t arrived
        if self.at + wanted > self.size:
            self.start_block(wanted + (BLOCK_BYTES if self.size else FIRST_BLOCK_BYTES))
        while self.filled < self.at + wanted:
            arrived = self.read_into(self.view[self.filled :])
            if not 0 < arrived <= self.size - self.filled:
                raise ProtocolError("a reply is cut short")
            self.filled += arrived
        return 0

    cdef int start_block(self, size_t size) except -1:
        self.view = memoryview(PyByteArray_FromStringAndSize(NULL, size))
        cdef Buffer block = buffer_of(self.view)
        self.blocks.append(block)
        if self.filled > self.at:
            memcpy(block.data, self.data + self.at, self.filled - self.at)
        self.data, self.at, self.filled, self.size = block.data, 0, self.filled - self.at, size
        return 0
