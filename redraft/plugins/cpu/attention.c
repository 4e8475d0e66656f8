// Tree attention that reads either kind of cache in place, and skips what no node sees.
//
// The queries that share a key-value head are cut into tiles, and the positions into splits. A task
// is one tile over one split. A split's tiles run one after another, so memory gives it only once.
#include "attention.h"

#include <stdlib.h>

#include "host.h"

enum {
    SPLIT = 4 * RUN,  // the usual positions for a task, when there are too few without splitting
    ENOUGH_TASKS = 16,
    MOST_TASKS = 128,  // that splitting makes, since one thread joins them
};

static Tile tile_of(const Job *job, int64_t number) {
    const Request *request = job->requests;
    while (number >= request->first_tile + job->heads * request->tiles) request++;
    number -= request->first_tile;
    return (Tile){request, request - job->requests, number / request->tiles,
                  number % request->tiles * TILE};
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

// The index of a tile's first row in `softmaxes`, for one split.
INLINE int64_t partial_index(const Job *job, Tile tile, int64_t split) {
    return split * job->rows + tile.request->first_row + tile.head * tile.request->rows + tile.row;
}

static void run_task(void *argument, size_t task) {
    const Job *job = argument;
    // The tasks of one key-value head go through its tiles first, and then through the splits.
    const Tile any = tile_of(job, task / job->splits);
    const int64_t first_tile = task / job->splits - any.row / TILE;
    const int64_t within = task - first_tile * job->splits;
    const Tile tile = tile_of(job, first_tile + within % any.request->tiles);
    const int64_t index = within / any.request->tiles;
    const int64_t partial = partial_index(job, tile, index);
    const Split split = {.tile = tile, .start = index * job->split_size,
                         .end = minimum((index + 1) * job->split_size, any.request->end),
                         .softmaxes = job->softmaxes + partial,
                         .sums = job->sums + partial * job->padded_size};
    attend_to_split(job, split);
}

// Adds up one row's splits by their weights. The first is at `partial`.
static void join_row(const Job *job, int64_t partial, float *restrict attended) {
    const int64_t end = job->splits * job->rows;
    float max_score = LEAST_SCORE, total = 0;
    for (int64_t i = partial; i < end; i += job->rows)
        if (job->softmaxes[i].max_score > max_score) max_score = job->softmaxes[i].max_score;
    memset(attended, 0, job->size * sizeof *attended);
    for (int64_t i = partial; i < end; i += job->rows) {
        const float share = power_of_two(splat(job->softmaxes[i].max_score - max_score))[0];
        const float *sums = job->sums + i * job->padded_size;
        total += share * job->softmaxes[i].total;
        for (int64_t d = 0; d < job->size; d++) attended[d] += share * sums[d];
    }
    for (int64_t d = 0; d < job->size; d++) attended[d] /= total;
}

static void join_splits(const Job *job, int64_t number) {
    const Tile tile = tile_of(job, number);
    const int64_t partial = partial_index(job, tile, 0);
    for (int row = 0; row < rows_of(tile); row++)
        join_row(job, partial + row, job->attended + query_offset(job, tile, row));
}

static void run_task_and_join(void *job, size_t tile) {
    run_task(job, tile);
    join_splits(job, tile);
}

static int64_t split_size(int64_t width, int64_t tiles) {
    if (tiles >= ENOUGH_TASKS) return width;
    const int64_t size = minimum(RUN * ceil_div(width * tiles, RUN * ENOUGH_TASKS), SPLIT);
    const int64_t least = RUN * ceil_div(width * tiles, RUN * MOST_TASKS);
    return size > least ? size : least;
}

// Runs a job whose requests have their tokens, their first queries and their ends.
static Status attend(Call call, Job job) {
    int64_t tiles = 0;
    for (Request *request = job.requests; request < job.requests + job.batch; request++) {
        request->rows = job.group * request->tokens;
        request->tiles = ceil_div(request->rows, TILE);
        request->first_tile = tiles;
        request->first_row = job.rows;
        tiles += job.heads * request->tiles;
        job.rows += job.heads * request->rows;
    }
    if (!tiles) return NULL;
    job.split_size = split_size(job.width, tiles);
    job.splits = ceil_div(job.width, job.split_size);
    job.padded_size = STRIP * ceil_div(job.size, STRIP);
    const int64_t partials = job.splits * job.rows;
    job.sums = malloc(partials * (job.padded_size * sizeof(float) + sizeof(Softmax)));
    if (!job.sums) return out_of_memory();
    job.softmaxes = (Softmax *)(job.sums + partials * job.padded_size);
    const Work work = job.splits > 1 ? run_task : run_task_and_join;
    const Status failure = in_parallel(call, work, tiles * job.splits, &job);
    // So few tiles are joined sooner than the threads are started again.
    for (int64_t tile = 0; job.splits > 1 && !failure && tile < tiles; tile++)
        join_splits(&job, tile);
    free(job.sums);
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
