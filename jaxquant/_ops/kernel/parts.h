// Adds up a product that was cut along k.
#pragma once

#include <atomic>
#include <cstdint>
#include <cstring>
#include <memory>
#include <type_traits>

#include "kernel.h"

namespace jaxquant {

// Neighbouring parts are added in pairs, then pairs of those, each by the thread that finishes
// second. So no thread waits, most sums are still in its cache, and their order is always the same.
class Parts {
 public:
  // The first part's sums go to the result, and the others' to `memory`, of Bytes(p, count).
  // Each part is finished in the same `blocks` of columns.
  Parts(const Problem& p, int64_t count, int64_t blocks, void* memory)
      : count_(count),
        n_(p.n),
        size_(p.m * p.n),
        out_(p.out),
        memory_(memory),
        half_done_(count > 1 ? new std::atomic<bool>[blocks * count] {} : nullptr) {}

  static int64_t Bytes(const Problem& p, int64_t count) { return (count - 1) * p.m * p.n * 4; }

  void* Sums(int64_t part) const {
    return part ? static_cast<uint32_t*>(memory_) + (part - 1) * size_ : out_;
  }

  // The caller that completes the sums of `b` also turns them into results.
  template <class Sum>
  void Finish(const Problem& p, int64_t part, int64_t block, const Block& b) const {
    using Wrapping = std::conditional_t<std::is_integral_v<Sum>, uint32_t, Sum>;
    for (int64_t step = 1; step < count_; step *= 2) {
      const int64_t left = part & -2 * step, right = left + step;
      if (right >= count_) continue;
      if (!half_done_[block * count_ + right].exchange(true)) return;
      for (int64_t row = b.row; row < b.row + b.rows; ++row) {
        auto* __restrict to = static_cast<Wrapping*>(Sums(left)) + row * n_ + b.col;
        const auto* __restrict from = static_cast<Wrapping*>(Sums(right)) + row * n_ + b.col;
        for (int64_t i = 0, cols = b.cols; i < cols; ++i) to[i] += from[i];
      }
    }
    if (p.row_scales || p.column_scales) ApplyScales<Sum>(p, b);
  }

 private:
  template <class Sum>
  static void ApplyScales(const Problem& p, const Block& b) {
    const float* __restrict columns = p.column_scales;
    for (int64_t row = b.row; row < b.row + b.rows; ++row) {
      char* __restrict out = static_cast<char*>(p.out) + row * p.n * 4;
      const float scale = p.row_scales ? p.row_scales[row] : 1;
      for (int64_t col = b.col, end = b.col + b.cols; col < end; ++col) {
        Sum sum;
        std::memcpy(&sum, out + 4 * col, 4);
        const float result = sum * (columns ? scale * columns[col] : scale);
        std::memcpy(out + 4 * col, &result, 4);
      }
    }
  }

  int64_t count_, n_, size_;
  void *out_, *memory_;
  std::unique_ptr<std::atomic<bool>[]> half_done_;  // For each block, by a pair's right half
};

}  // namespace jaxquant
