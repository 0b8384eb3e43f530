// A tile of rows times one strip.
//
// In 16 bits an output is one FMA chain over the inputs. In 8 bits each group of inputs is summed
// by itself, and the output is one FMA chain over the groups' scaled sums.

// Fetches the next strip from memory at an even pace while this one is being multiplied. Its
// four panels are fetched side by side, since one stream alone leaves bandwidth unused.
struct Prefetch {
  const char* next;
  int pace;  // bytes that each stream moves for every four cache lines multiplied
};

using StripRows = float (*)[kStripColumns];
alignas(64) constexpr float kZeroRows[kMaxTileRows][kStripColumns] = {};

// It may leave out the panels past the first `panels`, which hold only zeros.
template <int Rows, class Product>
__attribute__((noinline)) void multiply_strip(const float* const* rows, const char* strip,
                                              int panels, const Matrix& matrix, Prefetch& prefetch,
                                              StripRows out) {
  constexpr bool kScaled = has_scales(Product::kFormat), kRounded = Product::kFormat == kInt8;
  constexpr int kVectors = tile_vectors(Rows), kPanels = kVectors / 2, kParts = Product::kParts;
  constexpr int kRun = std::max(4 * 64 / (kPanels * kStepBytes), 1);
  using Sum = typename Product::Sum;
  using Word = typename Product::Word;
  const Word* x[Rows];
  for (int r = 0; r < Rows; ++r) x[r] = reinterpret_cast<const Word*>(rows[r]);
  const int64_t apart = stream_bytes(matrix), pace = prefetch.pace, steps = step_count(matrix);
  const int64_t group_steps = kScaled ? kGroupSteps : steps;
  const int64_t first_head = group_count(matrix) * kGroupSteps * kParts;
  const char* next = prefetch.next;
  const auto fetch = [&]() __attribute__((always_inline)) {
    // A tile as wide as the strip already reads four streams, which hardware follows best alone.
    for (int stream = 0; kPanels < kStripPanels && stream < kStripPanels; ++stream)
      __builtin_prefetch(next + stream * apart, 0, 2);
    next += pace;
  };

  for (int panel = 0; panel < panels; panel += kPanels) {
    const char* at = strip + panel * apart;
    for (int64_t k = 0, group = 0; k < steps; ++group) {
      const char* scales = at;
      const auto head = [&](int r) __attribute__((always_inline)) {
        return reinterpret_cast<const GroupHead*>(x[r] + first_head)[group];
      };
      if (kScaled) at += kStepBytes, fetch();
      Sum sums[Rows][kVectors];
      for_tile<Rows, kVectors>([&](int r, int v) __attribute__((always_inline)) {
        sums[r][v] = Sum{};
        if constexpr (kRounded) sums[r][v] += head(r).start;
      });
      const auto step = [&](int64_t k) __attribute__((always_inline)) {
#pragma GCC unroll 4
        for (int part = 0; part < kParts; ++part)
          accumulate<Product>(sums, x, k * kParts + part, [&](int v) {
            return Product::weights(at + v / 2 * apart, v % 2, part);
          });
        at += kStepBytes;
      };
      const int64_t end = std::min(k + group_steps, steps);
      for (; k + kRun <= end; k += kRun) {
        fetch();
#pragma GCC unroll 4
        for (int i = 0; i < kRun; ++i) step(k + i);
      }
      for (; k < end; ++k) step(k);
      const float (*before)[kStripColumns] = group ? out : kZeroRows;
      for_tile<Rows, kVectors>([&](int r, int v) __attribute__((always_inline)) {
        const int column = panel * kPanelColumns + v * kLanes;
        Vec sum = __builtin_convertvector(sums[r][v], Vec);
        if (kRounded) sum *= head(r).unit;
        if (kScaled)
          sum =
              fma(sum, load(scales + v / 2 * apart + v % 2 * sizeof sum), load(before[r] + column));
        store(out[r] + column, sum);
      });
    }
  }
  prefetch.next = next;
}
