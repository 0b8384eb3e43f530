// What all layouts of weights share, and what each must provide.
//
// A matrix is cut into panels. A panel holds two vectors of output columns, each of which was a
// row of the checkpoint. In a gated matrix the first vector is the gate and the second the matching
// up projection. Columns and inputs past the matrix are zero.
//
// Four panels make a strip, the unit of work. A stack holds every strip's first panel, then every
// second one, and so on: strip after strip then reads four long streams, which hardware prefetches
// best.
//
// A strip is multiplied one piece at a time: some inputs of all four panels, few enough to stay in
// a cache while every row meets them. Sums carry over exactly from piece to piece.
//
// A layout decides what lies inside a panel. It is a struct, listed in all.h, with these members:
//   kName                                          is what Python calls it
//   panel_bytes(matrix)                            returns the size of a panel
//   pack_row(weights, row, matrix, column, panel)  writes a checkpoint's row into a panel of zeros
//   read_row(panel, matrix, column, scale, out)    reads that row back, times `scale`
//   Product<Has>                                   is its product, given a processor's extensions
//   row_words<Product>(matrix)                     returns the 32-bit words of a prepared row
//   with_reader<Product>(rows, body)               calls body(Of<Reader>{}), for so many rows
// stepped.h and nibbles.h write most of those for a family of layouts. Bf12 has no pack_row, as it
// is made from whole panels of Bf16.
//
// A reader takes one strip through its pieces. It reads them in place, or else decodes each one
// once for all the rows. It has these members:
//   Reader(strip)                          starts on a Strip
//   kMostRows, tile_panels(rows)           are the most rows of a tile, and the panels of one
//   piece_inputs(tiles)                    returns the inputs of a piece, for so many tiles of rows
//   open(first, inputs)                    moves to the next piece
//   multiply<Rows>(x, ahead, before, out)  adds its products with prepared rows to `before`
//   finish(rows, sums)                     turns the sums of all the pieces into outputs
//
// A product is one way to multiply by a layout's weights. All products of a layout give the same
// bits, and round a row of activations by its own values alone. A product has these members:
//   prepare(from, size, to)  writes a row of activations in the form that it multiplies
//   add(x, weights, sums)    returns the sums, a vector of type Sum, with those products added
//   kInputsPerAdd            is how many inputs that adds to each lane

constexpr int kPanelColumns = 2 * kLanes;
constexpr int kStripPanels = 4;
constexpr int kStripColumns = kStripPanels * kPanelColumns;
constexpr int kStepBytes = 4 * kPanelColumns;  // a step is 32 bits of each column

inline int strip_outputs(const Matrix& matrix) { return kStripColumns / (matrix.gated ? 2 : 1); }
inline int strip_count(const Matrix& matrix) {
  return ceil_div(matrix.outputs, strip_outputs(matrix));
}

template <class Layout>
int64_t stream_bytes(const Matrix& stack) {
  return stack.count * strip_count(stack) * Layout::panel_bytes(stack);
}

// Panels are numbered through the whole stack, in order of their columns.
template <class Layout>
char* panel_at(const Matrix& stack, int64_t panel) {
  return stack.data + panel % kStripPanels * stream_bytes<Layout>(stack) +
         panel / kStripPanels * Layout::panel_bytes(stack);
}

struct Strip {
  const Matrix& matrix;
  const char* data;  // of its first panel
  int64_t apart;     // from each panel to the next
  int panels;        // those past these hold only zeros
};

// It is valid until this thread's next call.
inline char* room_for_a_piece(size_t bytes) {
  static thread_local Scratch<char> scratch;
  return scratch.at_least(bytes);
}

// What a tile fetches from memory as it multiplies: so many bytes of each panel, at an even pace.
// Bursts of prefetches, and fetching far ahead, both leave a third of the bandwidth unused.
struct Ahead {
  const char* from;  // in the first panel
  int64_t apart;
  uint32_t bytes;
};

// Goes through that for a tile's panels, in so many strides of at most `Lines` cache lines.
template <int Panels, int Lines, int CacheLevel = 1>
class Prefetch {
 public:
  Prefetch(const Ahead& ahead, int panel, uint32_t strides)
      : at_(ahead.from + panel * ahead.apart),
        apart_(ahead.apart),
        stride_((ahead.bytes + strides - 1) / strides) {}

  // A stride may be fetched in several `parts`.
  PACELINE_INLINE void fetch(int part = 0, int parts = 1) {
    for_tile<Panels, Lines>([&](int panel, int line) PACELINE_ALWAYS {
      if ((line * Panels + panel) * parts / (Lines * Panels) == part)
        __builtin_prefetch(at_ + panel * apart_ + 64 * line, 0, 4 - CacheLevel);
    });
    if (part + 1 == parts) at_ += stride_;
  }

 private:
  const char* at_;
  int64_t apart_, stride_;
};

using StripRows = float (*)[kStripColumns];
using SumsSoFar = const float (*)[kStripColumns];

template <class T>
struct Of {
  using Type = T;
};

// The optional instructions that products may use. A processor with some derives from this.
struct NoExtensions {
  using Bf16Dot = void;  // its add() takes two bf16 inputs at once
  using ByteDot = void;  // its add() takes four 8-bit inputs at once
  static constexpr bool kAmx = false;
};

template <class Dot, template <class> class With, class Without>
using IfHas = std::conditional_t<std::is_void_v<Dot>, Without, With<Dot>>;

// A product with a matrix unit also takes whole blocks of evenly spaced rows, as in int8_amx.h.
template <class Product, class = void>
constexpr bool kHasBlocks = false;
template <class Product>
constexpr bool kHasBlocks<Product, std::void_t<decltype(Product::kRowsAtOnce)>> = true;

// A layout's number is its place in the list, and means nothing else.
template <class... Each>
struct LayoutList {
  // Returns -1 if no layout has that name.
  static int number_of(const char* name) {
    constexpr const char* kNames[] = {Each::kName...};
    for (size_t number = 0; number < sizeof...(Each); ++number)
      if (std::strcmp(kNames[number], name) == 0) return number;
    return -1;
  }

  // Calls body(Layout{}), which turns a run-time layout into a compile-time one.
  template <class Body>
  static PACELINE_INLINE void with(int number, Body body) {
    int place = 0;
    ((place++ == number ? body(Each{}) : void()), ...);
  }
};
