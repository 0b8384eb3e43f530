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

inline Ints load_table(const uint8_t* from) {
  Ints table = {};
  std::memcpy(&table, from, 16);
  return table;
}

inline Ints load_once(const char* from) {
  Ints value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

inline Ints add_byte_products(Ints x, Ints weights, Ints sums) {
  using Pairs = uint16_t __attribute__((vector_size(4 * kLanes)));
  const Pairs low = (Pairs)((Shorts)((Pairs)x << 8) >> 8), high = (Pairs)((Shorts)x >> 8);
  return (Ints)((Pairs)sums + low * ((Pairs)weights & 255) + high * ((Pairs)weights >> 8));
}

#if defined(__aarch64__) && PACELINE_LANES == 4

inline Ints pair_products(Ints a, Ints b) {
  const int16x8_t left = (int16x8_t)a, right = (int16x8_t)b;
  return (Ints)vpaddq_s32(vmull_s16(vget_low_s16(left), vget_low_s16(right)),
                          vmull_high_s16(left, right));
}

inline Ints look_up(Ints table, Ints bytes) {
  return (Ints)vqtbl1q_u8((uint8x16_t)table, (uint8x16_t)bytes);
}

inline std::pair<Ints, Ints> interleave_bytes(Ints even, Ints odd) {
  return {(Ints)vzip1q_u8((uint8x16_t)even, (uint8x16_t)odd),
          (Ints)vzip2q_u8((uint8x16_t)even, (uint8x16_t)odd)};
}

inline Vec fma(Vec a, Vec b, Vec c) { return vfmaq_f32(c, a, b); }

inline Vec load_halves(const uint16_t* from) {
  return vcvt_f32_f16(vreinterpret_f16_u16(vld1_u16(from)));
}

inline void store_halves(uint16_t* to, Vec value) {
  vst1_u16(to, vreinterpret_u16_f16(vcvt_f16_f32(value)));
}

#else

inline Ints pair_products(Ints a, Ints b) {
  using Words = uint32_t __attribute__((vector_size(4 * kLanes)));
  const auto low = [](Ints pairs) { return (Ints)((Words)pairs << 16) >> 16; };
  return low(a) * low(b) + (a >> 16) * (b >> 16);
}

using Bytes = uint8_t __attribute__((vector_size(4 * kLanes)));

__attribute__((noinline)) inline Ints look_up(Ints table, Ints indices) {
  Bytes bytes = (Bytes)indices;
  for (int i = 0; i < 4 * kLanes; ++i) bytes[i] = ((Bytes)table)[bytes[i]];
  return (Ints)bytes;
}

__attribute__((noinline)) inline std::pair<Ints, Ints> interleave_bytes(Ints even, Ints odd) {
  Bytes halves[2];
  for (int i = 0; i < 4 * kLanes; ++i) {
    const int to = i / 16 * 16 + i % 8 * 2;
    halves[i / 8 % 2][to] = ((Bytes)even)[i], halves[i / 8 % 2][to + 1] = ((Bytes)odd)[i];
  }
  return {(Ints)halves[0], (Ints)halves[1]};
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

inline Vec add_products(Vec a, Vec b, Vec sums) { return fma(a, b, sums); }
inline Ints add_pair_products(Ints a, Ints b, Ints sums) { return sums + pair_products(a, b); }

#include "ops/all.h"

}  // namespace paceline::portable
