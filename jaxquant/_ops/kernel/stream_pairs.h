// One row of x times a (k, n) weight of bytes, which is read two rows at a time.
//
// That takes twice the loads and stores of sums that stream_rows.h does. But the reading follows
// the order of memory more closely, so fewer of the fetched lines must wait in the first cache.
#pragma once

#include "block.h"

namespace jaxquant {
namespace {

template <class Isa, class A, bool kFlips>
struct StreamPairs : Operands<Isa, A> {
  using Base = Operands<Isa, A>;
  using Base::arithmetic_, Base::x_, Base::w_, Base::scratch_, Base::cols_, Base::first_,
      Base::end_, Base::w_stride_, Base::opens_, Base::closes_, Base::results_, Base::Splat,
      Base::Unscramble;
  using Base::Base, Base::kLanes, Base::kBytes;
  using typename Base::Ints, typename Base::Vec;

  // This is measured on Zen 5 alone. The sums of longer rows would crowd the first cache.
  static bool Takes(const Problem& p) {
    return p.fetching.into_first && !p.along && p.n <= 4096 && p.n % kBytes == 0 && p.k % 4 == 0;
  }

  JQ_OUTLINE void Run() const {
    const StreamPairs d = *this;
    Vec* const totals = reinterpret_cast<Vec*>(scratch_);
    if (opens_) std::memset(totals, 0, 4 * cols_);
    const int64_t lead = Max(2, CeilDiv(kStreamLead, cols_)) * w_stride_;
    Prefetcher<2> ahead(w_ + 4 * first_ * w_stride_, lead, cols_, w_stride_, Fetching{false, true});
    for (int64_t k = 4 * d.first_; k < 4 * d.end_; k += 2) {
      // An int8 x meets one byte of each lane at a time, so the jth sums are of every fourth
      // column.
      Vec x[2][4];
      JQ_UNROLL for (int i = 0; i < 2; ++i) {
        JQ_UNROLL for (int j = 0; j < 4; ++j) {
          if constexpr (A::kInteger) {
            x[i][j] = (uint32_t{reinterpret_cast<const uint8_t*>(d.x_.Planes(0))[k + i]} << 8 * j) +
                      Ints{};
          } else {
            x[i][j] = Splat(d.x_.Planes(0) + k + i);
          }
        }
      }
      const uint8_t* w = d.w_ + k * d.w_stride_;
      for (Vec *sums = totals, *end = sums + d.cols_ / kLanes; sums < end; sums += 4, w += kBytes) {
        ahead.Next();
        Vec codes[2][4];
        JQ_UNROLL for (int i = 0; i < 2; ++i) {
          JQ_UNROLL for (int j = 0; j < 4; ++j) {
            codes[i][j] = WideCodes<Isa, kFlips>(d.arithmetic_, w + i * d.w_stride_, j, kBytes);
          }
        }
        JQ_UNROLL for (int j = 0; j < 4; ++j) {
          sums[j] = A::Mac(A::Mac(sums[j], codes[0][j], x[0][j]), codes[1][j], x[1][j]);
        }
      }
    }
    const auto results = results_[0];
    for (int64_t col = 0; closes_ && col < cols_; col += kBytes) {
      Vec* sums = totals + col / kLanes;
      if constexpr (A::kInteger) Isa::TransposeWords(sums), Unscramble(sums);
      for (int j = 0; j < 4; ++j) results.Write(col + j * kLanes, sums[j], kLanes);
    }
  }
};

}  // namespace
}  // namespace jaxquant
