#include "schedule.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <utility>

#include "parts.h"
#include "standby.h"
#include "workspace.h"

namespace jaxquant {
namespace {

// Below about this much work a thread, waking another costs more than it saves: in weights that
// meet one row, and in values of x.
constexpr int64_t kWeightsPerThread = 1 << 18, kValuesPerThread = 1 << 15;
// The usual width of a streamed block.
constexpr int64_t kStreamCols = kMaxStreamCols / 2;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t RoundUp(int64_t a, int64_t unit) { return CeilDiv(a, unit) * unit; }

bool HasWholeSums(const Problem& p) { return p.integer && !p.levels; }

// A task for each row of x, or tile of rows.
Stage RowTasks(int64_t rows, int64_t length) {
  return {rows, CeilDiv(kValuesPerThread / 4, length)};
}

int64_t RowThreads(int64_t rows, int64_t length, const Pool& pool) {
  return std::min({rows * length / kValuesPerThread, rows, pool.threads});
}

int64_t SizeOf(Type type) { return type == Type::kFloat32 ? 4 : type == Type::kInt8 ? 1 : 2; }

// Before any are prepared.
Problem RowsOf(Problem p, int64_t first, int64_t end) {
  p.x = static_cast<const char*>(p.x) + first * p.k * SizeOf(p.x_type);
  p.out = static_cast<char*>(p.out) + first * p.n * 4;
  p.m = end - first;
  return p;
}

Problem Nth(Problem p, int64_t index) {
  const int64_t stored_rows = p.transposed ? p.n : p.levels ? CeilDiv(p.k, 2) : p.k;
  const int64_t row = p.shares_x ? 0 : index * p.m;
  p.x = static_cast<const char*>(p.x) + row * p.k * SizeOf(p.x_type);
  if (p.rows) p.rows += row * p.row_words;
  if (p.row_scales) p.row_scales += row;
  p.w += index * stored_rows * p.w_stride;
  p.out = static_cast<char*>(p.out) + index * p.m * p.n * 4;
  const int64_t parameters = index * p.groups * p.n;
  if (p.scales) p.scales = static_cast<const char*>(p.scales) + parameters * SizeOf(p.scale_type);
  if (p.column_scales) p.column_scales += index * p.n;
  if (p.zeros) p.zeros += parameters;
  return p;
}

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
  // Elsewhere a stream of bytes does so little else that its sums must fit the first cache.
  return kStreamCols / (HasWholeSums(p) && p.m > 2 ? 2 : 1);
}

// Eight rows of about a page, or shorter ones that lie apart, are fetched best as they are read.
// They also halve the loads and stores of sums, which with more arithmetic pays at less width.
bool IsReadAlong(const Problem& p, int64_t cols) {
  const bool apart = cols < p.n;
  if (cols < (p.m > 1 + p.integer ? kAlongLead : apart ? 1024 : 3072)) return false;
  // Zen 5 fetches the shorter whole rows faster in the order of memory.
  return p.fetching.by_pages || (p.fetching.into_first && (apart || p.m > 2 || p.n > kStreamCols));
}

// Zen 3 streams best in the order of memory, unless rows lie apart or there is little to multiply.
bool IsStreamedByPages(const Problem& p, int64_t cols) {
  if (!p.fetching.early_zen || p.m > kStreamRows) return false;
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
    const int64_t widest = by_rows ? StreamCols(p) : p.few ? StripCols(kernel, p) : panel;
    const int64_t others = batch * row_blocks * parts, shares = CeilDiv(threads, others);
    cols = RoundUp(CeilDiv(p.n, RoundUp(CeilDiv(p.n, widest), shares)), kColumnUnit);
    col_blocks = CeilDiv(p.n, cols);

    // A block stays whole if it is small, or needs its width to read fast, as all in parts do.
    const bool divisible = p.transposed || p.m > kFewRows;
    const int64_t worth = work / (others * col_blocks) / (2 * kWeightsPerThread);
    pieces = divisible ? std::clamp<int64_t>(std::min(cols / kColumnUnit, worth), 1, 4) : 1;
    piece = RoundUp(CeilDiv(cols, pieces), kColumnUnit);
    tasks = others * col_blocks * pieces;
    threads = std::min(threads, tasks);
  }
};

// Panels read whole quads of floats as they lie. Strips would find their rows in one cache set.
bool IsReadInPlace(const Problem& p) {
  return !p.few && !p.integer && p.x_type == Type::kFloat32 && p.k % (p.levels ? 8 : 4) == 0;
}

// Prepares all the rows that it is given, and multiplies them.
void MultiplyRound(const Kernel& kernel, Problem p, int64_t batch, const Pool& pool) {
  const Tiling t(kernel, p, batch, pool.threads);
  p.along = IsReadAlong(p, std::min(t.cols, p.n));
  p.fetching.by_pages |= IsStreamedByPages(p, t.cols);
  const int64_t prepared = IsReadInPlace(p) ? 0 : p.shares_x ? 1 : batch;
  const int64_t words = prepared * p.m * p.row_words;
  const Workspace workspace(words * 4 + Parts::Bytes(p, t.parts));
  p.rows = static_cast<uint32_t*>(workspace.get());
  const Parts parts(p, t.parts, t.col_blocks, p.rows + words);
  if (!prepared) p.rows = static_cast<uint32_t*>(const_cast<void*>(p.x)), p.row_words = p.k;
  const bool quantizes = p.integer && p.x_type != Type::kInt8;
  const std::unique_ptr<float[]> row_scales(quantizes ? new float[prepared * p.m] : nullptr);
  p.row_scales = row_scales.get();
  const auto finish = HasWholeSums(p) ? &Parts::Finish<int32_t> : &Parts::Finish<float>;

  const int64_t tiles = CeilDiv(p.m, kPreparedRows), tile_values = CeilDiv(p.m * p.k, tiles);
  const auto prepare = [&](int64_t tile, int64_t end, bool crowded) {
    int64_t rests = 0;
    for (int64_t index = tile / tiles; tile < end; ++index) {
      Problem own = Nth(p, index);
      own.crowded = crowded;
      for (int64_t i = tile - index * tiles; i < tiles && tile < end; ++i, ++tile) {
        rests += kernel.prepare(own, i * kPreparedRows, Scratch());
      }
    }
    return rests;
  };
  const auto multiply = [&](int64_t task, int64_t count, bool crowded) {
    const auto digit = [&task](int64_t base) { return std::exchange(task, task / base) % base; };
    const int64_t within = digit(t.pieces) * t.piece, col = digit(t.col_blocks) * t.cols + within;
    const int64_t cols = std::min({count * t.piece, t.cols - within, p.n - col});
    if (cols <= 0) return;
    const int64_t row = digit(t.row_blocks) * t.rows, rows = std::min(t.rows, p.m - row);
    const int64_t part = digit(t.parts), k = part * t.depth;
    Problem own = Nth(p, task);
    own.crowded = crowded;
    void* out = part ? parts.Sums(part) : own.out;
    const Block block{row, rows, col, cols, k, std::min(t.depth, p.k - k), out};
    kernel.multiply(own, block, Scratch());
    if (t.parts > 1) (parts.*finish)(own, part, col / t.cols, block);
  };
  // The rows are prepared, and again if they turn out to be crowded; then they are multiplied.
  const Stage each_tile = RowTasks(prepared * tiles, tile_values);
  const std::array stages{each_tile, each_tile, Stage{t.tasks, t.pieces}};
  const int64_t threads = std::max(t.threads, RowThreads(prepared * tiles, tile_values, pool));
  std::atomic<int64_t> rests{0};
  const auto crowded = [&] { return rests > prepared * p.m * p.k / 32; };
  // With more rows, the operations between two products may need the pool themselves.
  const Pool helpers = Standby<>::Before(pool, p.m == 1);
  Share(helpers, threads, stages, [&](size_t stage, int64_t task, int64_t count) {
    if (stage == 0 && !crowded()) rests += prepare(task, task + count, false);
    if (stage == 1 && crowded()) prepare(task, task + count, true);
    if (stage == 2) multiply(task, count, crowded());
  });
}

}  // namespace

void MultiplyAll(const Kernel& kernel, const Problem& first, int64_t batch, const Pool& pool) {
  Problem p = first;
  p.few = p.m <= (p.fetching.by_pages     ? kernel.few_rows_by_pages
                  : p.fetching.into_first ? kernel.few_rows_into_first
                                          : kFewRows);
  AskForHugePages(p.out, batch * p.m * p.n * 4);
  // Eight values take at most 10 words as floats, and 12 as codes that all become rests. A row is
  // an odd number of cache lines, so that rows do not share cache sets.
  const int64_t padded = RoundUp(p.k, kDepthUnit);
  p.row_words = (CeilDiv(padded / 8 * (p.integer ? 12 : 10) + 18, 16) | 1) * 16;
  if (p.few || IsReadInPlace(p)) return MultiplyRound(kernel, p, batch, pool);

  // Rows go in rounds that fit the workspace that is kept, unless threads would then lack blocks.
  const int64_t blocks = CeilDiv(pool.threads, CeilDiv(p.n, kMaxPanelCols));
  const int64_t most = std::max(Workspace::kMostKept / (4 * p.row_words), blocks * kMaxRows);
  const int64_t rounds = CeilDiv(p.m, most);
  const int64_t products = rounds > 1 ? 1 : p.shares_x ? batch : most / p.m;
  for (int64_t index = 0; index < batch; index += products) {
    for (int64_t round = 0; round < rounds; ++round) {
      const int64_t row = round * p.m / rounds, end = (round + 1) * p.m / rounds;
      MultiplyRound(kernel, RowsOf(Nth(p, index), row, end), std::min(products, batch - index),
                    pool);
    }
  }
}

void QuantizeAll(const float* x, int64_t rows, int64_t length, int8_t* codes, float* scales,
                 const Pool& pool) {
  Share(pool, RowThreads(rows, length, pool), std::array{RowTasks(rows, length)},
        [&](size_t, int64_t first, int64_t count) {
          for (int64_t row = first; row < first + count; ++row) {
            scales[row] = QuantizeRow(x + row * length, length, codes + row * length);
          }
        });
}

}  // namespace jaxquant
