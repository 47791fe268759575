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
      Base::groups_, Base::quad_shift_, Base::transposed_, Base::Splat, Base::Write,
      Base::Unscramble;
  using Base::Base, Base::kLanes, Base::kBytes, Base::kPlanes;
  using typename Base::Ints, typename Base::Floats, typename Base::Vec, typename Base::Total;
  static constexpr int kTileRows = 6, kTileVecs = Isa::kTileVecs;
  static constexpr bool kScaledSums = A::kGrouped && A::kInteger;
  static constexpr bool kFusable = kPlanes == 1 && kTileVecs == 4;
  static constexpr int kPackingRows = kStreamRows;  // A block that comes here has more.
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

    JQ_INLINE int64_t At(int64_t step, uint64_t vec) const {
      return (vec / kTileVecs * steps + step) * kTileVecs + vec % kTileVecs;
    }
    JQ_INLINE int64_t SpanAt(int64_t span, uint64_t vec) const {
      return (vec / kTileVecs * (steps / kPlanes) + span) * kTileVecs + vec % kTileVecs;
    }
  };

  // Every row of x passes over each panel.
  // Meanwhile the multiplications hide the fetching of what comes next.
  void Run(bool few) const {
    // Rows of a weight often share a cache set, so several lines of each are read together.
    const int64_t all_vecs = CeilDiv(cols_, kBytes) * 4;
    const int64_t vecs = !few ? all_vecs : transposed_ ? 4 : Max(4, 1024 / kBytes / kPlanes);
    const int64_t quads = !few          ? kSteps / kPlanes
                          : transposed_ ? Max(16, 64 / kPlanes)
                                        : Min(16, 64 / kPlanes);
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
      if constexpr (A::kGrouped)
        transposed_ ? LoadTransposedParameters(panel) : LoadParameters(panel);
      // Where unpacking is a few shuffles, it hides behind the first rows' multiplications.
      const bool fused = kFusable && few && !transposed_ &&
                         panel.col + panel.vecs * kLanes <= cols_ &&
                         4 * (panel.first + quads) <= bytes_;
      if (!fused) transposed_ ? PackTransposed(panel) : Pack(panel);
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

  JQ_INLINE void SetParameters(const Panel& panel, int64_t span, int64_t vec, Floats scale,
                               Ints zero) const {
    zero += arithmetic_.zero;
    panel.scales[panel.SpanAt(span, vec)] = scale;
    panel.zeros[panel.SpanAt(span, vec)] =
        kScaledSums ? (kNibbleLift - zero) * 0x01010101 : (Ints)ToFloats<Isa>(zero);
  }

  void LoadParameters(const Panel panel) const {
    for (int64_t span = 0; span * span_ < panel.quads; ++span) {
      const int64_t group = (panel.first + span * span_) >> quad_shift_;
      for (int64_t v = 0; v < panel.vecs; ++v) {
        const int64_t col = Min(panel.col + v * kLanes, cols_ - 1), at = group * n_ + col_ + col;
        if (v % 2 == 0) parameters_.Prefetch(at + (panel.quads >> quad_shift_) * n_);
        SetParameters(panel, span, v, parameters_.Scales(at, cols_ - col),
                      parameters_.Zeros(at, cols_ - col));
      }
    }
  }

  void LoadTransposedParameters(const Panel panel) const {
    const Panels d = *this;
    const int64_t width = panel.vecs * kLanes, end = panel.first + panel.quads;
    // This panel's share of the next columns' parameters.
    for (int64_t i = panel.first * width >> quad_shift_; i < end * width >> quad_shift_; i += 32) {
      d.parameters_.Prefetch((col_ + panel.col + width) * groups_ + i);
    }
    for (int64_t v = 0; v < panel.vecs; ++v) {
      for (int64_t quad = panel.first; quad < end;) {
        // Up to 16 groups of each column become a vector of columns for each group.
        const int64_t group = quad >> d.quad_shift_,
                      count = Min(16, ((end - 1) >> d.quad_shift_) + 1 - group);
        Ints given[2][kLanes][16 / kLanes], turned[2][16];
        for (int r = 0; r < kLanes; ++r) {
          const int64_t at =
              (d.col_ + Min(panel.col + v * kLanes + r, d.cols_ - 1)) * d.groups_ + group;
          JQ_UNROLL for (int i = 0; i < 16 / kLanes; ++i) {
            const int64_t from = Min(at + i * kLanes, d.n_ * d.groups_),
                          left = d.n_ * d.groups_ - from;
            given[0][r][i] = (Ints)d.parameters_.Scales(from, left);
            given[1][r][i] = d.parameters_.Zeros(from, left);
          }
        }
        JQ_UNROLL for (int i = 0; i < 2; ++i) {
          Transpose(given[i], 64, count, [&](int word, Ints lanes) { turned[i][word] = lanes; });
        }
        for (int64_t i; quad < end && (i = (quad >> d.quad_shift_) - group) < count;
             quad += d.span_) {
          d.SetParameters(panel, (quad - panel.first) >> __builtin_ctzll(d.span_), v,
                          (Floats)turned[0][i], turned[1][i]);
        }
      }
    }
  }

  // Reads kLanes rows of 16 words, and gives `take` at least the first `count` columns of them.
  template <class Take>
  static JQ_INLINE void Transpose(const void* rows, int64_t stride, int64_t count,
                                  const Take& take) {
    Ints chunks[4][4];
    JQ_UNROLL for (int r = 0; r < 4; ++r) {
      Isa::LoadChunks(static_cast<const uint8_t*>(rows) + r * stride, 4 * stride, chunks[r]);
    }
    JQ_UNROLL for (int c = 0; c < 4; ++c) {
      if (4 * c >= count) break;
      Ints words[4] = {chunks[0][c], chunks[1][c], chunks[2][c], chunks[3][c]};
      Isa::TransposeWords(words);
      JQ_UNROLL for (int j = 0; j < 4; ++j) take(4 * c + j, words[j]);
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
        const int64_t k = 4 * (panel.first + q), col = panel.col + v * kLanes;
        if (__builtin_expect(k + 4 <= d.bytes_ && col + kBytes <= d.cols_, 1)) {
          JQ_UNROLL for (int i = 0; i < 4; ++i) quads[i] =
              Load<Ints>(d.w_ + (k + i) * d.w_stride_ + col);
        } else {
          JQ_UNROLL for (int i = 0; i < 4; ++i) {
            quads[i] =
                LoadUpTo<Ints>(d.w_ + Min(k + i, d.bytes_ - 1) * d.w_stride_ + col, d.cols_ - col);
          }
        }
        Isa::InterleaveBytes(quads);
        if constexpr (A::kGrouped) Unscramble(quads);  // Otherwise the totals are.
        JQ_UNROLL for (int j = 0; j < 4; ++j) d.Place(quads[j], q, v + j, panel);
      }
    }
  }

  void PackTransposed(const Panel panel) const {
    const Panels d = *this;
    for (int64_t v = 0, col = panel.col; v < panel.vecs; ++v, col += kLanes) {
      for (int64_t q = 0; q < panel.quads; q += 16) {
        const int64_t k = 4 * (panel.first + q);
        const uint8_t* w = d.w_ + col * d.w_stride_ + k;
        int64_t stride = d.w_stride_;
        uint8_t padded[kLanes][64];
        if (__builtin_expect(col + kLanes > d.cols_ || k + 64 > d.bytes_, 0)) {
          std::memset(padded, 0, sizeof padded);
          for (int r = 0; r < Min(kLanes, d.cols_ - col); ++r) {
            std::memcpy(padded[r], w + r * stride, Min(64, d.bytes_ - k));
          }
          w = padded[0], stride = 64;
        }
        Transpose(w, stride, panel.quads - q,
                  [&](int i, Ints quads)
                      __attribute__((always_inline)) { d.Place(quads, q + i, v, panel); });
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
        JQ_UNROLL for (int j = 0; j < 4; ++j) sums[j] =
            A::Mac(sums[j], w[j / kTileVecs * strip + j % kTileVecs], x);
      }
      JQ_UNROLL for (int j = 0; j < 4; ++j) totals[j / kTileVecs * tile + j % kTileVecs] += sums[j];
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
  __attribute__((noinline)) void PackingTile(const Work& given, const uint8_t* w,
                                             Prefetcher& next) const {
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
