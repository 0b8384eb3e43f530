// Byte streams between the processes of one host, through memory that they all map.
//
// Each ordered pair of ranks has a ring with one writer and one reader. A message of any size
// passes through it in pieces, so the memory does not depend on the model or the batch.
#pragma once

#include <cstdint>
#include <vector>

namespace paceline {

class Mesh {
 public:
  using Sizes = std::vector<int64_t>;  // in bytes, one for each rank

  static int64_t memory_bytes(int ranks);

  // Takes over `descriptor`, a file of `memory_bytes` zeros. The process must close no other
  // descriptor of that file from now on, as that would drop the lock which shows it to be alive.
  Mesh(int descriptor, int rank, int ranks, double spin_seconds);
  Mesh(const Mesh&) = delete;
  ~Mesh();

  // Sends rank r the `sent[r]` bytes at `from + starts[r]`, and writes the `received[r]` bytes of
  // each rank in turn at `to`. Throws if a rank that it waits for has ended.
  void exchange(const char* from, const Sizes& starts, const Sizes& sent, char* to,
                const Sizes& received);

  // The ranks from `first` on each have `widths[r]` bytes of every row. Sends them ours, which lie
  // at `from`, and writes the whole rows at `to`. It throws as `exchange` does.
  void gather_columns(const char* from, int64_t rows, int first, const Sizes& widths, char* to);

 private:
  struct Member;
  struct Ring;
  struct Transfer;

  Member& member(int rank) const;
  Ring& ring(int writer, int reader) const;
  bool advance(Transfer& transfer);
  void carry_out(std::vector<Transfer>& transfers, int own);
  void wake(int rank);
  bool has_ended(int rank) const;
  template <class Advance>
  bool spin(Advance advance_any);
  template <class Advance>
  bool sleep(Advance advance_any);

  const int descriptor_, rank_, ranks_;
  const int64_t ring_bytes_;
  const double spin_seconds_;
  char* memory_;
  int waits_without_yielding_ = 0;
};

}  // namespace paceline
