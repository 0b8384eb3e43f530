// What a rank asks of the system's and the C library's memory.
#pragma once

#include <cerrno>
#include <system_error>
#include <vector>

#if defined(__GLIBC__)
#include <malloc.h>
#endif
#if defined(__linux__)
#include <linux/mempolicy.h>
#include <sys/syscall.h>
#include <unistd.h>
#endif

namespace paceline {

// Every layer frees and reallocates its activations. By default glibc hands large ones back to
// the system, and each page then faults again.
inline void keep_freed_memory() {
#if defined(__GLIBC__)
  mallopt(M_MMAP_THRESHOLD, 32 << 20);
  mallopt(M_TRIM_THRESHOLD, 128 << 20);
#endif
}

inline void return_freed_memory() {
#if defined(__GLIBC__)
  malloc_trim(0);
#endif
}

// From now on this thread, and those that it starts, take their pages from one NUMA node.
inline void bind_memory([[maybe_unused]] unsigned node) {
  errno = ENOSYS;
#if defined(__linux__)
  constexpr unsigned kBits = 8 * sizeof(long);
  std::vector<unsigned long> nodes(node / kBits + 1);
  nodes.back() = 1ul << node % kBits;
  if (syscall(SYS_set_mempolicy, MPOL_BIND, nodes.data(), nodes.size() * kBits + 1) == 0) return;
#endif
  throw std::system_error(errno, std::generic_category(), "set_mempolicy");
}

}  // namespace paceline
