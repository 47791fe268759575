// More rows of x: the weight is unpacked into the cache, a panel at a time.
#pragma once

#include "block.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
struct Panels : Operands<Isa, A> {
  using Base = Operands<Isa, A>;
  using Base::arithmetic_, Base::x_, Base::parameters_, Base::w_, Base::scratch_, Base::rows_,
      Base::col_, Base::cols_, Base::end_, Base::span_, Base::bytes_, Base::n_, Base::w_stride_,
      Base::groups_, Base::quad_shift_, Base::transposed_, Base::Splat, Base::LoadQuads,
      Base::Write;
  using Base::Base, Base::kLanes, Base::kBytes, Base::kPlanes;
  using typename Base::Ints, typename Base::Floats, typename Base::Vec, typename Base::Total;
  static constexpr int kTileRows = 6, kTileVecs = Isa::kTileVecs;
  static constexpr bool kScaledSums = A::kGrouped && A::kInteger;
  // The most multiply-accumulates in a panel's depth.
  static constexpr int kSteps = 256;
  static_assert((2 * kSteps + kMaxRows) * kMaxPanelCols * 4 <= kScratchBytes);
  static_assert((2 * kSteps * kBytes + kFewRows * kMaxStripCols) * 4 <= kScratchBytes);

  // A piece of the weight, unpacked: strips of kTileVecs vectors, each `steps` deep. For grouped
  // codes each strip also has its scales and zero points, for each span.
  struct Panel {
    int64_t first, quads, col, vecs, steps;
    Vec* planes;
    Floats* scales;
    Ints* zeros;

    JQ_INLINE int64_t At(int64_t step, int64_t vec) const {
      return (vec / kTileVecs * steps + step) * kTileVecs + vec % kTileVecs;
    }
    JQ_INLINE int64_t SpanAt(int64_t span, int64_t vec) const {
      return (vec / kTileVecs * (steps / kPlanes) + span) * kTileVecs + vec % kTileVecs;
    }
  };

  // Every row of x passes over each panel.
  // Meanwhile the multiplications hide the fetching of what comes next.
  void Run(bool few) const {
    const int64_t all_vecs = CeilDiv(cols_, kBytes) * 4, vecs = few ? 4 : all_vecs;
    const int64_t quads = !few          ? kSteps / kPlanes
                          : transposed_ ? Max(16, 64 / kPlanes)
                                        : Min(16, 64 / kPlanes);
    const int64_t across = all_vecs / vecs, down = CeilDiv(end_, quads), width = vecs * kLanes;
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
      if (transposed_ && !few)
        next = Prefetcher(w_, 4 * (panel.first + quads), 4 * quads, w_stride_);
      if constexpr (A::kGrouped) LoadParameters(panel);
      transposed_ ? PackTransposed(panel) : Pack(panel);
      const int64_t steps =
          (kScaledSums ? CeilDiv(panel.quads, span_) * span_ : panel.quads) * kPlanes;
      int64_t lines = CeilDiv(panel.quads * 4 * width, 64);
      for (int64_t row = 0; row < rows_; row += kTileRows) {
        for (int64_t v = 0; v < vecs && panel.col + v * kLanes < cols_; v += kTileVecs) {
          const Work work{x_.Planes(row) + panel.first * kPlanes,
                          x_.Sums(row) + panel.first / span_,
                          x_.stride(),
                          steps,
                          span_ * kPlanes,
                          panel.planes + panel.At(0, v),
                          panel.scales + panel.SpanAt(0, v),
                          totals + (panel.col / kLanes + v) * rows_ + row * kTileVecs};
          const int64_t rows = Min(kTileRows, rows_ - row);
          lines > 0 ? Tile<kTileRows, true>(rows, work, next)
                    : Tile<kTileRows, false>(rows, work, next);
          lines -= steps * kFetches;
        }
      }
    }
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t v = 0; v * kLanes < cols_; ++v) {
        const Total sums = totals[(v / kTileVecs * rows_ + row) * kTileVecs + v % kTileVecs];
        Write(row, v * kLanes, sums, cols_ - v * kLanes);
      }
    }
  }

  void LoadParameters(const Panel& panel) const {
    const int64_t stride = transposed_ ? groups_ : 1;
    for (int64_t span = 0; span * span_ < panel.quads; ++span) {
      const int64_t group = (panel.first + span * span_) >> quad_shift_;
      for (int64_t v = 0; v < panel.vecs; ++v) {
        const int64_t col = Min(panel.col + v * kLanes, cols_ - 1);
        const int64_t at = (col_ + col) * stride + group * (transposed_ ? 1 : n_);
        if (!transposed_ && v % 2 == 0)
          parameters_.Prefetch(at + (panel.quads >> quad_shift_) * n_);
        panel.scales[panel.SpanAt(span, v)] = parameters_.Scales(at, cols_ - col, stride);
        const Ints zero = parameters_.Zeros(at, cols_ - col, stride) + arithmetic_.zero;
        panel.zeros[panel.SpanAt(span, v)] =
            kScaledSums ? (kNibbleLift - zero) * 0x01010101 : (Ints)ToFloats<Isa>(zero);
      }
    }
  }

  JQ_INLINE void Place(Ints quads, int64_t quad, int64_t vec, const Panel& panel) const {
    Vec planes[kPlanes];
    arithmetic_.Spread(quads, planes);
    if constexpr (A::kGrouped) {
      const int64_t at = panel.SpanAt(quad >> __builtin_ctzll(span_), vec);
      JQ_UNROLL for (int p = 0; p < kPlanes; ++p) {
        if constexpr (A::kInteger) {
          planes[p] += panel.zeros[at];
        } else {
          planes[p] = (planes[p] - (Floats)panel.zeros[at]) * panel.scales[at];
        }
      }
    }
    Vec* to = panel.planes + panel.At(quad * kPlanes, vec);
    JQ_UNROLL for (int p = 0; p < kPlanes; ++p) to[p * kTileVecs] = planes[p];
  }

  // Both fill whole spans. The quads past the end meet zeros of x.
  void Pack(const Panel panel) const {
    const Panels d = *this;
    for (int64_t q = 0, count = CeilDiv(panel.quads, span_) * span_; q < count; ++q) {
      for (int64_t v = 0; v < panel.vecs; v += 4) {
        Ints quads[4];
        d.LoadQuads(panel.first + q, panel.col + v * kLanes, quads);
        Isa::Unscramble(quads);
        JQ_UNROLL for (int j = 0; j < 4; ++j) d.Place(quads[j], q, v + j, panel);
      }
    }
  }

  void PackTransposed(const Panel panel) const {
    const Panels d = *this;
    for (int64_t v = 0, col = panel.col; v < panel.vecs; ++v, col += kLanes) {
      for (int64_t q = 0; q < panel.quads; q += 16) {
        // Whole lines are copied first: rows of a weight often share a cache set, and would evict
        // each other between reads.
        Ints lines[kLanes][64 / kBytes];
        const int64_t k = 4 * (panel.first + q);
        const bool whole = col + kLanes <= d.cols_ && k + 64 <= d.bytes_;
        JQ_UNROLL for (int r = 0; r < kLanes; ++r) {
          if (__builtin_expect(whole, 1)) {
            JQ_UNROLL for (int i = 0; i < 64 / kBytes; ++i) {
              lines[r][i] = Load<Ints>(d.w_ + (col + r) * d.w_stride_ + k + i * kBytes);
            }
          } else {
            std::memset(lines[r], 0, 64);
            std::memcpy(lines[r], d.w_ + Min(col + r, d.cols_ - 1) * d.w_stride_ + k,
                        Min(64, d.bytes_ - k));
          }
        }
        for (int i = 0; i < 16 && q + i < panel.quads; i += 4) {
          Ints quads[4];
          Isa::LoadTransposed(reinterpret_cast<const uint8_t*>(lines) + 4 * i, 64, quads);
          JQ_UNROLL for (int j = 0; j < 4; ++j) d.Place(quads[j], q + i + j, v, panel);
        }
      }
    }
  }

  struct Work {
    const uint32_t *x, *starts;
    int64_t x_stride, steps, span_steps;
    const Vec* strip;
    const Floats* scales;
    Total* totals;
  };

  // The cache lines that a tile fetches at each step.
  static constexpr int kFetches = kBytes == 64 && kPlanes == 1 ? 2 : 1;

  // The micro-kernel: M x kTileVecs sums stay in registers for a panel's depth, or for one span.
  template <int M, bool kFetch>
  static __attribute__((noinline)) void Tile(int64_t rows, const Work& given, Prefetcher& next) {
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
