/* CRC-32C, by the processor's own instruction where it has one. Call crc32c_prepare() once, before any crc32c(). */
#ifndef KVEXPORT_CRC_H
#define KVEXPORT_CRC_H

#include <stddef.h>
#include <stdint.h>
#include <string.h>

#if defined(__x86_64__)
#include <cpuid.h>
#define CRC_WORD(state, word) __asm__("crc32q %1, %0" : "+r"(state) : "r"(word))
static int has_crc_instruction(void) {
    unsigned a, b, c, d;
    return __get_cpuid(1, &a, &b, &c, &d) && (c & bit_SSE4_2);
}
#elif defined(__aarch64__) && (defined(__ARM_FEATURE_CRC32) || defined(__linux__))
#define CRC_WORD(state, word) __asm__(".arch_extension crc\ncrc32cx %w0, %w0, %1" : "+r"(state) : "r"(word))
#ifdef __ARM_FEATURE_CRC32
static int has_crc_instruction(void) { return 1; }
#else
#include <sys/auxv.h>
static int has_crc_instruction(void) { return (getauxval(AT_HWCAP) & HWCAP_CRC32) != 0; }
#endif
#else
#define CRC_WORD(state, word) ((void)(word))
static int has_crc_instruction(void) { return 0; }
#endif

enum { CRC_BLOCK = 64 };

static uint32_t crc_of_byte[256];
static uint32_t crc_after_block[4][256]; /* What a block of zeros makes of each byte of the state. */
static int crc_by_words;

static void crc32c_prepare(void) {
    for (uint32_t byte = 0; byte < 256; byte++) {
        uint32_t state = byte;
        for (int bit = 0; bit < 8; bit++) state = (state >> 1) ^ (state & 1 ? 0x82F63B78 : 0);
        crc_of_byte[byte] = state;
    }
    for (uint32_t entry = 0; entry < 4 * 256; entry++) {
        uint32_t state = (entry % 256) << (entry / 256 * 8);
        for (int zero = 0; zero < CRC_BLOCK; zero++) state = (state >> 8) ^ crc_of_byte[state & 0xFF];
        crc_after_block[entry / 256][entry % 256] = state;
    }
    crc_by_words = has_crc_instruction();
}

/* The checksum of some earlier bytes, extended over these. */
static inline uint32_t crc32c(uint32_t earlier, const uint8_t *data, size_t size) {
    uint64_t state = (uint32_t)~earlier, word;
    /* A CRC is linear, so each block starts from zero, and the processor need not wait for the one before. */
    for (; crc_by_words && size >= CRC_BLOCK; data += CRC_BLOCK, size -= CRC_BLOCK) {
        uint64_t own = 0;
        for (int at = 0; at < CRC_BLOCK; at += 8) {
            memcpy(&word, data + at, 8);
            CRC_WORD(own, word);
        }
        for (int byte = 0; byte < 4; byte++) own ^= crc_after_block[byte][(state >> 8 * byte) & 0xFF];
        state = own;
    }
    for (; crc_by_words && size >= 8; data += 8, size -= 8) {
        memcpy(&word, data, 8);
        CRC_WORD(state, word);
    }
    for (; size; data++, size--) state = (state >> 8) ^ crc_of_byte[(state ^ *data) & 0xFF];
    return ~(uint32_t)state;
}

#endif
