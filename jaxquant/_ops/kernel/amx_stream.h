// A few bands of x on AMX: the weight is used as it comes from memory.
#pragma once

#include "amx_bands.h"

namespace jaxquant {
namespace {

template <int kValue>
struct Index {
  static constexpr int value = kValue;
};

// A loop whose counter is a constant, as a register's number must be.
template <int kCount, class Body>
JQ_INLINE void Unrolled(const Body& body) {
  if constexpr (kCount > 1) Unrolled<kCount - 1>(body);
  body(Index<kCount - 1>{});
}

// An (n, k) weight needs no unpacking, if x is turned into quads instead and the sums turned back.
template <int kBands>
class AmxDots : Bands {
  // Each band has a register of sums, and then one for its quads.
  static constexpr int kX = kBands, kW = 2 * kBands;

 public:
  static bool Fits(const Problem& p) {
    return kBands * kSide * CeilDiv(p.k, kBytes) * kBytes <= int64_t{kScratchBytes};
  }

  AmxDots(const Problem& p, const Block& b, void* scratch)
      : Bands(p, b, scratch, kBands, 0), is_unsigned_(p.is_unsigned) {}

  void Run() const {
    for (int64_t q = 0; q < end_; q += kSide) {
      for (int band = 0; band < kBands; ++band) {
        Ints rows[kSide], *to = planes_ + q * kBands + band * kSide;
        JQ_UNROLL for (int i = 0; i < kSide; ++i) {
          rows[i] = Load<Ints>(x_.Planes(FirstRow(band) + Min(i, height_ - 1)) + q);
        }
        Transpose(rows, kBytes, kSide, [&](int i, Ints quads) { to[i] = quads; });
      }
    }
    Configure(0);
    for (int64_t col = 0; col < cols_; col += kSide) {
      is_unsigned_ ? Columns<uint8_t>(col) : Columns<int8_t>(col);
    }
    Amx::Release();
  }

 private:
  template <class Code>
  JQ_INLINE void Columns(int64_t col) const {
    const uint8_t* w = w_ + col * w_stride_;
    const int64_t stride = w_stride_, bytes = bytes_, left = (n_ - col_ - col) * stride;
    Unrolled<kBands>([](auto band) { Amx::Zero<band.value>(); });
    for (int64_t k = 0; k < bytes; k += kBytes) {
      if (__builtin_expect((kSide - 1) * stride + k + kBytes <= left, 1)) {
        // A few lines ahead in the same rows, and then in the next 16.
        const int64_t lead = 4 * kBytes + (k + 4 * kBytes < bytes ? 0 : (kSide - 1) * stride);
        JQ_UNROLL for (int i = 0; i < kSide; ++i) Prefetch(Address(w) + k + lead + i * stride);
        Amx::Load<kW>(w + k, stride);
      } else {
        uint8_t padded[kSide][64];
        CopyCorner(col, k, padded);
        Amx::Load<kW>(padded, kBytes);
      }
      Unrolled<kBands>([&](auto band) {
        Amx::Load<kX + band.value>(planes_ + k / 4 * kBands + band.value * kSide, kBytes);
        Amx::Mac<band.value, kW, kX + band.value, Code, int8_t>();
      });
    }
    Unrolled<kBands>([&](auto band) {
      Ints sums[kSide];
      Amx::Store<band.value>(sums, kBytes);
      Transpose(sums, kBytes, height_, [&](int i, Ints sum) {
        if (i >= height_) return;
        const int64_t row = FirstRow(band.value) + i;
        // Write allows for unsigned codes.
        results_[row].Write(col, is_unsigned_ ? sum : sum - *x_.Last(row), cols_ - col);
      });
    });
  }

  bool is_unsigned_;
};

// A (k, n) weight is unpacked in squares of 64 bytes, each while the one before is multiplied.
// Memory stays busy only if the two are finely interleaved.
template <int kBands>
class AmxSquares : Bands {
  // The first four registers take turns at sums. Then come the bands, and the rest are for columns.
  static constexpr int kX = 4, kW = kX + kBands;
  static constexpr int64_t kSteps = kSide + 1, kSquareSize = 4 * kSteps;
  static_assert(2 * kSquareSize * kBytes + 4 * kBands * kSide * kMaxStripCols <= kScratchBytes);

 public:
  AmxSquares(const Problem& p, const Block& b, void* scratch)
      : Bands(p, b, scratch, kBands, 2 * kSquareSize) {}

  void Run() const {
    const AmxSquares d = *this;  // A local copy stays in registers across the stores.
    const int64_t stride = w_stride_;
    Prefetcher<2> ahead(w_, 4 * kSide * stride, cols_, stride, fetching_);
    Panel ready{0, kSide, 0, 4, kSteps, planes_, {}, {}}, next = ready;
    next.planes += kSquareSize;
    Configure(kW);
    Unpack(ready, IsWhole(ready));
    for (;;) {
      if ((next.col += kBytes) >= d.cols_) next.col = 0, next.first += kSide;
      if (next.first >= d.end_) break;
      if (d.IsWhole(next)) {
        const uint8_t* w = d.w_ + 4 * next.first * stride + next.col;
        Ints* to = next.planes;
        d.Multiply(ready, [&]() __attribute__((always_inline)) {
          Ints quads[4];
          JQ_UNROLL for (int i = 0; i < 4; ++i, w += stride) {
            if (i % 2 == 0) ahead.Next();
            quads[i] = Load<Ints>(w);
          }
          AmxVectors::InterleaveBytes(quads);
          JQ_UNROLL for (int j = 0; j < 4; ++j) d.arithmetic_.Spread(quads[j], to + j * kSteps);
          ++to;
        });
      } else {
        for (int64_t col = next.col; col < Min(next.col + kBytes, d.cols_); col += 2) ahead.Next();
        Unpack(next, false);
        d.Multiply(ready, [] {});
      }
      Ints* const spare = ready.planes;
      ready = next, next.planes = spare;
    }
    d.Multiply(ready, [] {});
    Amx::Release();
    WriteTotals();
  }

 private:
  // Calls `meanwhile` 16 times. Sums are stored a product late, so as not to wait for them.
  template <class Meanwhile>
  JQ_INLINE void Multiply(const Panel& square, const Meanwhile& meanwhile) const {
    if (square.col == 0) {
      Unrolled<kBands>([&](auto band) {
        Amx::Load<kX + band.value>(x_.Planes(FirstRow(band.value)) + square.first, 4 * x_.stride());
      });
    }
    const auto totals = [&](int i) { return Totals(i % kBands, square.col / kLanes + i / kBands); };
    constexpr int kProducts = 4 * kBands;
    Unrolled<4 * kProducts>([&](auto turn) __attribute__((always_inline)) {
      constexpr int i = turn.value / 4, part = turn.value % 4, vec = i / kBands;
      constexpr int kColumns = kW + vec % (8 - kW);
      if constexpr (part == 0) Resume<i % 4>(square, totals(i));
      if constexpr (part == 1) {
        if (i % kBands == 0) Amx::Load<kColumns>(square.planes + vec * kSteps, kBytes);
        Amx::Mac<i % 4, kX + i % kBands, kColumns>();
      }
      if constexpr (part == 3 && i > 0) Amx::Store<(i - 1) % 4>(totals(i - 1), kBytes);
      if (turn.value % kBands == 0) meanwhile();
    });
    Amx::Store<3>(totals(kProducts - 1), kBytes);
  }
};

}  // namespace
}  // namespace jaxquant
