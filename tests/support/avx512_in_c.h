// Read before each source, it makes the AVX-512 kernels run on SIMDe's intrinsics in plain C.
#define SIMDE_NO_NATIVE
#define SIMDE_ENABLE_NATIVE_ALIASES
#include <simde/x86/avx512.h>
#include <simde/x86/f16c.h>

#define __AVX512F__ 1
#define _IMMINTRIN_H_INCLUDED  // so that GCC's own intrinsics stay out

#undef _mm512_madd_epi16  // SIMDe 0.7 gives this alias the wrong arguments
#define _mm512_madd_epi16 simde_mm512_madd_epi16

#ifndef _mm512_cvtph_ps  // SIMDe has it from 0.8 on
static inline __m512 _mm512_cvtph_ps(__m256i halves) {
    const __m256 parts[] = {_mm256_cvtph_ps(_mm256_extracti128_si256(halves, 0)),
                            _mm256_cvtph_ps(_mm256_extracti128_si256(halves, 1))};
    return _mm512_loadu_ps(parts);
}
#endif
