#include "amx_panels.h"
#include "amx_stream.h"

namespace jaxquant {
namespace {

int64_t Prepare(const Problem& p, int64_t row, void* scratch) {
  return Rows<AmxVectors, AmxBytes>(p, 0).Prepare(p, row, scratch);
}

template <int kBands = 1>
void Multiply(const Problem& p, const Block& b, void* scratch) {
  if constexpr (kBands * Bands::kSide <= kFewRows) {
    if (p.m > kBands * Bands::kSide) return Multiply<kBands + 1>(p, b, scratch);
    if (!p.transposed) return AmxSquares<kBands>(p, b, scratch).Run();
    if (AmxDots<kBands>::Fits(p)) return AmxDots<kBands>(p, b, scratch).Run();
  }
  AmxPanels(p, b, scratch).Run();
}

}  // namespace

const Kernel kAmx{Prepare, Multiply};

}  // namespace jaxquant
