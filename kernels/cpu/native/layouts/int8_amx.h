// The int8 product on Intel's AMX, for blocks of many rows. Its sums are integers, scaled as in
// stepped.h, so the bits are those of every other int8 product. AMX's bf16 has another order of
// additions, and is not used.
//
// Registers 0 to 3 hold the sums of two sets of 16 rows by a panel's two vectors, 4 and 5 those
// rows, and 6 and 7 the weights.

struct Int8Amx : Int8Quads<Vpdpbusd> {
  static constexpr int kRowsAtOnce = 32;

  // A few rows are quicker in vectors.
  static bool takes(int rows, const Matrix& matrix) {
    return rows > 10 && matrix.inputs % kScaleGroup == 0;
  }

  // Rows lie `pitch` floats apart. Up to 15 past the last are read, and ignored.
  static void multiply_block(const float* x, int64_t pitch, int rows, const Strip& strip,
                             const Ahead& ahead, StripRows out) {
    const Registers configured;
    const int groups = group_count(strip.matrix), pieces = strip.panels * groups;
    const auto weights_of = [&](int piece) {
      return strip.data + piece / groups * strip.apart + piece % groups * kGroupBytes;
    };
    Prefetch<kStripPanels, 1, 2> prefetch(ahead, 0, pieces * rows);
    // Vectors scale one piece's sums while the tiles make the next one's.
    alignas(64) Ints sums[kRowsAtOnce][2];
    start_group(x, pitch, rows, weights_of(0) + kStepBytes);
    for (int piece = 0; piece < pieces; ++piece) {
      store_sums(rows, sums);
      if (const int next = piece + 1; next < pieces)
        start_group(x + next % groups * kGroupSteps, pitch, rows, weights_of(next) + kStepBytes);
      const int group = piece % groups, column = piece / groups * kPanelColumns;
      const Vec scales[2] = {load(weights_of(piece)), load(weights_of(piece) + sizeof(Vec))};
      const float* heads = x + groups * kGroupSteps;
      const char* const soon = weights_of(piece + 2) + kStepBytes;
      for (int r = 0; r < rows; ++r) {
        for (int v = 0; v < 2; ++v) __builtin_prefetch(soon + r * kStepBytes + v * sizeof(Vec));
        prefetch.fetch();
        const GroupHead head = reinterpret_cast<const GroupHead*>(heads + r * pitch)[group];
        for (int v = 0; v < 2; ++v) {
          float* const at = out[r] + column + v * kLanes;
          const Vec sum = __builtin_convertvector(sums[r][v] + head.start, Vec) * head.unit;
          store(at, fma(sum, scales[v], group ? load(at) : Vec{}));
        }
      }
    }
  }

  // Multiplies in registers alone, this many times a round.
  static constexpr int kProbeProducts = kRowsAtOnce * kPanelColumns * 64;
  static void probe(int rounds) {
    const Registers configured;
    for (int round = 0; round < rounds; ++round) add_products<0, 4>(), add_products<2, 5>();
  }

 private:
  // The tiles are configured for each use, as other libraries in the same thread set their own
  // shapes.
  struct Registers {
    Registers() {
      alignas(64) static constexpr struct {
        uint8_t palette[16] = {1};
        uint16_t row_bytes[16] = {64, 64, 64, 64, 64, 64, 64, 64};
        uint8_t rows[16] = {16, 16, 16, 16, 16, 16, 16, 16};
      } kShapes;
      asm volatile("ldtilecfg %0" : : "m"(kShapes));
    }
    ~Registers() { asm volatile("tilerelease"); }
  };

  template <int Tile>
  static PACELINE_INLINE void load_tile(const void* from, int64_t pitch) {
    asm volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(pitch), "i"(Tile) : "memory");
  }
  template <int Tile>
  static PACELINE_INLINE void drain_tile(Ints* to) {
    asm volatile("tilestored %%tmm%c2, (%0,%1,1)"
                 :
                 : "r"(to), "r"(2 * sizeof(Ints)), "i"(Tile)
                 : "memory");
  }
  template <int Sums, int Rows>
  static PACELINE_INLINE void add_products() {
    asm volatile("tdpbsud %%tmm6, %%tmm%c2, %%tmm%c0; tdpbsud %%tmm7, %%tmm%c2, %%tmm%c1"
                 :
                 : "i"(Sums), "i"(Sums + 1), "i"(Rows));
  }

  static PACELINE_INLINE void start_group(const float* x, int64_t pitch, int rows,
                                          const char* steps) {
    asm volatile("tilezero %tmm0; tilezero %tmm1; tilezero %tmm2; tilezero %tmm3");
    for (int step = 0; step < kGroupSteps; step += 16) {
      load_tile<6>(steps + step * kStepBytes, kStepBytes);
      load_tile<7>(steps + step * kStepBytes + sizeof(Vec), kStepBytes);
      load_tile<4>(x + step, pitch * sizeof(float));
      add_products<0, 4>();
      if (rows <= 16) continue;
      load_tile<5>(x + 16 * pitch + step, pitch * sizeof(float));
      add_products<2, 5>();
    }
  }
  static PACELINE_INLINE void store_sums(int rows, Ints (*sums)[2]) {
    drain_tile<0>(sums[0]), drain_tile<1>(sums[0] + 1);
    if (rows > 16) drain_tile<2>(sums[16]), drain_tile<3>(sums[16] + 1);
  }
};
