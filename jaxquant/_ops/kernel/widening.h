// Two ways for a stream to widen ungrouped 8-bit codes in fewer steps than their arithmetic takes.
//
// Both take the rows of a (k, n) weight as they lie, and leave totals that Restore puts into the
// order of InterleaveBytes. They serve vectors below 512 bits, where arithmetic limits a stream.
#pragma once

#include "arithmetic.h"

namespace jaxquant {
namespace {

template <class A>
constexpr bool kNarrowBytes = !A::kGrouped && sizeof(typename A::Vec) < 64;
template <class A>
constexpr bool kRaised = kNarrowBytes<A> && !A::kInteger;
template <class A>
constexpr bool kPaired = kNarrowBytes<A> && A::kInteger && A::kPlanes == 2;

// For a float x. One shuffle moves a code to the top of its lane, where it keeps its sign but is
// 2^24 times too large. Scaling the sums back changes no bit.
template <class Isa>
struct Raised {
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;

  // Gives the factor that the sums of a prepared row need. If they could overflow, the row is
  // scaled in their place, which loses only values 2^166 times smaller than its largest.
  static float Prepare(uint32_t* x, int64_t length) {
    constexpr uint32_t kHuge = (127 + 64) << 23;  // The bits of 2^64
    uint32_t huge = 0;
    for (int64_t i = 0; i < length; ++i) huge |= (x[i] & 0x7fffffff) >= kHuge;
    if (!huge) return 0x1p-24f;
    for (int64_t i = 0; i < length; ++i) Store(x + i, Load<float>(x + i) * 0x1p-24f);
    return 1;
  }

  // Byte b of each lane.
  static JQ_INLINE Floats Byte(Ints codes, int b) {
    static constexpr uint32_t kFirstBytes[] = {0, 4, 8, 12, 0, 4, 8, 12};
    const Ints to_top = (Load<Ints>(kFirstBytes) + b) << 24 | 0x808080;
    return ToFloats<Isa>(b == 3 ? codes & 0xff000000 : Isa::ShuffleBytes(codes, to_top));
  }

  static JQ_INLINE void Restore(Floats totals[4], float factor) {
    Ints bits[4];
    JQ_UNROLL for (int j = 0; j < 4; ++j) bits[j] = (Ints)(totals[j] * factor);
    Isa::TransposeWords(bits);
    JQ_UNROLL for (int j = 0; j < 4; ++j) totals[j] = (Floats)bits[j];
  }
};

// For an int8 x without VNNI. Two neighbouring codes are multiplied as one 16-bit number: 256 times
// the second, signed, plus the first, unsigned. The second is also multiplied alone, so its share
// can be taken off the totals. They wrap, so they stay exact.
template <class Isa>
struct Paired {
  using Ints = typename Isa::Ints;

  // `flip` makes codes unsigned. Rows 0 and 2 meet the first word of a quad of x; see Isa::Pack.
  static JQ_INLINE void Gather(Ints rows[4], uint32_t flip) {
    JQ_UNROLL for (int i = 0; i < 4; ++i) rows[i] ^= flip ^ 0x80008000;
    JQ_UNROLL for (int p = 0; p < 2; ++p) Isa::PairHalves(rows[p], rows[p + 2]);
  }

  // Plane p for the jth vector of totals.
  static JQ_INLINE Ints Plane(const Ints pairs[4], int j, int p) {
    typedef int16_t Halves __attribute__((vector_size(sizeof(Ints))));
    const Ints both = pairs[j / 2 * 2 + p];
    return j % 2 ? (Ints)((Halves)both >> 8) : both;
  }

  // `start` will be added to every total, though only unsigned codes need it.
  static JQ_INLINE void Restore(Ints totals[4], uint32_t start) {
    JQ_UNROLL for (int j = 0; j < 4; j += 2) {
      totals[j] -= totals[j + 1] << 8, totals[j + 1] -= start;
      Isa::PairWords(totals[j], totals[j + 1]);
    }
  }
};

}  // namespace
}  // namespace jaxquant
