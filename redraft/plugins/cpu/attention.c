// Tree attention that reads either kind of cache in place, and skips what no node sees.
//
// The queries that share a key-value head are cut into tiles, and the positions into splits. A task
// is one tile over one split. A split's tiles run one after another, so memory gives it only once.
#include "attention.h"

#include <stdlib.h>

#include "host.h"

enum {
    SPLIT = 4 * RUN,  // the most positions for a task, when there are too few without splitting
    ENOUGH_TASKS = 16,
    FEW_QUERIES = LANES * 5 / 8,  // up to here, key lanes take fewer instructions than query lanes
};

static Tile tile_of(const Job *job, int64_t number) {
    const Request *request = job->requests;
    while (number >= request->first_tile + job->heads * request->tiles) request++;
    number -= request->first_tile;
    return (Tile){request, request - job->requests, number / request->tiles,
                  number % request->tiles * LANES};
}

// Widens one head of an int8 cache. The exponent e stands for the scale 2^(e / 8 - 4).
static void decode(const int8_t *codes, int64_t size, float *restrict to) {
    static const float eighths[] = {1.0f,         1.090507733f, 1.189207115f, 1.296839555f,
                                    1.414213562f, 1.542210825f, 1.681792831f, 1.834008086f};
    const int64_t quarter = size / QUARTERS;
    for (int index = 0; index < QUARTERS; index++) {
        const int exponent = codes[size + index];
        const float power = ((Floats)(Ints){((exponent >> 3) - 4 + 127) << 23})[0];
        const float scale = eighths[exponent & 7] * power;
        for (int64_t d = index * quarter; d < (index + 1) * quarter; d++) to[d] = codes[d] * scale;
    }
}

// Where a head of a position lies, counted in heads from the cache's start.
INLINE int64_t place_of(const Job *job, Tile tile, int64_t position) {
    position = minimum(position, tile.request->end - 1);
    if (job->slots)
        return tile.head * job->capacity + job->slots[tile.index * job->width + position];
    return (2 * job->heads * tile.index + tile.head) * job->capacity + position;
}

// The call's own tokens are not yet in an int8 cache, so they are read from `codes`.
static void decode_run(const Job *job, Tile tile, int64_t start, float *scratch, Run *run) {
    const int64_t size = job->size, stored = size + QUARTERS;
    const int64_t cached = tile.request->end - tile.request->tokens;
    const int64_t count = minimum(RUN, tile.request->end - start);
    const int8_t *pool = job->cache;
    const int64_t pool_offset = job->heads * job->capacity * stored;
    for (int i = 0; i < count; i++) {
        const int8_t *ahead = pool + place_of(job, tile, start + RUN + i) * stored;
        for (int64_t line = 0; line < stored; line += 64) {
            __builtin_prefetch(ahead + line, 0, 2);
            __builtin_prefetch(ahead + pool_offset + line, 0, 2);
        }
        const int8_t *key = pool + place_of(job, tile, start + i) * stored;
        const int8_t *value = key + pool_offset;
        if (start + i >= cached) {
            const int64_t token = tile.request->first_token + start + i - cached;
            key = job->codes + (2 * job->heads * token + tile.head) * stored;
            value = key + job->heads * stored;
        }
        decode(key, size, scratch + i * size);
        decode(value, size, scratch + (RUN + i) * size);
    }
    for (int i = 0; i < 2 * RUN; i++) run->keys[i] = scratch + minimum(i, count - 1) * size;
    run->value_offset = RUN * size;
}

void read_run(const Job *job, Tile tile, int64_t start, float *scratch, Run *run) {
    if (job->codes) return decode_run(job, tile, start, scratch, run);
    for (int i = 0; i < 2 * RUN; i++)
        run->keys[i] = (const float *)job->cache + place_of(job, tile, start + i) * job->size;
    run->value_offset = job->heads * job->capacity * job->size;
}

static void attend_to_split(void *argument, size_t task) {
    const Job *job = argument;
    // The tasks of one key-value head go through its tiles first, and then through the splits.
    const Tile any = tile_of(job, task / job->splits);
    const int64_t first_tile = task / job->splits - any.row / LANES;
    const int64_t within = task - first_tile * job->splits;
    const int64_t number = first_tile + within % any.request->tiles;
    const int64_t index = within / any.request->tiles;
    Floats *partial = job->partial + (number * job->splits + index) * (job->size + 2);
    const Split split = {.tile = tile_of(job, number), .start = index * job->split_size,
                         .end = minimum((index + 1) * job->split_size, any.request->end),
                         .partial = partial};
    if (rows_of(split.tile) <= FEW_QUERIES && job->size % LANES == 0)
        attend_with_key_lanes(job, split);
    else
        attend_with_query_lanes(job, split);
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
    for (int lane = 0; lane < rows_of(tile); lane++) {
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
static Status attend_packed(Call call, const int64_t *slots, const int8_t *codes) {
    const Tensor query = input_of(call, 0), mask = input_of(call, 2), lengths = input_of(call, 3);
    const int64_t *cached = lengths.data;
    const int64_t *starts = input_of(call, 4).data, *sizes = input_of(call, 5).data;
    Job job = job_of(query, input_of(call, 1), mask, slots);
    job.codes = codes;
    job.size = query.size[2];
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

Status attend_packed_linear(void *kernel, Call call) { return attend_packed(call, NULL, NULL); }
Status attend_packed_paged(void *kernel, Call call) {
    return attend_packed(call, input_of(call, 9).data, NULL);
}
Status attend_packed_int8(void *kernel, Call call) {
    return attend_packed(call, input_of(call, 9).data, input_of(call, 10).data);
}
Status attend_linear(void *kernel, Call call) { return attend_padded(call, NULL); }
Status attend_paged(void *kernel, Call call) { return attend_padded(call, input_of(call, 3).data); }
