// The ways to multiply a row by 4-bit weights. A row is rounded to int8 in runs of 32, and each
// run, or half a run where groups are that short, is summed exactly. So all give the same bits.

constexpr int kRunInputs = 32;

struct RoundedRun {
  int32_t quads[kRunInputs / 4];
  float unit;  // NaN if a value is not finite
  // Each holds two 16-bit halves: minus the sums of the quads' first two bytes, and of their last
  // two. Times a group's zero they start its sum. The whole run's comes first, then each half's.
  int32_t starts[3];
};

inline void round_to_runs(const float* from, int size, RoundedRun* to) {
  using Four = int32_t __attribute__((vector_size(16)));
  for (int first = 0; first < size; first += kRunInputs, ++to) {
    Ints rounded[kRunInputs / kLanes];
    to->unit = round_vectors(from + first, size - first, rounded);
    for (int v = 0; v < kRunInputs / kLanes; ++v)
      store_as<int8_t>(to->quads + v * kLanes / 4, rounded[v]);
    Four quads[kRunInputs / 4];
    std::memcpy(quads, rounded, sizeof quads);
    const Four early = quads[0] + quads[1] + quads[2] + quads[3];
    const Four late = quads[4] + quads[5] + quads[6] + quads[7];
    const auto start = [](Four sums) {
      return uint16_t(-sums[0] - sums[1]) | uint32_t(-sums[2] - sums[3]) << 16;
    };
    to->starts[0] = start(early + late), to->starts[1] = start(early), to->starts[2] = start(late);
  }
}

// Sums in 16-bit halves. A half's sum may wrap on the way, but ends within 16 * 15 * 127.
struct NibbleHalves {
  using Halves = uint16_t __attribute__((vector_size(sizeof(Vec))));
  static PACELINE_INLINE Ints start(Ints zeros, Ints sums) {
    return (Ints)((Halves)zeros * (Halves)sums);
  }
  static PACELINE_INLINE Ints add(Ints x, Ints weights, Ints sums) {
    return add_byte_products(x, weights, sums);
  }
  static PACELINE_INLINE Ints total(Ints sums) { return pair_products(sums, Ints{} + 0x10001); }
};

// Sums by an instruction that takes four inputs at once.
template <class Dot>
struct NibbleQuads : Dot {
  static PACELINE_INLINE Ints start(Ints zeros, Ints sums) { return pair_products(zeros, sums); }
  static PACELINE_INLINE Ints total(Ints sums) { return sums; }
};

template <class Sums>
struct NibbleProduct : Sums {
  static constexpr int kInputsPerAdd = 4;
  using Sum = Ints;

  static void prepare(const float* from, int size, float* to) {
    round_to_runs(from, size, reinterpret_cast<RoundedRun*>(to));
  }
};
