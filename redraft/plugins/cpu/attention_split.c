// One task of attention: a tile's online softmax over a split of the positions.
//
// A run's keys, and then its values, are copied into strips that are two vectors wide. Both
// products are then small matrix multiplications, whose cost is in proportion to the tile's rows.
#include "attention.h"

// One side of a product, whose row r has its number k at `data[r * row_stride + k * step]`.
typedef struct {
    const float *data;
    int64_t row_stride, step;
} Factors;

// The rows that a product is written to. Each first keeps its share in `rescales`, or else nothing.
typedef struct {
    float *data;
    int64_t stride;
    const float *rescales;
} Results;

// Fetches the next run in equal shares between the products, so that memory is busy throughout.
typedef struct {
    const Run *run;
    int64_t size, done, shares;
} Prefetcher;

INLINE void prefetch_a_share(Prefetcher *prefetcher) {
    const int64_t first = RUN * prefetcher->done++ / prefetcher->shares;
    const int64_t end = RUN * prefetcher->done / prefetcher->shares;
    for (int64_t i = first; i < end; i++) {
        const float *key = prefetcher->run->keys[RUN + i];
        for (int64_t line = 0; line < prefetcher->size; line += 16) {
            __builtin_prefetch(key + line, 0, 2);
            __builtin_prefetch(key + prefetcher->run->value_offset + line, 0, 2);
        }
    }
}

// Makes `strip` [size, STRIP] the transpose of STRIP keys.
static void pack_keys(const float **keys, int64_t size, Floats *strip) {
    for (int half = 0; half < 2; half++, keys += LANES) {
        for (int64_t d = 0; d < size; d += 4) {
            Floats columns[4];
            transposed(keys, d, columns);
            UNROLL for (int i = 0; i < 4; i++) strip[2 * (d + i) + half] = columns[i];
        }
    }
}

// Makes `strip` [count, STRIP] the values' numbers from `first` on, with zeros past their size.
static void pack_values(const Run *run, int count, int64_t first, int64_t size, Floats *strip) {
    const int64_t offset = run->value_offset + first;
    if (first + STRIP > size) {
        memset(strip, 0, 2 * count * sizeof *strip);
        for (int i = 0; i < count; i++)
            memcpy(strip + 2 * i, run->keys[i] + offset, (size - first) * sizeof(float));
        return;
    }
    for (int i = 0; i < count; i++) UNROLL for (int half = 0; half < 2; half++)
        strip[2 * i + half] = ((const Floats *)(run->keys[i] + offset))[half];
}

// `rows` is a constant wherever this is inlined, so the sums stay in registers.
INLINE void multiply_rows(int rows, int first, Factors factors, const Floats *strip, int64_t depth,
                          Results results) {
    const float *x = factors.data + first * factors.row_stride;
    Floats sums[TILE_ROWS][2];
    UNROLL for (int i = 0; i < rows; i++) sums[i][0] = sums[i][1] = splat(0);
    for (const Floats *end = strip + 2 * depth; strip < end; strip += 2, x += factors.step) {
        const Floats pair[] = {strip[0], strip[1]};
        UNROLL for (int i = 0; i < rows; i++) {
            const Floats factor = splat(x[i * factors.row_stride]);
            sums[i][0] = multiply_add(sums[i][0], factor, pair[0]);
            sums[i][1] = multiply_add(sums[i][1], factor, pair[1]);
        }
    }
    UNROLL for (int i = 0; i < rows; i++) UNROLL for (int half = 0; half < 2; half++) {
        Floats *result = (Floats *)(results.data + (first + i) * results.stride) + half;
        if (results.rescales) sums[i][half] += *result * results.rescales[first + i];
        *result = sums[i][half];
    }
}

// Multiplies `factors` [rows, depth] by `strip` [depth, STRIP].
INLINE void multiply_strip(int rows, Factors factors, const Floats *strip, int64_t depth,
                           Results results, Prefetcher *prefetcher) {
    for (int first = 0; first < rows; first += TILE_ROWS) {
        prefetch_a_share(prefetcher);
#define CASE(count)                                                                          \
    case count:                                                                              \
        if (count <= TILE_ROWS) multiply_rows(count, first, factors, strip, depth, results); \
        break;
        switch (minimum(TILE_ROWS, rows - first)) {
            CASE(1) CASE(2) CASE(3) CASE(4) CASE(5) CASE(6)
            CASE(7) CASE(8) CASE(9) CASE(10) CASE(11) CASE(12)
        }
    }
}

// Adds -infinity to the scores of the positions that a row does not see, or that are past `count`.
INLINE void hide(const uint8_t *mask, int count, float *scores) {
    uint8_t is_seen[RUN] = {0};
    memcpy(is_seen, mask, count);
    for (int i = 0; i < RUN; i++) scores[i] += is_seen[i] ? 0 : -INFINITY;
}

// Turns a row's scores into weights, and returns the factor by which its earlier weights shrink.
INLINE float take_softmax(Softmax *softmax, Floats *scores, int vectors) {
    Floats largest = splat(softmax->max_score), total = splat(0);
    for (int v = 0; v < vectors; v++) largest = maximum(largest, scores[v]);
    const float max_score = largest_of(largest);
    for (int v = 0; v < vectors; v++) total += scores[v] = power_of_two(scores[v] - max_score);
    const float rescale = power_of_two(splat(softmax->max_score - max_score))[0];
    *softmax = (Softmax){max_score, softmax->total * rescale + sum_of(total)};
    return rescale;
}

void attend_to_split(const Job *job, Split split) {
    const Tile tile = split.tile;
    const int rows = rows_of(tile);
    const int64_t size = job->size;
    const float scale = LOG2_E / sqrtf(size);  // so that the scores are in bits
    float queries[size][TILE], scratch[scratch_size(job)], rescales[TILE];
    float scores[TILE][RUN] __attribute__((aligned(64)));
    Floats strip[2 * (size > RUN ? size : RUN)] __attribute__((aligned(64)));
    for (int row = 0; row < rows; row++) {
        const float *query = job->query + query_offset(job, tile, row);
        for (int64_t d = 0; d < size; d++) queries[d][row] = query[d] * scale;
        split.softmaxes[row] = (Softmax){.max_score = LEAST_SCORE};
    }
    memset(scores, 0, rows * sizeof *scores);
    memset(split.sums, 0, rows * job->padded_size * sizeof *split.sums);

    for (int64_t start = split.start; start < split.end; start += RUN) {
        const int count = minimum(RUN, split.end - start);
        if (!mask_has(job, tile, start, count, 1)) continue;
        Run run;
        read_run(job, tile, start, scratch, &run);
        const int64_t strips = ceil_div(count, STRIP) + job->padded_size / STRIP;
        Prefetcher prefetcher = {&run, size, .shares = strips * ceil_div(rows, TILE_ROWS)};

        for (int i = 0; i < count; i += STRIP) {
            pack_keys(run.keys + i, size, strip);
            const Factors factors = {*queries, .row_stride = 1, .step = TILE};
            multiply_strip(rows, factors, strip, size, (Results){*scores + i, RUN}, &prefetcher);
        }
        const int hides_any = count < RUN || mask_has(job, tile, start, count, 0);
        for (int row = 0; row < rows; row++) {
            if (hides_any) hide(mask_of(job, tile, row, start), count, scores[row]);
            rescales[row] =
                take_softmax(split.softmaxes + row, (Floats *)scores[row], ceil_div(count, LANES));
        }
        for (int64_t d = 0; d < size; d += STRIP) {
            pack_values(&run, count, d, size, strip);
            const Factors weights = {*scores, .row_stride = RUN, .step = 1};
            const Results sums = {split.sums + d, job->padded_size, rescales};
            multiply_strip(rows, weights, strip, count, sums, &prefetcher);
        }
    }
}
