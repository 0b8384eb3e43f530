// Attention over one latent for each position, which all heads read as both key and value.
//
// The cache is [block][position][dimension], and is held once. So in the scores, vectors run
// across queries, which are numbered row by row. As in attention.h, a query's sums cover exactly
// the positions that it sees. A latent's size is a multiple of 16.

constexpr int kMostLatentQueries = 2 * kLanes;
constexpr int kStretchRows = 4 * kRunRows;  // the positions of a task, where threads share a tile

// Some consecutive queries of one span.
struct LatentTile {
  const uint16_t* pool;
  const int32_t* table;
  int latent_size, size;  // a position has its latent, and then its rotated key
  int count;
  const float *queries, *turned;  // its first query's part for the latents, and for the keys
  float* out;
  int begin;
  int32_t ends[kMostLatentQueries];  // of the positions that each sees; they never decrease

  const uint16_t* at(int position) const {
    return pool +
           (int64_t{table[position / kBlockRows]} * kBlockRows + position % kBlockRows) * size;
  }
};

// `queries` is [dimension][query] and `scores` [position][query].
template <int Vectors>
void score_latents(const LatentTile& tile, const float* queries, int begin, int end,
                   float* scores) {
  static thread_local Scratch<float> scratch;
  constexpr int kRows = kMaxQueries, kWidth = Vectors * kLanes;
  const int64_t size = tile.size;
  float* const keys = scratch.at_least(kRows * size);  // [dimension / 16][position][16]
  for (int first = begin; first < end; first += kRows) {
    for (int r = 0; r < kRows; ++r) {
      const uint16_t* halves = tile.at(std::min(first + r, end - 1));
      for (uint64_t k = 0; k < uint64_t(size); k += kLanes)
        store(keys + k / 16 * 16 * kRows + 16 * r + k % 16, load_halves(halves + k));
    }
    Vec sums[kRows][Vectors];
    for_tile<kRows, Vectors>([&](int r, int v) { sums[r][v] = Vec{}; });
    const uint16_t* next[kRows];
    for (int r = 0; r < kRows; ++r)
      next[r] = tile.at(std::min(first + kRows + r, tile.ends[tile.count - 1] - 1));
    int64_t k = 0;
    do {
      const auto x = rows_from<kRows, 16>(keys + k * kRows);
      const uint16_t* const* const fetched = next + k / 16 % 2 * (kRows / 2);
#pragma GCC unroll 16
      for (int i = 0; i < 16; ++i) {
        if (i % 2 == 0 && i < kRows) __builtin_prefetch(fetched[i / 2] + (k & -32));
        accumulate(sums, x.rows, i,
                   [&](int v) { return load(queries + (k + i) * kWidth + v * kLanes); });
      }
    } while ((k += 16) < size);
    for_tile<kRows, Vectors>([&](int64_t r, int v) {
      if (first + r < end) store(scores + (first + r) * kWidth + v * kLanes, sums[r][v]);
    });
  }
}

// Turns the scores of one vector of queries into masses, and returns their sums.
template <int Pitch>
Vec exponentiate_latents(int begin, int end, Ints ends, float scale, float* scores) {
  constexpr int kAtOnce = 4;  // The scores have room for as many more.
  Vec peak = splat(-kInfinity), total = {};
  for (int position = begin; position < end; ++position) {
    const Vec score = load(scores + int64_t{position} * Pitch);
    peak = (score > peak) & (position < ends) ? score : peak;
  }
  for (int position = begin; position < end; position += kAtOnce) {
    float* const at = scores + int64_t{position} * Pitch;
    Vec masses[kAtOnce];
    for_tile<1, kAtOnce>([&](int, int i) { masses[i] = (load(at + i * Pitch) - peak) * scale; });
    exp_each(masses);
    for_tile<1, kAtOnce>([&](int, int i) {
      store(at + i * Pitch, masses[i]), total += position + i < ends ? masses[i] : Vec{};
    });
  }
  return total;
}

// Sums some columns of the latents, each times a query's mass.
template <int Pitch>
void weigh_latents(const LatentTile& tile, const float* masses, int first_column, int last_column) {
  const ValueColumns columns{tile.size, tile.latent_size, first_column, last_column};
  const int end = tile.ends[tile.count - 1], last_block = (end - 1) & -kBlockRows;
  for (int query = 0; query < tile.count; ++query)
    std::fill_n(tile.out + query * tile.latent_size + first_column, last_column - first_column,
                0.0f);
  for (int run = tile.begin & -kBlockRows; run < end; run += kRunRows) {
    RunBlocks blocks;
    for (int b = 0, at = run; b < kRunBlocks; ++b, at += kBlockRows)
      blocks.own[b] = tile.at(std::min(at, last_block)),
      blocks.next[b] = tile.at(std::min(at + kRunRows, last_block));
    const auto weigh = [&](auto rows, int query, int from, int to) {
      from = std::max(from - run, 0), to = std::min(to - run, kRunRows);
      if (from < to)
        weigh_values<rows(), 1, Pitch>(masses + int64_t{run} * Pitch + query, blocks, columns, from,
                                       to, tile.out + query * tile.latent_size);
    };
    for_each_tile(tile.count, ceil_div(tile.count, kMaxQueries), [&](int first, int count) {
      const int shared = tile.ends[first];
      with_tile_rows<kMaxQueries>(count,
                                  [&](auto rows) { weigh(rows, first, tile.begin, shared); });
      for (int query = first; query < first + count; ++query)
        weigh(Count<1>{}, query, std::max(tile.begin, shared), tile.ends[query]);
    });
  }
}

// `share(tasks, body)` runs tasks, on so many `threads`.
template <int Vectors, class Share>
void attend_latents(const LatentTile& tile, float scale, int threads, Share share) {
  static thread_local Scratch<float> scratch;
  constexpr int kWidth = Vectors * kLanes;
  const int64_t size = tile.size, latent = tile.latent_size, rotated = size - latent;
  const int end = tile.ends[tile.count - 1];
  float* const queries = scratch.at_least((size + end + kBlockRows) * kWidth);
  float* const masses = queries + size * kWidth;
  std::fill_n(queries, size * kWidth, 0.0f);
  for (int query = 0; query < tile.count; ++query) {
    for (int k = 0; k < latent; ++k) queries[k * kWidth + query] = tile.queries[query * latent + k];
    for (int k = 0; k < rotated; ++k)
      queries[(latent + k) * kWidth + query] = tile.turned[query * rotated + k];
  }
  const int stretch = threads > 1 ? round_up(kStretchRows, kMaxQueries) : end;
  share(ceil_div(end, stretch), [&](int task) {
    score_latents<Vectors>(tile, queries, task * stretch, std::min((task + 1) * stretch, end),
                           masses);
  });
  float totals[kWidth];
  for (int query = 0; query < kWidth; query += kLanes)
    store(totals + query,
          exponentiate_latents<kWidth>(tile.begin, end, (Ints)load(tile.ends + query), scale,
                                       masses + query));
  const int columns = round_up(ceil_div(latent, threads), 32);
  share(ceil_div(latent, columns), [&](int task) {
    const int first = task * columns, last = std::min<int>(first + columns, latent);
    weigh_latents<kWidth>(tile, masses, first, last);
    for (int query = 0; query < tile.count; ++query)
      for (int i = first; i < last; ++i) tile.out[query * latent + i] /= totals[query];
  });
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

  std::vector<LatentTile> tiles;
  for (int span = 0; span < paged.spans; ++span) {
    const int64_t end = int64_t{paged.span_starts[span + 1]} * heads;
    for (int64_t first = int64_t{paged.span_starts[span]} * heads; first < end;
         first += kMostLatentQueries) {
      const int count = std::min<int64_t>(kMostLatentQueries, end - first);
      tiles.push_back({paged.keys, paged.blocks + paged.table_starts[span], latent, size, count,
                       queries + first * latent, turned + first * rotated, out + first * latent,
                       first_seen});
      for (int query = 0; query < count; ++query)
        tiles.back().ends[query] = paged.positions[(first + query) / heads] + 1;
    }
  }
  const auto attend = [&](const LatentTile& tile, int threads, auto share) {
    tile.count > kLanes ? attend_latents<2>(tile, scale, threads, share)
                        : attend_latents<1>(tile, scale, threads, share);
  };
  // Too few tiles would leave threads idle, so then they all share each one.
  if (int(tiles.size()) < pool.threads())
    for (const LatentTile& tile : tiles)
      attend(tile, pool.threads(), [&](int tasks, auto body) { pool.run(tasks, body); });
  else
    pool.run(tiles.size(),
             [&](int task) { attend(tiles[task], 1, [](int, auto body) { body(0); }); });
}
