// The tiling driver, compiled once per instruction set.
#pragma once

#include "operands.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
class Driver {
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  using Vec = typename A::Vec;
  using Total = typename A::Total;
  using Word = typename A::Word;
  static constexpr int kLanes = sizeof(Ints) / 4, kBytes = sizeof(Ints);
  static constexpr int kPlanes = A::kPlanes, kCodes = A::kCodes;
  static constexpr int kTileRows = 6, kTileVecs = Isa::kTileVecs;
  static constexpr bool kScaledSums = A::kGrouped && A::kInteger;
  // The most multiply-accumulates in a panel's depth.
  static constexpr int kSteps = 256;
  static_assert((2 * kSteps + kMaxRows) * kMaxPanelCols * 4 <= kScratchBytes);
  static_assert((2 * kSteps * kBytes + kFewRows * kMaxStripCols) * 4 <= kScratchBytes);

 public:
  Driver(const Problem& p, const Block& b, void* scratch)
      : arithmetic_(p),
        x_(p, b.row),
        parameters_(p),
        w_(p.w + b.col * (p.transposed ? p.w_stride : 1)),
        out_(static_cast<uint32_t*>(b.out) + b.row * p.n + b.col),
        scratch_(static_cast<char*>(scratch)),
        rows_(b.rows),
        col_(b.col),
        cols_(b.cols),
        first_(b.first / kCodes),
        end_(CeilDiv(b.first + b.depth, kCodes)),
        bytes_(CeilDiv(p.k, kCodes / 4)),
        n_(p.n),
        w_stride_(p.w_stride),
        groups_(p.groups),
        span_(A::kGrouped ? Span(p) / kCodes : 1),
        quad_shift_(p.group_shift - (kCodes == 8 ? 3 : 2)),
        transposed_(p.transposed) {}

  void Run(int64_t m) const {
    static_assert(kStreamRows == 4);
    switch (m) {
      case 1:
        return transposed_ ? StreamDots<1>() : StreamRows<1>();
      case 2:
        return transposed_ ? StreamDots<2>() : StreamRows<2>();
      case 3:
        return transposed_ ? StreamDots<3>() : StreamRows<3>();
      case 4:
        return transposed_ ? StreamDots<4>() : StreamRows<4>();
      default:
        return Panels(m <= kFewRows);
    }
  }

 private:
  static JQ_INLINE Vec Splat(const uint32_t* word) { return Load<Word>(word) - Vec{}; }

  // One quad of kBytes columns of a (k, n) weight; Isa::Unscramble puts them in order.
  JQ_INLINE void LoadQuads(int64_t quad, int64_t col, Ints quads[4]) const {
    const int64_t k = 4 * quad;
    if (__builtin_expect(k + 4 <= bytes_ && col + kBytes <= cols_, 1)) {
      JQ_UNROLL for (int i = 0; i < 4; ++i) quads[i] = Load<Ints>(w_ + (k + i) * w_stride_ + col);
    } else {
      JQ_UNROLL for (int i = 0; i < 4; ++i) {
        quads[i] = LoadUpTo<Ints>(w_ + Min(k + i, bytes_ - 1) * w_stride_ + col, cols_ - col);
      }
    }
    Isa::InterleaveBytes(quads);
  }

  // Writes up to kLanes results.
  JQ_INLINE void Write(int64_t row, int64_t col, Total sums, int64_t count) const {
    if constexpr (A::kInteger && !A::kGrouped) {
      if (first_ == 0) sums += *x_.Last(row);
    }
    uint32_t* to = out_ + row * n_ + col;
    if (count >= kLanes) return Store(to, sums);
    const Total part = sums;
    if (count > 0) std::memcpy(to, &part, 4 * count);
  }

  static JQ_INLINE Total SumLanes(Total v) {
    typedef decltype(+v[0]) Four __attribute__((vector_size(16)));
    const char* lanes = reinterpret_cast<const char*>(&v);
    Four sum = Load<Four>(lanes);
    JQ_UNROLL for (int i = 16; i < kBytes; i += 16) sum += Load<Four>(lanes + i);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]) - Total{};
  }

  // A few rows times an (n, k) weight: dot products along the weight's rows.
  template <int M>
  void StreamDots() const {
    constexpr int kAtOnce = M <= 2 ? 4 : 2;
    const Driver d = *this;  // A local copy stays in registers across the stores.
    const int64_t whole = bytes_ / kBytes, converted = kAtOnce * groups_ + 2 * kLanes;
    float* scales = reinterpret_cast<float*>(scratch_);
    float* zeros = scales + converted;
    // Each lane's group, counting from the vector's first. In the last, lanes can pass the end.
    Ints groups{}, last_groups{};
    for (int i = 0; A::kGrouped && i < kLanes; ++i) {
      groups[i] = i >> quad_shift_;
      last_groups[i] = Min(groups[i], Max(groups_ - 1 - (whole * kLanes >> quad_shift_), 0));
    }
    for (int64_t col = 0; col < d.cols_; col += kAtOnce) {
      const int64_t count = Min(kAtOnce, d.cols_ - col);
      if constexpr (A::kGrouped) {
        const int64_t first = (d.col_ + col) * d.groups_, left = d.n_ * d.groups_ - first;
        for (int64_t i = 0; i < count * d.groups_ + kLanes; i += kLanes) {
          const int64_t at = first + Min(i, left);
          d.parameters_.Prefetch(at + kAtOnce * d.groups_ + kAhead / 16);
          Store(scales + i, d.parameters_.Scales(at, left - i));
          Store(zeros + i, ToFloats<Isa>(d.parameters_.Zeros(at, left - i) + d.arithmetic_.zero));
        }
      }
      Total totals[kAtOnce][M] = {};
      uintptr_t ahead = Address(d.w_) + col * d.w_stride_ + Max(kAtOnce * d.w_stride_, kAhead);
      auto accumulate = [&](int64_t v, int64_t valid, Ints lanes) __attribute__((always_inline)) {
        JQ_UNROLL for (int r = 0; r < kAtOnce; ++r) {
          const int64_t own = Min(r, count - 1);
          const uint8_t* w = d.w_ + (col + own) * d.w_stride_ + v * kBytes;
          if (r % (64 / kBytes) == 0) Prefetch(ahead), ahead += 64;
          Vec planes[kPlanes];
          d.arithmetic_.Spread(LoadUpTo<Ints>(w, valid), planes);
          JQ_UNROLL for (int m = 0; m < M; ++m) {
            Vec sum{};
            if constexpr (!A::kGrouped) sum = totals[r][m];
            JQ_UNROLL for (int p = 0; p < kPlanes; ++p) {
              sum = A::Mac(sum, planes[p], Load<Vec>(d.x_.Planes(m) + (v * kPlanes + p) * kLanes));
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
      for (int64_t v = 0; v < whole; ++v) accumulate(v, kBytes, groups);
      if (d.bytes_ % kBytes) accumulate(whole, d.bytes_ % kBytes, last_groups);
      JQ_UNROLL for (int r = 0; r < kAtOnce; ++r) {
        JQ_UNROLL for (int m = 0; m < M; ++m) {
          if (r < count) d.Write(m, col + r, SumLanes(totals[r][m]), 1);
        }
      }
    }
  }

  // A few rows times a (k, n) weight: four of its rows at a time are added to sums in the cache.
  // Grouped codes go a span and a chunk of columns at a time, whose sums are then scaled.
  template <int M>
  void StreamRows() const {
    const Driver d = *this;
    const int64_t vecs = CeilDiv(cols_, kBytes) * 4 * M, chunk = A::kGrouped ? kChunk : cols_;
    Total* totals = reinterpret_cast<Total*>(scratch_);
    Vec* sums = reinterpret_cast<Vec*>(totals + A::kGrouped * vecs);
    std::memset(totals, 0, (vecs + A::kGrouped * kChunk / kLanes * M) * kBytes);
    const int64_t lead = Max(4 * span_, CeilDiv(kAhead, cols_));
    Prefetcher ahead(w_, (4 * first_ + lead) * w_stride_, cols_, w_stride_);
    for (int64_t first = d.first_; first < d.end_; first += d.span_) {
      const int64_t end = Min(first + d.span_, d.end_);
      for (int64_t start = 0; start < d.cols_; start += chunk) {
        const int64_t stop = Min(start + chunk, d.cols_);
        for (int64_t q = first; q < end; ++q) {
          Vec x[M][kPlanes];
          JQ_UNROLL for (int i = 0; i < M * kPlanes; ++i) {
            x[i / kPlanes][i % kPlanes] =
                Splat(d.x_.Planes(i / kPlanes) + q * kPlanes + i % kPlanes);
          }
          Vec* slot = sums;
          for (int64_t col = start; col < stop; col += kBytes, slot += 4 * M) {
            ahead.Next<kBytes / 16>();
            Ints quads[4];
            d.LoadQuads(q, col, quads);
            JQ_UNROLL for (int j = 0; j < 4; ++j) {
              Vec planes[kPlanes];
              d.arithmetic_.Spread(quads[j], planes);
              JQ_UNROLL for (int m = 0; m < M; ++m) {
                Vec sum = slot[4 * m + j];
                JQ_UNROLL for (int p = 0; p < kPlanes; ++p) sum = A::Mac(sum, planes[p], x[m][p]);
                slot[4 * m + j] = sum;
              }
            }
          }
        }
        if constexpr (A::kGrouped)
          d.ScaleSums<M>(first, end, start, stop, sums, totals + start / kLanes * M);
      }
    }
    for (int64_t col = 0; col < cols_; col += kBytes) {
      for (int m = 0; m < M; ++m, totals += 4) {
        if constexpr (!A::kGrouped) Unscramble(totals);
        for (int j = 0; j < 4; ++j) Write(m, col + j * kLanes, totals[j], cols_ - col - j * kLanes);
      }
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
            ToFloats<Isa>(parameters_.Zeros(at + skip, left - skip) + arithmetic_.zero);
        JQ_UNROLL for (int m = 0; m < M; ++m) {
          totals[4 * m + j] += scale * (A::Finish(sums[4 * m + j]) - zero * x[m]);
          sums[4 * m + j] = Vec{};
        }
      }
    }
  }

  static JQ_INLINE void Unscramble(Vec v[4]) {
    Ints bits[4] = {(Ints)v[0], (Ints)v[1], (Ints)v[2], (Ints)v[3]};
    Isa::Unscramble(bits);
    JQ_UNROLL for (int j = 0; j < 4; ++j) v[j] = (Vec)bits[j];
  }

  // A piece of the weight, unpacked: strips of kTileVecs vectors, each `steps` deep. For grouped
  // codes each strip also has its scales and zero points, for each span.
  struct Panel {
    int64_t first, quads, col, vecs, steps;
    Vec* planes;
    Floats* scales;
    Ints* zeros;

    JQ_INLINE int64_t At(int64_t step, int64_t vec) const {
      return (vec / kTileVecs * steps + step) * kTileVecs + vec % kTileVecs;
    }
    JQ_INLINE int64_t SpanAt(int64_t span, int64_t vec) const {
      return (vec / kTileVecs * (steps / kPlanes) + span) * kTileVecs + vec % kTileVecs;
    }
  };

  // More rows: the weight is unpacked one panel at a time, and every row of x passes over it.
  // Meanwhile the multiplications hide the fetching of what comes next.
  void Panels(bool few) const {
    const int64_t all_vecs = CeilDiv(cols_, kBytes) * 4, vecs = few ? 4 : all_vecs;
    const int64_t quads = !few          ? kSteps / kPlanes
                          : transposed_ ? Max(16, 64 / kPlanes)
                                        : Min(16, 64 / kPlanes);
    const int64_t across = all_vecs / vecs, down = CeilDiv(end_, quads), width = vecs * kLanes;
    Panel panel{0, 0, 0, vecs, quads * kPlanes, reinterpret_cast<Vec*>(scratch_), nullptr, nullptr};
    panel.scales = reinterpret_cast<Floats*>(panel.planes + panel.steps * vecs);
    panel.zeros = reinterpret_cast<Ints*>(panel.scales + A::kGrouped * quads * vecs);
    Total* totals = reinterpret_cast<Total*>(panel.zeros + A::kGrouped * quads * vecs);
    std::memset(totals, 0, rows_ * all_vecs * kBytes);

    // Panels go in the order of memory.
    Prefetcher next(w_, (transposed_ ? width : 4 * quads) * w_stride_, transposed_ ? bytes_ : cols_,
                    w_stride_);
    for (int64_t unit = 0; unit < across * down; ++unit) {
      panel.first = (transposed_ ? unit % down : unit / across) * quads;
      panel.col = (transposed_ ? unit / down : unit % across) * width;
      panel.quads = Min(quads, end_ - panel.first);
      if (transposed_ && !few)
        next = Prefetcher(w_, 4 * (panel.first + quads), 4 * quads, w_stride_);
      if constexpr (A::kGrouped) LoadParameters(panel);
      transposed_ ? PackTransposed(panel) : Pack(panel);
      const int64_t steps =
          (kScaledSums ? CeilDiv(panel.quads, span_) * span_ : panel.quads) * kPlanes;
      int64_t lines = CeilDiv(panel.quads * 4 * width, 64);
      for (int64_t row = 0; row < rows_; row += kTileRows) {
        for (int64_t v = 0; v < vecs && panel.col + v * kLanes < cols_; v += kTileVecs) {
          const Work work{x_.Planes(row) + panel.first * kPlanes,
                          x_.Sums(row) + panel.first / span_,
                          x_.stride(),
                          steps,
                          span_ * kPlanes,
                          panel.planes + panel.At(0, v),
                          panel.scales + panel.SpanAt(0, v),
                          totals + (panel.col / kLanes + v) * rows_ + row * kTileVecs};
          const int64_t rows = Min(kTileRows, rows_ - row);
          lines > 0 ? Tile<kTileRows, true>(rows, work, next)
                    : Tile<kTileRows, false>(rows, work, next);
          lines -= steps * kFetches;
        }
      }
    }
    for (int64_t row = 0; row < rows_; ++row) {
      for (int64_t v = 0; v * kLanes < cols_; ++v) {
        const Total sums = totals[(v / kTileVecs * rows_ + row) * kTileVecs + v % kTileVecs];
        Write(row, v * kLanes, sums, cols_ - v * kLanes);
      }
    }
  }

  void LoadParameters(const Panel& panel) const {
    const int64_t stride = transposed_ ? groups_ : 1;
    for (int64_t span = 0; span * span_ < panel.quads; ++span) {
      const int64_t group = (panel.first + span * span_) >> quad_shift_;
      for (int64_t v = 0; v < panel.vecs; ++v) {
        const int64_t col = Min(panel.col + v * kLanes, cols_ - 1);
        const int64_t at = (col_ + col) * stride + group * (transposed_ ? 1 : n_);
        if (!transposed_ && v % 2 == 0)
          parameters_.Prefetch(at + (panel.quads >> quad_shift_) * n_);
        panel.scales[panel.SpanAt(span, v)] = parameters_.Scales(at, cols_ - col, stride);
        const Ints zero = parameters_.Zeros(at, cols_ - col, stride) + arithmetic_.zero;
        panel.zeros[panel.SpanAt(span, v)] =
            kScaledSums ? (kNibbleLift - zero) * 0x01010101 : (Ints)ToFloats<Isa>(zero);
      }
    }
  }

  JQ_INLINE void Place(Ints quads, int64_t quad, int64_t vec, const Panel& panel) const {
    Vec planes[kPlanes];
    arithmetic_.Spread(quads, planes);
    if constexpr (A::kGrouped) {
      const int64_t at = panel.SpanAt(quad >> __builtin_ctzll(span_), vec);
      JQ_UNROLL for (int p = 0; p < kPlanes; ++p) {
        if constexpr (A::kInteger) {
          planes[p] += panel.zeros[at];
        } else {
          planes[p] = (planes[p] - (Floats)panel.zeros[at]) * panel.scales[at];
        }
      }
    }
    Vec* to = panel.planes + panel.At(quad * kPlanes, vec);
    JQ_UNROLL for (int p = 0; p < kPlanes; ++p) to[p * kTileVecs] = planes[p];
  }

  // Both fill whole spans. The quads past the end meet zeros of x.
  void Pack(const Panel panel) const {
    const Driver d = *this;
    for (int64_t q = 0, count = CeilDiv(panel.quads, span_) * span_; q < count; ++q) {
      for (int64_t v = 0; v < panel.vecs; v += 4) {
        Ints quads[4];
        d.LoadQuads(panel.first + q, panel.col + v * kLanes, quads);
        Isa::Unscramble(quads);
        JQ_UNROLL for (int j = 0; j < 4; ++j) d.Place(quads[j], q, v + j, panel);
      }
    }
  }

  void PackTransposed(const Panel panel) const {
    const Driver d = *this;
    for (int64_t v = 0, col = panel.col; v < panel.vecs; ++v, col += kLanes) {
      for (int64_t q = 0; q < panel.quads; q += 16) {
        // Whole lines are copied first: rows of a weight often share a cache set, and would evict
        // each other between reads.
        Ints lines[kLanes][64 / kBytes];
        const int64_t k = 4 * (panel.first + q);
        const bool whole = col + kLanes <= d.cols_ && k + 64 <= d.bytes_;
        JQ_UNROLL for (int r = 0; r < kLanes; ++r) {
          if (__builtin_expect(whole, 1)) {
            JQ_UNROLL for (int i = 0; i < 64 / kBytes; ++i) {
              lines[r][i] = Load<Ints>(d.w_ + (col + r) * d.w_stride_ + k + i * kBytes);
            }
          } else {
            std::memset(lines[r], 0, 64);
            std::memcpy(lines[r], d.w_ + Min(col + r, d.cols_ - 1) * d.w_stride_ + k,
                        Min(64, d.bytes_ - k));
          }
        }
        for (int i = 0; i < 16 && q + i < panel.quads; i += 4) {
          Ints quads[4];
          Isa::LoadTransposed(reinterpret_cast<const uint8_t*>(lines) + 4 * i, 64, quads);
          JQ_UNROLL for (int j = 0; j < 4; ++j) d.Place(quads[j], q + i + j, v, panel);
        }
      }
    }
  }

  struct Work {
    const uint32_t *x, *starts;
    int64_t x_stride, steps, span_steps;
    const Vec* strip;
    const Floats* scales;
    Total* totals;
  };

  // The cache lines that a tile fetches at each step.
  static constexpr int kFetches = kBytes == 64 && kPlanes == 1 ? 2 : 1;

  // The micro-kernel: M x kTileVecs sums stay in registers for a panel's depth, or for one span.
  template <int M, bool kFetch>
  static __attribute__((noinline)) void Tile(int64_t rows, const Work& given, Prefetcher& next) {
    if constexpr (M > 1) {
      if (rows < M) return Tile<M - 1, kFetch>(rows, given, next);
    }
    const Work work = given;
    Prefetcher ahead = next;
    const int64_t run = kScaledSums ? work.span_steps : work.steps;
    for (int64_t s = 0, span = 0; s < work.steps; ++span) {
      Vec sums[M][kTileVecs];
      JQ_UNROLL for (int m = 0; m < M; ++m) {
        const Vec start = kScaledSums ? Splat(work.starts + m * work.x_stride + span) : Vec{};
        JQ_UNROLL for (int j = 0; j < kTileVecs; ++j) sums[m][j] = start;
      }
      const int64_t end = s + run;
      do {
        if (kFetch) ahead.Next<kFetches>();
        JQ_UNROLL for (int m = 0; m < M; ++m) {
          const Vec x = Splat(work.x + m * work.x_stride + s);
          JQ_UNROLL for (int j = 0; j < kTileVecs; ++j) {
            sums[m][j] = A::Mac(sums[m][j], work.strip[s * kTileVecs + j], x);
          }
        }
      } while (++s < end);
      JQ_UNROLL for (int j = 0; j < kTileVecs; ++j) {
        JQ_UNROLL for (int m = 0; m < M; ++m) {
          Total sum = A::Finish(sums[m][j]);
          if constexpr (kScaledSums) sum *= work.scales[span * kTileVecs + j];
          work.totals[m * kTileVecs + j] += sum;
        }
      }
    }
    if (kFetch) next = ahead;
  }

  // How far prefetching runs ahead of a stream, at least, and the columns in one of its chunks.
  static constexpr int64_t kAhead = 8192, kChunk = 1024;

  A arithmetic_;
  Rows<Isa, A> x_;
  Parameters<Isa> parameters_;
  const uint8_t* w_;
  uint32_t* out_;
  char* scratch_;
  int64_t rows_, col_, cols_;
  int64_t first_, end_;  // In quads, as span_ is
  int64_t bytes_;        // Along k
  int64_t n_, w_stride_, groups_, span_;
  int quad_shift_;  // From a quad to its group
  bool transposed_;
};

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
  if (p.levels && p.integer) return Driver<Isa, IntegerNibbles<Isa>>(p, b, scratch).Run(p.m);
  if (p.levels) return Driver<Isa, FloatNibbles<Isa>>(p, b, scratch).Run(p.m);
  if (p.integer) return Driver<Isa, IntegerBytes<Isa>>(p, b, scratch).Run(p.m);
  if (p.scales) return Driver<Isa, FloatBytes<Isa, true>>(p, b, scratch).Run(p.m);
  Driver<Isa, FloatBytes<Isa, false>>(p, b, scratch).Run(p.m);
}

}  // namespace
}  // namespace jaxquant
