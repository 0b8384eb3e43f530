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
// Its products take a step in parts. Each has weights(step, vector, part), which loads one vector,
// and a prepared row has one Product::Word for each part. kDecodes says that a load is not all.

constexpr int kGroupSteps = kScaleGroup / 4;
constexpr int kGroupBytes = (1 + kGroupSteps) * kStepBytes;  // the scales take as much as a step

inline int group_count(const Matrix& matrix) { return ceil_div(matrix.inputs, kScaleGroup); }

// Where sums are integers, a prepared row ends with one of these for each group.
struct GroupHead {
  float unit;     // NaN if a value is not finite
  int32_t start;  // of its sums; it cancels the 128 that the weights have added
};

#include "step_readers.h"

template <class Layout, int WeightBytes>
struct Stepped {
  static constexpr int kStepInputs = 4 / WeightBytes;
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

  template <class Product, class Body>
  static void with_reader(int rows, Body body) {
    with_step_reader<PlainSteps<Layout, Product>>(rows, body);
  }

  static int step_count(const Matrix& matrix) { return ceil_div(matrix.inputs, kStepInputs); }

  // These say where things lie in a panel, in bytes.
  static constexpr int64_t step_place(int64_t step) {
    return (step + (Layout::kHasScales ? step / kGroupSteps + 1 : 0)) * kStepBytes;
  }

 private:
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
      const auto place = [&](int i) PACELINE_ALWAYS {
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
  static constexpr bool kDecodes = true;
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
