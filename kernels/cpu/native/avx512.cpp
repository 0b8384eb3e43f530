#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

PACELINE_BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")
namespace paceline::avx512 {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
constexpr int kAccumulators = 20;
using Vec = float __attribute__((vector_size(4 * kLanes)));

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

inline Vec load_halves(const uint16_t* from) {
  return _mm512_maskz_cvtph_ps(0xffff, _mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline void store_halves(uint16_t* to, Vec value) {
  _mm256_storeu_si256(reinterpret_cast<__m256i*>(to),
                      _mm512_maskz_cvtps_ph(0xffff, value, _MM_FROUND_TO_NEAREST_INT));
}

using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

inline Shorts widen(const char* from) {
  return (Shorts)_mm512_cvtepi8_epi16(_mm256_loadu_si256(reinterpret_cast<const __m256i*>(from)));
}

inline Ints add_pair_products(Ints a, Ints b, Ints sums) {
  return sums + (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

// As assembly, these two need no further build of every kernel.
struct Vpdpbusd {
  static Ints add(Ints x, Ints weights, Ints sums) {
    asm("vpdpbusd %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
};

struct Vdpbf16ps {
  static Vec add(Vec x, Vec weights, Vec sums) {
    asm("vdpbf16ps %2, %1, %0" : "+v"(sums) : "v"(weights), "v"(x));
    return sums;
  }
};

#include "ops/all.h"
#include "ops/amx.h"

const Kernels kVnniKernels = kKernelsWith<Products<Bf16Singles, Int8Quads<Vpdpbusd>>>;
const Kernels kAmxKernels = kKernelsWith<Products<Bf16Singles, Int8Amx>>;
const Kernels kBf16Kernels = kKernelsWith<Products<Bf16Pairs<Vdpbf16ps>, Int8Quads<Vpdpbusd>>>;

}  // namespace paceline::avx512
PACELINE_END_TARGET
#endif
