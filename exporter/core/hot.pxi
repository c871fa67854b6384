# Hot rows. They alone change, so a lookup that uses any keeps the GIL. This is part of runs.pyx.

cdef u8 TOP_SCORE = 15


cdef struct Slot:  # Its value follows it.
    u8[16] code
    u8 score  # It is 0 while the slot is empty.
    u8 found


cdef class HotRows:
    """Each code has one slot. A hit adds to the slot's score and a miss takes from it, until the miss moves in."""

    cdef Slots slots

    def __cinit__(self, size_t value_bytes, size_t room):
        self.slots.value_bytes, self.slots.slot_bytes = value_bytes, sizeof(Slot) + value_bytes
        self.resize(room)

    def __dealloc__(self):
        PyMem_Free(self.slots.data)

    @property
    def nbytes(self):
        return self.slots.count * self.slots.slot_bytes

    def resize(self, size_t room):
        """Take up to so many bytes. Most rows stay where they are."""
        cdef size_t count = room // self.slots.slot_bytes, slot
        cdef u8* data = <u8*>PyMem_Realloc(self.slots.data, count * self.slots.slot_bytes)
        if not data:
            raise MemoryError
        for slot in range(self.slots.count, count):
            (<Slot*>(data + slot * self.slots.slot_bytes)).score = 0
        self.slots.data, self.slots.count, self.slots.half = data, count, 1
        while 2 * self.slots.half <= count:
            self.slots.half *= 2


cdef class Cached(Run):
    """A run, with hot rows in front of it."""

    def __cinit__(self, Run run not None, HotRows hot not None):
        if hot.slots.value_bytes != run.form.value_bytes:
            raise ValueError("the hot rows are of another size")
        self.form, self.guards, self.kept = run.form, run.guards, [run, hot]
        self.form.hot = &hot.slots


cdef inline Slot* slot_for(const Slots* slots, Code code) noexcept nogil:
    """By linear hashing, so that a resize moves only as many rows as it adds or removes slots."""
    cdef size_t slot = mix(code.position) & (2 * slots.half - 1)
    return <Slot*>(slots.data + (slot if slot < slots.count else slot - slots.half) * slots.slot_bytes)


cdef bint recall(const Probe* probe) noexcept nogil:
    """Settle the probe if its run's hot rows know its code."""
    if not probe.run.hot.count:
        return False
    cdef Slot* slot = slot_for(probe.run.hot, probe.code)
    if not (slot.score and same(Code(load64(slot.code), load64(slot.code + 8)), probe.code)):
        return False
    slot.score += slot.score < TOP_SCORE
    settle(probe, <u8*>(slot + 1) if slot.found else NULL)
    return True


cdef void offer(Slots* slots, Code code, const u8* value) noexcept nogil:
    if not slots.count:
        return
    cdef Slot* slot = slot_for(slots, code)
    if slot.score > 1:
        slot.score -= not same(Code(load64(slot.code), load64(slot.code + 8)), code)
        return
    memcpy(slot.code, &code, 16)
    slot.score, slot.found = 1, value != NULL
    if value:
        memcpy(slot + 1, value, slots.value_bytes)
