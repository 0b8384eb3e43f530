// E4M3 weights with scales. A step is four inputs, [input][vector][lane].

struct Fp8 : Stepped<Fp8, 1> {
  static constexpr const char* kName = "fp8";
  static constexpr bool kHasScales = true;
  // E4M3 is fp16 with a shorter exponent, so moving its bits gives its value over this.
  static constexpr float kScaleFactor = 256;
  template <class Has>
  using Product = WidenedFloats<Fp8>;

  static PACELINE_INLINE Vec decode(const char* step, int vector, int input) {
    uint16_t halves[kPanelColumns];
    store(halves, (Vec)(widen(step + input * kPanelColumns) * 128 & int16_t(0xbf80)));
    return load_halves(halves + vector * kLanes);
  }
};
