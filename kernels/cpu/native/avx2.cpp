// The kernels for AVX2.
#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

PACELINE_BEGIN_TARGET("avx2,fma,f16c")
namespace paceline::avx2 {

constexpr int kLanes = 8;
constexpr int kRegisters = 16;
using Vec = float __attribute__((vector_size(4 * kLanes)));

inline Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }

// This is assembly, or the compiler moves a tile's sums from register to register.
inline Vec add_products(Vec a, Vec b, Vec sums) {
  asm("vfmadd231ps %2, %1, %0" : "+x"(sums) : "x"(a), "x"(b));
  return sums;
}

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

inline Ints widen_bytes(const char* from) {
  return (Ints)_mm256_cvtepu8_epi32(_mm_loadl_epi64(reinterpret_cast<const __m128i*>(from)));
}

inline Ints pair_products(Ints a, Ints b) {
  return (Ints)_mm256_madd_epi16((__m256i)a, (__m256i)b);
}

// Both sums of products are assembly, or the compiler regroups them and runs out of registers.
inline Ints add_pair_products(Ints a, Ints b, Ints sums) {
  asm("vpaddd %1, %0, %0" : "+x"(sums) : "x"(pair_products(a, b)));
  return sums;
}

inline Ints add_byte_products(Ints x, Ints weights, Ints sums) {
  asm("vpaddw %1, %0, %0" : "+x"(sums) : "x"(_mm256_maddubs_epi16((__m256i)weights, (__m256i)x)));
  return sums;
}

inline Ints load_table(const uint8_t* from) {
  return (Ints)_mm256_broadcastsi128_si256(_mm_load_si128(reinterpret_cast<const __m128i*>(from)));
}

inline Ints look_up(Ints table, Ints bytes) {
  return (Ints)_mm256_shuffle_epi8((__m256i)table, (__m256i)bytes);
}

// This is assembly, or the compiler loads it again for each use.
inline Ints load_once(const char* from) {
  __m256i value = _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from));
  asm("" : "+x"(value));
  return (Ints)value;
}

inline std::pair<Ints, Ints> interleave_bytes(Ints even, Ints odd) {
  return {(Ints)_mm256_unpacklo_epi8((__m256i)even, (__m256i)odd),
          (Ints)_mm256_unpackhi_epi8((__m256i)even, (__m256i)odd)};
}

#include "ops/all.h"

}  // namespace paceline::avx2
PACELINE_END_TARGET
#endif
