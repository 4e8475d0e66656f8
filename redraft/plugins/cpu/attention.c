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
    SPLIT = 4 * RUN,  // the most positions for a task, when there are too few without splitting
    ENOUGH_TASKS = 16,
};

// One request's part of a call. Its rows are its tokens' queries in each head of a group.
typedef struct {
    int64_t first_token, tokens, rows;
    int64_t first_query;  // where its queries start, and its results
    int64_t end;          // of the positions that it may see
    int64_t first_tile, tiles;  // it has so many for each key-value head
} Request;

typedef struct {
    const float *query;
    const float *cache;    // [B or 1, 2 * key-value heads, capacity, size]
    const uint8_t *mask;   // [T, width]
    const int64_t *slots;  // [B, width], if the cache is paged
    Request *requests;
    float *attended;
    Floats *partial;  // for each task: its largest scores, its total weights, and its weighted sums
    int64_t token_stride, head_stride;  // of the queries and the results
    int64_t batch, heads, group, size, capacity, width, splits, split_size;
} Job;

// LANES rows of one request that share a key-value head.
typedef struct {
    const Request *request;
    int64_t index, head, row;  // of the request, of the key-value head, and the first row
} Tile;

static Tile tile_of(const Job *job, int64_t number) {
    const Request *request = job->requests;
    while (number >= request->first_tile + job->heads * request->tiles) request++;
    number -= request->first_tile;
    return (Tile){request, request - job->requests, number / request->tiles,
                  number % request->tiles * LANES};
}

// Where a lane's query lies, and its result. Lanes past the request's rows repeat the last.
static int64_t query_offset(const Job *job, Tile tile, int lane) {
    const int64_t row = minimum(tile.row + lane, tile.request->rows - 1);
    const int64_t head = tile.head * job->group + row / tile.request->tokens;
    const int64_t token = row % tile.request->tokens;
    return tile.request->first_query + head * job->head_stride + token * job->token_stride;
}

// Returns whether any lane sees any of the `count` positions from `start`. If some are hidden too,
// it sets `is_biased`, and writes 0 or -infinity to `bias` for each position and lane.
static int read_mask(const Job *job, Tile tile, int64_t start, int count, Floats *bias,
                     int *is_biased) {
    const uint8_t *mask = job->mask + tile.request->first_token * job->width + start;
    const int64_t tokens = tile.request->tokens;
    int sees_any = *is_biased = 0;
    for (int lane = 0; lane < minimum(LANES, tokens); lane++) {
        const uint8_t *node_mask = mask + (tile.row + lane) % tokens * job->width;
        sees_any = sees_any || memchr(node_mask, 1, count);
        *is_biased = *is_biased || memchr(node_mask, 0, count);
    }
    for (int lane = 0; sees_any && *is_biased && lane < LANES; lane++) {
        const uint8_t *node_mask = mask + (tile.row + lane) % tokens * job->width;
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
    const Tile tile = tile_of(job, task / job->splits);
    const int64_t size = job->size, split = task % job->splits;
    const int64_t head = (job->slots ? 0 : 2 * job->heads * tile.index) + tile.head;
    const int64_t value_offset = job->heads * job->capacity * size;
    const int64_t last = tile.request->end;
    const int64_t end = minimum((split + 1) * job->split_size, last);
    const float scale = LOG2_E / sqrtf(size);  // the scores are in bits

    Floats query[size];
    Floats *partial = job->partial + task * (size + 2), *weighted_sums = partial + 2;
    for (int lane = 0; lane < LANES; lane++) {
        const float *from = job->query + query_offset(job, tile, lane);
        for (int64_t d = 0; d < size; d++) query[d][lane] = from[d] * scale;
    }
    memset(weighted_sums, 0, size * sizeof *weighted_sums);
    // The largest starts finite, so that a lane which sees nothing here makes no NaN.
    Floats max_score = splat(-1e30f), total = splat(0), scores[RUN], bias[RUN];
    for (int64_t start = split * job->split_size; start < end; start += RUN) {
        int count = minimum(RUN, end - start), is_biased;
        if (!read_mask(job, tile, start, count, bias, &is_biased)) continue;
        const float *keys[RUN + 2 * AT_ONCE];  // the last are only prefetched
        for (int i = 0; i < RUN + 2 * AT_ONCE; i++) {
            int64_t slot = minimum(start + i, last - 1);
            slot = job->slots ? job->slots[tile.index * job->width + slot] : slot;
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
static void join_splits(void *argument, size_t number) {
    const Job *job = argument;
    const Tile tile = tile_of(job, number);
    const int64_t size = job->size;
    const Floats *first = job->partial + number * job->splits * (size + 2);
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
    for (int lane = 0; lane < minimum(LANES, tile.request->rows - tile.row); lane++) {
        float *to = job->attended + query_offset(job, tile, lane);
        for (int64_t d = 0; d < size; d++) to[d] = weighted_sums[d][lane];
    }
}

static void attend_and_join(void *job, size_t tile) {
    attend_to_split(job, tile);
    join_splits(job, tile);
}

// Runs a job whose requests have their tokens, their first queries and their ends.
static Status attend(Call call, Job job) {
    int64_t tiles = 0;
    for (Request *request = job.requests; request < job.requests + job.batch; request++) {
        request->rows = job.group * request->tokens;
        request->tiles = ceil_div(request->rows, LANES);
        request->first_tile = tiles;
        tiles += job.heads * request->tiles;
    }
    if (!tiles) return NULL;
    job.split_size = job.width;
    if (tiles < ENOUGH_TASKS)
        job.split_size = minimum(RUN * ceil_div(job.width * tiles, RUN * ENOUGH_TASKS), SPLIT);
    job.splits = ceil_div(job.width, job.split_size);
    job.partial =
        aligned_alloc(sizeof(Floats), tiles * job.splits * (job.size + 2) * sizeof(Floats));
    if (!job.partial) return out_of_memory();
    const Work work = job.splits > 1 ? attend_to_split : attend_and_join;
    const Status failure = in_parallel(call, work, tiles * job.splits, &job);
    // So few tiles are joined sooner than the threads are started again.
    for (int64_t tile = 0; job.splits > 1 && !failure && tile < tiles; tile++)
        join_splits(&job, tile);
    free(job.partial);
    return failure;
}

// The part of a job that the first three inputs give: the queries, the cache and the mask.
static Job job_of(Tensor query, Tensor cache, Tensor mask, const int64_t *slots) {
    const int64_t heads = cache.size[1] / 2;
    return (Job){.query = query.data, .cache = cache.data, .mask = mask.data, .slots = slots,
                 .heads = heads, .group = query.size[1] / heads, .size = cache.size[3],
                 .capacity = cache.size[2]};
}

// The queries are [T, heads, size], and the mask is [T, 1, width]. T has no padding.
static Status attend_packed(Call call, const int64_t *slots) {
    const Tensor query = input_of(call, 0), mask = input_of(call, 2), lengths = input_of(call, 3);
    const int64_t *cached = lengths.data;
    const int64_t *starts = input_of(call, 4).data, *sizes = input_of(call, 5).data;
    Job job = job_of(query, input_of(call, 1), mask, slots);
    job.batch = lengths.size[0];
    job.width = mask.size[2];
    job.head_stride = job.size;
    job.token_stride = query.size[1] * job.size;
    Request requests[job.batch];
    for (int64_t i = 0; i < job.batch; i++)
        requests[i] = (Request){.first_token = starts[i], .tokens = sizes[i],
                                .first_query = starts[i] * job.token_stride,
                                .end = minimum(cached[i] + sizes[i], job.width)};
    job.requests = requests;
    const Status failure = output_of(call, query.size, 3, &job.attended);
    return failure ? failure : attend(call, job);
}

// For graphs of format 2: the queries are [B, heads, N, size], and the mask is [B, 1, N, width].
static Status attend_padded(Call call, const int64_t *slots) {
    const Tensor query = input_of(call, 0), mask = input_of(call, 2);
    const int64_t nodes = query.size[2];
    Job job = job_of(query, input_of(call, 1), mask, slots);
    job.batch = query.size[0];
    job.width = mask.size[3];
    job.head_stride = nodes * job.size;
    job.token_stride = job.size;
    Request requests[job.batch];
    for (int64_t i = 0; i < job.batch; i++)
        requests[i] = (Request){.first_token = i * nodes, .tokens = nodes,
                                .first_query = i * query.size[1] * job.head_stride,
                                .end = job.width};
    job.requests = requests;
    const Status failure = output_of(call, query.size, 4, &job.attended);
    return failure ? failure : attend(call, job);
}

Status attend_packed_linear(void *kernel, Call call) { return attend_packed(call, NULL); }
Status attend_packed_paged(void *kernel, Call call) {
    return attend_packed(call, input_of(call, 9).data);
}
Status attend_linear(void *kernel, Call call) { return attend_padded(call, NULL); }
Status attend_paged(void *kernel, Call call) { return attend_padded(call, input_of(call, 3).data); }
