// Packs a checkpoint's rows in any layout, and reads them back.

inline int64_t packed_size(Pool&, Matrix stack) {
  int64_t size = 0;
  Layouts::with(stack.layout,
                [&](auto layout) { size = kStripPanels * stream_bytes<decltype(layout)>(stack); });
  return size;
}

// Panels are numbered through the stack. If it is gated, all gate rows come before all up rows.
template <class Layout>
void pack_panel(const Unpacked& weights, const Matrix& matrix, int number, char* zeros) {
  const int panels = strip_count(matrix) * kStripPanels, panel = number % panels;
  const int64_t source_rows = matrix.outputs * (matrix.gated ? 2 : 1);
  for (int column = 0; column < kPanelColumns; ++column) {
    const int output =
        matrix.gated ? panel * kLanes + column % kLanes : panel * kPanelColumns + column;
    if (output >= matrix.outputs) continue;
    const int64_t row = number / panels * source_rows + output +
                        (matrix.gated ? column / kLanes * matrix.outputs : 0);
    Layout::pack_row(weights, row, matrix, column, zeros);
  }
}

inline int panel_count(const Matrix& stack) {
  return stack.count * strip_count(stack) * kStripPanels;
}

template <class Layout>
int64_t pack_as(Of<Layout>, Pool& pool, const Unpacked& weights, const Matrix& stack, int64_t) {
  pool.run(panel_count(stack), [&](int panel) {
    pack_panel<Layout>(weights, stack, panel, panel_at<Layout>(stack, panel));
  });
  return packed_size(pool, stack);
}

inline int64_t pack_as(Of<Bf12>, Pool& pool, const Unpacked& weights, const Matrix& stack,
                       int64_t room) {
  const int64_t streams = packed_size(pool, stack), bytes = Bf12::plain_bytes(stack);
  const int64_t most_patches = panel_count(stack) * (1 + bytes / 2 / Bf12::kLeastWeightsForAPatch);
  room = std::min<int64_t>(room, streams + most_patches * sizeof(Patch));
  if (streams > room || !Bf12::can_index(stack)) return -1;
  std::vector<std::vector<Patch>> patches(panel_count(stack));
  std::atomic<int64_t> size{streams};
  pool.run(patches.size(), [&](int panel) {
    if (size > room) return;
    char* const plain = room_for_a_piece(bytes);
    std::fill_n(plain, bytes, 0);
    pack_panel<Bf16>(weights, stack, panel, plain);
    Bf12::squeeze(plain, stack, panel_at<Bf12>(stack, panel), patches[panel]);
    size += patches[panel].size() * sizeof(Patch);
  });
  if (size > room) return -1;
  Patch* next = reinterpret_cast<Patch*>(stack.data + streams);
  for (size_t panel = 0; panel < patches.size(); ++panel) {
    char* const header = panel_at<Bf12>(stack, panel);
    reinterpret_cast<Bf12Header*>(header)->to_patches = reinterpret_cast<char*>(next) - header;
    next = std::copy(patches[panel].begin(), patches[panel].end(), next);
  }
  return size;
}

// The stack must have `room` bytes of zeros, and at least its packed_size. Returns how many it
// took, or -1 if it has too many patches.
inline int64_t pack(Pool& pool, Unpacked weights, Matrix stack, int64_t room) {
  int64_t size = 0;
  Layouts::with(stack.layout, [&](auto layout) {
    size = pack_as(Of<decltype(layout)>{}, pool, weights, stack, room);
  });
  return size;
}

// Reads embeddings out of the packed table, so that a tied head needs no second copy.
inline void embed(Pool& pool, Matrix table, const int32_t* tokens, int rows, float scale,
                  float* out) {
  const int64_t size = table.inputs;
  for_each_row(pool, rows, [&](int row) {
    Layouts::with(table.layout, [&](auto layout) {
      const char* panel = panel_at<decltype(layout)>(table, tokens[row] / kPanelColumns);
      layout.read_row(panel, table, tokens[row] % kPanelColumns, scale, out + row * size);
    });
  });
}
