// Rotary embeddings.

// Each row of `out` is its cosines, then its sines.
inline void rotation(Pool& pool, const int32_t* positions, int rows, const float* frequencies,
                     int count, float* out) {
  for_each_row(pool, rows, [&](int64_t row) {
    for (int i = 0; i < count; ++i) {
      const double angle = static_cast<float>(positions[row]) * frequencies[i];
      out[2 * row * count + i] = std::cos(angle);
      out[(2 * row + 1) * count + i] = std::sin(angle);
    }
  });
}

inline void rotate(float* __restrict head, const float* __restrict turn, int half) {
  for (int i = 0; i < half; ++i) {
    const float low = head[i], high = head[half + i], cosine = turn[i], sine = turn[half + i];
    head[i] = low * cosine - high * sine;
    head[half + i] = high * cosine + low * sine;
  }
}
