/* The sum that checks and digests are made from: a record's 32-bit words, each times its weight, modulo 2^64. */

#pragma once
#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if __BYTE_ORDER__ != __ORDER_LITTLE_ENDIAN__
#error "kvexport reads its little-endian format in place, so it needs a little-endian processor"
#endif

static inline __attribute__((always_inline)) uint64_t plain_sum(const uint8_t *data, size_t bytes,
                                                                const uint64_t *weights) {
    uint64_t sum = 0;
    uint32_t word;
    for (size_t at = 0; at < bytes / 4; at++) {
        memcpy(&word, data + 4 * at, 4);
        sum += word * weights[at];
    }
    for (size_t at = bytes / 4 * 4; at < bytes; at++) sum += ((uint64_t)data[at] << at % 4 * 8) * weights[at / 4];
    return sum;
}

#if defined(__x86_64__)
#include <cpuid.h>
#include <immintrin.h>

static int has_avx2;

__attribute__((constructor)) static void detect_avx2(void) {
    unsigned a, b, c, d;
    if (!__get_cpuid(1, &a, &b, &c, &d) || !(c & bit_OSXSAVE)) return;
    __asm__ volatile("xgetbv" : "=a"(a), "=d"(d) : "c"(0)); /* The system must save the wide registers too. */
    has_avx2 = (a & 6) == 6 && __get_cpuid_count(7, 0, &a, &b, &c, &d) && b & bit_AVX2;
}

/* A weight's upper half counts only modulo 2^32, so each half takes one multiplication. */
__attribute__((target("avx2"))) static uint64_t avx2_sum(const uint8_t *data, size_t bytes, const uint64_t *weights) {
    __m256i low = _mm256_setzero_si256(), high = low;
    size_t done = 0;
    for (; done + 16 <= bytes; done += 16) {
        __m256i words = _mm256_cvtepu32_epi64(_mm_loadu_si128((const __m128i *)(data + done)));
        __m256i theirs = _mm256_loadu_si256((const __m256i *)(weights + done / 4));
        low = _mm256_add_epi64(low, _mm256_mul_epu32(words, theirs));
        high = _mm256_add_epi64(high, _mm256_mul_epu32(words, _mm256_srli_epi64(theirs, 32)));
    }
    uint64_t lanes[4];
    _mm256_storeu_si256((__m256i *)lanes, _mm256_add_epi64(low, _mm256_slli_epi64(high, 32)));
    return lanes[0] + lanes[1] + lanes[2] + lanes[3] + plain_sum(data + done, bytes - done, weights + done / 4);
}
#endif

/* The last word is padded with zeros. There is a weight for each word. */
static inline uint64_t weighted_sum(const uint8_t *data, size_t bytes, const uint64_t *weights) {
#if defined(__x86_64__)
    if (bytes >= 32 && has_avx2) return avx2_sum(data, bytes, weights);
#endif
    return plain_sum(data, bytes, weights);
}
