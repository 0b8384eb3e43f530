// Causal attention over a paged fp16 cache.
//
// A query reads every key from the cache, its own included, and its sums cover exactly the
// positions that it sees, in order. Later positions may hold NaN from a block's last user:
// their scores are overwritten, never multiplied by zero. Blocks behind a window are not read.

inline int span_of(const PagedRows& paged, int row) {
  const int32_t* starts = paged.span_starts;
  return std::upper_bound(starts, starts + paged.spans + 1, row) - starts - 1;
}

// One KV head of one sequence.
struct HeadCache {
  const PagedRows& paged;
  int span;
  int head;

  int64_t rows_before(int block) const {
    const int64_t id = paged.blocks[paged.table_starts[span] + block];
    return (id * paged.kv_heads + head) * kBlockRows;
  }
  uint16_t* keys(int position) const {
    return paged.keys + rows_before(position / kBlockRows) * paged.head_size +
           position % kBlockRows;
  }
  uint16_t* values(int position) const {
    return paged.values +
           (rows_before(position / kBlockRows) + position % kBlockRows) * paged.value_size;
  }
};

inline void store_key_and_value(const HeadCache& cache, int position, const float* key,
                                const float* value) {
  uint16_t *keys = cache.keys(position), *values = cache.values(position);
  for (int i = 0; i < cache.paged.head_size; i += kLanes) {
    uint16_t halves[kLanes];
    store_halves(halves, load(key + i));
    for (int lane = 0; lane < kLanes; ++lane) keys[(i + lane) * kBlockRows] = halves[lane];
  }
  for (int i = 0; i < cache.paged.value_size; i += kLanes)
    store_halves(values + i, load(value + i));
}

// So many blocks of one head stay in the L1 cache, while as many more are fetched.
constexpr int kBlocksAtOnce = 4;
constexpr int kTasksForAThread = 2;  // at least, if there are heads enough
constexpr int kMostScoreRows = 16;   // of one task; each is as long as the context
// A tile has more rows than in a matmul, as they share the widening of each key and value.
constexpr int kMaxQueries = kRegisters * 3 / 8;

// Queries that share a KV head, and the same queries of the next `heads - 1`. Neighbouring heads
// lie side by side in a block, so taking them in turn reads memory in long runs.
struct QueryTile {
  HeadCache cache;
  int heads;
  int64_t query_floats, out_floats;  // from a KV head's queries, and outputs, to the next one's
  const float* queries[kMaxQueries];
  float* out[kMaxQueries];
  const float* sinks[kMaxQueries];  // or null
  int group;                        // from a KV head's sinks to the next one's
  // Query r sees [firsts[r], lengths[r]), and neither bound decreases.
  int firsts[kMaxQueries], lengths[kMaxQueries];
};

// Each query's row of scores, and then of masses, by position. A row is held from `first` on.
struct Masses {
  float* data;
  int64_t stride, rows;
  int first;  // at the start of a block, so that a position's lane in a sum is always the same

  float* of(int head, int row) const { return data + (head * rows + row) * stride - first; }
};

// Entries past the longest query's length are arbitrary.
template <int Rows>
void score_keys(const QueryTile& tile, const Masses& scores) {
  constexpr int kVectors = std::min(tile_vectors(Rows), kBlocksAtOnce * kBlockRows / kLanes);
  const int length = tile.lengths[Rows - 1], last = (length - 1) / kLanes * kLanes;
  const int64_t size = tile.cache.paged.head_size, piece = size * kBlockRows;
  const uint16_t *keys[kVectors], *next[kVectors];
  for (int v = 0; v < kVectors; ++v)
    next[v] = tile.cache.keys(std::min(scores.first + v * kLanes, last));
  for (int first = scores.first; first < length; first += kVectors * kLanes)
    for (int head = 0; head < tile.heads; ++head) {
      for (int v = 0; v < kVectors; ++v) {
        keys[v] = next[v];
        next[v] = head + 1 < tile.heads
                      ? keys[v] + piece
                      : tile.cache.keys(std::min(first + (kVectors + v) * kLanes, last));
      }
      const float* x[Rows];
      for (int r = 0; r < Rows; ++r) x[r] = tile.queries[r] + head * tile.query_floats;
      Vec sums[Rows][kVectors];
      for_tile<Rows, kVectors>([&](int r, int v) { sums[r][v] = Vec{}; });
      for (int64_t line = 0; line < size; line += 2) {
        for (int v = 0; v < kVectors; v += kBlockRows / kLanes)
          __builtin_prefetch(next[v] + line * kBlockRows);
#pragma GCC unroll 2
        for (int64_t k = line; k < line + 2; ++k)
          accumulate(sums, x, k, [&](int v) { return load_halves(keys[v] + k * kBlockRows); });
      }
      for_tile<Rows, kVectors>(
          [&](int r, int v) { store(scores.of(head, r) + first + v * kLanes, sums[r][v]); });
    }
}

// To the outputs of the rows from `row` on, adds each position of [begin, end) in turn.
template <int Rows>
void weigh_values(const QueryTile& tile, const Masses& masses, int row, int begin, int end) {
  constexpr int kVectors = std::min(tile_vectors(Rows), 64 / kLanes);
  constexpr int kRun = kBlocksAtOnce * kBlockRows;
  const int64_t size = tile.cache.paged.value_size, piece = size * kBlockRows;
  const uint16_t *blocks[kBlocksAtOnce], *next[kBlocksAtOnce];
  const auto find_blocks = [&](int run) {
    for (int b = 0; b < kBlocksAtOnce; ++b)
      next[b] = tile.cache.values(std::min(run + b * kBlockRows, (end - 1) & -kBlockRows));
  };
  if (begin >= end) return;
  find_blocks(begin & -kBlockRows);
  for (int run = begin & -kBlockRows; run < end; run += kRun)
    for (int head = 0; head < tile.heads; ++head) {
      for (int b = 0; b < kBlocksAtOnce; ++b) blocks[b] = next[b], next[b] += piece;
      if (head + 1 == tile.heads) find_blocks(run + kRun);
      const float* x[Rows];
      for (int r = 0; r < Rows; ++r) x[r] = masses.of(head, row + r);
      const auto out = [&](int r) { return tile.out[row + r] + head * tile.out_floats; };
      for (int first = 0; first < size; first += kVectors * kLanes) {
        // A head narrower than the tile repeats its last vector, which changes nothing.
        int columns[kVectors];
        for (int v = 0; v < kVectors; ++v)
          columns[v] = std::min<int>(first + v * kLanes, size - kLanes);
        Vec sums[Rows][kVectors];
        for_tile<Rows, kVectors>([&](int r, int v) { sums[r][v] = load(out(r) + columns[v]); });
        for (int b = 0; b < kBlocksAtOnce; ++b) {
          const int start = run + b * kBlockRows, to = std::min(end, start + kBlockRows);
          const int64_t from = std::max(begin, start), lead = next[b] - blocks[b];
          const uint16_t* values = blocks[b] + (from - start) * size;
          for (int64_t k = from; k < to; ++k, values += size) {
            for (int v = 0; v < kVectors; v += 32 / kLanes)
              __builtin_prefetch(values + lead + columns[v]);
            accumulate(sums, x, k, [&](int v) { return load_halves(values + columns[v]); });
          }
        }
        for_tile<Rows, kVectors>([&](int r, int v) { store(out(r) + columns[v], sums[r][v]); });
      }
    }
}

// Turns a query's scores into masses, and returns their sum with its sink's.
inline float weigh_scores(float* scores, int held, int first, int end, float scale,
                          const float* sink) {
  std::fill(scores + held, scores + first, -kInfinity);
  const float peak = sink ? largest(scores + held, end - held) : 0;
  const float total = exponentiate(scores + held, end - held, scale);
  return sink ? total + exp(splat(*sink - peak * scale))[0] : total;
}

template <int Rows>
void attend_tile(const QueryTile& tile, float scale) {
  static thread_local Scratch<float> scratch;
  const int size = tile.cache.paged.value_size, count = tile.heads * Rows;
  const int held = std::min(tile.firsts[0], tile.lengths[0] - 1) & -kBlockRows;
  const int64_t stride = round_up(tile.lengths[Rows - 1] - held, 8 * kLanes) + 16;
  const Masses masses{scratch.at_least(count * (stride + 1)), stride, Rows, held};
  float* totals = masses.data + count * stride;
  score_keys<Rows>(tile, masses);
  for (int head = 0; head < tile.heads; ++head)
    for (int r = 0; r < Rows; ++r) {
      const float* sink = tile.sinks[r] ? tile.sinks[r] + head * tile.group : nullptr;
      totals[head * Rows + r] =
          weigh_scores(masses.of(head, r), held, tile.firsts[r], tile.lengths[r], scale, sink);
      std::fill_n(tile.out[r] + head * tile.out_floats, size, 0.0f);
    }
  // Together they take the positions that all of them see, and each takes the rest alone.
  const int shared_end = tile.lengths[0], shared = std::min(tile.firsts[Rows - 1], shared_end);
  for (int r = 0; r < Rows; ++r) weigh_values<1>(tile, masses, r, tile.firsts[r], shared);
  weigh_values<Rows>(tile, masses, 0, shared, shared_end);
  for (int r = 0; r < Rows; ++r) {
    weigh_values<1>(tile, masses, r, std::max(shared_end, tile.firsts[r]), tile.lengths[r]);
    for (int head = 0; head < tile.heads; ++head) {
      float *out = tile.out[r] + head * tile.out_floats, total = totals[head * Rows + r];
      for (int i = 0; i < size; ++i) out[i] /= total;
    }
  }
}

inline void attention(Pool& pool, float* qkv, int heads, const float* rotation, int rotated,
                      PagedRows paged, float scale, int first_seen, int window, bool whole_span,
                      const float* sinks, float* out) {
  const int size = paged.head_size, kv_heads = paged.kv_heads, group = heads / kv_heads;
  const int value_size = paged.value_size, first_value = (heads + kv_heads) * size;
  const int64_t row_size = first_value + kv_heads * value_size;
  const int32_t* starts = paged.span_starts;

  for_each_row(pool, starts[paged.spans], [&](int64_t row) {
    const int span = span_of(paged, row);
    float* at = qkv + row * row_size;
    for (int head = 0; head < heads + kv_heads; ++head)
      rotate(at + head * size, rotation + row * rotated, rotated / 2);
    for (int head = 0; head < kv_heads; ++head)
      store_key_and_value({paged, span, head}, paged.positions[row], at + (heads + head) * size,
                          at + first_value + head * value_size);
  });

  // A KV head's queries are numbered row by row, `group` to a row.
  struct Task {
    int span, first_head, heads, first_query, queries;
  };
  std::vector<Task> tasks;
  for (int span = 0; span < paged.spans; ++span) {
    const int begin = starts[span] * group, end = starts[span + 1] * group;
    // A span of several tiles comes back to a head's KV, which should then be in the cache.
    const int parts = ceil_div(kTasksForAThread * pool.threads(), paged.spans);
    const int most = end - begin > kMaxQueries ? 1 : kMostScoreRows / std::max(end - begin, 1);
    const int together = std::min(ceil_div(kv_heads, parts), most);
    for (int head = 0; head < kv_heads; head += together)
      for (int first = begin; first < end; first += kMaxQueries)
        tasks.push_back({span, head, std::min(together, kv_heads - head), first,
                         std::min(kMaxQueries, end - first)});
  }

  pool.run(tasks.size(), [&](int index) {
    const Task& task = tasks[index];
    QueryTile tile{
        {paged, task.span, task.first_head}, task.heads, group * size, group * value_size};
    tile.group = group;
    for (int i = 0; i < task.queries; ++i) {
      const int64_t row = (task.first_query + i) / group;
      const int head = task.first_head * group + (task.first_query + i) % group;
      tile.queries[i] = qkv + row * row_size + head * size;
      tile.out[i] = out + (row * heads + head) * value_size;
      tile.sinks[i] = sinks ? sinks + head : nullptr;
      tile.firsts[i] = std::max(first_seen, window ? paged.positions[row] + 1 - window : 0);
      tile.lengths[i] = paged.positions[whole_span ? starts[task.span + 1] - 1 : row] + 1;
    }
    with_tile_rows<kMaxQueries>(
        task.queries, [&](auto count) { attend_tile<decltype(count)::value>(tile, scale); });
  });
}
