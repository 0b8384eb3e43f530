// bf16 weights in 12 bits, without loss.
//
// A weight's high byte, which is its sign and most of its exponent, takes few values. So a panel
// lists its 16 commonest, and a weight keeps its low byte and a 4-bit code into that list. Any
// other high byte is a patch, which is written over the weight once that is unpacked.
//
// A panel is a header, and then three vectors for each two steps of bf16: their codes, the first
// step's in the low halves, and then each step's low bytes. All the patches follow the last stream.
// Tiles make those steps again in registers, and multiply them as bf16, so the bits are the same.

struct alignas(64) Bf12Header {
  uint8_t highs[16];
  int64_t to_patches;  // in bytes from here; a panel's patches are in order of their steps
  int32_t patch_count;
};

struct Patch {
  uint16_t step;  // of bf16; a panel's last patch is one for kNoStep
  uint8_t place;  // among that step's high bytes
  uint8_t high;
};
constexpr uint16_t kNoStep = 0xffff;

template <class Product>
struct Bf12Steps;

struct Bf12 {
  static constexpr const char* kName = "bf12";
  static constexpr int kUnitInputs = 4, kUnitBytes = 3 * sizeof(Vec);  // of two steps
  // Each patch breaks a tile's stride. More of them would cost more time than their bytes save.
  static constexpr int kLeastWeightsForAPatch = 256;
  template <class Has>
  using Product = Bf16::Product<Has>;

  static int64_t panel_bytes(const Matrix& matrix) {
    return sizeof(Bf12Header) + round_up(units(matrix) * kUnitBytes, alignof(Bf12Header));
  }

  // The panel of bf16 that `squeeze` takes is padded to whole units.
  static int64_t plain_bytes(const Matrix& matrix) { return units(matrix) * 2 * kStepBytes; }
  static bool can_index(const Matrix& matrix) { return 2 * units(matrix) < kNoStep - 1; }

  // Writes a panel of bf16 in this layout, but for `to_patches`, and fills an empty list with its
  // patches.
  static void squeeze(const char* plain, const Matrix& matrix, char* panel,
                      std::vector<Patch>& patches) {
    uint8_t* const highs = reinterpret_cast<Bf12Header*>(panel)->highs;
    choose_highs(plain, plain_bytes(matrix), highs);
    char* to = panel + sizeof(Bf12Header);
    for (int unit = 0; unit < units(matrix); ++unit, to += kUnitBytes) {
      Words codes = {};
      for (int step = 0; step < 2; ++step) {
        const int64_t place = (2 * unit + step) * kStepBytes;
        const auto [low, high] = split_bytes(plain + place);
        Bytes code = {};
        for (uint8_t each = 1; each < 16; ++each)
          code = (Bytes)high == highs[each] ? Bytes{} + each : code;
        codes |= (Words)code << 4 * step;
        store(to + (1 + step) * sizeof(Vec), (Vec)low);
        const Ints misses = look_up(load_table(highs), (Ints)code) ^ high;
        if (fold(&misses, [](auto a, auto b) { return a | b; }))
          for (uint8_t i = 0; i < sizeof(Vec); ++i)
            if (((Bytes)misses)[i])
              patches.push_back({uint16_t(2 * unit + step), i, ((Bytes)high)[i]});
      }
      store(to, (Vec)codes);
    }
    reinterpret_cast<Bf12Header*>(panel)->patch_count = patches.size();
    patches.push_back({kNoStep});
  }

  static Ints highs_of(const char* panel) {
    return load_table(reinterpret_cast<const Bf12Header*>(panel)->highs);
  }
  // Returns a panel's first patch at that step or after it.
  static const Patch* patches_from(const char* panel, int step) {
    const Bf12Header& header = *reinterpret_cast<const Bf12Header*>(panel);
    const Patch* first = reinterpret_cast<const Patch*>(panel + header.to_patches);
    __builtin_prefetch(first + 32);  // the next strips'
    if (step == 0) return first;
    return std::partition_point(first, first + header.patch_count,
                                [=](Patch each) { return each.step < step; });
  }

  // Makes step `number` of a panel, which is one `half` of a unit. `patch` moves past its patches.
  template <bool MayHavePatches>
  static PACELINE_INLINE void unpack(Ints highs, const char* unit, int half, uint16_t number,
                                     const Patch*& patch, Ints (&step)[2]) {
    const Words codes = (Words)load(unit) >> 4 * half & 0x0f0f0f0fu;
    Ints high = look_up(highs, (Ints)codes);
    for (; MayHavePatches && patch->step == number; ++patch) {
      const Ints chosen = (Ints)load(reinterpret_cast<const char*>(kOneByte + 1) - patch->place);
      high ^= (high ^ (Ints)(Bytes{} + patch->high)) & chosen;
    }
    std::tie(step[0], step[1]) = interleave_bytes(load_once(unit + (1 + half) * sizeof(Vec)), high);
  }

  static void read_row(const char* panel, const Matrix& matrix, int column, float scale,
                       float* out) {
    const Patch* patch = patches_from(panel, 0);
    Ints step[2];
    for (int k = 0; k < matrix.inputs; ++k) {
      const char* unit = panel + sizeof(Bf12Header) + k / kUnitInputs * kUnitBytes;
      if (k % 2 == 0) unpack<true>(highs_of(panel), unit, k / 2 % 2, k / 2, patch, step);
      const Vec values = Bf16::decode(reinterpret_cast<const char*>(step), column / kLanes, k % 2);
      out[k] = values[column % kLanes] * scale;
    }
  }

  template <class Product>
  static int64_t row_words(const Matrix& matrix) {
    return Bf16::row_words<Product>(matrix);
  }

  template <class Product, class Body>
  static void with_reader(int rows, Body body) {
    with_step_reader<Bf12Steps<Product>>(rows, body);
  }

 private:
  // A vector that is loaded from here has one byte set, at any place.
  static constexpr Bytes kOneByte[2] = {{}, {0xff}};

  static int units(const Matrix& matrix) { return ceil_div(matrix.inputs, kUnitInputs); }

  static void choose_highs(const char* plain, int64_t bytes, uint8_t* highs) {
    // Neighbours count apart, or each increment would wait for the one before.
    int32_t counts[4][256] = {};
    for (int64_t at = 0; at < bytes; at += 8)
      for (int i = 0; i < 4; ++i) ++counts[i][uint8_t(plain[at + 2 * i + 1])];
    int64_t ranked[256];
    for (int high = 0; high < 256; ++high) {
      ranked[high] = high;
      for (const auto& each : counts) ranked[high] += int64_t{each[high]} << 8;
    }
    std::nth_element(ranked, ranked + 240, ranked + 256);
    std::copy_n(ranked + 240, 16, highs);
  }

  // Undoes interleave_bytes for one step. Five such shuffles of 32 bytes leave them as they were.
  static PACELINE_INLINE std::pair<Ints, Ints> split_bytes(const char* step) {
    std::pair<Ints, Ints> halves{(Ints)load(step), (Ints)load(step + sizeof(Vec))};
    for (int round = 0; round < 4; ++round) halves = interleave_bytes(halves.first, halves.second);
    return halves;
  }
};

template <class Its>
struct Bf12Steps {
  using Product = Its;
  static constexpr int kInputs = Bf12::kUnitInputs, kFetchedBytes = Bf12::kUnitBytes,
                       kParts = 2 / Product::kInputsPerAdd;
  static constexpr int kSpare = kRegisters == 16 ? 6 : 6 + 2 * kParts,
                       kMostRows = kRegisters == 16 ? 5 : 10;
  static constexpr bool kHasScales = false;

  template <int Panels>
  struct Walk {
    Walk(const Strip& strip, int panel, int first)
        : at(strip.data + panel * strip.apart + sizeof(Bf12Header) +
             first / kInputs * Bf12::kUnitBytes),
          apart(strip.apart) {
      for (int p = 0; p < Panels; ++p) {
        const char* const header = strip.data + (panel + p) * apart;
        highs[p] = Bf12::highs_of(header);
        patches[p] = Bf12::patches_from(header, first / 2);
      }
    }

    static Scales scales() { return {}; }

    PACELINE_INLINE int64_t quick_until(int64_t end) const {
      for (const Patch* patch : patches) end = std::min<int64_t>(end, (patch->step & -2) * kParts);
      return end;
    }

    template <bool Careful, class Use>
    PACELINE_INLINE void step(int64_t k, Use use) {
      for_tile<2, Panels>([&](int half, int p) PACELINE_ALWAYS {
        Ints plain[2];
        Bf12::unpack<Careful>(highs[p], at + p * apart, half, k / kParts + half, patches[p], plain);
#pragma GCC unroll 2
        for (int part = 0; part < kParts; ++part) {
          use(half * kParts + part, 2 * p, Count<2>{}, [&](int v) PACELINE_ALWAYS {
            return Product::weights(reinterpret_cast<const char*>(plain), v, part);
          });
        }
      });
      at += Bf12::kUnitBytes;
    }

    const char* at;
    int64_t apart;
    Ints highs[Panels];
    const Patch* patches[Panels];
  };

  template <int Panels>
  static PACELINE_INLINE Walk<Panels> walk(const Strip& strip, int panel, int first) {
    return {strip, panel, first};
  }
};
