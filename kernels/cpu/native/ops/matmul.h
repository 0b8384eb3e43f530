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

// Where one strip's products with some rows go, and what is done to them on the way.
struct StripOutputs {
  const Matrix& stack;
  const float* bias;
  int count;
  float scale;
  bool add;
  float* first_row;

  void expect(int first, int rows) const {
    for (int64_t r = first; r < first + rows; ++r)
      for (int i = 0; i < count; i += 16)
        __builtin_prefetch(first_row + r * stack.outputs + i, 0, 2);
  }

  // out = (product + bias) * scale, on top of `out` if `add`.
  void write(int first, int rows, SumsSoFar products) const {
    int i = 0;
    for (; i + kLanes <= count; i += kLanes)
      stack.gated ? write_columns(true, i, kLanes, first, rows, products)
                  : write_columns(false, i, kLanes, first, rows, products);
    if (i < count) write_columns(stack.gated, i, count - i, first, rows, products);
  }

  // It is inlined, so that whole vectors have a loop of their own, with a gate and without.
  PACELINE_INLINE void write_columns(bool gated, int i, int lanes, int first, int rows,
                                     SumsSoFar products) const {
    const Gate gate = stack.gate;
    const int64_t pitch = stack.outputs;
    const Vec scales = splat(scale);
    float* out = first_row + first * pitch + i;
    for (int r = 0; r < rows; ++r, out += pitch) {
      Vec value = load(products[r] + (gated ? 2 * i : i));
      if (bias) value += load_first(bias + i, lanes);
      if (gated) {
        Vec up = load(products[r] + 2 * i + kLanes);
        if (bias) up += load_first(bias + pitch + i, lanes);
        value = apply_gate(gate, value, up);
      }
      value *= scales;
      if (add) value += load_first(out, lanes);
      store_first(out, lanes, value);
    }
  }
};

// Calls body(first, rows) for so many tiles, which share the rows evenly.
template <class Body>
PACELINE_INLINE void for_each_tile(int rows, int tiles, Body body) {
  const int least = rows / tiles, larger = rows % tiles;
  for (int tile = 0, first = 0; tile < tiles; first += least + (tile++ < larger))
    body(first, least + (tile < larger));
}

alignas(64) constexpr float kZeroRows[kMaxTileRows][kStripColumns] = {};

// It is valid until this thread's next call.
inline StripRows room_for_sums(int rows) {
  static thread_local Scratch<float[kStripColumns]> scratch;
  return scratch.at_least(rows);
}

template <class Reader>
void multiply_pieces(const float* const* x, int rows, const Strip& strip, int64_t panel_bytes,
                     const char* next_strip, const StripOutputs& outputs) {
  constexpr int kLeadBytes = 1536;
  constexpr int kLeastRowsToExpect = 32;  // The outputs of fewer are still in a cache.
  const int inputs = strip.matrix.inputs, tiles = ceil_div(rows, Reader::kMostRows);
  // A tile as wide as the strip reads its four streams as they come, and keeps just ahead of
  // itself. Other tiles share the fetching of the next piece. The fewer they are, the more they
  // wait for memory, and the more it gains that a piece is short enough to stay in the L1 cache.
  const bool is_wide = tiles == 1 && Reader::tile_panels(rows) == kStripPanels;
  const int size = is_wide ? inputs : Reader::piece_inputs(tiles);
  const int pieces = ceil_div(inputs, size),
            share = panel_bytes * std::min(size, inputs) / inputs / tiles;
  const StripRows sums = room_for_sums(rows);
  Reader reader(strip);
  for (int piece = 0; piece < pieces; ++piece) {
    const bool is_last = piece + 1 == pieces;
    const char* next = is_last ? next_strip : strip.data + int64_t{share} * tiles * (piece + 1);
    Ahead ahead{is_wide ? strip.data + kLeadBytes : next, strip.apart, uint32_t(share)};
    reader.open(piece * size, std::min(size, inputs - piece * size));
    for_each_tile(rows, tiles, [&](int first, int count) {
      if (is_last && rows >= kLeastRowsToExpect) outputs.expect(first, count);
      with_tile_rows<Reader::kMostRows>(count, [&](auto known) {
        reader.template multiply<decltype(known)::value>(
            x + first, ahead, piece ? sums + first : kZeroRows, sums + first);
      });
      ahead.from += share;
      if (is_last) reader.finish(count, sums + first), outputs.write(first, count, sums + first);
    });
  }
}

template <class Layout, class Product>
void multiply_strip(const float* const* x, int rows, const Strip& strip, const char* next_strip,
                    const StripOutputs& outputs) {
  const int64_t panel_bytes = Layout::panel_bytes(strip.matrix);
  if constexpr (kHasBlocks<Product>)
    if (Product::takes(rows, strip.matrix)) {
      const int blocks = ceil_div(rows, Product::kRowsAtOnce);
      const int64_t pitch = prepared_pitch<Layout, Product>(strip.matrix);
      const StripRows sums = room_for_sums(Product::kRowsAtOnce);
      Ahead ahead{next_strip, strip.apart, uint32_t(panel_bytes / blocks)};
      return for_each_tile(rows, blocks, [&](int first, int count) {
        outputs.expect(first, count);
        Product::multiply_block(x[first], pitch, count, strip, ahead, sums);
        ahead.from += ahead.bytes;
        outputs.write(first, count, sums);
      });
    }
  Layout::template with_reader<Product>(rows, [&](auto of) {
    multiply_pieces<typename decltype(of)::Type>(x, rows, strip, panel_bytes, next_strip, outputs);
  });
}

// Row i of `out` is x[i] times the matrix of i's group.
template <class Layout, class Product>
void multiply_groups(Pool& pool, const float* const* x, const std::vector<RowGroup>& groups,
                     const Matrix& stack, float scale, bool add, float* out) {
  const int strips = strip_count(stack), tasks = groups.size() * strips;
  const int64_t apart = stream_bytes<Layout>(stack), panel_bytes = Layout::panel_bytes(stack);
  const auto strip_of = [&](int task) {
    return stack.data + (groups[task / strips].matrix * strips + task % strips) * panel_bytes;
  };
  pool.run(tasks, [&](int task) {
    const RowGroup& group = groups[task / strips];
    const int first_output = task % strips * strip_outputs(stack);
    const int outputs = std::min(strip_outputs(stack), stack.outputs - first_output);
    const int panels = ceil_div(outputs * kStripPanels, strip_outputs(stack));
    const int64_t first_bias = int64_t{group.matrix} * stack.outputs * (stack.gated ? 2 : 1);
    const float* bias = stack.bias ? stack.bias + first_bias + first_output : nullptr;
    float* const to = out + int64_t{group.first_row} * stack.outputs + first_output;
    // If it has only one panel, as many routers do, a wide tile repeats that and reads no zeros.
    multiply_strip<Layout, Product>(
        x + group.first_row, group.rows, {stack, strip_of(task), panels > 1 ? apart : 0, panels},
        strip_of(std::min(task + 1, tasks - 1)), {stack, bias, outputs, scale, add, to});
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
