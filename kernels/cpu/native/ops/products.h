// The ways to multiply a row of activations by a step of weights. Those of one format give the
// same bits, and a row is rounded by its own values alone.
//
// A product takes a step in kParts parts, and a prepared row has one Word for each. It has:
//   weights(step, vector, part)  a part's weights
//   add(x, weights, sums)        the sums after that part
//   prepare(from, size, to)      writes a row

// Rows lie an odd number of cache lines apart, or a tile's would evict each other. There is room
// for any product's words, in whole groups.
inline int64_t row_pitch(int64_t words) { return ceil_div(words, 32) * 32 + 16; }

// fp16 and fp8: activations stay fp32.
template <int Format>
struct WidenedFloats : AddFloats {
  static constexpr int kFormat = Format, kParts = 4 / weight_bytes(Format);
  using Sum = Vec;
  using Word = float;

  static PACELINE_INLINE Vec weights(const char* step, int vector, int part) {
    return load_weights<Format>(step, vector, part);
  }
  static void prepare(const float* from, int size, float* to) {
    std::fill_n(std::copy_n(from, size, to), kParts - 1, 0.0f);
  }
};

// To the nearest bf16, ties to even, which is left in the high halves.
PACELINE_INLINE Words round_to_bf16(Vec values) {
  const Words bits = (Words)values;
  const Words rounded = (bits + 0x7fff + (bits >> 16 & 1)) & 0xffff0000u;
  const Words kept = (Ints)(rounded & 0x7fffffff) >= kLeastBf16 << 16 ? rounded : Words{};
  return values == values ? kept : Words{} + 0x7fc00000u;
}

// bf16 by FMAs, in the order of vdpbf16ps: of each pair of inputs, the second comes first.
struct Bf16Singles : AddFloats {
  static constexpr int kFormat = kBf16, kParts = 2;
  using Sum = Vec;
  using Word = float;

  static PACELINE_INLINE Vec weights(const char* step, int vector, int part) {
    return load_weights<kBf16>(step, vector, 1 - part);
  }
  static void prepare(const float* from, int size, float* to) {
    using Pairs = uint64_t __attribute__((vector_size(sizeof(Vec))));
    for (int i = 0; i < size; i += kLanes) {
      const Pairs pairs = (Pairs)round_to_bf16(load_first(from + i, size - i));
      store(to + i, (Vec)(pairs << 32 | pairs >> 32));
    }
  }
};

// bf16 by an instruction that takes a pair at once.
template <class Add>
struct Bf16Pairs : Add {
  static constexpr int kFormat = kBf16, kParts = 1;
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

// What follows an int8 row's integers, for each group.
struct GroupHead {
  float unit;     // NaN if a value is not finite
  int32_t start;  // of its sums; it cancels the 128 that the weights have added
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

// int8 in 16-bit halves: a step's even inputs, then its odd ones. AVX2's vpmaddubsw would take all
// four at once, but it saturates, and guarding against that costs as much as it saves.
struct Int8Pairs {
  static constexpr int kFormat = kInt8, kParts = 2;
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

// int8 by an instruction that takes four inputs at once.
template <class Add>
struct Int8Quads : Add {
  static constexpr int kFormat = kInt8, kParts = 1;
  using Sum = Ints;
  using Word = int32_t;

  static PACELINE_INLINE Ints weights(const char* step, int vector, int) {
    return (Ints)load(step + vector * sizeof(Vec));
  }
  static void prepare(const float* from, int size, float* to) {
    round_to_int8(from, size, reinterpret_cast<int8_t*>(to));
  }
};

// A processor's product for each format.
template <class Bf16 = Bf16Singles, class Int8 = Int8Pairs, class NibbleSums = NibbleHalves>
struct Products {
  template <class Body>
  static PACELINE_INLINE void with(int format, Body body) {
    if (format == kBf16) return body(Bf16{});
    if (format == kInt8) return body(Int8{});
    if (format == kInt4) return body(Nibbles<kInt4, NibbleSums>{});
    if (format == kMxfp4) return body(Nibbles<kMxfp4, NibbleSums>{});
    if (format == kNvfp4) return body(Nibbles<kNvfp4, NibbleSums>{});
    if (format == kFp16) return body(WidenedFloats<kFp16>{});
    body(WidenedFloats<kFp8>{});
  }
};

// A product with a matrix unit also takes whole blocks of evenly spaced rows, as in amx.h.
template <class Product, class = void>
constexpr bool kHasBlocks = false;
template <class Product>
constexpr bool kHasBlocks<Product, std::void_t<decltype(Product::kRowsAtOnce)>> = true;

template <class Product>
int64_t prepared_pitch(const Matrix& matrix) {
  if constexpr (has_nibbles(Product::kFormat)) {
    return row_pitch(ceil_div(matrix.inputs, kRunInputs) * sizeof(RoundedRun) / 4);
  } else {
    constexpr int kGroupWords = kScaleGroup * weight_bytes(Product::kFormat) / 4 * Product::kParts;
    return row_pitch(group_count(matrix) * (kGroupWords + sizeof(GroupHead) / 4));
  }
}

// Row i is row `sources[i]` of x, or else row i. They are valid until this thread's next call.
template <class Product>
std::vector<const float*> prepare_rows(Pool& pool, const float* x, int rows,
                                       const std::vector<int>* sources, const Matrix& matrix) {
  static thread_local Scratch<float> scratch;
  const int64_t size = matrix.inputs, pitch = prepared_pitch<Product>(matrix);
  std::vector<const float*> pointers(sources ? sources->size() : rows);
  int copies = 0, overrun = 0;
  if constexpr (kHasBlocks<Product>) {
    if (sources && Product::takes(sources->size(), matrix)) copies = sources->size();
    overrun = Product::kRowsAtOnce;
  }
  float* prepared = scratch.at_least((rows + copies + overrun) * pitch);
  for_each_row(pool, rows, [&](int64_t row) {
    Product::prepare(x + row * size, size, prepared + row * pitch);
  });
  for (size_t i = 0; i < pointers.size(); ++i)
    pointers[i] = prepared + (sources ? (*sources)[i] : i) * pitch;
  if (copies)
    for_each_row(pool, copies, [&](int64_t i) {
      float* copy = prepared + (rows + i) * pitch;
      std::copy_n(std::exchange(pointers[i], copy), pitch, copy);
    });
  return pointers;
}
