// The first pass over a whole panel of the weight, which unpacks the panel as it multiplies.
//
// The unpacking then hides behind the multiplications. The sums are those of Unpack and Tiles.
#pragma once

#include "tiles.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
struct PackingPasses : Passes<Isa, A> {
  using Base = Passes<Isa, A>;
  using Base::arithmetic_, Base::w_, Base::rows_, Base::w_stride_, Base::transposed_, Base::span_,
      Base::fetching_;
  using Base::Base, Base::kLanes, Base::kBytes, Base::kPlanes, Base::kTileVecs, Base::kTurn;
  using typename Base::Ints, typename Base::Vec, typename Base::Panel, typename Base::Work,
      typename Base::Ahead;
  // Each takes 32 registers, and floats also a multiplication that splats x from memory.
  static constexpr bool kPacksBytes = kPlanes == 1 && kTileVecs == 4;
  static constexpr bool kPacksFloats = !A::kInteger && kBytes == 64;
  // The most rows of x in this pass. A block of bytes that is not streamed has more.
  static constexpr int kPackingRows = kPacksFloats ? Base::kTileRows : kStreamRows;
  static_assert(!A::kSplit || kPackingRows == Base::kTileRows);
  // For floats, a panel of an (n, k) weight must be one strip of this depth.
  static constexpr int kTurnedQuads = 16;

  // This is one of `fetchers` passes that fetch, unless that is 0.
  JQ_INLINE void PackingPass(const Work& work, const Panel& panel, int64_t fetchers,
                             Ahead& next) const {
    if constexpr (kPacksFloats) {
      transposed_ ? PackFloatsFor<true>(work, panel, next)
                  : PackFloatsFor<false>(work, panel, next);
    } else if constexpr (kPacksBytes) {
      if constexpr (!A::kSplit) {
        if (!fetchers) return PackBytes<kNone>(work, panel, next);
      }
      fetchers == 2 ? PackBytes<kAll>(work, panel, next) : PackBytes<kSome>(work, panel, next);
    }
  }

 protected:
  // For a (k, n) weight.
  template <Turns kTurns>
  JQ_OUTLINE void PackBytes(Work work, const Panel& panel, Ahead& next) const {
    Ahead ahead = next;
    const A arithmetic = arithmetic_;
    const int64_t stride = w_stride_, lead = Lead();
    const uint8_t* corner = Corner<false>(panel);
    do {
      const uint8_t* w = corner;
      const auto pack = [&](int64_t s) __attribute__((always_inline)) {
        Base::template Fetch<kTurns>(ahead, work);
        JQ_UNROLL for (int step = 0; step < kTurn; ++step) {
          Ints quads[4];
          ReadQuads(w, stride, lead, quads);
          Vec* to = work.strip + 4 * (s + step);
          JQ_UNROLL for (int j = 0; j < 4; ++j) arithmetic.Spread(quads[j], to + j);
        }
      };
      Base::template Tile<kPackingRows, kTileVecs>(work, 0, work.steps, 0, pack);
      corner += kBytes;
    } while (work.NextStrip());
    next = ahead;
  }

  template <bool kTransposed>
  JQ_INLINE void PackFloatsFor(const Work& work, const Panel& panel, Ahead& next) const {
    static_assert(kStreamRows == 4 && kPackingRows == 6);
    if (rows_ == 5) return PackFloats<5, true, kTransposed>(work, panel, next);
    if (rows_ == 6) return PackFloats<6, true, kTransposed>(work, panel, next);
    PackFloats<6, false, kTransposed>(work, panel, next);
  }

  // One vector of quads is decoded at a time, since the planes of all four would not fit beside
  // the sums. With kAlone no other pass follows, so they are not stored.
  template <int M, bool kAlone, bool kTransposed>
  JQ_OUTLINE void PackFloats(Work work, const Panel panel, Ahead& next) const {
    Base::UnpackParameters(panel, true);
    [[maybe_unused]] Ints turned[kTurnedQuads][4];
    if constexpr (kTransposed) Turn(Corner<true>(panel), turned);
    Ahead ahead = next;
    const A arithmetic = arithmetic_;
    const int64_t stride = w_stride_, lead = Lead();
    const int shift = __builtin_ctzll(span_);
    const uint8_t* corner = Corner<kTransposed>(panel);
    int64_t at = 0;
    do {
      const uint8_t* w = corner;
      Vec sums[M][4] = {};
      for (int64_t q = 0; q < panel.quads; ++q) {
        Ints quads[4];
        TakeQuads<kTransposed>(w, stride, lead, turned[kTransposed * q], quads);
        JQ_UNROLL for (int turn = 0; turn < kPlanes / kTurn; ++turn) {
          Base::template Fetch<kAlone ? Base::kLoneTurns : kAll>(ahead, work);
        }
        JQ_UNROLL for (int j = 0; j < 4; ++j) {
          Vec planes[kPlanes];
          Base::Decode(arithmetic, quads[j], panel, at + 4 * (q >> shift) + j, planes);
          JQ_UNROLL for (int p = 0; p < kPlanes; ++p) {
            const int64_t s = q * kPlanes + p;
            if constexpr (!kAlone) work.strip[4 * s + j] = planes[p];
            JQ_UNROLL for (int m = 0; m < M; ++m) {
              sums[m][j] = Isa::FmaSplat(sums[m][j], planes[p], work.x + m * work.x_stride + s);
            }
          }
        }
      }
      JQ_UNROLL for (int m = 0; m < M; ++m) {
        JQ_UNROLL for (int j = 0; j < 4; ++j) work.totals[4 * m + j] += sums[m][j];
      }
      corner += kBytes, at += panel.SpanAt(0, 4);
    } while (work.NextStrip());
    next = ahead;
  }

  template <bool kTransposed>
  JQ_INLINE const uint8_t* Corner(const Panel& panel) const {
    const int64_t k = 4 * panel.first;
    return w_ + (kTransposed ? panel.col * w_stride_ + k : k * w_stride_ + panel.col);
  }

  JQ_OUTLINE void Turn(const uint8_t* corner, Ints (&turned)[kTurnedQuads][4]) const {
    for (int j = 0; j < 4; ++j) {
      const uint8_t* w = corner + j * kLanes * w_stride_;
      Base::Transpose(w, w_stride_, kTurnedQuads, [&](int q, Ints quads) { turned[q][j] = quads; });
    }
  }

  // These rows stall a core even when its second cache holds them. Intel's does best to fetch
  // later rows, and AMD's the next strip.
  JQ_INLINE int64_t Lead() const { return fetching_.by_pages ? 8 * w_stride_ : 64; }

  // The next quads of a strip, in the order of a panel's: read from `w`, or already `turned`.
  template <bool kTransposed>
  static JQ_INLINE void TakeQuads(const uint8_t*& w, int64_t stride, int64_t lead,
                                  const Ints turned[4], Ints quads[4]) {
    if constexpr (kTransposed) {
      JQ_UNROLL for (int j = 0; j < 4; ++j) quads[j] = turned[j];
    } else {
      ReadQuads(w, stride, lead, quads);
      if constexpr (A::kGrouped) Base::Unscramble(quads);
    }
  }

  // Moves `w` on by four rows.
  static JQ_INLINE void ReadQuads(const uint8_t*& w, int64_t stride, int64_t lead, Ints quads[4]) {
    JQ_UNROLL for (int i = 0; i < 4; ++i, w += stride) {
      Prefetch<kFirstCache>(Address(w) + lead);
      quads[i] = Load<Ints>(w);
    }
    Isa::InterleaveBytes(quads);
  }
};

}  // namespace
}  // namespace jaxquant
