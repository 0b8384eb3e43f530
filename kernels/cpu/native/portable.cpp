// Compiler vectors for any processor. On Arm they are NEON.
#if defined(__aarch64__)
#include <arm_neon.h>
#endif

#include "kernels.h"

// The tests also build this file with AVX-512's tile shapes, to run them on any processor.
#ifndef PACELINE_LANES
#define PACELINE_LANES 4
#endif

namespace paceline::portable {

constexpr int kLanes = PACELINE_LANES;
constexpr int kRegisters = 32;
constexpr int kAccumulators = 20;
using Vec = float __attribute__((vector_size(4 * kLanes)));
using Ints = int32_t __attribute__((vector_size(4 * kLanes)));
using Shorts = int16_t __attribute__((vector_size(4 * kLanes)));

inline Shorts widen(const char* from) {
  int8_t __attribute__((vector_size(2 * kLanes))) bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, Shorts);
}

inline Ints widen_bytes(const char* from) {
  uint8_t __attribute__((vector_size(kLanes))) bytes;
  std::memcpy(&bytes, from, sizeof bytes);
  return __builtin_convertvector(bytes, Ints);
}

inline Ints add_byte_products(Ints x, Ints weights, Ints sums) {
  using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
  const Pairs low = (Pairs)((Shorts)((Pairs)x << 8) >> 8), high = (Pairs)((Shorts)x >> 8);
  return (Ints)((Pairs)sums + low * ((Pairs)weights & 255) + high * ((Pairs)weights >> 8));
}

__attribute__((noinline)) inline Ints look_up(const uint8_t* table, Ints bytes) {
  uint8_t each[sizeof bytes];
  std::memcpy(each, &bytes, sizeof each);
  for (uint8_t& byte : each) byte = table[byte];
  std::memcpy(&bytes, each, sizeof each);
  return bytes;
}

#if defined(__aarch64__) && PACELINE_LANES == 4

inline Ints add_pair_products(Ints a, Ints b, Ints sums) {
  const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
  return sums + (Ints)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)),
                                 vmull_high_s16(left, right));
}

inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

inline Vec load_halves(const uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

inline void store_halves(uint16_t* to, Vec value) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(value)));
}

#else

inline Ints add_pair_products(Ints a, Ints b, Ints sums) {
  using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
  const auto low = [](Ints pairs) { return (Ints)((Words)pairs << 16) >> 16; };
  return sums + low(a) * low(b) + (a >> 16) * (b >> 16);
}

inline Vec fma(Vec a, Vec b, Vec c) {
  for (int lane = 0; lane < kLanes; ++lane) c[lane] = __builtin_fmaf(a[lane], b[lane], c[lane]);
  return c;
}

using Halves = _Float16 __attribute__((vector_size(2 * kLanes)));

inline Vec load_halves(const uint16_t* from) {
  Halves halves;
  std::memcpy(&halves, from, sizeof halves);
  return __builtin_convertvector(halves, Vec);
}

inline void store_halves(uint16_t* to, Vec value) {
  const Halves halves = __builtin_convertvector(value, Halves);
  std::memcpy(to, &halves, sizeof halves);
}

#endif

#include "ops/all.h"

}  // namespace paceline::portable
