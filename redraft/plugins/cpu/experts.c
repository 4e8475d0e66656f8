// A mixture of experts with 16-bit weights. Each expert is run once, on the tokens that chose it.
//
// In the first matrix the gate's rows alternate with the up rows, as in ONNX Runtime's own op.
#include <math.h>
#include <stdlib.h>
#include <string.h>

#include "matmul.h"

enum { IDLE = -1 };  // marks an expert that was not chosen, since a real share may be 0 or NaN

// Writes one token's share for each expert: the softmax of its `active` best logits, or else IDLE.
static void route(const float *logits, int64_t experts, int64_t active, float *shares) {
    float max_logit = 0, total = 0;
    for (int64_t i = 0; i < experts; i++) shares[i] = IDLE;
    for (int64_t rank = 0; rank < active; rank++) {
        int64_t best = -1;
        for (int64_t i = 0; i < experts; i++)
            if (shares[i] == IDLE && (best < 0 || logits[i] > logits[best])) best = i;
        if (!rank) max_logit = logits[best];
        total += shares[best] = expf(logits[best] - max_logit);
    }
    for (int64_t i = 0; i < experts; i++)
        if (shares[i] != IDLE) shares[i] /= total;
}

static const char *matrix_of(Tensor matrices, int64_t expert) {
    return (const char *)matrices.data + expert * matrices.size[1] * matrices.size[2] * LINE;
}

// The inputs are x [tokens, width], the router's logits, the two packed matrices, and `active`.
static Status mix(Call call, WeightType type) {
    const Tensor x = input_of(call, 0), logits = input_of(call, 1);
    const Tensor first = input_of(call, 2), second = input_of(call, 3);
    const int64_t active = *(const int64_t *)input_of(call, 4).data, experts = first.size[0];
    const int64_t tokens = x.size[0], width = x.size[1], size = second.size[2];
    float *y;
    Status failure = output_of(call, x.size, 2, &y);
    if (failure || !tokens) return failure;
    // One allocation has four parts. `ones` are the products' scales, `batch` holds an expert's
    // tokens and later its results, `middle` its activations, and `shares` is [tokens, experts].
    float *ones = malloc(4 * ((tokens + 1) * (2 * size + width) + tokens * experts));
    if (!ones) return out_of_memory();
    float *batch = ones + 2 * size + width, *middle = batch + tokens * width;
    float *shares = middle + tokens * 2 * size;
    for (int64_t i = 0; i < 2 * size + width; i++) ones[i] = 1;
    for (int64_t offset = 0; offset < tokens * experts; offset += experts)
        route((const float *)logits.data + offset, experts, active, shares + offset);
    memset(y, 0, 4 * tokens * width);

    for (int64_t expert = 0; expert < experts && !failure; expert++) {
        int64_t rows = 0;
        for (int64_t token = 0; token < tokens; token++)
            if (shares[token * experts + expert] != IDLE)
                memcpy(batch + rows++ * width, (const float *)x.data + token * width, 4 * width);
        failure = multiply(call, (Product){type, batch, matrix_of(first, expert), ones, middle,
                                           rows, width, 2 * size});
        if (failure) break;
        for (int64_t i = 0; i < rows * size; i++)  // SiLU of the gate, times up
            middle[i] = middle[2 * i] / (1 + expf(-middle[2 * i])) * middle[2 * i + 1];
        failure = multiply(call, (Product){type, middle, matrix_of(second, expert), ones, batch,
                                           rows, size, width});
        const float *result = batch;
        for (int64_t token = 0; token < tokens; token++) {
            const float share = shares[token * experts + expert];
            if (share == IDLE) continue;
            for (int64_t i = 0; i < width; i++) y[token * width + i] += share * *result++;
        }
    }
    free(ones);
    return failure;
}

Status experts_bf16(void *kernel, Call call) { return mix(call, BF16); }
Status experts_fp16(void *kernel, Call call) { return mix(call, FP16); }
