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

// Applies experts [first, first + count), which the two stacks hold, and skips all others.
template <class Has>
void experts(Pool& pool, const float* x, int rows, int top_k, const int32_t* experts,
             const float* weights, int first, int count, Matrix gate_up, Matrix down,
             int64_t* sums) {
  const int size = down.outputs, choices = rows * top_k;
  const auto is_local = [&](int choice) {
    return experts[choice] >= first && experts[choice] < first + count;
  };

  // A counting sort puts each expert's rows side by side.
  std::vector<int> starts(count + 1), places(choices, -1);
  for (int choice = 0; choice < choices; ++choice)
    if (is_local(choice)) ++starts[experts[choice] - first + 1];
  std::vector<RowGroup> groups;
  for (int expert = 0; expert < count; ++expert) {
    add_row_groups(groups, expert, starts[expert], starts[expert + 1]);
    starts[expert + 1] += starts[expert];
  }
  const size_t terms = starts[count];
  std::vector<int> sources(terms);
  for (int choice = 0; choice < choices; ++choice)
    if (is_local(choice)) {
      places[choice] = starts[experts[choice] - first]++;
      sources[places[choice]] = choice / top_k;
    }

  static thread_local Scratch<float> scratch;
  float* inner = scratch.at_least(terms * (down.inputs + size));
  float* outputs = inner + terms * down.inputs;
  multiply<Has>(pool, x, rows, &sources, groups, gate_up, 1.0f, false, inner);
  multiply<Has>(pool, inner, terms, nullptr, groups, down, 1.0f, false, outputs);

  for_each_row(pool, rows, [&](int64_t row) {
    const float* row_outputs[kMaxTopK];
    float row_weights[kMaxTopK];
    int found = 0;
    for (int choice = row * top_k; choice < (row + 1) * top_k; ++choice)
      if (places[choice] >= 0) {
        row_outputs[found] = outputs + int64_t{places[choice]} * size;
        row_weights[found++] = weights[choice];
      }
    sum_terms(row_outputs, row_weights, found, size, sums + row * (size + 1));
  });
}

// `sums` is [parts][rows][size + 1]. A row with a term that did not fit becomes NaN.
inline void add_expert_sums(Pool& pool, const int64_t* sums, int parts, int rows, int size,
                            float scale, float* out) {
  for_each_row(pool, rows, [&](int64_t row) {
    const auto total = [&](int column) {
      int64_t sum = 0;
      for (int64_t part = 0; part < parts; ++part)
        sum += sums[(part * rows + row) * (size + 1) + column];
      return sum;
    };
    const float factor = total(size) ? std::numeric_limits<float>::quiet_NaN() : scale;
    for (int i = 0; i < size; ++i)
      out[row * size + i] += static_cast<float>(total(i)) * 0x1p-32f * factor;
  });
}
