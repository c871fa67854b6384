/* Upper bounds on the scores of a block of rounded rows.

   A block holds, for each pair of columns, that pair of each of its rows. So one multiplication serves eight rows, and
   no sum has to be gathered across a register. */

#pragma once
#include "sums.h"

enum { BLOCK = 32 };

/* Gives a bit for each row whose bound is above the floor. */
static uint32_t plain_bounds(const int8_t *block, const int16_t *query, size_t pairs, const float *weights,
                             float slack, float floor, float *bounds) {
    int32_t sums[BLOCK] = {0};
    uint32_t above = 0;
    for (size_t pair = 0; pair < pairs; pair++, block += 2 * BLOCK, query += 2)
        for (int row = 0; row < BLOCK; row++) sums[row] += block[2 * row] * query[0] + block[2 * row + 1] * query[1];
    for (int row = 0; row < BLOCK; row++) {
        bounds[row] = ((float)sums[row] + slack) * weights[row];
        above |= (uint32_t)(bounds[row] > floor) << row;
    }
    return above;
}

#if defined(__x86_64__)
__attribute__((target("avx2"))) static uint32_t avx2_bounds(const int8_t *block, const int16_t *query, size_t pairs,
                                                            const float *weights, float slack, float floor,
                                                            float *bounds) {
    __m256i sums[BLOCK / 8] = {{0}};
    uint32_t above = 0;
    for (size_t pair = 0; pair < pairs; pair++, block += 2 * BLOCK, query += 2) {
        int32_t both;
        memcpy(&both, query, 4);
        for (int part = 0; part < BLOCK / 8; part++) {
            __m256i rows = _mm256_cvtepi8_epi16(_mm_loadu_si128((const __m128i *)block + part));
            sums[part] = _mm256_add_epi32(sums[part], _mm256_madd_epi16(rows, _mm256_set1_epi32(both)));
        }
    }
    for (int part = 0; part < BLOCK / 8; part++) {
        __m256 loose = _mm256_add_ps(_mm256_cvtepi32_ps(sums[part]), _mm256_set1_ps(slack));
        __m256 eight = _mm256_mul_ps(loose, _mm256_loadu_ps(weights + 8 * part));
        _mm256_storeu_ps(bounds + 8 * part, eight);
        above |= (uint32_t)_mm256_movemask_ps(_mm256_cmp_ps(eight, _mm256_set1_ps(floor), _CMP_GT_OQ)) << 8 * part;
    }
    return above;
}
#endif

static inline uint32_t block_bounds(int portable, const int8_t *block, const int16_t *query, size_t pairs,
                                    const float *weights, float slack, float floor, float *bounds) {
#if defined(__x86_64__)
    if (has_avx2 && !portable) return avx2_bounds(block, query, pairs, weights, slack, floor, bounds);
#endif
    return plain_bounds(block, query, pairs, weights, slack, floor, bounds);
}
