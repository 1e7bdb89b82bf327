/* What winograd.c needs from transforms.c, which is built once for each size of tile. */
#pragma once
#include "matrix.h"

/* A channels-last image, and the tiles that cover it. They may reach past its edges. */
typedef struct {
    long height, width, channels;
    long pixel; /* floats from one pixel to the next */
    long down, across;
} Grid;

/* A matrix for each point of a transformed tile, with a row per tile and a column per channel. */
typedef struct {
    Matrix first;
    long step;
} Planes;

INLINE Matrix plane(Planes planes, long p) { return shifted(planes.first, p * planes.step); }

INLINE Planes planes_at(Planes planes, long row, long column) {
    planes.first.data = element(planes.first, row, column);
    return planes;
}

typedef void ToPlanes(const Grid *grid, const float *image, Planes planes);
typedef void FromPlanes(const Grid *grid, Planes planes, const float *bias, float *image);

typedef struct {
    ToPlanes *input, *filters, *grad_output;
    FromPlanes *grad_input, *grad_filters, *output;
} Transforms;
