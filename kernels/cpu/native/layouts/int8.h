// int8 weights with scales. A step is four inputs, [vector][lane][input], each plus 128, since the
// instructions take unsigned weights. Activations are rounded to int8, so a group's sum is exact.

struct Int8Pairs;
template <class Dot>
struct Int8Quads;
struct Int8Amx;

struct Int8 : Stepped<Int8, 1> {
  static constexpr const char* kName = "int8";
  static constexpr bool kInWords = true, kHasScales = true;
  template <class Has>
  using Product =
      std::conditional_t<Has::kAmx, Int8Amx, IfHas<typename Has::ByteDot, Int8Quads, Int8Pairs>>;

  static PACELINE_INLINE Vec encode(Vec weights) { return (Vec)((Words)weights ^ 0x80808080u); }
  static PACELINE_INLINE Vec decode(const char* step, int vector, int input) {
    const Words words = (Words)load(step + vector * sizeof(Vec));
    return __builtin_convertvector((Ints)(words >> 8 * input & 255) - 128, Vec);
  }
};

// Rounds each group of a row to [-127, 127], and stores the results as `Element`s.
template <class Element>
void round_to_int8(const float* from, int size, Element* to) {
  constexpr int kVectors = kScaleGroup / kLanes;
  const int groups = ceil_div(size, kScaleGroup);
  char* heads = reinterpret_cast<char*>(to + groups * kScaleGroup);
  for (int group = 0; group < groups; ++group) {
    const int first = group * kScaleGroup;
    Ints rounded[kVectors], totals = {};
    const float unit = round_vectors(from + first, size - first, rounded);
    for (int v = 0; v < kVectors; ++v) {
      store_as<Element>(to + first + v * kLanes, rounded[v]);
      totals += rounded[v];
    }
    const GroupHead head{unit, -128 * fold(&totals, [](auto a, auto b) { return a + b; })};
    std::memcpy(heads + group * sizeof head, &head, sizeof head);
  }
}

// Multiplies in 16-bit halves: a step's even inputs, then its odd ones. AVX2's vpmaddubsw would
// take all four at once, but it saturates, and guarding against that costs as much as it saves.
struct Int8Pairs {
  static constexpr bool kDecodes = true;
  static constexpr int kInputsPerAdd = 2;
  using Sum = Ints;
  using Word = int32_t;

  static PACELINE_INLINE Ints weights(const char* step, int vector, int part) {
    using Unsigned = uint16_t __attribute__((vector_size(sizeof(Vec))));
    const Unsigned pairs = (Unsigned)load(step + vector * sizeof(Vec));
    return (Ints)(part == 0 ? pairs & 255 : pairs >> 8);
  }
  static PACELINE_INLINE Ints add(Ints x, Ints weights, Ints sums) {
    return add_pair_products(x, weights, sums);
  }
  static void prepare(const float* from, int size, float* to) {
    int16_t* halves = reinterpret_cast<int16_t*>(to);
    round_to_int8(from, size, halves);
    for (int i = 0; i < size; i += 4) std::swap(halves[i + 1], halves[i + 2]);
  }
};

// Multiplies by an instruction that takes four inputs at once.
template <class Dot>
struct Int8Quads : Dot {
  static constexpr bool kDecodes = false;
  static constexpr int kInputsPerAdd = 4;
  using Sum = Ints;
  using Word = int32_t;

  static PACELINE_INLINE Ints weights(const char* step, int vector, int) {
    return (Ints)load(step + vector * sizeof(Vec));
  }
  static void prepare(const float* from, int size, float* to) {
    round_to_int8(from, size, reinterpret_cast<int8_t*>(to));
  }
};
