// Reads strips of 4-bit weights: in place for a few rows, and through bytes for more.

// Adds the products of one run of a panel to `totals`, or those of one `half` where groups are that
// short. For each vector from `first` on, `run` has zeros(v), in both halves of a lane,
// levels(quad, v) and scales(v).
template <int Inputs, class Product, int Rows, class Run, class Fetch, class Totals>
PACELINE_INLINE void add_run(const RoundedRun* const (&rows)[Rows], uint64_t index, uint64_t half,
                             const Run& run, int first, Fetch fetch, Totals totals) {
  const Ints zeros[2] = {run.zeros(first), run.zeros(first + 1)};
  Ints sums[Rows][2];
  const int32_t* x[Rows];
  for_tile<Rows, 2>([&](int r, int v) PACELINE_ALWAYS {
    const int32_t start = rows[r][index].starts[Inputs < kRunInputs ? 1 + half : 0];
    sums[r][v] = Product::start(zeros[v], start - Ints{});
    x[r] = rows[r][index].quads + 4 * half;
  });
#pragma GCC unroll 8
  for (int quad = 0; quad < Inputs / 4; ++quad) {
    fetch(quad);
    accumulate<Product>(sums, x, quad,
                        [&](int v) PACELINE_ALWAYS { return run.levels(quad, first + v); });
  }
  const Vec scales[2] = {run.scales(first), run.scales(first + 1)};
  for_tile<Rows, 2>([&](int r, int v) PACELINE_ALWAYS {
    const Vec sum = __builtin_convertvector(Product::total(sums[r][v]), Vec) * rows[r][index].unit;
    totals(r, first + v) = fma(sum, scales[v], totals(r, first + v));
  });
  asm("" ::: "memory");  // or the compiler keeps what it loaded for the next panel, on the stack
}

// Multiplies some inputs of `Panels` panels, a run at a time.
template <int Inputs, int Rows, int Panels, class Product, class Run>
PACELINE_INLINE void multiply_runs(const float* const* prepared, Run run, uint64_t first,
                                   int inputs, const Ahead& ahead, int panel, SumsSoFar before,
                                   StripRows out) {
  // If the totals fit in registers beside a run's sums, they stay there.
  constexpr bool kHeld = 2 * Rows * (Panels + 1) + 6 <= kRegisters;
  Prefetch<Panels, Run::kLines> prefetch(ahead, panel, inputs / Inputs);
  const RoundedRun* rows[Rows];
  for (int r = 0; r < Rows; ++r) rows[r] = reinterpret_cast<const RoundedRun*>(prepared[r]);
  Vec held[Rows][2 * Panels];
  const int column = panel * kPanelColumns;
  const auto totals = [&, to = *out + column](int r, int v) PACELINE_ALWAYS -> Vec& {
    return kHeld ? held[r][v] : reinterpret_cast<Vec*>(to + r * kStripColumns)[v];
  };
  if (kHeld || before != out)
    for_tile<Rows, 2 * Panels>([&](int r, int v) PACELINE_ALWAYS {
      totals(r, v) = load(before[r] + column + v * kLanes);
    });
#pragma GCC unroll 1
  for (uint64_t k = first; k < first + inputs; k += Inputs, run.next())
    for_tile<1, Panels>([&](int, int p) PACELINE_ALWAYS {
      constexpr int kQuads = Inputs / 4;
      const auto fetch = [&](int quad) PACELINE_ALWAYS {
        prefetch.fetch(p * kQuads + quad, Panels * kQuads);
      };
      add_run<Inputs, Product>(rows, k / kRunInputs, k % kRunInputs / Inputs, run, 2 * p, fetch,
                               totals);
    });
  if (kHeld)
    for_tile<Rows, 2 * Panels>(
        [&](int r, int v) PACELINE_ALWAYS { store(out[r] + column + v * kLanes, held[r][v]); });
}

// Walks runs as the layout holds them, from a section's start. Vectors count from `panel`.
template <class Layout>
class PackedRuns {
 public:
  // The most that a run takes, with its scales and zeros.
  static constexpr int kLines = ceil_div(
      (Layout::kExactInputs / 2 + Layout::kScaleBytes + Layout::kMayHaveZeros) * kPanelColumns, 64);

  PackedRuns(const Strip& strip, const NibblePlaces& places, int panel, int first)
      : places_(places),
        section_(strip.data + panel * strip.apart + places.section(first)),
        apart_(strip.apart),
        has_zeros_(Layout::kMayHaveZeros && strip.matrix.has_zeros) {}

  PACELINE_INLINE void next() {
    if ((k_ += Layout::kExactInputs) == kSectionInputs) k_ = 0, section_ += places_.section_bytes;
  }
  PACELINE_INLINE Ints zeros(int v) const {
    if (!has_zeros_) return Ints{} + Layout::kZero * 0x10001;
    const Ints zeros = widen_bytes(of_group(v, 1) + places_.zeros_place);
    return zeros | zeros << 16;
  }
  PACELINE_INLINE Ints levels(int quad, int v) const {
    const char* steps = section_ + places_.steps_place + k_ * (kStepBytes / 8);
    const char* at = steps + quad / 2 * kStepBytes + v / 2 * apart_ + v % 2 * sizeof(Vec);
    return Layout::levels((Ints)((Words)load(at) >> 4 * (quad % 2) & 0x0f0f0f0fu));
  }
  PACELINE_INLINE Vec scales(int v) const {
    return Layout::load_scales(of_group(v, Layout::kScaleBytes));
  }

 private:
  PACELINE_INLINE const char* of_group(int v, int bytes) const {
    const uint64_t group = k_ >> places_.group_shift;
    return section_ + v / 2 * apart_ + (group * kPanelColumns + v % 2 * kLanes) * bytes;
  }

  const NibblePlaces places_;
  const char* section_;
  const int64_t apart_;
  const bool has_zeros_;
  uint64_t k_ = 0;
};

template <class Layout, class Product>
class NibbleReader {
 public:
  static constexpr int kMostRows = kRegisters == 16 ? 4 : 6;

  static constexpr int tile_panels(int rows) { return rows <= 2 ? kStripPanels : 1; }

  static int piece_inputs(int tiles) { return std::min(2 * tiles, 8) * kSectionInputs; }

  explicit NibbleReader(const Strip& strip)
      : strip_(strip), places_(strip.matrix, Layout::kScaleBytes) {}

  void open(int first, int inputs) { first_ = first, inputs_ = round_up(inputs, kRunInputs); }

  template <int Rows>
  __attribute__((noinline)) void multiply(const float* const* x, const Ahead& ahead,
                                          SumsSoFar before, StripRows out) const {
    constexpr int kPanels = tile_panels(Rows);
    for (int panel = 0; panel < strip_.panels; panel += kPanels)
      multiply_runs<Layout::kExactInputs, Rows, kPanels, Product>(
          x, PackedRuns<Layout>(strip_, places_, panel, first_), first_, inputs_, ahead, panel,
          before, out);
  }

  void finish(int rows, StripRows sums) const {
    for (int v = 0; v < 2 * strip_.panels; ++v) {
      const Vec factors = load(strip_.data + v / 2 * strip_.apart + v % 2 * sizeof(Vec));
      for (int r = 0; r < rows; ++r)
        store(sums[r] + v * kLanes, load(sums[r] + v * kLanes) * factors);
    }
  }

 protected:
  const Strip& strip_;
  const NibblePlaces places_;
  int first_, inputs_;
};

// Gives each level a byte, and each scale 32 bits. It moves all the groups' zeros to one level, so
// that a row's sums start alike in every column.
template <class Layout, class Product>
class LevelReader : public NibbleReader<Layout, Product> {
 public:
  static constexpr int kMostRows = 6;

  static int piece_inputs(int tiles) {
    return std::min(ceil_div(tiles, 4) * 2 * kSectionInputs, kMostInputs);
  }

  explicit LevelReader(const Strip& strip)
      : NibbleReader<Layout, Product>(strip),
        runs_(
            reinterpret_cast<Vec*>(room_for_a_piece(kStripPanels * kPanelVectors * sizeof(Vec)))) {}

  void open(int first, int inputs) {
    NibbleReader<Layout, Product>::open(first, inputs);
    for (int panel = 0; panel < this->strip_.panels; ++panel) {
      PackedRuns<Layout> run(this->strip_, this->places_, panel, first);
      Vec* to = runs_ + panel * kPanelVectors;
      for (int k = 0; k < this->inputs_; k += kInputs, to += kRunVectors, run.next()) {
        Ints lifts[2];
        for (int v = 0; v < 2; ++v)
          lifts[v] = kZero * 0x10001 - run.zeros(v), lifts[v] |= lifts[v] << 8;
        for_tile<kQuads, 2>([&](int quad, int v) PACELINE_ALWAYS {
          to[2 * quad + v] = (Vec)(run.levels(quad, v) + lifts[v]);
        });
        for (int v = 0; v < 2; ++v) to[2 * kQuads + v] = run.scales(v);
      }
    }
  }

  template <int Rows>
  __attribute__((noinline)) void multiply(const float* const* x, const Ahead& ahead,
                                          SumsSoFar before, StripRows out) const {
    for (int panel = 0; panel < this->strip_.panels; ++panel)
      multiply_runs<kInputs, Rows, 1, Product>(x, Runs{runs_ + panel * kPanelVectors}, this->first_,
                                               this->inputs_, ahead, panel, before, out);
  }

 private:
  static constexpr int kInputs = Layout::kExactInputs, kQuads = kInputs / 4;
  static constexpr int kMostInputs = 8 * kSectionInputs;
  static constexpr int kRunVectors = 2 * (kQuads + 1);
  static constexpr int kPanelVectors = kMostInputs / kInputs * kRunVectors;
  static constexpr int kZero = Layout::kMayHaveZeros ? 16 : Layout::kZero;  // no group's is higher

  struct Runs {
    static constexpr int kLines = 2;

    PACELINE_INLINE void next() { at += kRunVectors; }
    PACELINE_INLINE Ints zeros(int) const { return Ints{} + kZero * 0x10001; }
    PACELINE_INLINE Ints levels(int quad, int v) const { return (Ints)at[2 * quad + v]; }
    PACELINE_INLINE Vec scales(int v) const { return at[2 * kQuads + v]; }

    const Vec* at;
  };

  Vec* const runs_;
};
