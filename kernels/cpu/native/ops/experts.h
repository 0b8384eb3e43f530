// The experts, and their order-free sum.
//
// Each weighted expert output is truncated to 64-bit fixed point before it is added, so any split
// of the experts over ranks gives the same total. The last column counts terms that do not fit.

constexpr float kTermLimit = 0x1p26f;

// Few processors convert floats to 64-bit integers in vectors, so a term is cut, exactly, into
// its whole part and two 16-bit fractions, and each is summed in 32 bits.
inline void sum_terms(const float* const* outputs, const float* weights, int terms, int size,
                      int64_t* sums) {
  Ints misfits = {};
  for (int i = 0; i < size; i += kLanes) {
    Ints parts[3] = {};
    for (int t = 0; t < terms; ++t) {
      __builtin_prefetch(outputs[t] + size + i, 0, 2);  // that expert's next row
      Vec rest = load_first(outputs[t] + i, size - i) * weights[t];
      const Ints fits = (rest < kTermLimit) & (rest > -kTermLimit);
      misfits |= ~fits;
      rest = fits ? rest : Vec{};
      for (Ints& part : parts) {
        const Ints whole = __builtin_convertvector(rest, Ints);
        part += whole;
        rest = (rest - __builtin_convertvector(whole, Vec)) * 0x1p16f;
      }
    }
    using Longs = int64_t __attribute__((vector_size(8 * kLanes)));
    Longs total = {};
    for (const Ints& part : parts) total = total * 65536 + __builtin_convertvector(part, Longs);
    if (size - i >= kLanes)
      std::memcpy(sums + i, &total, sizeof total);
    else
      std::memcpy(sums + i, &total, sizeof(int64_t) * (size - i));
  }
  sums[size] = 0;
  for (int lane = 0; lane < kLanes; ++lane) sums[size] |= misfits[lane] != 0;
}

// A counting sort puts each expert's choices side by side. It depends on the choices alone.
struct SortedChoices {
  std::vector<int32_t> places;  // of each choice, or -1 if its expert is not in the stack
  std::vector<int> sources;     // the row of the choice at each place
  std::vector<RowGroup> groups;

  template <class RowOf>
  SortedChoices(const int32_t* experts, int choices, int first, int count, RowOf row_of)
      : places(choices, -1) {
    const auto is_local = [&](int choice) {
      return experts[choice] >= first && experts[choice] < first + count;
    };
    std::vector<int> starts(count + 1);
    for (int choice = 0; choice < choices; ++choice)
      if (is_local(choice)) ++starts[experts[choice] - first + 1];
    for (int expert = 0; expert < count; ++expert) {
      add_row_groups(groups, expert, starts[expert], starts[expert + 1]);
      starts[expert + 1] += starts[expert];
    }
    sources.resize(starts[count]);
    for (int choice = 0; choice < choices; ++choice)
      if (is_local(choice)) {
        places[choice] = starts[experts[choice] - first]++;
        sources[places[choice]] = row_of(choice);
      }
  }
};

inline SortedChoices sort_rows(const int32_t* experts, int rows, int top_k, int first, int count) {
  return {experts, rows * top_k, first, count, [=](int choice) { return choice / top_k; }};
}

// Some rows' terms: choice c is the row `places[c]` of `outputs`, if any, times `weights[c]`.
struct Terms {
  const float* outputs;
  const int32_t* places;
  const float* weights;
  int top_k, size;

  void sum_row(int64_t row, int64_t* sums) const {
    const float* row_outputs[kMaxTopK];
    float row_weights[kMaxTopK];
    int found = 0;
    for (int choice = row * top_k; choice < (row + 1) * top_k; ++choice)
      if (places[choice] >= 0) {
        row_outputs[found] = outputs + int64_t{places[choice]} * size;
        row_weights[found++] = weights[choice];
      }
    sum_terms(row_outputs, row_weights, found, size, sums);
  }
};

// Adds total(column) to a row, or NaN if total(size) says that a term did not fit.
template <class Total>
PACELINE_INLINE void add_fixed_point(Total total, int size, float scale, float* out) {
  const float factor = total(size) ? std::numeric_limits<float>::quiet_NaN() : scale;
  for (int i = 0; i < size; ++i) out[i] += static_cast<float>(total(i)) * 0x1p-32f * factor;
}

// It is valid until this thread's next call.
inline float* room_for_choices(size_t floats) {
  static thread_local Scratch<float> scratch;
  return scratch.at_least(floats);
}

// Returns the output of the choice at each place.
template <class Has>
const float* run_sorted(Pool& pool, const float* x, int rows, const SortedChoices& sorted,
                        const Matrix& gate_up, const Matrix& down) {
  const size_t terms = sorted.sources.size();
  float* inner = room_for_choices(terms * (down.inputs + down.outputs));
  float* outputs = inner + terms * down.inputs;
  multiply<Has>(pool, x, rows, &sorted.sources, sorted.groups, gate_up, 1.0f, false, inner);
  multiply<Has>(pool, inner, terms, nullptr, sorted.groups, down, 1.0f, false, outputs);
  return outputs;
}

// Applies the experts from `first` on, which the two stacks hold, and skips all others.
template <class Has>
void experts(Pool& pool, const float* x, int rows, int top_k, const int32_t* experts,
             const float* weights, int first, Matrix gate_up, Matrix down, int64_t* sums) {
  const SortedChoices sorted = sort_rows(experts, rows, top_k, first, down.count);
  const float* outputs = run_sorted<Has>(pool, x, rows, sorted, gate_up, down);
  const Terms terms{outputs, sorted.places.data(), weights, top_k, down.outputs};
  for_each_row(pool, rows, [&](int64_t row) { terms.sum_row(row, sums + row * (terms.size + 1)); });
}

// `sums` is [parts][rows][size + 1].
inline void add_expert_sums(Pool& pool, const int64_t* sums, int parts, int rows, int size,
                            float scale, float* out) {
  for_each_row(pool, rows, [&](int64_t row) {
    const auto total = [&](int column) {
      int64_t sum = 0;
      for (int64_t part = 0; part < parts; ++part)
        sum += sums[(part * rows + row) * (size + 1) + column];
      return sum;
    };
    add_fixed_point(total, size, scale, out + row * size);
  });
}

template <class Has>
void expert_outputs(Pool& pool, const float* x, int rows, int choices, const int32_t* sources,
                    const int32_t* experts, int first, Matrix gate_up, Matrix down, float* out) {
  const SortedChoices sorted(experts, choices, first, down.count,
                             [=](int choice) { return sources[choice]; });
  const float* outputs = run_sorted<Has>(pool, x, rows, sorted, gate_up, down);
  const int64_t size = down.outputs;
  for_each_row(pool, choices, [&](int64_t choice) {
    if (const int place = sorted.places[choice]; place >= 0)
      std::copy_n(outputs + place * size, size, out + choice * size);
  });
}

inline void add_terms(Pool& pool, const float* outputs, const int32_t* places, const float* weights,
                      int rows, int top_k, int size, float scale, float* out) {
  const Terms terms{outputs, places, weights, top_k, size};
  for_each_row(pool, rows, [&](int64_t row) {
    static thread_local Scratch<int64_t> scratch;
    int64_t* const sums = scratch.at_least(size + 1);
    terms.sum_row(row, sums);
    add_fixed_point([=](int column) { return sums[column]; }, size, scale, out + row * size);
  });
}

// A rank that holds every expert sums a row's terms while they are in its cache.
template <class Has>
void add_experts(Pool& pool, const float* x, int rows, int top_k, const int32_t* experts,
                 const float* weights, Matrix gate_up, Matrix down, float scale, float* out) {
  const SortedChoices sorted = sort_rows(experts, rows, top_k, 0, down.count);
  const float* outputs = run_sorted<Has>(pool, x, rows, sorted, gate_up, down);
  add_terms(pool, outputs, sorted.places.data(), weights, rows, top_k, down.outputs, scale, out);
}

// The rows of `inner` stay sorted, so that neither half has to move them.
template <class Has>
void expert_inner(Pool& pool, const float* x, int rows, int top_k, const int32_t* experts,
                  Matrix gate_up, float* inner) {
  const SortedChoices sorted = sort_rows(experts, rows, top_k, 0, gate_up.count);
  multiply<Has>(pool, x, rows, &sorted.sources, sorted.groups, gate_up, 1.0f, false, inner);
}

// Counting the choices again costs less than a tensor that would keep their order.
template <class Has>
void add_expert_products(Pool& pool, const float* inner, int rows, int top_k,
                         const int32_t* experts, const float* weights, Matrix down, float scale,
                         float* out) {
  const SortedChoices sorted = sort_rows(experts, rows, top_k, 0, down.count);
  const size_t terms = sorted.sources.size();
  float* outputs = room_for_choices(terms * down.outputs);
  multiply<Has>(pool, inner, terms, nullptr, sorted.groups, down, 1.0f, false, outputs);
  add_terms(pool, outputs, sorted.places.data(), weights, rows, top_k, down.outputs, scale, out);
}
