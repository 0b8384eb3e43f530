#include "mesh.h"

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#if defined(__linux__)
#include <linux/futex.h>
#include <sys/syscall.h>
#endif

#include <algorithm>
#include <atomic>
#include <chrono>
#include <cstring>
#include <numeric>
#include <stdexcept>
#include <string>
#include <system_error>
#include <thread>

#include "pool.h"

namespace paceline {

struct alignas(64) Mesh::Member {
  std::atomic<uint32_t> bell, asleep, joined;
};

// Its bytes follow it. The counts only grow.
struct Mesh::Ring {
  alignas(128) std::atomic<uint64_t> written;
  alignas(128) std::atomic<uint64_t> read;

  char* bytes() { return reinterpret_cast<char*>(this + 1); }
};

// What is left to do with one rank. Its bytes land in rows of `width`, with `gap` between them.
struct Mesh::Transfer {
  int peer;
  const char* from;
  int64_t unsent;
  char* to;
  int64_t unreceived;
  int64_t width, gap, column = 0;

  void receive(const char* bytes, int64_t count) {
    unreceived -= count;
    for (int64_t run; count; bytes += run, count -= run) {
      run = std::min(count, width - column);
      std::memcpy(to, bytes, run);
      to += run, column += run;
      if (column == width) to += gap, column = 0;
    }
  }
};

namespace {

using Clock = std::chrono::steady_clock;
using Seconds = std::chrono::duration<double>;

constexpr int64_t kPage = 4096;
constexpr int64_t kAllRingsBytes = 32 << 20, kLargestRing = 1 << 20;
constexpr int64_t kPieceBytes = 64 << 10;  // the reader copies one while the writer fills the next
constexpr long kSleepNanoseconds = 100'000'000;  // between looks at who is alive
// A yield that lasts so long went to a process that wants the core for whole time slices. A rank
// that sleeps is woken ahead of such a process, and one that yields is not.
constexpr Seconds kLongYield{0.001};
constexpr int kWaitsWithoutYielding = 64;

int64_t ring_bytes(int ranks) {
  return std::clamp(kAllRingsBytes / ranks / ranks / kPage * kPage, kPage, kLargestRing);
}

int64_t members_bytes(int ranks) { return (64 * ranks + kPage - 1) / kPage * kPage; }

// Each rank locks the byte of its number. The system frees it however the process ends.
struct flock lock_of(int rank) {
  struct flock lock = {};
  lock.l_type = F_WRLCK, lock.l_whence = SEEK_SET, lock.l_start = rank, lock.l_len = 1;
  return lock;
}

void require(bool succeeded, const char* action) {
  if (!succeeded) throw std::system_error(errno, std::generic_category(), action);
}

#if defined(__linux__)
void wait_for(std::atomic<uint32_t>& bell, uint32_t seen) {
  const timespec limit = {0, kSleepNanoseconds};
  syscall(SYS_futex, &bell, FUTEX_WAIT, seen, &limit, nullptr, 0);
}
void sound(std::atomic<uint32_t>& bell) {
  syscall(SYS_futex, &bell, FUTEX_WAKE, 1, nullptr, nullptr, 0);
}
#else
void wait_for(std::atomic<uint32_t>&, uint32_t) { throw std::logic_error("a mesh needs Linux"); }
void sound(std::atomic<uint32_t>&) {}
#endif

}  // namespace

int64_t Mesh::memory_bytes(int ranks) {
  return members_bytes(ranks) + int64_t{ranks} * ranks * (sizeof(Ring) + ring_bytes(ranks));
}

Mesh::Mesh(int descriptor, int rank, int ranks, double spin_seconds)
    : descriptor_(descriptor),
      rank_(rank),
      ranks_(ranks),
      ring_bytes_(ring_bytes(ranks)),
      spin_seconds_(spin_seconds) {
  struct flock lock = lock_of(rank);
  require(fcntl(descriptor, F_SETLK, &lock) == 0, "cannot lock the ranks' shared memory");
  void* at = mmap(nullptr, memory_bytes(ranks), PROT_READ | PROT_WRITE, MAP_SHARED, descriptor, 0);
  require(at != MAP_FAILED, "cannot map the ranks' shared memory");
  memory_ = static_cast<char*>(at);
  member(rank).joined = 1;
}

Mesh::~Mesh() {
  munmap(memory_, memory_bytes(ranks_));
  close(descriptor_);
}

Mesh::Member& Mesh::member(int rank) const { return reinterpret_cast<Member*>(memory_)[rank]; }

Mesh::Ring& Mesh::ring(int writer, int reader) const {
  const int64_t offset = (int64_t{reader} * ranks_ + writer) * (sizeof(Ring) + ring_bytes_);
  return *reinterpret_cast<Ring*>(memory_ + members_bytes(ranks_) + offset);
}

// Moves at most one piece each way, and says whether it moved any.
bool Mesh::advance(Transfer& transfer) {
  const auto piece = [&](uint64_t count, int64_t wanted, int64_t available) {
    return std::min({wanted, available, kPieceBytes, ring_bytes_ - int64_t(count % ring_bytes_)});
  };
  int64_t pushed = 0, pulled = 0;
  if (transfer.unsent) {
    Ring& out = ring(rank_, transfer.peer);
    const uint64_t written = out.written;
    if ((pushed = piece(written, transfer.unsent, ring_bytes_ - (written - out.read)))) {
      std::memcpy(out.bytes() + written % ring_bytes_, transfer.from, pushed);
      out.written = written + pushed;
      transfer.from += pushed, transfer.unsent -= pushed;
    }
  }
  if (transfer.unreceived) {
    Ring& in = ring(transfer.peer, rank_);
    const uint64_t read = in.read;
    if ((pulled = piece(read, transfer.unreceived, in.written - read))) {
      transfer.receive(in.bytes() + read % ring_bytes_, pulled);
      in.read = read + pulled;
    }
  }
  if (pushed || pulled) wake(transfer.peer);
  return pushed || pulled;
}

void Mesh::wake(int rank) {
  Member& other = member(rank);
  if (other.asleep && other.asleep.exchange(0)) ++other.bell, sound(other.bell);
}

bool Mesh::has_ended(int rank) const {
  struct flock lock = lock_of(rank);
  return member(rank).joined && fcntl(descriptor_, F_GETLK, &lock) == 0 && lock.l_type == F_UNLCK;
}

template <class Advance>
bool Mesh::spin(Advance advance_any) {
  const bool may_yield = waits_without_yielding_ == 0;
  waits_without_yielding_ -= !may_yield;
  for (const auto began = Clock::now();;) {
    for (int spins = 0; spins < 64; ++spins, hint_spinning())
      if (advance_any()) return true;
    const auto now = Clock::now();
    if (!may_yield || now - began > Seconds(spin_seconds_)) return false;
    std::this_thread::yield();
    if (Clock::now() - now > kLongYield) waits_without_yielding_ = kWaitsWithoutYielding;
  }
}

// It says that it sleeps before its last look, so a rank that moves bytes after that will ring.
template <class Advance>
bool Mesh::sleep(Advance advance_any) {
  Member& self = member(rank_);
  const uint32_t seen = self.bell;
  self.asleep = 1;
  const bool advanced = advance_any();
  if (!advanced) wait_for(self.bell, seen);
  self.asleep = 0;
  return advanced || advance_any();
}

void Mesh::exchange(const char* from, const Sizes& starts, const Sizes& sent, char* to,
                    const Sizes& received) {
  std::vector<Transfer> transfers;
  for (int peer = 0; peer < ranks_; to += received[peer++])
    transfers.push_back(
        {peer, from + starts[peer], sent[peer], to, received[peer], received[peer], 0});
  carry_out(transfers, rank_);
}

void Mesh::gather_columns(const char* from, int64_t rows, int first, const Sizes& widths,
                          char* to) {
  const int64_t whole = std::accumulate(widths.begin(), widths.end(), int64_t{0});
  const int64_t sent = rows * widths[rank_ - first];
  std::vector<Transfer> transfers;
  int peer = first;
  for (const int64_t width : widths) {
    transfers.push_back({peer++, from, sent, to, rows * width, width, whole - width});
    to += width;
  }
  carry_out(transfers, rank_ - first);
}

// The transfer at `own` is this rank's with itself, and is a plain copy.
void Mesh::carry_out(std::vector<Transfer>& transfers, int own) {
  Transfer copy = transfers[own];
  transfers.erase(transfers.begin() + own);
  const auto advance_any = [&] {
    bool advanced = false;
    for (Transfer& transfer : transfers) advanced |= advance(transfer);
    return advanced;
  };
  const auto is_open = [](const Transfer& each) { return each.unsent || each.unreceived; };
  advance_any();  // first, as the others may be waiting
  copy.receive(copy.from, copy.unsent);
  while (std::any_of(transfers.begin(), transfers.end(), is_open)) {
    if (advance_any() || spin(advance_any)) continue;
    while (!sleep(advance_any)) {
      const auto is_lost = [&](Transfer& each) { return is_open(each) && has_ended(each.peer); };
      const auto lost = std::find_if(transfers.begin(), transfers.end(), is_lost);
      if (lost == transfers.end()) continue;
      if (advance_any()) break;  // what it wrote before it ended still counts
      throw std::runtime_error("rank " + std::to_string(lost->peer) + " has ended");
    }
  }
}

}  // namespace paceline
