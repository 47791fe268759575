// Cuts products into the blocks that each kind of CPU multiplies fastest.
#pragma once

#include <algorithm>
#include <utility>

#include "kernel.h"

namespace jaxquant {
namespace {

// Below about this much work a thread, waking another costs more than it saves: in weights that
// meet one row.
constexpr int64_t kWeightsPerThread = 1 << 18;
// The usual width of a streamed block.
constexpr int64_t kStreamCols = kMaxStreamCols / 2;

bool HasWholeSums(const Problem& p) { return p.integer && !p.levels; }

// An Intel core fetches beyond the end of a run, which matters where multiplying is quick.
bool WantsLongRuns(const Kernel& kernel, const Problem& p) {
  return HasWholeSums(p) && p.fetching.by_pages && p.m <= kernel.cut_rows_by_pages;
}

// Long runs of a row read faster, but 4-bit codes measured best with half the columns.
int64_t StripCols(const Kernel& kernel, const Problem& p) {
  if (p.transposed) return kMaxPanelCols * 2;
  if (WantsLongRuns(kernel, p) && p.m <= 16) return kMaxStripCols * 3 / 2;
  return kMaxStripCols / (p.levels || p.m > kFewRows ? 2 : 1);
}

// The widest block of a (k, n) weight that is streamed.
int64_t StreamCols(const Problem& p) {
  if (p.fetching.by_pages && p.m <= 1 + p.integer) return kMaxStreamCols;
  if (p.fetching.into_first && !p.levels && (p.integer || p.m <= 2)) return kMaxStreamCols;
  if (p.fetching.past_caches || (p.fetching.by_pages_at_times && !p.levels)) return kMaxStreamCols;
  if (p.fetching.eight_rows) return kStreamCols;
  // Elsewhere a stream of bytes does so little else that its sums must fit the first cache.
  return kStreamCols / (HasWholeSums(p) && p.m > 2 ? 2 : 1);
}

// Eight rows of about a page, or shorter ones that lie apart, are fetched best as they are read.
// They also halve the loads and stores of sums, which with more arithmetic pays at less width.
bool IsReadAlong(const Problem& p, int64_t cols) {
  const bool apart = cols < p.n;
  if (cols < (p.m > 1 + p.integer ? kAlongLead : apart ? 1024 : 3072)) return false;
  if (p.fetching.by_pages_at_times) return apart && cols > kStreamCols / 2;
  // Zen 5 fetches the shorter whole rows faster in the order of memory.
  return p.fetching.by_pages || (p.fetching.into_first && (apart || p.m > 2 || p.n > kStreamCols));
}

// Zen 3 streams best in the order of memory, unless rows lie apart or there is little to multiply.
bool IsStreamedByPages(const Problem& p, int64_t cols) {
  if (!p.fetching.by_pages_at_times || p.m > kStreamRows) return false;
  const bool light = HasWholeSums(p) && p.m == 1;
  return p.transposed ? light && p.k >= 3072 : light || cols < p.n;
}

// A (k, n) weight is read fastest in whole rows, so for a few rows of x it is cut along k.
int64_t PartsFor(const Kernel& kernel, const Problem& p, int64_t work, int64_t threads) {
  if (p.m <= kStreamRows) {
    const int64_t most =
        std::min({p.k / 192, CeilDiv(8, CeilDiv(p.n, kStreamCols)), work / kWeightsPerThread});
    int64_t parts = 1;
    while (2 * parts <= most) parts *= 2;  // An odd part would keep the other threads waiting.
    // Float sums must be the same for any number of threads, so their cuts follow the shape alone.
    return HasWholeSums(p) ? std::min(parts, threads) : parts;
  }
  // Strips are cut only where the threads would otherwise get narrow blocks, and each part is deep
  // enough to pay for adding it.
  if (!WantsLongRuns(kernel, p)) return 1;
  int64_t parts = std::min(threads / CeilDiv(p.n, StripCols(kernel, p)), p.k / (64 * p.m));
  while (parts > 1 && threads % parts) --parts;
  return std::max<int64_t>(parts, 1);
}

// A narrow weight has too few columns to share out, and costs little to unpack again.
int64_t RowBlocksFor(const Problem& p, int64_t batch, int64_t threads) {
  const int64_t least = CeilDiv(p.m, kMaxRows);
  if (p.few || p.n > std::min(p.m, 4 * kMaxPanelCols)) return least;
  return std::clamp(p.m / (kFewRows / 2), least, RoundUp(least, CeilDiv(threads, batch)));
}

// How a batch of products is cut into blocks, and a block's columns into pieces: a task each.
struct Tiling {
  int64_t threads, rows, row_blocks, depth, parts, cols, col_blocks, piece, pieces, tasks;
  int64_t stretch = 0, narrowest = 0;  // For Handovers, unless `stretch` is 0

  Tiling(const Kernel& kernel, const Problem& p, int64_t batch, int64_t most_threads) {
    const int64_t work = batch * p.k * p.n * CeilDiv(p.m, kStreamRows);
    threads = std::clamp<int64_t>(work / kWeightsPerThread, 1, most_threads);
    // A tile has six rows, or kPreparedRows.
    rows = RoundUp(CeilDiv(p.m, RowBlocksFor(p, batch, threads)), 3 * kPreparedRows);
    row_blocks = CeilDiv(p.m, rows);

    const int64_t wanted = batch == 1 && !p.transposed ? PartsFor(kernel, p, work, threads) : 1;
    depth = RoundUp(CeilDiv(p.k, wanted), 32), parts = CeilDiv(p.k, depth);

    const bool by_rows = p.m <= kStreamRows && !p.transposed;
    const int64_t panel = kMaxPanelCols / (p.integer && !p.few ? 2 : 1);
    // Zen 5 streams bytes so fast that each start costs it; see apart_dots.h and apart_rows.h.
    const bool swift = p.fetching.into_first && p.m <= kStreamRows && !p.levels;
    const int64_t longer = swift && p.transposed ? 4 : 1;
    const int64_t widest = by_rows ? StreamCols(p) : p.few ? longer * StripCols(kernel, p) : panel;
    const int64_t others = batch * row_blocks * parts, shares = CeilDiv(threads, others);
    cols = RoundUp(CeilDiv(p.n, RoundUp(CeilDiv(p.n, widest), shares)), kColumnUnit);
    col_blocks = CeilDiv(p.n, cols);

    // A block stays whole if it is small, or needs its width to read fast, as all in parts do.
    const bool divisible = p.transposed || p.m > kFewRows;
    const int64_t worth = work / (others * col_blocks) / (2 * kWeightsPerThread);
    pieces =
        divisible ? std::clamp<int64_t>(std::min(cols / kColumnUnit, worth), 1, 4 * longer) : 1;
    piece = RoundUp(CeilDiv(cols, pieces), kColumnUnit);
    tasks = others * col_blocks * pieces;
    threads = std::min(threads, tasks);

    if (!kernel.pauses || divisible || threads == 1) return;
    narrowest = by_rows ? 1024 : 256;
    stretch = RoundUp(CeilDiv(kWeightsPerThread << swift, cols * CeilDiv(p.m, kStreamRows)),
                      by_rows ? kStreamStretch : kStripStretch);
    if (cols < 2 * narrowest || depth < 2 * stretch) stretch = 0;
  }

  struct Place {
    int64_t col, within, row, part, product;  // `within` is `col`, counted from its block's first
  };

  Place PlaceOf(int64_t task) const {
    const auto digit = [&task](int64_t base) { return std::exchange(task, task / base) % base; };
    const int64_t within = digit(pieces) * piece, col = digit(col_blocks) * cols + within;
    return {col, within, digit(row_blocks) * rows, digit(parts), task};
  }
};

}  // namespace
}  // namespace jaxquant
