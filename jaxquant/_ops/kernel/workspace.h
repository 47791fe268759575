// The memory that a product works in.
#pragma once

#include <memory>
#include <mutex>
#include <utility>

#ifdef __linux__
#include <sys/mman.h>
#endif

#include "kernel.h"

namespace jaxquant {

struct alignas(64) Line {
  char bytes[64];
};

// The calling thread's own kScratchBytes.
inline void* Scratch() {
  thread_local const std::unique_ptr<Line[]> memory(new Line[kScratchBytes / sizeof(Line)]);
  return memory.get();
}

// For a result that is about to be written whole. The allocator maps a large one anew on each call,
// and faulting that in by small pages can take longer than the product.
inline void AskForHugePages([[maybe_unused]] void* result, [[maybe_unused]] int64_t bytes) {
#ifdef MADV_HUGEPAGE
  constexpr uintptr_t kHugePage = 2 << 20;
  if (bytes < 32 << 20) return;
  const uintptr_t skipped = -reinterpret_cast<uintptr_t>(result) % kHugePage;
  // It is only advice, so a refusal does not matter.
  madvise(static_cast<char*>(result) + skipped, (bytes - skipped) / kHugePage * kHugePage,
          MADV_HUGEPAGE);
#endif
}

// Memory for one call. The allocator may hand a large block back to the system, and faulting it in
// again can add a third to a product's time, so the process keeps one between calls.
class Workspace {
 public:
  static constexpr int64_t kLeastKept = 128 << 10, kMostKept = 32 << 20;

  explicit Workspace(int64_t bytes) : kept_(kLeastKept <= bytes && bytes <= kMostKept) {
    if (kept_) SwapWithSpare();
    if (bytes_ < bytes) lines_.reset(new Line[(bytes + 63) / 64]), bytes_ = bytes;
  }
  ~Workspace() {
    if (kept_) SwapWithSpare();
  }

  void* get() const { return lines_.get(); }

 private:
  void SwapWithSpare() {
    static std::mutex mutex;
    static Line* lines;  // Never freed, since a call may outlast the process's destructors.
    static int64_t bytes;
    const std::lock_guard lock(mutex);
    lines_.reset(std::exchange(lines, lines_.release()));
    std::swap(bytes_, bytes);
  }

  const bool kept_;
  std::unique_ptr<Line[]> lines_;
  int64_t bytes_ = 0;
};

}  // namespace jaxquant
