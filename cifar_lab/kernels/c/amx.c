/* 3x3 convolution on AMX, for channels-last float32: products in bf16, and sums in float32.
 *
 * A slab holds 32 channels of the same pixel in 32 images. So each tap is a plain matrix product,
 * and a tap beyond the edge is left out, which saves 40% on a map of 3 x 3.
 *
 * A line is one row of pixels in 32 images. Each team, which is one thread, takes a share of all
 * lines. It rounds them into a ring that fits its cache, and multiplies them a chunk at a time.
 */
#include "slabs.h"
#include "threads.h"

typedef struct {
    long height, width, channels;
} Map;

/* Mirrors Layout in amx.py, which explains the fields. */
typedef struct {
    Map input, output;
    long images, pool, threads, teams, chunk, team_slabs;
} Layout;

typedef struct {
    const Layout *layout;
    const float *input, *weight, *bias, *grad_output;
    float *output, *grad_input, *grad_weight;
    uint32_t *winners;
    Slab *scratch; /* the filters, and then for each team its gradient of them and its rings */
} Job;

typedef struct {
    Slab *data;
    Map map;
    long lines;
} Ring;

INLINE long slabs(Map m) { return divide_up(m.channels, SIDE); }

INLINE long filter_slabs(const Layout *l) { return 9 * slabs(l->input) * slabs(l->output); }

INLINE Slab *team_memory(const Job *j, long team) {
    return j->scratch + filter_slabs(j->layout) + team * j->layout->team_slabs;
}

/* It holds a chunk, the line above, and the two below that a pooled window may need. */
INLINE Ring new_ring(const Layout *l, Map m, Slab **memory) {
    Ring ring = {*memory, m, l->chunk + 3};
    *memory += ring.lines * m.width * slabs(m);
    return ring;
}

INLINE Slab *line_in(Ring r, long line) {
    return r.data + line % r.lines * r.map.width * slabs(r.map);
}

INLINE bool inside(long place, long size) { return (unsigned long)place < (unsigned long)size; }

INLINE long offset(Map m, long image, long y, long x) {
    return ((image * m.height + y) * m.width + x) * m.channels;
}

INLINE Map pooled(const Layout *l) {
    return (Map){l->output.height >> l->pool, l->output.width >> l->pool, l->output.channels};
}

/* A word for each 16 channels: where the lower row won, and where the right column did. */
INLINE uint32_t *winners_at(const Job *j, long image, long y, long x) {
    Map m = pooled(j->layout);
    return j->winners + ((y * m.width + x) * j->layout->images + image) * (m.channels / 16);
}

#define PLACE(line) long first = line / l->input.height * SIDE, y = line % l->input.height

/* Rounding: of the filters, and of lines into rings. */

/* Going backward, the inputs and the outputs swap roles, and the filter is turned half round. */
static void round_filters(const void *context, long task, long thread) {
    const Job *j = context;
    Map in = j->layout->input, out = j->layout->output;
    long o = task / slabs(in), i = task % slabs(in);
    for (long tap = 0; tap < 9; tap++) {
        Slab plain;
        for (long row = 0, filter = o * SIDE; row < SIDE; row++, filter++)
            plain.rows[row] = row_of(j->weight + (filter * 9 + tap) * in.channels + i * SIDE,
                                     filter < out.channels ? in.channels - i * SIDE : 0);
        if (j->output) transpose(&plain, j->scratch + (o * 9 + tap) * slabs(in) + i);
        else interleave(&plain, j->scratch + (i * 9 + 8 - tap) * slabs(out) + o);
    }
}

static void round_line(const Layout *l, const float *images, Ring ring, long line) {
    PLACE(line);
    Map m = ring.map;
    for (long n = 0; n < SIDE; n++) {
        const float *from = images + offset(m, first + n, y, 0);
        long channels = first + n < l->images ? m.channels : 0, next = offset(m, 1, 0, 0);
        Slab *to = line_in(ring, line);
        for (long x = 0; x < m.width; x++, from += m.channels)
            for (long c = 0; c < m.channels; c += SIDE, to++) {
                __builtin_prefetch(from + c + next, 0, 2);
                __builtin_prefetch(from + c + next + LINE, 0, 2);
                to->rows[n] = row_of(from + c, channels - c);
            }
    }
}

/* The gradient before pooling: each value goes to the pixel that won, and the others get zero. */
static void unpool_line(const Job *j, Ring ring, long line) {
    const Layout *l = j->layout;
    PLACE(line);
    Map m = pooled(l);
    for (long n = 0; n < SIDE; n++) {
        long image = min(first + n, l->images - 1), next = offset(m, 1, 0, 0);
        const float *from = j->grad_output + offset(m, image, y / 2, 0);
        Slab *to = line_in(ring, line);
        for (long x = 0; x < m.width; x++, from += m.channels, to += slabs(m)) {
            const uint32_t *words = winners_at(j, image, y / 2, x);
            for (long c = 0; c < m.channels; c += SIDE, to++, words += 2) {
                __builtin_prefetch(from + c + next, 0, 2);
                __builtin_prefetch(from + c + next + LINE, 0, 2);
                __m512i grad = row_of(from + c, first + n < l->images ? m.channels - c : 0);
                uint32_t low = words[0], high = words[c + 16 < m.channels];
                uint32_t lower = low >> 16 | (high & 0xffff0000);
                uint32_t right = (low & 0xffff) | high << 16;
                uint32_t here = y % 2 ? lower : ~lower;
                to->rows[n] = _mm512_maskz_mov_epi16(here & ~right, grad);
                to[slabs(m)].rows[n] = _mm512_maskz_mov_epi16(here & right, grad);
            }
        }
    }
}

/* Products. */

/* Memory that is fetched a little with each product, since a burst would stall the products. */
typedef struct {
    const char *next, *end;
    long step;
} Ahead;

INLINE void fetch(Ahead *a) {
    if (a->next >= a->end) return;
    __builtin_prefetch(a->next, 0, 2);
    __builtin_prefetch(a->next + 64, 0, 2);
    a->next += a->step;
}

INLINE void convolve_pixel(Ring from, const Slab *filters, long line, long y, long x, Sums *sums,
                           Ahead *results, Ahead *next_filters) {
    long depth = slabs(from.map), left = x > 0 ? x - 1 : 0, right = min(x + 2, from.map.width);
    start_sums(NULL);
    for (long dy = -1; dy <= 1; dy++) {
        if (!inside(y + dy, from.map.height)) continue;
        const Slab *pixels = line_in(from, line + dy) + left * depth;
        const Slab *taps = filters + (3 * dy + 4 + left - x) * depth;
        for (long k = 0; k < (right - left) * depth; k++) {
            add_product(pixels + k, taps + k);
            fetch(results);
            fetch(next_filters);
        }
    }
    store_sums(sums);
}

/* The largest of a window's four sums. As in torch the first of equals wins, or a NaN. */
INLINE __m512 largest_sum(const Sums window[4], long row, long half, uint32_t *word) {
    __m512 best = sums_at(window, row, half);
    uint32_t wins[4];
    UNROLL for (int k = 1; k < 4; k++) {
        __m512 other = sums_at(window + k, row, half);
        __mmask16 is_number = _mm512_cmp_ps_mask(best, best, _CMP_ORD_Q);
        wins[k] = _mm512_mask_cmp_ps_mask(is_number, other, best, _CMP_NLE_UQ);
        best = _mm512_mask_mov_ps(best, wins[k], other);
    }
    *word = (wins[2] | wins[3]) << 16 | wins[3] | (wins[1] & ~wins[2]);
    return best;
}

/* Writes a line of the output or of the input's gradient, in the 32 channels from `c` on. */
INLINE void convolve_line(const Job *j, Ring from, Map m, float *target, bool pool, long line,
                          long c, Ahead *next_filters) {
    const Layout *l = j->layout;
    PLACE(line);
    if ((pool && y % 2) || y >> pool >= m.height) return;
    const Slab *filters = j->scratch + c / SIDE * 9 * slabs(from.map);
    long count = min(SIDE, l->images - first), size = offset(m, 1, 0, 0);
    for (long x = 0; x < m.width; x++) {
        float *to = target + offset(m, first, y >> pool, x) + c;
        Ahead results = {(char *)to, (char *)(to + count * size), size * sizeof(float)};
        Sums sums[4];
        for (long k = 0; k < (pool ? 4 : 1); k++)
            convolve_pixel(from, filters, line + k / 2, y + k / 2, (x << pool) + k % 2, sums + k,
                           &results, next_filters);
        for (long half = 0, at = c; half < 2 && at < m.channels; half++, at += 16) {
            __mmask16 lanes = first_lanes(m.channels - at);
            __m512 bias = j->bias ? _mm512_loadu_ps(j->bias + at) : _mm512_setzero_ps();
            uint32_t *word = pool ? winners_at(j, first, y / 2, x) + at / 16 : NULL;
            for (long n = 0; n < count; n++) {
                __m512 sum = pool ? largest_sum(sums, n, half, word + n * (m.channels / 16))
                                  : sums_at(sums, n, half);
                _mm512_mask_storeu_ps(to + n * size + 16 * half, lanes, sum + bias);
            }
        }
    }
}

INLINE void convolve(const Job *j, Ring from, Map m, float *to, bool pool, long begin, long end) {
    for (long c = 0, panel = 9 * slabs(from.map); c < m.channels; c += SIDE) {
        const Slab *next = j->scratch + (c / SIDE + 1) % slabs(m) * panel;
        Ahead filters = {(char *)next, (char *)(next + panel), 128};
        for (long line = begin; line < end; line++)
            convolve_line(j, from, m, to, pool, line, c, &filters);
    }
}

static void add_grad_filters(const Layout *l, Ring inputs, Ring grads, Sums *sums, bool add,
                             long begin, long end) {
    Map in = l->input, out = l->output;
    for (long i = 0; i < slabs(in); i++)
        for (long o = 0; o < slabs(out); o++)
            for (long tap = 0; tap < 9; tap++, sums++) {
                long dy = tap / 3 - 1, dx = tap % 3 - 1, right = min(out.width, in.width - dx);
                Ahead next = {(char *)(sums + 1), (char *)(sums + 2), 128};
                start_sums(add ? sums : NULL);
                for (long line = begin; line < end; line++) {
                    long y = line % in.height;
                    if (y >= out.height || !inside(y + dy, in.height)) continue;
                    const Slab *pixels = line_in(inputs, line + dy) + dx * slabs(in) + i;
                    const Slab *grad = line_in(grads, line) + o;
                    for (long x = dx < 0; x < right; x++) {
                        add_product(pixels + x * slabs(in), grad + x * slabs(out));
                        fetch(&next), fetch(&next);
                    }
                }
                store_sums(sums);
            }
}

/* Adds the teams' gradients in order, and turns them as the weight lies. */
static void write_grad_weight(const void *context, long task, long thread) {
    const Job *j = context;
    const Layout *l = j->layout;
    long inputs = l->input.channels, i = task / slabs(l->output), o = task % slabs(l->output);
    for (long tap = 0; tap < 9; tap++)
        for (long k = 0; k < 4; k++) {
            __m512 tile[16] = {0};
            __m512i turned[16];
            for (long team = 0; team < l->teams; team++) {
                const Sums *sums = (Sums *)team_memory(j, team) + task * 9 + tap;
                UNROLL for (int row = 0; row < 16; row++) tile[row] += sums->tiles[k][row];
            }
            transpose_tile((__m512i *)tile, turned);
            long c = i * SIDE + k / 2 * 16, filter = o * SIDE + k % 2 * 16;
            for (long row = 0; row < 16 && filter < l->output.channels; row++, filter++)
                _mm512_mask_storeu_epi32(j->grad_weight + (filter * 9 + tap) * inputs + c,
                                         first_lanes(inputs - c), turned[row]);
        }
}

/* A team's share. `ready` is the first line that its rings do not hold yet. */

#define EACH_CHUNK \
    long lines = divide_up(l->images, SIDE) * l->input.height; \
    long stop = lines * (team + 1) / l->teams; \
    for (long begin = lines * team / l->teams, ready = begin - (begin > 0), end; \
         end = min(begin + l->chunk, stop), begin < stop; begin = end)

static void run_forward(const void *context, long team, long thread) {
    const Job *j = context;
    const Layout *l = j->layout;
    Slab *memory = team_memory(j, team);
    Ring inputs = new_ring(l, l->input, &memory);
    configure_tiles();
    EACH_CHUNK {
        for (; ready < min(end + 1 + l->pool, lines); ready++)
            round_line(l, j->input, inputs, ready);
        if (l->pool) convolve(j, inputs, pooled(l), j->output, true, begin, end);
        else convolve(j, inputs, l->output, j->output, false, begin, end);
    }
    _tile_release();
}

static void run_backward(const void *context, long team, long thread) {
    const Job *j = context;
    const Layout *l = j->layout;
    Slab *memory = team_memory(j, team) + 2 * filter_slabs(l), turned;
    Ring inputs = new_ring(l, l->input, &memory), grads = new_ring(l, l->output, &memory);
    Ring paired = new_ring(l, l->output, &memory);
    bool add = false;
    configure_tiles();
    EACH_CHUNK {
        for (; ready < min(end + 1, lines); ready++) {
            if (j->grad_weight) {
                round_line(l, j->input, inputs, ready);
                Slab *each = line_in(inputs, ready);
                for (long k = 0; k < l->input.width * slabs(l->input); k++)
                    interleave(each + k, &turned), transpose(&turned, each + k);
            }
            if (ready % l->input.height >= l->output.height) continue;
            if (l->pool) unpool_line(j, grads, ready);
            else round_line(l, j->grad_output, grads, ready);
            for (long k = 0; j->grad_weight && k < l->output.width * slabs(l->output); k++)
                interleave(line_in(grads, ready) + k, line_in(paired, ready) + k);
        }
        if (j->grad_input) convolve(j, grads, l->input, j->grad_input, false, begin, end);
        if (j->grad_weight)
            add_grad_filters(l, inputs, paired, (Sums *)team_memory(j, team), add, begin, end);
        add = true;
    }
    _tile_release();
}

/* `bias` may be null. */
void amx_forward(const Layout *l, Slab *scratch, const float *input, const float *weight,
                 const float *bias, float *output, uint32_t *winners) {
    Job j = {l, input, weight, bias, .output = output, .winners = winners, .scratch = scratch};
    parallel_for(l->threads, filter_slabs(l) / 9, round_filters, &j);
    parallel_for(l->threads, l->teams, run_forward, &j);
}

/* Either gradient may be null. */
void amx_backward(const Layout *l, Slab *scratch, const float *input, const float *weight,
                  const float *grad_output, uint32_t *winners, float *grad_input,
                  float *grad_weight) {
    Job j = {l, input, weight, .grad_output = grad_output, .grad_input = grad_input,
             .grad_weight = grad_weight, .winners = winners, .scratch = scratch};
    if (grad_input) parallel_for(l->threads, filter_slabs(l) / 9, round_filters, &j);
    parallel_for(l->threads, l->teams, run_backward, &j);
    if (grad_weight) parallel_for(l->threads, filter_slabs(l) / 9, write_grad_weight, &j);
}
