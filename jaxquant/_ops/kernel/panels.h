// More rows of x: the weight is unpacked into the cache, a panel at a time.
#pragma once

#include "unpack.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
struct Panels : Unpacker<Isa, A> {
  using Base = Unpacker<Isa, A>;
  using Base::arithmetic_, Base::x_, Base::w_, Base::scratch_, Base::rows_, Base::cols_, Base::end_,
      Base::span_, Base::bytes_, Base::w_stride_, Base::transposed_, Base::Splat, Base::Write,
      Base::Unscramble, Base::Unpack, Base::Beside;
  using Base::Base, Base::kLanes, Base::kBytes, Base::kPlanes, Base::kTileVecs, Base::kScaledSums;
  using typename Base::Ints, typename Base::Floats, typename Base::Vec, typename Base::Total,
      typename Base::Panel;
  static constexpr int kTileRows = 6;
  static constexpr bool kFusable = kPlanes == 1 && kTileVecs == 4;
  static constexpr int kPackingRows = kStreamRows;  // A block that comes here has more.
  // The most multiply-accumulates in a panel's depth.
  static constexpr int kSteps = 256;
  static_assert((2 * kSteps + kMaxRows) * kMaxPanelCols * 4 <= kScratchBytes);
  static_assert((2 * kSteps * kBytes + kFewRows * kMaxStripCols) * 4 <= kScratchBytes);

  // Every row of x passes over each panel.
  // Meanwhile the multiplications hide the fetching of what comes next.
  void Run(bool few) const {
    // Rows of a weight often share a cache set, so several lines of each are read together.
    const int64_t all_vecs = CeilDiv(cols_, kBytes) * 4;
    constexpr int64_t kStripSteps =
        4096 / kBytes;  // Four vectors this deep fill half of a first cache.
    const int64_t quads = !few          ? kSteps / kPlanes
                          : transposed_ ? Max(16, kStripSteps / kPlanes)
                                        : Min(16, 64 / kPlanes);
    const int64_t vecs = !few ? all_vecs : transposed_ ? 4 : Max(4, kStripSteps / 4 / kPlanes);
    const int64_t across = CeilDiv(all_vecs, vecs), down = CeilDiv(end_, quads),
                  width = vecs * kLanes;
    Panel panel{0, 0, 0, vecs, quads * kPlanes, reinterpret_cast<Vec*>(scratch_), nullptr, nullptr};
    panel.scales = reinterpret_cast<Floats*>(panel.planes + panel.steps * vecs);
    panel.zeros = reinterpret_cast<Ints*>(panel.scales + A::kGrouped * quads * vecs);
    Total* totals = reinterpret_cast<Total*>(panel.zeros + A::kGrouped * quads * vecs);
    std::memset(totals, 0, rows_ * all_vecs * kBytes);

    // Panels go in the order of memory.
    Prefetcher next(w_, (transposed_ ? width : 4 * quads) * w_stride_, transposed_ ? bytes_ : cols_,
                    w_stride_);
    for (int64_t unit = 0; unit < across * down; ++unit) {
      panel.first = (transposed_ ? unit % down : unit / across) * quads;
      panel.col = (transposed_ ? unit / down : unit % across) * width;
      panel.quads = Min(quads, end_ - panel.first);
      panel.vecs = Min(vecs, all_vecs - panel.col / kLanes);
      if (transposed_ && !few)
        next = Prefetcher(w_, 4 * (panel.first + quads), 4 * quads, w_stride_);
      const bool whole =
          panel.col + panel.vecs * kLanes <= cols_ && 4 * (panel.first + quads) <= bytes_;
      // Where unpacking is a few shuffles, it hides behind the first rows' multiplications.
      const bool fused = kFusable && few && whole && !transposed_;
      if (!fused) Unpack(panel, whole);
      const int64_t steps =
          (kScaledSums ? CeilDiv(panel.quads, span_) * span_ : panel.quads) * kPlanes;
      int64_t lines = CeilDiv(panel.quads * 4 * panel.vecs * kLanes, 64);
      for (int64_t row = 0, rows; row < rows_; row += rows) {
        const bool packs = fused && row == 0;
        rows = Min(packs ? kPackingRows : kTileRows, rows_ - row);
        for (int64_t v = 0; v < panel.vecs; v += kTileVecs) {
          const Work work{x_.Planes(row) + panel.first * kPlanes,
                          x_.Sums(row) + panel.first / span_,
                          x_.stride(),
                          steps,
                          span_ * kPlanes,
                          panel.planes + panel.At(0, v),
                          panel.scales + panel.SpanAt(0, v),
                          totals + TotalAt(row, panel.col / kLanes + v)};
          if constexpr (kFusable) {
            if (packs) {
              PackingTile(work, w_ + 4 * panel.first * w_stride_ + panel.col + v * kLanes, next);
              lines -= steps * kFetches;
              continue;
            }
          }
          lines > 0 ? Tile<kTileRows, true>(rows, work, next)
                    : Tile<kTileRows, false>(rows, work, next);
          lines -= steps * kFetches;
        }
        if constexpr (A::kSplit) {
          for (int64_t i = 0; i < rows; ++i)
            AddRests(panel, row + i, totals + TotalAt(0, panel.col / kLanes));
        }
      }
    }
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t first = 0; first < all_vecs; first += 4) {
        Total sums[4];
        JQ_UNROLL for (int j = 0; j < 4; ++j) sums[j] = totals[TotalAt(row, first + j)];
        if (!A::kGrouped && !transposed_) Unscramble(sums);
        JQ_UNROLL for (int j = 0; j < 4; ++j) {
          Write(row, (first + j) * kLanes, sums[j], cols_ - (first + j) * kLanes);
        }
      }
    }
  }

  // Multiplies what SplitBytes left of one row of x.
  JQ_INLINE void AddRests(const Panel& panel, int64_t row, Total* totals) const {
    int splits[kSteps], count = 0;
    for (int first = 0; first < panel.quads; first += 32) {
      const uint64_t quad = panel.first + first;
      uint32_t bits =
          x_.Splits(row)[quad / 32] >> quad % 32 & ~0u >> (32 - Min(32, panel.quads - first));
      for (; bits; bits &= bits - 1) splits[count++] = first + __builtin_ctz(bits);
    }
    if (count == 0) return;
    const uint32_t* rests = x_.Rests(row) + panel.first;
    const int64_t strip = panel.At(0, kTileVecs), tile = TotalAt(0, kTileVecs);
    const Vec* planes = panel.planes;
    totals += TotalAt(row, 0);
    for (int64_t v = 0, vecs = panel.vecs; v < vecs; v += 4) {
      Vec sums[4] = {};
      for (int i = 0; i < count; ++i) {
        const Vec x = Splat(rests + splits[i]), *w = planes + splits[i] * kTileVecs;
        JQ_UNROLL for (int j = 0; j < 4; ++j) sums[j] = A::Mac(sums[j], w[Beside(j, strip)], x);
      }
      JQ_UNROLL for (int j = 0; j < 4; ++j) totals[Beside(j, tile)] += sums[j];
      planes += 4 / kTileVecs * strip, totals += 4 / kTileVecs * tile;
    }
  }

  // Totals lie as the tiles write them.
  JQ_INLINE int64_t TotalAt(int64_t row, uint64_t vec) const {
    return (vec / kTileVecs * rows_ + row) * kTileVecs + vec % kTileVecs;
  }

  struct Work {
    const uint32_t *x, *starts;
    int64_t x_stride, steps, span_steps;
    Vec* strip;
    const Floats* scales;
    Total* totals;
  };

  // The cache lines that a tile fetches at each step.
  static constexpr int kFetches = kBytes == 64 && kPlanes == 1 ? 2 : 1;

  // Pack and Tile in one, for the first rows of x and a whole strip of a (k, n) weight.
  JQ_OUTLINE void PackingTile(const Work& given, const uint8_t* w, Prefetcher& next) const {
    Prefetcher ahead = next;
    const Work work = given;
    const A arithmetic = arithmetic_;
    const int64_t stride = w_stride_;
    Vec sums[kPackingRows][4] = {};
    for (int64_t s = 0; s < work.steps; ++s) {
      ahead.Next<kFetches>();
      Ints quads[4];
      JQ_UNROLL for (int i = 0; i < 4; ++i, w += stride) quads[i] = Load<Ints>(w);
      Isa::InterleaveBytes(quads);
      JQ_UNROLL for (int j = 0; j < 4; ++j) {
        Vec plane;
        arithmetic.Spread(quads[j], &plane);
        work.strip[4 * s + j] = plane;
        JQ_UNROLL for (int m = 0; m < kPackingRows; ++m) {
          sums[m][j] = A::Mac(sums[m][j], plane, Splat(work.x + m * work.x_stride + s));
        }
      }
    }
    JQ_UNROLL for (int i = 0; i < 4 * kPackingRows; ++i) work.totals[i] += sums[i / 4][i % 4];
    next = ahead;
  }

  // The micro-kernel: M x kTileVecs sums stay in registers for a panel's depth, or for one span.
  template <int M, bool kFetch>
  static JQ_OUTLINE void Tile(int64_t rows, const Work& given, Prefetcher& next) {
    if constexpr (M > 1) {
      if (rows < M) return Tile<M - 1, kFetch>(rows, given, next);
    }
    const Work work = given;
    Prefetcher ahead = next;
    const int64_t run = kScaledSums ? work.span_steps : work.steps;
    for (int64_t s = 0, span = 0; s < work.steps; ++span) {
      Vec sums[M][kTileVecs];
      JQ_UNROLL for (int m = 0; m < M; ++m) {
        const Vec start = kScaledSums ? Splat(work.starts + m * work.x_stride + span) : Vec{};
        JQ_UNROLL for (int j = 0; j < kTileVecs; ++j) sums[m][j] = start;
      }
      const int64_t end = s + run;
      do {
        if (kFetch) ahead.Next<kFetches>();
        JQ_UNROLL for (int m = 0; m < M; ++m) {
          const Vec x = Splat(work.x + m * work.x_stride + s);
          JQ_UNROLL for (int j = 0; j < kTileVecs; ++j) {
            sums[m][j] = A::Mac(sums[m][j], work.strip[s * kTileVecs + j], x);
          }
        }
      } while (++s < end);
      JQ_UNROLL for (int j = 0; j < kTileVecs; ++j) {
        JQ_UNROLL for (int m = 0; m < M; ++m) {
          Total sum = A::Finish(sums[m][j]);
          if constexpr (kScaledSums) sum *= work.scales[span * kTileVecs + j];
          work.totals[m * kTileVecs + j] += sum;
        }
      }
    }
    if (kFetch) next = ahead;
  }
};

}  // namespace
}  // namespace jaxquant
