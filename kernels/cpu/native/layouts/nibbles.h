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
//   kExactInputs                is how many inputs are summed exactly: a run, or half of one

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

#include "nibble_readers.h"

template <class Layout>
struct Nibbles {
  static constexpr int kLevelsPerUnit = 1, kExactInputs = kRunInputs;
  static constexpr bool kMayHaveZeros = false;
  static constexpr int kMostRowsInPlace = 24;  // More rows repay unpacking a piece beforehand.
  template <class Has>
  using Product = NibbleProduct<IfHas<typename Has::ByteDot, NibbleQuads, NibbleHalves>>;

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

  template <class Product, class Body>
  static void with_reader(int rows, Body body) {
    if (rows <= kMostRowsInPlace) return body(Of<NibbleReader<Layout, Product>>{});
    body(Of<LevelReader<Layout, Product>>{});
  }
};
