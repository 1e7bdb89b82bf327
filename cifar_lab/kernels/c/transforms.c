/* Winograd's transforms between tiles of an image and planes, a vector of channels at a time.
 *
 * Each is a transform of the rows and then of the columns. matrices.py writes those of one line,
 * NAME_to_points and its transpose NAME_from_points, and defines the sizes: a TILE of the output
 * needs SPAN pixels of the input, lies STEP pixels from the next, and becomes POINTS values.
 */
#include "transforms.h"

typedef void Line(const Floats *from, Floats *to);

INLINE bool inside(long place, long size) { return (unsigned long)place < (unsigned long)size; }

/* Tiles walk an image in an order that the processor cannot foresee. So while one band of tiles is
 * transformed the next is fetched, in the order of memory, a share with each row of a tile. */
#define NEXT_BAND \
    (image + (top + step + 1) * g.width * g.pixel + (x * g.channels + c) * step * step)

INLINE void prefetch_row(int side, const float *ahead, long y) {
    if (side > 3) UNROLL for (int i = 0; i < STEP * LANES; i += LINE)
        __builtin_prefetch(ahead + y * STEP * LANES + i, 0, 2);
}

/* Beyond the left and right edges a pixel inside is read and then masked, which needs no branch. */
typedef struct {
    long offset[SPAN];
    Ints keep[SPAN];
} Columns;

static __attribute__((noinline)) void find_columns(const Grid *g, long left, Columns *columns) {
    for (long x = 0; x < SPAN; x++) {
        int keep = inside(left + x, g->width);
        columns->offset[x] = keep * (left + x) * g->pixel;
        columns->keep[x] = (Ints){0} - keep;
    }
}

INLINE void tile_to_planes(Line line, int side, Grid g, long top, const Columns *columns,
                           const float *image, float *target, long plane, const float *ahead) {
    Floats half[SPAN][POINTS], from[SPAN], to[POINTS];
    _Pragma("GCC unroll 1") for (long y = 0; y < side; y++) {
        if (!inside(top + y, g.height)) {
            UNROLL for (int x = 0; x < POINTS; x++) half[y][x] = ZEROS;
            continue;
        }
        const float *row = image + (top + y) * g.width * g.pixel;
        UNROLL for (int x = 0; x < side; x++)
            from[x] = where(columns->keep[x], VECTOR(row + columns->offset[x]), ZEROS);
        prefetch_row(side, ahead, y);
        line(from, half[y]);
    }
    _Pragma("GCC unroll 1") for (long x = 0; x < POINTS; x++) {
        UNROLL for (int y = 0; y < side; y++) from[y] = half[y][x];
        line(from, to);
        UNROLL for (int y = 0; y < POINTS; y++, target += plane) VECTOR(target) = to[y];
    }
}

/* The first `overlap` rows and columns add to what the tiles above and to the left wrote. */
INLINE void tile_from_planes(Line line, int side, int overlap, Grid g, long top, long left,
                             const float *source, long plane, const float *bias, float *image,
                             const float *ahead) {
    Floats half[POINTS][SPAN], from[POINTS], to[SPAN];
    _Pragma("GCC unroll 1") for (long x = 0; x < POINTS; x++) {
        UNROLL for (int y = 0; y < POINTS; y++, source += plane) from[y] = VECTOR(source);
        line(from, half[x]);
    }
    _Pragma("GCC unroll 1") for (long y = top < 0; y < min(side, g.height - top); y++) {
        UNROLL for (int x = 0; x < POINTS; x++) from[x] = half[x][y];
        line(from, to);
        if (bias) UNROLL for (int x = 0; x < side; x++) to[x] += VECTOR(bias);
        float *pixel = image + ((top + y) * g.width + left) * g.pixel;
        prefetch_row(side, ahead, y);
        long written = y < overlap && top > 0 ? side : left > 0 ? overlap : 0;
        UNROLL for (int x = 0; x < side; x++, pixel += g.pixel)
            if (__builtin_expect(inside(left + x, g.width), 1))
                VECTOR(pixel) = overlap && x < written ? VECTOR(pixel) + to[x] : to[x];
    }
}

/* Only the input's tiles overlap, and only the input has a border of zeros. */
#define EACH_TILE \
    for (long y = 0, row = 0, top = -(side > step); y < g.down; y++, top += step) \
        for (long x = 0, left = -(side > step); x < g.across; x++, row++, left += step)

INLINE void to_planes(Line line, int side, int step, Grid g, const float *image, Planes planes) {
    EACH_TILE {
        Columns columns;
        find_columns(&g, left, &columns);
        for (long c = 0; c < g.channels; c += LANES)
            tile_to_planes(line, side, g, top, &columns, image + c, element(planes.first, row, c),
                           planes.step, NEXT_BAND);
    }
}

INLINE void from_planes(Line line, int side, int step, Grid g, Planes planes, const float *bias,
                        float *image) {
    EACH_TILE {
        for (long c = 0; c < g.channels; c += LANES)
            tile_from_planes(line, side, side - step, g, top, left, element(planes.first, row, c),
                             planes.step, bias ? bias + c : NULL, image + c, NEXT_BAND);
    }
}

static void input(const Grid *g, const float *image, Planes planes) {
    to_planes(input_to_points, SPAN, STEP, *g, image, planes);
}

static void filters(const Grid *g, const float *image, Planes planes) {
    to_planes(filter_to_points, 3, 3, *g, image, planes);
}

static void grad_output(const Grid *g, const float *image, Planes planes) {
    to_planes(output_to_points, TILE, TILE, *g, image, planes);
}

static void grad_input(const Grid *g, Planes planes, const float *bias, float *image) {
    from_planes(input_from_points, SPAN, STEP, *g, planes, NULL, image);
}

static void grad_filters(const Grid *g, Planes planes, const float *bias, float *image) {
    from_planes(filter_from_points, 3, 3, *g, planes, NULL, image);
}

static void output(const Grid *g, Planes planes, const float *bias, float *image) {
    from_planes(output_from_points, TILE, TILE, *g, planes, bias, image);
}

const Transforms transforms = {input, filters, grad_output, grad_input, grad_filters, output};
