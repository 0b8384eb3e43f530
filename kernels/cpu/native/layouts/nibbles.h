// The family of 4-bit layouts. An output is one FMA chain over the scaled sums of its runs, times
// its column's factor.
//
// A step has eight inputs for each column, [vector][lane][byte]; byte i holds input i in its low
// half and input i + 4 in its high one. A panel is its columns' fp32 factors, and then a section
// for each 128 inputs: its groups' scales, [group][vector][lane]; any zeros, likewise; padding to
// a whole vector; and its steps. The last section has only the runs that the matrix reaches.
//
// A layout of this family has these members, or takes the defaults below:
//   level(code), levels(codes)  return the unsigned integer that a code, or each byte, stands for
//   kZero, kMayHaveZeros        are the level that means 0, and whether a group may name another
//   kLevelsPerUnit              is how many levels make a weight of 1, before any scale
//   kScaleBytes, load_scales    are the size of a scale, and the reading of one vector of them
//   kPieceInputs                is how many inputs are summed exactly: a run, or half of one

#include "nibble_products.h"

constexpr int kSectionInputs = 128;

// Says where things lie in a panel, in bytes, for a column and an input.
struct NibblePlaces {
  NibblePlaces(const Matrix& matrix, int scale_bytes)
      : group_shift(__builtin_ctz(matrix.group)),
        scale_bytes(scale_bytes),
        zeros_place((kSectionInputs >> group_shift) * scale_bytes * kPanelColumns),
        steps_place(round_up(
            zeros_place + (matrix.has_zeros ? (kSectionInputs >> group_shift) * kPanelColumns : 0),
            sizeof(Vec))),
        section_bytes(steps_place + kSectionInputs / 8 * kStepBytes) {}

  int64_t section(uint64_t k) const { return kStepBytes + k / kSectionInputs * section_bytes; }
  int group(uint64_t k) const { return k % kSectionInputs >> group_shift; }
  int64_t scale(int column, int64_t k) const {
    return section(k) + (group(k) * kPanelColumns + column) * scale_bytes;
  }
  int64_t zero(int column, int64_t k) const {
    return section(k) + zeros_place + group(k) * kPanelColumns + column;
  }
  int64_t word(int column, uint64_t k) const {
    return section(k) + steps_place + k % kSectionInputs / 8 * kStepBytes + 4 * column;
  }
  int64_t panel_bytes(int inputs) const {
    return word(0, round_up(inputs, kRunInputs) - 8) + kStepBytes;
  }

  const int group_shift, scale_bytes, zeros_place, steps_place, section_bytes;
};

// Puts eight inputs in the order of a step.
inline uint32_t interleave_nibbles(uint32_t word) {
  const auto spread = [](uint32_t four) {
    four = (four | four << 8) & 0x00ff00ff;
    return (four | four << 4) & 0x0f0f0f0f;
  };
  return spread(word & 0xffff) | spread(word >> 16) << 4;
}

template <class Layout>
struct Nibbles {
  // Unpacking takes registers that a tile of wider weights has for its sums.
  static constexpr int kMostRows = kRegisters == 16 ? 4 : 5;
  static constexpr int kLevelsPerUnit = 1, kPieceInputs = kRunInputs;
  static constexpr bool kMayHaveZeros = false;
  template <class Has>
  using Product = NibbleProduct<Layout, IfHas<typename Has::ByteDot, NibbleQuads, NibbleHalves>>;

  static int64_t panel_bytes(const Matrix& matrix) {
    return NibblePlaces(matrix, Layout::kScaleBytes).panel_bytes(matrix.inputs);
  }

  static void pack_row(const Unpacked& from, int64_t row, const Matrix& matrix, int column,
                       char* panel) {
    const NibblePlaces places(matrix, Layout::kScaleBytes);
    const int64_t inputs = matrix.inputs, groups = ceil_div(inputs, matrix.group);
    const float factor = from.factors[row] / Layout::kLevelsPerUnit;
    std::memcpy(panel + 4 * column, &factor, sizeof factor);
    for (int64_t k = 0; k < inputs; k += kSectionInputs) {
      const int64_t count = std::min<int64_t>(kSectionInputs, inputs - k);
      uint32_t words[kSectionInputs / 8] = {};
      std::memcpy(words, from.values + (row * inputs + k) / 2, count / 2);
      for (uint32_t& word : words) word = interleave_nibbles(word);
      char* const to = panel + places.word(column, k);
      for (int step = 0; 8 * step < count; ++step)
        std::memcpy(to + step * kStepBytes, words + step, 4);
    }
    for (int64_t group = row * groups, k = 0; k < inputs; ++group, k += matrix.group) {
      for (int i = 0; i < places.scale_bytes; ++i)
        panel[places.scale(column, k) + i] = from.scales[group * places.scale_bytes + i];
      if (matrix.has_zeros) panel[places.zero(column, k)] = from.zeros[group];
    }
  }

  static void read_row(const char* panel, const Matrix& matrix, int column, float scale,
                       float* out) {
    const NibblePlaces places(matrix, Layout::kScaleBytes);
    const int lane = column % kLanes;
    float factor;
    std::memcpy(&factor, panel + 4 * column, sizeof factor);
    for (int k = 0; k < matrix.inputs; ++k) {
      const int code = uint8_t(panel[places.word(column, k) + k % 4]) >> (k & 4) & 15;
      const int zero = matrix.has_zeros ? panel[places.zero(column, k)] : Layout::kZero;
      const int level = Layout::level(code) - zero;
      const Vec scales = Layout::load_scales(panel + places.scale(column - lane, k));
      out[matrix.order ? matrix.order[k] : k] = level * scales[lane] * factor * scale;
    }
  }

  template <class Product>
  static int64_t row_words(const Matrix& matrix) {
    return ceil_div(matrix.inputs, kRunInputs) * sizeof(RoundedRun) / 4;
  }

  template <int Rows, class Product>
  __attribute__((noinline)) static void multiply_strip(const float* const* rows, const char* strip,
                                                       int panels, const Matrix& matrix,
                                                       Prefetch& prefetch, StripRows out) {
    constexpr int kVectors = vectors_for(Rows), kPanels = kVectors / 2;
    constexpr int kPiece = Layout::kPieceInputs;
    constexpr int kScalesBytes = kPanelColumns * Layout::kScaleBytes;
    const NibblePlaces places(matrix, Layout::kScaleBytes);
    const int inputs = round_up(matrix.inputs, kRunInputs);
    const bool has_zeros = matrix.has_zeros;
    const RoundedRun* const runs = interleave_runs<Rows>(rows, inputs / kRunInputs);
    const int64_t apart = stream_bytes<Layout>(matrix);
    const int64_t pace =
        prefetch.pace * kPanels * places.section_bytes * kPiece / (4 * 64 * kSectionInputs);
    // A tile as wide as the strip has no time to fetch the next one, and keeps just ahead of
    // itself.
    constexpr bool kWide = kPanels == kStripPanels;
    const char *next = kWide ? strip + 1024 : prefetch.next, *fetched = next;

    for (int panel = 0; panel < panels; panel += kPanels) {
      const char *const first = strip + panel * apart, *section = first + places.section(0);
      float* const to = *out + panel * kPanelColumns;
      for_tile<Rows, kVectors>(
          [&](int r, int v) { store(to + r * kStripColumns + v * kLanes, Vec{}); });
      const RoundedRun* x = runs;
      for (int left = inputs; left > 0; left -= kSectionInputs, section += places.section_bytes) {
        const char* steps = section + places.steps_place;
#pragma GCC unroll 1
        for (uint64_t k = 0, end = std::min(left, kSectionInputs); k < end; k += kPiece) {
          for (next += pace; fetched < next; fetched += 64)
            for (int stream = 0; stream < kStripPanels; ++stream)
              __builtin_prefetch(fetched + stream * apart, 0, kWide ? 3 : 2);
          const uint64_t group = k >> places.group_shift, half = k % kRunInputs / kPiece;
          const char* zeros =
              has_zeros ? section + places.zeros_place + group * kPanelColumns : nullptr;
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

 private:
  static constexpr int vectors_for(int rows) {
    for (int vectors : {8, 4})
      if (rows * vectors + std::min(rows, vectors) + 4 <= kRegisters) return vectors;
    return 2;
  }

  // Says where a run's weights lie in the first panel of a tile. `zeros` may be null.
  struct RunWeights {
    const char *steps, *scales, *zeros;
  };

  // Adds a run's products to `out`, or those of one `half` where groups are that short.
  template <int Rows, int Vectors, class Product>
  static PACELINE_INLINE void add_run(const RoundedRun* x, int half, RunWeights at, int64_t apart,
                                      float* out) {
    constexpr int kQuads = Layout::kPieceInputs / 4;
    constexpr bool kByHalves = Layout::kPieceInputs < kRunInputs;
    Ints zeros[Vectors], sums[Rows][Vectors];
    for_tile<1, Vectors>([&](int, int v) __attribute__((always_inline)) {
      zeros[v] = Ints{} + Layout::kZero * 0x10001;
      if (Layout::kMayHaveZeros && at.zeros)
        zeros[v] = widen_bytes(at.zeros + v / 2 * apart + v % 2 * kLanes),
        zeros[v] |= zeros[v] << 16;
    });
    for_tile<Rows, Vectors>([&](int r, int v) __attribute__((always_inline)) {
      sums[r][v] = Product::start(zeros[v], x[r].starts[kByHalves ? 1 + half : 0] - Ints{});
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
          Layout::load_scales(at.scales + v / 2 * apart + v % 2 * kLanes * Layout::kScaleBytes);
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r) {
        float* const to = out + r * kStripColumns + v * kLanes;
        const Vec sum = __builtin_convertvector(Product::total(sums[r][v]), Vec) * x[r].unit;
        store(to, fma(sum, scale, load(to)));
      }
    }
    asm("" ::: "memory");  // or the compiler keeps a second copy of `out`, on the stack
  }
};
