// What both ways of tiling share: where one block of a product lies, and how to read it.
#pragma once

#include "results.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
struct Operands {
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  using Vec = typename A::Vec;
  using Total = typename A::Total;
  using Word = typename A::Word;
  static constexpr int kLanes = sizeof(Ints) / 4, kBytes = sizeof(Ints);
  static constexpr int kPlanes = A::kPlanes, kCodes = A::kCodes;
  // The quads in one turn of a tile's loop, without groups. SplitBytes multiplies them in pairs,
  // and a small tile of whole quads needs four to pay for its loop.
  static constexpr int kTurnQuads = kPlanes == 1 && Isa::kTileVecs == 2 ? 4 : A::kSplit ? 2 : 1;

  Operands(const Problem& p, const Block& b, void* scratch)
      : arithmetic_(p),
        x_(p, b.row),
        parameters_(p),
        w_(p.w + b.col * (p.transposed ? p.w_stride : 1)),
        w_end_(p.w + (p.transposed ? p.n : CeilDiv(p.k, kCodes / 4)) * p.w_stride),
        results_(p, b),
        scratch_(static_cast<char*>(scratch)),
        rows_(b.rows),
        col_(b.col),
        cols_(b.cols),
        first_(b.begin / kCodes),
        end_(CeilDiv(b.end, kCodes)),
        bytes_(CeilDiv(p.k, kCodes / 4)),
        n_(p.n),
        w_stride_(p.w_stride),
        groups_(p.groups),
        span_(A::kGrouped ? Span(p) / kCodes : kTurnQuads),
        quad_shift_(p.group_shift - (kCodes == 8 ? 3 : 2)),
        transposed_(p.transposed),
        opens_(b.begin == b.first),
        closes_(b.end == b.first + b.depth),
        goes_on_(closes_ && p.wide && b.depth == p.k && b.col + b.cols < p.n),
        fetching_(p.fetching) {}

  static JQ_INLINE Vec Splat(const uint32_t* word) { return Load<Word>(word) - Vec{}; }

  // The bytes from `at` to the end of the weight. Reading past the end of a row costs less than
  // stopping there.
  JQ_INLINE int64_t Readable(const uint8_t* at) const { return w_end_ - at; }

  template <class V>
  static JQ_INLINE void Unscramble(V v[4]) {
    Ints bits[4] = {(Ints)v[0], (Ints)v[1], (Ints)v[2], (Ints)v[3]};
    Isa::Unscramble(bits);
    JQ_UNROLL for (int j = 0; j < 4; ++j) v[j] = (V)bits[j];
  }

  A arithmetic_;
  Rows<Isa, A> x_;
  Parameters<Isa> parameters_;
  const uint8_t *w_, *w_end_;
  Results<Isa, A> results_;
  char* scratch_;
  int64_t rows_, col_, cols_;
  int64_t first_, end_;  // In quads, as span_ is
  int64_t bytes_;        // Along k
  int64_t n_, w_stride_, groups_, span_;
  int quad_shift_;  // From a quad to its group
  bool transposed_;
  bool opens_, closes_;  // Whether this stretch is the block's first, and its last
  bool goes_on_;         // Whether, as a rule, the top of the next columns comes after it
  Fetching fetching_;
};

}  // namespace
}  // namespace jaxquant
