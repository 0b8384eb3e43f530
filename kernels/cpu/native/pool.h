// A fork-join thread pool for kernels that last microseconds.
//
// Invariants: every task runs exactly once, and no result depends on which thread ran it.
// A helper that the operating system has descheduled between jobs delays nobody.
#pragma once

#include <atomic>
#include <condition_variable>
#include <cstdint>
#include <deque>
#include <exception>
#include <functional>
#include <mutex>
#include <thread>
#include <vector>

namespace paceline {

// Tells the processor that this thread is spinning.
inline void hint_spinning() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  asm volatile("yield");
#endif
}

class Pool {
 public:
  // `threads` counts the caller. Helpers inherit its CPU affinity.
  explicit Pool(int threads);
  ~Pool();

  // A fork has none of its parent's threads, so the parent stops them and the child starts them.
  void stop_helpers();
  void start_helpers();

  // Calls body(task) for every task in [0, tasks). A thread takes consecutive tasks where it
  // can, so a task may prefetch for the next one.
  template <class Body>
  void run(int tasks, const Body& body) {
    run_erased(tasks, &body,
               [](const void* erased, int task) { (*static_cast<const Body*>(erased))(task); });
  }

  int threads() const { return shares_.size(); }
  bool has_helpers() const { return !helpers_.empty(); }

  // Returns at once. The first helper makes the calls in order, and they may use `run`; the caller
  // may not until it has called `finish`.
  void submit(std::function<void()> call);

  // Works as a helper until every submitted call has ended. If one threw, those after it were
  // skipped, and this throws.
  void finish();

 private:
  using Call = void (*)(const void*, int);
  struct alignas(64) Share {
    std::atomic<int> next{0};
    int end = 0;
  };

  void run_erased(int tasks, const void* body, Call call);
  void drain(int thread);
  void help(int thread);
  void join_job(int thread);
  void make_calls();
  template <class Condition>
  void await(Condition holds);

  std::vector<Share> shares_;
  std::vector<std::thread> helpers_;
  const void* body_ = nullptr;
  Call call_ = nullptr;
  alignas(64) std::atomic<uint64_t> job_{0};
  std::atomic<bool> open_{false};
  std::atomic<bool> stopping_{false};
  alignas(64) std::atomic<int> working_{0};
  std::atomic<int> sleeping_{0};
  std::atomic<int> unfinished_{0};  // submitted calls
  std::atomic<bool> calling_{false};
  std::deque<std::function<void()>> calls_;
  std::exception_ptr failure_;
  std::mutex mutex_;
  std::condition_variable wake_;
};

}  // namespace paceline
