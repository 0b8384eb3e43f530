// Multiplies rows of fp32 activations by weights in any layout, on all threads.

// Consecutive rows that meet the same matrix of a stack.
struct RowGroup {
  int matrix;
  int first_row;
  int rows;
};

// Long runs are cut, so that a narrow matrix still gives every thread work.
inline void add_row_groups(std::vector<RowGroup>& groups, int matrix, int first_row, int rows) {
  constexpr int kMaxRows = 32 * kMaxTileRows;
  for (int done = 0; done < rows; done += kMaxRows)
    groups.push_back({matrix, first_row + done, std::min(kMaxRows, rows - done)});
}

// NaN passes the limits.
PACELINE_INLINE Vec apply_gate(const Gate& gate, Vec value, Vec up) {
  const Vec limit = splat(gate.limit);
  value = value > limit ? limit : value;
  up = up > limit ? limit : up < -limit ? -limit : up;
  const Vec slope = gate.cubic ? gate.slope + gate.cubic * value * value : splat(gate.slope);
  return value / (1.0f + exp(-value * slope)) * (up + gate.shift);
}

// Writes one row of a strip: out = (product + bias) * scale, on top of `out` if `add`.
inline void finish_row(const float* products, const Matrix& stack, const float* bias, int outputs,
                       float scale, bool add, float* out) {
  const bool gated = stack.gated;
  const Gate gate = stack.gate;
  for (int i = 0; i < outputs; i += kLanes) {
    Vec value = load(products + (gated ? 2 * i : i));
    if (bias) value += load_first(bias + i, outputs - i);
    if (gated) {
      Vec up = load(products + 2 * i + kLanes);
      if (bias) up += load_first(bias + stack.outputs + i, outputs - i);
      value = apply_gate(gate, value, up);
    }
    value *= scale;
    if (add) value += load_first(out + i, outputs - i);
    store_first(out + i, outputs - i, value);
  }
}

// Rows lie an odd number of cache lines apart, or a tile's would evict each other.
template <class Layout, class Product>
int64_t prepared_pitch(const Matrix& matrix) {
  return round_up(Layout::template row_words<Product>(matrix), 32) + 16;
}

// Row i is row `sources[i]` of x, or else row i. They are valid until this thread's next call.
template <class Layout, class Product>
std::vector<const float*> prepare_rows(Pool& pool, const float* x, int rows,
                                       const std::vector<int>* sources, const Matrix& matrix) {
  static thread_local Scratch<float> scratch;
  const int64_t size = matrix.inputs, pitch = prepared_pitch<Layout, Product>(matrix);
  std::vector<const float*> pointers(sources ? sources->size() : rows);
  int copies = 0, overrun = 0;
  if constexpr (kHasBlocks<Product>) {
    if (sources && Product::takes(sources->size(), matrix)) copies = sources->size();
    overrun = Product::kRowsAtOnce;
  }
  float* prepared = scratch.at_least((rows + copies + overrun) * pitch);
  for_each_row(pool, rows, [&](int64_t row) {
    Product::prepare(x + row * size, size, prepared + row * pitch);
  });
  for (size_t i = 0; i < pointers.size(); ++i)
    pointers[i] = prepared + (sources ? (*sources)[i] : i) * pitch;
  if (copies)
    for_each_row(pool, copies, [&](int64_t i) {
      float* copy = prepared + (rows + i) * pitch;
      std::copy_n(std::exchange(pointers[i], copy), pitch, copy);
    });
  return pointers;
}

template <int Rows>
using Count = std::integral_constant<int, Rows>;

// Row i of `out` is x[i] times the matrix of i's group.
template <class Layout, class Product>
void multiply_groups(Pool& pool, const float* const* x, const std::vector<RowGroup>& groups,
                     const Matrix& stack, float scale, bool add, float* out) {
  const int strips = strip_count(stack), tasks = groups.size() * strips;
  const auto strip_of = [&](int task) {
    const int64_t strip = groups[task / strips].matrix * strips + task % strips;
    return panel_at<Layout>(stack, strip * kStripPanels);
  };
  pool.run(tasks, [&](int task) {
    const RowGroup& group = groups[task / strips];
    const int first_output = task % strips * strip_outputs(stack);
    const int outputs = std::min(strip_outputs(stack), stack.outputs - first_output);
    const int panels = ceil_div(outputs * kStripPanels, strip_outputs(stack));
    const int64_t first_bias = int64_t{group.matrix} * stack.outputs * (stack.gated ? 2 : 1);
    const float* bias = stack.bias ? stack.bias + first_bias + first_output : nullptr;
    // Cuts the group into even tiles of at most `most` rows, for multiply(x, rows, ...).
    const auto by_tiles = [&](auto most, auto multiply) {
      const int tiles = ceil_div(group.rows, most());
      Prefetch prefetch{strip_of(std::min(task + 1, tasks - 1)), ceil_div(64, tiles)};
      for (int tile = 0; tile < tiles; ++tile) {
        const int first = group.first_row + group.rows * tile / tiles;
        const int rows = group.first_row + group.rows * (tile + 1) / tiles - first;
        alignas(64) float products[most()][kStripColumns];
        float* const to = out + int64_t{first} * stack.outputs + first_output;
        for (int64_t r = 0; r < rows; ++r)
          for (int i = 0; i < outputs; i += 16)
            __builtin_prefetch(to + r * stack.outputs + i, 0, 2);
        multiply(x + first, rows, prefetch, products);
        for (int64_t r = 0; r < rows; ++r)
          finish_row(products[r], stack, bias, outputs, scale, add, to + r * stack.outputs);
      }
    };
    if constexpr (kHasBlocks<Product>)
      if (Product::takes(group.rows, stack))
        return by_tiles(Count<Product::kRowsAtOnce>{}, [&](auto x, int rows, Prefetch& prefetch,
                                                           StripRows products) {
          Product::multiply_block(*x, prepared_pitch<Layout, Product>(stack), rows, strip_of(task),
                                  panels, stack, prefetch, products);
        });
    constexpr int kMost = Layout::kMostRows;
    by_tiles(Count<kMost>{}, [&](auto x, int rows, Prefetch& prefetch, StripRows products) {
      with_tile_rows<kMost>(rows, [&](auto count) {
        constexpr int kRows = decltype(count)::value;
        Layout::template multiply_strip<kRows, Product>(x, strip_of(task), panels, stack, prefetch,
                                                        products);
      });
    });
  });
}

// Copies each row in the order of its matrix's inputs. They are valid until this thread's next
// call.
inline const float* reorder_rows(Pool& pool, const float* x, int rows,
                                 const std::vector<int>* sources,
                                 const std::vector<RowGroup>& groups, const Matrix& stack) {
  static thread_local Scratch<float> scratch;
  const int64_t size = stack.inputs;
  float* const copies = scratch.at_least(rows * size);
  pool.run(groups.size(), [&](int task) {
    const RowGroup& group = groups[task];
    const int32_t* order = stack.order + group.matrix * size;
    for (int row = group.first_row; row < group.first_row + group.rows; ++row) {
      const float* from = x + (sources ? (*sources)[row] : row) * size;
      for (int k = 0; k < size; ++k) copies[row * size + k] = from[order[k]];
    }
  });
  return copies;
}

// Row i of `out` is row `sources[i]` of x, or else row i, times the matrix of i's group.
template <class Has>
void multiply(Pool& pool, const float* x, int rows, const std::vector<int>* sources,
              const std::vector<RowGroup>& groups, const Matrix& stack, float scale, bool add,
              float* out) {
  if (stack.order) {
    rows = sources ? sources->size() : rows;
    x = reorder_rows(pool, x, rows, std::exchange(sources, nullptr), groups, stack);
  }
  Layouts::with(stack.layout, [&](auto layout) {
    using Layout = decltype(layout);
    using Product = typename Layout::template Product<Has>;
    const auto inputs = prepare_rows<Layout, Product>(pool, x, rows, sources, stack);
    multiply_groups<Layout, Product>(pool, inputs.data(), groups, stack, scale, add, out);
  });
}

template <class Has>
void linear(Pool& pool, const float* x, int rows, Matrix matrix, float scale, bool add,
            float* out) {
  std::vector<RowGroup> groups;
  add_row_groups(groups, 0, 0, rows);
  multiply<Has>(pool, x, rows, nullptr, groups, matrix, scale, add, out);
}

// A row has a head for each matrix of the stack.
template <class Has>
void linear_heads(Pool& pool, const float* x, int rows, Matrix stack, float* out) {
  static thread_local Scratch<float> scratch;
  const int64_t heads = stack.count, size = stack.outputs;
  std::vector<RowGroup> groups;
  std::vector<int> sources;
  for (int head = 0; head < heads; ++head) {
    add_row_groups(groups, head, head * rows, rows);
    for (int row = 0; row < rows; ++row) sources.push_back(row * heads + head);
  }
  float* const by_head = scratch.at_least(rows * heads * size);
  multiply<Has>(pool, x, rows * heads, &sources, groups, stack, 1.0f, false, by_head);
  for_each_row(pool, rows, [&](int64_t row) {
    for (int64_t head = 0; head < heads; ++head)
      std::copy_n(by_head + (head * rows + row) * size, size, out + (row * heads + head) * size);
  });
}
