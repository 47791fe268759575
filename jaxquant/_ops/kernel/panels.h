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

  void Unpack(const Panel& panel, bool whole) const {
    if (transposed_) {
      if constexpr (A::kGrouped) {
        const bool inside = (n_ - col_ - panel.col - panel.vecs * kLanes) * groups_ >= 16;
        inside ? LoadTransposedParameters<true>(panel) : LoadTransposedParameters<false>(panel);
      }
      return PackTransposed(panel);
    }
    if constexpr (A::kGrouped) whole ? LoadParameters<true>(panel) : LoadParameters<false>(panel);
    whole ? Pack<true>(panel) : Pack<false>(panel);
  }

  JQ_INLINE void SetParameters(const Panel& panel, int64_t at, Floats scale, Ints zero) const {
    zero += arithmetic_.zero;
    panel.scales[at] = scale;
    panel.zeros[at] = kScaledSums ? (kNibbleLift - zero) * 0x01010101 : (Ints)ToFloats<Isa>(zero);
  }

  // kWhole says that no read can pass the end, which spares the checks.
  template <bool kWhole>
  JQ_OUTLINE void LoadParameters(const Panel panel) const {
    const Parameters<Isa> parameters = parameters_;
    const int64_t ahead = (panel.quads >> quad_shift_) * n_, strip = panel.SpanAt(0, kTileVecs);
    const int64_t n = n_, cols = cols_ - panel.col, first = col_ + panel.col;
    for (int64_t span = 0, spans = CeilDiv(panel.quads, span_); span < spans; ++span) {
      const int64_t from = ((panel.first + span * span_) >> quad_shift_) * n + first;
      for (int64_t v = 0, at = span * kTileVecs; v < panel.vecs;
           v += 4, at += 4 / kTileVecs * strip) {
        JQ_UNROLL for (int j = 0; j < 4; ++j) {
          const int64_t col = kWhole ? (v + j) * kLanes : Min((v + j) * kLanes, cols - 1);
          const int64_t left = kWhole ? kLanes : cols - col;
          if (j * kLanes % 32 == 0) parameters.Prefetch(from + col + ahead);
          SetParameters(panel, at + Beside(j, strip), parameters.Scales(from + col, left),
                        parameters.Zeros(from + col, left));
        }
      }
    }
  }

  template <bool kWhole>
  JQ_OUTLINE void LoadTransposedParameters(const Panel panel) const {
    const Parameters<Isa> parameters = parameters_;
    const int64_t width = panel.vecs * kLanes, end = panel.first + panel.quads;
    const int64_t groups = groups_, total = n_ * groups, span = span_, shift = quad_shift_;
    // This panel's share of the next columns' parameters.
    for (int64_t i = panel.first * width >> shift; i < end * width >> shift; i += 32) {
      parameters.Prefetch((col_ + panel.col + width) * groups + i);
    }
    for (int64_t v = 0; v < panel.vecs; ++v) {
      for (int64_t quad = panel.first, at = panel.SpanAt(0, v); quad < end;) {
        // Up to 16 groups of each column become a vector of columns for each group.
        const int64_t group = quad >> shift, count = Min(16, ((end - 1) >> shift) + 1 - group);
        Ints given[2][kLanes][16 / kLanes], turned[2][16];
        int64_t from = (col_ + panel.col + v * kLanes) * groups + group;
        for (int r = 0; r < kLanes; ++r, from += groups) {
          JQ_UNROLL for (int i = 0; i < 16 / kLanes; ++i) {
            const int64_t own = kWhole ? from + i * kLanes : Min(from + i * kLanes, total);
            const int64_t left = kWhole ? kLanes : total - own;
            given[0][r][i] = (Ints)parameters.Scales(own, left);
            given[1][r][i] = parameters.Zeros(own, left);
          }
        }
        JQ_UNROLL for (int i = 0; i < 2; ++i) {
          Transpose(given[i], 64, count, [&](int word, Ints lanes) { turned[i][word] = lanes; });
        }
        for (int64_t i; quad < end && (i = (quad >> shift) - group) < count;
             quad += span, at += kTileVecs) {
          SetParameters(panel, at, (Floats)turned[0][i], turned[1][i]);
        }
      }
    }
  }

  // How far the jth of four vectors lies from the first, in strips of this length.
  static JQ_INLINE int64_t Beside(int j, int64_t strip) {
    return j / kTileVecs * strip + j % kTileVecs;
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

  // `at` is where the panel has these quads' scales and zero points.
  static JQ_INLINE void Place(const A& arithmetic, Ints quads, Vec* to, const Panel& panel,
                              int64_t at) {
    Vec planes[kPlanes];
    arithmetic.Spread(quads, planes);
    if constexpr (A::kGrouped) {
      const Ints zero = panel.zeros[at];
      const Floats scale = panel.scales[at];
      JQ_UNROLL for (int p = 0; p < kPlanes; ++p) {
        if constexpr (A::kInteger) {
          planes[p] += zero;
        } else {
          planes[p] = (planes[p] - (Floats)zero) * scale;
        }
      }
    }
    JQ_UNROLL for (int p = 0; p < kPlanes; ++p) to[p * kTileVecs] = planes[p];
  }

  // Both fill whole spans. The quads past the end meet zeros of x.
  template <bool kWhole>
  JQ_OUTLINE void Pack(const Panel panel) const {
    const A arithmetic = arithmetic_;
    const int64_t strip = panel.At(0, kTileVecs), spans = panel.SpanAt(0, kTileVecs);
    const int64_t stride = w_stride_, last = bytes_ - 1, cols = cols_ - panel.col,
                  width = panel.vecs * kLanes;
    const int shift = __builtin_ctzll(span_);
    const uint8_t* corner = w_ + panel.col;
    for (int64_t q = 0, count = CeilDiv(panel.quads, span_) * span_; q < count; ++q) {
      const int64_t k = 4 * (panel.first + q);
      const uint8_t* w[4];
      JQ_UNROLL for (int i = 0; i < 4; ++i) w[i] =
          corner + (kWhole ? k + i : Min(k + i, last)) * stride;
      Vec* to = panel.planes + q * kPlanes * kTileVecs;
      for (int64_t col = 0, at = (q >> shift) * kTileVecs; col < width; col += kBytes) {
        Ints quads[4];
        JQ_UNROLL for (int i = 0; i < 4; ++i) quads[i] =
            LoadUpTo<Ints>(w[i] + col, kWhole ? kBytes : cols - col);
        Isa::InterleaveBytes(quads);
        if constexpr (A::kGrouped) Unscramble(quads);  // Otherwise the totals are.
        JQ_UNROLL for (int j = 0; j < 4; ++j)
            Place(arithmetic, quads[j], to + Beside(j, strip), panel, at + Beside(j, spans));
        to += 4 / kTileVecs * strip, at += 4 / kTileVecs * spans;
      }
    }
  }

  JQ_OUTLINE void PackTransposed(const Panel panel) const {
    const A arithmetic = arithmetic_;
    const int64_t cols = cols_, bytes = bytes_, w_stride = w_stride_;
    const int shift = __builtin_ctzll(span_);
    for (int64_t v = 0, col = panel.col; v < panel.vecs; ++v, col += kLanes) {
      const int64_t at = panel.SpanAt(0, v);
      Vec* to = panel.planes + panel.At(0, v);
      for (int64_t q = 0; q < panel.quads; q += 16, to += 16 * kPlanes * kTileVecs) {
        const int64_t k = 4 * (panel.first + q);
        const uint8_t* w = w_ + col * w_stride + k;
        int64_t stride = w_stride;
        uint8_t padded[kLanes][64];
        if (__builtin_expect(col + kLanes > cols || k + 64 > bytes, 0)) {
          std::memset(padded, 0, sizeof padded);
          for (int r = 0; r < Min(kLanes, cols - col); ++r) {
            std::memcpy(padded[r], w + r * stride, Min(64, bytes - k));
          }
          w = padded[0], stride = 64;
        }
        Transpose(w, stride, A::kGrouped ? panel.quads - q : 16,
                  [&](int i, Ints quads) __attribute__((always_inline)) {
                    Place(arithmetic, quads, to + i * kPlanes * kTileVecs, panel,
                          at + ((q + i) >> shift) * kTileVecs);
                  });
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
