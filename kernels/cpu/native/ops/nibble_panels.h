// The packed layout of 4-bit weights. Its panels have the columns of those in panels.h.
//
// A step has eight inputs for each column, [vector][lane][byte]; byte i holds input i in its low
// half and input i + 4 in its high one. A panel is its columns' fp32 factors, and then a section
// for each 128 inputs: its groups' scales, [group][vector][lane]; any zeros, likewise; padding to
// a whole vector; and its steps. The last section has only the runs that the matrix reaches.

constexpr int kRunInputs = 32;  // a row is rounded in runs of so many
constexpr int kSectionInputs = 128;

constexpr int bytes_of_scale(int format) { return format == kInt4 ? 2 : 1; }

struct NibbleLayout {
  explicit NibbleLayout(const Matrix& matrix)
      : group_shift(__builtin_ctz(matrix.group)),
        scale_bytes(bytes_of_scale(matrix.format)),
        zeros_place((kSectionInputs >> group_shift) * scale_bytes * kPanelColumns),
        steps_place(round_up(
            zeros_place + matrix.has_zeros * (kSectionInputs >> group_shift) * kPanelColumns,
            sizeof(Vec))),
        section_bytes(steps_place + kSectionInputs / 8 * kStepBytes) {}

  // Where things lie in a panel, in bytes, for a column and an input.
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

// Twice each E2M1 code's value, plus kFp4Zero, since the instructions take unsigned weights.
constexpr int kFp4Zero = 12, kInt4Zero = 8;
alignas(16) constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                12, 11, 10, 9,  8,  6,  4,  0};

// One vector of a group's scales.
PACELINE_INLINE Vec load_scales(const char* from, int format) {
  if (format == kInt4) return load_halves(reinterpret_cast<const uint16_t*>(from));
  const Ints bytes = widen_bytes(from);
  if (format == kMxfp4) return (Vec)(bytes << 23);
  // Read as normal, E4M3's denormals come out as half their value plus 2^-7.
  const Vec normal = (Vec)((bytes << 20) + (120 << 23)), denormal = normal + normal - 0x1p-6f;
  return denormal < normal ? denormal : normal;
}

// From eight inputs in their own order, to a step's.
inline uint32_t interleave_nibbles(uint32_t word) {
  const auto spread = [](uint32_t four) {
    four = (four | four << 8) & 0x00ff00ff;
    return (four | four << 4) & 0x0f0f0f0f;
  };
  return spread(word & 0xffff) | spread(word >> 16) << 4;
}

inline void pack_nibble_column(const Unpacked& from, int64_t row, const Matrix& matrix, int column,
                               char* panel) {
  const NibbleLayout layout(matrix);
  const int64_t inputs = matrix.inputs, groups = ceil_div(inputs, matrix.group);
  const float factor = from.factors[row] / (matrix.format == kInt4 ? 1 : 2);
  std::memcpy(panel + 4 * column, &factor, sizeof factor);
  for (int64_t k = 0; k < inputs; k += kSectionInputs) {
    const int64_t count = std::min<int64_t>(kSectionInputs, inputs - k);
    uint32_t words[kSectionInputs / 8] = {};
    std::memcpy(words, from.values + (row * inputs + k) / 2, count / 2);
    for (uint32_t& word : words) word = interleave_nibbles(word);
    char* const to = panel + layout.word(column, k);
    for (int step = 0; 8 * step < count; ++step)
      std::memcpy(to + step * kStepBytes, words + step, 4);
  }
  for (int64_t group = row * groups, k = 0; k < inputs; ++group, k += matrix.group) {
    for (int i = 0; i < layout.scale_bytes; ++i)
      panel[layout.scale(column, k) + i] = from.scales[group * layout.scale_bytes + i];
    if (matrix.has_zeros) panel[layout.zero(column, k)] = from.zeros[group];
  }
}

inline void read_nibble_column(const char* panel, const Matrix& matrix, int column, float scale,
                               float* out) {
  const NibbleLayout layout(matrix);
  const int lane = column % kLanes;
  float factor;
  std::memcpy(&factor, panel + 4 * column, sizeof factor);
  for (int k = 0; k < matrix.inputs; ++k) {
    const int code = uint8_t(panel[layout.word(column, k) + k % 4]) >> (k & 4) & 15;
    const int zero = matrix.has_zeros ? panel[layout.zero(column, k)] : kInt4Zero;
    const int level = matrix.format == kInt4 ? code - zero : kFp4Levels[code] - kFp4Zero;
    const Vec scales = load_scales(panel + layout.scale(column - lane, k), matrix.format);
    out[matrix.order ? matrix.order[k] : k] = level * scales[lane] * factor * scale;
  }
}
