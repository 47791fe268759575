// A few rows of x times an (n, k) weight of bytes, whose rows are taken from places far apart.
//
// See apart_rows.h for why. The sums are those of stream_dots.h, to the bit.
#pragma once

#include "block.h"

namespace jaxquant {
namespace {

template <class Isa, class A, int M, bool kFlips>
struct ApartDots : Operands<Isa, A> {
  using Base = Operands<Isa, A>;
  using Base::arithmetic_, Base::x_, Base::w_, Base::cols_, Base::bytes_, Base::w_stride_,
      Base::results_, Base::Readable;
  using Base::Base, Base::kLanes, Base::kBytes, Base::kPlanes;
  using typename Base::Vec;
  // Two are fetched fastest, but floats need more sums to keep the multipliers busy.
  static constexpr int kPlaces = A::kInteger ? 2 : 4;
  static constexpr int64_t kLead = kStreamLead / kPlaces;

  JQ_OUTLINE void Run() const {
    const ApartDots d = *this;
    const int64_t gap = CeilDiv(cols_, kPlaces), whole = bytes_ / kBytes * kBytes;
    for (int64_t first = 0; first < gap; ++first) {
      int64_t cols[kPlaces];  // The last may be multiplied more than once.
      const uint8_t* w[kPlaces];
      JQ_UNROLL for (int i = 0; i < kPlaces; ++i) {
        cols[i] = Min(first + i * gap, d.cols_ - 1), w[i] = d.w_ + cols[i] * d.w_stride_;
      }
      Vec sums[kPlaces][M] = {};
      const auto add = [&](int64_t k, int64_t valid) __attribute__((always_inline)) {
        JQ_UNROLL for (int i = 0; i < kPlaces; ++i)
            Prefetch<kFirstCache>(Address(w[i] + k) + kLead);
        JQ_UNROLL for (int p = 0; p < kPlanes; ++p) {
          JQ_UNROLL for (int i = 0; i < kPlaces; ++i) {
            const Vec codes = WideCodes<Isa, kFlips>(d.arithmetic_, w[i] + k, p, valid);
            JQ_UNROLL for (int m = 0; m < M; ++m) {
              const Vec x = Load<Vec>(d.x_.Planes(m) + k / 4 * kPlanes + p * kLanes);
              sums[i][m] = A::Mac(sums[i][m], codes, x);
            }
          }
        }
      };
      for (int64_t k = 0; k < whole; k += kBytes) add(k, kBytes);
      if (whole < d.bytes_) add(whole, d.Readable(w[kPlaces - 1] + whole));
      JQ_UNROLL for (int i = 0; i < kPlaces; ++i) {
        JQ_UNROLL for (int m = 0; m < M; ++m)
            Store(d.results_.At(m) + cols[i], SumLanes(sums[i][m]));
      }
    }
    results_.FinishInPlace(M, cols_);
  }
};

}  // namespace
}  // namespace jaxquant
