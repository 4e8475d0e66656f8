// Attention for a full tile. Its queries are the lanes of a vector, so a softmax never sums across
// lanes, and each number of a key or a value is read once for all of them.
#include "attention.h"

enum { AT_ONCE = 8 };  // sums in registers. The head size is a multiple of this

// Scores AT_ONCE keys. Meanwhile it prefetches the same keys of the next run.
INLINE void score(const Floats *query, const float **keys, int64_t size, Floats *scores) {
    Floats sums[AT_ONCE] = {0};
    for (int64_t line = 0; line < size; line += 16) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) __builtin_prefetch(keys[RUN + i] + line, 0, 2);
        for (int64_t d = line; d < minimum(line + 16, size); d++)
            UNROLL for (int i = 0; i < AT_ONCE; i++) sums[i] += keys[i][d] * query[d];
    }
    UNROLL for (int i = 0; i < AT_ONCE; i++) scores[i] = sums[i];
}

// Rescales AT_ONCE of the sums, and adds the weighted values, which lie `offset` past their keys.
// Meanwhile it prefetches the same part of the next run's values.
INLINE void add_values(Floats *weighted_sums, Floats rescale, const Floats *weights,
                       const float **keys, int count, int64_t offset) {
    Floats sums[AT_ONCE];
    UNROLL for (int d = 0; d < AT_ONCE; d++) sums[d] = weighted_sums[d] * rescale;
    for (int i = 0; i < count; i++) {
        __builtin_prefetch(keys[RUN + i] + offset, 0, 2);
        UNROLL for (int d = 0; d < AT_ONCE; d++) sums[d] += keys[i][offset + d] * weights[i];
    }
    UNROLL for (int d = 0; d < AT_ONCE; d++) weighted_sums[d] = sums[d];
}

// Adds -infinity to the scores of the positions that a lane does not see.
static void hide(const Job *job, Tile tile, int64_t start, int count, Floats *scores) {
    for (int lane = 0; lane < rows_of(tile); lane++) {
        const uint8_t *mask = mask_of(job, tile, lane, start);
        const uint8_t *first_hidden = memchr(mask, 0, count);
        for (int i = first_hidden ? first_hidden - mask : count; i < count; i++)
            if (!mask[i]) scores[i][lane] -= INFINITY;
    }
}

void attend_with_query_lanes(const Job *job, Split split) {
    const Tile tile = split.tile;
    const int64_t size = job->size;
    const float scale = score_scale(job);
    Floats query[size], *weighted_sums = split.partial + 2;
    for (int lane = 0; lane < LANES; lane++) {
        const float *from = job->query + query_offset(job, tile, lane);
        for (int64_t d = 0; d < size; d++) query[d][lane] = from[d] * scale;
    }
    memset(weighted_sums, 0, size * sizeof *weighted_sums);
    Floats max_score = splat(LEAST_SCORE), total = splat(0), scores[RUN];
    float scratch[scratch_size(job)];

    for (int64_t start = split.start; start < split.end; start += RUN) {
        const int count = minimum(RUN, split.end - start);
        if (!mask_has(job, tile, start, count, 1)) continue;
        Run run;
        read_run(job, tile, start, scratch, &run);
        for (int i = 0; i < count; i += AT_ONCE) score(query, run.keys + i, size, scores + i);
        if (mask_has(job, tile, start, count, 0)) hide(job, tile, start, count, scores);

        const Floats old_max_score = max_score;
        for (int i = 0; i < count; i++) max_score = maximum(max_score, scores[i]);
        const Floats rescale = power_of_two(old_max_score - max_score);
        total *= rescale;
        for (int i = 0; i < count; i++) total += scores[i] = power_of_two(scores[i] - max_score);
        for (int64_t d = 0; d < size; d += AT_ONCE)
            add_values(weighted_sums + d, rescale, scores, run.keys, count, run.value_offset + d);
    }
    split.partial[0] = max_score;
    split.partial[1] = total;
}
