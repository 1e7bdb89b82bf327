/* BatchNorm, 2x2 max-pooling and an activation, in that order, on channels-last float32 images.
 *
 * Each direction takes two passes over memory: one for the sums, and one to apply them. The
 * backward pass needs the input alone, and computes the rest again. Sums are taken over parts of
 * the batch and then added in order, so they do not depend on the number of threads.
 */
#include <math.h>

#include "activations.h"
#include "threads.h"

#define AHEAD 2048 /* floats from an access to its prefetch */
#define SETS 4     /* of running sums, so that a pixel need not wait for the one before */

/* Mirrors Sizes in batch_norm.py, which explains the fields. */
typedef struct {
    long pixels, width, channels, pool, activation, part, threads;
} Sizes;

typedef struct {
    Sizes sizes;
    const float *input, *grad_output;
    const float *mean, *scale, *shift; /* the norm is (input - mean) * scale + shift */
    const float *offset, *slope;       /* the gradient's share through the mean and the variance */
    float *sums, *result;
    const float *skip; /* added before the activation, if not null */
    float *grad_skip;
} Job;

INLINE long parts(const Sizes *s, long pixels) { return divide_up(pixels, s->part); }

INLINE long outputs(const Sizes *s) { return s->pool ? s->pixels / 4 : s->pixels; }

/* Where the window of an output pixel starts, and its corners from there. */
INLINE long window_start(Sizes s, long pixel) {
    return (s.pool ? 2 * (pixel + pixel / (s.width / 2) * (s.width / 2)) : pixel) * s.channels;
}

INLINE long corner(Sizes s, int k) { return (k / 2 * s.width + k % 2) * s.channels; }

/* The processor's own prefetching starts anew on every page. */
INLINE Floats stream(const float *address) {
    __builtin_prefetch(address + AHEAD);
    return VECTOR(address);
}

/* The activation's input. Also gives the window less the mean, and the winner's place in it. */
INLINE Floats normalize(const Job *j, long at, long c, Floats centered[4], Ints *winner) {
    Floats normal[4];
    UNROLL for (int k = 0; k < 4; k++) {
        centered[k] = stream(j->input + at + corner(j->sizes, k) + c) - VECTOR(j->mean + c);
        normal[k] = centered[k] * VECTOR(j->scale + c) + VECTOR(j->shift + c);
        if (!j->sizes.pool) return normal[0];
    }
    return largest(normal, winner);
}

#define EACH_PIXEL(count) \
    for (long pixel = part * s.part, end = min(pixel + s.part, count); pixel < end; pixel++)
#define EACH_VECTOR for (long c = 0; c < s.channels; c += LANES)

static void store_sums(long channels, float sums[SETS][2 * channels], float *target) {
    for (long c = 0; c < 2 * channels; c += LANES)
        VECTOR(target + c) = VECTOR(sums[0] + c) + VECTOR(sums[1] + c) +
                             (VECTOR(sums[2] + c) + VECTOR(sums[3] + c));
}

/* Measured from the part's first pixel, so that a large mean cannot swamp the variance. */
static void sum_moments(const void *context, long part, long thread) {
    const Job j = *(const Job *)context;
    const Sizes s = j.sizes;
    const float *first = j.input + part * s.part * s.channels;
    float sums[SETS][2 * s.channels];
    memset(sums, 0, sizeof sums);
    EACH_PIXEL(s.pixels) EACH_VECTOR {
        Floats distance = stream(j.input + pixel * s.channels + c) - VECTOR(first + c);
        VECTOR(sums[pixel % SETS] + c) += distance;
        VECTOR(sums[pixel % SETS] + s.channels + c) += distance * distance;
    }
    store_sums(s.channels, sums, j.sums + part * 2 * s.channels);
}

/* Builds a task twice, so that the test for pooling leaves the inner loop. */
#define TASK(name) \
    INLINE void name##_part(const Job j, const Sizes s, long part); \
    static void name(const void *context, long part, long thread) { \
        Job j = *(const Job *)context; \
        if (j.sizes.pool) j.sizes.pool = 1, name##_part(j, j.sizes, part); \
        else j.sizes.pool = 0, name##_part(j, j.sizes, part); \
    } \
    INLINE void name##_part(const Job j, const Sizes s, long part)

TASK(write_output) {
    EACH_PIXEL(outputs(&s)) {
        long at = window_start(s, pixel);
        EACH_VECTOR {
            Floats centered[4];
            Ints winner;
            Floats normal = normalize(&j, at, c, centered, &winner);
            if (j.skip) normal += stream(j.skip + pixel * s.channels + c);
            __builtin_prefetch(j.result + pixel * s.channels + c + AHEAD, 1);
            VECTOR(j.result + pixel * s.channels + c) = activate(s.activation, normal);
        }
    }
}

INLINE Floats grad_normal(const Job *j, long pixel, long c, Floats normal) {
    Floats grad = stream(j->grad_output + pixel * j->sizes.channels + c);
    return through_activation(j->sizes.activation, normal, grad);
}

TASK(sum_gradients) {
    float sums[SETS][2 * s.channels];
    memset(sums, 0, sizeof sums);
    EACH_PIXEL(outputs(&s)) {
        long at = window_start(s, pixel);
        EACH_VECTOR {
            Floats centered[4];
            Ints winner;
            Floats normal = normalize(&j, at, c, centered, &winner);
            if (j.skip) normal += stream(j.skip + pixel * s.channels + c);
            Floats grad = grad_normal(&j, pixel, c, normal);
            if (j.skip) {
                __builtin_prefetch(j.grad_skip + pixel * s.channels + c + AHEAD, 1);
                VECTOR(j.grad_skip + pixel * s.channels + c) = grad;
            }
            if (s.pool)
                UNROLL for (int k = 1; k < 4; k++)
                    centered[0] = where(winner == k, centered[k], centered[0]);
            VECTOR(sums[pixel % SETS] + c) += grad;
            VECTOR(sums[pixel % SETS] + s.channels + c) += grad * centered[0];
        }
    }
    store_sums(s.channels, sums, j.sums + part * 2 * s.channels);
}

TASK(write_grad_input) {
    EACH_PIXEL(outputs(&s)) {
        long at = window_start(s, pixel);
        EACH_VECTOR {
            Floats centered[4];
            Ints winner;
            Floats grad = grad_normal(&j, pixel, c, normalize(&j, at, c, centered, &winner));
            Floats scale = VECTOR(j.scale + c), offset = VECTOR(j.offset + c);
            UNROLL for (int k = 0; k < 4; k++) {
                if (k && !s.pool) break;
                Floats own = s.pool ? where(winner == k, grad, ZEROS) : grad;
                __builtin_prefetch(j.result + at + corner(s, k) + c + AHEAD, 1);
                VECTOR(j.result + at + corner(s, k) + c) =
                    (own - offset - centered[k] * VECTOR(j.slope + c)) * scale;
            }
        }
    }
}

/* `moments` gets two rows: the mean, and the variance. `sums` has two rows for each part. */
void batch_norm_moments(const Sizes *s, float *sums, const float *input, float *moments) {
    long channels = s->channels, count = parts(s, s->pixels);
    parallel_for(s->threads, count, sum_moments, &(Job){*s, input, .sums = sums});
    double total[channels], squares[channels];
    for (long c = 0; c < channels; c++) total[c] = squares[c] = 0;
    for (long part = 0; part < count; part++) {
        const float *first = input + part * s->part * channels, *own = sums + part * 2 * channels;
        double pixels = min(s->part, s->pixels - part * s->part);
        for (long c = 0; c < channels; c++) { /* now from the batch's first pixel */
            double step = (double)first[c] - input[c];
            total[c] += own[c] + pixels * step;
            squares[c] += own[channels + c] + step * (2 * own[c] + pixels * step);
        }
    }
    for (long c = 0; c < channels; c++) {
        double mean = total[c] / s->pixels, variance = squares[c] / s->pixels - mean * mean;
        moments[c] = input[c] + mean;
        moments[channels + c] = variance < 0 ? 0 : variance;
    }
}

/* `weight` and `bias` may be null, here and below. */
static void affine(long channels, double eps, const float *variance, const float *weight,
                   const float *bias, float *scale, float *shift) {
    for (long c = 0; c < channels; c++) {
        scale[c] = (weight ? weight[c] : 1) / sqrt(variance[c] + eps);
        shift[c] = bias ? bias[c] : 0;
    }
}

void batch_norm_forward(const Sizes *s, double eps, const float *input, const float *moments,
                        const float *weight, const float *bias, const float *skip, float *output) {
    float scale[s->channels], shift[s->channels];
    affine(s->channels, eps, moments + s->channels, weight, bias, scale, shift);
    Job j = {*s, input, NULL, moments, scale, shift, .result = output, .skip = skip};
    parallel_for(s->threads, parts(s, outputs(s)), write_output, &j);
}

/* For moments that are the input's own. `skip` may be null, and then `grad_skip` too. */
void batch_norm_backward(const Sizes *s, double eps, float *sums, const float *input,
                         const float *moments, const float *weight, const float *bias,
                         const float *skip, const float *grad_output, float *grad_input,
                         float *grad_weight, float *grad_bias, float *grad_skip) {
    long channels = s->channels, count = parts(s, outputs(s));
    const float *variance = moments + channels;
    float scale[channels], shift[channels], offset[channels], slope[channels];
    affine(channels, eps, variance, weight, bias, scale, shift);
    Job j = {*s, input, grad_output, moments, scale, shift, offset, slope, sums, grad_input,
             skip, grad_skip};
    parallel_for(s->threads, count, sum_gradients, &j);
    double total[2 * channels];
    memset(total, 0, sizeof total);
    for (long part = 0; part < count; part++)
        for (long c = 0; c < 2 * channels; c++) total[c] += sums[part * 2 * channels + c];
    for (long c = 0; c < channels; c++) {
        grad_bias[c] = total[c];
        grad_weight[c] = total[channels + c] / sqrt(variance[c] + eps);
        offset[c] = total[c] / s->pixels;
        slope[c] = total[channels + c] / s->pixels / (variance[c] + eps);
    }
    if (skip) j.grad_output = grad_skip, j.sizes.activation = IDENTITY; /* it is past that */
    parallel_for(s->threads, count, write_grad_input, &j);
}
