// What attention's tasks share: the job, its tiles of queries, and reading a run of the cache.
#pragma once

#include <math.h>

#include "vectors.h"

enum {
    RUN = 64,           // positions between two rescalings of the softmax
    TILE = 48,          // rows that share one copy of a run: a multiple of every TILE_ROWS
    STRIP = 2 * LANES,  // the width of a product's sums in registers
    QUARTERS = 4        // of a head in an int8 cache. Their scales' exponents follow its codes
};
#define LEAST_SCORE -1e30f  // finite, so that a query which sees nothing in a split makes no NaN

// One request's part of a call. Its rows are its tokens' queries in each head of a group.
typedef struct {
    int64_t first_token, tokens, rows;
    int64_t first_query;  // where its queries start, and its results
    int64_t end;          // of the positions that it may see
    int64_t first_tile, tiles;  // it has so many for each key-value head
    int64_t first_row;          // among those of all the requests and key-value heads
} Request;

// One row's softmax so far.
typedef struct {
    float max_score, total;
} Softmax;

typedef struct {
    const float *query;
    const void *cache;     // [B or 1, 2 * key-value heads, capacity, size], or codes
    const int8_t *codes;   // [T, 2 * key-value heads, size + 4]: the tokens' own, if it is int8
    const uint8_t *mask;   // [T, width]
    const int64_t *slots;  // [B, width], if the cache is paged
    Request *requests;
    float *attended;
    Softmax *softmaxes;  // [splits, rows]
    float *sums;         // [splits, rows, padded_size]: the weighted sums of the values
    int64_t token_stride, head_stride;  // of the queries and the results
    int64_t batch, heads, group, size, capacity, width;
    int64_t rows, padded_size, splits, split_size;
} Job;

// Up to TILE rows of one request that share a key-value head.
typedef struct {
    const Request *request;
    int64_t index, head, row;  // of the request, of the key-value head, and the first row
} Tile;

// One task: a tile's online softmax over some of the positions.
typedef struct {
    Tile tile;
    int64_t start, end;
    Softmax *softmaxes;  // the tile's part of the job's, as are the sums
    float *sums;
} Split;

// Where the keys and values of RUN positions lie, in fp32.
typedef struct {
    const float *keys[2 * RUN];  // and then those of the next run, which are only prefetched
    int64_t value_offset;        // from a key to its value
} Run;

void attend_to_split(const Job *job, Split split);
// `scratch` has room for a run's keys and values, which an int8 cache is decoded to.
void read_run(const Job *job, Tile tile, int64_t start, float *scratch, Run *run);

INLINE int rows_of(Tile tile) { return minimum(TILE, tile.request->rows - tile.row); }
INLINE int64_t scratch_size(const Job *job) { return job->codes ? 2 * RUN * job->size : 1; }

// Which of the request's tokens one of the tile's rows belongs to.
INLINE int64_t token_of(const Job *job, Tile tile, int row) {
    return (tile.row + row) / job->group;
}

// Where a row's query lies, and its result.
INLINE int64_t query_offset(const Job *job, Tile tile, int row) {
    const int64_t head = tile.head * job->group + (tile.row + row) % job->group;
    const int64_t token = token_of(job, tile, row);
    return tile.request->first_query + head * job->head_stride + token * job->token_stride;
}

// What a row's token sees, from position `start` on.
INLINE const uint8_t *mask_of(const Job *job, Tile tile, int row, int64_t start) {
    return job->mask + (tile.request->first_token + token_of(job, tile, row)) * job->width + start;
}

// Returns whether any of the tile's tokens has `flag` in its mask, for `count` positions.
INLINE int mask_has(const Job *job, Tile tile, int64_t start, int count, int flag) {
    const uint8_t *last = mask_of(job, tile, rows_of(tile) - 1, start);
    for (const uint8_t *mask = mask_of(job, tile, 0, start); mask <= last; mask += job->width)
        if (memchr(mask, flag, count)) return 1;
    return 0;
}
