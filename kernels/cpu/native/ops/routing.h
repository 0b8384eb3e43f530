// Chooses each row's experts, and their weights.

constexpr int kMaxTopK = 32;

// Sorts the best so far by insertion. Only a strictly larger score overtakes, so ties go to the
// lowest id, and a row of NaN still names real experts.
inline void choose_best(const float* scores, int count, int top_k, float* best, int32_t* chosen) {
  for (int id = 0; id < count; ++id) {
    int place = std::min(id, top_k);
    for (; place > 0 && scores[id] > best[place - 1]; --place)
      if (place < top_k) best[place] = best[place - 1], chosen[place] = chosen[place - 1];
    if (place < top_k) best[place] = scores[id], chosen[place] = id;
  }
}

inline void choose_by_softmax(const Router& router, const float* logits, int32_t* chosen,
                              float* weights) {
  const int count = router.experts;
  float best[kMaxTopK];
  choose_best(logits, count, router.top_k, best, chosen);
  const float peak = best[0];
  float total = exponentiate(best, router.top_k, 1.0f);
  if (!router.renormalise)
    total = ordered_sum(
        count, [&](int i) { return exp(load_first(logits + i, count - i, -kInfinity) - peak); });
  for (int i = 0; i < router.top_k; ++i) weights[i] = best[i] / total;
}

// A group's standing is the sum of its two best scores.
inline void drop_weak_groups(const Router& router, float* scores) {
  const int size = router.experts / router.groups;
  float standings[kMaxGroups], best[kMaxGroups];
  int32_t ids[kMaxGroups];
  for (int group = 0; group < router.groups; ++group) {
    choose_best(scores + group * size, size, 2, best, ids);
    standings[group] = best[0] + best[1];
  }
  choose_best(standings, router.groups, router.groups, best, ids);
  for (int place = router.kept_groups; place < router.groups; ++place)
    std::fill_n(scores + ids[place] * size, size, -kInfinity);
}

// It overwrites the logits, and as many floats at `biased`.
inline void choose_by_sigmoid(const Router& router, float* logits, float* biased, int32_t* chosen,
                              float* weights) {
  const int count = router.experts;
  for (int i = 0; i < count; i += kLanes)
    store_first(logits + i, count - i, 1.0f / (1.0f + exp(-load_first(logits + i, count - i))));
  for (int i = 0; i < count; ++i) biased[i] = logits[i] + router.choice_bias[i];
  if (router.kept_groups < router.groups) drop_weak_groups(router, biased);
  float best[kMaxTopK], total = 0;
  choose_best(biased, count, router.top_k, best, chosen);
  for (int i = 0; i < router.top_k; ++i) total += weights[i] = logits[chosen[i]];
  for (int i = 0; router.renormalise && i < router.top_k; ++i) weights[i] /= total + 1e-20f;
}

template <class Has>
void route(Pool& pool, const float* x, int rows, Router router, const int32_t* padding,
           int32_t* experts, float* weights) {
  static thread_local Scratch<float> scratch;
  const int64_t count = router.experts, outputs = router.scorer.outputs, top_k = router.top_k;
  float* const products = scratch.at_least(rows * (outputs + count));
  linear<Has>(pool, x, rows, router.scorer, 1.0f, false, products);
  for_each_row(pool, rows, [&](int64_t row) {
    float *logits = products + row * outputs, *own = weights + row * top_k;
    int32_t* chosen = experts + row * top_k;
    for (int i = count; i < outputs; ++i) logits[i - count] += logits[i];
    if (router.choice_bias)
      choose_by_sigmoid(router, logits, products + rows * outputs + row * count, chosen, own);
    else
      choose_by_softmax(router, logits, chosen, own);
    for (int i = 0; router.scales && i < top_k; ++i) own[i] *= router.scales[chosen[i]];
    if (padding && padding[row]) std::fill_n(chosen, top_k, -1);
  });
}

inline void look_up(Pool&, const int32_t* experts, int rows, int top_k, const int32_t* table,
                    int columns, int32_t* out) {
  for (int row = 0; row < rows; ++row)
    for (int choice = row * top_k; choice < (row + 1) * top_k; ++choice)
      out[choice] = experts[choice] < 0 ? -1 : table[experts[choice] * columns + row % columns];
}

inline void count_choices(Pool&, const int32_t* ids, int choices, int size, int32_t* counts) {
  for (int choice = 0; choice < choices; ++choice)
    if (ids[choice] >= 0 && ids[choice] < size) ++counts[ids[choice]];
}
