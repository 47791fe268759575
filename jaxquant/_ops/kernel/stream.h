// Few rows of x: the weight is used as it comes from memory. This picks the loop.
#pragma once

#include "stream_dots.h"
#include "stream_rows.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
struct Streams {
  // Bytes that are multiplied as they are need no unpacking, so an (n, k) weight is streamed past
  // more rows, in several passes, if its rows are long enough to pay for summing the lanes.
  static bool Takes(const Problem& p) {
    return IsStreamed<Isa, A>(p) || (A::kPlanes == 1 && p.transposed && p.m <= Min(20, p.k / 64));
  }

  static void Run(const Problem& p, const Block& b, void* scratch) {
    static_assert(kStreamRows == 4);
    if constexpr (A::kPlanes == 1) {
      if (p.m > kStreamRows) return StreamDots<Isa, A, 4, true, true>(p, b, scratch).Run();
    }
    p.m == 1   ? Stream<1>(p, b, scratch)
    : p.m == 2 ? Stream<2>(p, b, scratch)
    : p.m == 3 ? Stream<3>(p, b, scratch)
               : Stream<4>(p, b, scratch);
  }

  // With one or two rows of floats, signed codes have loops of their own, which spare the flip.
  template <int M, bool kFlips = true>
  static void Stream(const Problem& p, const Block& b, void* scratch) {
    if constexpr (!A::kInteger && !A::kGrouped && M <= 2 && kFlips) {
      if (!p.is_unsigned) return Stream<M, false>(p, b, scratch);
    }
    if (p.transposed) return StreamDots<Isa, A, M, kFlips>(p, b, scratch).Run();
    const StreamRows<Isa, A> rows(p, b, scratch);
    // Widening to floats takes too long to gain from more rows in narrow vectors.
    if constexpr (!A::kGrouped && (A::kInteger || sizeof(typename A::Vec) == 64)) {
      if (p.along) return rows.template Run<M, 2, kFlips || !InOrder<A>(2 * M), true>();
    }
    // Floats, narrow vectors and fewer rows gain little from this, or lose.
    if constexpr (!A::kGrouped && A::kInteger && sizeof(typename A::Vec) == 64 && M > 2) {
      if (p.fetching.eight_rows) return rows.template Run<M, 2, kFlips>();
    }
    rows.template Run<M, 1, kFlips>();
  }
};

}  // namespace
}  // namespace jaxquant
