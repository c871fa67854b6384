# cython: language_level=3, auto_pickle=False, cdivision=True
"""The lookup: from the keys of a request to its rows.

Each key becomes a probe, and its stack (stacks.pyx) names the one run (runs.pyx) that can hold it. A run in memory
or in a mapped file answers at once. The probes of any other wait until the records of all of them are fetched together.
"""

cimport cython
from cpython.ref cimport PyObject
from cpython.sequence cimport PySequence_Fast_ITEMS
from libc.stdlib cimport free, malloc, realloc
from libc.string cimport memcpy, memset

from kvexport.core.buffers cimport (
    GOLDEN, Buffer, Code, Guard, buffer_of, code_at, last_not_above, load64, mix, same, scratch, swapped, u8, u64
)
from kvexport.core.runs cimport (
    GROUP, MEMORY, ROWS, SLABS, Form, Probe, Target, bucket_of, read_reply, read_slabs, recall, settle, stored_key
)
from kvexport.core.stacks cimport Stack
from kvexport.core.strings cimport String, Strings, strings_in, strings_of
from kvexport.core.vectors cimport Decoder

import numpy as np
from xxhash import xxh3_128_digest

from kvexport.core.buffers import LayerError

cdef enum:
    FEW_KEYS = 256  # Fewer take less time than getting the GIL back may.

cdef enum Step:
    BY_KEY, BY_NUMBER, DECODE, DONE

cdef u64 NO_ROW = <u64>-1
cdef object empty = np.empty, contiguous = np.ascontiguousarray
cdef object BOOL = np.dtype(bool), INT64 = np.dtype(np.int64)

include "waiting.pxi"


def look_up(queries, fetch):
    """For each query, its rows with zeros for those that it lacks, and which keys were found.

    A query is a table, an array of keys, and whether unknown keys take the fallback. `fetch` is given segments, each
    with a bucket and some keys, and gives each key's value or None. An entry whose records fail their checks is asked
    for the error to raise, by its method `damaged`.
    """
    cdef Lookup lookup = Lookup.__new__(Lookup)
    lookup.prepare(queries)
    while lookup.step != DONE:
        lookup.advance()
        while lookup.waiting.answered < lookup.waiting.count:
            lookup.feed(strings_of(fetch(next_trip(&lookup.waiting))))
    return lookup.results()


def plain_integers(list keys, dtype):
    """An array of int64 or uint64, or None unless each key is an `int` that fits."""
    array = empty(len(keys), dtype)
    cdef Buffer out = buffer_of(array)
    cdef bint is_signed = dtype.kind == "i"
    cdef size_t at
    try:
        for at in range(out.size // 8):
            if type(key := keys[at]) is not int:
                return None
            (<u64*>out.data)[at] = <u64><long long>key if is_signed else <u64>key
    except OverflowError:
        return None
    return array


@cython.final
cdef class Table:
    """The way from a key to its row, which has `width` elements of `dtype` once it has passed the `decoder`, if any.

    - `hidden` is called with the keys, and marks those that count as unknown.
    - `keyed` has rows under their keys or, if `by_code`, under the codes that are given for keys.
    - `vocabulary` has row numbers under other keys, and `fallback` is called for the numbers of unknown ones.
    - `matrix` has `rows` rows under their numbers, `group` to a record. Alone, it takes the keys for numbers.
    - `blank` has the sorted int64 numbers of the rows that count as absent.

    `keyed`, `vocabulary` and `matrix` are entries, whose `stack` is read anew for each lookup.
    """

    cdef object dtype, hidden, keyed, vocabulary, fallback, matrix
    cdef Decoder decoder
    cdef Buffer blank
    cdef size_t width, row_bytes, group
    cdef u64 rows, records, scatter

    def __cinit__(
        self, dtype, size_t width, Decoder decoder=None, *, hidden=None, keyed=None, bint by_code=False,
        vocabulary=None, fallback=None, matrix=None, u64 rows=0, size_t group=1, blank=b"",
    ):
        self.dtype, self.width, self.decoder = np.dtype(dtype if decoder is None else np.float32), width, decoder
        if self.dtype.hasobject or not 0 < width < 1 << 30 or not 0 < group < 1 << 30 or rows >> 63:
            raise ValueError(f"no table has {rows} rows of {width} {dtype}, {group} to a record")
        if decoder is not None and decoder.width != width or keyed is None and matrix is None:
            raise ValueError("the table needs rows, and a decoder of their width")
        self.row_bytes = width * self.dtype.itemsize if decoder is None else decoder.row_bytes
        self.hidden, self.keyed, self.matrix = hidden, keyed, matrix
        self.vocabulary, self.fallback = vocabulary, fallback
        self.rows, self.group, self.records = rows, group, (rows + group - 1) // group
        self.scatter, self.blank = 1 if by_code else GOLDEN, buffer_of(blank)

    cdef inline bint is_blank(self, u64 number) noexcept nogil:
        cdef size_t count = self.blank.size // 8
        cdef const u8* rows = self.blank.data
        return count and load64(rows + 8 * last_not_above(rows, count, 8, 8, Code(number, 0))) == number


@cython.final
@cython.internal
@cython.no_gc
@cython.freelist(64)
cdef class Read:
    """One table's part of a lookup."""

    cdef Table table
    cdef object keys, vectors, found
    cdef bint falls_back
    cdef size_t count, code_bytes
    cdef Buffer given, out, marks, stored, hidden, numbers, checked
    cdef Stack keyed, vocabulary, matrix
    cdef Target keyed_target, vocabulary_target, matrix_target

    cdef int prepare(self, Table table, keys, bint default) except -1:
        self.table, self.keys, self.count = table, keys, len(keys)
        self.falls_back = table.fallback is not None and (default or table.vocabulary is None)
        self.vectors, self.found = empty((self.count, table.width), table.dtype), empty(self.count, BOOL)
        self.out, self.marks = buffer_of(self.vectors), buffer_of(self.found)
        self.stored = self.out if table.decoder is None else scratch(self.count * table.row_bytes)
        memset(self.marks.data, 0, self.count)
        if not self.count:
            return 0
        dtype = keys.dtype
        if dtype is not INT64 and dtype.hasobject:
            self.given = buffer_of(b"".join([xxh3_128_digest(key) for key in keys.tolist()]))
        else:
            self.given = buffer_of(keys if self.count == 1 else contiguous(keys))
        self.code_bytes = self.given.size // self.count
        if self.code_bytes not in (8, 16):
            raise ValueError("keys are 64-bit integers, codes or bytes")
        if table.hidden is not None:
            self.hidden = buffer_of(contiguous(table.hidden(keys), BOOL).reshape(self.count))
        if table.keyed is not None:
            self.keyed = stack_of(table.keyed, self.code_bytes, table.row_bytes)
            self.keyed_target = target_of(self.stored.data, self.marks.data, table.row_bytes, 1)
        if table.vocabulary is not None or table.fallback is not None:
            self.numbers = scratch(9 * self.count)  # After the numbers, which of them the vocabulary has.
            self.vocabulary_target = target_of(self.numbers.data, self.numbers.data + 8 * self.count, 8, 1)
        if table.vocabulary is not None:
            self.vocabulary = stack_of(table.vocabulary, self.code_bytes, 8)
        if table.matrix is not None:
            self.matrix = stack_of(table.matrix, 8, table.row_bytes * table.group)
            self.matrix_target = target_of(self.stored.data, NULL, table.row_bytes, table.group)
            if table.group > 1:
                self.checked = scratch(table.records)
                self.matrix_target.checked = self.checked.data
        return 0

    cdef int take(self, Step step, Waiting* waiting) except -1 nogil:
        """Only the keys that a vocabulary lacks are looked for in `keyed`, unless the fallback has to wait for that."""
        cdef bint keyed_first = self.vocabulary is None or self.falls_back
        if step == BY_KEY:
            if self.keyed is not None and keyed_first:
                self.by_key(self.keyed, &self.keyed_target, waiting)
            if self.vocabulary is not None:
                self.by_key(self.vocabulary, &self.vocabulary_target, waiting)
            if self.matrix is not None and self.numbers is None:
                self.by_number(waiting)
        elif step == BY_NUMBER and self.numbers is not None:
            if self.table.blank.size:
                self.forget_blank_rows()
            if self.falls_back:
                with gil:
                    self.fall_back()
            self.by_number(waiting)
            if self.keyed is not None and not keyed_first:
                self.by_key(self.keyed, &self.keyed_target, waiting)
        elif step == DECODE and self.table.decoder is not None:
            self.table.decoder.run(self.stored.data, self.count, <float*>self.out.data)
        return 0

    cdef inline bint is_hidden(self, size_t key) noexcept nogil:
        return self.hidden is not None and self.hidden.data[key]

    cdef void by_key(self, Stack stack, Target* target, Waiting* waiting) noexcept nogil:
        cdef Probe[GROUP] probes
        cdef Probe* probe = probes
        cdef size_t key
        cdef u64 scatter = self.table.scatter if self.code_bytes == 8 else 1
        for key in range(self.count):
            probe.code = code_at(self.given.data + key * self.code_bytes, self.code_bytes)
            probe.code.position *= scatter
            probe.target, probe.key, probe.required = target, key, False
            if self.is_hidden(key):
                settle(probe, NULL)
            elif not self.marks.data[key]:
                probe += 1
            if probe == probes + GROUP or key == self.count - 1:
                search(stack, probes, probe - probes, waiting)
                probe = probes

    cdef void by_number(self, Waiting* waiting) noexcept nogil:
        cdef Probe[GROUP] probes
        cdef Probe* probe = probes
        cdef u8* found = self.marks.data
        cdef u64 group = self.table.group, stride = NO_ROW // (self.table.records or 1)
        cdef size_t key
        for key in range(self.count):
            if not found[key]:
                probe.target, probe.key, probe.number = &self.matrix_target, key, self.number_of(key)
                probe.required = probe.number != NO_ROW
                if probe.required:
                    probe.code = Code((probe.number // group if group > 1 else probe.number) * stride, 0)
                    probe += 1
                else:
                    settle(probe, NULL)
            if probe == probes + GROUP or key == self.count - 1:
                search(self.matrix, probes, probe - probes, waiting)
                probe = probes

    cdef inline u64 number_of(self, size_t key) noexcept nogil:
        """That of the key's row, or NO_ROW. It notes whether the key is found."""
        cdef u64 number = load64((self.given.data if self.numbers is None else self.numbers.data) + 8 * key)
        cdef bint within = number < self.table.rows  # A negative number wraps to a huge one.
        if self.vocabulary is None:
            self.marks.data[key] = within and not self.is_hidden(key) and not self.table.is_blank(number)
            return number if self.marks.data[key] else NO_ROW
        self.marks.data[key] = self.vocabulary_target.found[key]
        if not (self.marks.data[key] or self.falls_back):
            return NO_ROW
        if not within:
            self.matrix_target.fault = "its key map names a row that it does not have"
        return number if within else NO_ROW

    cdef void forget_blank_rows(self) noexcept nogil:
        cdef size_t key
        for key in range(self.count):
            self.vocabulary_target.found[key] &= not self.table.is_blank(load64(self.numbers.data + 8 * key))

    cdef int fall_back(self) except -1:
        cdef list unknown = [
            key for key in range(self.count) if not (self.marks.data[key] or self.vocabulary_target.found[key])
        ]
        if not unknown:
            return 0
        rows = self.table.fallback(self.keys if <size_t>len(unknown) == self.count else self.keys[unknown])
        cdef Buffer numbers = buffer_of(contiguous(rows, INT64).reshape(len(unknown)))
        cdef size_t at, place
        for at, place in enumerate(unknown):
            memcpy(self.numbers.data + 8 * place, numbers.data + 8 * at, 8)
        return 0

    cdef int report(self) except -1:
        report(self.table.keyed, self.keyed, &self.keyed_target)
        report(self.table.vocabulary, self.vocabulary, &self.vocabulary_target)
        return report(self.table.matrix, self.matrix, &self.matrix_target)

    cdef object entry_of(self, const Target* target):
        if target == &self.keyed_target:
            return self.table.keyed
        return self.table.vocabulary if target == &self.vocabulary_target else self.table.matrix


cdef inline Target target_of(u8* rows, u8* found, size_t row_bytes, size_t group) noexcept:
    return Target(rows, found, row_bytes, group, NULL, 0, 0, NULL)


cdef Stack stack_of(entry, size_t code_bytes, size_t value_bytes):
    cdef Stack stack = <Stack?>entry.stack
    if stack is None or stack.code_bytes != code_bytes or stack.value_bytes != value_bytes:
        raise ValueError("the keys or the rows are not of the entry's size")
    return stack


cdef int report(entry, Stack stack, const Target* target) except -1:
    if target.fault:
        raise entry.damaged(target.fault.decode())
    if stack is not None and stack.on_read is not None:
        stack.on_read(target.asked, target.misses)
    return 0


cdef void search(Stack stack, Probe* probes, size_t count, Waiting* waiting) noexcept nogil:
    """Answer the probes whose runs are at hand, and leave the others waiting."""
    cdef Probe* probe
    cdef Probe* at_hand = probes
    stack.route(probes, count)
    for probe in probes[:count]:
        probe.target.asked += 1
        if not probe.run:
            settle(probe, NULL)
        elif not (probe.run.hot and recall(probe)):
            probe.target.misses += probe.run.layout != MEMORY
            if probe.run.layout in (MEMORY, SLABS):
                if at_hand != probe:
                    at_hand[0] = probe[0]
                at_hand += 1
            else:
                wait(waiting, probe)
    read_slabs(probes, at_hand - probes)


@cython.final
@cython.internal
@cython.no_gc
cdef class Lookup:
    cdef list reads, guards
    cdef bint keeps_gil
    cdef Step step
    cdef Waiting waiting

    def __dealloc__(self):
        free(self.waiting.probes)

    cdef int prepare(self, queries) except -1:
        cdef Read read
        cdef Stack stack
        cdef size_t keys = 0
        self.reads, self.guards = [], []
        for table, given, default in queries:
            read = Read.__new__(Read)
            read.prepare(<Table?>table, given, default)
            self.reads.append(read)
            keys += read.count
            for stack in (read.keyed, read.vocabulary, read.matrix):
                if stack is not None:
                    self.guards += stack.guards
                    self.keeps_gil |= stack.has_hot_rows
        self.keeps_gil |= keys < FEW_KEYS
        return 0

    cdef int advance(self) except -1:
        """Go on until records have to be fetched, or to the end."""
        cdef PyObject** reads = PySequence_Fast_ITEMS(self.reads)
        cdef Py_ssize_t count = len(self.reads), entered = 0, at
        try:
            for guard in self.guards:
                (<Guard>guard).enter()
                entered += 1
            if self.keeps_gil:
                self.take_steps(reads, count)
            else:
                with nogil:
                    self.take_steps(reads, count)
        finally:
            for at in range(entered):
                (<Guard>self.guards[at]).readers -= 1
        if self.waiting.exhausted:
            raise MemoryError
        return bring_together(&self.waiting) if self.waiting.count > 1 else 0

    cdef int take_steps(self, PyObject** reads, Py_ssize_t count) except -1 nogil:
        cdef Py_ssize_t at
        self.waiting.count = self.waiting.answered = 0
        while self.step != DONE and not self.waiting.count:
            for at in range(count):
                (<Read>reads[at]).take(self.step, &self.waiting)
            self.step = <Step>(self.step + 1)
        return 0

    cdef int feed(self, Strings replies) except -1:
        cdef Waiting* waiting = &self.waiting
        cdef Probe* probe
        cdef size_t count
        cdef String reply
        for reply in replies.items[: replies.count]:
            if waiting.answered == waiting.asked:
                raise ValueError("there are more replies than keys")
            probe, count = waiting.probes + waiting.answered, alike(waiting, waiting.answered)
            try:
                read_reply(probe, count, reply)
            except LayerError as error:
                raise self.entry_of(probe.target).damaged(str(error)) from None
            waiting.answered += count
        if waiting.answered != waiting.asked:
            raise ValueError("there are fewer replies than keys")
        return 0

    cdef list results(self):
        cdef Read read
        for read in self.reads:
            read.report()
        return [(read.vectors, read.found) for read in self.reads]

    cdef object entry_of(self, const Target* target):
        cdef Read read
        for read in self.reads:
            if target in (&read.keyed_target, &read.vocabulary_target, &read.matrix_target):
                return read.entry_of(target)
