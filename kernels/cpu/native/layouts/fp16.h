// fp16 weights. A step is two inputs, [input][vector][lane].

struct Fp16 : Stepped<Fp16, 2> {
  static constexpr const char* kName = "fp16";
  template <class Has>
  using Product = WidenedFloats<Fp16>;

  static PACELINE_INLINE Vec decode(const char* step, int vector, int input) {
    const char* at = step + 2 * input * kPanelColumns;
    return load_halves(reinterpret_cast<const uint16_t*>(at) + vector * kLanes);
  }
};
