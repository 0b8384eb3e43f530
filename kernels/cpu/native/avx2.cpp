// The kernels for AVX2.
#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

PACELINE_BEGIN_TARGET("avx2,fma,f16c")
namespace paceline::avx2 {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
constexpr int kAccumulators = 12;
using Vec = float __attribute__((vector_size(4 * kLanes)));

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

inline Vec load_halves(const uint16_t* from) {
  return _mm256_cvtph_ps(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline void store_halves(uint16_t* to, Vec value) {
  _mm_storeu_si128(reinterpret_cast<__m128i*>(to),
                   _mm256_cvtps_ph(value, _MM_FROUND_TO_NEAREST_INT));
}

using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

inline Shorts widen(const char* from) {
  return (Shorts)_mm256_cvtepi8_epi16(_mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline Ints add_pair_products(Ints a, Ints b, Ints sums) {
  return sums + (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

inline Ints widen_bytes(const char* from) {
  return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
}

// This is assembly, or the compiler regroups the additions and runs out of registers.
inline Ints add_byte_products(Ints x, Ints weights, Ints sums) {
  asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16((__m256i)weights, (__m256i)x)));
  return sums;
}

inline Ints look_up(const uint8_t* table, Ints bytes) {
  const __m128i row = _mm_load_si128(reinterpret_cast<const __m128i*>(table));
  return (Ints)_mm256_shuffle_epi8(_mm256_broadcastsi128_si256(row), (__m256i)bytes);
}

#include "ops/all.h"

}  // namespace paceline::avx2
PACELINE_END_TARGET
#endif
