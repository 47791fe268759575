// Few rows of x: the weight is used as it comes from memory. This picks the loop.
#pragma once

#include "apart_dots.h"
#include "apart_rows.h"
#include "stream_dots.h"
#include "stream_pairs.h"
#include "stream_rows.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
struct Streams {
  static constexpr int kBytes = sizeof(typename A::Vec);
  // Whether signed codes, widened in order, beat unpacking. On NEON that is unmeasured.
  static constexpr bool kWidensInPasses = !A::kInteger && !A::kGrouped && kBytes >= 32;

  // Bytes that are multiplied as they are, or widened in order, need no unpacking. So an (n, k)
  // weight is streamed past more rows, in passes, if its own are long enough to pay for summing
  // the lanes.
  static bool Takes(const Problem& p) {
    if (IsStreamed<Isa, A>(p)) return true;
    if (!p.transposed) return false;
    if (A::kPlanes == 1) return p.m <= Min(20, p.k / 64);
    return kWidensInPasses && !p.is_unsigned && p.m <= Min(kBytes == 64 ? 18 : 12, p.k / 48);
  }

  static void Run(const Problem& p, const Block& b, void* scratch) {
    static_assert(kStreamRows == 4);
    if constexpr (A::kPlanes == 1) {
      if (p.m > kStreamRows) return InPasses<4>(p, b, scratch);
    } else if constexpr (kWidensInPasses) {
      // The fewest passes, and then the fewest rows that are multiplied twice. On Zen 5, one more
      // pass costs less than two such rows.
      const bool even = kBytes == 64 && p.fetching.into_first && p.m == 16;
      const int64_t each = even ? 4 : CeilDiv(p.m, CeilDiv(p.m, 6));
      if (each == 6) return InPasses<6>(p, b, scratch);
      if (each == 5) return InPasses<5>(p, b, scratch);
      if (p.m > kStreamRows) return InPasses<4>(p, b, scratch);
    }
    p.m == 1   ? Apart<1>(p, b, scratch)
    : p.m == 2 ? Apart<2>(p, b, scratch)
    : p.m == 3 ? Apart<3>(p, b, scratch)
               : Apart<4>(p, b, scratch);
  }

  // From places far apart, where that measured faster, and otherwise in one stream.
  template <int M, bool kFlips = true>
  static void Apart(const Problem& p, const Block& b, void* scratch) {
    if constexpr (kWideBytes<A>) {
      if (!p.fetching.into_first) return Stream<M>(p, b, scratch);
      if constexpr (!A::kInteger && kFlips) {
        if (!p.is_unsigned) return Apart<M, false>(p, b, scratch);
      }
      if constexpr (!A::kInteger || M < 4) {
        if (p.transposed) return ApartDots<Isa, A, M, kFlips>(p, b, scratch).Run();
      }
      if constexpr (M > 1) {
        using ByRows = ApartRows<Isa, A, M, kFlips>;
        if (!p.transposed && ByRows::Takes(p)) return ByRows(p, b, scratch).Run(b);
      }
    }
    Stream<M>(p, b, scratch);
  }

  template <int M>
  static void InPasses(const Problem& p, const Block& b, void* scratch) {
    StreamDots<Isa, A, M, A::kInteger, true>(p, b, scratch).Run();
  }

  // Where codes may be widened in order, signed ones have loops of their own, without the flip.
  template <int M, bool kFlips = true>
  static void Stream(const Problem& p, const Block& b, void* scratch) {
    if constexpr (!A::kInteger && !A::kGrouped && M <= 2 && kFlips) {
      if (!p.is_unsigned) return Stream<M, false>(p, b, scratch);
    }
    if constexpr (kTilesInOrder<A> && M > 2) {
      if (p.transposed && !p.is_unsigned) return StreamDots<Isa, A, M, false>(p, b, scratch).Run();
    }
    if (p.transposed) return StreamDots<Isa, A, M, kFlips>(p, b, scratch).Run();
    if constexpr (kWideBytes<A> && M == 1) {
      using Pairs = StreamPairs<Isa, A, kFlips>;
      if (Pairs::Takes(p)) return Pairs(p, b, scratch).Run();
    }
    const StreamRows<Isa, A> rows(p, b, scratch);
    // Widening to floats takes too long to gain from more rows in narrow vectors.
    if constexpr (!A::kGrouped && (A::kInteger || kBytes == 64)) {
      if (p.along) return rows.template Run<M, 2, kFlips || !InOrder<A>(2 * M), true>();
    }
    // Floats, narrow vectors and fewer rows gain little from this, or lose.
    if constexpr (!A::kGrouped && A::kInteger && kBytes == 64 && M > 2) {
      if (p.fetching.eight_rows) return rows.template Run<M, 2, kFlips>();
    }
    rows.template Run<M, 1, kFlips>();
  }
};

}  // namespace
}  // namespace jaxquant
