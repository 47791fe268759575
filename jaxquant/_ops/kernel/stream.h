// Few rows of x: the weight is used as it comes from memory.
#pragma once

#include "block.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
struct Streams : Operands<Isa, A> {
  using Base = Operands<Isa, A>;
  using Base::arithmetic_, Base::x_, Base::parameters_, Base::w_, Base::scratch_, Base::rows_,
      Base::col_, Base::cols_, Base::first_, Base::end_, Base::span_, Base::bytes_, Base::n_,
      Base::w_stride_, Base::groups_, Base::quad_shift_, Base::transposed_, Base::fetching_,
      Base::opens_, Base::closes_, Base::results_, Base::Splat, Base::Unscramble, Base::Readable;
  using Base::Base, Base::kLanes, Base::kBytes, Base::kPlanes;
  using typename Base::Ints, typename Base::Floats, typename Base::Vec, typename Base::Total;
  using Quarters = typename Isa::Quarters;
  using Ahead = Prefetcher<kBytes / 16>;
  // How far prefetching runs ahead of a stream, at least, and the columns in one of its chunks.
  static constexpr int64_t kAhead = 8192, kChunk = 1024;

  // Bytes that are multiplied as they are need no unpacking, so an (n, k) weight is streamed past
  // more rows, in several passes, if its rows are long enough to pay for summing the lanes.
  static bool Takes(const Problem& p) {
    constexpr int64_t kMost = Isa::kTileVecs == 4 ? 20 : 8;  // Passes need many registers.
    return IsStreamed<Isa, A>(p) || (kPlanes == 1 && p.transposed && p.m <= Min(kMost, p.k / 64));
  }

  void Run(int64_t m, bool along) const {
    static_assert(kStreamRows == 4);
    if constexpr (kPlanes == 1) {
      if (m > kStreamRows) return StreamDots<4, false, true>();
    }
    m == 1   ? Stream<1>(along)
    : m == 2 ? Stream<2>(along)
    : m == 3 ? Stream<3>(along)
             : Stream<4>(along);
  }

  // With one or two rows of floats, signed codes have loops of their own, which spare the flip.
  template <int M, bool kFlips = false>
  void Stream(bool along) const {
    if constexpr (!A::kInteger && !A::kGrouped && M <= 2 && !kFlips) {
      if (arithmetic_.flip) return Stream<M, true>(along);
    }
    if (transposed_) return StreamDots<M, kFlips>();
    // Widening to floats takes too long to gain from more rows in narrow vectors.
    if constexpr (!A::kGrouped && (A::kInteger || kBytes == 64)) {
      if (along) return StreamRows<M, 2, kFlips && InOrder<A>(2 * M)>();
    }
    StreamRows<M, 1, kFlips>();
  }

  static JQ_INLINE auto SumLanes(Total v) {
    typedef decltype(+v[0]) Four __attribute__((vector_size(16)));
    const char* lanes = reinterpret_cast<const char*>(&v);
    Four sum = Load<Four>(lanes);
    JQ_UNROLL for (int i = 16; i < kBytes; i += 16) sum += Load<Four>(lanes + i);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
  }

  // The ith kLanes codes from `w` on.
  template <bool kFlips>
  static JQ_INLINE Vec Widen(const uint8_t* w, int i, int64_t valid) {
    return A::template Widen<kFlips>(LoadUpTo<Quarters>(w + i * kLanes, valid - i * kLanes));
  }

  // Byte b of each lane, raised.
  template <int M, bool kFlips>
  JQ_INLINE Vec Raise(Ints codes, int b) const {
    return Raised<Isa>::Byte(kFlips || M > 2 ? codes ^ arithmetic_.flip : codes, b);
  }

  // A few rows times an (n, k) weight: dot products along the weight's rows.
  template <int M, bool kFlips, bool kPasses = false>
  void StreamDots() const {
    constexpr int kAtOnce = kPasses ? 6 : M <= 2 ? 4 : 2;
    // Each vector of kAtOnce rows fetches its share of what comes next. Passes have enough to
    // multiply that fetching by pages gains nothing.
    constexpr int kLines = CeilDiv(kAtOnce * kBytes, kPasses ? 128 : 64);
    const int64_t passes = kPasses ? CeilDiv(rows_, M) : 1, pace = kAtOnce * kBytes / passes;
    const Streams d = *this;  // A local copy stays in registers across the stores.
    const int64_t whole = bytes_ / kBytes, converted = kAtOnce * groups_ + 2 * kLanes;
    float* scales = reinterpret_cast<float*>(scratch_);
    float* zeros = scales + converted;
    // Each lane's group, counting from the vector's first. In the last, lanes can pass the end.
    Ints groups{}, last_groups{};
    for (int i = 0; A::kGrouped && i < kLanes; ++i) {
      groups[i] = i >> quad_shift_;
      last_groups[i] = Min(groups[i], Max(groups_ - 1 - (whole * kLanes >> quad_shift_), 0));
    }
    const int64_t size = cols_ * w_stride_;  // The block's rows are contiguous.
    Fetching how = fetching_;
    how.by_pages &= !kPasses;
    const int64_t lead = Max(kAtOnce * w_stride_, how.past_caches ? kAhead / 2 : kAhead);
    Prefetcher<kLines> ahead(w_, lead, size, size, how, pace);
    for (int64_t col = 0, owed = 0; col < d.cols_; col += kAtOnce) {
      const int64_t count = Min(kAtOnce, d.cols_ - col);
      if constexpr (A::kGrouped) {
        const int64_t first = (d.col_ + col) * d.groups_, left = d.n_ * d.groups_ - first;
        for (int64_t i = 0; i < count * d.groups_ + kLanes; i += kLanes) {
          const int64_t at = first + Min(i, left);
          d.parameters_.Prefetch(at + kAtOnce * d.groups_ + kAhead / 16);
          Store(scales + i, d.parameters_.Scales(at, left - i));
          Store(zeros + i, ToFloats<Isa>(d.arithmetic_.Zero(d.parameters_.Zeros(at, left - i))));
        }
      }
      // The rest of the share: for a last, partial vector, and for rounding the pace.
      owed += kAtOnce * d.w_stride_ - whole * passes * pace;
      for (; owed > 0; owed -= pace) ahead.template Next<!kPasses>();
      for (int64_t pass = 0; pass < passes; ++pass) {
        const int64_t row = kPasses ? Min(pass * M, d.rows_ - M) : 0;
        Total totals[kAtOnce][M] = {};
        auto accumulate = [&](int64_t v, int64_t valid, Ints lanes) __attribute__((always_inline)) {
          JQ_UNROLL for (int r = 0; r < kAtOnce; ++r) {
            const int64_t own = Min(r, count - 1);
            const uint8_t* w = d.w_ + (col + own) * d.w_stride_ + v * kBytes;
            Vec planes[kPlanes];
            if constexpr (InOrder<A>(M)) {
              JQ_UNROLL for (int p = 0; p < kPlanes; ++p) planes[p] = Widen<kFlips>(w, p, valid);
            } else if constexpr (kRaised<A>) {
              const Ints quads = LoadUpTo<Ints>(w, valid);
              JQ_UNROLL for (int p = 0; p < kPlanes; ++p) planes[p] = d.Raise<M, kFlips>(quads, p);
            } else {
              d.arithmetic_.Spread(LoadUpTo<Ints>(w, valid), planes);
            }
            JQ_UNROLL for (int m = 0; m < M; ++m) {
              Vec sum{};
              if constexpr (!A::kGrouped) sum = totals[r][m];
              JQ_UNROLL for (int p = 0; p < kPlanes; ++p) {
                sum = A::Mac(sum, planes[p],
                             Load<Vec>(d.x_.Planes(row + m) + (v * kPlanes + p) * kLanes));
              }
              if constexpr (A::kGrouped) {
                const int64_t at = own * d.groups_ + (v * kLanes >> d.quad_shift_);
                const Floats zero = Isa::Permute(Load<Floats>(zeros + at), lanes);
                const Floats x = Load<Floats>(d.x_.Sums(m) + v * kLanes);
                totals[r][m] +=
                    Isa::Permute(Load<Floats>(scales + at), lanes) * (A::Finish(sum) - zero * x);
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
            if constexpr (kRaised<A>) sum *= Load<float>(d.x_.Last(m));
            if (r < count) Store(d.results_.At(row + m) + col + r, sum);
          }
        }
      }
    }
    results_.FinishInPlace(rows_, cols_);
  }

  // A few rows times a (k, n) weight: kQuads times four of its rows are added to sums in the cache.
  // Grouped codes go a span and a chunk of columns at a time, whose sums are then scaled.
  template <int M, int kQuads, bool kFlips>
  void StreamRows() const {
    static_assert(kQuads == 1 || !A::kGrouped);
    const int64_t vecs = CeilDiv(cols_, kBytes) * 4 * M, chunk = A::kGrouped ? kChunk : cols_;
    Total* totals = reinterpret_cast<Total*>(scratch_);
    Vec* sums = reinterpret_cast<Vec*>(totals + A::kGrouped * vecs);
    if (opens_) std::memset(totals, 0, vecs * kBytes);
    if (A::kGrouped) std::memset(sums, 0, kChunk / kLanes * M * kBytes);
    const int64_t lead = Max(4 * span_, CeilDiv(kAhead, cols_));
    Ahead ahead(w_ + 4 * first_ * w_stride_, lead * w_stride_, cols_, w_stride_, fetching_);
    // Before this quad, no read can pass the end of the weight.
    const int64_t spare = Readable(w_) - CeilDiv(cols_, kBytes) * kBytes;
    const int64_t safe = spare < 0 ? 0 : (spare / w_stride_ + 1) / (4 * kQuads) * kQuads;
    const int64_t span = A::kGrouped ? span_ : end_ - first_;
    for (int64_t first = first_; first < end_; first += span) {
      const int64_t end = Min(first + span, end_), edge = Max(first, Min(safe, end));
      for (int64_t start = 0; start < cols_; start += chunk) {
        const int64_t stop = Min(start + chunk, cols_);
        AddRows<M, kQuads, kFlips, true>(first, edge, start, stop, sums, ahead);
        if (edge < end) AddRows<M, kQuads, kFlips, false>(edge, end, start, stop, sums, ahead);
        if constexpr (A::kGrouped) {
          ScaleSums<M>(first, end, start, stop, sums, totals + start / kLanes * M);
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
  template <int M, int kQuads, bool kFlips, bool kWhole>
  JQ_OUTLINE void AddRows(int64_t first, int64_t end, int64_t start, int64_t stop, Vec* sums,
                          Ahead& next) const {
    constexpr int kSteps = kQuads * kPlanes;
    const Streams d = *this;
    Ahead ahead = next;
    for (int64_t q = first; q < end; q += kQuads) {
      Vec x[M][kSteps];
      JQ_UNROLL for (int i = 0; i < M * kSteps; ++i) {
        x[i / kSteps][i % kSteps] = Splat(d.x_.Planes(i / kSteps) + q * kPlanes + i % kSteps);
      }
      Vec* slot = sums;
      for (int64_t col = start; col < stop; col += kBytes, slot += 4 * M) {
        if constexpr (kQuads == 1) ahead.template Next<true>();
        const uint8_t* w = d.w_ + 4 * q * d.w_stride_ + col;
        const int64_t lead = LeadAlong(4 * kQuads, col, d.cols_, d.w_stride_);
        // Moves on to row i, and gives the bytes there that may be read.
        const auto visit = [&](int i) __attribute__((always_inline)) {
          // Rows past the end meet zeros of x.
          if (i && (kWhole || 4 * q + i < d.bytes_)) w += d.w_stride_;
          asm("" : "+r"(w));  // Or GCC keeps a pointer for each row, and runs out of registers.
          if (kQuads > 1) Prefetch<kFirstCache>(Address(w) + lead);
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
                const Vec plane = Widen<kFlips>(w, j, valid);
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
          JQ_UNROLL for (int p = 0; p < kPlanes; ++p) own[p] = Raise<M, kFlips>(rows[i][p], j);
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
  JQ_INLINE void ScaleSums(int64_t first, int64_t end, int64_t col, int64_t stop, Vec* sums,
                           Total* totals) const {
    float x[M] = {};
    for (int64_t q = first; q < end; ++q) {
      JQ_UNROLL for (int m = 0; m < M; ++m) x[m] += Load<float>(x_.Sums(m) + q);
    }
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
          totals[4 * m + j] += scale * (A::Finish(sums[4 * m + j]) - zero * x[m]);
          sums[4 * m + j] = Vec{};
        }
      }
    }
  }
};

}  // namespace
}  // namespace jaxquant
