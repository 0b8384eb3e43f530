// Packs a checkpoint's rows in any layout, and reads them back.

inline int64_t packed_size(Pool&, Matrix stack) {
  int64_t size = 0;
  Layouts::with(stack.layout,
                [&](auto layout) { size = kStripPanels * stream_bytes<decltype(layout)>(stack); });
  return size;
}

// If gated, all gate rows come before all up rows. The matrix must be zeros.
inline void pack(Pool& pool, Unpacked weights, Matrix matrix) {
  const int panels = strip_count(matrix) * kStripPanels;
  const int64_t source_rows = matrix.outputs * (matrix.gated ? 2 : 1);
  pool.run(matrix.count * panels, [&](int task) {
    const int panel = task % panels;
    for (int column = 0; column < kPanelColumns; ++column) {
      const int output =
          matrix.gated ? panel * kLanes + column % kLanes : panel * kPanelColumns + column;
      if (output >= matrix.outputs) continue;
      const int64_t row = task / panels * source_rows + output +
                          (matrix.gated ? column / kLanes * matrix.outputs : 0);
      Layouts::with(matrix.layout, [&](auto layout) {
        layout.pack_row(weights, row, matrix, column, panel_at<decltype(layout)>(matrix, task));
      });
    }
  });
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
