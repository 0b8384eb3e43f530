// 4-bit integers with fp16 scales. A code's value is itself less its group's zero, or less 8.

struct Int4 : Nibbles<Int4> {
  static constexpr const char* kName = "int4";
  static constexpr int kZero = 8, kScaleBytes = 2;
  static constexpr bool kMayHaveZeros = true;

  static int level(int code) { return code; }
  static PACELINE_INLINE Ints levels(Ints codes) { return codes; }
  static PACELINE_INLINE Vec load_scales(const char* from) {
    return load_halves(reinterpret_cast<const uint16_t*>(from));
  }
};
