// A few rows of x times an (n, k) weight: dot products along its rows, as they come from memory.
#pragma once

#include "block.h"

namespace jaxquant {
namespace {

// M rows of x, or with kPasses any more, M at a time.
template <class Isa, class A, int M, bool kFlips, bool kPasses = false>
struct StreamDots : Operands<Isa, A> {
  using Base = Operands<Isa, A>;
  using Base::arithmetic_, Base::x_, Base::parameters_, Base::w_, Base::scratch_, Base::rows_,
      Base::col_, Base::cols_, Base::bytes_, Base::n_, Base::w_stride_, Base::groups_,
      Base::quad_shift_, Base::fetching_, Base::results_;
  using Base::Base, Base::kLanes, Base::kBytes, Base::kPlanes;
  using typename Base::Ints, typename Base::Floats, typename Base::Vec, typename Base::Total;
  static constexpr bool kTiled = kPasses ? !A::kInteger : kTilesInOrder<A> && M > 2;  // AddInOrder
  // Rows of the weight. A pass has as many sums as a tile, which is all that registers can hold.
  static constexpr int kAtOnce = kPasses ? 6 * Isa::kTileVecs / M : M <= 2 || kTiled ? 4 : 2;
  static constexpr bool kNarrow = kPasses && A::kInteger && kAtOnce < M;

  // Inlined, its speed would move by up to a tenth with changes to the code around it.
  JQ_OUTLINE void Run() const {
    // Each vector of kAtOnce rows fetches its share of what comes next. Passes have enough to
    // multiply that fetching by pages gains nothing.
    constexpr int kLines = CeilDiv(kAtOnce * kBytes, kPasses && A::kInteger ? 128 : 64);
    const int64_t passes = kPasses ? CeilDiv(rows_, M) : 1, pace = kAtOnce * kBytes / passes;
    const StreamDots d = *this;  // A local copy stays in registers across the stores.
    const int64_t whole = bytes_ / kBytes, converted = kAtOnce * groups_ + 32;  // With slack
    float* scales = reinterpret_cast<float*>(scratch_);
    float* zeros = scales + converted;
    // Each lane's group, counting from the vector's first. In the last, lanes can pass the end.
    Ints groups{}, last_groups{};
    for (int i = 0; A::kGrouped && i < kLanes; ++i) {
      groups[i] = i >> quad_shift_;
      last_groups[i] = Min(groups[i], Max(groups_ - 1 - (whole * kLanes >> quad_shift_), 0));
    }
    [[maybe_unused]] volatile Ints flip;  // In a register, it would take the place of a sum.
    if constexpr (kNarrow) flip = arithmetic_.flip + Ints{};
    const int64_t size = cols_ * w_stride_;  // The block's rows are contiguous.
    Fetching how = fetching_;
    how.by_pages &= !kPasses;
    const int64_t lead = Max(kAtOnce * w_stride_, how.past_caches ? kStreamLead / 2 : kStreamLead);
    Prefetcher<kLines> ahead(w_, lead, size, size, how, pace);
    for (int64_t col = 0, owed = 0; col < d.cols_; col += kAtOnce) {
      const int64_t count = Min(kAtOnce, d.cols_ - col);
      if constexpr (A::kGrouped) d.Convert(col, count, scales, zeros);
      // The rest of the share: for a last, partial vector, and for rounding the pace.
      owed += kAtOnce * d.w_stride_ - whole * passes * pace;
      for (; owed > 0; owed -= pace) ahead.template Next<!kPasses>();
      for (int64_t pass = 0; pass < passes; ++pass) {
        const int64_t row = kPasses ? Min(pass * M, d.rows_ - M) : 0;
        Total totals[kAtOnce][M] = {};
        auto accumulate = [&](int64_t v, int64_t valid, Ints lanes) __attribute__((always_inline)) {
          if constexpr (kNarrow) return d.AddNarrow(col, count, row, v, valid, flip, totals);
          if constexpr (kTiled) return d.AddInOrder(col, count, row, v, valid, totals);
          JQ_UNROLL for (int r = 0; r < kAtOnce; ++r) {
            const int64_t own = Min(r, count - 1);
            Vec planes[kPlanes];
            d.Spread(d.w_ + (col + own) * d.w_stride_ + v * kBytes, valid, planes);
            JQ_UNROLL for (int m = 0; m < M; ++m) {
              Vec sum{};
              if constexpr (!A::kGrouped) sum = totals[r][m];
              JQ_UNROLL for (int p = 0; p < kPlanes; ++p) {
                sum = A::Mac(sum, planes[p],
                             Load<Vec>(d.x_.Planes(row + m) + (v * kPlanes + p) * kLanes));
              }
              if constexpr (A::kGrouped) {
                const int64_t at = own * d.groups_ + (v * kLanes >> d.quad_shift_);
                Floats unscaled = A::Finish(sum);
                if constexpr (kHasZeros<A>) {
                  unscaled -= Isa::Permute(Load<Floats>(zeros + at), lanes) *
                              Load<Floats>(d.x_.Sums(m) + v * kLanes);
                }
                totals[r][m] += Isa::Permute(Load<Floats>(scales + at), lanes) * unscaled;
              } else {
                totals[r][m] = sum;
              }
            }
          }
        };
        for (int64_t v = 0; v < whole; ++v) {
          ahead.template Next<!kPasses>();
          accumulate(v, kBytes, groups);
        }
        if (d.bytes_ % kBytes) {
          const uint8_t* last = d.w_ + (col + count - 1) * d.w_stride_ + whole * kBytes;
          accumulate(whole, d.Readable(last), last_groups);
        }
        JQ_UNROLL for (int r = 0; r < kAtOnce; ++r) {
          JQ_UNROLL for (int m = 0; m < M; ++m) {
            auto sum = SumLanes(totals[r][m]);
            if constexpr (kRaised<A> && !kPasses) sum *= Load<float>(d.x_.Last(m));
            if (r < count) Store(d.results_.At(row + m) + col + r, sum);
          }
        }
      }
    }
    results_.FinishInPlace(rows_, cols_);
  }

  // One vector of a pass in 16 registers: twelve for sums, three for the weight and one for x.
  JQ_INLINE void AddNarrow(int64_t col, int64_t count, int64_t row, int64_t v, int64_t valid,
                           Ints flip, Total totals[kAtOnce][M]) const {
    Ints w[kAtOnce];
    JQ_UNROLL for (int r = 0; r < kAtOnce; ++r) {
      w[r] = LoadUpTo<Ints>(w_ + (col + Min(r, count - 1)) * w_stride_ + v * kBytes, valid) ^ flip;
    }
    AddTile(w, row, v, totals);
  }

  // One vector of bytes from each row of the weight, a quarter at a time.
  JQ_INLINE void AddInOrder(int64_t col, int64_t count, int64_t row, int64_t v, int64_t valid,
                            Total totals[kAtOnce][M]) const {
    JQ_UNROLL for (int p = 0; p < kPlanes; ++p) {
      Vec w[kAtOnce];
      JQ_UNROLL for (int r = 0; r < kAtOnce; ++r) {
        w[r] = WidenInOrder<Isa, A, kFlips>(w_ + (col + Min(r, count - 1)) * w_stride_ + v * kBytes,
                                            p, valid);
      }
      AddTile(w, row, v * kPlanes + p, totals);
    }
  }

  // A vector from each row of the weight, times vector `at` of M rows of x.
  JQ_INLINE void AddTile(const Vec w[kAtOnce], int64_t row, int64_t at,
                         Total totals[kAtOnce][M]) const {
    JQ_UNROLL for (int m = 0; m < M; ++m) {
      const Vec x = Load<Vec>(x_.Planes(row + m) + at * kLanes);
      JQ_UNROLL for (int r = 0; r < kAtOnce; ++r) totals[r][m] =
          TileMac<Isa, A>(totals[r][m], w[r], x);
    }
  }

  // The parameters of `count` rows of the weight, as floats.
  JQ_INLINE void Convert(int64_t col, int64_t count, float* scales, float* zeros) const {
    const int64_t first = (col_ + col) * groups_, left = n_ * groups_ - first;
    const auto convert = [&](int64_t i, int64_t valid) __attribute__((always_inline)) {
      Store(scales + i, parameters_.Scales(first + i, valid));
      if constexpr (kHasZeros<A>) {
        Store(zeros + i, ToFloats<Isa>(arithmetic_.Zero(parameters_.Zeros(first + i, valid))));
      }
    };
    // 16 at a time, which is a cache line of float32 scales.
    for (int64_t i = 0; i < count * groups_; i += 16) {
      parameters_.Prefetch(first + i + kAtOnce * groups_ + kStreamLead / 16);
      if (i + 16 <= left) {
        JQ_UNROLL for (int j = 0; j < 16; j += kLanes) convert(i + j, kLanes);
      } else {
        for (int64_t j = i; j < left; j += kLanes) convert(j, left - j);
      }
    }
  }

  JQ_INLINE void Spread(const uint8_t* w, int64_t valid, Vec planes[kPlanes]) const {
    if constexpr (InOrder<A>(M)) {
      JQ_UNROLL for (int p = 0; p < kPlanes; ++p) planes[p] =
          WidenInOrder<Isa, A, kFlips>(w, p, valid);
    } else if constexpr (kRaised<A>) {
      const Ints quads = LoadUpTo<Ints>(w, valid) ^ (kFlips ? arithmetic_.flip : 0);
      JQ_UNROLL for (int p = 0; p < kPlanes; ++p) planes[p] = Raised<Isa>::Byte(quads, p);
    } else {
      arithmetic_.Spread(LoadUpTo<Ints>(w, valid), planes);
    }
  }
};

}  // namespace
}  // namespace jaxquant
