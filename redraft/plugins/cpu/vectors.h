// All that differs between AVX-512, AVX2 and NEON. The rest uses GCC's and Clang's vector types.
#pragma once

#include <stdint.h>
#include <string.h>

#if defined(__AVX512F__)
#include <immintrin.h>
#define LANES 16
#define TILE_ROWS 12  // the rows of a product whose sums fit in registers, two vectors for each
#elif defined(__AVX2__)
#include <immintrin.h>
#define LANES 8
#define TILE_ROWS 6
#elif defined(__aarch64__)
#include <arm_neon.h>
#define LANES 4
#define TILE_ROWS 12
#else
#error "These kernels need AVX2, AVX-512 or NEON."
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLL _Pragma("GCC unroll 16")

typedef float Floats __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int32_t Ints __attribute__((vector_size(4 * LANES), aligned(4), may_alias));
typedef int16_t Shorts __attribute__((vector_size(2 * LANES), aligned(2), may_alias));
typedef int8_t Chars __attribute__((vector_size(LANES), aligned(1), may_alias));
typedef uint8_t Bytes __attribute__((vector_size(4 * LANES), aligned(1), may_alias));

// sum + a * b. Left to itself, GCC reorders these and runs out of AVX2's 16 registers.
INLINE Floats multiply_add(Floats sum, Floats a, Floats b) {
#if LANES == 8
    __asm__ volatile("vfmadd231ps %2, %1, %0" : "+x"(sum) : "x"(a), "x"(b));
    return sum;
#else
    return sum + a * b;
#endif
}

// `Pairs` has two int16 for each lane. `add_products` multiplies them by the two int16 in `x`, and
// adds both products to the lane's sum.
#if LANES == 16
typedef __m512i Pairs;
INLINE Floats from_fp16(const void *address) {
    return _mm512_cvtph_ps(_mm256_loadu_si256(address));
}
INLINE Pairs from_int8(const void *address) {
    return _mm512_cvtepi8_epi16(_mm256_loadu_si256(address));
}
INLINE Ints add_products(Ints sums, Pairs pairs, int32_t x) {
#ifdef __AVX512VNNI__
    // With the intrinsic, GCC copies each sum to another register and back.
    __asm__("vpdpwssd %2, %1, %0" : "+v"(sums) : "v"(pairs), "v"(_mm512_set1_epi32(x)));
    return sums;
#else
    return sums + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi32(x));
#endif
}
#elif LANES == 8
typedef __m256i Pairs;
INLINE Floats from_fp16(const void *address) { return _mm256_cvtph_ps(_mm_loadu_si128(address)); }
INLINE Pairs from_int8(const void *address) {
    return _mm256_cvtepi8_epi16(_mm_loadu_si128(address));
}
INLINE Ints add_products(Ints sums, Pairs pairs, int32_t x) {
    return sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi32(x));
}
#else
typedef int16x4x2_t Pairs;
INLINE Floats from_fp16(const void *address) { return (Floats)vcvt_f32_f16(vld1_f16(address)); }
INLINE Pairs from_int8(const void *address) {
    const int16x8_t both = vmovl_s8(vld1_s8(address));
    return vuzp_s16(vget_low_s16(both), vget_high_s16(both));
}
INLINE Ints add_products(Ints sums, Pairs pairs, int32_t x) {
    const int32x4_t half = vmlal_n_s16((int32x4_t)sums, pairs.val[0], (int16_t)x);
    return (Ints)vmlal_n_s16(half, pairs.val[1], (int16_t)(x >> 16));
}
#endif

// `from_quads` joins four numbers, from `first` on, of every fourth row. `zipped_floats` alternates
// the lanes of `a` and `b` from one half of each four.
#if LANES == 16
INLINE Floats from_quads(const float **rows, int64_t first) {
    __m512 quads = _mm512_castps128_ps512(_mm_loadu_ps(rows[0] + first));
    quads = _mm512_insertf32x4(quads, _mm_loadu_ps(rows[4] + first), 1);
    quads = _mm512_insertf32x4(quads, _mm_loadu_ps(rows[8] + first), 2);
    return _mm512_insertf32x4(quads, _mm_loadu_ps(rows[12] + first), 3);
}
INLINE Floats zipped_floats(Floats a, Floats b, int half) {
    return half ? _mm512_unpackhi_ps(a, b) : _mm512_unpacklo_ps(a, b);
}
#elif LANES == 8
INLINE Floats from_quads(const float **rows, int64_t first) {
    const __m256 low = _mm256_castps128_ps256(_mm_loadu_ps(rows[0] + first));
    return _mm256_insertf128_ps(low, _mm_loadu_ps(rows[4] + first), 1);
}
INLINE Floats zipped_floats(Floats a, Floats b, int half) {
    return half ? _mm256_unpackhi_ps(a, b) : _mm256_unpacklo_ps(a, b);
}
#else
INLINE Floats from_quads(const float **rows, int64_t first) {
    return *(const Floats *)(rows[0] + first);
}
INLINE Floats zipped_floats(Floats a, Floats b, int half) {
    return (Floats)(half ? vzip2q_f32((float32x4_t)a, (float32x4_t)b)
                         : vzip1q_f32((float32x4_t)a, (float32x4_t)b));
}
#endif

// Four columns of LANES rows, from column `first` on.
INLINE void transposed(const float **rows, int64_t first, Floats columns[4]) {
    Floats quads[4];
    UNROLL for (int i = 0; i < 4; i++) quads[i] = from_quads(rows + i, first);
    UNROLL for (int half = 0; half < 2; half++) {
        const Floats even = zipped_floats(quads[0], quads[2], half);
        const Floats odd = zipped_floats(quads[1], quads[3], half);
        columns[2 * half] = zipped_floats(even, odd, 0);
        columns[2 * half + 1] = zipped_floats(even, odd, 1);
    }
}

// Adds 32 products to each lane's sum: those of its four bytes in each of `codes`, which are below
// 16, with the four int8 in each of `quads`. Any 16 such products fit in an int16.
INLINE Ints add_nibble_products(Ints sums, const Bytes codes[8], const int32_t quads[8]) {
#if defined(__AVX512VNNI__)
    UNROLL for (int i = 0; i < 8; i++)
        __asm__("vpdpbusd %2, %1, %0"
                : "+v"(sums)
                : "v"(codes[i]), "v"(_mm512_set1_epi32(quads[i])));
    return sums;
#elif LANES == 16
    __m512i pairs = {0};
    UNROLL for (int i = 0; i < 8; i++)
        pairs = _mm512_add_epi16(
            pairs, _mm512_maddubs_epi16((__m512i)codes[i], _mm512_set1_epi32(quads[i])));
    return sums + (Ints)_mm512_madd_epi16(pairs, _mm512_set1_epi16(1));
#elif LANES == 8
    __m256i pairs = {0};
    UNROLL for (int i = 0; i < 8; i++)
        pairs = _mm256_add_epi16(
            pairs, _mm256_maddubs_epi16((__m256i)codes[i], _mm256_set1_epi32(quads[i])));
    return sums + (Ints)_mm256_madd_epi16(pairs, _mm256_set1_epi16(1));
#elif defined(__ARM_FEATURE_DOTPROD)
    int32x4_t wide = (int32x4_t)sums;
    UNROLL for (int i = 0; i < 8; i++)
        wide = vdotq_s32(wide, (int8x16_t)codes[i], (int8x16_t)vdupq_n_s32(quads[i]));
    return (Ints)wide;
#else
    int16x8_t low = {0}, high = {0};
    UNROLL for (int i = 0; i < 8; i++) {
        const int8x16_t x = (int8x16_t)vdupq_n_s32(quads[i]);
        low = vmlal_s8(low, vget_low_s8((int8x16_t)codes[i]), vget_low_s8(x));
        high = vmlal_high_s8(high, (int8x16_t)codes[i], x);
    }
    return (Ints)vpadalq_s16((int32x4_t)sums, vpaddq_s16(low, high));
#endif
}

// `looked_up` replaces each index, which is below 16, with that byte of `table`. `zipped`
// alternates the bytes of `a` and `b` from one half of each 16 bytes. Both treat every 16 bytes on
// their own.
#if LANES == 16
INLINE Bytes looked_up(Bytes table, Bytes indices) {
    return (Bytes)_mm512_shuffle_epi8((__m512i)table, (__m512i)indices);
}
INLINE Ints zipped(Bytes a, Bytes b, int half) {
    return (Ints)(half ? _mm512_unpackhi_epi8((__m512i)a, (__m512i)b)
                       : _mm512_unpacklo_epi8((__m512i)a, (__m512i)b));
}
#elif LANES == 8
INLINE Bytes looked_up(Bytes table, Bytes indices) {
    return (Bytes)_mm256_shuffle_epi8((__m256i)table, (__m256i)indices);
}
INLINE Ints zipped(Bytes a, Bytes b, int half) {
    return (Ints)(half ? _mm256_unpackhi_epi8((__m256i)a, (__m256i)b)
                       : _mm256_unpacklo_epi8((__m256i)a, (__m256i)b));
}
#else
INLINE Bytes looked_up(Bytes table, Bytes indices) {
    return (Bytes)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)indices);
}
INLINE Ints zipped(Bytes a, Bytes b, int half) {
    return (Ints)(half ? vzip2q_u8((uint8x16_t)a, (uint8x16_t)b)
                       : vzip1q_u8((uint8x16_t)a, (uint8x16_t)b));
}
#endif

// The lowest byte of each lane.
INLINE Chars narrowed(Ints x) {
    return __builtin_convertvector(__builtin_convertvector(x, Shorts), Chars);
}

#define LOG2_E 1.44269504089f
#define ROUNDER 0x1.8p23f  // adding it leaves the nearest integer in the lowest bits

INLINE Floats splat(float x) { return x - (Floats){0}; }
INLINE Floats where(Ints mask, Floats a, Floats b) {
    return (Floats)((mask & (Ints)a) | (~mask & (Ints)b));
}
INLINE Floats maximum(Floats a, Floats b) { return where(a > b, a, b); }
INLINE float sum_of(Floats x) {
    float sum = 0;
    UNROLL for (int lane = 0; lane < LANES; lane++) sum += x[lane];
    return sum;
}
INLINE float largest_of(Floats x) {
    float largest = x[0];
    UNROLL for (int lane = 1; lane < LANES; lane++) largest = x[lane] > largest ? x[lane] : largest;
    return largest;
}
INLINE int64_t minimum(int64_t a, int64_t b) { return a < b ? a : b; }
INLINE int64_t ceil_div(int64_t whole, int64_t part) { return (whole + part - 1) / part; }

// 2^x for x <= 0, to fp32's precision. It is 0 below -100, so that no product is subnormal, which
// is slow. A NaN stays one.
INLINE Floats power_of_two(Floats x) {
    // The nearest integer becomes the exponent, and a Taylor series of e^y gives the rest.
    Floats shifted = x + ROUNDER, y = (x - (shifted - ROUNDER)) * 0.69314718056f;
    Floats series = splat(1.0f / 5040);
    static const float terms[] = {1.0f / 720, 1.0f / 120, 1.0f / 24, 1.0f / 6, 0.5f, 1, 1};
    UNROLL for (int i = 0; i < 7; i++) series = series * y + terms[i];
    return where(x < -100.0f, splat(0),
                 series * (Floats)(((((Ints)shifted & 0xFF) + 127) & 0xFF) << 23));
}
