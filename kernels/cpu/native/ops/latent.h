// Attention over one latent for each position, which all heads read as both key and value.
//
// The cache is [block][position][dimension], and is held once. So in the scores, vectors run
// across a row's heads. A task has one row, and reads no position past that row's own.

// Some heads of one row.
struct LatentTask {
  const uint16_t* pool;
  const int32_t* table;
  int latent_size, size;  // a position has its latent, and then its rotated key
  int begin, end;         // the positions that it sees
  int heads;
  const float *queries, *turned;  // its first head's part for the latents, and for the keys
  float* out;

  const uint16_t* at(int position) const {
    return pool +
           (int64_t{table[position / kBlockRows]} * kBlockRows + position % kBlockRows) * size;
  }
};

// `queries` is [dimension][head] and `scores` [position][head], from the start of a block.
template <int Vectors>
void score_latents(const LatentTask& task, const float* queries, float* keys, float* scores) {
  constexpr int kRows = std::min(kRegisters / 2 / Vectors, kBlockRows), kHeads = Vectors * kLanes;
  const float* x[kRows];
  for (int r = 0; r < kRows; ++r) x[r] = keys + r * task.size;
  for (int first = 0; first < task.end; first += kRows) {
    const uint16_t* halves = task.at(first);
    const uint16_t* next = task.at(std::min(first + kRows, task.end - 1));
    for (int i = 0; i < kRows * task.size; i += kLanes) store(keys + i, load_halves(halves + i));
    Vec sums[kRows][Vectors];
    for_tile<kRows, Vectors>([&](int r, int v) { sums[r][v] = Vec{}; });
    for (int64_t k = 0; k < task.size; ++k) {
      __builtin_prefetch(next + k * kRows);
      accumulate(sums, x, k, [&](int v) { return load(queries + k * kHeads + v * kLanes); });
    }
    for_tile<kRows, Vectors>(
        [&](int64_t r, int v) { store(scores + (first + r) * kHeads + v * kLanes, sums[r][v]); });
  }
}

// Turns the scores of one vector of heads, `pitch` apart, into masses, and returns their sums.
inline Vec exponentiate_heads(const LatentTask& task, float* scores, int64_t pitch, float scale) {
  Vec peak = splat(-kInfinity), total = {};
  for (int position = task.begin; position < task.end; ++position) {
    const Vec score = load(scores + position * pitch);
    peak = score > peak ? score : peak;
  }
  for (int position = task.begin; position < task.end; ++position) {
    const Vec mass = exp((load(scores + position * pitch) - peak) * scale);
    store(scores + position * pitch, mass);
    total += mass;
  }
  return total;
}

// To the outputs of `Rows` heads, adds each position of [begin, end), which lie in one block.
template <int Rows>
void weigh_latents(const LatentTask& task, const float* masses, int64_t pitch, int begin, int end,
                   float* out) {
  constexpr int kVectors = std::min(tile_vectors(Rows), 64 / kLanes);
  const int size = task.latent_size;
  const float* x[Rows];
  for (int r = 0; r < Rows; ++r) x[r] = masses + r;
  for (int first = 0; first < size; first += kVectors * kLanes) {
    int columns[kVectors];  // the last tile may repeat a vector, which changes nothing
    for (int v = 0; v < kVectors; ++v) columns[v] = std::min(first + v * kLanes, size - kLanes);
    Vec sums[Rows][kVectors];
    for_tile<Rows, kVectors>([&](int r, int v) { sums[r][v] = load(out + r * size + columns[v]); });
    const uint16_t* values = task.at(begin);
    for (int64_t k = begin; k < end; ++k, values += task.size)
      accumulate(sums, x, k * pitch, [&](int v) { return load_halves(values + columns[v]); });
    for_tile<Rows, kVectors>([&](int r, int v) { store(out + r * size + columns[v], sums[r][v]); });
  }
}

template <int Vectors>
void attend_latents(const LatentTask& task, float scale) {
  static thread_local Scratch<float> scratch;
  constexpr int kHeads = Vectors * kLanes, kTileHeads = kRegisters / 6;
  const int64_t size = task.size, latent = task.latent_size, rotated = size - latent;
  const int64_t positions = round_up(task.end, kBlockRows);
  float* const queries = scratch.at_least((size + positions) * kHeads + kBlockRows * size);
  float *const keys = queries + size * kHeads, *const masses = keys + kBlockRows * size;
  std::fill_n(queries, size * kHeads, 0.0f);
  for (int head = 0; head < task.heads; ++head)
    for (int k = 0; k < size; ++k)
      queries[k * kHeads + head] =
          k < latent ? task.queries[head * latent + k] : task.turned[head * rotated + k - latent];
  score_latents<Vectors>(task, queries, keys, masses);
  float totals[kHeads];
  for (int head = 0; head < kHeads; head += kLanes)
    store(totals + head, exponentiate_heads(task, masses + head, kHeads, scale));

  std::fill_n(task.out, task.heads * latent, 0.0f);
  for (int begin = task.begin, end; begin < task.end; begin = end) {
    end = std::min(task.end, round_up(begin + 1, kBlockRows));
    for (int head = 0; head < task.heads; head += kTileHeads)
      with_tile_rows<kTileHeads>(std::min(kTileHeads, task.heads - head), [&](auto count) {
        weigh_latents<decltype(count)::value>(task, masses + head, kHeads, begin, end,
                                              task.out + head * latent);
      });
  }
  for (int head = 0; head < task.heads; ++head)
    for (int i = 0; i < latent; ++i) task.out[head * latent + i] /= totals[head];
}

inline void latent_attention(Pool& pool, const float* queries, float* turned, float* latents,
                             int heads, const float* rotation, int rotated, PagedRows paged,
                             float scale, int first_seen, float* out) {
  const int size = paged.head_size, latent = size - rotated, rows = paged.span_starts[paged.spans];
  for_each_row(pool, rows, [&](int64_t row) {
    float* own = latents + row * size;
    const float* turn = rotation + row * rotated;
    for (int head = 0; head < heads; ++head)
      rotate(turned + (row * heads + head) * rotated, turn, rotated / 2);
    rotate(own + latent, turn, rotated / 2);
    const int position = paged.positions[row];
    uint16_t* to =
        paged.keys + (HeadCache{paged, span_of(paged, row), 0}.rows_before(position / kBlockRows) +
                      position % kBlockRows) *
                         size;
    for (int i = 0; i < size; i += kLanes) store_halves(to + i, load(own + i));
  });

  // Two vectors of heads share the widening of the keys; one leaves more tasks for the threads.
  const int wide_tasks = ceil_div(heads, 2 * kLanes);
  const bool is_wide = heads > kLanes && rows * wide_tasks >= kTasksForAThread * pool.threads();
  const int together = is_wide ? 2 * kLanes : kLanes, groups = ceil_div(heads, together);
  pool.run(rows * groups, [&](int index) {
    const int row = index / groups, head = index % groups * together;
    const int64_t first = int64_t{row} * heads + head;
    const LatentTask task{paged.keys,
                          paged.blocks + paged.table_starts[span_of(paged, row)],
                          latent,
                          size,
                          first_seen,
                          paged.positions[row] + 1,
                          std::min(together, heads - head),
                          queries + first * latent,
                          turned + first * rotated,
                          out + first * latent};
    task.heads > kLanes ? attend_latents<2>(task, scale) : attend_latents<1>(task, scale);
  });
}
