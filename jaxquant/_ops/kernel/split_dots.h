// A few tiles of rows times an (n, k) weight, by SplitBytes: dot products along its rows.
#pragma once

#include "block.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
struct SplitDots : Operands<Isa, A> {
  using Base = Operands<Isa, A>;
  using Base::arithmetic_, Base::x_, Base::w_, Base::scratch_, Base::rows_, Base::cols_, Base::end_,
      Base::w_stride_, Base::fetching_, Base::results_, Base::Splat;
  using Base::Base, Base::kLanes, Base::kBytes;
  using typename Base::Ints;
  // A tile of x stays in the first cache, up to kMostQuads of it, while it meets kCols columns.
  static constexpr int kCols = 32, kVecs = kCols / kLanes, kAtOnce = Isa::kTileVecs;
  static constexpr int64_t kTurn = kDepthUnit / 4, kMostQuads = 1024;
  static_assert(kMostQuads * kPreparedRows * kMostRestsOfQuad * kCols * 4 <= kScratchBytes);

  // Where a tile of x meets kCols columns.
  struct Work {
    int64_t row, col, first, end;
    const Rest* rests;  // From `first` on
    Ints totals[kPreparedRows][kVecs];
  };

  void Run() const {
    const int64_t depth = RoundUp(CeilDiv(end_, CeilDiv(end_, kMostQuads)), kTurn);
    for (int64_t col = 0; col < cols_; col += kCols) {
      uintptr_t ahead = Address(w_) + (col + kCols) * w_stride_;
      for (int64_t row = 0; row < rows_; row += kPreparedRows) {
        Work work{row, col, 0, 0, x_.Rests(row), {}};
        for (; work.first < end_; work.first += depth) {
          work.end = Min(work.first + depth, end_);
          Add<kPreparedRows>(work, ahead);
        }
        for (int64_t m = 0; m < Min(kPreparedRows, rows_ - row); ++m) {
          const auto results = results_[row + m];
          for (int64_t v = 0, at = col; v < kVecs; ++v, at += kLanes) {
            results.Write(at, work.totals[m][v], cols_ - at);
          }
        }
      }
    }
  }

 private:
  template <int M>
  JQ_OUTLINE void Add(Work& work, uintptr_t& next) const {
    if constexpr (M > 1) {
      if (rows_ - work.row < M) return Add<M - 1>(work, next);
    }
    uintptr_t ahead = next;
    const Rest* end = nullptr;
    for (int64_t v = 0; v < kVecs && work.col + v * kLanes < cols_; ++v) {
      // With columns that are four apart, transposing puts their sums in order.
      Ints sums[4];
      for (int i = 0; i < 4; ++i) end = Dots<M>(work, v * kLanes + i, sums[i], ahead);
      Isa::TransposeWords(sums);
      JQ_UNROLL for (int m = 0; m < M; ++m) work.totals[m][v] += sums[m];
    }
    next = ahead;

    const A arithmetic = arithmetic_;
    const Ints* met = reinterpret_cast<const Ints*>(scratch_);
    for (const Rest* rest = work.rests; rest < end; ++rest, met += kVecs) {
      const Ints x = Splat(&rest->codes);
      Ints* totals = work.totals[rest->row];
      JQ_UNROLL for (int v = 0; v < kVecs; ++v) {
        totals[v] = arithmetic.AddRest(totals[v], met[v], x);
      }
    }
    work.rests = end;
  }

  // Gives `result` four sums, one for each row of x, for each of kAtOnce columns. The quads that
  // meet rests are copied to the scratch memory as they go by, since the first cache soon loses
  // them. Returns the end of those rests.
  template <int M>
  JQ_INLINE const Rest* Dots(const Work& work, int64_t col, Ints& result, uintptr_t& ahead) const {
    const uint8_t* w[kAtOnce];
    JQ_UNROLL for (int j = 0; j < kAtOnce; ++j) {
      w[j] = w_ + Min(work.col + col + 4 * j, cols_ - 1) * w_stride_;
    }
    const uint32_t *x = x_.Planes(work.row), *masks = x_.Masks(work.row);
    const int64_t stride = x_.stride();
    // The tiles share the fetching of the next columns, which lie together: each fetches on two
    // turns in every `fetchers`. On Intel and Zen 5, two tiles alone would outrun memory.
    constexpr int kFetchedLines = kAtOnce * kDepthUnit / 2 / 64;
    const bool into_first = fetching_.into_first, outruns = into_first || fetching_.by_pages;
    const int64_t fetchers = outruns ? CeilDiv(rows_, kPreparedRows) : 2;
    const int64_t tile = work.row / kPreparedRows;
    int64_t due = tile < fetchers ? tile : INT64_MIN;
    const Rest* rest = work.rests;
    uint32_t* met = reinterpret_cast<uint32_t*>(scratch_) + col;
    Ints sums[kPreparedRows][kAtOnce] = {};
    for (int64_t q = work.first, end = work.end; q < end;) {
      // After the multiplications, this loop would make GCC spill their sums.
      for (; rest->quad < q + kTurn; ++rest, met += kCols) {
        const int64_t at = 4 * int64_t{rest->quad};
        JQ_UNROLL for (int j = 0; j < kAtOnce; ++j) met[4 * j] = Load<uint32_t>(w[j] + at);
      }
      if ((due += 2) >= fetchers) {
        into_first ? Prefetch<kFirstCache, kFetchedLines>(ahead)
                   : Prefetch<kSecondCache, kFetchedLines>(ahead);
        ahead += 64 * kFetchedLines, due -= fetchers;
      }
      JQ_UNROLL for (int i = 0; i < kTurn; i += 2 * kLanes, q += 2 * kLanes) {
        Ints codes[2][kAtOnce];
        JQ_UNROLL for (int step = 0; step < 2; ++step) {
          const Ints mask = Isa::LoadOnce(masks + q + step * kLanes);
          JQ_UNROLL for (int j = 0; j < kAtOnce; ++j) {
            codes[step][j] = Load<Ints>(w[j] + 4 * q + step * kBytes) ^ mask;
          }
        }
        JQ_UNROLL for (int m = 0; m < M; ++m) {
          const uint32_t* own = x + m * stride + q;
          Isa::AddPairs(sums[m], codes, Load<Ints>(own), Load<Ints>(own + kLanes));
        }
      }
    }
    JQ_UNROLL for (int j = 0; j < kAtOnce; ++j) {
      Ints rows[4] = {sums[0][j], sums[1][j], sums[2][j], sums[3][j]};
      Isa::TransposeWords(rows);
      const auto four = SumFours((rows[0] + rows[1]) + (rows[2] + rows[3]));
      Store(reinterpret_cast<char*>(&result) + j * sizeof four, four);
    }
    return rest;
  }
};

}  // namespace
}  // namespace jaxquant
