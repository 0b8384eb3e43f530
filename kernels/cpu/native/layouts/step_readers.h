// Reads strips whose panels are a run of steps: in place, or through the product's own operands.
//
// Both readers multiply by a kind of steps, which has these members:
//   Product, kInputs, kHasScales  are its product, a step's inputs, and whether groups have scales
//   kFetchedBytes                 is the most that a tile has to fetch for each step of a panel
//   kSpare, kMostRows             are the registers that decoding takes, and a tile's most rows
//   walk<Panels>(strip, panel, first)  starts at an input of some panels, and returns this:
//     scales()               passes a group's Scales, if there are any, and returns them
//     step<Careful>(k, use)  passes the step that meets a prepared row's word k, and calls
//                            use(part, first vector, Count<vectors>, operand) for all of it
//     quick_until(end)       returns the first word whose step needs care, or else `end`

// Loads a group's scales, for each vector of a tile.
struct Scales {
  const char* first;
  int64_t apart;

  PACELINE_INLINE Vec operator()(int v) const {
    return load(first + v / 2 * apart + v % 2 * sizeof(Vec));
  }
};

// Walks steps of one size, whose operands come from `Steps::weights(step, vector, part)`.
template <class Steps, int StepBytes, int Panels>
struct EvenWalk {
  const char* at;
  int64_t apart;

  PACELINE_INLINE Scales scales() {
    return {std::exchange(at, at + (Steps::kHasScales ? kStepBytes : 0)), apart};
  }

  static int64_t quick_until(int64_t end) { return end; }

  template <bool Careful, class Use>
  PACELINE_INLINE void step(int64_t, Use use) {
#pragma GCC unroll 4
    for (int part = 0; part < Steps::kInputs / Steps::Product::kInputsPerAdd; ++part)
      use(part, 0, Count<2 * Panels>{},
          [&](int v) PACELINE_ALWAYS { return Steps::weights(at + v / 2 * apart, v % 2, part); });
    at += StepBytes;
  }
};

template <class Layout, class Its>
struct PlainSteps {
  using Product = Its;
  static constexpr int kInputs = Layout::kStepInputs, kFetchedBytes = kStepBytes;
  static constexpr int kSpare = 2, kMostRows = kMaxTileRows;
  static constexpr bool kHasScales = Layout::kHasScales;

  template <int Panels>
  static PACELINE_INLINE EvenWalk<PlainSteps, kStepBytes, Panels> walk(const Strip& strip,
                                                                       int panel, int first) {
    const int64_t place = Layout::step_place(first / kInputs) - Layout::step_place(0);
    return {strip.data + panel * strip.apart + place, strip.apart};
  }
  static PACELINE_INLINE auto weights(const char* step, int vector, int part) {
    return Product::weights(step, vector, part);
  }
};

// A piece of other steps, with their operands as they were once decoded: [part][vector].
template <class Packed>
struct DecodedSteps {
  using Product = typename Packed::Product;
  static constexpr int kInputs = Packed::kInputs, kFetchedBytes = Packed::kFetchedBytes / 2;
  static constexpr int kSpare = 2, kMostRows = kMaxTileRows;
  static constexpr bool kHasScales = Packed::kHasScales;
  static constexpr int kBytes = kInputs / Product::kInputsPerAdd * kStepBytes;

  template <int Panels>
  static PACELINE_INLINE EvenWalk<DecodedSteps, kBytes, Panels> walk(const Strip& piece, int panel,
                                                                     int) {
    return {piece.data + panel * piece.apart, piece.apart};
  }
  static PACELINE_INLINE auto weights(const char* step, int vector, int part) {
    return (typename Product::Sum)load(step + (2 * part + vector) * sizeof(Vec));
  }
};

// Adds the products of the strip's inputs from `first` on, which starts a group, to `before`.
template <class Steps, int Rows>
__attribute__((noinline)) void multiply_steps(const float* const* rows, const Strip& strip,
                                              int first, int inputs, const Ahead& ahead,
                                              SumsSoFar before, StripRows out) {
  using Product = typename Steps::Product;
  using Sum = typename Product::Sum;
  using Word = typename Product::Word;
  constexpr int kVectors = tile_vectors(Rows, Steps::kSpare), kPanels = kVectors / 2;
  constexpr int kParts = Steps::kInputs / Product::kInputsPerAdd;
  constexpr int kGroupWords = kScaleGroup / Product::kInputsPerAdd;
  constexpr bool kScaled = Steps::kHasScales, kRounded = std::is_same_v<Sum, Ints>;
  // With so little to do for each byte, four plain streams are best left to the hardware.
  constexpr bool kFetches = kPanels < kStripPanels || Steps::kFetchedBytes != kStepBytes;
  const Word* x[Rows];
  for (int r = 0; r < Rows; ++r) x[r] = reinterpret_cast<const Word*>(rows[r]);
  const int64_t last = ceil_div(first + inputs, Steps::kInputs) * kParts;
  const int64_t first_head = group_count(strip.matrix) * kGroupWords;

  for (int panel = 0; panel < strip.panels; panel += kPanels) {
    auto walk = Steps::template walk<kPanels>(strip, panel, first);
    Prefetch<kPanels, ceil_div(Steps::kFetchedBytes, 64)> prefetch(
        ahead, panel, ceil_div(inputs, Steps::kInputs));
    const float* from = *before + panel * kPanelColumns;
    float* const to = *out + panel * kPanelColumns;
    for (int64_t k = first / Product::kInputsPerAdd; k < last; from = to) {
      const int64_t group = k / kGroupWords, end = kScaled ? std::min(k + kGroupWords, last) : last;
      const auto head = [&](int r) PACELINE_ALWAYS {
        return reinterpret_cast<const GroupHead*>(x[r] + first_head)[group];
      };
      const Scales scales = walk.scales();
      Sum sums[Rows][kVectors];
      for_tile<Rows, kVectors>([&](int r, int v) PACELINE_ALWAYS {
        if constexpr (kRounded)
          sums[r][v] = head(r).start - Ints{};
        else
          sums[r][v] = kScaled ? Vec{} : load(from + r * kStripColumns + v * kLanes);
      });
      const auto step = [&](auto careful) PACELINE_ALWAYS {
        if (kFetches) prefetch.fetch();
        walk.template step<careful()>(
            k, [&](int part, int vector, auto count, auto operand) PACELINE_ALWAYS {
              accumulate_part<Product, count()>(sums, x, k + part, vector, operand);
            });
        k += kParts;
      };
      while (k < end) {
        const int64_t stop = walk.quick_until(end);
#pragma GCC unroll 1
        while (k < stop) step(std::false_type{});
        if (k < end) step(std::true_type{});
      }
      for_tile<Rows, kVectors>([&](int r, int v) PACELINE_ALWAYS {
        const int place = r * kStripColumns + v * kLanes;
        Vec sum = __builtin_convertvector(sums[r][v], Vec);
        if (kRounded) sum *= head(r).unit;
        if (kScaled) sum = fma(sum, scales(v), load(from + place));
        store(to + place, sum);
      });
    }
  }
}

template <class Steps>
class StepReader {
 public:
  static constexpr int kMostRows = Steps::kMostRows;

  static constexpr int tile_panels(int rows) { return tile_vectors(rows, Steps::kSpare) / 2; }
  static int piece_inputs(int tiles) { return std::min(tiles, 8) * kScaleGroup; }

  explicit StepReader(const Strip& strip) : strip_(strip) {}

  void open(int first, int inputs) { first_ = first, inputs_ = inputs; }

  template <int Rows>
  void multiply(const float* const* x, const Ahead& ahead, SumsSoFar before, StripRows out) const {
    multiply_steps<Steps, Rows>(x, strip_, first_, inputs_, ahead, before, out);
  }

  void finish(int, StripRows) const {}

 protected:
  Strip strip_;
  int first_, inputs_;
};

// Decodes each piece once, for all the tiles.
template <class Steps, class Decoded = DecodedSteps<Steps>>
class DecodingReader : public StepReader<Decoded> {
 public:
  static int piece_inputs(int tiles) {
    return std::min(ceil_div(tiles, 8) * kScaleGroup, kMostInputs);
  }

  explicit DecodingReader(const Strip& strip)
      : StepReader<Decoded>({strip.matrix, room_for_a_piece(kStripPanels * kPanelBytes),
                             kPanelBytes, strip.panels}),
        packed_(strip) {}

  void open(int first, int inputs) {
    StepReader<Decoded>::open(first, inputs);
    for (int panel = 0; panel < kStripPanels; ++panel) {
      auto walk = Steps::template walk<1>(packed_, panel, first);
      char* to = const_cast<char*>(this->strip_.data) + panel * kPanelBytes;
      const auto put = [&](auto vector) PACELINE_ALWAYS {
        store(to, (Vec)vector(0)), store(to + sizeof(Vec), (Vec)vector(1)), to += kStepBytes;
      };
      for (int k = 0; k < inputs; k += Steps::kInputs) {
        if (Steps::kHasScales && k % kScaleGroup == 0) put(walk.scales());
        const int word = (first + k) / Steps::Product::kInputsPerAdd;
        walk.template step<true>(word, [&](int, int, auto, auto operand) { put(operand); });
      }
    }
  }

 private:
  static constexpr int kMostInputs = 4 * kScaleGroup;
  static constexpr int kPanelBytes =
      kMostInputs / Steps::kInputs * Decoded::kBytes + kMostInputs / kScaleGroup * kStepBytes;

  const Strip& packed_;
};

// Decoding a piece beforehand costs about as much as two tiles' doing so as they go.
template <class Steps, class Body>
void with_step_reader(int rows, Body body) {
  if constexpr (Steps::Product::kDecodes)
    if (rows > 2 * Steps::kMostRows) return body(Of<DecodingReader<Steps>>{});
  body(Of<StepReader<Steps>>{});
}
