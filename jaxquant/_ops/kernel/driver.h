// The tiling driver, compiled once per instruction set.
#pragma once

#include "panels.h"
#include "stream.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
void Run(const Problem& p, const Block& b, void* scratch) {
  if (p.m <= kStreamRows) return Streams<Isa, A>(p, b, scratch).Run(p.m);
  Panels<Isa, A>(p, b, scratch).Run(p.m <= kFewRows);
}

template <class Isa>
void Prepare(const Problem& p, int64_t row, void* scratch) {
  if (p.levels && p.integer) return Rows<Isa, IntegerNibbles<Isa>>(p, 0).Prepare(p, row, scratch);
  if (p.levels) return Rows<Isa, FloatNibbles<Isa>>(p, 0).Prepare(p, row, scratch);
  if (p.integer) return Rows<Isa, IntegerBytes<Isa>>(p, 0).Prepare(p, row, scratch);
  if (p.scales) return Rows<Isa, FloatBytes<Isa, true>>(p, 0).Prepare(p, row, scratch);
  Rows<Isa, FloatBytes<Isa, false>>(p, 0).Prepare(p, row, scratch);
}

template <class Isa>
void Multiply(const Problem& p, const Block& b, void* scratch) {
  if (p.levels && p.integer) return Run<Isa, IntegerNibbles<Isa>>(p, b, scratch);
  if (p.levels) return Run<Isa, FloatNibbles<Isa>>(p, b, scratch);
  if (p.integer) return Run<Isa, IntegerBytes<Isa>>(p, b, scratch);
  if (p.scales) return Run<Isa, FloatBytes<Isa, true>>(p, b, scratch);
  Run<Isa, FloatBytes<Isa, false>>(p, b, scratch);
}

}  // namespace
}  // namespace jaxquant
