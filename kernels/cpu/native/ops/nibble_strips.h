// A tile of rows times one strip of 4-bit weights.
//
// An output is one FMA chain over the runs' scaled sums, times its column's factor.

// Unpacking takes registers that a tile of wider weights has for its sums.
constexpr int kMaxNibbleRows = kRegisters == 16 ? 4 : 5;
constexpr int nibble_vectors(int rows) {
  for (int vectors : {8, 4})
    if (rows * vectors + std::min(rows, vectors) + 4 <= kRegisters) return vectors;
  return 2;
}

inline char* room_for_runs(size_t bytes) {
  static thread_local Scratch<char> scratch;
  return scratch.at_least(bytes);
}

// As [run][row], so that one register addresses them all. Valid until this thread's next call.
template <int Rows>
const RoundedRun* interleave_runs(const float* const* rows, int runs) {
  if (Rows == 1) return reinterpret_cast<const RoundedRun*>(*rows);
  // Whole vectors are copied. A row's pitch has room for that, and the next copy covers the excess.
  constexpr int kSize = sizeof(RoundedRun);
  char* const copies = room_for_runs(Rows * runs * kSize + sizeof(Vec));
  for (int64_t run = 0; run < runs; ++run)
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r)
      for (int at = 0; at < kSize; at += sizeof(Vec))
        store(copies + (run * Rows + r) * kSize + at,
              load(reinterpret_cast<const char*>(rows[r]) + run * kSize + at));
  return reinterpret_cast<const RoundedRun*>(copies);
}

// Where a run's weights lie in the first panel of a tile. `zeros` may be null.
struct RunWeights {
  const char *steps, *scales, *zeros;
};

// Adds a run's products to `out`, or in NVFP4, whose groups are shorter, those of one `half`.
template <int Rows, int Vectors, class Product>
PACELINE_INLINE void add_run(const RoundedRun* x, int half, RunWeights at, int64_t apart,
                             float* out) {
  constexpr int kFormat = Product::kFormat, kQuads = kFormat == kNvfp4 ? 4 : 8;
  Ints zeros[Vectors], sums[Rows][Vectors];
  for_tile<1, Vectors>([&](int, int v) __attribute__((always_inline)) {
    zeros[v] = Ints{} + (kFormat == kInt4 ? kInt4Zero : kFp4Zero) * 0x10001;
    if (kFormat == kInt4 && at.zeros)
      zeros[v] = widen_bytes(at.zeros + v / 2 * apart + v % 2 * kLanes), zeros[v] |= zeros[v] << 16;
  });
  for_tile<Rows, Vectors>([&](int r, int v) __attribute__((always_inline)) {
    sums[r][v] = Product::start(zeros[v], x[r].starts[kFormat == kNvfp4 ? 1 + half : 0] - Ints{});
  });
  const int32_t* rows[Rows];
  for (int r = 0; r < Rows; ++r) rows[r] = x[r].quads + 4 * half;
#pragma GCC unroll 8
  for (int i = 0; i < kQuads; ++i)
    accumulate<Product>(sums, rows, i, [&](int v) {
      return Product::weights(at.steps + i / 2 * kStepBytes + v / 2 * apart, v % 2, i % 2);
    });
#pragma GCC unroll 8
  for (int v = 0; v < Vectors; ++v) {
    const Vec scale =
        load_scales(at.scales + v / 2 * apart + v % 2 * kLanes * bytes_of_scale(kFormat), kFormat);
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      float* const to = out + r * kStripColumns + v * kLanes;
      const Vec sum = __builtin_convertvector(Product::total(sums[r][v]), Vec) * x[r].unit;
      store(to, fma(sum, scale, load(to)));
    }
  }
  asm("" ::: "memory");  // or the compiler keeps a second copy of `out`, on the stack
}

template <int Rows, class Product>
__attribute__((noinline)) void multiply_nibble_strip(const float* const* rows, const char* strip,
                                                     int panels, const Matrix& matrix,
                                                     Prefetch& prefetch, StripRows out) {
  constexpr int kVectors = nibble_vectors(Rows), kPanels = kVectors / 2;
  constexpr int kPiece = Product::kFormat == kNvfp4 ? kRunInputs / 2 : kRunInputs;
  constexpr int kScalesBytes = kPanelColumns * bytes_of_scale(Product::kFormat);
  const NibbleLayout layout(matrix);
  const int inputs = round_up(matrix.inputs, kRunInputs);
  const bool has_zeros = matrix.has_zeros;
  const RoundedRun* const runs = interleave_runs<Rows>(rows, inputs / kRunInputs);
  const int64_t apart = stream_bytes(matrix);
  const int64_t pace =
      prefetch.pace * kPanels * layout.section_bytes * kPiece / (4 * 64 * kSectionInputs);
  // A tile as wide as the strip has no time to fetch the next one, and keeps just ahead of itself.
  constexpr bool kWide = kPanels == kStripPanels;
  const char *next = kWide ? strip + 1024 : prefetch.next, *fetched = next;

  for (int panel = 0; panel < panels; panel += kPanels) {
    const char *const first = strip + panel * apart, *section = first + layout.section(0);
    float* const to = *out + panel * kPanelColumns;
    for_tile<Rows, kVectors>(
        [&](int r, int v) { store(to + r * kStripColumns + v * kLanes, Vec{}); });
    const RoundedRun* x = runs;
    for (int left = inputs; left > 0; left -= kSectionInputs, section += layout.section_bytes) {
      const char* steps = section + layout.steps_place;
#pragma GCC unroll 1
      for (uint64_t k = 0, end = std::min(left, kSectionInputs); k < end; k += kPiece) {
        for (next += pace; fetched < next; fetched += 64)
          for (int stream = 0; stream < kStripPanels; ++stream)
            __builtin_prefetch(fetched + stream * apart, 0, kWide ? 3 : 2);
        const uint64_t group = k >> layout.group_shift, half = k % kRunInputs / kPiece;
        const char* zeros =
            has_zeros ? section + layout.zeros_place + group * kPanelColumns : nullptr;
        add_run<Rows, kVectors, Product>(x, half, {steps, section + group * kScalesBytes, zeros},
                                         apart, to);
        steps += kPiece / 8 * kStepBytes;
        if ((k + kPiece) % kRunInputs == 0) x += Rows;
      }
    }
    for_tile<Rows, kVectors>([&](int r, int v) {
      float* const sum = to + r * kStripColumns + v * kLanes;
      store(sum, load(sum) * load(first + v / 2 * apart + v % 2 * sizeof(Vec)));
    });
  }
  prefetch.next = next;
}
