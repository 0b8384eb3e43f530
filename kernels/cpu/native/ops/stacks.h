// Where the panels of a matrix lie, in any format.
//
// Four panels make a strip, the unit of work. A stack holds every strip's first panel, then every
// second one, and so on: strip after strip then reads four long streams, which hardware prefetches
// best.

inline int64_t panel_bytes(const Matrix& matrix) {
  if (has_nibbles(matrix.format)) return NibbleLayout(matrix).panel_bytes(matrix.inputs);
  return int64_t{kStepBytes} *
         (step_count(matrix) + (has_scales(matrix.format) ? group_count(matrix) : 0));
}
inline int strip_outputs(const Matrix& matrix) { return kStripColumns / (matrix.gated ? 2 : 1); }
inline int strip_count(const Matrix& matrix) {
  return ceil_div(matrix.outputs, strip_outputs(matrix));
}

inline int64_t stream_bytes(const Matrix& stack) {
  return stack.count * strip_count(stack) * panel_bytes(stack);
}
inline int64_t packed_size(Pool&, Matrix stack) { return kStripPanels * stream_bytes(stack); }

// Panels are numbered through the whole stack, in order of their columns.
inline char* panel_at(const Matrix& stack, int64_t panel) {
  return stack.data + panel % kStripPanels * stream_bytes(stack) +
         panel / kStripPanels * panel_bytes(stack);
}

// Reads embeddings out of the packed table, so that a tied head needs no second copy.
inline void embed(Pool& pool, Matrix table, const int32_t* tokens, int rows, float scale,
                  float* out) {
  const int64_t size = table.inputs;
  for_each_row(pool, rows, [&](int row) {
    const int column = tokens[row] % kPanelColumns;
    const char* panel = panel_at(table, tokens[row] / kPanelColumns);
    if (has_nibbles(table.format))
      return read_nibble_column(panel, table, column, scale, out + row * size);
    with_format(table.format, [&](auto format) {
      constexpr int kFormat = decltype(format)::value, kInputs = 4 / weight_bytes(kFormat);
      for (int64_t k = 0; k < size; ++k) {
        const Vec values = load_weights<kFormat>(panel + step_place(kFormat, k / kInputs),
                                                 column / kLanes, k % kInputs);
        float group_scale = 1;
        if (has_scales(kFormat))
          std::memcpy(&group_scale, panel + scale_place(column, k / kScaleGroup), sizeof(float));
        out[row * size + k] = values[column % kLanes] * group_scale * scale;
      }
    });
  });
}
