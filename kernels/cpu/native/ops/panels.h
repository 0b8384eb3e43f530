// The packed layout of weights of 16 and 8 bits.
//
// A panel holds two vectors of output columns, as a run of steps. In a gated matrix the first
// vector is the gate and the second the matching up projection. A step has 32 bits for each column:
//   bf16  two inputs, [vector][lane][input]; magnitudes below kLeastBf16 are zero
//   int8  four inputs, [vector][lane][input], each plus 128
//   fp16  two inputs, [input][vector][lane]
//   fp8   four inputs, [input][vector][lane]
// In 8 bits, each group of inputs comes after its fp32 scales, [vector][lane].
// Columns and inputs past the matrix are zero.

constexpr int kPanelColumns = 2 * kLanes;
constexpr int kStripPanels = 4;
constexpr int kStripColumns = kStripPanels * kPanelColumns;
constexpr int kStepBytes = 4 * kPanelColumns;
constexpr int kGroupSteps = kScaleGroup / 4;
constexpr int kGroupBytes = (1 + kGroupSteps) * kStepBytes;  // the scales take as much as a step

// The bits of 2^-55. With no smaller factor, every product and sum is a multiple of 2^-124 and so
// never denormal. vdpbf16ps flushes denormals and an FMA does not; this way neither meets one.
constexpr int16_t kLeastBf16 = (127 - 55) << 7;

// E4M3 is fp16 with a shorter exponent, so moving its bits gives its value over this.
constexpr float kFp8Shrinkage = 256;

constexpr bool has_nibbles(int format) { return format >= kInt4; }
constexpr bool has_scales(int format) { return format >= kInt8; }
constexpr int weight_bytes(int format) { return has_scales(format) ? 1 : 2; }
constexpr bool lies_in_words(int format) { return format == kBf16 || format == kInt8; }

inline int group_count(const Matrix& matrix) { return ceil_div(matrix.inputs, kScaleGroup); }
inline int step_count(const Matrix& matrix) {
  return ceil_div(matrix.inputs * weight_bytes(matrix.format), 4);
}

// Where things lie in a panel, in bytes.
constexpr int64_t step_place(int format, int64_t step) {
  return (step + (has_scales(format) ? step / kGroupSteps + 1 : 0)) * kStepBytes;
}
constexpr int64_t weight_place(int format, int column, int64_t k) {
  const int bytes = weight_bytes(format), inputs = 4 / bytes, input = k % inputs;
  return step_place(format, k / inputs) +
         bytes * (lies_in_words(format) ? column * inputs + input : input * kPanelColumns + column);
}
constexpr int64_t scale_place(int column, int64_t group) {
  return group * kGroupBytes + 4 * column;
}

// One vector of one of a step's inputs.
template <int Format>
PACELINE_INLINE Vec load_weights(const char* step, int vector, int input) {
  if constexpr (lies_in_words(Format)) {
    const Words words = (Words)load(step + vector * sizeof(Vec));
    if (Format == kBf16) return (Vec)(input == 0 ? words << 16 : words & 0xffff0000u);
    return __builtin_convertvector((Ints)(words >> 8 * input & 255) - 128, Vec);
  }
  const char* at = step + weight_bytes(Format) * input * kPanelColumns;
  if (Format == kFp16) return load_halves(reinterpret_cast<const uint16_t*>(at) + vector * kLanes);
  uint16_t halves[kPanelColumns];
  store(halves, (Vec)(widen(at) * 128 & int16_t(0xbf80)));
  return load_halves(halves + vector * kLanes);
}

// Turns a run-time format into a compile-time one.
template <int Format = kFp8, class Body>
PACELINE_INLINE void with_format(int format, Body body) {
  if (format == Format) return body(std::integral_constant<int, Format>{});
  if constexpr (Format > 0) with_format<Format - 1>(format, body);
}
