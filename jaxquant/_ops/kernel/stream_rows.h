// A few rows of x times a (k, n) weight, whose rows are added up as they come from memory.
#pragma once

#include "block.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
struct StreamRows : Operands<Isa, A> {
  using Base = Operands<Isa, A>;
  using Base::arithmetic_, Base::x_, Base::parameters_, Base::w_, Base::scratch_, Base::col_,
      Base::cols_, Base::first_, Base::end_, Base::span_, Base::n_, Base::w_stride_,
      Base::quad_shift_, Base::fetching_, Base::opens_, Base::closes_, Base::results_, Base::Splat,
      Base::Unscramble, Base::Readable;
  using Base::Base, Base::kLanes, Base::kBytes, Base::kPlanes;
  using typename Base::Ints, typename Base::Floats, typename Base::Vec, typename Base::Total;
  using Ahead = Prefetcher<kBytes / 16>;
  static constexpr int64_t kChunk = 1024;  // Columns

  // kQuads times four of the weight's rows are added to sums in the cache.
  // Grouped codes go a span and a chunk of columns at a time, whose sums are then scaled.
  // With kAlong each row is fetched as it is read, and otherwise all are, in the order of memory.
  template <int M, int kQuads, bool kFlips, bool kAlong = false>
  JQ_OUTLINE void Run() const {
    static_assert(kQuads == 1 || (kQuads == 2 && !A::kGrouped));
    const int64_t vecs = CeilDiv(cols_, kBytes) * 4 * M;
    // Nothing is fetched while sums are scaled, which for an int8 x on Zen 5 must be brief.
    const bool brief = A::kInteger && kBytes == 64 && fetching_.into_first;
    const int64_t chunk = !A::kGrouped ? cols_ : brief ? kChunk / 4 : kChunk;
    Total* totals = reinterpret_cast<Total*>(scratch_);
    Vec* sums = reinterpret_cast<Vec*>(totals + A::kGrouped * vecs);
    if (opens_) std::memset(totals, 0, vecs * kBytes);
    if (A::kGrouped) std::memset(sums, 0, kChunk / kLanes * M * kBytes);
    const int64_t lead = Max(4 * (A::kGrouped ? span_ : kQuads), CeilDiv(kStreamLead, cols_));
    Ahead ahead(w_ + 4 * first_ * w_stride_, lead * w_stride_, cols_, w_stride_, fetching_);
    // Before this quad, no read can pass the end of the weight.
    const int64_t spare = Readable(w_) - CeilDiv(cols_, kBytes) * kBytes;
    const int64_t safe = spare < 0 ? 0 : (spare / w_stride_ + 1) / (4 * kQuads) * kQuads;
    const int64_t span = A::kGrouped ? span_ : end_ - first_;
    for (int64_t first = first_; first < end_; first += span) {
      const int64_t end = Min(first + span, end_), edge = Max(first, Min(safe, end));
      for (int64_t start = 0; start < cols_; start += chunk) {
        const int64_t stop = Min(start + chunk, cols_);
        AddRows<M, kQuads, kFlips, kAlong, true>(first, edge, start, stop, sums, ahead);
        if (edge < end) {
          AddRows<M, kQuads, kFlips, kAlong, false>(edge, end, start, stop, sums, ahead);
        }
        if constexpr (A::kGrouped) {
          ScaleSums<M>(first, start, stop, sums, totals + start / kLanes * M);
        }
      }
    }
    for (int64_t col = 0; closes_ && col < cols_; col += kBytes) {
      for (int m = 0; m < M; ++m, totals += 4) {
        const auto results = results_[m];
        if constexpr (kRaised<A>) Raised<Isa>::Restore(totals, Load<float>(x_.Last(m)));
        if constexpr (kPaired<A>) Paired<Isa>::Restore(totals, results.start);
        if constexpr (!A::kGrouped && !InOrder<A>(M * kQuads)) Unscramble(totals);
        for (int j = 0; j < 4; ++j)
          results.Write(col + j * kLanes, totals[j], cols_ - col - j * kLanes);
      }
    }
  }

  // Quads `first` to `end` of columns `start` to `stop`. With kWhole no read is checked, so that
  // the loop calls nothing, and x stays in registers.
  template <int M, int kQuads, bool kFlips, bool kAlong, bool kWhole>
  JQ_OUTLINE void AddRows(int64_t first, int64_t end, int64_t start, int64_t stop, Vec* sums,
                          Ahead& next) const {
    constexpr int kSteps = kQuads * kPlanes;
    const StreamRows d = *this;
    Ahead ahead = next;
    for (int64_t q = first; q < end; q += kQuads) {
      Vec x[M][kSteps];
      JQ_UNROLL for (int i = 0; i < M * kSteps; ++i) {
        x[i / kSteps][i % kSteps] = Splat(d.x_.Planes(i / kSteps) + q * kPlanes + i % kSteps);
      }
      Vec* slot = sums;
      for (int64_t col = start; col < stop; col += kBytes, slot += 4 * M) {
        // Written as a loop, these cost four rows of floats an eighth more time with GCC.
        if constexpr (!kAlong) ahead.template Next<true>();
        if constexpr (!kAlong && kQuads == 2) ahead.template Next<true>();
        const uint8_t* w = d.w_ + 4 * q * d.w_stride_ + col;
        const int64_t lead = LeadAlong(4 * kQuads, col, d.cols_, d.w_stride_);
        // Moves on to row i, and gives the bytes there that may be read.
        const auto visit = [&](int i) __attribute__((always_inline)) {
          // Rows past the end meet zeros of x.
          if (i && (kWhole || 4 * q + i < d.bytes_)) w += d.w_stride_;
          asm("" : "+r"(w));  // Or GCC keeps a pointer for each row, and runs out of registers.
          if (kAlong) Prefetch<kFirstCache>(Address(w) + lead);
          return kWhole ? kBytes : d.Readable(w);
        };
        if constexpr (InOrder<A>(M * kQuads) || LooksUpRows(M)) {
          Vec own[4 * M];
          JQ_UNROLL for (int i = 0; i < 4 * M; ++i) own[i] = slot[i];
          JQ_UNROLL for (int i = 0; i < 4 * kQuads; ++i) {
            const int64_t valid = visit(i);
            if constexpr (LooksUpRows(M)) {
              d.AddCodes<M>(LoadUpTo<Ints>(w, valid), x, 2 * i, own);
            } else {
              JQ_UNROLL for (int j = 0; j < 4; ++j) {
                const Vec plane = WidenInOrder<Isa, A, kFlips>(w, j, valid);
                JQ_UNROLL for (int m = 0; m < M; ++m) {
                  own[4 * m + j] = A::Mac(own[4 * m + j], plane, x[m][i]);
                }
              }
            }
          }
          JQ_UNROLL for (int i = 0; i < 4 * M; ++i) slot[i] = own[i];
        } else {
          Ints quads[kQuads][4];
          JQ_UNROLL for (int i = 0; i < 4 * kQuads; ++i) {
            const int64_t valid = visit(i);
            quads[i / 4][i % 4] = LoadUpTo<Ints>(w, valid);
          }
          d.AddQuads<M, kQuads, kFlips>(quads, x, slot);
        }
      }
    }
    next = ahead;
  }

  // With more rows of x, the sums would not stay in registers.
  static constexpr bool LooksUpRows([[maybe_unused]] int m) {
    if constexpr (kPlanes == 8) return decltype(A::table)::kTakesRows && m <= 2;
    return false;
  }

  // One stored row of 4-bit codes, which meets values `at` and `at + 1` of x.
  template <int M>
  JQ_INLINE void AddCodes(Ints row, const Vec x[M][kPlanes], int at, Vec sums[4 * M]) const {
    Vec levels[8];
    arithmetic_.table.LookRow(row, levels);
    JQ_UNROLL for (int half = 0; half < 2; ++half) {
      JQ_UNROLL for (int j = 0; j < 4; ++j) {
        JQ_UNROLL for (int m = 0; m < M; ++m) {
          sums[4 * m + j] = A::Mac(sums[4 * m + j], levels[2 * j + half], x[m][at + half]);
        }
      }
    }
  }

  // `rows` are as they lie in the weight.
  template <int M, int kQuads, bool kFlips>
  JQ_INLINE void AddQuads(Ints rows[kQuads][4], const Vec x[M][kQuads * kPlanes], Vec* sums) const {
    JQ_UNROLL for (int i = 0; i < kQuads; ++i) {
      if constexpr (kPaired<A>) Paired<Isa>::Gather(rows[i], arithmetic_.flip);
      if constexpr (!kPaired<A> && !kRaised<A>) Isa::InterleaveBytes(rows[i]);
    }
    JQ_UNROLL for (int j = 0; j < 4; ++j) {
      Vec planes[kQuads * kPlanes];
      JQ_UNROLL for (int i = 0; i < kQuads; ++i) {
        Vec* own = planes + i * kPlanes;
        if constexpr (kRaised<A>) {
          JQ_UNROLL for (int p = 0; p < kPlanes; ++p) own[p] =
              Raised<Isa>::Byte(rows[i][p] ^ (kFlips ? arithmetic_.flip : 0), j);
        } else if constexpr (kPaired<A>) {
          JQ_UNROLL for (int p = 0; p < kPlanes; ++p) own[p] = Paired<Isa>::Plane(rows[i], j, p);
        } else {
          arithmetic_.Spread(rows[i][j], own);
        }
      }
      JQ_UNROLL for (int m = 0; m < M; ++m) {
        Vec sum = sums[4 * m + j];
        JQ_UNROLL for (int p = 0; p < kQuads * kPlanes; ++p) sum = A::Mac(sum, planes[p], x[m][p]);
        sums[4 * m + j] = sum;
      }
      // Or GCC interleaves the sums, which takes a seventh longer on Zen 1.
      if constexpr (kRaised<A>) asm volatile("");
    }
  }

  // Adds the sums of a span of quads and a chunk of columns to the totals, and clears them.
  template <int M>
  JQ_INLINE void ScaleSums(int64_t first, int64_t col, int64_t stop, Vec* sums,
                           Total* totals) const {
    float x[M];
    JQ_UNROLL for (int m = 0; m < M; ++m) x[m] =
        Load<float>(x_.Sums(m) + (first >> __builtin_ctzll(span_)));
    for (; col < stop; col += kBytes, sums += 4 * M, totals += 4 * M) {
      JQ_UNROLL for (int m = 0; m < M; ++m) Unscramble(sums + 4 * m);
      const int64_t at = (first >> quad_shift_) * n_ + col_ + col, left = cols_ - col;
      JQ_UNROLL for (int j = 0; j < 4; ++j) {
        const int64_t skip = Min(j * kLanes, left);
        if (j * kLanes % 32 == 0) parameters_.Prefetch(at + skip + n_);
        const Floats scale = parameters_.Scales(at + skip, left - skip);
        const Floats zero =
            ToFloats<Isa>(arithmetic_.Zero(parameters_.Zeros(at + skip, left - skip)));
        JQ_UNROLL for (int m = 0; m < M; ++m) {
          totals[4 * m + j] += scale * (kHasZeros<A> ? A::Finish(sums[4 * m + j]) - zero * x[m]
                                                     : A::Finish(sums[4 * m + j]));
          sums[4 * m + j] = Vec{};
        }
      }
    }
  }
};

}  // namespace
}  // namespace jaxquant
