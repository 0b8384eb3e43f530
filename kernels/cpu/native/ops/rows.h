// Rounds a stretch of a row to int8, by its own values alone.

// The bits of magnitudes are ordered as they are, with NaN above all.
PACELINE_INLINE Ints larger_magnitudes(Ints peaks, Vec values) {
  const Ints magnitudes = (Ints)values & 0x7fffffff;
  return magnitudes > peaks ? magnitudes : peaks;
}

PACELINE_INLINE float largest_magnitude(Ints peaks) {
  const int32_t bits = fold(&peaks, [](auto a, auto b) { return a > b ? a : b; });
  float peak;
  std::memcpy(&peak, &bits, sizeof peak);
  return peak;
}

template <class Element>
PACELINE_INLINE void store_as(void* to, Ints values) {
  typedef Element Narrow __attribute__((vector_size(sizeof(Element) * kLanes)));
  const Narrow narrow = __builtin_convertvector(values, Narrow);
  std::memcpy(to, &narrow, sizeof narrow);
}

// Rounds to [-127, 127], with zeros past `size`. Returns the unit, or NaN if a value is not finite.
template <int Vectors>
PACELINE_INLINE float round_vectors(const float* from, int size, Ints (&rounded)[Vectors]) {
  Vec values[Vectors];
  Ints peaks = {};
  for (int v = 0; v < Vectors; ++v) {
    values[v] = load_first(from + v * kLanes, size - v * kLanes);
    peaks = larger_magnitudes(peaks, values[v]);
  }
  const float peak = largest_magnitude(peaks);
  const bool finite = std::isfinite(peak);
  const float unit = finite ? std::max(peak, 1e-30f) / 127 : peak - peak;
  for (int v = 0; v < Vectors; ++v) {
    const Vec shifted =
        fma(finite ? values[v] : Vec{}, splat(finite ? 1 / unit : 0), splat(kRounder));
    rounded[v] = (Ints)shifted - (Ints)splat(kRounder);
  }
  return unit;
}
