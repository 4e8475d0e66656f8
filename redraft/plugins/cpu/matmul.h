// The product in matmul.c, for the kernels that are built on it.
#pragma once

#include "host.h"

enum { LINE = 64 };  // the bytes of weights that are read at a time
typedef enum { BF16, FP16, INT8 } WeightType;

// y [rows, outputs] is x [rows, inputs] times the weights, with a scale for each output.
// The number of inputs is a multiple of 4.
Status multiply(Call call, WeightType type, const float *x, const char *weights,
                const float *scales, float *y, int64_t rows, int64_t inputs, int64_t outputs);
