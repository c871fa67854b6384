# cython: language_level=3, auto_pickle=False
"""FarmHash's Fingerprint64, by which TensorFlow and Keras spread strings over rows."""

from kvexport.core.buffers cimport Buffer, buffer_of, load32, load64, u8, u64

import numpy as np

cdef u64 K0 = 0xC3A5C85C97CB3127ULL, K1 = 0xB492B66FBE98F273ULL, K2 = 0x9AE16A3B2F90404FULL


cdef struct Pair:
    u64 low, high


def fingerprints(list texts):
    hashes = np.empty(len(texts), np.uint64)
    cdef Buffer out = buffer_of(hashes)
    cdef bytes text
    cdef size_t at
    for at in range(out.size // 8):
        text = <bytes?>texts[at]
        (<u64*>out.data)[at] = of_long(text, len(text)) if len(text) > 64 else of_short(text, len(text))
    return hashes


cdef inline u64 turned(u64 word, int bits) noexcept:
    return word >> bits | word << 64 - bits


cdef inline u64 folded(u64 word) noexcept:
    return word ^ word >> 47


cdef inline u64 joined(u64 one, u64 other, u64 factor) noexcept:
    return folded((other ^ folded((one ^ other) * factor)) * factor) * factor


cdef u64 of_short(const u8* text, size_t size) noexcept:
    cdef const u8* end = text + size
    cdef u64 factor = K2 + 2 * size, first, second, last, mixed, inner
    if size == 0:
        return K2
    if size < 4:
        return folded((text[0] + (<u64>text[size // 2] << 8)) * K2 ^ (size + (<u64>end[-1] << 2)) * K0) * K2
    if size < 8:
        return joined(size + (<u64>load32(text) << 3), load32(end - 4), factor)
    if size <= 16:
        first, last = load64(text) + K2, load64(end - 8)
        return joined(turned(last, 37) * factor + first, (turned(first, 25) + last) * factor, factor)
    first, second, last = load64(text) * (K1 if size <= 32 else K2), load64(text + 8), load64(end - 8) * factor
    mixed = turned(first + second, 43) + turned(last, 30) + load64(end - 16) * K2
    inner = joined(mixed, first + turned(second + K2, 18) + last, factor)
    if size <= 32:
        return inner
    cdef u64 third = load64(text + 16) * factor, fourth = load64(text + 24)
    mixed, inner = (mixed + load64(end - 32)) * factor, (inner + load64(end - 24)) * factor
    return joined(
        turned(third + fourth, 43) + turned(mixed, 30) + inner, third + turned(fourth + first, 18) + mixed, factor
    )


cdef inline Pair of_32(const u8* text, u64 low, u64 high) noexcept:
    cdef u64 start = low + load64(text), most = start + load64(text + 8) + load64(text + 16), last = load64(text + 24)
    return Pair(most + last, turned(high + start + last, 21) + turned(most, 44) + start)


cdef u64 of_long(const u8* text, size_t size) noexcept:
    """In blocks of 64 bytes. The last one ends with the text, and so may overlap the one before."""
    cdef u64 y = 81 * K1 + 113, x = 81 * K2 + load64(text), z = folded(y * K2 + 113) * K2, factor = K1, weight = 1
    cdef Pair v = Pair(0, 0), w = Pair(0, 0)
    cdef size_t whole = (size - 1) // 64, number
    cdef const u8* block
    for number in range(whole + 1):
        block = text + 64 * number
        if number == whole:
            block, factor, weight = text + size - 64, K1 + 2 * (z & 0xFF), 9
            w.low += (size - 1) % 64
            v.low += w.low
            w.low += v.low
        x = turned(x + y + v.low + load64(block + 8), 37) * factor ^ w.high * weight
        y = turned(y + v.high + load64(block + 48), 42) * factor + v.low * weight + load64(block + 40)
        z = turned(z + w.low, 33) * factor
        v = of_32(block, v.high * factor, x + w.low)
        w = of_32(block + 32, z + w.high, y + load64(block + 16))
        x, z = z, x
    return joined(joined(v.low, w.low, factor) + folded(y) * K0 + z, joined(v.high, w.high, factor) + x, factor)
