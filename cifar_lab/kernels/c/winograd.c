/* 3x3 convolution by Winograd's method, on channels-last float32 images and filters.
 *
 * Tiles of the input and the filters are transformed to planes. There the convolution is one matrix
 * product for each plane, and a last transform gives tiles of the output.
 *
 * The batch is split among teams, and a team takes its images a block at a time. Narrow layers have
 * a team for each thread, whose planes then stay in its cache. Wide layers have one team of all
 * threads, and so only one gradient of the filters. The caller owns all memory.
 */
#include "multiply.h"
#include "pool.h"
#include "threads.h"

/* Mirrors Layout in layout.py, which explains the fields. */
typedef struct {
    Grid input, output;
    long images, pool, planes, threads, teams, block;
    long strip, plane, filter_plane, canvas, team_floats;
} Layout;

typedef struct {
    const Layout *layout;
    const Transforms *transforms;
    const float *input, *weight, *bias, *grad_output;
    float *output, *grad_input, *grad_weight;
    uint32_t *winners;
    float *scratch;
    /* What a team adds: */
    Planes filters, grad_filters, ins, outs;
    float *canvases;
    long first, count; /* the images of the block */
    bool add;          /* whether grad_filters holds the sum of earlier blocks */
} Job;

INLINE long size(Grid g) { return g.height * g.width * g.channels; }

INLINE long tiles(const Layout *l) { return l->output.down * l->output.across; }

/* Filters. A task takes LINE filters of LINE channels, as a tall image with a tile for each. */

INLINE Planes filter_planes(const Layout *l, float *data, long rows) {
    return (Planes){{data, LINE, (rows + 1) * LINE}, l->filter_plane};
}

INLINE long filter_tasks(const Layout *l) {
    return divide_up(l->input.channels, LINE) * divide_up(l->output.channels, LINE);
}

static Grid filter_grid(long task, long rows, long columns, long *row, long *column) {
    *row = task % divide_up(rows, LINE) * LINE, *column = task / divide_up(rows, LINE) * LINE;
    long count = min(LINE, rows - *row);
    return (Grid){3 * count, 3, min(LINE, columns - *column), columns, count, 1};
}

/* To planes with a row for each output channel, as the weight has. */
static void transform_filters(const void *context, long task, long thread) {
    const Job *j = context;
    long inputs = j->layout->input.channels, row, column;
    Grid g = filter_grid(task, j->layout->output.channels, inputs, &row, &column);
    j->transforms->filters(&g, j->weight + row * 9 * inputs + column,
                           planes_at(j->filters, row, column));
}

/* To planes with a row for each input channel. */
static void transpose_filters(const void *context, long task, long thread) {
    const Job *j = context;
    long inputs = j->layout->input.channels, row, column;
    Grid g = filter_grid(task, inputs, j->layout->output.channels, &row, &column);
    float turned[LINE][9][LINE];
    for (long o = 0; o < g.channels; o++)
        for (long tap = 0; tap < 9; tap++) {
            const float *from = j->weight + ((column + o) * 9 + tap) * inputs + row;
            _Pragma("GCC unroll 4") for (long i = 0; i < g.down; i++) turned[i][tap][o] = from[i];
        }
    g.pixel = LINE;
    j->transforms->filters(&g, turned[0][0], planes_at(j->filters, row, column));
}

static void write_grad_weight(const void *context, long task, long thread) {
    const Job *j = context;
    long inputs = j->layout->input.channels, row, column;
    Grid g = filter_grid(task, j->layout->output.channels, inputs, &row, &column);
    j->transforms->grad_filters(&g, planes_at(j->grad_filters, row, column), NULL,
                                j->grad_weight + row * 9 * inputs + column);
}

/* The stages of a block. A task is an image, or a plane. */

static void read_input(const void *context, long i, long thread) {
    const Job *j = context;
    const Layout *l = j->layout;
    j->transforms->input(&l->input, j->input + (j->first + i) * size(l->input),
                         planes_at(j->ins, i * tiles(l), 0));
}

static void multiply_forward(const void *context, long p, long thread) {
    const Job *j = context;
    const Layout *l = j->layout;
    multiply((Product){j->count * tiles(l), l->output.channels, l->input.channels,
                       plane(j->ins, p), plane(j->filters, p), plane(j->outs, p), false, false});
}

static void write_output(const void *context, long i, long thread) {
    const Job *j = context;
    const Layout *l = j->layout;
    long image = j->first + i;
    float *full = l->pool ? j->canvases + thread * l->canvas : j->output + image * size(l->output);
    j->transforms->output(&l->output, planes_at(j->outs, i * tiles(l), 0), j->bias, full);
    if (l->pool)
        pool(l->output, full, j->output + image * size(l->output) / 4,
             j->winners + image * winner_words(&l->output));
}

static void read_grad_output(const void *context, long i, long thread) {
    const Job *j = context;
    const Layout *l = j->layout;
    long image = j->first + i;
    const float *grad = j->grad_output + image * size(l->output) / (l->pool ? 4 : 1);
    float *canvas = j->canvases + thread * l->canvas;
    if (l->pool) unpool(l->output, grad, j->winners + image * winner_words(&l->output), canvas);
    j->transforms->grad_output(&l->output, l->pool ? canvas : grad,
                               planes_at(j->outs, i * tiles(l), 0));
    if (j->grad_weight) read_input(j, i, thread);
}

/* The input's plane is read, and then replaced by its gradient. */
static void multiply_backward(const void *context, long p, long thread) {
    const Job *j = context;
    const Layout *l = j->layout;
    long rows = j->count * tiles(l), inputs = l->input.channels, outputs = l->output.channels;
    Matrix in = plane(j->ins, p), out = plane(j->outs, p);
    if (j->grad_weight)
        multiply((Product){outputs, inputs, rows, out, in, plane(j->grad_filters, p), true,
                           j->add});
    if (j->grad_input)
        multiply((Product){rows, inputs, outputs, out, plane(j->filters, p), in, false, false});
}

static void write_grad_input(const void *context, long i, long thread) {
    const Job *j = context;
    const Layout *l = j->layout;
    j->transforms->grad_input(&l->input, planes_at(j->ins, i * tiles(l), 0), NULL,
                              j->grad_input + (j->first + i) * size(l->input));
}

/* Whole batches. Scratch memory holds the filters, then for each team its planes, its threads'
 * canvases and, in the backward pass, its gradient of the filters. */

static void run_team(const void *context, long team, long thread) {
    Job j = *(const Job *)context;
    const Layout *l = j.layout;
    long threads = l->threads / l->teams, end = l->images * (team + 1) / l->teams;
    float *own = j.scratch + l->planes * l->filter_plane + team * l->team_floats;
    j.ins = (Planes){{own, LINE, l->strip}, l->plane};
    j.outs = planes_at(j.ins, 0, divide_up(l->input.channels, LINE) * LINE);
    j.canvases = own + l->planes * l->plane;
    j.grad_filters = filter_planes(l, j.canvases + threads * l->canvas, l->output.channels);
    for (j.first = l->images * team / l->teams; j.first < end; j.first += l->block, j.add = true) {
        j.count = min(l->block, end - j.first);
        parallel_for(threads, j.count, j.output ? read_input : read_grad_output, &j);
        parallel_for(threads, l->planes, j.output ? multiply_forward : multiply_backward, &j);
        if (j.output || j.grad_input)
            parallel_for(threads, j.count, j.output ? write_output : write_grad_input, &j);
    }
    if (j.grad_weight) {
        j.grad_weight += team * 9 * l->input.channels * l->output.channels;
        parallel_for(threads, filter_tasks(l), write_grad_weight, &j);
    }
}

/* `bias` may be null. */
void winograd_forward(const Layout *l, const Transforms *transforms, float *scratch,
                      const float *input, const float *weight, const float *bias, float *output,
                      uint32_t *winners) {
    Job j = {l, transforms, input, weight, bias, .output = output, .winners = winners,
             .scratch = scratch, .filters = filter_planes(l, scratch, l->input.channels)};
    parallel_for(l->threads, filter_tasks(l), transpose_filters, &j);
    parallel_for(l->threads, l->teams, run_team, &j);
}

/* Either gradient may be null. Each team writes a grad_weight of its own, for the caller to sum. */
void winograd_backward(const Layout *l, const Transforms *transforms, float *scratch,
                       const float *input, const float *weight, const float *grad_output,
                       uint32_t *winners, float *grad_input, float *grad_weight) {
    Job j = {l, transforms, input, weight, .grad_output = grad_output, .grad_input = grad_input,
             .grad_weight = grad_weight, .winners = winners, .scratch = scratch,
             .filters = filter_planes(l, scratch, l->output.channels)};
    if (grad_input) parallel_for(l->threads, filter_tasks(l), transform_filters, &j);
    parallel_for(l->threads, l->teams, run_team, &j);
}
