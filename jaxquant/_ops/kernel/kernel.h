// What the scheduler and the per-instruction-set kernels agree on.
#pragma once

#include <cstddef>
#include <cstdint>

namespace jaxquant {

// Static, so that no instruction set's copy stands in for another's; see arithmetic.h.
static constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
static constexpr int64_t RoundUp(int64_t a, int64_t unit) { return CeilDiv(a, unit) * unit; }

enum class Type { kNone, kFloat32, kBfloat16, kFloat16, kInt8 };

// How a CPU fetches a weight fastest.
struct Fetching {
  // Several pages side by side. An Intel core needs that to reach its memory bandwidth, since its
  // own prefetcher runs only a little ahead within each page.
  bool by_pages;
  // Into the first cache. Most keep far fewer requests in flight than the second, but not Zen 5's.
  // That CPU also holds the weight in registers (held_*.h), and reads it in places (apart_*.h).
  bool into_first;
  // In the larger panels that suit Zen 2 to 4 without VNNI, or in none; see held_rows.h.
  bool large_panels;
  // Into the first cache and no other, in streams. Zen 1's last cache is so small that one weight
  // would push the caller's own code and data out of it.
  bool past_caches;
  // By pages in some streams, on Zen 2 and 3. That would cost Zen 4 a fifth.
  bool by_pages_at_times;
  // In the order of memory even where a stream reads eight rows at once, as it does on Zen 4 to
  // halve the loads and stores of its sums.
  bool eight_rows;
  // Not in the pass that unpacks a panel. On Zen 4, its reads of the second cache and the fetching
  // hold each other up. That is also why it may skip the panel; see held_rows.h.
  bool after_packing;
};

// out[m, n] = sum over k of x[m, k] * w[k, n], all row-major.
//
// Codes of 4 bits are packed along k, low half first. `scales` and `zeros` are for groups along k.
struct Problem {
  int64_t m, k, n;
  const void* x;
  Type x_type;
  bool shares_x;  // Whether one x serves every product of a batch
  // Whether x is multiplied as int8. If it is a float, the kernel quantizes each row.
  bool integer;
  const uint8_t* w;
  int64_t w_stride;  // Bytes from one stored row to the next
  bool transposed;   // w is stored (n, k), and its scales (n, groups)
  bool is_unsigned;  // An unsigned 8-bit code or zero point stands for its value less 128
  void* out;         // int32 for an int8 x and 8-bit codes, and otherwise float

  const float* levels;  // What each 4-bit pattern stands for; null for 8-bit codes
  const void* scales;
  Type scale_type;
  const int8_t* zeros;  // May be null
  int group_shift;      // A group is 2^group_shift codes, at least 8
  int64_t groups;
  const float* column_scales;  // In place of `scales`; may be null

  Fetching fetching;
  // The scheduler sets these.
  bool few;    // Whether the rows are few enough for strips
  bool along;  // Whether a stream should fetch eight rows of a (k, n) weight as it reads them
  bool wide;   // Whether there are more blocks side by side than threads

  // x as the kernel's `prepare` leaves it.
  uint32_t* rows;
  int64_t row_words;
  float* row_scales;
  bool crowded;  // Whether too many codes of x are large for SplitBytes to pay
};

// The part of the product that one task computes, and the (m, n) matrix that takes it. A block of
// less than the whole depth gives sums that still lack row and column scales: int32 for 8-bit
// codes and an integer x.
//
// A call adds the stretch of that depth from `begin` to `end`, which is all of it unless the Kernel
// `pauses`. Between calls the totals lie at the start of the scratch memory: four bytes each, and
// those of each kColumnUnit columns together.
struct Block {
  int64_t row, rows, col, cols, first, depth;
  void* out;
  int64_t begin = first, end = first + depth;
};

// Up to kStreamRows rows, the weight is used straight from memory, as a rule. For few rows it may
// be unpacked in strips that fit the first cache, and for more it is, in panels that fit the
// second. Few is up to kFewRows, or twice that in blocks of half the width; see Kernel.
constexpr int64_t kStreamRows = 4, kFewRows = 48;
// The largest blocks that a kernel accepts; strips of fewer than kFewRows rows may be that much
// wider. Only a (k, n) weight may be cut along k: for up to kStreamRows rows, or as many as its
// Kernel says, which is at most kFewRows.
constexpr int64_t kMaxRows = 384, kMaxPanelCols = 256, kMaxStripCols = 2048, kMaxStreamCols = 8192;
// How far ahead a stream fetches, at least; and a row that is read `along` with others.
constexpr int64_t kStreamLead = 8192, kAlongLead = 768;
// Blocks start at multiples of these, and prepared rows are padded to one.
constexpr int64_t kColumnUnit = 64, kDepthUnit = 128;
// Stretches are multiples of these, so that they cut no span of a stream, and no panel.
constexpr int64_t kStreamStretch = 32, kStripStretch = 256;
// Rows of x are prepared this many at a time, counting from the first; so are blocks cut.
constexpr int64_t kPreparedRows = 4;
constexpr size_t kScratchBytes = 1 << 20;
// The longest row whose conversion, or whose groups' scales, fit in the scratch memory.
constexpr int64_t kMaxConverted = 1 << 17;

// `scratch` is kScratchBytes of 64-byte-aligned memory that no other thread is using.
struct Kernel {
  // Takes up to kPreparedRows rows from `row` on, and returns their number of rests; see split.h.
  int64_t (*prepare)(const Problem&, int64_t row, void* scratch);
  void (*multiply)(const Problem&, const Block&, void* scratch);
  bool pauses = false;  // Whether it takes few rows times a (k, n) weight in stretches; see Block
  // The most rows that are few, for each way of fetching.
  int64_t few_rows_by_pages = kFewRows, few_rows_into_first = kFewRows;
  int64_t cut_rows_by_pages = 0;  // The most rows at which strips gain from a cut along k
};
// For a float x, where only the vectors matter.
extern const Kernel kAvx2Floats, kAvx512Floats, kNeonFloats;
// For an integer x.
extern const Kernel kAvx2, kAvx2Vnni, kAvx512, kAvx512Vnni, kNeon;
// Only for an integer x of more than kStreamRows rows, and 8-bit codes.
extern const Kernel kAmx;

// Writes symmetric min-max codes and returns their scale. On x86 it needs AVX2.
float QuantizeRow(const float* x, int64_t length, int8_t* codes);

}  // namespace jaxquant
