// A few rows of x times a (k, n) weight of bytes, whose rows are taken from four places far apart.
//
// Each place is then read in the order of memory, from page to page, which Zen 5 fetches faster
// than it does the neighbouring rows of stream_rows.h. For one row of x, stream_pairs.h is as fast,
// and faster within a model.
#pragma once

#include "block.h"

namespace jaxquant {
namespace {

template <class Isa, class A, int M, bool kFlips>
struct ApartRows : Operands<Isa, A> {
  using Base = Operands<Isa, A>;
  using Base::arithmetic_, Base::x_, Base::w_, Base::scratch_, Base::cols_, Base::first_,
      Base::end_, Base::bytes_, Base::w_stride_, Base::opens_, Base::closes_, Base::results_,
      Base::Readable, Base::Unscramble;
  using Base::Base, Base::kLanes, Base::kBytes, Base::kPlanes;
  using typename Base::Ints, typename Base::Vec;
  using X = typename A::X;
  static constexpr int64_t kLead = 1792;  // The bytes that each place is fetched ahead

  // Longer rows do better eight at a time, as their sums crowd the first cache. Floats are added in
  // another order here, so the choice must not follow the block, whose width follows the threads.
  static bool Takes(const Problem& p) { return p.n <= (A::kInteger ? 8192 / M : 4096); }

  // A stretch of the block's depth stands for a quarter as many rows in each of its quarters.
  JQ_OUTLINE void Run(const Block& b) const {
    const ApartRows d = *this;
    Vec* totals = reinterpret_cast<Vec*>(scratch_);
    const int64_t padded = RoundUp(cols_, kBytes), gap = CeilDiv(b.depth, 4);
    if (opens_) std::memset(totals, 0, 4 * M * padded);
    // From column `turn` on, the fetching is one row further down, past other blocks' columns.
    const int64_t skip = w_stride_ - cols_, lead = kLead + kLead / cols_ * skip;
    const int64_t turn = skip ? cols_ - kLead % cols_ : padded;
    for (int64_t quad = d.first_; quad < d.end_; ++quad) {
      const int64_t k = b.first + (quad - b.first / 4);
      const uint8_t* w[4];  // Rows past the end meet zeros of x.
      JQ_UNROLL for (int i = 0; i < 4; ++i) w[i] =
          d.w_ + Min(k + i * gap, d.bytes_ - 1) * d.w_stride_;
      Vec x[M][kPlanes];
      d.Gather(k, gap, x);
      const int64_t whole = d.Readable(w[3]) < padded ? d.cols_ / kBytes * kBytes : padded;
      // A test of `turn` in the inner loop would cost it up to a seventh.
      for (int64_t col = 0, stop = Min(turn, whole), ahead = lead; col < whole;
           stop = whole, ahead += skip) {
        for (; col < stop; col += kBytes) {
          JQ_UNROLL for (int i = 0; i < 4; ++i) Prefetch<kFirstCache>(Address(w[i] + col) + ahead);
          d.Add(w, col, kBytes, x, totals + col / kLanes * M);
        }
      }
      if (whole < padded) d.Add(w, whole, d.cols_ - whole, x, totals + whole / kLanes * M);
    }
    for (int64_t col = 0; closes_ && col < cols_; col += kBytes) {
      for (int m = 0; m < M; ++m, totals += 4) {
        if constexpr (A::kInteger) Unscramble(totals);
        const auto results = results_[m];
        for (int j = 0; j < 4; ++j)
          results.Write(col + j * kLanes, totals[j], cols_ - col - j * kLanes);
      }
    }
  }

  // For each row of x, the planes of the quad that meets the four places.
  JQ_INLINE void Gather(int64_t k, int64_t gap, Vec x[M][kPlanes]) const {
    JQ_UNROLL for (int m = 0; m < M; ++m) {
      const X* row = reinterpret_cast<const X*>(x_.Planes(m));
      X quad[4];
      JQ_UNROLL for (int i = 0; i < 4; ++i) quad[i] = Load<X>(row + k + i * gap);
      JQ_UNROLL for (int p = 0; p < kPlanes; ++p) x[m][p] = A::Pack(quad, p) - Vec{};
    }
  }

  // One vector of bytes from each place.
  JQ_INLINE void Add(const uint8_t* const w[4], int64_t col, int64_t valid, const Vec x[M][kPlanes],
                     Vec* sums) const {
    Vec codes[4];
    if constexpr (A::kInteger) {
      JQ_UNROLL for (int i = 0; i < 4; ++i) codes[i] =
          LoadUpTo<Ints>(w[i] + col, valid) ^ arithmetic_.flip;
      Isa::InterleaveBytes(codes);
    }
    JQ_UNROLL for (int j = 0; j < 4; ++j) {
      if constexpr (!A::kInteger) {
        JQ_UNROLL for (int i = 0; i < 4; ++i) codes[i] =
            WidenInOrder<Isa, A, kFlips>(w[i] + col, j, valid);
      }
      JQ_UNROLL for (int m = 0; m < M; ++m) {
        Vec sum = sums[4 * m + j];
        if constexpr (A::kInteger) {
          sum = A::Mac(sum, codes[j], x[m][0]);
        } else {
          JQ_UNROLL for (int i = 0; i < 4; ++i) sum = A::Mac(sum, codes[i], x[m][i]);
        }
        sums[4 * m + j] = sum;
      }
    }
  }
};

}  // namespace
}  // namespace jaxquant
