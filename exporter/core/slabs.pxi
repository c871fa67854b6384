# Runs that are read in place: slabs in a mapped file, and records in memory. This is part of runs.pyx.

cdef enum:
    CODE_WORDS = 4  # A code takes the first weights, and a value the others.
    BLANK_CODES = 8  # So many follow a slab's last code.
    WINDOW = 7  # A code is first looked for among so many from where the directory points.
    ROWS_AHEAD = 8  # So many are on their way from memory while one is checked.
    PREFETCH_BYTES = 1024
    LINE_BYTES = 64
    BRIEF = 1 << 16  # So few codes take less time than getting the GIL back may.

cdef Code BLANK = Code(<u64>-1, <u64>-1)
cdef size_t PAGE_BYTES = sysconf(_SC_PAGESIZE)
cdef bint WARM = False
cdef const char* BAD_ROW = "a row does not fit its check"


cdef class Memory(Run):
    """Sorted codes and their values. It is read as one slab without checks."""

    def __init__(self, codes, values, size_t value_bytes):
        cdef Buffer listed = buffer_of(codes), rows = buffer_of(values)
        begin(self, MEMORY, codes.itemsize, value_bytes)
        cdef size_t size = self.form.code_bytes, count = listed.size // size
        if count >> 32 or rows.size != count * value_bytes:
            raise LayerError(f"{count} codes have {rows.size} bytes of values, not {value_bytes} each")
        if not count:
            return
        cdef Slab* slab = <Slab*>keep(self, scratch(sizeof(Slab)))
        cdef u8* padded = keep(self, scratch((count + BLANK_CODES) * size))
        memcpy(padded, listed.data, count * size)
        memset(padded + count * size, 0xFF, BLANK_CODES * size)
        slab.rows, slab.codes, slab.directory = keep(self, rows), padded, keep(self, scratch(4 * count))
        slab.count, slab.slots, slab.first, slab.cold = count, count, code_at(slab.codes, size), &WARM
        cdef u64 reach = code_at(slab.codes + (count - 1) * size, size).position - slab.first.position
        while slab.shift < 63 and reach >> slab.shift >= count:
            slab.shift += 1
        if count < BRIEF:
            fill_directory(slab, size)
        else:
            with nogil:
                fill_directory(slab, size)
        self.form.row_bytes, self.form.slabs, self.form.slab_count = value_bytes, slab, 1


cdef void fill_directory(Slab* slab, size_t code_bytes) noexcept nogil:
    cdef size_t slot = 0, place
    for place in range(slab.count):
        while slot <= slot_of(slab, code_at(slab.codes + place * code_bytes, code_bytes)):
            (<u32*>slab.directory)[slot] = place - (place > 0)
            slot += 1
    slab.slots = slot


cdef class Slabs(Run):
    """Each slab is given as its bytes, their segment, its first code, its number of records and its shift.

    A segment's guard is its `whole`.
    """

    def __init__(self, size_t code_bytes, size_t value_bytes, u64 seed, u64 stride, list slabs):
        begin(self, SLABS, code_bytes, value_bytes)
        cdef size_t row_bytes = (value_bytes + 3) // 4 * 4 + 4, codes_start, directory_start
        cdef Slab* opened = <Slab*>keep(self, scratch(len(slabs) * sizeof(Slab)))
        cdef Slab* slab = opened
        cdef Buffer data
        cdef Guard guard
        cdef dict guards = {}
        for view, segment, first, count, shift in slabs:
            data, guard = buffer_of(view), segment.whole
            guards[guard] = segment
            if not (guard is not None and 0 < count < 2**32 and 0 <= shift < 64 and <size_t>len(first) == code_bytes):
                raise LayerError("the description of a slab is not sound")
            codes_start = (<size_t>count * row_bytes + 7) // 8 * 8
            directory_start = codes_start + (<size_t>count + BLANK_CODES) * code_bytes
            if data.size < directory_start + 4:
                raise LayerError(f"a slab of {count} rows has only {data.size} bytes")
            slab.rows, slab.count, slab.shift, slab.cold = keep(self, data), count, shift, &guard.cold
            slab.codes, slab.directory = slab.rows + codes_start, slab.rows + directory_start
            slab.slots = (data.size - directory_start) // 4
            slab.first = Code(int.from_bytes(first[:8], "big"), int.from_bytes(first[8:], "big"))
            slab += 1
        self.guards = tuple(guards)
        self.kept.append(guards)
        self.form.weights = <u64*>keep(self, _weights_for(value_bytes))
        self.form.row_bytes, self.form.seed, self.form.stride = row_bytes, seed, stride
        self.form.slabs, self.form.slab_count = opened, len(slabs)

    def place(self, size_t number, u64 position):
        """That of the last record of a slab below the position, or 0. Only its check proves it so."""
        cdef const Slab* slab = slab_numbered(&self.form, number)
        cdef size_t size = self.form.code_bytes
        return position and last_not_above(slab.codes, slab.count, size, size, Code(position - 1, BLANK.rest))

    def copy(self, size_t number, size_t start, codes, values):
        """Fill the arrays with the checked records of a slab from `start` on. Its guard must be held."""
        cdef const Form* run = &self.form
        cdef const Slab* slab = slab_numbered(run, number)
        cdef Buffer listed = buffer_of(codes), rows = buffer_of(values)
        cdef size_t size = run.code_bytes, count = listed.size // size, at
        cdef const u8* pair = slab.codes + start * size
        cdef const u8* row = slab.rows + start * run.row_bytes
        cdef bint sound = True
        if start > slab.count or count > slab.count - start or rows.size != count * run.value_bytes:
            raise ValueError("the arrays do not fit the slab")
        with nogil:
            page_in(pair, count * size)
            page_in(row, count * run.row_bytes)
            memcpy(listed.data, pair, count * size)
            for at in range(count):
                memcpy(rows.data + at * run.value_bytes, row, run.value_bytes)
                sound &= fits(run, row, code_at(pair, size), code_at(pair + size, size))
                pair, row = pair + size, row + run.row_bytes
        if not sound:
            raise LayerError(BAD_ROW.decode())


@lru_cache(maxsize=64)
def _weights_for(size_t value_bytes):
    cdef Buffer weights = scratch(8 * (CODE_WORDS + (value_bytes + 3) // 4))
    cdef size_t at
    for at in range(weights.size // 8):
        (<u64*>weights.data)[at] = mix(at + 1) | 1
    return weights


cdef const Slab* slab_numbered(const Form* run, size_t number) except NULL:
    if number >= run.slab_count:
        raise IndexError(number)
    return run.slabs + number


cdef struct Span:
    const u8* start
    size_t size


ctypedef fused Stored:  # A code as it is stored. The loop below is compiled once for each size.
    u64
    Code


cdef void read_slabs(Probe* probes, size_t count) noexcept nogil:
    """Answer up to GROUP probes, whose codes are of one size."""
    if count and probes.run.code_bytes == 8:
        read_in_steps(probes, count, <u64*>NULL)
    elif count:
        read_in_steps(probes, count, <Code*>NULL)


cdef void read_in_steps(Probe* probes, size_t count, Stored* kind) noexcept nogil:
    """Each step is taken for all probes, once all that it reads has been brought in together."""
    cdef Span[GROUP] spans
    cdef Span* end = spans
    cdef Span* ahead = spans
    cdef Probe* probe
    cdef const Slab* slab
    cdef bint cold = False
    for probe in probes[:count]:
        slab = probe.slab = slab_with(probe.run, probe.code, kind)
        cold |= slab != NULL and slab.cold[0]
        if slab and not probe.run.stride:
            probe.place = slot_of(slab, probe.code)
            end[0] = Span(slab.directory + 4 * probe.place, 4)
            end += 1
    bring_in(spans, end - spans, cold)
    end = spans
    for probe in probes[:count]:
        if probe.slab and not probe.run.stride:
            probe.place = min(<size_t>load32(probe.slab.directory + 4 * probe.place), probe.slab.count - 1)
            end[0] = Span(probe.slab.codes + probe.place * sizeof(Stored), WINDOW * sizeof(Stored))
            end += 1
    bring_in(spans, end - spans, cold)
    end = spans
    for probe in probes[:count]:
        if probe.slab:
            probe.place = min(place_of(probe, kind), probe.slab.count - 1)
            end[0] = Span(probe.slab.rows + probe.place * probe.run.row_bytes, probe.run.row_bytes)
            end += 1
    bring_in(spans, end - spans, cold)
    for probe in probes[:count]:
        while ahead < end and ahead - spans < probe - probes + ROWS_AHEAD:
            prefetch_all(ahead)
            ahead += 1
        read_row(probe, kind)


cdef inline bint beyond(Code one, Code other, Stored* kind) noexcept nogil:
    return one.position > other.position if Stored is u64 else above(one, other)


cdef inline Code code_in(const Slab* slab, size_t place, Stored* kind) noexcept nogil:
    return code_at(slab.codes + place * sizeof(Stored), sizeof(Stored))


cdef inline const Slab* slab_with(const Form* run, Code code, Stored* kind) noexcept nogil:
    """The last whose first code is not above this one."""
    cdef const Slab* slab = run.slabs
    cdef size_t left = run.slab_count, half
    if not left or beyond(slab.first, code, kind):
        return NULL
    while left > 1:
        half = left // 2
        slab += half & (<size_t>beyond(slab[half].first, code, kind) - 1)
        left -= half
    return slab


cdef inline size_t slot_of(const Slab* slab, Code code) noexcept nogil:
    return min((code.position - slab.first.position) >> slab.shift, slab.slots - 1)


cdef inline size_t place_of(const Probe* probe, Stored* kind) noexcept nogil:
    """That of the last code that is not above the probe's. It is nearly always within a few of the directory's hint."""
    cdef const Slab* slab = probe.slab
    cdef size_t passed = 0, step
    if probe.run.stride:
        return (probe.code.position - slab.first.position) // probe.run.stride
    for step in range(<size_t>WINDOW):
        passed += not beyond(code_in(slab, probe.place + step, kind), probe.code, kind)
    if 0 < passed < WINDOW:
        return probe.place + passed - 1
    return last_not_above(slab.codes, slab.count, sizeof(Stored), sizeof(Stored), probe.code)


cdef inline void read_row(const Probe* probe, Stored* kind) noexcept nogil:
    """A row's check covers its code and the next, so it proves that a code is there or that it is not."""
    cdef const Form* run = probe.run
    cdef const Slab* slab = probe.slab
    if not slab:
        arrive(probe, NULL)
        return
    cdef const u8* row = slab.rows + probe.place * run.row_bytes
    cdef Code own = probe.code, following = Code(own.position + run.stride, 0)
    cdef bint is_last = probe.place == slab.count - 1
    if not run.stride:
        own, following = code_in(slab, probe.place, kind), code_in(slab, probe.place + 1, kind)
    if run.layout == SLABS:
        if beyond(own, probe.code, kind) or not (is_last or beyond(following, probe.code, kind)):
            probe.target.fault = BAD_ROW
            return
        if not passes(probe, row, own, BLANK if is_last else following):
            probe.target.fault = BAD_ROW
            return
    arrive(probe, row if same(own, probe.code) else NULL)


cdef inline bint passes(const Probe* probe, const u8* row, Code own, Code following) noexcept nogil:
    cdef u8* checked = probe.target.checked + probe.number // probe.target.group if probe.target.checked else NULL
    cdef bint sound = checked and checked[0] or fits(probe.run, row, own, following)
    if checked:
        checked[0] = sound
    return sound


cdef inline bint fits(const Form* run, const u8* row, Code own, Code following) noexcept nogil:
    cdef u64 total = run.seed + weighted_sum(row, run.row_bytes - 4, run.weights + CODE_WORDS)
    total += code_sum(run, own) + code_sum(run, following) * GOLDEN
    return total >> 32 == load32(row + run.row_bytes - 4)


cdef inline u64 code_sum(const Form* run, Code code) noexcept nogil:
    cdef const u64* weights = run.weights
    if run.code_bytes == 8:
        return <u32>code.position * weights[0] + (code.position >> 32) * weights[1]
    cdef u64 front = swapped(code.position), back = swapped(code.rest)
    return <u32>front * weights[0] + (front >> 32) * weights[1] + <u32>back * weights[2] + (back >> 32) * weights[3]


cdef inline void bring_in(const Span* spans, size_t count, bint cold) noexcept nogil:
    """A processor waits for many pages at once only in a loop of nothing but loads. It may drop mere prefetches."""
    cdef const Span* span
    cdef u8 seen = 0
    for span in spans[: count if cold else 0]:
        page_in(span.start, span.size)
    for span in spans[:count]:
        seen += span.start[0] + span.start[span.size - 1]
    cdef volatile u8 kept = seen  # Or the compiler would leave the loop out.
    <void>kept


cdef inline void prefetch_all(const Span* span) noexcept nogil:
    """The processor fetches the rest of a long row unasked."""
    cdef size_t at = 0
    while at < min(span.size, <size_t>PREFETCH_BYTES):
        prefetch(span.start + at)
        at += LINE_BYTES


cdef void page_in(const u8* start, size_t size) noexcept nogil:
    """A hint, which returns at once. At one hint Linux reads no more than the disk's read-ahead."""
    cdef size_t at = <size_t>start - <size_t>start % PAGE_BYTES, end = <size_t>start + size, step = 128 << 10
    while at < end:
        posix_madvise(<void*>at, min(step, end - at), POSIX_MADV_WILLNEED)
        at += step
