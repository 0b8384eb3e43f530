// The register tile behind every product: matmuls, attention scores and attention outputs.
//
// Vectors run across outputs, never along k, so each output is a single FMA chain in order of k.
// A tile's shape therefore changes speed and nothing else.

constexpr int kMaxTileRows = kRegisters == 16 ? 6 : 10;

// With few rows a tile is made wider, to keep enough independent chains in flight. Making its
// operands takes some `spare` registers.
constexpr int tile_vectors(int rows, int spare = 2) {
  for (int vectors : {8, 4})
    if (rows * vectors + std::min(rows, vectors) + spare <= kRegisters) return vectors;
  return 2;
}

template <int Value>
using Count = std::integral_constant<int, Value>;

struct AddFloats {
  static PACELINE_INLINE Vec add(Vec a, Vec b, Vec sums) { return add_products(a, b, sums); }
};

// sums[r][first + v] += x[r][k] * operand(v), for `Vectors` vectors.
template <class Add, int Vectors, int Rows, int All, class Sum, class Word, class Operand>
PACELINE_INLINE void accumulate_part(Sum (&sums)[Rows][All], const Word* const (&x)[Rows],
                                     int64_t k, int first, Operand operand) {
  // Whichever side is smaller is the one held in registers.
  if constexpr (Rows >= Vectors) {
    Sum held[Vectors];
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) held[v] = operand(v);
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) {
      const Sum factor = x[r][k] - Sum{};
#pragma GCC unroll 8
      for (int v = 0; v < Vectors; ++v)
        sums[r][first + v] = Add::add(factor, held[v], sums[r][first + v]);
    }
  } else {
    Sum held[Rows];
#pragma GCC unroll 16
    for (int r = 0; r < Rows; ++r) held[r] = x[r][k] - Sum{};
#pragma GCC unroll 8
    for (int v = 0; v < Vectors; ++v) {
      const Sum factor = operand(v);
#pragma GCC unroll 16
      for (int r = 0; r < Rows; ++r)
        sums[r][first + v] = Add::add(held[r], factor, sums[r][first + v]);
    }
  }
}

// sums[r][v] += x[r][k] * operand(v)
template <class Add = AddFloats, int Rows, int Vectors, class Sum, class Word, class Operand>
PACELINE_INLINE void accumulate(Sum (&sums)[Rows][Vectors], const Word* const (&x)[Rows], int64_t k,
                                Operand operand) {
  accumulate_part<Add, Vectors>(sums, x, k, 0, operand);
}

// Rows that are evenly spaced, so that one register addresses them all.
template <int Rows, int Pitch>
PACELINE_INLINE auto rows_from(const float* first) {
  asm("" : "+r"(first));  // or the compiler gives each row a register after all
  struct {
    const float* rows[Rows];
  } x;
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r) x.rows[r] = first + r * Pitch;
  return x;
}

// Calls body(r, v) for each vector of a tile, unrolled so that the tile stays in registers.
template <int Rows, int Vectors, class Body>
PACELINE_INLINE void for_tile(Body body) {
#pragma GCC unroll 16
  for (int r = 0; r < Rows; ++r)
#pragma GCC unroll 16
    for (int v = 0; v < Vectors; ++v) body(r, v);
}

// Turns a run-time row count into a compile-time one.
template <int Rows = kMaxTileRows, class Body>
PACELINE_INLINE void with_tile_rows(int rows, Body body) {
  if (rows == Rows) return body(Count<Rows>{});
  if constexpr (Rows > 1) with_tile_rows<Rows - 1>(rows, body);
}
