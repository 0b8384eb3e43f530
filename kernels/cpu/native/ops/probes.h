// Measures the two limits that benchmarks compare against: memory reads and multiply-adds.

// Reads `count` floats, a multiple of 2^16, as four streams for each thread.
inline float probe_read(Pool& pool, const float* data, int64_t count) {
  constexpr int kChunk = 1 << 16, kStreams = 4, kStream = kChunk / kStreams;
  std::vector<float> results(count / kChunk);
  pool.run(results.size(), [&](int64_t task) {
    Vec sums[kStreams] = {};
    for (const float *at = data + task * kChunk, *end = at + kStream; at < end; at += kLanes)
      for_tile<1, kStreams>([&](int, int stream) { sums[stream] += load(at + stream * kStream); });
    results[task] = (sums[0] + sums[1] + sums[2] + sums[3])[0];
  });
  return largest(results.data(), results.size());
}

constexpr int kAccumulators = 2 * kMaxTileRows;

template <class Product>
void run_chains(Pool& pool, int tasks, int rounds) {
  using Sum = typename Product::Sum;
  pool.run(tasks, [&](int task) {
    Sum sums[kAccumulators], factor = (Sum)splat(1.0f / (task + 2));
    for_tile<kMaxTileRows, 2>([&](int r, int v) { sums[2 * r + v] = (Sum)splat(2 * r + v); });
    for (int round = 0; round < rounds; ++round)
      for_tile<kMaxTileRows, 2>([&](int r, int v) {
        Sum& sum = sums[2 * r + v];
        // Products of constant integers would be lifted out of the loop.
        sum = Product::add(factor, std::is_same_v<Sum, Ints> ? sum : factor, sum);
      });
    Sum total = {};
    for_tile<kMaxTileRows, 2>([&](int r, int v) { total += sums[2 * r + v]; });
    volatile float kept = total[0];
    (void)kept;
  });
}

// Runs independent chains of a layout's product in registers, and returns the operations.
template <class Has>
double probe_multiply(Pool& pool, int tasks, int layout_number) {
  constexpr int kRounds = 1 << 20;
  double each = 0;
  Layouts::with(layout_number, [&](auto layout) {
    using Product = typename decltype(layout)::template Product<Has>;
    if constexpr (kHasBlocks<Product>) {
      pool.run(tasks, [&](int) { Product::probe(kRounds); });
      each = Product::kProbeProducts;
    } else {
      run_chains<Product>(pool, tasks, kRounds);
      each = kLanes * kAccumulators * Product::kInputsPerAdd;
    }
  });
  return 2 * each * kRounds * tasks;
}
