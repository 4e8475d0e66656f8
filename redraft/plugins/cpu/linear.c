// The ops that read packed weights: the products, and the lookup in a tied embedding table.
#include "matmul.h"

// A product's inputs. Next come int4's block scales, and then the optional ones: a norm's weight,
// its epsilon, and an addend.
enum { X, WEIGHTS, SCALES, FIRST_FUSED };

static Status linear(Call call, WeightType type, int has_fp16_scales) {
    static const int inputs_of_a_line[] = {[BF16] = 1, [FP16] = 1, [INT8] = 2, [INT4] = 4};
    const Tensor x = input_of(call, X), weights = input_of(call, WEIGHTS);
    const Tensor scales = input_of(call, SCALES);
    const size_t fused = FIRST_FUSED + (type == INT4);
    const Tensor norm = input_of(call, fused), addend = input_of(call, fused + 2);
    Product product = {.type = type, .x = x.data, .weights = weights.data, .scales = scales.data,
                       .rows = x.size[0], .inputs = weights.size[1] * inputs_of_a_line[type],
                       .outputs = scales.size[0], .norm = norm.data, .addend = addend.data,
                       .addend_stride = addend.size[1]};  // which is 0 for a bias
    product.is_gated = x.size[1] == 2 * product.inputs;
    if (norm.data) product.epsilon = *(const float *)input_of(call, fused + 1).data;

    Status failure = output_of(call, (int64_t[]){product.rows, product.outputs}, 2, &product.y);
    if (failure) return failure;
    if (type != INT4) return multiply(call, product);
    const Tensor blocks = input_of(call, FIRST_FUSED);
    const BlockScales block_scales = {blocks.data, blocks.size[1], has_fp16_scales};
    return multiply_int4(call, product, block_scales);
}

Status matmul_bf16(void *kernel, Call call) { return linear(call, BF16, 0); }
Status matmul_fp16(void *kernel, Call call) { return linear(call, FP16, 0); }
Status matmul_int8(void *kernel, Call call) { return linear(call, INT8, 0); }
Status matmul_int4(void *kernel, Call call) { return linear(call, INT4, 0); }
Status matmul_int4_fp16(void *kernel, Call call) { return linear(call, INT4, 1); }

// The inputs are the packed weights, their scales, and the outputs whose weights are wanted.
static Status look_up(Call call, WeightType type) {
    const Tensor weights = input_of(call, 0), tokens = input_of(call, 2);
    const int64_t width = weights.size[1], vocabulary = input_of(call, 1).size[0];
    float *y;
    Status failure = output_of(call, (int64_t[]){tokens.size[0], width}, 2, &y);
    for (int64_t row = 0; !failure && row < tokens.size[0]; row++, y += width) {
        int64_t token = ((const int64_t *)tokens.data)[row];
        if (token < 0) token += vocabulary;  // as Gather does
        if (token < 0 || token >= vocabulary)
            return failure_of("A token is outside the vocabulary");
        const int output = token % PANEL;
        const uint16_t *from = (const uint16_t *)weights.data + token / PANEL * width * PANEL;
        from += type == BF16 ? output % HALF * 2 + output / HALF : output;
        for (int64_t i = 0; i < width; i++) {
            const uint16_t narrow[LANES] = {from[i * PANEL]};
            y[i] = type == BF16 ? ((Floats)(Ints){narrow[0] * 0x10000u})[0] : from_fp16(narrow)[0];
        }
    }
    return failure;
}

Status look_up_bf16(void *kernel, Call call) { return look_up(call, BF16); }
Status look_up_fp16(void *kernel, Call call) { return look_up(call, FP16); }
