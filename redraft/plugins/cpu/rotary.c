// All that lies between a layer's first product and its attention: the heads' norms, the rotation,
// and the write of the keys and values to the cache.
#include "host.h"
#include "rows.h"

enum { QKV, COS, SIN, CACHE, PLACES, QUERY_NORM, KEY_NORM, EPSILON };  // the last four are optional
enum { TOKENS_OF_A_TASK = 16 };

typedef struct {
    const float *qkv;        // [T, heads + 2 * key-value heads, size]
    const float *cos, *sin;  // [T, half]
    const int64_t *places;   // [T, 2 * key-value heads, 3], or NULL for a pool's first slots
    const float *query_norm, *key_norm;
    float epsilon;
    float *query, *cache;
    int64_t tokens, heads, kv_heads, size, half, capacity;
} Job;

// Value i is paired with value `half` + i, and those after the pairs stay as they are.
INLINE void rotate(const Job *job, int64_t token, const float *norm, const float *from,
                   float *restrict to) {
    const int64_t half = job->half;
    const float *cos = job->cos + token * half, *sin = job->sin + token * half;
    float normed[job->size];
    if (norm) {
        normalize(from, norm, job->epsilon, job->size, normed);
        from = normed;
    }
    for (int64_t i = 0; i < half; i++) {
        to[i] = from[i] * cos[i] - from[half + i] * sin[i];
        to[half + i] = from[i] * sin[i] + from[half + i] * cos[i];
    }
    memcpy(to + 2 * half, from + 2 * half, 4 * (job->size - 2 * half));
}

static void rotate_tokens(void *argument, size_t task) {
    const Job *job = argument;
    const int64_t size = job->size, cached_heads = 2 * job->kv_heads;
    const int64_t end = minimum((task + 1) * TOKENS_OF_A_TASK, job->tokens);
    for (int64_t token = task * TOKENS_OF_A_TASK; token < end; token++) {
        const float *from = job->qkv + token * (job->heads + cached_heads) * size;
        float *queries = job->query + token * job->heads * size;
        for (int64_t head = 0; head < job->heads; head++, from += size)
            rotate(job, token, job->query_norm, from, queries + head * size);

        const int64_t *place = job->places ? job->places + token * cached_heads * 3 : NULL;
        const int64_t row = place ? place[0] : 0, slot = place ? place[2] : token;
        for (int64_t head = 0; head < cached_heads; head++, from += size) {
            float *to = job->cache + ((row * cached_heads + head) * job->capacity + slot) * size;
            if (head < job->kv_heads)
                rotate(job, token, job->key_norm, from, to);
            else
                memcpy(to, from, 4 * size);
        }
    }
}

// The outputs are the queries [T, heads, size] and the cache, which should be the input's memory.
Status rotate_and_store(void *kernel, Call call) {
    const Tensor qkv = input_of(call, QKV), cos = input_of(call, COS);
    const Tensor cache = input_of(call, CACHE);
    Job job = {.qkv = qkv.data, .cos = cos.data, .sin = input_of(call, SIN).data,
               .places = input_of(call, PLACES).data, .tokens = qkv.size[0],
               .query_norm = input_of(call, QUERY_NORM).data,
               .key_norm = input_of(call, KEY_NORM).data,
               .heads = qkv.size[1] / cache.size[3] - cache.size[1], .kv_heads = cache.size[1] / 2,
               .size = cache.size[3], .half = cos.size[2], .capacity = cache.size[2]};
    if (job.query_norm) job.epsilon = *(const float *)input_of(call, EPSILON).data;
    for (int64_t token = 0; job.places && token < job.tokens; token++) {
        const int64_t *place = job.places + token * cache.size[1] * 3;
        if (place[0] < 0 || place[0] >= cache.size[0] || place[2] < 0 || place[2] >= job.capacity)
            return failure_of("A token lies outside the cache");
    }

    Status failure = output_of(call, (int64_t[]){job.tokens, job.heads, job.size}, 3, &job.query);
    if (!failure) failure = second_output_of(call, cache.size, 4, &job.cache);
    if (failure) return failure;
    if (job.cache != cache.data)
        memcpy(job.cache, cache.data, 4 * cache.size[0] * cache.size[1] * job.capacity * job.size);
    return in_parallel(call, rotate_tokens, ceil_div(job.tokens, TOKENS_OF_A_TASK), &job);
}
