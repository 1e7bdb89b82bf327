/* The compiler's generic vectors, which become AVX2, AVX-512 or NEON. The build defines LANES. */
#pragma once
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define LINE 16 /* floats in a cache line */
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define VECTOR(address) (*(Floats *)(address))
#define ZEROS ((Floats){0})

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES), aligned(4)));

INLINE long min(long a, long b) { return a < b ? a : b; }

INLINE long divide_up(long count, long unit) { return (count + unit - 1) / unit; }

/* `mask` is the result of a comparison. */
INLINE Floats where(Ints mask, Floats yes, Floats no) {
    return (Floats)((mask & (Ints)yes) | (~mask & (Ints)no));
}

/* The largest of a 2x2 window, and its place. As in torch the first of equals wins, or a NaN. */
INLINE Floats largest(const Floats window[4], Ints *winner) {
    Floats best = window[0];
    *winner = (Ints){0};
    UNROLL for (int k = 1; k < 4; k++) {
        Ints wins = (window[k] > best) | (window[k] != window[k]);
        best = where(wins, window[k], best);
        *winner = (wins & k) | (~wins & *winner);
    }
    return best;
}
