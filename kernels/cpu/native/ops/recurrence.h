// The gated delta rule: one token-by-token fp32 scan, the same for prefill, decode and verify.
// See `recur` in kernels/interface/backend.py.

inline float sigmoid(float x) { return 1.0f / (1.0f + exp(splat(-x))[0]); }

// The short causal convolution of `count` channels from `first`, then SiLU.
inline void convolve(const DeltaRule& rule, const float* const* window, int first, int count,
                     float* out) {
  const int channels = 2 * rule.key_heads * rule.key_size + rule.value_heads * rule.value_size;
  for (int i = 0; i < count; i += kLanes) {
    Vec sum = {};
    for (int tap = 0; tap < rule.kernel_size; ++tap)
      if (window[tap])
        sum =
            fma(load(rule.filter + tap * channels + first + i), load(window[tap] + first + i), sum);
    store(out + i, sum / (1.0f + exp(-sum)));
  }
}

inline void scale_to(float* vector, int size, float length) {
  const float squares =
      ordered_sum(size, [&](int i) { return load(vector + i) * load(vector + i); });
  const float scale = length / std::sqrt(squares + 1e-6f);
  for (int i = 0; i < size; ++i) vector[i] *= scale;
}

// `state` is [key size][value size]. `value` is used up.
inline void update_state(float* state, int keys, int values, const float* query, const float* key,
                         float* value, float decay, float beta, float* out) {
  std::fill_n(out, values, 0.0f);
  for (int k = 0; k < keys; ++k)
    for (int i = 0; i < values; i += kLanes)
      store(out + i, fma(load(state + k * values + i), splat(key[k]), load(out + i)));
  for (int i = 0; i < values; ++i) value[i] = (value[i] - out[i] * decay) * beta, out[i] = 0;
  for (int k = 0; k < keys; ++k)
    for (int i = 0; i < values; i += kLanes) {
      const Vec cell = fma(splat(key[k]), load(value + i), load(state + k * values + i) * decay);
      store(state + k * values + i, cell);
      store(out + i, fma(cell, splat(query[k]), load(out + i)));
    }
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
    float* own = scratch.at_least(cells + 2 * (keys + values));
    float *query = own + cells, *key = query + keys, *value = key + keys, *unused = value + values;
    float* saved = rule.states + (int64_t{orders[3 * span]} * heads + head) * cells;
    // It works on the saved state until the last row that is sure to be kept, then on a copy.
    float* state = saved;
    if (from == 0) std::fill_n(state, cells, 0.0f);
    for (int position = from; position < start + rows; ++position) {
      if (position == (kept ? start + kept : from)) state = std::copy_n(saved, cells, own) - cells;
      const float* window[kMaxConvKernel];
      for (int tap = 0, at = position + 1 - rule.kernel_size; tap < rule.kernel_size; ++tap, ++at)
        window[tap] = at < 0       ? nullptr
                      : at < start ? remembered(span, at)
                                   : x + (starts[span] + at - start) * width;
      convolve(rule, window, key_at, keys, query);
      convolve(rule, window, all_keys + key_at, keys, key);
      convolve(rule, window, 2 * all_keys + head * values, values, value);
      scale_to(query, keys, 1.0f / std::sqrt(float(keys)));
      scale_to(key, keys, 1.0f);
      const float* gates = window[rule.kernel_size - 1] + channels + head;
      const float step = gates[heads] + rule.step_bias[head];
      const float softplus = step <= 20 ? log(1.0 + exp(splat(step))[0]) : step;
      const float decay = exp(-exp(splat(rule.log_rate[head])) * softplus)[0];
      const int64_t row = starts[span] + position - start;
      update_state(state, keys, values, query, key, value, decay, sigmoid(gates[0]),
                   position < start ? unused : out + (row * heads + head) * values);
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
