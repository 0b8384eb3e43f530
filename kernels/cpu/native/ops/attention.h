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

// So many blocks of one head make a run, which stays in the L1 cache while the next is fetched.
constexpr int kRunBlocks = 4, kRunRows = kRunBlocks * kBlockRows;
constexpr int kTasksForAThread = 2;  // at least, if there are heads enough
constexpr int kMostScoreRows = 16;   // of one task; each is as long as the context
// A tile has more rows than in a matmul, as they share the widening of each key and value.
constexpr int kMaxQueries = kRegisters * 3 / 8;

// Queries that share a KV head, and the same queries of the next `heads - 1`. Neighbouring heads
// lie side by side in a block, so taking them in turn reads memory in long stretches.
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

// One head's blocks for a run, and those that are read after them.
struct RunBlocks {
  const uint16_t *own[kRunBlocks], *next[kRunBlocks];
};

// Calls body(run, head, blocks) for the runs from `begin` on, of the keys or else of the values.
// A run that passes `end` repeats its last block.
template <bool Keys, class Body>
PACELINE_INLINE void for_each_run(const QueryTile& tile, int begin, int end, Body body) {
  const PagedRows& paged = tile.cache.paged;
  const int64_t to_next_head = (Keys ? paged.head_size : paged.value_size) * kBlockRows;
  RunBlocks blocks;
  const auto find = [&](int run) {
    for (int b = 0; b < kRunBlocks; ++b) {
      const int position = std::min(run + b * kBlockRows, (end - 1) & -kBlockRows);
      blocks.next[b] = Keys ? tile.cache.keys(position) : tile.cache.values(position);
    }
  };
  find(begin);
  for (int run = begin; run < end; run += kRunRows)
    for (int head = 0; head < tile.heads; ++head) {
      for (int b = 0; b < kRunBlocks; ++b)
        blocks.own[b] = blocks.next[b], blocks.next[b] += to_next_head;
      if (head + 1 == tile.heads) find(run + kRunRows);
      body(run, head, blocks);
    }
}

using RunScores = float[kRunRows];  // one query's, or then its masses

// Scores a run's first `count` keys, or more. `queries` is [dimension / 16][query][16], so that
// one register addresses them all.
template <int Rows>
__attribute__((noinline)) void score_keys(const float* queries, int64_t size,
                                          const RunBlocks& blocks, int count, RunScores* scores) {
  constexpr int kVectors = std::min(tile_vectors(Rows), kRunRows / kLanes);
  for (int first = 0; first < count; first += kVectors * kLanes) {
    const uint16_t *keys[kVectors], *next[kVectors];
    for (int v = 0, at = first; v < kVectors; ++v, at += kLanes)
      keys[v] = blocks.own[at / kBlockRows] + at % kBlockRows,
      next[v] = blocks.next[at / kBlockRows];
    Vec sums[Rows][kVectors];
    for_tile<Rows, kVectors>([&](int r, int v) { sums[r][v] = Vec{}; });
    int64_t k = 0;
    do {
      const auto x = rows_from<Rows, 16>(queries + k * Rows);
#pragma GCC unroll 16
      for (int i = 0; i < 16; ++i) {
        for (int v = 0; i % 2 == 0 && v < kVectors; v += kBlockRows / kLanes)
          __builtin_prefetch(next[v] + (k + i) * kBlockRows);
        accumulate(sums, x.rows, i,
                   [&](int v) { return load_halves(keys[v] + (k + i) * kBlockRows); });
      }
    } while ((k += 16) < size);
    for_tile<Rows, kVectors>(
        [&](int r, int v) { store(scores[r] + first + v * kLanes, sums[r][v]); });
  }
}

// Which of a run's values are weighed, and where their sums lie.
struct ValueColumns {
  int64_t pitch, sums_pitch;  // from a position to the next, and from a query to the next
  int first, last;
};

// To each query's sums, adds the positions [begin, end) of a run in turn. Its mass for position k
// is masses[query * QueryPitch + k * PositionPitch].
template <int Rows, int QueryPitch, int PositionPitch>
__attribute__((noinline)) void weigh_values(const float* masses, const RunBlocks& blocks,
                                            ValueColumns of, int begin, int end, float* out) {
  constexpr int kVectors = std::min(tile_vectors(Rows), 64 / kLanes);
  for (int first = of.first; first < of.last; first += kVectors * kLanes) {
    // A tile that passes the last column repeats its last vector, which changes nothing.
    int64_t columns[kVectors];
    for (int v = 0; v < kVectors; ++v) columns[v] = std::min(first + v * kLanes, of.last - kLanes);
    Vec sums[Rows][kVectors];
    for_tile<Rows, kVectors>(
        [&](int r, int v) { sums[r][v] = load(out + r * of.sums_pitch + columns[v]); });
    uint64_t k = begin;
    do {
      const uint64_t b = k / kBlockRows, stop = std::min<uint64_t>(end, (b + 1) * kBlockRows);
      const uint16_t* values = blocks.own[b] + k % kBlockRows * of.pitch;
      const int64_t lead = blocks.next[b] - blocks.own[b] + first;
      do {
        for (int i = 0; i < kVectors * kLanes; i += 32) __builtin_prefetch(values + lead + i);
        accumulate(sums, rows_from<Rows, QueryPitch>(masses + k * PositionPitch).rows, 0,
                   [&](int v) { return load_halves(values + columns[v]); });
        values += of.pitch;
      } while (++k < stop);
    } while (k < uint64_t(end));
    for_tile<Rows, kVectors>(
        [&](int r, int v) { store(out + r * of.sums_pitch + columns[v], sums[r][v]); });
  }
}

// One query's softmax, which meets its scores a run at a time: all for the peak, and then again.
struct Softmax {
  Vec peaks;
  Partials partial;
  float peak;

  // The query sees only [begin, end) of the run. NaN is skipped.
  PACELINE_INLINE void find_peak(RunScores& scores, int begin, int end) {
    Ints lanes;
    for (int lane = 0; lane < kLanes; ++lane) lanes[lane] = lane;
    if (begin > 0 || end < kRunRows)
      for (int i = 0; i < kRunRows; i += kLanes)
        store(scores + i,
              (lanes + i >= begin) & (lanes + i < end) ? load(scores + i) : splat(-kInfinity));
    Vec best = peaks;
    for (int i = 0; i < kRunRows; i += kLanes)
      best = load(scores + i) > best ? load(scores + i) : best;
    peaks = best;
  }

  PACELINE_INLINE void exponentiate(RunScores& scores, int count, float scale) {
    const auto some = [&](auto vectors, float* at) PACELINE_ALWAYS {
      Vec masses[vectors()];
      for_tile<1, vectors()>(
          [&](int, int v) { masses[v] = (load(at + v * kLanes) - peak) * scale; });
      exp_each(masses);
      for_tile<1, vectors()>([&](int, int v) {
        store(at + v * kLanes, masses[v]), partial[v % (16 / kLanes)] += masses[v];
      });
    };
    int i = 0;
    for (; i + 4 * kLanes <= count; i += 4 * kLanes) some(Count<4>{}, scores + i);
    for (; i < count; i += 16) some(Count<16 / kLanes>{}, scores + i);
  }

  float total(const float* sink, float scale) const {
    const float own = sum_partials(partial);
    return sink ? own + exp(splat(*sink - peak * scale))[0] : own;
  }
};

template <int Rows>
void attend_tile(const QueryTile& tile, float scale) {
  static thread_local Scratch<float> scratch;
  const int64_t key_size = tile.cache.paged.head_size, size = tile.cache.paged.value_size;
  // Runs start with a block, so that a position's lane in a sum is always the same.
  const int begin = std::min(tile.firsts[0], tile.lengths[0] - 1) & -kBlockRows;
  const int end = tile.lengths[Rows - 1], count = tile.heads * Rows;
  float* const queries =
      scratch.at_least(count * (key_size + size + round_up(end - begin, kRunRows)));
  float* const sums = queries + count * key_size;
  RunScores* const all = reinterpret_cast<RunScores*>(sums + count * size);  // [run][head][query]
  Softmax softmaxes[kMostScoreRows];
  std::fill_n(softmaxes, count, Softmax{splat(-kInfinity)});
  for (int head = 0; head < tile.heads; ++head)
    for (int r = 0; r < Rows; ++r)
      for (int k = 0; k < key_size; k += 16)
        std::memcpy(queries + (head * key_size + k) * Rows + 16 * r,
                    tile.queries[r] + head * tile.query_floats + k, 16 * sizeof(float));
  for (int r = 0; r < Rows; ++r)
    for (int i = 0; i < size; i += 16) __builtin_prefetch(tile.out[r] + i, 0, 2);

  RunScores* scores = all;
  for_each_run<true>(tile, begin, end, [&](int run, int head, const RunBlocks& blocks) {
    score_keys<Rows>(queries + head * Rows * key_size, key_size, blocks,
                     std::min(end - run, kRunRows), scores);
    for (int r = 0; r < Rows; ++r)
      softmaxes[head * Rows + r].find_peak(*scores++, tile.firsts[r] - run, tile.lengths[r] - run);
  });
  for (int i = 0; i < count; ++i) softmaxes[i].peak = largest_lane(softmaxes[i].peaks);

  // Together they take the positions that all of them see, and each takes the rest alone.
  const int shared_end = tile.lengths[0], shared = std::min(tile.firsts[Rows - 1], shared_end);
  std::fill_n(sums, count * size, 0.0f);
  scores = all;
  for_each_run<false>(tile, begin, end, [&](int run, int head, const RunBlocks& blocks) {
    const auto weigh = [&](auto rows, int r, int from, int to) {
      from = std::max(from - run, 0), to = std::min(to - run, kRunRows);
      if (from < to)
        weigh_values<rows(), kRunRows, 1>(scores[r], blocks, {size, size, 0, int(size)}, from, to,
                                          sums + (head * Rows + r) * size);
    };
    for (int r = 0; r < Rows; ++r)
      softmaxes[head * Rows + r].exponentiate(scores[r], std::min(end - run, kRunRows), scale);
    for (int r = 0; run < shared && r < Rows; ++r) weigh(Count<1>{}, r, tile.firsts[r], shared);
    weigh(Count<Rows>{}, 0, shared, shared_end);
    for (int r = 0; run + kRunRows > shared_end && r < Rows; ++r)
      weigh(Count<1>{}, r, std::max(shared_end, tile.firsts[r]), tile.lengths[r]);
    scores += Rows;
  });

  for (int head = 0; head < tile.heads; ++head)
    for (int r = 0; r < Rows; ++r) {
      const float* sink = tile.sinks[r] ? tile.sinks[r] + head * tile.group : nullptr;
      const float total = softmaxes[head * Rows + r].total(sink, scale);
      for (int i = 0; i < size; i += kLanes)
        store(tile.out[r] + head * tile.out_floats + i,
              load(sums + (head * Rows + r) * size + i) / total);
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
  // Rows' windows differ at both ends, so there a tile takes whole rows, or even parts of one.
  const int whole = group > kMaxQueries ? ceil_div(group, ceil_div(group, kMaxQueries))
                                        : kMaxQueries - kMaxQueries % std::max(group, 1);
  const int queries = window ? whole : kMaxQueries;
  for (int span = 0; span < paged.spans; ++span) {
    const int begin = starts[span] * group, end = starts[span + 1] * group;
    // A span of several tiles comes back to a head's KV, which should then be in the cache.
    const int parts = ceil_div(kTasksForAThread * pool.threads(), paged.spans);
    const int most = end - begin > queries ? 1 : kMostScoreRows / std::max(end - begin, 1);
    const int together = std::min(ceil_div(kv_heads, parts), most);
    for (int head = 0; head < kv_heads; head += together)
      for (int first = begin; first < end; first += queries)
        tasks.push_back({span, head, std::min(together, kv_heads - head), first,
                         std::min(queries, end - first)});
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
