# cython: language_level=3, auto_pickle=False, cdivision=True
"""A stack: the runs of one entry, and which of them holds a code. The newest that lists a code decides."""

cimport cython

from kvexport.core.buffers cimport Code, buffer_of, code_at, prefetch, same, scratch
from kvexport.core.runs cimport GROUP, Run

cdef enum:
    CODES_PER_WORD = 3  # Of the sieve. Then it lets one in a hundred of the other codes through.


@cython.final
cdef class Index:
    """Which of some runs last wrote or deleted each code. It is given both lists of each run, oldest first.

    A lookup therefore asks one run however many there are. Most codes are in no list, and a small sieve says so.
    """

    cdef Listing listing
    cdef size_t runs
    cdef list kept

    def __cinit__(self, size_t code_bytes, changes):
        cdef list lists = [buffer_of(codes) for written, deleted in changes for codes in (written, deleted)]
        cdef size_t total = sum([(<Buffer>codes).size for codes in lists]) // code_bytes
        cdef Py_ssize_t number
        if code_bytes not in (8, 16) or total >> 31:
            raise ValueError(f"{total} codes of {code_bytes} bytes cannot be indexed")
        cdef Listing* listing = &self.listing
        listing.code_bytes = code_bytes
        listing.sieve_words, listing.slot_count = total // CODES_PER_WORD + 1, 2 * total + 1
        cdef Buffer starts = scratch(8 * len(lists)), sieve = scratch(8 * listing.sieve_words)
        cdef Buffer slots = scratch(8 * listing.slot_count)
        listing.lists, listing.sieve, listing.slots = <const u8**>starts.data, <u64*>sieve.data, <u64*>slots.data
        self.runs, self.kept = len(lists) // 2, [lists, starts, sieve, slots]
        cdef Buffer counts = scratch(8 * len(lists))
        for number in range(len(lists)):
            listing.lists[number] = (<Buffer>lists[number]).data
            (<size_t*>counts.data)[number] = (<Buffer>lists[number]).size // code_bytes
        if total < 1 << 14:  # That takes less time than getting the GIL back may.
            enter_all(listing, <size_t*>counts.data, 2 * self.runs)
        else:
            with nogil:
                enter_all(listing, <size_t*>counts.data, 2 * self.runs)


cdef void enter_all(Listing* listing, const size_t* counts, size_t lists) noexcept nogil:
    cdef size_t number, place
    cdef Code code
    for number in range(lists):
        for place in range(counts[number]):
            code = code_at(listing.lists[number] + place * listing.code_bytes, listing.code_bytes)
            sieve_word(listing, hashed(code))[0] |= sieve_bits(hashed(code))
            slot_with(listing, code)[0] = (number + 1) << 32 | place


cdef inline u64 hashed(Code code) noexcept nogil:
    """The codes of a matrix are in the order of its rows, and the rows that change are often neighbours."""
    return (code.position ^ code.position >> 32) * 0xBF58476D1CE4E5B9ULL


cdef inline u64* sieve_word(const Listing* listing, u64 hash) noexcept nogil:
    return listing.sieve + ((hash >> 32) * listing.sieve_words >> 32)


cdef inline u64 sieve_bits(u64 hash) noexcept nogil:
    return 1ULL << (hash >> 26 & 63) | 1ULL << (hash >> 20 & 63)


cdef inline u64* first_slot(const Listing* listing, Code code) noexcept nogil:
    return listing.slots + ((hashed(code) >> 32) * listing.slot_count >> 32)


cdef inline const u8* listed_at(const Listing* listing, u64 slot) noexcept nogil:
    return listing.lists[(slot >> 32) - 1] + <u32>slot * listing.code_bytes


cdef inline u64* slot_with(const Listing* listing, Code code) noexcept nogil:
    """The slot that has the code, or else the free one where it would go. Over half are free."""
    cdef u64* slot = first_slot(listing, code)
    while slot[0] and not same(code_at(listed_at(listing, slot[0]), listing.code_bytes), code):
        slot = slot + 1 if slot + 1 < listing.slots + listing.slot_count else listing.slots
    return slot


@cython.final
cdef class Stack:
    """A base, or None, and the overlays above it, oldest first. An overlay is an index with the runs that it lists.

    After each read, `on_read` is told how many codes were asked for, and how many of them were not in memory.
    """

    def __cinit__(self, size_t code_bytes, size_t value_bytes, base, list overlays, on_read=None):
        cdef Buffer room = scratch(len(overlays) * sizeof(Overlay)), forms
        cdef dict guards = {}
        cdef Index index
        cdef tuple runs
        self.code_bytes, self.value_bytes, self.on_read = code_bytes, value_bytes, on_read
        self.overlays, self.kept = <Overlay*>room.data, [room]
        if base is not None:
            self.base = self.adopt(base, guards)
        for index, listed in overlays[:]:
            runs = tuple(listed)
            if index is None or index.runs != <size_t>len(runs) or index.listing.code_bytes != code_bytes:
                raise ValueError("the index is not that of these runs")
            forms = scratch(len(runs) * sizeof(Form*))
            for number in range(index.runs):
                (<const Form**>forms.data)[number] = self.adopt(runs[number], guards)
            self.kept += [index, forms]
            self.overlays[self.overlay_count] = Overlay(&index.listing, <const Form**>forms.data)
            self.overlay_count += 1
        self.guards = tuple(guards)

    cdef const Form* adopt(self, run, dict guards) except NULL:
        if not isinstance(run, Run):
            raise TypeError(f"{run!r} is not a run")
        cdef const Form* form = &(<Run>run).form
        if form.code_bytes != self.code_bytes or form.value_bytes != self.value_bytes:
            raise ValueError("the run's records are of another size")
        self.kept.append(run)
        self.has_hot_rows |= form.hot != NULL
        for guard in (<Run>run).guards:
            guards[guard] = None
        return form

    cdef void route(self, Probe* probes, size_t count) noexcept nogil:
        """Give each of up to GROUP probes its run, or NULL if it is deleted."""
        cdef Probe* probe
        cdef Overlay* overlay
        for probe in probes[:count]:
            probe.run = self.base
        for overlay in self.overlays[: self.overlay_count]:
            redirect(overlay, probes, count)


cdef inline void redirect(const Overlay* overlay, Probe* probes, size_t count) noexcept nogil:
    """Each pass asks for the memory that the next one reads."""
    cdef const Listing* listing = overlay.listing
    cdef (Probe*)[GROUP] likely
    cdef Probe* probe
    cdef size_t passed = 0, at
    cdef u64 hash, slot
    for probe in probes[:count]:
        hash = hashed(probe.code)
        likely[passed] = probe
        passed += sieve_word(listing, hash)[0] & sieve_bits(hash) == sieve_bits(hash)
    for at in range(passed):
        prefetch(first_slot(listing, likely[at].code))
    for at in range(passed):
        if slot := first_slot(listing, likely[at].code)[0]:
            prefetch(listed_at(listing, slot))
    for at in range(passed):
        if slot := slot_with(listing, likely[at].code)[0] >> 32:
            likely[at].run = overlay.runs[slot // 2] if slot % 2 else NULL  # Odd lists are of written codes.
            likely[at].required = slot % 2 or not likely[at].target.found
