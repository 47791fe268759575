#include "schedule.h"

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <thread>
#include <utility>

namespace jaxquant {
namespace {

// Below about this much work a thread, waking another costs more than it saves: in weights that
// meet one row, and in values of x.
constexpr int64_t kWeightsPerThread = 1 << 18, kValuesPerThread = 1 << 15;

int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }
int64_t RoundUp(int64_t a, int64_t unit) { return CeilDiv(a, unit) * unit; }

struct alignas(64) Line {
  char bytes[64];
};

void* Scratch() {
  thread_local const std::unique_ptr<Line[]> memory(new Line[kScratchBytes / sizeof(Line)]);
  return memory.get();
}

// The caller works too, and waits only for tasks that are running, so a busy pool cannot deadlock
// it. A helper that starts late finds no task, and touches nothing but the counters.
template <class Task>
void Share(const Pool& pool, int64_t threads, int64_t tasks, const Task& task) {
  threads = std::min({threads, pool.threads, tasks});
  if (threads <= 1) {
    for (int64_t i = 0; i < tasks; ++i) task(i);
    return;
  }
  // Each thread starts on its own run of tasks, which lie together in memory, and then helps.
  struct alignas(64) Counter {
    std::atomic<int64_t> value{0};
  };
  const std::shared_ptr<Counter[]> counters(new Counter[threads + 1]);
  const auto work = [counters, threads, tasks, task = &task](int64_t own) {
    for (int64_t turn = 0; turn < threads; ++turn) {
      const int64_t run = (own + turn) % threads, first = run * tasks / threads;
      const int64_t count = (run + 1) * tasks / threads - first;
      for (int64_t i; (i = counters[run].value.fetch_add(1, std::memory_order_relaxed)) < count;) {
        (*task)(first + i);
        counters[threads].value.fetch_add(1, std::memory_order_release);
      }
    }
  };
  for (int64_t i = 1; i < threads; ++i) pool.schedule([work, i] { work(i); });
  work(0);
  while (counters[threads].value.load(std::memory_order_acquire) < tasks) std::this_thread::yield();
}

template <class EachRow>
void ShareRows(const Pool& pool, int64_t rows, int64_t length, const EachRow& each) {
  const int64_t run = CeilDiv(kValuesPerThread / 4, length);
  Share(pool, rows * length / kValuesPerThread, CeilDiv(rows, run), [&](int64_t task) {
    for (int64_t row = task * run; row < std::min(rows, (task + 1) * run); ++row) each(row);
  });
}

Problem Nth(Problem p, int64_t index) {
  const auto size = [](Type type) {
    return type == Type::kFloat32 ? 4 : type == Type::kInt8 ? 1 : 2;
  };
  const int64_t stored_rows = p.transposed ? p.n : p.levels ? CeilDiv(p.k, 2) : p.k;
  p.x = static_cast<const char*>(p.x) + index * p.m * p.k * size(p.x_type);
  p.w += index * stored_rows * p.w_stride;
  p.out = static_cast<char*>(p.out) + index * p.m * p.n * 4;
  p.rows += index * p.m * p.row_words;
  const int64_t parameters = index * p.groups * p.n;
  if (p.scales) p.scales = static_cast<const char*>(p.scales) + parameters * size(p.scale_type);
  if (p.row_scales) p.row_scales += index * p.m;
  if (p.column_scales) p.column_scales += index * p.n;
  if (p.zeros) p.zeros += parameters;
  return p;
}

template <class Sum>
void AddParts(void* total, const void* parts, int64_t count, int64_t size) {
  Sum* __restrict to = static_cast<Sum*>(total);
  const Sum* __restrict from = static_cast<const Sum*>(parts);
  for (int64_t part = 0; part < count; ++part, from += size) {
    for (int64_t i = 0; i < size; ++i) to[i] += from[i];
  }
}

// Turns a block's sums into results, in place.
template <class Sum>
void ApplyScales(const Problem& p, const Block& b) {
  if (!p.row_scales && !p.column_scales) return;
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

}  // namespace

void MultiplyAll(const Kernel& kernel, const Problem& first, int64_t batch, const Pool& pool) {
  Problem p = first;
  // An odd number of cache lines, so that rows do not share cache sets.
  const int64_t padded = RoundUp(p.k, kDepthUnit);
  p.row_words = (CeilDiv(padded / (p.integer ? 2 : 1) + padded / 4 + 1, 16) | 1) * 16;
  const std::unique_ptr<Line[]> prepared(new Line[batch * p.m * p.row_words / 16]);
  p.rows = reinterpret_cast<uint32_t*>(prepared.get());
  const bool quantizes = p.integer && p.x_type != Type::kInt8, whole_sums = p.integer && !p.levels;
  const std::unique_ptr<float[]> row_scales(quantizes ? new float[batch * p.m] : nullptr);
  p.row_scales = row_scales.get();
  const auto apply_scales = whole_sums ? ApplyScales<int32_t> : ApplyScales<float>;
  const auto prepare = [&] {
    std::atomic<int64_t> splits{0};
    ShareRows(pool, batch * p.m, p.k, [&](int64_t row) {
      if (const int64_t own = kernel.prepare(Nth(p, row / p.m), row % p.m, Scratch()))
        splits += own;
    });
    return splits.load();
  };
  if (prepare() > batch * p.m * p.k / 32) p.crowded = true, prepare();

  const int64_t work = batch * p.k * p.n * CeilDiv(p.m, kStreamRows);
  const int64_t threads = std::clamp<int64_t>(work / kWeightsPerThread, 1, pool.threads);
  const int64_t rows = RoundUp(CeilDiv(p.m, CeilDiv(p.m, kMaxRows)), 6),
                row_blocks = CeilDiv(p.m, rows);
  // A streamed (k, n) weight is read fastest in whole rows, so it is cut along k. The cuts depend
  // on the shape alone, which keeps float sums the same for any number of threads.
  const bool by_rows = p.m <= kStreamRows && !p.transposed;
  const bool cut = by_rows && batch == 1 && work >= 2 * kWeightsPerThread;
  const int64_t most = CeilDiv(8, CeilDiv(p.n, kMaxStreamCols));
  const int64_t depth =
      RoundUp(CeilDiv(p.k, cut ? std::clamp<int64_t>(p.k / 192, 1, most) : 1), 32);
  const int64_t parts = CeilDiv(p.k, depth), size = p.m * p.n;
  const std::unique_ptr<char[]> partial(parts > 1 ? new char[(parts - 1) * size * 4] : nullptr);

  // Long runs of a row read faster, but 4-bit codes measured best with half the columns.
  const int64_t strip = p.transposed ? kMaxPanelCols * 2 : kMaxStripCols / (p.levels ? 2 : 1);
  const int64_t widest = by_rows                                ? kMaxStreamCols
                         : p.m > kStreamRows && p.m <= kFewRows ? strip
                                                                : kMaxPanelCols;
  const int64_t others = batch * row_blocks * parts, shares = CeilDiv(threads, others);
  const int64_t cols = RoundUp(CeilDiv(p.n, RoundUp(CeilDiv(p.n, widest), shares)), kColumnUnit);
  const int64_t col_blocks = CeilDiv(p.n, cols);
  Share(pool, threads, others * col_blocks, [&](int64_t task) {
    const auto digit = [&task](int64_t base) { return std::exchange(task, task / base) % base; };
    const int64_t col = digit(col_blocks) * cols, row = digit(row_blocks) * rows;
    const int64_t part = digit(parts), k = part * depth;
    const Problem own = Nth(p, task);
    void* out = part ? &partial[(part - 1) * size * 4] : own.out;
    const Block block{row, std::min(rows, p.m - row), col, std::min(cols, p.n - col),
                      k,   std::min(depth, p.k - k),  out};
    kernel.multiply(own, block, Scratch());
    if (parts == 1) apply_scales(own, block);
  });
  if (parts == 1) return;
  (whole_sums ? AddParts<uint32_t> : AddParts<float>)(p.out, partial.get(), parts - 1, size);
  apply_scales(p, {0, p.m, 0, p.n, 0, p.k, p.out});
}

void QuantizeAll(const float* x, int64_t rows, int64_t length, int8_t* codes, float* scales,
                 const Pool& pool) {
  ShareRows(pool, rows, length, [&](int64_t row) {
    scales[row] = QuantizeRow(x + row * length, length, codes + row * length);
  });
}

}  // namespace jaxquant
