// A product with packed weights, and what is fused before and after it.
//
// The weights are panels of 32 outputs, each read from end to end, a line of 64 bytes at a time.
#pragma once

#include "host.h"
#include "rows.h"

enum { PANEL = 32, HALF = PANEL / 2, LINE = 64 };
enum { PREFETCHED = 4096 };  // the bytes by which prefetching runs ahead
enum { QUAD = 4 };           // inputs that lie together, in a tile of floats and in bf12
enum { BF12_LINES = 3 };     // of a quad: two of low bytes, and one of codes for the high bytes
typedef enum { BF16, BF12, FP16, INT8, INT4 } WeightType;

typedef struct {
    int64_t input, output;
} Place;

// What bf12 weights need besides their panels. cpu_matmul_bf12.py describes the format.
typedef struct {
    Bytes high_bytes;       // each code's high byte, repeated in every 16 bytes
    const int64_t *starts;  // [panels + 1]: where each panel's outliers begin
    const Place *places;    // of the outliers
    const float *values;
} Bf12;

// y [rows, outputs] is x [rows, inputs] times the weights. `inputs` is a multiple of 4.
typedef struct {
    WeightType type;
    const float *x;
    const char *weights;
    const float *scales;  // for each output
    float *y;
    int64_t rows, inputs, outputs;

    // The rest may be left zero.
    const float *norm;  // the weight of an RMS norm that x goes through first
    float epsilon;
    int is_gated;         // x is [rows, 2 * inputs], gates and then values, and goes through SwiGLU
    const float *addend;  // a residual, or a bias if its stride is 0
    int64_t addend_stride;
    Bf12 bf12;
} Product;

// The scales of int4 weights, [panels, blocks, 32]: one for each output and each block of inputs.
typedef struct {
    const char *data;
    int64_t blocks;
    int is_fp16;
} BlockScales;

Status multiply(Call call, Product product);
Status multiply_int4(Call call, Product product, BlockScales scales);

// A vector of the bf16 line that one of a bf12 quad's inputs stands for, from its word `lane` on.
INLINE Ints bf16_words(const Bf12 *bf12, const char *quad, int input, int lane) {
    const Ints codes = *(const Ints *)(quad + 2 * LINE + 4 * lane) >> (input / 2 * 4);
    const Bytes high = looked_up(bf12->high_bytes, (Bytes)(codes & 0x0F0F0F0F));
    return zipped(*(const Bytes *)(quad + input / 2 * LINE + 4 * lane), high, input % 2);
}

// Returns what a row multiplies the weights by, which it may write to `scratch`.
INLINE const float *input_row(const Product *product, int64_t row, float *scratch) {
    const int64_t inputs = product->inputs;
    const float *x = product->x + row * inputs * (product->is_gated ? 2 : 1);
    if (product->is_gated)
        swiglu(x, x + inputs, inputs, scratch);
    else if (product->norm)
        normalize(x, product->norm, product->epsilon, inputs, scratch);
    else
        return x;
    return scratch;
}

// They are needed only as a panel ends, and by then they have come.
INLINE void prefetch_scales(const Product *product, int64_t panel) {
    __builtin_prefetch(product->scales + panel * PANEL);
    __builtin_prefetch(product->scales + panel * PANEL + HALF);
}

// Scales a vector of sums, adds the addend, and writes it to y without the last panel's padding.
INLINE void store(const Product *product, int64_t row, int64_t output, Floats sums) {
    float *y = product->y + row * product->outputs;
    const float *addend = product->addend ? product->addend + row * product->addend_stride : NULL;
    if (output + LANES <= product->outputs) {
        sums *= *(const Floats *)(product->scales + output);
        if (addend) sums += *(const Floats *)(addend + output);
        *(Floats *)(y + output) = sums;
        return;
    }
    float lanes[LANES];
    memcpy(lanes, &sums, sizeof lanes);
    for (int64_t i = output; i < product->outputs; i++)
        y[i] = lanes[i - output] * product->scales[i] + (addend ? addend[i] : 0);
}
