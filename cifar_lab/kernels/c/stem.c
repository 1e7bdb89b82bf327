/* A network's first convolution, whose few input channels fill no vector.
 *
 * Each output pixel's patch of the image becomes a row of a matrix, with a 1 at its end for the
 * bias, and one product with the filters gives the output. The images get no gradient.
 */
#include "multiply.h"
#include "threads.h"

/* Mirrors Sizes in stem.py, which explains the fields. */
typedef struct {
    long images, height, width, inputs, outputs, size, padding;
    long threads, parts, canvas, thread_floats;
} Sizes;

typedef struct {
    const Sizes *sizes;
    float *scratch;
    const float *input;
    float *filters, *output; /* or, in the backward pass, their gradients */
} Job;

INLINE long padded(const Sizes *s, long side) { return side + 2 * s->padding; }

INLINE long output_side(const Sizes *s, long side) { return padded(s, side) - s->size + 1; }

INLINE long depth(const Sizes *s) { return s->size * s->size * s->inputs + 1; }

INLINE Matrix row_major(float *data, long columns) { return (Matrix){data, columns, LINE}; }

static void paint(const Sizes *s, const float *image, float *canvas) {
    long line = s->width * s->inputs, row = padded(s, s->width) * s->inputs;
    memset(canvas, 0, s->canvas * sizeof(float));
    for (long y = 0; y < s->height; y++)
        memcpy(canvas + (y + s->padding) * row + s->padding * s->inputs, image + y * line,
               line * sizeof(float));
}

/* The patches of one row of the output. Every copy moves a whole LINE, and the next overwrites
 * what was too much. */
static Matrix patches(const Sizes *s, const float *canvas, float *room) {
    long count = output_side(s, s->width), run = s->size * s->inputs, inputs = s->inputs;
    Matrix m = {room, LINE, (count + 2) * LINE};
    for (long x = 0; x < count; x++)
        for (long y = 0, k = 0; y < s->size; y++) {
            const float *from = canvas + (y * padded(s, s->width) + x) * inputs;
            for (long left = run, taken; left; left -= taken, from += taken, k += taken) {
                taken = min(left, LINE - (k & (LINE - 1)));
                UNROLL for (int v = 0; v < LINE; v += LANES)
                    VECTOR(element(m, x, k) + v) = VECTOR(from + v);
            }
        }
    for (long x = 0; x < count; x++) *element(m, x, depth(s) - 1) = 1;
    return m;
}

static void forward_image(const void *context, long image, long thread) {
    const Job *j = context;
    const Sizes s = *j->sizes;
    long down = output_side(&s, s.height), across = output_side(&s, s.width);
    float *canvas = j->scratch + thread * s.thread_floats;
    paint(&s, j->input + image * s.height * s.width * s.inputs, canvas);
    for (long y = 0; y < down; y++) {
        Matrix a = patches(&s, canvas + y * padded(&s, s.width) * s.inputs, canvas + s.canvas);
        Matrix c = row_major(j->output + (image * down + y) * across * s.outputs, s.outputs);
        Matrix b = row_major(j->filters, s.outputs);
        multiply((Product){across, s.outputs, depth(&s), a, b, c, false, false});
    }
}

static void backward_part(const void *context, long part, long thread) {
    const Job *j = context;
    const Sizes s = *j->sizes;
    long down = output_side(&s, s.height), across = output_side(&s, s.width);
    long first = s.images * part / s.parts, end = s.images * (part + 1) / s.parts;
    float *canvas = j->scratch + thread * s.thread_floats;
    Matrix sum = row_major(j->filters + part * depth(&s) * s.outputs, s.outputs);
    for (long image = first; image < end; image++) {
        paint(&s, j->input + image * s.height * s.width * s.inputs, canvas);
        for (long y = 0; y < down; y++) {
            Matrix a = patches(&s, canvas + y * padded(&s, s.width) * s.inputs, canvas + s.canvas);
            Matrix grad = row_major(j->output + (image * down + y) * across * s.outputs, s.outputs);
            bool add = image > first || y > 0;
            multiply((Product){depth(&s), s.outputs, across, a, grad, sum, true, add});
        }
    }
}

/* `filters` has a column for each output channel: its weights, and then its bias. */
void stem_forward(const Sizes *s, float *scratch, const float *input, float *filters,
                  float *output) {
    parallel_for(s->threads, s->images, forward_image, &(Job){s, scratch, input, filters, output});
}

/* Each part of the batch gets a gradient of `filters`, for the caller to sum. */
void stem_backward(const Sizes *s, float *scratch, const float *input, float *grad_output,
                   float *grad_filters) {
    Job j = {s, scratch, input, grad_filters, grad_output};
    parallel_for(s->threads, s->parts, backward_part, &j);
}
