// The ops that read packed weights: the products, and the lookup in a tied embedding table.
#include "matmul.h"

// A product's inputs. Next come those of its type, and then the optional ones: a norm's weight, its
// epsilon, and an addend.
enum { X, WEIGHTS, SCALES, FIRST_OF_TYPE };
enum { CODES = 16, BF12_INPUTS = 4 };

// Reads bf12's inputs, from `first` on: the number that each code stands for, and the outliers.
static Bf12 bf12_of(Call call, size_t first) {
    Bf12 bf12 = {.starts = input_of(call, first + 1).data, .places = input_of(call, first + 2).data,
                 .values = input_of(call, first + 3).data};
    const uint32_t *powers = input_of(call, first).data;
    for (size_t i = 0; i < sizeof(Bytes); i++) bf12.high_bytes[i] = powers[i % CODES] >> 24;
    return bf12;
}

static int64_t inputs_of(WeightType type, Tensor weights) {
    static const int together[] = {[BF16] = 1, [BF12] = QUAD, [FP16] = 1, [INT8] = 2, [INT4] = 4};
    return weights.size[1] * together[type];
}

static Status linear(Call call, WeightType type, int has_fp16_scales) {
    const Tensor x = input_of(call, X), weights = input_of(call, WEIGHTS);
    const Tensor scales = input_of(call, SCALES);
    const size_t fused = FIRST_OF_TYPE + (type == BF12 ? BF12_INPUTS : type == INT4);
    const Tensor norm = input_of(call, fused), addend = input_of(call, fused + 2);
    Product product = {.type = type, .x = x.data, .weights = weights.data, .scales = scales.data,
                       .rows = x.size[0], .inputs = inputs_of(type, weights),
                       .outputs = scales.size[0], .norm = norm.data, .addend = addend.data,
                       .addend_stride = addend.size[1]};  // which is 0 for a bias
    product.is_gated = x.size[1] == 2 * product.inputs;
    if (type == BF12) product.bf12 = bf12_of(call, FIRST_OF_TYPE);
    if (norm.data) product.epsilon = *(const float *)input_of(call, fused + 1).data;

    Status failure = output_of(call, (int64_t[]){product.rows, product.outputs}, 2, &product.y);
    if (failure) return failure;
    if (type != INT4) return multiply(call, product);
    const Tensor blocks = input_of(call, FIRST_OF_TYPE);
    const BlockScales block_scales = {blocks.data, blocks.size[1], has_fp16_scales};
    return multiply_int4(call, product, block_scales);
}

Status matmul_bf16(void *kernel, Call call) { return linear(call, BF16, 0); }
Status matmul_bf12(void *kernel, Call call) { return linear(call, BF12, 0); }
Status matmul_fp16(void *kernel, Call call) { return linear(call, FP16, 0); }
Status matmul_int8(void *kernel, Call call) { return linear(call, INT8, 0); }
Status matmul_int4(void *kernel, Call call) { return linear(call, INT4, 0); }
Status matmul_int4_fp16(void *kernel, Call call) { return linear(call, INT4, 1); }

// Writes one output's 16-bit weights to `y`, in fp32.
static void read_row(WeightType type, Tensor weights, int64_t token, float *y) {
    const int64_t width = weights.size[1];
    const int output = token % PANEL;
    const uint16_t *from = (const uint16_t *)weights.data + token / PANEL * width * PANEL;
    from += type == BF16 ? output % HALF * 2 + output / HALF : output;
    for (int64_t i = 0; i < width; i++) {
        const uint16_t narrow[LANES] = {from[i * PANEL]};
        y[i] = type == BF16 ? ((Floats)(Ints){narrow[0] * 0x10000u})[0] : from_fp16(narrow)[0];
    }
}

static void read_bf12_row(const Bf12 *bf12, Tensor weights, int64_t token, float *y) {
    const int64_t panel = token / PANEL, output = token % PANEL, word = output % HALF;
    const char *quad = (const char *)weights.data + panel * weights.size[1] * BF12_LINES * LINE;
    for (float *to = y; to < y + inputs_of(BF12, weights); quad += BF12_LINES * LINE) {
        UNROLL for (int input = 0; input < QUAD; input++) {
            const Ints both = bf16_words(bf12, quad, input, word / LANES * LANES);
            const uint32_t bits = (uint32_t)both[word % LANES] >> (output / HALF * 16) << 16;
            memcpy(to++, &bits, sizeof bits);
        }
    }
    for (int64_t index = bf12->starts[panel]; index < bf12->starts[panel + 1]; index++)
        if (bf12->places[index].output == token) y[bf12->places[index].input] = bf12->values[index];
}

// The inputs are the packed weights, their scales, the wanted outputs, and bf12's other parts.
static Status look_up(Call call, WeightType type) {
    const Tensor weights = input_of(call, 0), tokens = input_of(call, 2);
    const int64_t width = inputs_of(type, weights), vocabulary = input_of(call, 1).size[0];
    const Bf12 bf12 = type == BF12 ? bf12_of(call, FIRST_OF_TYPE) : (Bf12){0};
    float *y;
    Status failure = output_of(call, (int64_t[]){tokens.size[0], width}, 2, &y);
    for (int64_t row = 0; !failure && row < tokens.size[0]; row++, y += width) {
        int64_t token = ((const int64_t *)tokens.data)[row];
        if (token < 0) token += vocabulary;  // as Gather does
        if (token < 0 || token >= vocabulary)
            return failure_of("A token is outside the vocabulary");
        type == BF12 ? read_bf12_row(&bf12, weights, token, y) : read_row(type, weights, token, y);
    }
    return failure;
}

Status look_up_bf16(void *kernel, Call call) { return look_up(call, BF16); }
Status look_up_bf12(void *kernel, Call call) { return look_up(call, BF12); }
Status look_up_fp16(void *kernel, Call call) { return look_up(call, FP16); }
