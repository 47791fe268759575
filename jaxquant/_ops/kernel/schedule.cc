#include "schedule.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <optional>

#include "handover.h"
#include "parts.h"
#include "standby.h"
#include "tiling.h"
#include "workspace.h"

namespace jaxquant {
namespace {

// Below about this many values of x a thread, waking another costs more than it saves.
constexpr int64_t kValuesPerThread = 1 << 15;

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

// Panels read whole quads of floats as they lie. Strips would find their rows in one cache set.
bool IsReadInPlace(const Problem& p) {
  return !p.few && !p.integer && p.x_type == Type::kFloat32 && p.k % (p.levels ? 8 : 4) == 0;
}

// Prepares all the rows that it is given, and multiplies them.
void MultiplyRound(const Kernel& kernel, Problem p, int64_t batch, const Pool& pool) {
  const Tiling t(kernel, p, batch, pool.threads);
  p.along = IsReadAlong(p, std::min(t.cols, p.n)), p.wide = t.col_blocks > t.threads;
  const int64_t prepared = IsReadInPlace(p) ? 0 : p.shares_x ? 1 : batch;
  const int64_t words = prepared * p.m * p.row_words;
  const Workspace workspace(words * 4 + Parts::Bytes(p, t.parts));
  p.rows = static_cast<uint32_t*>(workspace.get());
  const Parts parts(p, t.parts, t.col_blocks, p.rows + words);
  if (!prepared) p.rows = static_cast<uint32_t*>(const_cast<void*>(p.x)), p.row_words = p.k;
  const bool quantizes = p.integer && p.x_type != Type::kInt8;
  const std::unique_ptr<float[]> row_scales(quantizes ? new float[prepared * p.m] : nullptr);
  p.row_scales = row_scales.get();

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
  std::optional<Handovers> handovers;
  if (t.stretch) handovers.emplace(t.tasks, t.stretch, t.narrowest);
  const auto block_of = [&](int64_t task, int64_t count) {
    const auto [col, within, row, part, product] = t.PlaceOf(task);
    const int64_t cols = std::min({count * t.piece, t.cols - within, p.n - col});
    const int64_t rows = std::min(t.rows, p.m - row), k = part * t.depth;
    void* out = part ? parts.Sums(part) : Nth(p, product).out;
    return Block{row, rows, col, cols, k, std::min(t.depth, p.k - k), out};
  };
  const auto finish = [&](int64_t task) {
    if (t.parts == 1) return;
    const Tiling::Place at = t.PlaceOf(task);
    const auto add_up = HasWholeSums(p) ? &Parts::Finish<int32_t> : &Parts::Finish<float>;
    (parts.*add_up)(p, at.part, at.col / t.cols, block_of(task, 1));
  };
  const auto multiply = [&](int64_t first, int64_t count, bool crowded) {
    const auto add = [&](int64_t task, const Block& block) {
      Problem own = Nth(p, t.PlaceOf(task).product);
      own.crowded = crowded;
      own.fetching.by_pages |= IsStreamedByPages(p, block.cols);
      kernel.multiply(own, block, Scratch());
    };
    const Block block = block_of(first, count);
    if (handovers) return handovers->Run(first, block, Scratch(), add, finish);
    if (block.cols > 0) add(first, block), finish(first);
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
