// What attention's tasks share: the job, its tiles of queries, and reading a run of the cache.
#pragma once

#include <math.h>

#include "vectors.h"

enum {
    RUN = 64,     // positions between two rescalings of the softmax
    QUARTERS = 4  // of a head in an int8 cache. Their scales' exponents follow its codes
};
#define LEAST_SCORE -1e30f  // finite, so that a query which sees nothing in a split makes no NaN

// One request's part of a call. Its rows are its tokens' queries in each head of a group.
typedef struct {
    int64_t first_token, tokens, rows;
    int64_t first_query;  // where its queries start, and its results
    int64_t end;          // of the positions that it may see
    int64_t first_tile, tiles;  // it has so many for each key-value head
} Request;

typedef struct {
    const float *query;
    const void *cache;     // [B or 1, 2 * key-value heads, capacity, size], or codes
    const int8_t *codes;   // [T, 2 * key-value heads, size + 4]: the tokens' own, if it is int8
    const uint8_t *mask;   // [T, width]
    const int64_t *slots;  // [B, width], if the cache is paged
    Request *requests;
    float *attended;
    Floats *partial;  // for each tile and split: a `Split`'s `partial`
    int64_t token_stride, head_stride;  // of the queries and the results
    int64_t batch, heads, group, size, capacity, width, splits, split_size;
} Job;

// LANES rows of one request that share a key-value head.
typedef struct {
    const Request *request;
    int64_t index, head, row;  // of the request, of the key-value head, and the first row
} Tile;

// One task: a tile's online softmax over some of the positions.
typedef struct {
    Tile tile;
    int64_t start, end;
    Floats *partial;  // [2 + size]: the largest scores, the total weights, and the weighted sums
} Split;

// Where the keys and values of RUN positions lie, in fp32.
typedef struct {
    const float *keys[2 * RUN];  // and then those of the next run, which are only prefetched
    int64_t value_offset;        // from a key to its value
} Run;

void attend_with_query_lanes(const Job *job, Split split);
void attend_with_key_lanes(const Job *job, Split split);
// `scratch` has room for a run's keys and values, which an int8 cache is decoded to.
void read_run(const Job *job, Tile tile, int64_t start, float *scratch, Run *run);

INLINE int rows_of(Tile tile) { return minimum(LANES, tile.request->rows - tile.row); }
INLINE int64_t scratch_size(const Job *job) { return job->codes ? 2 * RUN * job->size : 1; }
INLINE float score_scale(const Job *job) { return LOG2_E / sqrtf(job->size); }  // to bits

// Where a lane's query lies, and its result. Lanes past the request's rows repeat the last.
INLINE int64_t query_offset(const Job *job, Tile tile, int lane) {
    const int64_t row = minimum(tile.row + lane, tile.request->rows - 1);
    const int64_t head = tile.head * job->group + row / tile.request->tokens;
    const int64_t token = row % tile.request->tokens;
    return tile.request->first_query + head * job->head_stride + token * job->token_stride;
}

// What a lane's token sees, from position `start` on.
INLINE const uint8_t *mask_of(const Job *job, Tile tile, int lane, int64_t start) {
    const int64_t token = tile.request->first_token + (tile.row + lane) % tile.request->tokens;
    return job->mask + token * job->width + start;
}

// Returns whether any of the tile's tokens has `flag` in its mask, for `count` positions.
INLINE int mask_has(const Job *job, Tile tile, int64_t start, int count, int flag) {
    for (int lane = 0; lane < minimum(rows_of(tile), tile.request->tokens); lane++)
        if (memchr(mask_of(job, tile, lane, start), flag, count)) return 1;
    return 0;
}
