// The family of layouts of 16 and 8 bits, whose panels are a run of steps.
//
// If a layout has scales, each group of inputs comes after its fp32 scales, [vector][lane]. Each
// group is then summed by itself, and an output is one FMA chain over the groups' scaled sums.
// Without scales an output is one FMA chain over the inputs.
//
// A layout of this family has these members, or takes the defaults below:
//   kInWords                     a step is [vector][lane][input], and not [input][vector][lane]
//   kHasScales, kScaleFactor     say if it has scales, and what packing multiplies them by
//   encode(weights)              returns a vector of a row's weights as a panel holds them
//   decode(step, vector, input)  returns one vector of one of a step's inputs, in fp32
// Its products take a step in parts, and a prepared row has one Product::Word for each part.

constexpr int kGroupSteps = kScaleGroup / 4;
constexpr int kGroupBytes = (1 + kGroupSteps) * kStepBytes;  // the scales take as much as a step

inline int group_count(const Matrix& matrix) { return ceil_div(matrix.inputs, kScaleGroup); }

// Where sums are integers, a prepared row ends with one of these for each group.
struct GroupHead {
  float unit;     // NaN if a value is not finite
  int32_t start;  // of its sums; it cancels the 128 that the weights have added
};

alignas(64) constexpr float kZeroRows[kMaxTileRows][kStripColumns] = {};

template <class Layout, int WeightBytes>
struct Stepped {
  static constexpr int kStepInputs = 4 / WeightBytes, kMostRows = kMaxTileRows;
  static constexpr bool kInWords = false, kHasScales = false;
  static constexpr float kScaleFactor = 1;

  static PACELINE_INLINE Vec encode(Vec weights) { return weights; }

  static int64_t panel_bytes(const Matrix& matrix) {
    return int64_t{kStepBytes} *
           (step_count(matrix) + (Layout::kHasScales ? group_count(matrix) : 0));
  }

  static void pack_row(const Unpacked& weights, int64_t row, const Matrix& matrix, int column,
                       char* panel) {
    const int64_t size = int64_t{matrix.inputs} * WeightBytes;
    pack_values(weights.values + row * size, size, column, panel);
    const float* scales = reinterpret_cast<const float*>(weights.scales);
    for (int group = 0, groups = group_count(matrix); Layout::kHasScales && group < groups;
         ++group) {
      const float scale = scales[row * groups + group] * Layout::kScaleFactor;
      std::memcpy(panel + scale_place(column, group), &scale, sizeof scale);
    }
  }

  static void read_row(const char* panel, const Matrix& matrix, int column, float scale,
                       float* out) {
    for (int64_t k = 0, size = matrix.inputs; k < size; ++k) {
      const Vec values =
          Layout::decode(panel + step_place(k / kStepInputs), column / kLanes, k % kStepInputs);
      float group_scale = 1;
      if (Layout::kHasScales)
        std::memcpy(&group_scale, panel + scale_place(column, k / kScaleGroup), sizeof(float));
      out[k] = values[column % kLanes] * group_scale * scale;
    }
  }

  template <class Product>
  static int64_t row_words(const Matrix& matrix) {
    return group_count(matrix) * (kScaleGroup / Product::kInputsPerAdd + sizeof(GroupHead) / 4);
  }

  // It may leave out the panels past the first `panels`, which hold only zeros.
  template <int Rows, class Product>
  __attribute__((noinline)) static void multiply_strip(const float* const* rows, const char* strip,
                                                       int panels, const Matrix& matrix,
                                                       Prefetch& prefetch, StripRows out) {
    constexpr int kVectors = tile_vectors(Rows), kPanels = kVectors / 2, kParts = kPartsOf<Product>;
    constexpr int kRun = std::max(4 * 64 / (kPanels * kStepBytes), 1);
    using Sum = typename Product::Sum;
    using Word = typename Product::Word;
    constexpr bool kScaled = Layout::kHasScales, kRounded = std::is_same_v<Sum, Ints>;
    const Word* x[Rows];
    for (int r = 0; r < Rows; ++r) x[r] = reinterpret_cast<const Word*>(rows[r]);
    const int64_t apart = stream_bytes<Layout>(matrix), pace = prefetch.pace,
                  steps = step_count(matrix);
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
            sum = fma(sum, load(scales + v / 2 * apart + v % 2 * sizeof sum),
                      load(before[r] + column));
          store(out[r] + column, sum);
        });
      }
    }
    prefetch.next = next;
  }

 private:
  template <class Product>
  static constexpr int kPartsOf = kStepInputs / Product::kInputsPerAdd;

  static int step_count(const Matrix& matrix) { return ceil_div(matrix.inputs, kStepInputs); }

  // These say where things lie in a panel, in bytes.
  static constexpr int64_t step_place(int64_t step) {
    return (step + (Layout::kHasScales ? step / kGroupSteps + 1 : 0)) * kStepBytes;
  }
  static constexpr int64_t weight_place(int column, int64_t k) {
    const int input = k % kStepInputs;
    return step_place(k / kStepInputs) +
           WeightBytes *
               (Layout::kInWords ? column * kStepInputs + input : input * kPanelColumns + column);
  }
  static constexpr int64_t scale_place(int column, int64_t group) {
    return group * kGroupBytes + 4 * column;
  }

  static void pack_values(const char* from, int64_t size, int column, char* panel) {
    constexpr int kPiece = Layout::kInWords ? 4 : WeightBytes;
    constexpr int kRun = sizeof(Vec);  // divides a group
    for (int64_t done = 0; done < size; done += kRun) {
      const int count = std::min<int64_t>(kRun, size - done);
      char run[kRun] = {}, *to = panel + step_place(done / 4) - step_place(0);
      const auto place = [&](int i) __attribute__((always_inline)) {
        std::memcpy(to + weight_place(column, i / WeightBytes), run + i, kPiece);
      };
      if (count == kRun) {
        store(run, Layout::encode(load(from + done)));
#pragma GCC unroll 64
        for (int i = 0; i < kRun; i += kPiece) place(i);
      } else {
        std::memcpy(run, from + done, count);
        store(run, Layout::encode(load(run)));
        for (int i = 0; i < count; i += kPiece) place(i);
      }
    }
  }
};

// The product that widens the weights to fp32, and leaves the activations as they are.
template <class Layout>
struct WidenedFloats : AddFloats {
  static constexpr int kInputsPerAdd = 1;
  using Sum = Vec;
  using Word = float;

  static PACELINE_INLINE Vec weights(const char* step, int vector, int part) {
    return Layout::decode(step, vector, part);
  }
  static void prepare(const float* from, int size, float* to) {
    std::fill_n(std::copy_n(from, size, to), Layout::kStepInputs - 1, 0.0f);
  }
};
