// The kernels for AVX-512, alone and with its extensions.
#if defined(__x86_64__)
#include <immintrin.h>

#include "kernels.h"

PACELINE_BEGIN_TARGET("avx512f,avx512dq,avx512bw,avx512vl,avx2,fma,f16c")
namespace paceline::avx512 {

constexpr int kLanes = 16;
constexpr int kRegisters = 32;
using Vec = float __attribute__((vector_size(4 * kLanes)));

inline Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }

// This is assembly, or the compiler moves a tile's sums from register to register.
inline Vec add_products(Vec a, Vec b, Vec sums) {
  asm("vfmadd231ps %2, %1, %0" : "+v"(sums) : "v"(a), "v"(b));
  return sums;
}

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

inline Ints widen_bytes(const char* from) {
  return (Ints)_mm512_maskz_cvtepu8_epi32(0xffff,
                                          _mm_loadu_si128(reinterpret_cast<const __m128i*>(from)));
}

inline Ints pair_products(Ints a, Ints b) {
  return (Ints)_mm512_madd_epi16((__m512i)a, (__m512i)b);
}

// Both sums of products are assembly, or the compiler regroups them and runs out of registers.
inline Ints add_pair_products(Ints a, Ints b, Ints sums) {
  asm("vpaddd %1, %0, %0" : "+v"(sums) : "v"(pair_products(a, b)));
  return sums;
}

inline Ints add_byte_products(Ints x, Ints weights, Ints sums) {
  asm("vpaddw %1, %0, %0" : "+v"(sums) : "v"(_mm512_maddubs_epi16((__m512i)weights, (__m512i)x)));
  return sums;
}

inline Ints load_table(const uint8_t* from) {
  const __m128i table = _mm_load_si128(reinterpret_cast<const __m128i*>(from));
  return (Ints)_mm512_maskz_broadcast_i32x4(0xffff, table);
}

inline Ints look_up(Ints table, Ints bytes) {
  return (Ints)_mm512_shuffle_epi8((__m512i)table, (__m512i)bytes);
}

// This is assembly, or the compiler loads it again for each use.
inline Ints load_once(const char* from) {
  __m512i value = _mm512_loadu_si512(from);
  asm("" : "+v"(value));
  return (Ints)value;
}

inline std::pair<Ints, Ints> interleave_bytes(Ints even, Ints odd) {
  return {(Ints)_mm512_unpacklo_epi8((__m512i)even, (__m512i)odd),
          (Ints)_mm512_unpackhi_epi8((__m512i)even, (__m512i)odd)};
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
