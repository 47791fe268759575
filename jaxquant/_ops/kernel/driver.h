// The tiling driver, compiled once per instruction set and type of x.
#pragma once

#include "held_rows.h"
#include "panels.h"
#include "split_dots.h"
#include "stream.h"

namespace jaxquant {
namespace {

template <class Isa, bool kInteger, class Use>
auto WithArithmetic(const Problem& p, const Use& use) {
  if constexpr (kInteger) {
    if (p.levels) return use(IntegerNibbles<Isa>(p));
    if constexpr (Isa::kSaturates) {
      if (!p.crowded && p.m > kStreamRows) return use(SplitBytes<Isa>(p));
    }
    return use(IntegerBytes<Isa>(p));
  } else {
    if (p.levels && AreShort(p.levels)) return use(FloatNibbles<Isa, typename Isa::ShortTable>(p));
    if (p.levels) return use(FloatNibbles<Isa, typename Isa::Table>(p));
    if (p.scales) return use(FloatBytes<Isa, true>(p));
    return use(FloatBytes<Isa, false>(p));
  }
}

template <class Isa, bool kInteger>
int64_t Prepare(const Problem& p, int64_t row, void* scratch) {
  return WithArithmetic<Isa, kInteger>(
      p, [&](auto a) { return Rows<Isa, decltype(a)>(p, 0).Prepare(p, row, scratch); });
}

template <class Isa, class A>
void InPanels(const Problem& p, const Block& b, void* scratch) {
  const Panels<Isa, A> all(p, b, scratch);
  if (p.few || !A::kInteger || !all.Holds() || p.n < 64 || p.k < 256) return all.Run(p.few);
  // Scaled sums gain so much from a held pass that many rows take it too, a few at a time.
  Block some = b;
  for (int64_t turns = CeilDiv(b.rows, 2 * kFewRows); turns; --turns, some.row += some.rows) {
    some.rows = (b.row + b.rows - some.row) / turns;
    Panels<Isa, A>(p, some, scratch).Run(true);
  }
}

template <class Isa, bool kInteger>
void Multiply(const Problem& p, const Block& b, void* scratch) {
  WithArithmetic<Isa, kInteger>(p, [&](auto a) {
    using A = decltype(a);
    if constexpr (A::kSplit) {
      if (IsSplitInDots<Isa>(p)) return SplitDots<Isa, A>(p, b, scratch).Run();
    } else {
      if (Streams<Isa, A>::Takes(p)) return Streams<Isa, A>::Run(p, b, scratch);
    }
    if constexpr (kHoldsRows<A>) {
      if (HeldRows<Isa, A>::Takes(p)) return HeldRows<Isa, A>(p, b, scratch).Run();
    }
    InPanels<Isa, A>(p, b, scratch);
  });
}

template <class Isa>
constexpr Kernel kForFloats{Prepare<Isa, false>, Multiply<Isa, false>, true};
template <class Isa>
constexpr Kernel kForIntegers{Prepare<Isa, true>,
                              Multiply<Isa, true>,
                              true,
                              2 * kFewRows,
                              Isa::kSaturates ? kFewRows : 2 * kFewRows,
                              Isa::kSaturates ? 8 : 32};

}  // namespace
}  // namespace jaxquant
