/* The operands of Intel's matrix units (AMX), and the conversions between their forms.
 *
 * A tile is 16 rows of 64 bytes, and a slab is two tiles: 32 x 32 numbers in bf16. A product takes
 * a left slab by rows, and a right slab whose rows are interleaved in pairs, 16 columns to a tile.
 */
#pragma once
#include <immintrin.h>

#include "vectors.h"

#define SIDE 32
#define BARRIER __asm__ volatile("" ::: "memory") /* GCC does not see that tiles read memory */

typedef struct {
    __m512i rows[SIDE];
    __m512i gap; /* so that the same row of many slabs does not fall into one set of a cache */
} Slab;

/* Four tiles of float32: the top left, top right, bottom left and bottom right of a product. */
typedef struct {
    __m512 tiles[4][16];
} Sums;

INLINE void configure_tiles(void) {
    static const struct {
        uint8_t palette[16];
        uint16_t bytes[16];
        uint8_t rows[16];
    } config = {{1}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    _tile_loadconfig(&config);
}

/* From `earlier`, or from zero if that is null. */
INLINE void start_sums(const Sums *earlier) {
    BARRIER;
#define START(k) if (earlier) _tile_loadd(k, earlier->tiles[k], 64); else _tile_zero(k)
    START(0); START(1); START(2); START(3);
}

/* The left slabs pass by the first-level cache, so that the right ones can stay in it. */
INLINE void add_product(const Slab *left, const Slab *right) {
    _tile_stream_loadd(4, left->rows, 64);
    _tile_loadd(6, right->rows, 64);
    _tile_dpbf16ps(0, 4, 6);
    _tile_loadd(7, right->rows + 16, 64);
    _tile_dpbf16ps(1, 4, 7);
    _tile_stream_loadd(5, left->rows + 16, 64);
    _tile_dpbf16ps(2, 5, 6);
    _tile_dpbf16ps(3, 5, 7);
}

INLINE void store_sums(Sums *sums) {
#define STORE(k) _tile_stored(k, sums->tiles[k], 64)
    STORE(0); STORE(1); STORE(2); STORE(3);
    BARRIER;
}

INLINE __m512 sums_at(const Sums *sums, long row, long half) {
    return sums->tiles[row / 16 * 2 + half][row % 16];
}

INLINE __mmask16 first_lanes(long count) { return count > 0 ? (1 << min(count, 16)) - 1 : 0; }

INLINE __m512i rounded(__m512 low, __m512 high) { return (__m512i)_mm512_cvtne2ps_pbh(high, low); }

/* A slab's row from the first `count` of 32 floats. The rest is zero. */
INLINE __m512i row_of(const float *from, long count) {
    return rounded(_mm512_maskz_loadu_ps(first_lanes(count), from),
                   _mm512_maskz_loadu_ps(first_lanes(count - 16), from + 16));
}

static void interleave(const Slab *from, Slab *to) {
    static const uint16_t order[SIDE] = {
        0, 32, 1, 33, 2,  34, 3,  35, 4,  36, 5,  37, 6,  38, 7,  39,
        8, 40, 9, 41, 10, 42, 11, 43, 12, 44, 13, 45, 14, 46, 15, 47,
    };
    __m512i low = _mm512_loadu_si512(order), high = _mm512_add_epi16(low, _mm512_set1_epi16(16));
    UNROLL for (int i = 0; i < 16; i++) {
        __m512i even = from->rows[2 * i], odd = from->rows[2 * i + 1];
        to->rows[i] = _mm512_permutex2var_epi16(even, low, odd);
        to->rows[16 + i] = _mm512_permutex2var_epi16(even, high, odd);
    }
}

/* Of 16 x 16 words of 32 bits. Four perfect shuffles of the rows swap the two indices. */
INLINE void transpose_tile(const __m512i *from, __m512i *to) {
    __m512i low = _mm512_setr_epi32(0, 16, 1, 17, 2, 18, 3, 19, 4, 20, 5, 21, 6, 22, 7, 23);
    __m512i high = _mm512_add_epi32(low, _mm512_set1_epi32(8)), rows[5][16];
    UNROLL for (int i = 0; i < 16; i++) rows[0][i] = from[i];
    UNROLL for (int k = 0; k < 4; k++)
        UNROLL for (int i = 0; i < 8; i++) {
            rows[k + 1][2 * i] = _mm512_permutex2var_epi32(rows[k][i], low, rows[k][i + 8]);
            rows[k + 1][2 * i + 1] = _mm512_permutex2var_epi32(rows[k][i], high, rows[k][i + 8]);
        }
    UNROLL for (int i = 0; i < 16; i++) to[i] = rows[4][i];
}

/* Turns a left slab into the right slab of its transpose, and the other way round. */
static void transpose(const Slab *from, Slab *to) {
    for (int i = 0; i < SIDE; i += 16) transpose_tile(from->rows + i, to->rows + i);
}
