/* Matrix products on one thread. The build defines REGISTERS, the number of vector registers. */
#pragma once
#include "matrix.h"

/* A patch of the result, and one row of its second operand, fill the registers. */
#define PATCH_ROWS 6
#define PATCH_VECTORS (REGISTERS / 8)

typedef struct {
    long rows, columns, depth; /* rows go in pairs, so `a` must have room for an even number */
    Matrix a, b, c;            /* a.row must be LINE; b and c need room for whole vectors */
    bool transposed, add;      /* c = a b, or a' b; or c += the same */
} Product;

INLINE void multiply_patch(int rows, int vectors, bool transposed, const Product *p, long row,
                           long column) {
    const float *a = transposed ? element(p->a, 0, row) : element(p->a, row, 0);
    const float *b = element(p->b, 0, column);
    const long depth = p->depth, b_row = p->b.row, b_strip = p->b.strip;
    const Matrix c = {element(p->c, row, column), p->c.row, p->c.strip};
    Floats sums[PATCH_ROWS][PATCH_VECTORS];
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < vectors; j++) sums[i][j] = ZEROS;
    /* Wide filters come from memory, so each patch fetches a share of the next panel of b. */
    const float *ahead = b + divide_up(vectors * LANES, LINE) * b_strip + row / 4 * depth;
    UNROLL for (int i = 0; i < rows; i++)
        UNROLL for (int j = 0; j < vectors * LANES; j += LINE)
            __builtin_prefetch(element(c, i, j), 1);
    for (long done = 0; done < depth; done += LINE, a += transposed ? LINE * LINE : p->a.strip) {
        __builtin_prefetch(ahead + done, 0, 2);
        const float *from = a, *end = a + min(LINE, depth - done) * (transposed ? LINE : 1);
        _Pragma("GCC unroll 4") do {
            Floats line[PATCH_VECTORS];
            UNROLL for (int j = 0; j < vectors; j++)
                line[j] = VECTOR(b + j * LANES / LINE * b_strip + j * LANES % LINE);
            UNROLL for (int i = 0; i < rows; i++)
                UNROLL for (int j = 0; j < vectors; j++)
                    sums[i][j] += from[transposed ? i : i * LINE] * line[j];
            b += b_row;
        } while ((from += transposed ? LINE : 1) < end);
    }
    const bool add = p->add, odd = row + rows > p->rows;
    UNROLL for (int i = 0; i < rows; i++) {
        if (i == rows - 1 && odd) break;
        if (add) UNROLL for (int j = 0; j < vectors; j++)
            sums[i][j] += VECTOR(element(c, i, j * LANES));
        UNROLL for (int j = 0; j < vectors; j++) VECTOR(element(c, i, j * LANES)) = sums[i][j];
    }
}

INLINE void multiply_panel(int vectors, bool transposed, const Product *p, long column) {
    for (long row = 0, rows; row < p->rows; row += rows) {
        long left = transposed ? min(p->rows - row, LINE - row % LINE) : p->rows - row;
        /* 4 + 4 beats 6 + 2, as two rows would wait for their own sums. */
        rows = left <= 2 ? 2 : left <= 4 || left == 7 || left == 8 ? 4 : PATCH_ROWS;
        if (rows == 2) multiply_patch(2, vectors, transposed, p, row, column);
        else if (rows == 4) multiply_patch(4, vectors, transposed, p, row, column);
        else multiply_patch(PATCH_ROWS, vectors, transposed, p, row, column);
    }
}

INLINE void multiply_panels(bool transposed, const Product *p) {
    for (long column = 0, vectors; column < p->columns; column += vectors * LANES) {
        long left = divide_up(p->columns - column, LANES);
        vectors = left >= PATCH_VECTORS ? PATCH_VECTORS : min(left, 2);
        if (vectors == 1) multiply_panel(1, transposed, p, column);
        else if (vectors == 2) multiply_panel(2, transposed, p, column);
        else multiply_panel(PATCH_VECTORS, transposed, p, column);
    }
}

static __attribute__((noinline)) void multiply(Product p) {
    if (p.transposed) multiply_panels(true, &p);
    else multiply_panels(false, &p);
}
