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

// As [run][row], so that one register addresses them all. Valid until this thread's next call.
inline const RoundedRun* interleave_runs(const float* const* rows, int count, int runs) {
  if (count == 1) return reinterpret_cast<const RoundedRun*>(*rows);
  static thread_local Scratch<RoundedRun> scratch;
  RoundedRun* const copies = scratch.at_least(count * runs);
  for (int r = 0; r < count; ++r)
    for (int run = 0; run < runs; ++run)
      copies[run * count + r] = reinterpret_cast<const RoundedRun*>(rows[r])[run];
  return copies;
}

// Where a run's weights lie in the first panel of a tile.
struct RunWeights {
  const char *steps, *scales, *zeros;
};

// Adds a run's products to `out`, or those of the `half` of it whose group has only 16 inputs.
template <int Rows, int Vectors, class Product>
PACELINE_INLINE void add_run(const RoundedRun* x, int half, RunWeights at, int64_t apart,
                             const Matrix& matrix, float* out) {
  const bool whole = matrix.group >= kRunInputs;
  Ints sums[Rows][Vectors];
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) {
    Ints zero = Ints{} + (Product::kFormat == kFp4 ? kFp4Zero : kInt4Zero) * 0x10001;
    if (Product::kFormat == kInt4 && matrix.has_zeros)
      zero = widen_bytes(at.zeros + v / 2 * apart + v % 2 * kLanes), zero |= zero << 16;
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r)
      sums[r][v] = Product::start(zero, x[r].starts[whole ? 0 : 1 + half] - Ints{});
  }
  const auto two_steps = [&](const char* steps,
                             const int32_t* quads) __attribute__((always_inline)) {
    const int32_t* rows[Rows];
    for (int r = 0; r < Rows; ++r) rows[r] = quads + r * sizeof *x / sizeof *quads;
#pragma GCC unroll 4
    for (int i = 0; i < 4; ++i)
      accumulate<Product>(sums, rows, i, [&](int v) {
        return Product::weights(steps + i / 2 * kStepBytes + v / 2 * apart, v % 2, i % 2);
      });
  };
  two_steps(at.steps, x->quads + 4 * half);
  if (whole) two_steps(at.steps + 2 * kStepBytes, x->quads + 4);
  with_scale_type<Product::kFormat>(
      matrix.scale_type, [&](auto type) __attribute__((always_inline)) {
#pragma GCC unroll 8
        for (int v = 0; v < Vectors; ++v) {
          const Vec scale = load_scales(
              at.scales + v / 2 * apart + v % 2 * kLanes * bytes_of_scale(type()), type());
#pragma GCC unroll 16
          for (int r = 0; r < Rows; ++r) {
            float* const to = out + r * kStripColumns + v * kLanes;
            const Vec sum = __builtin_convertvector(Product::total(sums[r][v]), Vec) * x[r].unit;
            store(to, fma(sum, scale, load(to)));
          }
        }
      });
}

template <int Rows, class Product>
__attribute__((noinline)) void multiply_nibble_strip(const float* const* rows, const char* strip,
                                                     int panels, const Matrix matrix,
                                                     Prefetch& prefetch, StripRows out) {
  constexpr int kVectors = nibble_vectors(Rows), kPanels = kVectors / 2;
  const NibbleLayout layout(matrix);
  const int runs = ceil_div(matrix.inputs, kRunInputs), piece = std::min(matrix.group, kRunInputs);
  const RoundedRun* const x = interleave_runs(rows, Rows, runs);
  const int64_t apart = stream_bytes(matrix);
  const int64_t pace =
      prefetch.pace * kPanels * layout.section_bytes * piece / (4 * 64 * kSectionInputs);
  // A tile as wide as the strip has no time to fetch the next one, and keeps just ahead of itself.
  constexpr bool kWide = kPanels == kStripPanels;
  const char *next = kWide ? strip + 1024 : prefetch.next, *fetched = next;

  for (int panel = 0; panel < panels; panel += kPanels) {
    const char* const first = strip + panel * apart;
    float* const to = *out + panel * kPanelColumns;
    for_tile<Rows, kVectors>(
        [&](int r, int v) { store(to + r * kStripColumns + v * kLanes, Vec{}); });
    for (uint64_t k = 0, end = runs * kRunInputs; k < end; k += piece) {
      for (next += pace; fetched < next; fetched += 64)
        for (int stream = 0; stream < kStripPanels; ++stream)
          __builtin_prefetch(fetched + stream * apart, 0, kWide ? 3 : 2);
      const RunWeights at{first + layout.word(0, k), first + layout.scale(0, k),
                          first + layout.zero(0, k)};
      add_run<Rows, kVectors, Product>(x + k / kRunInputs * Rows, k / 16 % 2, at, apart, matrix,
                                       to);
    }
    for_tile<Rows, kVectors>([&](int r, int v) {
      float* const sum = to + r * kStripColumns + v * kLanes;
      store(sum, load(sum) * load(first + v / 2 * apart + v % 2 * sizeof(Vec)));
    });
  }
  prefetch.next = next;
}
