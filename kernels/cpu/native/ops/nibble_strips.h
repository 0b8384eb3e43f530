// A tile of rows times one strip of 4-bit weights.
//
// An output is one FMA chain over the runs' scaled sums, times its column's factor.

// Unpacking takes registers that a tile of wider weights has for its sums.
constexpr int kMaxNibbleRows = kRegisters == 16 ? 4 : kMaxTileRows;
constexpr int nibble_vectors(int rows) {
  for (int vectors : {8, 4})
    if (rows * vectors + std::min(rows, vectors) + 4 <= kRegisters) return vectors;
  return 2;
}

template <int Rows, class Product>
__attribute__((noinline)) void multiply_nibble_strip(const float* const* rows, const char* strip,
                                                     int panels, const Matrix& matrix,
                                                     Prefetch& prefetch, StripRows out) {
  constexpr int kVectors = nibble_vectors(Rows), kPanels = kVectors / 2;
  const NibbleLayout layout(matrix);
  const int64_t apart = stream_bytes(matrix), inputs = round_up(matrix.inputs, kRunInputs);
  const int64_t pace = prefetch.pace * kPanels * kStepBytes * 5 / (4 * 4 * 64) * 2;
  const int scale_type = matrix.scale_type;
  const bool has_zeros = matrix.has_zeros, by_halves = matrix.group < kRunInputs;
  const char* next = prefetch.next;

  for (int panel = 0; panel < panels; panel += kPanels) {
    const char* const first = strip + panel * apart;
    const auto out_of = [&](int r, int v) { return out[r] + panel * kPanelColumns + v * kLanes; };
    for_tile<Rows, kVectors>([&](int r, int v) { store(out_of(r, v), Vec{}); });
    for (uint64_t k = 0; k < uint64_t(inputs); k += by_halves ? kRunInputs / 2 : kRunInputs) {
      const int half = k / (kRunInputs / 2) % 2, start = by_halves ? 1 + half : 0;
      const auto run = [&](int r) __attribute__((always_inline)) {
        return reinterpret_cast<const RoundedRun*>(rows[r]) + k / kRunInputs;
      };
      const int32_t* x[Rows];
      for (int r = 0; r < Rows; ++r) x[r] = run(r)->quads;
      const char *const steps = first + layout.word(0, k), *const zeros = first + layout.zero(0, k);
      Ints sums[Rows][kVectors];
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        Ints zero = Ints{} + (Product::kFormat == kFp4 ? kFp4Zero : kInt4Zero) * 0x10001;
        if (Product::kFormat == kInt4 && has_zeros)
          zero = widen_bytes(zeros + v / 2 * apart + v % 2 * kLanes), zero |= zero << 16;
#pragma GCC unroll 16
        for (int r = 0; r < Rows; ++r)
          sums[r][v] = Product::start(zero, run(r)->starts[start] - Ints{});
      }
      const auto two_steps = [&](const char* at, int quad) __attribute__((always_inline)) {
        // A tile as wide as the strip already reads four streams; see multiply_strip.
        for (int stream = 0; kPanels < kStripPanels && stream < kStripPanels; ++stream)
          for (int line = 0; line < ceil_div(kPanels * kStepBytes * 5, 512); ++line)
            __builtin_prefetch(next + stream * apart + 64 * line, 0, 2);
        next += pace;
#pragma GCC unroll 4
        for (int i = 0; i < 4; ++i)
          accumulate<Product>(sums, x, quad + i, [&](int v) {
            return Product::weights(at + i / 2 * kStepBytes + v / 2 * apart, v % 2, i % 2);
          });
      };
      two_steps(steps, 4 * half);
      if (!by_halves) two_steps(steps + 2 * kStepBytes, 4);
      const char* const scales = first + layout.scale(0, k);
#pragma GCC unroll 8
      for (int v = 0; v < kVectors; ++v) {
        const Vec scale =
            load_scales(scales + v / 2 * apart + v % 2 * kLanes * layout.scale_bytes, scale_type);
#pragma GCC unroll 16
        for (int r = 0; r < Rows; ++r) {
          const Vec sum = __builtin_convertvector(Product::total(sums[r][v]), Vec) * run(r)->unit;
          store(out_of(r, v), fma(sum, scale, load(out_of(r, v))));
        }
      }
    }
    for_tile<Rows, kVectors>([&](int r, int v) {
      store(out_of(r, v), load(out_of(r, v)) * load(first + v / 2 * apart + v % 2 * sizeof(Vec)));
    });
  }
  prefetch.next = next;
}
