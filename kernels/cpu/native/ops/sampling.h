// Keyed sampling and logprobs, without sorting the vocabulary.
//
// Tokens are ordered by logit, ties to the lowest id. Top-k and top-p each keep a leading part of
// that order, so both come down to a bound: the last token kept.

struct Ranked {
  float logit;
  int32_t id;
  bool operator<(const Ranked& other) const {
    return logit > other.logit || (logit == other.logit && id < other.id);
  }
};

PACELINE_INLINE Ints ids_from(int first) {
  Ints ids;
  for (int lane = 0; lane < kLanes; ++lane) ids[lane] = lane;
  return ids + first;
}

PACELINE_INLINE bool any(Ints flags) {
  uint64_t words[kLanes / 2], all = 0;
  std::memcpy(words, &flags, sizeof flags);
  for (uint64_t word : words) all |= word;
  return all;
}

// The natural logarithm of a positive number, by the series of atanh.
inline double log(double x) {
  int octaves;
  double rest = std::frexp(x, &octaves);
  if (rest < 0.75) rest *= 2, --octaves;
  const double z = (rest - 1) / (rest + 1);
  double series = 0;
  for (int odd = 21; odd > 0; odd -= 2) series = series * z * z + 1.0 / odd;
  return 2 * z * series + octaves * 0.6931471805599453;
}

// Returns the best `count` tokens in no order, except that the worst of them comes last.
inline std::vector<Ranked> leading(const float* logits, int size, int count) {
  std::vector<Ranked> kept;
  float floor = -kInfinity;
  const auto trim = [&] {
    std::nth_element(kept.begin(), kept.begin() + count - 1, kept.end());
    kept.resize(count);
    floor = kept.back().logit;
  };
  for (int id = 0; id < count; ++id) kept.push_back({logits[id], id});
  trim();
  for (int i = count; i < size; i += kLanes) {
    const Ints better = load_first(logits + i, size - i, -kInfinity) > floor;
    if (!any(better)) continue;
    for (int lane = 0; lane < kLanes; ++lane)
      if (better[lane]) kept.push_back({logits[i + lane], i + lane});
    if (kept.size() >= 2 * size_t(count) + 32) trim();
  }
  trim();
  return kept;
}

// Makes 32 random bits for each token from the row's key alone, as kernels/interface/noise.py does.
PACELINE_INLINE Words noise_bits(uint64_t key, Ints ids) {
  const auto mix = [](Words x) PACELINE_ALWAYS {
    x = (x ^ (x >> 16)) * 0x85ebca6bu;
    x = (x ^ (x >> 13)) * 0xc2b2ae35u;
    return x ^ (x >> 16);
  };
  return mix(mix((Words)ids * 0x9e3779b9u + uint32_t(key)) ^ uint32_t(key >> 32));
}

struct WeightedRow {
  const float* logits;
  const float* weights;  // probabilities over that of the best token, padded to whole vectors
  int size;

  PACELINE_INLINE Vec weights_up_to(Ranked bound, int i) const {
    const Vec logit = load_first(logits + i, size - i, -kInfinity);
    const Ints kept = (logit > bound.logit) | ((logit == bound.logit) & (ids_from(i) <= bound.id));
    return kept ? load(weights + i) : Vec{};
  }

  // The mass is summed in integers, so that the order of the sum cannot matter.
  int64_t mass_up_to(Ranked bound) const {
    using Longs = int64_t __attribute__((vector_size(8 * kLanes)));
    Longs sums = {};
    for (int i = 0; i < size; i += kLanes) {
      const Ints mass = __builtin_convertvector(weights_up_to(bound, i) * 0x1p30f, Ints);
      sums += __builtin_convertvector(mass, Longs);
    }
    int64_t total = 0;
    for (int lane = 0; lane < kLanes; ++lane) total += sums[lane];
    return total;
  }

  // Finds the largest weight / -log(1 - uniform), which is the largest logit / T + Gumbel noise.
  int32_t race_up_to(Ranked bound, uint64_t key) const {
    double best = 0;
    int32_t winner = -1;
    for (int i = 0; i < size; i += kLanes) {
      const Vec weight = weights_up_to(bound, i);
      const Ints draws = (Ints)(noise_bits(key, ids_from(i)) >> 1);
      // -log(1 - u) is above u, so nearly every token is out before a logarithm is taken.
      const Ints hopeful = weight > __builtin_convertvector(draws, Vec) * float(best * 0x0.ffp-31);
      if (!any(hopeful)) continue;
      for (int lane = 0; lane < kLanes; ++lane) {
        if (!hopeful[lane]) continue;
        const double score = weight[lane] / -log(1 - (draws[lane] + 0.5) * 0x1p-31);
        if (score > best) best = score, winner = i + lane;
      }
    }
    return winner;
  }
};

// Its weights last until this thread weighs another row.
inline WeightedRow weigh(const float* logits, int size, float peak, float coolness, float min_p) {
  static thread_local Scratch<float> scratch;
  float* weights = scratch.at_least(round_up(size, kLanes));
  for (int i = 0; i < size; i += kLanes) {
    const Vec weight = exp((load_first(logits + i, size - i, -kInfinity) - peak) * coolness);
    store(weights + i, weight >= min_p ? weight : Vec{});
  }
  return {logits, weights, size};
}

inline Ranked top_k_bound(const float* logits, int size, int top_k) {
  return top_k > 0 && top_k < size ? leading(logits, size, top_k).back() : Ranked{-kInfinity, size};
}

inline int32_t sample_row(const float* logits, int size, float temperature, float top_p,
                          float min_p, int top_k, uint64_t key) {
  const int32_t best = argmax_row(logits, size);
  if (best < 0 || temperature == 0) return best;
  const WeightedRow row = weigh(logits, size, logits[best], 1 / temperature, min_p);
  Ranked bound = top_k_bound(logits, size, top_k);
  if (top_p >= 1) return row.race_up_to(bound, key);
  // A winner outside the nucleus rules out all behind it too, which on average halves the mass.
  const double nucleus = double{top_p} * row.mass_up_to(bound);
  for (;;) {
    const int32_t winner = row.race_up_to(bound, key);
    bound = {logits[winner], winner - 1};
    if (winner == best || row.mass_up_to(bound) < nucleus) return winner;
  }
}

inline void sample(Pool& pool, const float* logits, int rows, int size, const float* shapes,
                   const int32_t* top_k, const int64_t* keys, int32_t* out) {
  pool.run(rows, [&](int64_t row) {
    const float* shape = shapes + 3 * row;
    out[row] =
        sample_row(logits + row * size, size, shape[0], shape[1], shape[2], top_k[row], keys[row]);
  });
}

// Finds the first token at which the mass reaches `nucleus`, which the whole row's must.
inline Ranked nucleus_bound(const WeightedRow& row, double nucleus) {
  std::vector<Ranked> tokens;
  for (int64_t count = 64;; count *= 16) {
    tokens = leading(row.logits, row.size, int(std::min<int64_t>(count, row.size)));
    if (count >= row.size || row.mass_up_to(tokens.back()) >= nucleus) break;
  }
  int64_t before = 0;  // the mass of the tokens before `first`
  auto first = tokens.begin(), end = tokens.end();
  while (end - first > 1) {
    const auto middle = first + (end - first) / 2;
    std::nth_element(first, middle, end);
    int64_t mass = before;
    for (auto token = first; token != middle; ++token)
      mass += int32_t(row.weights[token->id] * 0x1p30f);
    if (mass >= nucleus)
      end = middle;
    else
      first = middle, before = mass;
  }
  return *first;
}

inline void processed_logits(Pool& pool, const float* logits, int size, float temperature,
                             float top_p, float min_p, int top_k, float* out) {
  pool.run(1, [&](int64_t) {
    const int32_t best = argmax_row(logits, size);
    if (best < 0 || temperature == 0) {
      std::fill_n(out, size, -kInfinity);
      out[std::max(best, 0)] = 0;
      return;
    }
    const float peak = logits[best], coolness = 1 / temperature;
    const WeightedRow row = weigh(logits, size, peak, coolness, min_p);
    Ranked bound = top_k_bound(logits, size, top_k);
    if (top_p < 1) bound = nucleus_bound(row, double{top_p} * row.mass_up_to(bound));
    for (int i = 0; i < size; i += kLanes) {
      const Vec scaled = (load_first(logits + i, size - i, -kInfinity) - peak) * coolness;
      store_first(out + i, size - i, row.weights_up_to(bound, i) > 0 ? scaled : splat(-kInfinity));
    }
  });
}

inline void logprobs(Pool& pool, const float* logits, int size, const int32_t* rows, int count,
                     const int32_t* tokens, int top, int32_t* top_ids, float* values) {
  pool.run(count, [&](int64_t index) {
    const float* row = logits + int64_t{rows[index]} * size;
    int32_t* ids = top_ids + index * top;
    float* out = values + index * (top + 1);
    const int32_t best = argmax_row(row, size), token = tokens[rows[index]];
    if (best < 0 || token < 0) {
      std::fill_n(ids, top, 0);
      std::fill_n(out, top + 1, std::numeric_limits<float>::quiet_NaN());
      return;
    }
    const float peak = row[best];
    const float log_total = log(double{ordered_sum(
        size, [&](int i) { return exp(load_first(row + i, size - i, -kInfinity) - peak); })});
    out[0] = row[token] - peak - log_total;
    if (top == 0) return;
    std::vector<Ranked> first = leading(row, size, top);
    std::sort(first.begin(), first.end());
    for (int i = 0; i < top; ++i)
      ids[i] = first[i].id, out[i + 1] = first[i].logit - peak - log_total;
  });
}
