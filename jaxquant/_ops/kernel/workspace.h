// The memory that a product works in.
#pragma once

#include <memory>
#include <mutex>
#include <utility>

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

// Memory for one call. The allocator may hand a large block back to the system, and faulting it in
// again can add a third to a product's time, so the process keeps one between calls.
class Workspace {
  static constexpr int64_t kLeastKept = 128 << 10, kMostKept = 32 << 20;

 public:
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
