# The probes whose records have to be fetched, and the trips to the store that fetch them. This is part of lookup.pyx.

cdef enum:
    TRIP_BYTES = 16 << 20  # About so much is fetched at a time.
    PAGE_BYTES = 1024


cdef struct Waiting:
    Probe* probes
    size_t count, room
    size_t answered, asked  # Those between are being fetched.
    bint exhausted  # There was no memory for more.


cdef inline void wait(Waiting* waiting, const Probe* probe) noexcept nogil:
    cdef Probe* more
    if waiting.count == waiting.room:
        more = <Probe*>realloc(waiting.probes, (4 * waiting.room + 8) * sizeof(Probe))
        if not more:
            waiting.exhausted = True
            return
        waiting.probes, waiting.room = more, 4 * waiting.room + 8
    waiting.probes[waiting.count] = probe[0]
    waiting.count += 1


cdef int bring_together(Waiting* waiting) except -1:
    """Sort the probes by a hash of their run, then by position. Two runs with one hash only take more commands."""
    ranks = empty(waiting.count, INT64)
    cdef Buffer listed = buffer_of(ranks)
    cdef size_t at
    for at in range(waiting.count):
        (<u64*>listed.data)[at] = mix(<size_t>waiting.probes[at].run) << 40 | waiting.probes[at].code.position >> 24
    cdef Buffer order = buffer_of(ranks.argsort())
    cdef Probe* sorted = <Probe*>malloc(waiting.count * sizeof(Probe))
    if not sorted:
        raise MemoryError
    for at in range(waiting.count):
        sorted[at] = waiting.probes[(<size_t*>order.data)[at]]
    free(waiting.probes)
    waiting.probes, waiting.room = sorted, waiting.count
    return 0


cdef list next_trip(Waiting* waiting):
    """The store is asked for each record once, and for each bucket's records together."""
    cdef Probe* probe
    cdef const Form* run = NULL
    cdef list wanted = []
    cdef Strings keys = None
    cdef size_t size = 0, index = 0, most_keys = TRIP_BYTES // PAGE_BYTES  # Each counts for a page at least.
    cdef Buffer written = scratch(sizeof(Code) * min(waiting.count - waiting.answered, most_keys))
    cdef Code* key = <Code*>written.data
    waiting.asked = waiting.answered
    while waiting.asked < waiting.count and size < TRIP_BYTES:
        probe = waiting.probes + waiting.asked
        if run != probe.run or index != bucket_of(probe):
            run, index, keys = probe.run, bucket_of(probe), strings_in(written)
            segment, bucket = (<list>run.buckets)[index]
            wanted.append((segment, bucket, keys))
        key[0] = stored_key(probe)
        key[0] = Code(swapped(key.position), swapped(key.rest))
        keys.add(<u8*>key, run.code_bytes if run.layout == ROWS else 8)
        key += 1
        size += run.value_bytes + PAGE_BYTES
        waiting.asked += alike(waiting, waiting.asked)
    return wanted


cdef inline size_t alike(const Waiting* waiting, size_t start) noexcept nogil:
    """How many probes from this one on need the same record of the store."""
    cdef const Probe* first = waiting.probes + start
    cdef Code key = stored_key(first)
    cdef size_t count = 1
    while start + count < waiting.count and first[count].run == first.run and same(stored_key(first + count), key):
        count += 1
    return count
