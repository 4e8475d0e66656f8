// Each token's products with its chosen experts' matrices, which lie row by row as they are stored.
//
// A pair is a token with one of its experts. A task widens a few rows of one expert to fp32, and
// multiplies them by each of that expert's pairs. So a weight is read once, and an idle
// expert never.
#include <stdlib.h>

#include "host.h"
#include "vectors.h"

enum { AT_ONCE = 4, TASK_ROWS = 16 * AT_ONCE };  // rows
typedef enum { FP32_ROWS, BF16_ROWS, FP16_ROWS, INT8_ROWS, INT4_ROWS } Format;

typedef struct {
    Format format;
    const float *x;       // [pairs, columns]
    const void *weight;   // [experts, rows, columns], or codes
    const float *scales;  // [experts, rows, blocks], for codes
    float *y;             // [pairs, rows]
    int64_t rows, columns, blocks;
    const int64_t *chosen;  // each pair's expert
    int64_t *order;         // the pairs, sorted by expert
    int64_t *starts;        // where each chosen expert's pairs start in `order`, and then its end
} Job;

INLINE void widen_fp16(const uint16_t *stored, int64_t columns, float *wide) {
    int64_t i = 0;
    for (; i + LANES <= columns; i += LANES) *(Floats *)(wide + i) = from_fp16(stored + i);
    if (i == columns) return;
    uint16_t last[LANES] = {0};
    memcpy(last, stored + i, 2 * (columns - i));
    const Floats values = from_fp16(last);
    memcpy(wide + i, &values, 4 * (columns - i));
}

// Returns a row in fp32, which it writes to `wide` unless it is stored so. `row` counts through
// all the experts.
static const float *widen(const Job *job, int64_t row, float *restrict wide) {
    const int64_t columns = job->columns;
    if (job->format == FP32_ROWS) return (const float *)job->weight + row * columns;
    if (job->format == FP16_ROWS) {
        widen_fp16((const uint16_t *)job->weight + row * columns, columns, wide);
        return wide;
    }
    if (job->format == BF16_ROWS) {
        const uint16_t *stored = (const uint16_t *)job->weight + row * columns;
        for (int64_t i = 0; i < columns; i++) {
            const uint32_t bits = (uint32_t)stored[i] << 16;
            memcpy(wide + i, &bits, 4);
        }
        return wide;
    }
    if (job->format == INT8_ROWS) {
        const uint8_t *codes = (const uint8_t *)job->weight + row * columns;
        for (int64_t i = 0; i < columns; i++) wide[i] = codes[i] - 128;
    } else {
        const uint8_t *codes = (const uint8_t *)job->weight + row * columns / 2;
        for (int64_t i = 0; i < columns / 2; i++) {
            wide[2 * i] = (codes[i] & 15) - 8;
            wide[2 * i + 1] = (codes[i] >> 4) - 8;
        }
    }
    const int64_t block_size = columns / job->blocks;
    for (int64_t block = 0; block < job->blocks; block++) {
        const float scale = job->scales[row * job->blocks + block];
        for (int64_t i = 0; i < block_size; i++) wide[block * block_size + i] *= scale;
    }
    return wide;
}

// The dot product of x with each of AT_ONCE rows.
INLINE void multiply_rows(const float *x, const float **rows, int64_t columns, float *products) {
    Floats sums[AT_ONCE] = {0};
    const int64_t whole = columns / LANES * LANES;
    for (int64_t i = 0; i < whole; i += LANES) {
        const Floats inputs = *(const Floats *)(x + i);
        UNROLL for (int r = 0; r < AT_ONCE; r++) sums[r] += inputs * *(const Floats *)(rows[r] + i);
    }
    for (int r = 0; r < AT_ONCE; r++) {
        float sum = sum_of(sums[r]);
        for (int64_t i = whole; i < columns; i++) sum += x[i] * rows[r][i];
        products[r] = sum;
    }
}

// One task: TASK_ROWS rows of one expert, for all of its pairs.
static void multiply_for_expert(void *argument, size_t task) {
    const Job *job = argument;
    const int64_t columns = job->columns, tasks_per_expert = ceil_div(job->rows, TASK_ROWS);
    const int64_t *first_pair = job->order + job->starts[task / tasks_per_expert];
    const int64_t *end_pair = job->order + job->starts[task / tasks_per_expert + 1];
    const int64_t expert = job->chosen[*first_pair];
    const int64_t first_row = task % tasks_per_expert * TASK_ROWS;
    const int64_t end_row = minimum(first_row + TASK_ROWS, job->rows);
    float wide[AT_ONCE][columns], products[AT_ONCE];
    for (int64_t row = first_row; row < end_row; row += AT_ONCE) {
        const float *rows[AT_ONCE];  // any past the end repeat the last
        for (int r = 0; r < AT_ONCE; r++)
            rows[r] = widen(job, expert * job->rows + minimum(row + r, end_row - 1), wide[r]);
        for (const int64_t *pair = first_pair; pair < end_pair; pair++) {
            multiply_rows(job->x + *pair * columns, rows, columns, products);
            memcpy(job->y + *pair * job->rows + row, products, 4 * minimum(AT_ONCE, end_row - row));
        }
    }
}

// Fills the job's `order` and `starts`, and returns how many experts were chosen.
static int64_t sort_pairs(Job *job, int64_t pairs, int64_t experts) {
    int64_t sorted = 0, chosen_experts = 0;
    job->starts[0] = 0;
    for (int64_t expert = 0; expert < experts; expert++) {
        for (int64_t pair = 0; pair < pairs; pair++)
            if (job->chosen[pair] == expert) job->order[sorted++] = pair;
        if (sorted > job->starts[chosen_experts]) job->starts[++chosen_experts] = sorted;
    }
    return chosen_experts;
}

// The inputs are x [T, K, columns], the chosen experts [T, K], the weight, and any scales.
static Status multiply_chosen(Call call, Format format) {
    const Tensor x = input_of(call, 0), weight = input_of(call, 2);
    const int64_t pairs = x.size[0] * x.size[1], experts = weight.size[0];
    Job job = {.format = format, .x = x.data, .chosen = input_of(call, 1).data,
               .weight = weight.data, .rows = weight.size[1], .columns = x.size[2]};
    if (format == INT8_ROWS || format == INT4_ROWS) {
        const Tensor scales = input_of(call, 3);
        job.scales = scales.data;
        job.blocks = scales.size[2];
    }
    Status failure = output_of(call, (int64_t[]){x.size[0], x.size[1], job.rows}, 3, &job.y);
    if (failure || !pairs) return failure;
    job.order = malloc(sizeof(int64_t) * (pairs + experts + 1));
    if (!job.order) return out_of_memory();
    job.starts = job.order + pairs;
    const int64_t tasks = sort_pairs(&job, pairs, experts) * ceil_div(job.rows, TASK_ROWS);
    failure = in_parallel(call, multiply_for_expert, tasks, &job);
    free(job.order);
    return failure;
}

Status expert_product_fp32(void *kernel, Call call) { return multiply_chosen(call, FP32_ROWS); }
Status expert_product_bf16(void *kernel, Call call) { return multiply_chosen(call, BF16_ROWS); }
Status expert_product_fp16(void *kernel, Call call) { return multiply_chosen(call, FP16_ROWS); }
Status expert_product_int8(void *kernel, Call call) { return multiply_chosen(call, INT8_ROWS); }
Status expert_product_int4(void *kernel, Call call) { return multiply_chosen(call, INT4_ROWS); }
