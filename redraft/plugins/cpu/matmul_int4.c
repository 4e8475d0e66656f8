// x [rows, inputs] times 4-bit weights, with x rounded to int8 in chunks of 32 inputs.
//
// A chunk of a panel is eight lines, which alternate between the panel's halves. A line has four
// bytes for each output: four inputs' codes in their low nibbles, and the next four in the high.
// A chunk is unpacked once, into registers, so a further row costs only its multiplications.
#include <stdlib.h>

#include "matmul.h"

enum {
    CHUNK = 32,
    CHUNK_BYTES = CHUNK * PANEL / 2,
    AT_ONCE = LANES == 8 ? 1 : 2,  // vectors of outputs. Each takes 8 registers, and AVX2 has 16
    ROWS_OF_A_TASK = 8,            // that rounds x
};

typedef struct {
    int32_t quads[CHUNK / 4];  // the levels, in int8
    int32_t offset;            // what makes up for a code's being its level plus 8
    float scale;
} Chunk;

typedef struct {
    Product product;
    BlockScales scales;
    Chunk *x;  // [chunks, rows]
    int64_t chunks;
} Job;

static void round_rows(void *argument, size_t task) {
    const Job *job = argument;
    const int64_t rows = job->product.rows, end = minimum((task + 1) * ROWS_OF_A_TASK, rows);
    float scratch[job->product.inputs];
    for (int64_t row = task * ROWS_OF_A_TASK; row < end; row++) {
        const float *from = input_row(&job->product, row, scratch);
        for (int64_t index = 0; index < job->chunks; index++, from += CHUNK) {
            Chunk *chunk = job->x + index * rows + row;
            int8_t *levels = (int8_t *)chunk->quads;
            const float peak = peak_of(from, CHUNK);
            for (int i = 0; i < CHUNK; i += LANES)
                *(Chars *)(levels + i) = narrowed(rounded(from + i, peak, INT8_MAX));
            int32_t sum = 0;
            for (int i = 0; i < CHUNK; i++) sum += levels[i];
            chunk->offset = -8 * sum;
            chunk->scale = peak / INT8_MAX;
        }
    }
}

// The eight vectors of codes of a chunk, for the outputs from `output` on within the panel.
INLINE void unpack(const char *chunk, int output, Bytes codes[8]) {
    const char *first = chunk + output / HALF * LINE + output % HALF * 4;
    UNROLL for (int i = 0; i < 4; i++) {
        const Ints both = *(const Ints *)(first + 2 * i * LINE);
        codes[2 * i] = (Bytes)(both & 0x0F0F0F0F);
        codes[2 * i + 1] = (Bytes)(both >> 4 & 0x0F0F0F0F);
    }
}

// One sweep over a panel, for AT_ONCE vectors of outputs from `output` on.
INLINE void sweep(const Job *job, int64_t panel, int output) {
    const int64_t rows = job->product.rows, blocks = job->scales.blocks;
    const int64_t chunks_of_a_block = job->chunks / blocks;
    const int64_t scale_bytes = job->scales.is_fp16 ? 2 : 4;
    const char *weights = job->product.weights + panel * job->chunks * CHUNK_BYTES;
    const char *stored = job->scales.data + (panel * blocks * PANEL + output) * scale_bytes;
    // Where there are several sweeps, each fetches its share of the next panel.
    const int64_t share = CHUNK_BYTES * AT_ONCE * LANES / PANEL;
    const char *ahead = weights + (share == CHUNK_BYTES ? PREFETCHED : job->chunks * CHUNK_BYTES);
    ahead += job->chunks * CHUNK_BYTES * output / PANEL;
    const Chunk *x = job->x;
    Floats totals[rows][AT_ONCE];
    memset(totals, 0, sizeof totals);

    for (int64_t block = 0; block < blocks; block++, stored += PANEL * scale_bytes) {
        __builtin_prefetch(stored + PREFETCHED / 4, 0, 2);
        Floats scales[AT_ONCE];
        UNROLL for (int v = 0; v < AT_ONCE; v++)
            scales[v] = job->scales.is_fp16 ? from_fp16(stored + 2 * v * LANES)
                                            : ((const Floats *)stored)[v];
        for (int64_t left = chunks_of_a_block; left; left--, weights += CHUNK_BYTES) {
            UNROLL for (int i = 0; i < share / LINE; i++, ahead += LINE)
                __builtin_prefetch(ahead, 0, 2);
            Bytes codes[AT_ONCE][8];
            UNROLL for (int v = 0; v < AT_ONCE; v++) unpack(weights, output + v * LANES, codes[v]);
            for (int64_t row = 0; row < rows; row++, x++) {
                const Ints offset = (Ints){0} + x->offset;
                UNROLL for (int v = 0; v < AT_ONCE; v++) {
                    const Ints sums = add_nibble_products(offset, codes[v], x->quads);
                    const Floats scale = scales[v] * x->scale;
                    totals[row][v] += __builtin_convertvector(sums, Floats) * scale;
                }
            }
        }
    }
    for (int64_t row = 0; row < rows; row++)
        for (int v = 0; v < AT_ONCE; v++)
            store(&job->product, row, panel * PANEL + output + v * LANES, totals[row][v]);
}

static void multiply_panel(void *job, size_t panel) {
    for (int output = 0; output < PANEL; output += AT_ONCE * LANES) sweep(job, panel, output);
}

Status multiply_int4(Call call, Product product, BlockScales scales) {
    Job job = {.product = product, .scales = scales, .chunks = product.inputs / CHUNK};
    if (!product.rows) return NULL;
    if (!(job.x = malloc(product.rows * job.chunks * sizeof *job.x))) return out_of_memory();
    Status failure = in_parallel(call, round_rows, ceil_div(product.rows, ROWS_OF_A_TASK), &job);
    if (!failure)
        failure = in_parallel(call, multiply_panel, ceil_div(product.outputs, PANEL), &job);
    free(job.x);
    return failure;
}
