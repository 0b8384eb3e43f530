// bf16 weights. A step is two inputs, [vector][lane][input]. Activations are rounded to bf16 too.

// Magnitudes below 2^-55, whose bits these are, count as zero. Every product and sum is then a
// multiple of 2^-124, and so never denormal.
// vdpbf16ps flushes denormals and an FMA does not; this way neither meets one.
constexpr int16_t kLeastBf16 = (127 - 55) << 7;

struct Bf16Singles;
template <class Dot>
struct Bf16Pairs;

struct Bf16 : Stepped<Bf16, 2> {
  static constexpr const char* kName = "bf16";
  static constexpr bool kInWords = true;
  template <class Has>
  using Product = IfHas<typename Has::Bf16Dot, Bf16Pairs, Bf16Singles>;

  static PACELINE_INLINE Vec encode(Vec weights) {
    const Shorts halves = (Shorts)weights;
    return (Vec)(halves & ((halves & 0x7fff) >= kLeastBf16));
  }
  static PACELINE_INLINE Vec decode(const char* step, int vector, int input) {
    const Words words = (Words)load(step + vector * sizeof(Vec));
    return (Vec)(input == 0 ? words << 16 : words & 0xffff0000u);
  }
};

// Rounds to the nearest bf16, ties to even, which is left in the high halves.
PACELINE_INLINE Words round_to_bf16(Vec values) {
  const Words bits = (Words)values;
  const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u;
  const Words kept = (Ints)(rounded & 0x7fffffff) >= kLeastBf16 << 16 ? rounded : Words{};
  return values == values ? kept : Words{} + 0x7fc00000u;
}

// Multiplies by FMAs, in the order of vdpbf16ps: of each pair of inputs, the second comes first.
struct Bf16Singles : AddFloats {
  static constexpr bool kDecodes = true;
  static constexpr int kInputsPerAdd = 1;
  using Sum = Vec;
  using Word = float;

  static PACELINE_INLINE Vec weights(const char* step, int vector, int part) {
    return Bf16::decode(step, vector, 1 - part);
  }
  static void prepare(const float* from, int size, float* to) {
    using Pairs = uint64_t __attribute__((vector_size(sizeof(Vec))));
    for (int i = 0; i < size; i += kLanes) {
      const Pairs pairs = (Pairs)round_to_bf16(load_first(from + i, size - i));
      store(to + i, (Vec)(pairs << 32 | pairs >> 32));
    }
  }
};

// Multiplies by an instruction that takes a pair at once.
template <class Dot>
struct Bf16Pairs : Dot {
  static constexpr bool kDecodes = false;
  static constexpr int kInputsPerAdd = 2;
  using Sum = Vec;
  using Word = float;  // only its bits count

  static PACELINE_INLINE Vec weights(const char* step, int vector, int) {
    return load(step + vector * sizeof(Vec));
  }
  static void prepare(const float* from, int size, float* to) {
    using Narrow = uint16_t __attribute__((vector_size(2 * kLanes)));
    for (int i = 0; i < size; i += kLanes) {
      const Words rounded = round_to_bf16(load_first(from + i, size - i));
      const Narrow halves = __builtin_convertvector(rounded >> 16, Narrow);
      std::memcpy(to + i / 2, &halves, sizeof halves);
    }
  }
};
