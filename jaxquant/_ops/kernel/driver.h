// The tiling driver, compiled once per instruction set.
#pragma once

#include "panels.h"
#include "stream.h"

namespace jaxquant {
namespace {

template <class Isa, class Use>
auto WithArithmetic(const Problem& p, const Use& use) {
  if (p.levels && p.integer) return use(IntegerNibbles<Isa>(p));
  if (p.levels) return use(FloatNibbles<Isa>(p));
  if constexpr (Isa::kSaturates) {
    if (p.integer && !p.crowded && p.m > kStreamRows) return use(SplitBytes<Isa>(p));
  }
  if (p.integer) return use(IntegerBytes<Isa>(p));
  if (p.scales) return use(FloatBytes<Isa, true>(p));
  return use(FloatBytes<Isa, false>(p));
}

template <class Isa>
int64_t Prepare(const Problem& p, int64_t row, void* scratch) {
  return WithArithmetic<Isa>(
      p, [&](auto a) { return Rows<Isa, decltype(a)>(p, 0).Prepare(p, row, scratch); });
}

template <class Isa>
void Multiply(const Problem& p, const Block& b, void* scratch) {
  WithArithmetic<Isa>(p, [&](auto a) {
    using A = decltype(a);
    if constexpr (!A::kSplit) {
      if (Streams<Isa, A>::Takes(p)) return Streams<Isa, A>(p, b, scratch).Run(p.m);
    }
    Panels<Isa, A>(p, b, scratch).Run(p.m <= kFewRows);
  });
}

}  // namespace
}  // namespace jaxquant
