#include "pool.h"

#include <chrono>
#include <utility>

namespace paceline {
namespace {

// Long enough to bridge the Python between two kernels and between two steps.
constexpr std::chrono::microseconds kSpinTime{2000};

// Spins briefly, then offers the core to any other process that wants it.
void relax(uint64_t spins) { spins % 64 == 63 ? std::this_thread::yield() : hint_spinning(); }

}  // namespace

Pool::Pool(int threads) : shares_(threads) { start_helpers(); }

Pool::~Pool() { stop_helpers(); }

void Pool::start_helpers() {
  stopping_ = false;
  while (helpers_.size() + 1 < shares_.size())
    helpers_.emplace_back(&Pool::help, this, helpers_.size() + 1);
}

void Pool::stop_helpers() {
  {
    std::lock_guard<std::mutex> lock(mutex_);
    stopping_ = true;
    ++job_;
  }
  wake_.notify_all();
  for (std::thread& helper : helpers_) helper.join();
  helpers_.clear();
}

void Pool::run_erased(int tasks, const void* body, Call call) {
  if (tasks <= 1 || helpers_.empty()) {
    for (int task = 0; task < tasks; ++task) call(body, task);
    return;
  }
  const int64_t threads = shares_.size();
  for (int64_t thread = 0; thread < threads; ++thread) {
    shares_[thread].next.store(tasks * thread / threads, std::memory_order_relaxed);
    shares_[thread].end = tasks * (thread + 1) / threads;
  }
  body_ = body;
  call_ = call;
  open_ = true;
  ++job_;
  if (sleeping_ > 0) {
    std::lock_guard<std::mutex> lock(mutex_);
    wake_.notify_all();
  }
  drain(0);
  // A helper announces itself before it looks at open_, so none can slip in after this wait.
  open_ = false;
  for (int spins = 0; working_ > 0; ++spins) relax(spins);
}

// Runs this thread's share, then whatever is left of the others'.
void Pool::drain(int thread) {
  for (size_t offset = 0; offset < shares_.size(); ++offset) {
    Share& share = shares_[(thread + offset) % shares_.size()];
    for (int task; (task = share.next.fetch_add(1, std::memory_order_relaxed)) < share.end;)
      call_(body_, task);
  }
}

void Pool::submit(std::function<void()> call) {
  std::lock_guard<std::mutex> lock(mutex_);
  calls_.push_back(std::move(call));
  ++unfinished_;
  if (sleeping_ > 0) wake_.notify_all();
}

// If the first helper is making the calls, this thread takes its share of their jobs. If it has
// not come to them, as on a crowded machine, this thread makes them.
void Pool::finish() {
  for (uint64_t seen = 0, spins = 0; unfinished_ > 0; relax(spins++)) {
    make_calls();
    if (job_ != seen) seen = job_, join_job(1);
  }
  if (failure_) std::rethrow_exception(std::exchange(failure_, nullptr));
}

void Pool::make_calls() {
  if (calling_ || calling_.exchange(true)) return;
  for (; unfinished_ > 0; --unfinished_) {
    std::unique_lock<std::mutex> lock(mutex_);
    const std::function<void()> call = std::move(calls_.front());
    calls_.pop_front();
    lock.unlock();
    try {
      if (!failure_) call();
    } catch (...) {
      failure_ = std::current_exception();
    }
  }
  calling_ = false;
}

void Pool::join_job(int thread) {
  ++working_;
  if (open_) drain(thread);
  --working_;
}

void Pool::help(int thread) {
  for (uint64_t seen = 0;;) {
    await([&] { return job_ != seen || (thread == 1 && unfinished_ > 0 && !calling_); });
    if (thread == 1) make_calls();
    seen = job_;
    if (stopping_) return;
    join_job(thread);
  }
}

template <class Condition>
void Pool::await(Condition holds) {
  const auto give_up = std::chrono::steady_clock::now() + kSpinTime;
  for (int spins = 0; !holds(); ++spins) {
    relax(spins);
    if (spins % 64 == 0 && std::chrono::steady_clock::now() > give_up) {
      std::unique_lock<std::mutex> lock(mutex_);
      ++sleeping_;
      wake_.wait(lock, holds);
      --sleeping_;
    }
  }
}

}  // namespace paceline
