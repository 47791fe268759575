// The tiling driver, compiled once per instruction set.
//
// Weights travel as *quads*: a 32-bit lane that holds four codes of one output column, consecutive
// along k. An *arithmetic* spreads a vector of quads over kPlanes operand vectors, and a quad of x
// over as many 32-bit words, so that a single multiply-accumulate serves every loop below.
//
// Nothing here has external linkage or uses a standard template: the linker could otherwise pick
// an AVX-512 copy of a shared function for a machine that has only AVX2.
#pragma once

#include <cstring>

#include "kernel.h"

#define JQ_INLINE inline __attribute__((always_inline))
#define JQ_UNROLL _Pragma("GCC unroll 16")

namespace jaxquant {
namespace {

constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t CeilDiv(int64_t a, int64_t b) { return (a + b - 1) / b; }

template <class T>
JQ_INLINE T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class Isa>
struct FloatArithmetic {
  using X = float;
  using Word = float;
  using Vec = typename Isa::Floats;
  using Ints = typename Isa::Ints;
  static constexpr int kPlanes = 4;
  static constexpr bool kUnsignedCodes = false;

  static JQ_INLINE Vec Plane(Ints quads, int p) {
    typedef int32_t Signed __attribute__((vector_size(sizeof(Ints))));
    return __builtin_convertvector((Signed)(quads << (24 - 8 * p)) >> 24, Vec);
  }
  static JQ_INLINE Word Pack(const X* quad, int p) { return quad[p]; }
  static JQ_INLINE Vec Mac(Vec sum, Vec w, Vec x) { return sum + w * x; }
  static Word Offset(const X*, int64_t) { return 0; }
};

// Codes are made unsigned, as VNNI needs, and the 128 that this adds is taken off again through
// the sum of x. Sums wrap, so a result is exact whenever it fits in an int32.
template <class Isa>
struct IntegerArithmetic : Isa {
  using X = int8_t;
  using Word = uint32_t;
  using Vec = typename Isa::Ints;
  static constexpr bool kUnsignedCodes = true;

  static Word Offset(const X* x, int64_t k) {
    Word sum = 0;
    for (int64_t i = 0; i < k; ++i) sum -= x[i];
    return sum * 128;
  }
};

template <class Isa, class A>
class Driver {
  using Ints = typename Isa::Ints;
  using Vec = typename A::Vec;
  using Word = typename A::Word;
  using X = typename A::X;
  static constexpr int kLanes = sizeof(Ints) / 4, kBytes = sizeof(Ints), kPlanes = A::kPlanes;
  static constexpr int kTileRows = 6, kTileVecs = Isa::kTileVecs, kTileCols = kTileVecs * kLanes;
  // A panel is kSteps multiply-accumulates deep, which covers kDepth values of k.
  static constexpr int kSteps = 256, kDepth = kSteps * 4 / kPlanes;
  static constexpr int kStreamDepth = 16384;
  static_assert((kSteps + kMaxRows) * kMaxPanelCols * 4 <= kScratchBytes);
  static_assert(kStreamRows * (kStreamDepth + kMaxStreamCols) * 4 <= kScratchBytes);

 public:
  Driver(const Problem& p, const Block& b, void* scratch)
      : w_(p.w + b.col * (p.transposed ? p.k : 1)),
        x_(static_cast<const X*>(p.x) + b.row * p.x_stride),
        out_(static_cast<Word*>(p.out) + b.row * p.n + b.col),
        scratch_(static_cast<Vec*>(scratch)),
        rows_(b.rows),
        cols_(b.cols),
        k_(p.k),
        n_(p.n),
        x_stride_(p.x_stride),
        transposed_(p.transposed),
        flip_(p.biased == A::kUnsignedCodes ? 0 : 0x80808080u) {}

  void Run() const {
    static_assert(kStreamRows == 4);
    switch (rows_) {
      case 1:
        return transposed_ ? StreamDots<1>() : StreamRows<1>();
      case 2:
        return transposed_ ? StreamDots<2>() : StreamRows<2>();
      case 3:
        return transposed_ ? StreamDots<3>() : StreamRows<3>();
      case 4:
        return transposed_ ? StreamDots<4>() : StreamRows<4>();
      default:
        return Panels();
    }
  }

 private:
  static JQ_INLINE Vec Splat(Word word) { return word - Vec{}; }

  // Reads no more than `valid` bytes. What fills the rest meets a zero of x, or lands in a
  // column that is not stored.
  static JQ_INLINE Ints LoadCodes(const uint8_t* from, int64_t valid) {
    return __builtin_expect(valid >= kBytes, 1) ? Load<Ints>(from) : LoadPartial(from, valid);
  }
  static __attribute__((noinline)) Ints LoadPartial(const uint8_t* from, int64_t valid) {
    Ints codes{};
    std::memcpy(&codes, from, valid);
    return codes;
  }

  // The quads at row k of kBytes columns of a (k, n) weight; Isa::Unscramble puts them in order.
  template <bool kWhole>
  JQ_INLINE void LoadQuads(int64_t k, int64_t col, Ints quads[4]) const {
    JQ_UNROLL for (int i = 0; i < 4; ++i) {
      quads[i] = flip_ ^ (kWhole ? Load<Ints>(w_ + (k + i) * n_ + col)
                                 : LoadCodes(w_ + Min(k + i, k_ - 1) * n_ + col, cols_ - col));
    }
    Isa::InterleaveBytes(quads);
  }

  // Writes `quads` quads of a row of x, from k on and zero past its end.
  JQ_INLINE void PackX(int64_t row, int64_t k, int64_t quads, Word* __restrict to,
                       int64_t quad_stride, int64_t plane_stride) const {
    const X* __restrict x = x_ + row * x_stride_ + k;
    const int64_t whole = Min(quads, (k_ - k) / 4);
    for (int64_t q = 0; q < whole; ++q) {
      JQ_UNROLL for (int p = 0; p < kPlanes; ++p) {
        to[q * quad_stride + p * plane_stride] = A::Pack(x + 4 * q, p);
      }
    }
    for (int64_t q = whole; q < quads; ++q) {
      X quad[4] = {};
      for (int64_t i = 4 * q; i < Min(4 * q + 4, k_ - k); ++i) quad[i - 4 * q] = x[i];
      for (int p = 0; p < kPlanes; ++p) to[q * quad_stride + p * plane_stride] = A::Pack(quad, p);
    }
  }

  void Store(int64_t row, const Vec* sums) const {
    const Word offset = A::Offset(x_ + row * x_stride_, k_);
    const char* from = reinterpret_cast<const char*>(sums);
    Word* __restrict to = out_ + row * n_;
    for (int64_t col = 0, cols = cols_; col < cols; ++col) {
      to[col] = Load<Word>(from + 4 * col) + offset;
    }
  }

  // A few rows times an (n, k) weight: dot products along the weight's rows.
  template <int M>
  void StreamDots() const {
    constexpr int kAtOnce = M <= 2 ? 4 : 2;
    const Driver d = *this;  // A local copy stays in registers across the stores.
    Word* xs = reinterpret_cast<Word*>(scratch_);
    for (int m = 0; m < M; ++m) {
      const Word offset = A::Offset(x_ + m * x_stride_, k_);
      for (int64_t col = 0; col < cols_; ++col) out_[m * n_ + col] = offset;
    }
    for (int64_t k = 0; k < k_; k += kStreamDepth) {
      const int64_t depth = Min(kStreamDepth, k_ - k), vecs = CeilDiv(depth, kBytes);
      // Planes are padded by one vector so that they do not share cache sets.
      const int64_t plane = (vecs + 1) * kLanes;
      for (int m = 0; m < M; ++m) PackX(m, k, vecs * kLanes, xs + m * kPlanes * plane, 1, plane);
      for (int64_t col = 0; col < d.cols_; col += kAtOnce) {
        const uint8_t* w[kAtOnce];
        JQ_UNROLL for (int r = 0; r < kAtOnce; ++r) w[r] =
            d.w_ + Min(col + r, d.cols_ - 1) * d.k_ + k;
        Vec sums[kAtOnce][M] = {};
        auto accumulate = [&](int64_t v, int64_t valid) __attribute__((always_inline)) {
          JQ_UNROLL for (int r = 0; r < kAtOnce; ++r) {
            __builtin_prefetch(w[r] + v * kBytes + kAtOnce * d.k_);
            const Ints quads = d.flip_ ^ LoadCodes(w[r] + v * kBytes, valid);
            JQ_UNROLL for (int p = 0; p < kPlanes; ++p) {
              JQ_UNROLL for (int m = 0; m < M; ++m) {
                const Vec x = Load<Vec>(xs + (m * kPlanes + p) * plane + v * kLanes);
                sums[r][m] = A::Mac(sums[r][m], A::Plane(quads, p), x);
              }
            }
          }
        };
        for (int64_t v = 0; v < depth / kBytes; ++v) accumulate(v, kBytes);
        if (depth % kBytes) accumulate(depth / kBytes, depth % kBytes);
        JQ_UNROLL for (int r = 0; r < kAtOnce; ++r) {
          JQ_UNROLL for (int m = 0; m < M; ++m) {
            if (col + r < d.cols_) d.out_[m * d.n_ + col + r] += SumLanes(sums[r][m]);
          }
        }
      }
    }
  }

  static JQ_INLINE Word SumLanes(Vec v) {
    typedef Word Four __attribute__((vector_size(16)));
    const char* lanes = reinterpret_cast<const char*>(&v);
    Four sum = Load<Four>(lanes);
    JQ_UNROLL for (int i = 16; i < kBytes; i += 16) sum += Load<Four>(lanes + i);
    return (sum[0] + sum[2]) + (sum[1] + sum[3]);
  }

  // A few rows times a (k, n) weight: four of its rows at a time are added to sums in the cache.
  template <int M>
  void StreamRows() const {
    const Driver d = *this;
    const int64_t vecs = CeilDiv(cols_, kBytes) * 4;
    const int64_t ahead = n_ * 4 * CeilDiv(kPrefetchBytes, 4 * cols_);
    std::memset(scratch_, 0, M * vecs * kBytes);
    for (int64_t k = 0; k < d.k_; k += 4) {
      Word xs[M][kPlanes];
      JQ_UNROLL for (int m = 0; m < M; ++m) d.PackX(m, k, 1, xs[m], kPlanes, 1);
      auto accumulate = [&](int64_t col, const Ints quads[4]) __attribute__((always_inline)) {
        JQ_UNROLL for (int j = 0; j < 4; ++j) {
          JQ_UNROLL for (int m = 0; m < M; ++m) {
            Vec& slot = d.scratch_[m * vecs + col / kLanes + j];
            Vec sum = slot;
            JQ_UNROLL for (int p = 0; p < kPlanes; ++p) {
              sum = A::Mac(sum, A::Plane(quads[j], p), Splat(xs[m][p]));
            }
            slot = sum;
          }
        }
      };
      Ints quads[4];
      int64_t col = 0;
      for (; k + 4 <= d.k_ && col + kBytes <= d.cols_; col += kBytes) {
        JQ_UNROLL for (int i = 0; i < 4; ++i)
            __builtin_prefetch(d.w_ + (k + i) * d.n_ + col + ahead);
        d.LoadQuads<true>(k, col, quads);
        accumulate(col, quads);
      }
      for (; col < d.cols_; col += kBytes) {
        d.LoadQuads<false>(k, col, quads);
        accumulate(col, quads);
      }
    }
    for (int64_t v = 0; v < M * vecs; v += 4) {
      Ints sums[4];
      std::memcpy(sums, scratch_ + v, sizeof sums);
      Isa::Unscramble(sums);
      std::memcpy(scratch_ + v, sums, sizeof sums);
    }
    for (int m = 0; m < M; ++m) Store(m, scratch_ + m * vecs);
  }

  // Many rows: the weight is unpacked one panel at a time, and every row of x passes over it.
  void Panels() const {
    const int64_t vecs = CeilDiv(cols_, kBytes) * 4;
    Vec* panel = scratch_;
    Vec* sums = panel + kSteps * vecs;
    std::memset(sums, 0, rows_ * vecs * kBytes);
    for (int64_t k = 0; k < k_; k += kDepth) {
      const int64_t quads = CeilDiv(Min(kDepth, k_ - k), 4), steps = quads * kPlanes;
      transposed_ ? PackTransposed(k, quads, vecs, panel) : PackPanel(k, quads, panel);
      for (int64_t row = 0; row < rows_; row += kTileRows) {
        const int64_t rows = Min(kTileRows, rows_ - row);
        alignas(64) Word xs[kTileRows * kSteps];
        for (int m = 0; m < rows; ++m) PackX(row + m, k, quads, xs + m * kSteps, kPlanes, 1);
        for (int64_t v = 0; v * kLanes < cols_; v += kTileVecs) {
          Tile<kTileRows>(rows, steps, xs, panel + v * kSteps, sums + row * vecs + v, vecs);
        }
      }
    }
    for (int64_t row = 0; row < rows_; ++row) Store(row, sums + row * vecs);
  }

  // A panel holds strips of kTileCols columns, each of kSteps steps of kTileVecs vectors.
  static JQ_INLINE void Spread(Ints quads, int64_t quad, int64_t vec, Vec* panel) {
    Vec* to = panel + vec / kTileVecs * kTileVecs * kSteps + vec % kTileVecs;
    JQ_UNROLL for (int p = 0; p < kPlanes; ++p) {
      to[(quad * kPlanes + p) * kTileVecs] = A::Plane(quads, p);
    }
  }

  void PackPanel(int64_t first, int64_t count, Vec* panel) const {
    const Driver d = *this;
    for (int64_t q = 0, k = first; q < count; ++q, k += 4) {
      for (int64_t col = 0, v = 0; col < d.cols_; col += kBytes, v += 4) {
        JQ_UNROLL for (int i = 0; i < 4; ++i) __builtin_prefetch(d.w_ + (k + i + 16) * d.n_ + col);
        Ints quads[4];
        const bool whole = k + 4 <= d.k_ && col + kBytes <= d.cols_;
        whole ? d.LoadQuads<true>(k, col, quads) : d.LoadQuads<false>(k, col, quads);
        Isa::Unscramble(quads);
        JQ_UNROLL for (int j = 0; j < 4; ++j) Spread(quads[j], q, v + j, panel);
      }
    }
  }

  void PackTransposed(int64_t first, int64_t count, int64_t vecs, Vec* panel) const {
    const Driver d = *this;
    for (int64_t v = 0, col = 0; v < vecs; ++v, col += kLanes) {
      for (int64_t q = 0, k = first; q < count; q += 4, k += 16) {
        Ints quads[4];
        if (col + kLanes <= d.cols_ && k + 16 <= d.k_) {
          const uint8_t* w = d.w_ + col * d.k_ + k;
          // Over four turns this fetches one cache line of each of the next kLanes rows.
          JQ_UNROLL for (int i = 0; i < kLanes; i += 4) {
            __builtin_prefetch(w + (kLanes + i + q / 4 % 4) * d.k_);
          }
          Isa::LoadTransposed(w, d.k_, quads);
        } else {
          uint8_t edge[kLanes * 16] = {};
          for (int64_t r = 0; r < Min(kLanes, d.cols_ - col); ++r) {
            std::memcpy(edge + r * 16, d.w_ + (col + r) * d.k_ + k, Min(16, d.k_ - k));
          }
          Isa::LoadTransposed(edge, 16, quads);
        }
        JQ_UNROLL for (int j = 0; j < 4; ++j) Spread(d.flip_ ^ quads[j], q + j, v, panel);
      }
    }
  }

  // The micro-kernel: M x kTileCols sums stay in registers for a panel's whole depth.
  template <int M>
  static __attribute__((noinline)) void Tile(int64_t rows, int64_t steps, const Word* xs,
                                             const Vec* strip, Vec* out, int64_t stride) {
    if constexpr (M > 1) {
      if (rows < M) return Tile<M - 1>(rows, steps, xs, strip, out, stride);
    }
    Vec sums[M][kTileVecs] = {};
    for (int64_t s = 0; s < steps; ++s) {
      JQ_UNROLL for (int m = 0; m < M; ++m) {
        const Vec x = Splat(xs[m * kSteps + s]);
        JQ_UNROLL for (int j = 0; j < kTileVecs; ++j) {
          sums[m][j] = A::Mac(sums[m][j], strip[s * kTileVecs + j], x);
        }
      }
    }
    JQ_UNROLL for (int m = 0; m < M; ++m) {
      JQ_UNROLL for (int j = 0; j < kTileVecs; ++j) out[m * stride + j] += sums[m][j];
    }
  }

  static constexpr int64_t kPrefetchBytes = 4096;

  const uint8_t* w_;
  const X* x_;
  Word* out_;
  Vec* scratch_;
  int64_t rows_, cols_, k_, n_, x_stride_;
  bool transposed_;
  uint32_t flip_;  // Turns stored codes into the signedness that the arithmetic takes.
};

template <class Isa>
void Run(const Problem& problem, const Block& block, void* scratch) {
  if (problem.integer) return Driver<Isa, IntegerArithmetic<Isa>>(problem, block, scratch).Run();
  Driver<Isa, FloatArithmetic<Isa>>(problem, block, scratch).Run();
}

}  // namespace
}  // namespace jaxquant
