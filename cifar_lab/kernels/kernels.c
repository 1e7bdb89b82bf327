/* 3x3 convolution by Winograd's method, on channels-last float32 images.
 *
 * A TILE x TILE piece of output is OUT ((FILTER g FILTER') * (IN d IN')) OUT' for its piece of
 * input d. Summed over channels, the elementwise product becomes one matrix product for each of the
 * POINTS x POINTS elements. library.py defines TILE and the matrices, so the compiler drops their
 * zeros. The caller owns all memory, and transforms the filters.
 */
#include <stdbool.h>
#include <stdint.h>
#include <string.h>

#define POINTS (TILE + 2)
#define PLANES (POINTS * POINTS)
#define LANES 8
#define DEPTH 256 /* rows of a panel, which must fit the first-level cache */
#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")
#define VECTOR(address) (*(Floats *)(address))

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4)));

/* Mirrors Layout in layout.py, which explains the fields. */
typedef struct {
    long images, height, width, inputs, outputs, pool;
    long tile, down, across, threads, block, stride, plane, workspace;
} Layout;

static const float IN[POINTS][POINTS] = IN_MATRIX, IN_BACK[POINTS][POINTS] = IN_TRANSPOSED;
static const float OUT[TILE][POINTS] = OUT_MATRIX, OUT_BACK[POINTS][TILE] = OUT_TRANSPOSED;

INLINE long min(long a, long b) { return a < b ? a : b; }

/* Matrix products */

/* 4 rows by up to 3 vectors of a product, which with their operands fill AVX2's 16 registers. */
INLINE void multiply_patch(int vectors, long depth, const float *a, long a_row, long a_step,
                           const Floats *panel, float *c, long c_row, bool add) {
    Floats sums[4][3] = {0};
    _Pragma("GCC unroll 4") for (long k = 0; k < depth; k++, a += a_step, panel += vectors)
        UNROLL for (int i = 0; i < 4; i++)
            UNROLL for (int j = 0; j < vectors; j++) sums[i][j] += a[i * a_row] * panel[j];
    UNROLL for (int i = 0; i < 4; i++)
        UNROLL for (int j = 0; j < vectors; j++) {
            float *target = c + i * c_row + j * LANES;
            VECTOR(target) = add ? VECTOR(target) + sums[i][j] : sums[i][j];
        }
}

INLINE void multiply_panel(int vectors, long rows, long depth,
                           const float *a, long a_row, long a_step, const float *b, long b_row,
                           float *c, long c_row, bool add) {
    Floats panel[DEPTH * 3] __attribute__((aligned(64)));
    for (long k = 0; k < depth; k++)
        UNROLL for (int j = 0; j < vectors; j++)
            panel[k * vectors + j] = VECTOR(b + k * b_row + j * LANES);
    for (long i = 0; i < rows; i += 4, a += 4 * a_row, c += 4 * c_row)
        multiply_patch(vectors, depth, a, a_row, a_step, panel, c, c_row, add);
}

/* c = a b, or c += a b. Element (i, k) of a is a[i * a_row + k * a_step].
 * Rows go in fours, for which the planes have room. */
static void multiply(long rows, long columns, long depth, const float *a, long a_row, long a_step,
                     const float *b, long b_row, float *c, long c_row, bool add) {
    for (long k = 0; k < depth; k += DEPTH)
        for (long j = 0, vectors; j < columns; j += vectors * LANES) {
            long left = (columns - j) / LANES;
            vectors = left == 4 ? 2 : min(left, 3); /* a lone vector would stall on its own sums */
#define PANEL(count) multiply_panel(count, rows, min(DEPTH, depth - k), a + k * a_step, a_row, \
                                    a_step, b + k * b_row + j, b_row, c + j, c_row, add || k)
            vectors == 3 ? PANEL(3) : vectors == 2 ? PANEL(2) : PANEL(1);
        }
}

/* Transforms between an image and its planes */

INLINE Floats combine(int count, const float *weights, const Floats *values) {
    Floats sum = -(Floats){0}; /* adding -0 is no operation, so the compiler drops it */
    UNROLL for (int k = 0; k < count; k++)
        if (weights[k] != 0) sum += weights[k] * values[k];
    return sum;
}

/* target = matrix source matrix', for one vector of channels. */
INLINE void transform(int to, int from, const float matrix[to][from], const float *source,
                      long source_row, long source_step, float *target, long target_row,
                      long target_step, bool add) {
    Floats half[POINTS][POINTS], line[POINTS];
    for (int j = 0; j < from; j++, source += source_step) {
        UNROLL for (int k = 0; k < from; k++) line[k] = VECTOR(source + k * source_row);
        UNROLL for (int i = 0; i < to; i++) half[i][j] = combine(from, matrix[i], line);
    }
    for (int i = 0; i < to; i++, target += target_row) {
        UNROLL for (int k = 0; k < from; k++) line[k] = half[i][k];
        UNROLL for (int j = 0; j < to; j++) {
            Floats value = combine(from, matrix[j], line);
            float *place = target + j * target_step;
            VECTOR(place) = add ? VECTOR(place) + value : value;
        }
    }
}

/* A canvas holds one image, with room for a border and for whole tiles. */
INLINE long canvas_row(const Layout *l, long channels) { return (l->across * TILE + 2) * channels; }

INLINE void clear(const Layout *l, float *canvas, long channels) {
    memset(canvas, 0, (l->down * TILE + 2) * canvas_row(l, channels) * sizeof(float));
}

INLINE void to_planes(const Layout *l, int side, const float matrix[POINTS][side],
                      const float *canvas, long channels, float *planes) {
    long row = canvas_row(l, channels), plane = l->plane;
    for (long y = 0; y < l->down; y++)
        for (long x = 0; x < l->across; x++, planes += l->stride)
            for (long c = 0; c < channels; c += LANES)
                transform(POINTS, side, matrix, canvas + (y * row + x * channels) * TILE + c, row,
                          channels, planes + c, POINTS * plane, plane, false);
}

INLINE void from_planes(const Layout *l, int side, const float matrix[side][POINTS],
                        const float *planes, long channels, float *canvas) {
    long row = canvas_row(l, channels), plane = l->plane;
    for (long y = 0; y < l->down; y++)
        for (long x = 0; x < l->across; x++, planes += l->stride)
            for (long c = 0; c < channels; c += LANES)
                transform(side, POINTS, matrix, planes + c, POINTS * plane, plane,
                          canvas + (y * row + x * channels) * TILE + c, row, channels, side > TILE);
}

/* One image's way in and out. With pooling, `winners` notes which of four values was largest. */

static void read_input(const Layout *l, const float *image, float *canvas, float *planes) {
    long row = canvas_row(l, l->inputs), line = l->width * l->inputs;
    clear(l, canvas, l->inputs);
    for (long y = 0; y < l->height; y++)
        memcpy(canvas + (y + 1) * row + l->inputs, image + y * line, line * sizeof(float));
    to_planes(l, POINTS, IN, canvas, l->inputs, planes);
}

static void write_input_gradient(const Layout *l, const float *planes, float *canvas,
                                 float *image) {
    long row = canvas_row(l, l->inputs), line = l->width * l->inputs;
    clear(l, canvas, l->inputs);
    from_planes(l, POINTS, IN_BACK, planes, l->inputs, canvas);
    for (long y = 0; y < l->height; y++)
        memcpy(image + y * line, canvas + (y + 1) * row + l->inputs, line * sizeof(float));
}

static void write_output(const Layout *l, const float *planes, float *restrict canvas,
                         float *restrict image, uint8_t *restrict winners) {
    long channels = l->outputs, row = canvas_row(l, channels), line = l->width * channels;
    from_planes(l, TILE, OUT, planes, channels, canvas);
    if (!l->pool) {
        for (long y = 0; y < l->height; y++)
            memcpy(image + y * line, canvas + y * row, line * sizeof(float));
        return;
    }
    for (long y = 0; y < l->height / 2; y++)
        for (long x = 0; x < l->width / 2; x++, image += channels, winners += channels)
            for (long c = 0; c < channels; c++) {
                const float *window = canvas + 2 * (y * row + x * channels) + c;
                float best = window[0];
                int winner = 0;
                UNROLL for (int k = 1; k < 4; k++) {
                    float value = window[k / 2 * row + k % 2 * channels];
                    bool wins = (value > best) | (value != value); /* a NaN must show */
                    best = wins ? value : best;
                    winner = wins ? k : winner;
                }
                image[c] = best;
                winners[c] = winner;
            }
}

static void read_output_gradient(const Layout *l, const float *restrict image,
                                 const uint8_t *restrict winners, float *restrict canvas,
                                 float *planes) {
    long channels = l->outputs, row = canvas_row(l, channels), line = l->width * channels;
    clear(l, canvas, channels);
    if (!l->pool)
        for (long y = 0; y < l->height; y++)
            memcpy(canvas + y * row, image + y * line, line * sizeof(float));
    else
        for (long y = 0; y < l->height / 2; y++)
            for (long x = 0; x < l->width / 2; x++, image += channels, winners += channels)
                UNROLL for (int k = 0; k < 4; k++) {
                    float *place = canvas + (2 * y + k / 2) * row + (2 * x + k % 2) * channels;
                    for (long c = 0; c < channels; c++) {
                        float value = image[c];
                        place[c] = winners[c] == k ? value : 0;
                    }
                }
    to_planes(l, TILE, OUT_BACK, canvas, channels, planes);
}

/* Whole batches. Each thread takes its images a block at a time, so its planes stay in cache. */

#define EACH_THREAD \
    _Pragma("omp parallel for num_threads(l->threads)") \
    for (long thread = 0; thread < l->threads; thread++)

INLINE long input_size(const Layout *l) { return l->height * l->width * l->inputs; }

INLINE long output_size(const Layout *l) {
    return (l->height >> l->pool) * (l->width >> l->pool) * l->outputs;
}

void forward(const Layout *l, float *workspaces, const float *input, const float *filters,
             float *output, uint8_t *winners) {
    long tiles = l->down * l->across, stride = l->stride, inputs = l->inputs, outputs = l->outputs;
    EACH_THREAD {
        float *ins = workspaces + thread * l->workspace, *outs = ins + inputs;
        float *canvas = ins + PLANES * l->plane;
        long start = l->images * thread / l->threads, end = l->images * (thread + 1) / l->threads;
        for (long first = start; first < end; first += l->block) {
            long count = min(l->block, end - first);
            for (long i = 0; i < count; i++)
                read_input(l, input + (first + i) * input_size(l), canvas,
                           ins + i * tiles * stride);
            for (long p = 0; p < PLANES; p++)
                multiply(count * tiles, outputs, inputs, ins + p * l->plane, stride, 1,
                         filters + p * inputs * outputs, outputs,
                         outs + p * l->plane, stride, false);
            for (long i = 0; i < count; i++) {
                long at = (first + i) * output_size(l), row = i * tiles * stride;
                write_output(l, outs + row, canvas, output + at, winners + at * l->pool);
            }
        }
    }
}

/* `filters` is transposed here. Either result may be null. Each thread has its of_filters. */
void backward(const Layout *l, float *workspaces, const float *input, const float *filters,
              const float *of_output, const uint8_t *winners, float *of_input, float *of_filters) {
    long tiles = l->down * l->across, stride = l->stride, inputs = l->inputs, outputs = l->outputs;
    EACH_THREAD {
        float *ins = workspaces + thread * l->workspace, *outs = ins + inputs;
        float *canvas = ins + PLANES * l->plane;
        long start = l->images * thread / l->threads, end = l->images * (thread + 1) / l->threads;
        for (long first = start; first < end; first += l->block) {
            long count = min(l->block, end - first);
            for (long i = 0; i < count; i++) {
                long at = (first + i) * output_size(l), row = i * tiles * stride;
                read_output_gradient(l, of_output + at, winners + at * l->pool, canvas, outs + row);
                if (of_filters)
                    read_input(l, input + (first + i) * input_size(l), canvas, ins + row);
            }
            for (long p = 0; p < PLANES; p++) {
                float *in = ins + p * l->plane, *out = outs + p * l->plane;
                if (of_filters)
                    multiply(inputs, outputs, count * tiles, in, 1, stride, out, stride,
                             of_filters + (thread * PLANES + p) * inputs * outputs, outputs,
                             first > start);
                if (of_input)
                    multiply(count * tiles, inputs, outputs, out, stride, 1,
                             filters + p * inputs * outputs, inputs, in, stride, false);
            }
            for (long i = 0; of_input && i < count; i++)
                write_input_gradient(l, ins + i * tiles * stride, canvas,
                                     of_input + (first + i) * input_size(l));
        }
    }
}
