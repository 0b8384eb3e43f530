// Memory that a thread reuses from call to call. It grows to the largest step and stays there.
#pragma once

#include <sys/mman.h>

#include <cstddef>
#include <new>

namespace paceline {

// Aligned, so that no vector straddles two cache lines. On huge pages if it is large, as a tile's
// rows lie a page or more apart.
template <class T>
class Scratch {
 public:
  Scratch() = default;
  Scratch(const Scratch&) = delete;
  ~Scratch() { release(); }

  // What it held may be lost.
  T* at_least(size_t count) {
    if (const size_t bytes = count * sizeof(T); bytes > bytes_) {
      release();
      const size_t room = bytes + bytes / 2;  // untouched pages cost nothing
      void* data = mmap(nullptr, room, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
      if (data == MAP_FAILED) throw std::bad_alloc();
#if defined(MADV_HUGEPAGE)
      madvise(data, room, MADV_HUGEPAGE);
#endif
      data_ = static_cast<T*>(data), bytes_ = room;
    }
    return data_;
  }

 private:
  void release() {
    if (bytes_) munmap(data_, bytes_);
    bytes_ = 0;
  }

  T* data_ = nullptr;
  size_t bytes_ = 0;
};

}  // namespace paceline
