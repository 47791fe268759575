// The only pass over a whole panel of the weight, which is decoded into registers and not stored.
//
// Sixteen vectors of it are held while all of x meets them, and the totals of one strip stay in the
// first cache.
#pragma once

#include "packing_tiles.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
struct HeldPasses : PackingPasses<Isa, A> {
  using Base = PackingPasses<Isa, A>;
  using Base::arithmetic_, Base::rows_, Base::w_stride_, Base::transposed_, Base::span_,
      Base::fetching_, Base::Splat;
  using Base::Base, Base::kLanes, Base::kBytes, Base::kPlanes, Base::kCodes, Base::kScaledSums;
  using typename Base::Ints, typename Base::Floats, typename Base::Vec, typename Base::Panel,
      typename Base::Work, typename Base::Ahead;
  // It takes 32 registers. Bytes times int8 need too little decoding to gain.
  static constexpr bool kHolds = kBytes == 64 && (!A::kInteger || A::kGrouped);

  // This is measured on Zen 5 alone. Floats that fit one tile need no totals in memory, and bytes
  // of a (k, n) weight gain only in held_rows.h.
  JQ_INLINE bool Holds() const {
    if (!kHolds || !fetching_.into_first) return false;
    if (kScaledSums) return span_ == kQuads;
    return rows_ > Base::kPackingRows && (transposed_ || kCodes == 8);
  }

  JQ_INLINE void HeldPass(const Work& work, const Panel& panel, Ahead& next) const {
    if constexpr (kHolds) {
      transposed_ ? Pass<true>(work, panel, next) : Pass<false>(work, panel, next);
    }
  }

 private:
  // What is held: for sums that are scaled, a whole span. kQuads are read at once.
  static constexpr int kSteps = kScaledSums ? kMaxSpan / 4 : 4, kVecs = 16 / kSteps;
  static constexpr int kQuads = CeilDiv(kSteps, kPlanes);
  using Held = Vec[kSteps][kVecs];

  template <bool kTransposed>
  JQ_OUTLINE void Pass(Work work, const Panel panel, Ahead& next) const {
    Base::UnpackParameters(panel, true);
    [[maybe_unused]] Ints turned[Base::kTurnedQuads][4];
    Ahead ahead = next;
    const A arithmetic = arithmetic_;
    const int64_t stride = w_stride_, lead = Base::Lead(), rows = rows_;
    const int shift = __builtin_ctzll(span_);
    const uint8_t* corner = Base::template Corner<kTransposed>(panel);
    int64_t first_span = 0;
    do {
      const uint8_t* w = corner;
      for (int64_t q = 0; q < panel.quads; q += kQuads) {
        JQ_UNROLL for (int turn = 0; turn < kQuads * kPlanes / Base::kTurn; ++turn) {
          Base::template Fetch<Base::kLoneTurns>(ahead, work);
        }
        const int64_t at = first_span + 4 * (q >> shift);
        Held held;
        if constexpr (!kTransposed && !A::kInteger && kCodes == 8) {
          JQ_UNROLL for (int step = 0; step < kPlanes; step += kSteps) {
            LookUpRows(arithmetic, w, stride, lead, panel, at, held);
            Add(held, work, q * kPlanes + step, 0, rows, nullptr);
          }
          continue;
        }
        Ints quads[kQuads][4];
        if (kTransposed && q % Base::kTurnedQuads == 0) Base::Turn(corner + 4 * q, turned);
        JQ_UNROLL for (int i = 0; i < kQuads; ++i) {
          Base::template TakeQuads<kTransposed>(w, stride, lead, turned[q % Base::kTurnedQuads + i],
                                                quads[i]);
        }
        JQ_UNROLL for (int vec = 0; vec < 4; vec += kVecs) {
          JQ_UNROLL for (int step = 0; step < kQuads * kPlanes; step += kSteps) {
            JQ_UNROLL for (int j = 0; j < kVecs; ++j) {
              Vec planes[kQuads * kPlanes];  // The compiler decodes only those that are held.
              JQ_UNROLL for (int i = 0; i < kQuads; ++i) {
                Base::Decode(arithmetic, quads[i][vec + j], panel, at + vec + j,
                             planes + i * kPlanes);
              }
              JQ_UNROLL for (int s = 0; s < kSteps; ++s) held[s][j] = planes[step + s];
            }
            Add(held, work, q * kPlanes + step, vec, rows, panel.scales + at + vec);
          }
        }
      }
      corner += kBytes, first_span += panel.SpanAt(0, 4);
    } while (work.NextStrip());
    next = ahead;
  }

  // Two rows of a (k, n) weight's 4-bit codes, as floats, which spares making quads. Moves `w` on.
  static JQ_INLINE void LookUpRows(const A& arithmetic, const uint8_t*& w, int64_t stride,
                                   int64_t lead, const Panel& panel, int64_t at, Held held) {
    JQ_UNROLL for (int s = 0; s < kSteps; s += 2, w += stride) {
      Prefetch<kFirstCache>(Address(w) + lead);
      JQ_UNROLL for (int j = 0; j < kVecs; ++j) {
        Vec planes[kPlanes];
        Base::Decode(arithmetic, Isa::WidenSigned(Load<typename Isa::Quarters>(w + j * kLanes)),
                     panel, at + j, planes);
        held[s][j] = planes[0], held[s + 1][j] = planes[1];
      }
    }
  }

  // Each row of x, from `step` on, meets what is held of the vectors from `vec` on.
  static JQ_INLINE void Add(const Held held, const Work& work, int64_t step, int vec, int64_t rows,
                            const Floats* span_scales) {
    [[maybe_unused]] Floats scales[kVecs];
    JQ_UNROLL for (int j = 0; j < kVecs * kScaledSums; ++j) scales[j] = span_scales[j];
    const uint32_t *x = work.x + step, *start = work.starts + step / kSteps;
    Floats* totals = work.totals + vec;
    for (; rows; --rows, x += work.x_stride, start += work.x_stride, totals += 4) {
      Vec sums[kVecs];
      JQ_UNROLL for (int j = 0; j < kVecs; ++j) {
        sums[j] = kScaledSums ? Splat(start) : (Vec)totals[j];
      }
      JQ_UNROLL for (int s = 0; s < kSteps; ++s) {
        JQ_UNROLL for (int j = 0; j < kVecs; ++j) {
          sums[j] = TileMac<Isa, A>(sums[j], held[s][j], Splat(x + s));
        }
      }
      JQ_UNROLL for (int j = 0; j < kVecs; ++j) {
        totals[j] = kScaledSums ? totals[j] + A::Finish(sums[j]) * scales[j] : A::Finish(sums[j]);
      }
    }
  }
};

}  // namespace
}  // namespace jaxquant
