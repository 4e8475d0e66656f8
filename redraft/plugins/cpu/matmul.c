// x [rows, inputs] times weights of 16, 12 or 8 bits, which are widened in registers.
//
// A 16-bit line is one input's, and is multiplied in fp32. In bf16, outputs j and 16 + j share a
// word, so that a shift and a mask widen them. bf12 is decoded to bf16. An int8 line has two
// inputs' weights side by side, and is multiplied with x in int16, of which one instruction takes
// twice as many as of floats.
#include <stdlib.h>

#include "matmul.h"

enum { BLOCK = 128 };  // inputs that share a scale in int16. Over 512 their sum could overflow

typedef struct {
    Product product;
    void *tiled;      // x in tiles of rows, each [quads, its rows, 4] or [pairs of int16, its rows]
    float *x_scales;  // [rows, blocks]: the scale of each block of x in int16
    int64_t tiles, lines, blocks;
} Job;

// What one sweep over a panel computes: some rows, for the outputs from `lane` and 16 + `lane` on.
typedef struct {
    int64_t row, panel, lane, stride;
    const char *ahead;  // to prefetch, `stride` further with each line
} Pass;

// The rows are shared evenly among the tiles.
INLINE int64_t first_row(const Job *job, int64_t tile) {
    return tile * job->product.rows / job->tiles;
}

INLINE const char *weights_of(const Job *job, int64_t panel) {
    return job->product.weights + panel * job->lines * LINE;
}

static void store_pass(const Job *job, Pass pass, int rows, Floats sums[][2]) {
    const int64_t output = pass.panel * PANEL + pass.lane;
    for (int i = 0; i < rows; i++) {
        store(&job->product, pass.row + i, output, sums[i][0]);
        store(&job->product, pass.row + i, output + HALF, sums[i][1]);
    }
}

// Reads one vector from each half of a panel, for one of a quad's inputs.
INLINE void widen(const Job *job, WeightType type, const char *quad, int input, int lane,
                  Floats pair[2]) {
    if (type == FP16) {
        pair[0] = from_fp16(quad + input * LINE + 2 * lane);
        pair[1] = from_fp16(quad + input * LINE + 2 * (HALF + lane));
        return;
    }
    const Ints both = type == BF12 ? bf16_words(&job->product.bf12, quad, input, lane)
                                   : *(const Ints *)(quad + input * LINE + 4 * lane);
    pair[0] = (Floats)(both << 16);
    pair[1] = (Floats)(both & ~0xFFFF);
}

// `type` and `rows` are constants wherever this is inlined, so the sums stay in registers.
INLINE void pass_in_floats(const Job *job, WeightType type, int rows, Pass pass) {
    // With few rows each sum would wait for its last addition, so there are several of each.
    const int ways = rows == 1 ? 4 : rows <= 3 ? 2 : 1;
    const int lines = type == BF12 ? BF12_LINES : QUAD;  // of a quad
    const float *x = (const float *)job->tiled + pass.row * job->product.inputs;
    const char *quad = weights_of(job, pass.panel);
    Floats sums[TILE_ROWS][2], totals[TILE_ROWS][2], pair[2];
    UNROLL for (int i = 0; i < rows * ways; i++) sums[i][0] = sums[i][1] = splat(0);
    for (int64_t left = job->lines; left; left -= lines, x += QUAD * rows, quad += lines * LINE) {
        UNROLL for (int input = 0; input < QUAD; input++) {
            // One row in one pass only streams, which the hardware prefetches 6% faster.
            if (input < lines && (rows > 1 || LANES < HALF)) {
                __builtin_prefetch(pass.ahead, 0, 2);
                pass.ahead += pass.stride;
            }
            widen(job, type, quad, input, pass.lane, pair);
            UNROLL for (int i = 0; i < rows; i++) {
                Floats *sum = sums[input % ways * rows + i];
                const Floats factor = splat(x[i * QUAD + input]);
                sum[0] = multiply_add(sum[0], factor, pair[0]);
                sum[1] = multiply_add(sum[1], factor, pair[1]);
            }
        }
    }
    UNROLL for (int i = 0; i < rows; i++) UNROLL for (int half = 0; half < 2; half++) {
        UNROLL for (int way = 1; way < ways; way++) sums[i][half] += sums[way * rows + i][half];
        totals[i][half] = sums[i][half];
    }
    store_pass(job, pass, rows, totals);
}

// Sums each block in int32, and adds the blocks up in fp32 with their scales.
INLINE void pass_in_integers(const Job *job, int rows, Pass pass) {
    const int32_t *x = (const int32_t *)job->tiled + pass.row * job->lines;
    const char *line = weights_of(job, pass.panel) + 2 * pass.lane;
    Floats totals[TILE_ROWS][2];
    memset(totals, 0, rows * sizeof *totals);
    for (int64_t block = 0; block < job->blocks; block++) {
        Ints sums[TILE_ROWS][2];
        UNROLL for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = (Ints){0};
        int64_t left = minimum(BLOCK / 2, job->lines - block * (BLOCK / 2));
        do {
            __builtin_prefetch(pass.ahead, 0, 2);
            const Pairs first = from_int8(line), second = from_int8(line + 2 * HALF);
            UNROLL for (int i = 0; i < rows; i++) {
                sums[i][0] = add_products(sums[i][0], first, x[i]);
                sums[i][1] = add_products(sums[i][1], second, x[i]);
            }
            x += rows;
            line += LINE;
            pass.ahead += pass.stride;
        } while (--left);
        const float *x_scales = job->x_scales + pass.row * job->blocks + block;
        UNROLL for (int i = 0; i < rows; i++) UNROLL for (int half = 0; half < 2; half++)
            totals[i][half] +=
                __builtin_convertvector(sums[i][half], Floats) * x_scales[i * job->blocks];
    }
    store_pass(job, pass, rows, totals);
}

INLINE void multiply_panel(const Job *job, WeightType type, int64_t panel) {
    prefetch_scales(&job->product, panel);
    // Each pass over the panel fetches its share of the next, so memory is busy throughout.
    const int64_t passes = job->tiles * (HALF / LANES), bytes = job->lines * LINE;
    Pass pass = {.panel = panel, .stride = ceil_div(LINE, passes),
                 .ahead = weights_of(job, panel) + (passes > 1 ? bytes : PREFETCHED)};
    for (int64_t index = 0; index < passes; index++, pass.ahead += bytes / passes) {
        const int64_t tile = index / (HALF / LANES);
        pass.row = first_row(job, tile);
        pass.lane = index % (HALF / LANES) * LANES;
#define CASE(rows)                                                                        \
    case rows:                                                                            \
        if (rows > TILE_ROWS) break;                                                      \
        type == INT8 ? pass_in_integers(job, rows, pass) : pass_in_floats(job, type, rows, pass); \
        break;
        switch (first_row(job, tile + 1) - pass.row) {
            CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
            CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
        }
    }
}

static void bf16_panel(void *job, size_t panel) { multiply_panel(job, BF16, panel); }
static void fp16_panel(void *job, size_t panel) { multiply_panel(job, FP16, panel); }
static void int8_panel(void *job, size_t panel) { multiply_panel(job, INT8, panel); }

// Adds the products of a bf12 panel's outliers to y.
static void add_outliers(const Job *job, int64_t panel) {
    const Product *product = &job->product;
    const Bf12 *bf12 = &product->bf12;
    for (int64_t tile = 0; tile < job->tiles; tile++) {
        const int64_t first = first_row(job, tile), rows = first_row(job, tile + 1) - first;
        const float *x = (const float *)job->tiled + first * product->inputs;
        float *y = product->y + first * product->outputs;
        for (int64_t index = bf12->starts[panel]; index < bf12->starts[panel + 1]; index++) {
            const Place place = bf12->places[index];
            const float *column = x + place.input / QUAD * QUAD * rows + place.input % QUAD;
            for (int64_t i = 0; i < rows; i++)
                y[i * product->outputs + place.output] += bf12->values[index] * column[i * QUAD];
        }
    }
}

static void bf12_panel(void *argument, size_t panel) {
    const Job *job = argument;
    const Bf12 *bf12 = &job->product.bf12;
    for (int64_t index = bf12->starts[panel]; index < bf12->starts[panel + 1]; index += 4)
        __builtin_prefetch(bf12->places + index);
    __builtin_prefetch(bf12->values + bf12->starts[panel]);
    multiply_panel(job, BF12, panel);
    add_outliers(job, panel);
}

// Copies a tile of x, with its rows interleaved, so that a pass reads it from end to end.
static void tile_as_floats(void *argument, size_t tile) {
    const Job *job = argument;
    const int64_t first = first_row(job, tile), rows = first_row(job, tile + 1) - first;
    const int64_t inputs = job->product.inputs;
    float *to = (float *)job->tiled + first * inputs, scratch[inputs];
    for (int64_t i = 0; i < rows; i++) {
        const float *from = input_row(&job->product, first + i, scratch);
        for (int64_t input = 0; input < inputs; input += QUAD)
            memcpy(to + input * rows + i * QUAD, from + input, QUAD * sizeof *to);
    }
}

// The same in int16, with each two inputs of a row side by side.
static void tile_as_integers(void *argument, size_t tile) {
    const Job *job = argument;
    const int64_t first = first_row(job, tile), rows = first_row(job, tile + 1) - first;
    const int64_t inputs = job->product.inputs;
    float scratch[inputs];
    for (int64_t row = first; row < first + rows; row++) {
        const float *x = input_row(&job->product, row, scratch);
        int32_t *to = (int32_t *)job->tiled + first * job->lines + row - first;
        for (int64_t block = 0; block < job->blocks; block++) {
            const int64_t count = minimum(BLOCK, inputs - block * BLOCK);
            const float *from = x + block * BLOCK;
            float padded[BLOCK];
            int16_t levels[BLOCK];
            if (count < BLOCK) from = memcpy(memset(padded, 0, sizeof padded), from, 4 * count);
            const float peak = peak_of(from, BLOCK);
            job->x_scales[row * job->blocks + block] = peak / INT16_MAX;
            for (int i = 0; i < BLOCK; i += LANES)
                *(Shorts *)(levels + i) =
                    __builtin_convertvector(rounded(from + i, peak, INT16_MAX), Shorts);
            for (int64_t i = 0; i < count; i += 2, to += rows) memcpy(to, levels + i, sizeof *to);
        }
    }
}

Status multiply(Call call, Product product) {
    static const Work panels[] = {
        [BF16] = bf16_panel, [BF12] = bf12_panel, [FP16] = fp16_panel, [INT8] = int8_panel};
    const int64_t rows = product.rows;
    const int is_int8 = product.type == INT8;
    const int64_t words = is_int8 ? product.inputs / 2 : product.inputs;  // of a tiled row of x
    const int64_t lines = product.type == BF12 ? words / QUAD * BF12_LINES : words;
    Job job = {.product = product, .lines = lines, .tiles = ceil_div(rows, TILE_ROWS),
               .blocks = ceil_div(product.inputs, BLOCK)};
    if (!rows) return NULL;
    if (!(job.tiled = malloc(4 * rows * (words + job.blocks)))) return out_of_memory();
    job.x_scales = (float *)job.tiled + rows * words;
    Status failure =
        in_parallel(call, is_int8 ? tile_as_integers : tile_as_floats, job.tiles, &job);
    if (!failure)
        failure = in_parallel(call, panels[product.type], ceil_div(product.outputs, PANEL), &job);
    free(job.tiled);
    return failure;
}
