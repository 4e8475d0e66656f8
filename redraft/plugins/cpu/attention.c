// Tree attention that reads either kind of cache in place, and skips what no node sees.
//
// The queries that share a key-value head are the lanes of a vector. So a softmax never sums across
// lanes, and a small tree costs no more than one node.
#include <math.h>
#include <stdlib.h>

#include "host.h"
#include "vectors.h"

enum {
    RUN = 64,         // positions between two rescalings of the softmax
    AT_ONCE = 8,      // sums in registers. The head size is a multiple of this
    SPLIT = 4 * RUN,  // positions for a task, when there are too few tasks without splitting
    ENOUGH_TASKS = 16,
};

typedef struct {
    const float *query;    // [B, key-value heads, rows, size], where rows is the group's heads * N
    const float *cache;    // [B or 1, 2 * key-value heads, capacity, size]
    const uint8_t *mask;   // [B, N, width]
    const int64_t *slots;  // [B, width], if the cache is paged
    float *attended;
    Floats *partial;  // for each task: its largest scores, its total weights, and its weighted sums
    int64_t heads, rows, nodes, size, capacity, width, tiles, splits;
} Job;

// Returns whether any lane sees any of the `count` positions from `start`. If some are hidden too,
// it sets `is_biased`, and writes 0 or -infinity to `bias` for each position and lane.
static int read_mask(const Job *job, int64_t request, int64_t row, int64_t start, int count,
                     Floats *bias, int *is_biased) {
    const uint8_t *mask = job->mask + request * job->nodes * job->width + start;
    int sees_any = *is_biased = 0;
    for (int lane = 0; lane < minimum(LANES, job->nodes); lane++) {
        const uint8_t *node_mask = mask + (row + lane) % job->nodes * job->width;
        sees_any = sees_any || memchr(node_mask, 1, count);
        *is_biased = *is_biased || memchr(node_mask, 0, count);
    }
    for (int lane = 0; sees_any && *is_biased && lane < LANES; lane++) {
        const uint8_t *node_mask = mask + (row + lane) % job->nodes * job->width;
        for (int i = 0; i < count; i++) bias[i][lane] = node_mask[i] ? 0 : -INFINITY;
    }
    return sees_any;
}

// Scores AT_ONCE keys. Meanwhile it prefetches their values, and the keys of a later call.
INLINE void score(const Floats *query, const float **keys, int64_t size, int64_t value_offset,
                  Floats *scores) {
    Floats sums[AT_ONCE] = {0};
    for (int64_t line = 0; line < size; line += 16) {
        UNROLL for (int i = 0; i < AT_ONCE; i++) {
            __builtin_prefetch(keys[i + 2 * AT_ONCE] + line);
            __builtin_prefetch(keys[i] + value_offset + line, 0, 2);
        }
        for (int64_t d = line; d < minimum(line + 16, size); d++)
            UNROLL for (int i = 0; i < AT_ONCE; i++) sums[i] += keys[i][d] * query[d];
    }
    UNROLL for (int i = 0; i < AT_ONCE; i++) scores[i] = sums[i];
}

// Rescales AT_ONCE of the sums, and adds the weighted values, which lie `offset` past their keys.
INLINE void add_values(Floats *weighted_sums, Floats rescale, const Floats *weights,
                       const float **keys, int count, int64_t offset) {
    Floats sums[AT_ONCE];
    UNROLL for (int d = 0; d < AT_ONCE; d++) sums[d] = weighted_sums[d] * rescale;
    for (int i = 0; i < count; i++)
        UNROLL for (int d = 0; d < AT_ONCE; d++) sums[d] += keys[i][offset + d] * weights[i];
    UNROLL for (int d = 0; d < AT_ONCE; d++) weighted_sums[d] = sums[d];
}

// One task: an online softmax for a tile of LANES queries, over one split of the positions.
static void attend_to_split(void *argument, size_t task) {
    const Job *job = argument;
    const int64_t size = job->size, split = task % job->splits, tile = task / job->splits;
    const int64_t request_head = tile / job->tiles, request = request_head / job->heads;
    const int64_t row = tile % job->tiles * LANES;
    const int64_t head = (job->slots ? 0 : 2 * job->heads * request) + request_head % job->heads;
    const int64_t value_offset = job->heads * job->capacity * size;
    const int64_t end = job->splits > 1 ? minimum((split + 1) * SPLIT, job->width) : job->width;
    const float scale = 1.44269504089f / sqrtf(size);  // the scores are in bits

    Floats query[size];
    Floats *partial = job->partial + task * (size + 2), *weighted_sums = partial + 2;
    for (int lane = 0; lane < LANES; lane++) {
        const float *from =
            job->query + (request_head * job->rows + minimum(row + lane, job->rows - 1)) * size;
        for (int64_t d = 0; d < size; d++) query[d][lane] = from[d] * scale;
    }
    memset(weighted_sums, 0, size * sizeof *weighted_sums);
    // The largest starts finite, so that a lane which sees nothing here makes no NaN.
    Floats max_score = splat(-1e30f), total = splat(0), scores[RUN], bias[RUN];
    for (int64_t start = split * SPLIT; start < end; start += RUN) {
        int count = minimum(RUN, end - start), is_biased;
        if (!read_mask(job, request, row, start, count, bias, &is_biased)) continue;
        const float *keys[RUN + 2 * AT_ONCE];  // the last are only prefetched
        for (int i = 0; i < RUN + 2 * AT_ONCE; i++) {
            int64_t slot = minimum(start + i, job->width - 1);
            slot = job->slots ? job->slots[request * job->width + slot] : slot;
            keys[i] = job->cache + (head * job->capacity + slot) * size;
        }
        for (int i = 0; i < count; i += AT_ONCE)
            score(query, keys + i, size, value_offset, scores + i);
        for (int i = 0; is_biased && i < count; i++) scores[i] += bias[i];
        Floats old_max_score = max_score;
        for (int i = 0; i < count; i++) max_score = maximum(max_score, scores[i]);
        const Floats rescale = power_of_two(old_max_score - max_score);
        total *= rescale;
        for (int i = 0; i < count; i++)
            total += scores[i] = power_of_two(scores[i] - max_score);
        for (int64_t d = 0; d < size; d += AT_ONCE)
            add_values(weighted_sums + d, rescale, scores, keys, count, value_offset + d);
    }
    partial[0] = max_score;
    partial[1] = total;
}

// Adds up a tile's splits by their weights, and writes its queries' results.
static void join_splits(void *argument, size_t tile) {
    const Job *job = argument;
    const int64_t size = job->size, row = tile % job->tiles * LANES;
    const Floats *first = job->partial + tile * job->splits * (size + 2);
    const Floats *end = first + job->splits * (size + 2);
    Floats max_score = first[0], total = splat(0), weighted_sums[size];
    memset(weighted_sums, 0, sizeof weighted_sums);
    for (const Floats *partial = first; partial < end; partial += size + 2)
        max_score = maximum(max_score, partial[0]);
    for (const Floats *partial = first; partial < end; partial += size + 2) {
        const Floats share = power_of_two(partial[0] - max_score);
        total += share * partial[1];
        for (int64_t d = 0; d < size; d++) weighted_sums[d] += share * partial[2 + d];
    }
    for (int64_t d = 0; d < size; d++) weighted_sums[d] /= total;
    for (int lane = 0; lane < minimum(LANES, job->rows - row); lane++) {
        float *to = job->attended + (tile / job->tiles * job->rows + row + lane) * size;
        for (int64_t d = 0; d < size; d++) to[d] = weighted_sums[d][lane];
    }
}

static Status attend(Call call, const int64_t *slots) {
    const Tensor query = input_of(call, 0), cache = input_of(call, 1), mask = input_of(call, 2);
    Job job = {.query = query.data, .cache = cache.data, .mask = mask.data, .slots = slots,
               .heads = cache.size[1] / 2, .nodes = query.size[2], .size = query.size[3],
               .capacity = cache.size[2], .width = mask.size[3]};
    job.rows = query.size[1] / job.heads * job.nodes;
    job.tiles = ceil_div(job.rows, LANES);
    const int64_t tiles = query.size[0] * job.heads * job.tiles;
    job.splits = tiles < ENOUGH_TASKS ? ceil_div(job.width, SPLIT) : 1;
    Status failure = output_of(call, query.size, 4, &job.attended);
    if (failure || !tiles) return failure;
    job.partial =
        aligned_alloc(sizeof(Floats), tiles * job.splits * (job.size + 2) * sizeof(Floats));
    if (!job.partial) return out_of_memory();
    failure = in_parallel(call, attend_to_split, tiles * job.splits, &job);
    if (!failure) failure = in_parallel(call, join_splits, tiles, &job);
    free(job.partial);
    return failure;
}

Status attend_linear(void *kernel, Call call) { return attend(call, NULL); }
Status attend_paged(void *kernel, Call call) { return attend(call, input_of(call, 3).data); }
