// E2M1 weights, with a scale of one byte for each group.

// A level is twice its code's value plus 12, since the instructions take unsigned integers.
alignas(16) constexpr uint8_t kFp4Levels[16] = {12, 13, 14, 15, 16, 18, 20, 24,
                                                12, 11, 10, 9,  8,  6,  4,  0};

template <class Layout>
struct Fp4 : Nibbles<Layout> {
  static constexpr int kZero = 12, kLevelsPerUnit = 2, kScaleBytes = 1;

  static int level(int code) { return kFp4Levels[code]; }
  static PACELINE_INLINE Ints levels(Ints codes) { return look_up(load_table(kFp4Levels), codes); }
};

// A group has 32 inputs, and its scale is a power of two.
struct Mxfp4 : Fp4<Mxfp4> {
  static constexpr const char* kName = "mxfp4";

  static PACELINE_INLINE Vec load_scales(const char* from) {
    return (Vec)(widen_bytes(from) << 23);
  }
};

// A group has 16 inputs, and its scale is E4M3.
struct Nvfp4 : Fp4<Nvfp4> {
  static constexpr const char* kName = "nvfp4";
  static constexpr int kExactInputs = kRunInputs / 2;

  static PACELINE_INLINE Vec load_scales(const char* from) {
    const Ints bytes = widen_bytes(from);
    // Read as normal, E4M3's denormals come out as half their value plus 2^-7.
    const Vec normal = (Vec)((bytes << 20) + (120 << 23)), denormal = normal + normal - 0x1p-6f;
    return denormal < normal ? denormal : normal;
  }
};
