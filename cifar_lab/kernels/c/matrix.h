/* Matrices are stored in strips of LINE columns, each strip row by row. A product then reads
 * consecutive cache lines whichever way it walks, and never has to repack an operand. */
#pragma once
#include "vectors.h"

typedef struct {
    float *data;
    long row, strip; /* floats from one row, and from one strip, to the next */
} Matrix;

INLINE float *element(Matrix m, unsigned long row, unsigned long column) {
    return m.data + row * m.row + column / LINE * m.strip + column % LINE;
}

INLINE Matrix shifted(Matrix m, long floats) { return (Matrix){m.data + floats, m.row, m.strip}; }
