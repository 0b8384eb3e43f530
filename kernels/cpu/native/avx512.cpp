// The kernels for AVX-512, alone and with its extensions.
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

inline Ints widen_bytes(const char* from) {
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff,
                                          _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

// This is assembly, or the compiler regroups the additions and runs out of registers.
inline Ints add_byte_products(Ints x, Ints weights, Ints sums) {
  asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(_mm512_maddubs_epi16((__m512i)weights, (__m512i)x)));
  return sums;
}

inline Ints look_up(const uint8_t* table, Ints bytes) {
  const __m128i row = _mm_load_si128(reinterpret_cast<const __m128i*>(table));
  return (Ints)_mm512_shuffle_epi8(_mm512_maskz_broadcast_i32x4(0xffff, row), (__m512i)bytes);
}

// These two are assembly, so that they need no further build of every kernel.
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

// clang-format off
#include "ops/all.h"
#include "layouts/int8_amx.h"
// clang-format on

struct Vnni : NoExtensions {
  using ByteDot = Vpdpbusd;
};
struct VnniAndAmx : Vnni {
  static constexpr bool kAmx = true;
};
struct VnniAndBf16 : Vnni {
  using Bf16Dot = Vdpbf16ps;
};

const Kernels kVnniKernels = kKernelsWith<Vnni>;
const Kernels kAmxKernels = kKernelsWith<VnniAndAmx>;
const Kernels kBf16Kernels = kKernelsWith<VnniAndBf16>;

}  // namespace paceline::avx512
PACELINE_END_TARGET
#endif
