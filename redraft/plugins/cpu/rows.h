// The elementwise work on one token's row, which the kernels do as they read their input.
#pragma once

#include <math.h>

#include "vectors.h"

// RMS norm. `to` may be `from`.
INLINE void normalize(const float *from, const float *weight, float epsilon, int64_t size,
                      float *to) {
    const int64_t whole = size / LANES * LANES;
    Floats squares = {0};
    for (int64_t i = 0; i < whole; i += LANES)
        squares += *(const Floats *)(from + i) * *(const Floats *)(from + i);
    float total = sum_of(squares);
    for (int64_t i = whole; i < size; i++) total += from[i] * from[i];
    const float factor = 1 / sqrtf(total / size + epsilon);
    for (int64_t i = 0; i < size; i++) to[i] = from[i] * factor * weight[i];
}

// SiLU of each gate, times its value in `up`.
INLINE void swiglu(const float *gates, const float *up, int64_t size, float *to) {
    const int64_t whole = size / LANES * LANES;
    for (int64_t i = 0; i < whole; i += LANES) {
        const Floats gate = *(const Floats *)(gates + i);
        const Floats small = power_of_two(where(gate < 0, gate, -gate) * LOG2_E);  // e^-|gate|
        const Floats sigmoid = where(gate < 0, small, splat(1)) / (1 + small);
        *(Floats *)(to + i) = gate * sigmoid * *(const Floats *)(up + i);
    }
    for (int64_t i = whole; i < size; i++) to[i] = gates[i] / (1 + expf(-gates[i])) * up[i];
}

// The largest magnitude in a block. It is not finite if any of the block is not.
INLINE float peak_of(const float *block, int size) {
    // Without their signs, floats are ordered as their bits are, and a NaN comes last.
    typedef int32_t Bits __attribute__((may_alias));
    int32_t largest = 0;
    for (int i = 0; i < size; i++) {
        const int32_t bits = ((const Bits *)block)[i] & INT32_MAX;
        largest = bits > largest ? bits : largest;
    }
    float peak;
    memcpy(&peak, &largest, sizeof peak);
    return peak;
}

// A vector of a block, scaled so that `peak` becomes `level`. Its lowest bits are the integers.
INLINE Ints rounded(const float *values, float peak, float level) {
    const float factor = peak > 1e-30f ? level / peak : 0;
    return (Ints)(*(const Floats *)values * factor + ROUNDER);
}
