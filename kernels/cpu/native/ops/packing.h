// From a checkpoint's rows to panels.

// A vector of a row's weights, as a panel holds them.
template <int Format>
PACELINE_INLINE Vec recode(Vec weights) {
  if (Format == kInt8) return (Vec)((Words)weights ^ 0x80808080u);
  const Shorts halves = (Shorts)weights;
  return Format == kBf16 ? (Vec)(halves & ((halves & 0x7fff) >= kLeastBf16)) : weights;
}

template <int Format>
void pack_column(const char* from, int64_t inputs, int column, char* panel) {
  constexpr int kBytes = weight_bytes(Format), kPiece = lies_in_words(Format) ? 4 : kBytes;
  constexpr int kRun = sizeof(Vec);  // divides a group
  const int64_t size = inputs * kBytes;
  for (int64_t done = 0; done < size; done += kRun) {
    const int count = std::min<int64_t>(kRun, size - done);
    char run[kRun] = {}, *to = panel + step_place(Format, done / 4) - step_place(Format, 0);
    const auto place = [&](int i) __attribute__((always_inline)) {
      std::memcpy(to + weight_place(Format, column, i / kBytes), run + i, kPiece);
    };
    if (count == kRun) {
      store(run, recode<Format>(load(from + done)));
#pragma GCC unroll 64
      for (int i = 0; i < kRun; i += kPiece) place(i);
    } else {
      std::memcpy(run, from + done, count);
      store(run, recode<Format>(load(run)));
      for (int i = 0; i < count; i += kPiece) place(i);
    }
  }
}

// If gated, all gate rows come before all up rows. The matrix must be zeros.
inline void pack(Pool& pool, Unpacked weights, Matrix matrix) {
  const float* scales = reinterpret_cast<const float*>(weights.scales);
  const int panels = strip_count(matrix) * kStripPanels, groups = group_count(matrix);
  const int64_t inputs = matrix.inputs, source_rows = matrix.outputs * (matrix.gated ? 2 : 1);
  const int64_t row_bytes = inputs * weight_bytes(matrix.format);
  pool.run(matrix.count * panels, [&](int task) {
    const int panel = task % panels;
    char* to = panel_at(matrix, task);
    for (int column = 0; column < kPanelColumns; ++column) {
      const int output =
          matrix.gated ? panel * kLanes + column % kLanes : panel * kPanelColumns + column;
      if (output >= matrix.outputs) continue;
      const int64_t row = task / panels * source_rows + output +
                          (matrix.gated ? column / kLanes * matrix.outputs : 0);
      if (has_nibbles(matrix.format)) {
        pack_nibble_column(weights, row, matrix, column, to);
        continue;
      }
      const char* from = weights.values + row * row_bytes;
      with_format(matrix.format, [&](auto format) {
        pack_column<decltype(format)::value>(from, inputs, column, to);
      });
      for (int group = 0; has_scales(matrix.format) && group < groups; ++group) {
        const float scale =
            scales[row * groups + group] * (matrix.format == kFp8 ? kFp8Shrinkage : 1);
        std::memcpy(to + scale_place(column, group), &scale, sizeof scale);
      }
    }
  });
}
