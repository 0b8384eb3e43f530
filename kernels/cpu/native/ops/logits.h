// Kernels that edit rows of logits, or find their largest.

// Returns the lowest id of the largest logit, or -1 if that is not finite or any logit is NaN.
inline int32_t argmax_row(const float* logits, int size) {
  Vec best = splat(-kInfinity);
  Ints best_at = {}, broken = {};
  for (int i = 0; i < size; i += kLanes) {
    const Vec next = load_first(logits + i, size - i, -kInfinity);
    const Ints better = next > best;
    broken |= next != next;
    best = better ? next : best;
    best_at = better ? Ints{} + i : best_at;
  }
  int32_t winner = 0;
  for (int lane = 0; lane < kLanes; ++lane) {
    if (broken[lane]) return -1;
    const int32_t id = best_at[lane] + lane;
    if (best[lane] > logits[winner] || (best[lane] == logits[winner] && id < winner)) winner = id;
  }
  return std::isfinite(logits[winner]) ? winner : -1;
}

inline void argmax(Pool& pool, const float* logits, int rows, int size, int32_t* out) {
  pool.run(rows, [&](int64_t row) { out[row] = argmax_row(logits + row * size, size); });
}

inline void adjust(Pool& pool, const float* logits, int size, Adjustments changes, float* out) {
  pool.run(changes.count, [&](int64_t index) {
    float* row = out + index * size;
    std::memcpy(row, logits + int64_t{changes.rows[index]} * size, size * sizeof(float));
    for (int64_t edit = changes.edit_starts[index]; edit < changes.edit_starts[index + 1]; ++edit) {
      const float* terms = changes.edit_terms + 3 * edit;
      float& logit = row[changes.edit_ids[edit]];
      logit += terms[0];
      logit = (logit > 0 ? logit / terms[1] : logit * terms[1]) - terms[2];
    }
    if (changes.mask_of[index] < 0) return;
    const int words = ceil_div(size, 32);
    const int32_t* mask = changes.masks + int64_t{changes.mask_of[index]} * words;
    for (int word = 0; word < words; ++word) {
      float* part = row + 32 * word;
      const int count = std::min(32, size - 32 * word);
      if (mask[word] == 0)
        std::fill_n(part, count, -kInfinity);
      else if (mask[word] != -1)
        for (int bit = 0; bit < count; ++bit)
          if (!(mask[word] >> bit & 1)) part[bit] = -kInfinity;
    }
  });
}

inline void soft_cap(Pool& pool, float* x, int rows, int size, float limit) {
  for_each_row(pool, rows, [&](int64_t row) {
    for (int i = 0; i < size; i += kLanes) {
      float* at = x + row * size + i;
      const Vec grown = exp(load_first(at, size - i) * (2 / limit));
      store_first(at, size - i, limit - 2 * limit / (grown + 1.0f));
    }
  });
}
