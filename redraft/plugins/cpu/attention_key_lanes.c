// Attention for a tile of few queries, as in plain decoding. The lanes of a vector are positions,
// or the numbers of one head, so the work is in proportion to the queries.
#include "attention.h"

enum { GROUPS = RUN / LANES, AT_ONCE = 4 };  // the latter counts vectors of a value

typedef struct {
    float max_score, rescale;
    Floats total, weights[GROUPS];
} Softmax;

// One query's scores for LANES keys. `vectors` is the head size, in vectors.
INLINE Floats score(const Floats *query, const float **keys, int64_t vectors) {
    Floats sums[LANES];
    UNROLL for (int i = 0; i < LANES; i++) sums[i] = splat(0);
    for (int64_t v = 0; v < vectors; v++)
        UNROLL for (int i = 0; i < LANES; i++) sums[i] += query[v] * ((const Floats *)keys[i])[v];
    return sums_of(sums);
}

// Turns a run's scores, which are in `weights`, into weights.
INLINE void take_softmax(Softmax *softmax, const uint8_t *mask, int count) {
    int8_t seen[RUN] = {0};
    memcpy(seen, mask, count);
    Floats largest = splat(softmax->max_score), *weights = softmax->weights;
    for (int group = 0; group < ceil_div(count, LANES); group++) {
        const Ints is_seen = __builtin_convertvector(((const Chars *)seen)[group], Ints) != 0;
        weights[group] += where(is_seen, splat(0), splat(-INFINITY));
        largest = maximum(largest, weights[group]);
    }
    const float max_score = largest_of(largest);
    softmax->rescale = power_of_two(splat(softmax->max_score - max_score))[0];
    softmax->max_score = max_score;
    softmax->total *= softmax->rescale;
    for (int group = 0; group < ceil_div(count, LANES); group++)
        softmax->total += weights[group] = power_of_two(weights[group] - max_score);
}

// Rescales `vectors` of one query's sums, and adds the weighted values at `offset` past their keys.
INLINE void add_values(Floats *weighted_sums, int vectors, const Softmax *softmax,
                       const float **keys, int count, int64_t offset) {
    const float *weights = (const float *)softmax->weights;
    Floats sums[AT_ONCE];
    UNROLL for (int v = 0; v < vectors; v++) sums[v] = weighted_sums[v] * softmax->rescale;
    for (int i = 0; i < count; i++) UNROLL for (int v = 0; v < vectors; v++)
        sums[v] += weights[i] * ((const Floats *)(keys[i] + offset))[v];
    UNROLL for (int v = 0; v < vectors; v++) weighted_sums[v] = sums[v];
}

// Prefetches the `part`th of `parts` shares of the next run's keys, or at `offset` its values.
INLINE void prefetch(const Run *run, int64_t offset, int64_t size, int part, int parts) {
    for (int i = RUN * part / parts; i < RUN * (part + 1) / parts; i++)
        for (int64_t line = 0; line < size; line += 16)
            __builtin_prefetch(run->keys[RUN + i] + offset + line, 0, 2);
}

void attend_with_key_lanes(const Job *job, Split split) {
    const Tile tile = split.tile;
    const int rows = rows_of(tile);
    const int64_t size = job->size, vectors = size / LANES;
    Floats queries[rows][vectors], sums[rows][vectors];
    Softmax softmaxes[rows];
    float scratch[scratch_size(job)];
    memset(sums, 0, sizeof sums);
    for (int row = 0; row < rows; row++) {
        const Floats *from = (const Floats *)(job->query + query_offset(job, tile, row));
        for (int64_t v = 0; v < vectors; v++) queries[row][v] = from[v] * score_scale(job);
        softmaxes[row] = (Softmax){.max_score = LEAST_SCORE};
    }

    for (int64_t start = split.start; start < split.end; start += RUN) {
        const int count = minimum(RUN, split.end - start);
        if (!mask_has(job, tile, start, count, 1)) continue;
        Run run;
        read_run(job, tile, start, scratch, &run);
        for (int group = 0; group < ceil_div(count, LANES); group++) {
            const float **keys = run.keys + group * LANES;
            for (int row = 0; row < rows; row++) {
                prefetch(&run, 0, size, group * rows + row, GROUPS * rows);
                prefetch(&run, run.value_offset, size, group * rows + row, GROUPS * rows);
                softmaxes[row].weights[group] = score(queries[row], keys, vectors);
            }
        }
        for (int row = 0; row < rows; row++) {
            Softmax *softmax = softmaxes + row;
            take_softmax(softmax, mask_of(job, tile, row, start), count);
            const int64_t offset = run.value_offset;
            int64_t v = 0;
            for (; v + AT_ONCE <= vectors; v += AT_ONCE)
                add_values(sums[row] + v, AT_ONCE, softmax, run.keys, count, offset + v * LANES);
            for (; v < vectors; v++)
                add_values(sums[row] + v, 1, softmax, run.keys, count, offset + v * LANES);
        }
    }

    memset(split.partial, 0, (2 + size) * sizeof *split.partial);
    for (int row = 0; row < rows; row++) {
        split.partial[0][row] = softmaxes[row].max_score;
        split.partial[1][row] = sum_of(softmaxes[row].total);
        for (int64_t d = 0; d < size; d++)
            split.partial[2 + d][row] = ((const float *)sums[row])[d];
    }
}
