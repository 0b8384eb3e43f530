// The gated delta rule: one token-by-token fp32 scan, the same for prefill, decode and verify.
// See `recur` in kernels/interface/backend.py.

inline float sigmoid(float x) { return 1.0f / (1.0f + exp(splat(-x))[0]); }

// The short causal convolution of `count` channels from `first`, then SiLU.
inline void convolve(const DeltaRule& rule, const float* const* window, int first, int count,
                     float* out) {
  const int channels = 2 * rule.key_heads * rule.key_size + rule.value_heads * rule.value_size;
  const auto some = [&](auto vectors, int i) PACELINE_ALWAYS {
    Vec sums[vectors()] = {}, falls[vectors()];
    for (int tap = 0; tap < rule.kernel_size; ++tap)
      if (window[tap])
        for_tile<1, vectors()>([&](int, int v) {
          const int at = first + i + v * kLanes;
          sums[v] = fma(load(rule.filter + tap * channels + at), load(window[tap] + at), sums[v]);
        });
    for_tile<1, vectors()>([&](int, int v) { falls[v] = -sums[v]; });
    exp_each(falls);
    for_tile<1, vectors()>(
        [&](int, int v) { store(out + i + v * kLanes, sums[v] / (1.0f + falls[v])); });
  };
  int i = 0;
  for (; i + 4 * kLanes <= count; i += 4 * kLanes) some(Count<4>{}, i);
  for (; i < count; i += kLanes) some(Count<1>{}, i);
}

inline void scale_to(float* vector, int size, float length) {
  const float squares =
      ordered_sum(size, [&](int i) { return load(vector + i) * load(vector + i); });
  const float scale = length / std::sqrt(squares + 1e-6f);
  for (int i = 0; i < size; ++i) vector[i] *= scale;
}

// What one position brings to one head.
struct DeltaInputs {
  float *query, *key, *value;
  float decay, beta;
};

// Some columns of a state, which is [key size][value size], and of the vectors that go with it.
template <int Vectors>
struct StateColumns {
  int keys, values, first;

  // Returns what the state holds for a key.
  void recall(const float* state, const float* key, float* recalled) const {
    Vec sums[1][Vectors] = {};
    for (int k = 0; k < keys; ++k)
      accumulate(sums, {key}, k,
                 [&](int v) { return load(state + k * values + first + v * kLanes); });
    for_tile<1, Vectors>([&](int, int v) { store(recalled + first + v * kLanes, sums[0][v]); });
  }

  // Takes in a position, given what its key `recalled`. The same sweep answers its query, and
  // recalls for the next key.
  void update(float* state, const DeltaInputs& now, const float* next_key, float* recalled,
              float* out) const {
    Vec changes[Vectors], answers[Vectors], nexts[Vectors];
    const Vec decay = splat(now.decay);
    for_tile<1, Vectors>([&](int, int v) {
      const int at = first + v * kLanes;
      changes[v] = (load(now.value + at) - load(recalled + at) * decay) * now.beta;
      answers[v] = nexts[v] = Vec{};
    });
    const float *const keys_now = now.key, *const queries = now.query;
    const int64_t pitch = values;
    float* row = state + first;
    for (int k = 0, end = keys; k < end; ++k, row += pitch) {
      const Vec key = splat(keys_now[k]), query = splat(queries[k]), next = splat(next_key[k]);
      for_tile<1, Vectors>([&](int, int v) {
        const Vec cell = add_products(key, changes[v], load(row + v * kLanes) * decay);
        store(row + v * kLanes, cell);
        answers[v] = add_products(cell, query, answers[v]),
        nexts[v] = add_products(cell, next, nexts[v]);
      });
    }
    for_tile<1, Vectors>([&](int, int v) {
      store(out + first + v * kLanes, answers[v]), store(recalled + first + v * kLanes, nexts[v]);
    });
  }
};

// Calls body(columns) for all of a state's columns, as many at once as the registers hold.
template <class Body>
PACELINE_INLINE void for_state_columns(int keys, int values, Body body) {
  constexpr int kVectors = kRegisters == 16 ? 2 : 8;
  int first = 0;
  for (; first + kVectors * kLanes <= values; first += kVectors * kLanes)
    body(StateColumns<kVectors>{keys, values, first});
  for (; first < values; first += kLanes) body(StateColumns<1>{keys, values, first});
}

inline void recur(Pool& pool, const float* x, DeltaRule rule, int spans, const int32_t* starts,
                  const int32_t* positions, const int32_t* orders, float* out) {
  const int keys = rule.key_size, values = rule.value_size, heads = rule.value_heads;
  const int all_keys = rule.key_heads * keys, channels = 2 * all_keys + heads * values;
  const int64_t width = channels + 2 * heads, cells = keys * values;
  const auto remembered = [&](int span, int position) {
    return rule.inputs + (int64_t{orders[3 * span]} * rule.ring + position % rule.ring) * width;
  };
  pool.run(spans * heads, [&](int task) {
    const int span = task / heads, head = task % heads, rows = starts[span + 1] - starts[span];
    if (rows == 0) return;
    const int start = positions[starts[span]], from = start - orders[3 * span + 1];
    const int kept = orders[3 * span + 2], key_at = head / (heads / rule.key_heads) * keys;
    static thread_local Scratch<float> scratch;
    const int inputs_size = 2 * keys + values, end = start + rows;
    float* const own = scratch.at_least(cells + 2 * (inputs_size + values));
    float *const recalled = own + cells + 2 * inputs_size, *const unused = recalled + values;
    const auto inputs_at = [&](int position) {
      const float* window[kMaxConvKernel];
      for (int tap = 0, at = position + 1 - rule.kernel_size; tap < rule.kernel_size; ++tap, ++at)
        window[tap] = at < 0       ? nullptr
                      : at < start ? remembered(span, at)
                                   : x + (starts[span] + at - start) * width;
      float *const query = own + cells + position % 2 * inputs_size, *const key = query + keys;
      convolve(rule, window, key_at, keys, query);
      convolve(rule, window, all_keys + key_at, keys, key);
      convolve(rule, window, 2 * all_keys + head * values, values, key + keys);
      scale_to(query, keys, 1.0f / std::sqrt(float(keys)));
      scale_to(key, keys, 1.0f);
      const float* gates = window[rule.kernel_size - 1] + channels + head;
      const float step = gates[heads] + rule.step_bias[head];
      const float softplus = step <= 20 ? log(1.0 + exp(splat(step))[0]) : step;
      const float decay = exp(-exp(splat(rule.log_rate[head])) * softplus)[0];
      // Rows are far apart, so the hardware would not fetch this head's part of a later one.
      if (const float* later = window[rule.kernel_size - 1] + 2 * width; position >= start) {
        for (int i = 0; i < keys; i += 16)
          __builtin_prefetch(later + key_at + i), __builtin_prefetch(later + all_keys + key_at + i);
        for (int i = 0; i < values; i += 16)
          __builtin_prefetch(later + 2 * all_keys + head * values + i);
        __builtin_prefetch(later + channels + head),
            __builtin_prefetch(later + channels + heads + head);
      }
      return DeltaInputs{query, key, key + keys, decay, sigmoid(gates[0])};
    };
    float* saved = rule.states + (int64_t{orders[3 * span]} * heads + head) * cells;
    // It works on the saved state until the last row that is sure to be kept, then on a copy.
    float* state = saved;
    if (from == 0) std::fill_n(state, cells, 0.0f);
    DeltaInputs next = inputs_at(from);
    for_state_columns(keys, values,
                      [&](auto columns) { columns.recall(state, next.key, recalled); });
    for (int position = from; position < end; ++position) {
      if (position == (kept ? start + kept : from)) state = std::copy_n(saved, cells, own) - cells;
      const DeltaInputs now = next;
      if (position + 1 < end) next = inputs_at(position + 1);
      const int64_t row = starts[span] + position - start;
      float* const answer = position < start ? unused : out + (row * heads + head) * values;
      for_state_columns(keys, values, [&](auto columns) {
        columns.update(state, now, next.key, recalled, answer);
      });
    }
  });
  pool.run(spans, [&](int span) {
    for (int row = std::max(starts[span], starts[span + 1] - rule.ring); row < starts[span + 1];
         ++row)
      std::copy_n(x + row * width, width, remembered(span, positions[row]));
  });
}

inline void gate(Pool& pool, float* x, int rows, int size, const float* gates, int gate_size,
                 bool silu) {
  for_each_row(pool, rows, [&](int64_t row) {
    for (int i = 0; i < size; i += kLanes) {
      const Vec by =
          gate_size == 1 ? splat(gates[row]) : load_first(gates + row * size + i, size - i);
      const Vec factor = (silu ? by : splat(1)) / (1.0f + exp(-by));
      store_first(x + row * size + i, size - i, load_first(x + row * size + i, size - i) * factor);
    }
  });
}
