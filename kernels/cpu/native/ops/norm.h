// RMS norms, of whole rows and of each head.

inline void normalise(const float* from, int size, const float* weight, float epsilon, float* to) {
  const float squares = ordered_sum(size, [&](int i) {
    const Vec value = load_first(from + i, size - i);
    return value * value;
  });
  const float scale = 1.0f / std::sqrt(squares / size + epsilon);
  for (int i = 0; i < size; ++i) to[i] = from[i] * scale * weight[i];
}

inline void rms_norm(Pool& pool, const float* x, int rows, int size, const float* weight,
                     float epsilon, float* out) {
  for_each_row(pool, rows, [&](int64_t row) {
    normalise(x + row * size, size, weight, epsilon, out + row * size);
  });
}

inline void norm_heads(Pool& pool, float* x, int rows, int width, int first, const float* weights,
                       int heads, int size, float epsilon) {
  for_each_row(pool, rows, [&](int64_t row) {
    for (int head = 0; head < heads; ++head) {
      float* at = x + row * width + first + head * size;
      normalise(at, size, weights + head * size, epsilon, at);
    }
  });
}
