// Unpacks a piece of the weight, from either orientation, into the order that a tile reads.
#pragma once

#include "block.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
struct Unpacker : Operands<Isa, A> {
  using Base = Operands<Isa, A>;
  using Base::arithmetic_, Base::parameters_, Base::w_, Base::col_, Base::cols_, Base::span_,
      Base::bytes_, Base::n_, Base::w_stride_, Base::groups_, Base::quad_shift_, Base::transposed_,
      Base::Unscramble, Base::Readable;
  using Base::Base, Base::kLanes, Base::kBytes, Base::kPlanes;
  using typename Base::Ints, typename Base::Floats, typename Base::Vec;
  static constexpr int kTileVecs = Isa::kTileVecs;
  static constexpr bool kScaledSums = A::kGrouped && A::kInteger;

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

  void Unpack(const Panel& panel, bool whole) const {
    UnpackParameters(panel, whole);
    transposed_ ? PackTransposed(panel) : whole ? Pack<true>(panel) : Pack<false>(panel);
  }

  JQ_INLINE void UnpackParameters(const Panel& panel, bool whole) const {
    if constexpr (A::kGrouped) {
      if (!transposed_) return whole ? LoadParameters<true>(panel) : LoadParameters<false>(panel);
      const bool inside = (n_ - col_ - panel.col - panel.vecs * kLanes) * groups_ >= 16;
      inside ? LoadTransposedParameters<true>(panel) : LoadTransposedParameters<false>(panel);
    }
  }

  // Writes a row of the block, given its total for each vector of the panels.
  template <class TotalOf>
  JQ_INLINE void WriteRow(int64_t row, const TotalOf& total_of) const {
    const auto results = this->results_[row];
    // Stores that miss the cache would otherwise wait for each other.
    const uintptr_t later = this->results_.After(row, 4);
    const int64_t cols = cols_;
    const bool scrambled = !A::kGrouped && !transposed_;
    int64_t col = 0;
    for (uint64_t vec = 0; col + kBytes <= cols; col += kBytes, vec += 4) {
      typename A::Total sums[4];
      JQ_UNROLL for (int i = 0; i < 4 * kBytes; i += 64) Prefetch(later + 4 * col + i);
      JQ_UNROLL for (int j = 0; j < 4; ++j) sums[j] = total_of(vec + j);
      if (scrambled) Unscramble(sums);
      JQ_UNROLL for (int j = 0; j < 4; ++j) results.Write(col + j * kLanes, sums[j], kLanes);
    }
    for (; col < cols; col += kLanes) {
      Prefetch(later + 4 * col);
      results.Write(col, total_of(col / kLanes), cols - col);
    }
  }

  JQ_INLINE void SetParameters(const Panel& panel, int64_t at, Floats scale, Ints zero) const {
    zero = arithmetic_.Zero(zero);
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
  static JQ_INLINE void Decode(const A& arithmetic, Ints quads, const Panel& panel, int64_t at,
                               Vec planes[kPlanes]) {
    arithmetic.Spread(quads, planes);
    if constexpr (A::kGrouped) {
      const Ints zero = panel.zeros[at];
      const Floats scale = panel.scales[at];
      JQ_UNROLL for (int p = 0; p < kPlanes; ++p) {
        if constexpr (A::kInteger) {
          planes[p] += zero;
        } else {
          planes[p] = (kHasZeros<A> ? planes[p] - (Floats)zero : planes[p]) * scale;
        }
      }
    }
  }

  static JQ_INLINE void Place(const A& arithmetic, Ints quads, Vec* to, const Panel& panel,
                              int64_t at) {
    Vec planes[kPlanes];
    Decode(arithmetic, quads, panel, at, planes);
    JQ_UNROLL for (int p = 0; p < kPlanes; ++p) to[p * kTileVecs] = planes[p];
  }

  // Both fill whole spans. The quads past the end meet zeros of x.
  template <bool kWhole>
  JQ_OUTLINE void Pack(const Panel panel) const {
    const A arithmetic = arithmetic_;
    const int64_t strip = panel.At(0, kTileVecs), spans = panel.SpanAt(0, kTileVecs);
    const int64_t stride = w_stride_, last = bytes_ - 1, width = panel.vecs * kLanes;
    const int shift = __builtin_ctzll(span_);
    const uint8_t* corner = w_ + panel.col;
    const int64_t cols = cols_ - panel.col;
    const int64_t deep_end = panel.quads > 16 ? 4 * (panel.first + panel.quads) : 0;
    for (int64_t q = 0, count = CeilDiv(panel.quads, span_) * span_; q < count; ++q) {
      const int64_t k = 4 * (panel.first + q);
      const uint8_t* w[4];
      JQ_UNROLL for (int i = 0; i < 4; ++i) w[i] =
          corner + (kWhole ? k + i : Min(k + i, last)) * stride;
      // A deep panel's rows share cache sets, and have evicted each other since their fetch.
      for (int64_t col = 0; k + 32 < deep_end && col < width; col += 64) {
        JQ_UNROLL for (int i = 0; i < 4; ++i) Prefetch(Address(w[i]) + 32 * stride + col);
      }
      Vec* to = panel.planes + q * kPlanes * kTileVecs;
      for (int64_t col = 0, at = (q >> shift) * kTileVecs; col < width; col += kBytes) {
        Ints quads[4];
        JQ_UNROLL for (int i = 0; i < 4; ++i) quads[i] =
            LoadUpTo<Ints>(w[i] + col, kWhole ? kBytes : Readable(w[3] + col));
        Isa::InterleaveBytes(quads);
        // Otherwise the totals are. In order, the vectors past the last column can be left out.
        if (A::kGrouped || (!kWhole && col + kBytes > cols)) Unscramble(quads);
        JQ_UNROLL for (int j = 0; j < 4; ++j)
            Place(arithmetic, quads[j], to + Beside(j, strip), panel, at + Beside(j, spans));
        to += 4 / kTileVecs * strip, at += 4 / kTileVecs * spans;
      }
    }
  }

  // Up to 64 bytes of up to kLanes rows of an (n, k) weight, and zeros beyond the block.
  void CopyCorner(int64_t col, int64_t k, uint8_t (&to)[kLanes][64]) const {
    std::memset(to, 0, sizeof to);
    for (int r = 0; r < Min(kLanes, cols_ - col); ++r) {
      std::memcpy(to[r], w_ + (col + r) * w_stride_ + k, Min(64, bytes_ - k));
    }
  }

  JQ_OUTLINE void PackTransposed(const Panel panel) const {
    const A arithmetic = arithmetic_;
    const int64_t cols = cols_, w_stride = w_stride_;
    const int shift = __builtin_ctzll(span_);
    for (int64_t v = 0, col = panel.col; v < panel.vecs; ++v, col += kLanes) {
      const int64_t at = panel.SpanAt(0, v);
      Vec* to = panel.planes + panel.At(0, v);
      for (int64_t q = 0; q < panel.quads; q += 16, to += 16 * kPlanes * kTileVecs) {
        const int64_t k = 4 * (panel.first + q);
        const uint8_t* w = w_ + col * w_stride + k;
        int64_t stride = w_stride;
        uint8_t padded[kLanes][64];
        if (__builtin_expect(col + kLanes > cols || Readable(w) < (kLanes - 1) * stride + 64, 0)) {
          CopyCorner(col, k, padded);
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
};

}  // namespace
}  // namespace jaxquant
