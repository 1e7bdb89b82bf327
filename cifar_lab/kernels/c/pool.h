/* 2x2 max-pooling of one image with even sides, and its gradient.
 *
 * `winners` notes which of the four was largest: two bits each, 16 pixels of a channel to a word.
 */
#pragma once
#include "transforms.h"

INLINE long winner_words(const Grid *g) {
    return divide_up(g->height * g->width / 4, 16) * g->channels;
}

#define EACH_WINDOW \
    for (long y = 0, pixel = 0; y < g.height; y += 2) \
        for (long x = 0; x < g.width; x += 2, pixel++) \
            for (long c = 0; c < g.channels; c += LANES)
#define CORNER(k) VECTOR(image + ((y + (k) / 2) * g.width + x + (k) % 2) * g.channels + c)
#define POOLED VECTOR(pooled + pixel * g.channels + c)
#define WORD (*(Bits *)(winners + (pixel >> 4) * g.channels + c))
#define SHIFT (uint32_t)(2 * (pixel & 15))

static void pool(Grid g, const float *image, float *pooled, uint32_t *winners) {
    memset(winners, 0, winner_words(&g) * sizeof *winners);
    EACH_WINDOW {
        Ints winner;
        POOLED = largest((Floats[]){CORNER(0), CORNER(1), CORNER(2), CORNER(3)}, &winner);
        WORD |= (Bits)winner << SHIFT;
    }
}

static void unpool(Grid g, const float *pooled, const uint32_t *winners, float *image) {
    EACH_WINDOW {
        Ints winner = (Ints)(WORD >> SHIFT & 3);
        Floats value = POOLED;
        UNROLL for (int k = 0; k < 4; k++) CORNER(k) = where(winner == k, value, ZEROS);
    }
}
