// What the XLA handler and the per-instruction-set kernels agree on.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxquant {

// out[m, n] = sum over k of x[m, k] * w[k, n], all row-major. There are no scales here:
// XLA fuses those into the operations on either side.
struct Problem {
  const void* x;  // float, or int8 when `integer`
  const uint8_t* w;
  void* out;  // float, or int32 when `integer`
  int64_t m, k, n;
  int64_t x_stride;  // More than k when this is one part of a longer sum
  bool integer;
  bool transposed;  // w is stored (n, k)
  bool biased;      // w is uint8 and stands for its value less 128
};

// The part of the output that one task computes.
struct Block {
  int64_t row, rows, col, cols;
};

// Up to this many rows the weight is used straight from memory. With more, it pays to
// repack it into cache-sized panels.
constexpr int64_t kStreamRows = 4;
// The largest blocks that a kernel accepts.
constexpr int64_t kMaxRows = 384, kMaxPanelCols = 256, kMaxStreamCols = 4096;
// A multiple of every kernel's tile width; blocks of such a width waste no work.
constexpr int64_t kColumnUnit = 64;
constexpr size_t kScratchBytes = 1 << 20;

// `scratch` is kScratchBytes of 64-byte-aligned memory that no other thread is using.
using Kernel = void(const Problem&, const Block&, void* scratch);
Kernel RunAvx2, RunAvx512Vnni;

// Writes symmetric min-max codes and returns their scale. Needs AVX2.
float QuantizeRow(const float* x, int64_t length, int8_t* codes);

}  // namespace jaxquant
