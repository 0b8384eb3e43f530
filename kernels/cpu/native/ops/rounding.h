// Rounds 16-bit weights to int4, with the bits of `_to_int4` in kernels/interface/weights.py.

constexpr int kTriedSteps = 16;

PACELINE_INLINE Vec nearest(Vec values) { return values + kRounder - kRounder; }
PACELINE_INLINE Vec clamp(Vec values, Vec least, Vec most) {
  values = values > least ? values : least;
  return values < most ? values : most;
}

// Each lane tries a step of its own.
inline void round_group(const float* weights, uint8_t* codes, uint16_t* scale, uint8_t* zero) {
  float low = 0, high = 0;
  for (int i = 0; i < kRunInputs; ++i)
    low = std::min(low, weights[i]), high = std::max(high, weights[i]);
  uint16_t halves[kTriedSteps];
  float zeros[kTriedSteps], inverses[kTriedSteps], errors[kTriedSteps];
  for (int first = 0; first < kTriedSteps; first += kLanes) {
    Vec tried;
    for (int lane = 0; lane < kLanes; ++lane) tried[lane] = (54 + first + lane) / 64.0f;
    tried = clamp((high - low) * (1.0f / 15) * tried, splat(0x1p-14f), splat(1));
    store_halves(halves + first, tried);
    tried = load_halves(halves + first);
    const Vec inverse = 1 / tried;
    const Vec middle = clamp(nearest(7.5f - (high + low) * 0.5f * inverse), Vec{}, splat(15));
    Vec error = {};
    for (int i = 0; i < kRunInputs; ++i) {
      const Vec level = clamp(nearest(weights[i] * inverse), -middle, 15 - middle);
      const Vec miss = level * tried - weights[i];
      error += miss * miss;
    }
    store(zeros + first, middle), store(inverses + first, inverse), store(errors + first, error);
  }
  const int best = std::min_element(errors, errors + kTriedSteps) - errors;
  *scale = halves[best], *zero = zeros[best];
  for (int i = 0; i < kRunInputs; i += kLanes) {
    const Vec code = nearest(load(weights + i) * inverses[best]) + zeros[best];
    store_as<uint8_t>(codes + i, __builtin_convertvector(clamp(code, Vec{}, splat(15)), Ints));
  }
}

inline void round_to_int4(Pool& pool, const uint16_t* weights, bool is_fp16, int rows, int inputs,
                          uint8_t* values, uint16_t* scales, uint8_t* zeros, float* factors) {
  const int groups = ceil_div(inputs, kRunInputs), size = groups * kRunInputs;
  for_each_row(pool, rows, [&](int64_t row) {
    static thread_local Scratch<float> scratch;
    float* const wide = scratch.at_least(2 * size);
    uint16_t* const narrow = reinterpret_cast<uint16_t*>(wide + size);
    std::fill(std::copy_n(weights + row * inputs, inputs, narrow), narrow + size, 0);
    Ints peaks = {};  // as bits, so that a NaN reaches the factor
    for (int i = 0; i < size; i += kLanes) {
      uint16_t __attribute__((vector_size(2 * kLanes))) bits;
      std::memcpy(&bits, narrow + i, sizeof bits);
      const Vec value =
          is_fp16 ? load_halves(narrow + i) : (Vec)(__builtin_convertvector(bits, Words) << 16);
      store(wide + i, value);
      peaks = larger_magnitudes(peaks, value);
    }
    const float factor = factors[row] = std::max(largest_magnitude(peaks), 1e-30f);
    for (int i = 0; i < size; i += kLanes)
      store(wide + i, std::isfinite(factor) ? load(wide + i) * (1 / factor) : Vec{});
    uint8_t* const codes = reinterpret_cast<uint8_t*>(narrow);
    for (int64_t group = row * groups, i = 0; i < size; ++group, i += kRunInputs)
      round_group(wide + i, codes + i, scales + group, zeros + group);
    uint8_t* const to = values + row * inputs / 2;
    for (int i = 0, bytes = inputs / 2; i < bytes; ++i)
      to[i] = codes[2 * i] | codes[2 * i + 1] << 4;
  });
}
