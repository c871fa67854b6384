# Runs that are fetched: pages, and the rows of format 1. This is part of runs.pyx.

cdef size_t TRAILER_BYTES = 8
cdef u32 CRC_RESIDUE = 0x48674BC7  # The CRC-32C of any bytes that end with their own, and so of four zeros.

crc32c_prepare()


cdef class Pages(Run):
    """`buckets` has the segment and the number of each of its 2**bits buckets, and each of those has `pages` pages."""

    def __init__(self, size_t code_bytes, size_t value_bytes, u64 seed, pages, list buckets):
        begin(self, PAGES, code_bytes, value_bytes)
        keep_buckets(self, buckets)
        if not 0 < pages * len(buckets) <= 2**32:
            raise LayerError(f"a bucket cannot have {pages} pages")
        self.form.seed, self.form.pages, self.form.pages_per_bucket = seed, pages * len(buckets), pages

    def records_end(self, bytes page not None, u64 number):
        """Check a page, and tell where its records end."""
        return records_in(&self.form, String(page, len(page)), number) * (self.form.code_bytes + self.form.value_bytes)


cdef class Rows(Run):
    """A record of the store for each code, without checks. `buckets` is as for pages."""

    def __init__(self, size_t code_bytes, size_t value_bytes, list buckets):
        begin(self, ROWS, code_bytes, value_bytes)
        keep_buckets(self, buckets)


cdef int keep_buckets(Run run, list buckets) except -1:
    run.kept.append(buckets)
    run.form.buckets, run.form.bits = <PyObject*>buckets, max(0, len(buckets).bit_length() - 1)
    return 0


cdef Code stored_key(const Probe* probe) noexcept nogil:
    """Under which the store has the probe's record. It ascends with the code."""
    if probe.run.layout == ROWS:
        return probe.code
    return Code((probe.code.position >> 32) * probe.run.pages >> 32, 0)


cdef size_t bucket_of(const Probe* probe) noexcept nogil:
    if probe.run.layout == ROWS:
        return probe.code.position >> 1 >> (63 - probe.run.bits)
    return stored_key(probe).position // probe.run.pages_per_bucket


cdef int read_reply(const Probe* probes, size_t count, String reply) except -1:
    """Answer the probes of one run that have the same stored key."""
    cdef const Form* run = probes.run
    cdef const Probe* probe
    cdef const u8* record
    cdef size_t records, record_bytes = run.code_bytes + run.value_bytes
    if run.layout == ROWS:
        record = value_in(run, reply, probes.code) if reply.size else NULL
        for probe in probes[:count]:
            arrive(probe, record)
        return 0
    records = records_in(run, reply, stored_key(probes).position)
    cdef const u8* page = reply.data
    for probe in probes[:count]:
        record = page + record_bytes * last_not_above(page, records, record_bytes, run.code_bytes, probe.code)
        if records and same(code_at(record, run.code_bytes), probe.code):
            arrive(probe, record + run.code_bytes)
        else:
            arrive(probe, NULL)
    return 0


cdef const u8* value_in(const Form* run, String reply, Code code) except NULL:
    """A string key follows its value."""
    cdef size_t size = reply.size
    if size < run.value_bytes or size > run.value_bytes and run.code_bytes == 8:
        raise LayerError(f"a record does not have the {run.value_bytes} bytes of a row")
    if run.code_bytes == 16:
        digest = <bytes?>xxh3_128_digest(reply.data[run.value_bytes : size])
        if not same(code_at(digest, 16), code):
            raise LayerError("a record holds another key than it is stored under")
    return reply.data


cdef Py_ssize_t records_in(const Form* run, String page, u64 number) except -1:
    """Check a page, and count its records."""
    if not page.size:
        raise LayerError("a page is missing")
    cdef const u8* data = page.data
    cdef size_t size = page.size, record_bytes = run.code_bytes + run.value_bytes, count
    cdef size_t after = TRAILER_BYTES + 4 * (run.code_bytes == 16)  # Where keys are strings, the count comes first.
    if size >= after and load32(data + size - TRAILER_BYTES) == <u32>(run.seed + number + size):
        count = load32(data + size - after) if run.code_bytes == 16 else (size - after) // record_bytes
        if count * record_bytes <= size - after and crc32c(CRC_RESIDUE, data, size) == CRC_RESIDUE:
            return count
    raise LayerError("a page does not fit its checksum")
