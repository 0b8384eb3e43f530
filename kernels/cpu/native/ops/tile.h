// The register tile behind every product: matmuls, attention scores and attention outputs.
//
// Vectors run across outputs, never along k, so each output is a single FMA chain in order of k.
// A tile's shape therefore changes speed and nothing else.

constexpr int kMaxTileRows = kAccumulators / 2;

// With few rows a tile is made wider, to keep enough independent chains in flight.
constexpr int tile_vectors(int rows) {
  for (int vectors : {8, 4})
    if (rows * vectors + std::min(rows, vectors) + 2 <= kRegisters) return vectors;
  return 2;
}

struct AddFloats {
  static PACELINE_INLINE Vec add(Vec a, Vec b, Vec sums) { return fma(a, b, sums); }
};

// sums[r][v] += x[r][k] * operand(v)
template <class Add = AddFloats, int Rows, int Vectors, class Sum, class Word, class Operand>
PACELINE_INLINE void accumulate(Sum (&sums)[Rows][Vectors], const Word* const (&x)[Rows], int64_t k,
                                Operand operand) {
  // Whichever side is smaller is the one held in registers.
  if constexpr (Rows >= Vectors) {
    Sum held[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) held[v] = operand(v);
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const Sum factor = x[r][k] - Sum{};
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v) sums[r][v] = Add::add(factor, held[v], sums[r][v]);
    }
  } else {
    Sum held[Rows];
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) held[r] = x[r][k] - Sum{};
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      const Sum factor = operand(v);
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r) sums[r][v] = Add::add(held[r], factor, sums[r][v]);
    }
  }
}

// Calls body(r, v) for each vector of a tile, unrolled so that the tile stays in registers.
template <int Rows, int Vectors, class Body>
PACELINE_INLINE void for_tile(Body body) {
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) body(r, v);
}

// Turns a run-time row count into a compile-time one.
template <int Rows = kMaxTileRows, class Body>
PACELINE_INLINE void with_tile_rows(int rows, Body body) {
  if (rows == Rows) return body(std::integral_constant<int, Rows>{});
  if constexpr (Rows > 1) with_tile_rows<Rows - 1>(rows, body);
}
