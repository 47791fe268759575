// Turns a block's sums into results, and writes them.
#pragma once

#include "operands.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
class Results {
  using Floats = typename Isa::Floats;
  using Total = typename A::Total;
  static constexpr int kLanes = sizeof(Floats) / 4;
  static constexpr bool kWholeSums = A::kInteger && !A::kGrouped;

 public:
  // It is passed by value, since a store could otherwise alias its fields.
  struct Row {
    uint32_t* out;
    const float* column_scales;
    int64_t cols;  // To the end of the weight
    uint32_t start;
    float scale;
    bool scaled;

    // Up to kLanes results.
    JQ_INLINE void Write(int64_t col, Total sums, int64_t count) const {
      if (count <= 0) return;
      if constexpr (kWholeSums) sums += start;
      if (scaled) {
        const Floats scales = column_scales
                                  ? scale * LoadUpTo<Floats>(column_scales + col, 4 * (cols - col))
                                  : scale - Floats{};
        sums =
            (Total)((kWholeSums ? ToFloats<Isa>((typename Isa::Ints)sums) : (Floats)sums) * scales);
      }
      if (count >= kLanes) return Store(out + col, sums);
      const Total part = sums;
      std::memcpy(out + col, &part, 4 * count);
    }
  };

  Results(const Problem& p, const Block& b)
      : x_(p, b.row),
        out_(static_cast<uint32_t*>(b.out) + b.row * p.n + b.col),
        row_scales_(p.row_scales ? p.row_scales + b.row : nullptr),
        column_scales_(p.column_scales ? p.column_scales + b.col : nullptr),
        n_(p.n),
        cols_(p.n - b.col),
        starts_(b.first == 0),
        scaled_(b.depth == p.k && (p.row_scales || p.column_scales)) {}

  JQ_INLINE Row operator[](int64_t row) const {
    return {At(row),
            column_scales_,
            cols_,
            kWholeSums && starts_ ? *x_.Last(row) : 0,
            row_scales_ ? row_scales_[row] : 1,
            scaled_};
  }

  JQ_INLINE uint32_t* At(int64_t row) const { return out_ + row * n_; }
  // Where the results of the row that many further on will lie, whether or not there is one.
  JQ_INLINE uintptr_t After(int64_t row, int64_t rows) const {
    return Address(At(row)) + 4 * rows * n_;
  }

  // For sums that were stored one by one.
  JQ_OUTLINE void FinishInPlace(int64_t rows, int64_t cols) const {
    for (int64_t row = 0; row < rows; ++row) {
      const Row own = (*this)[row];
      for (int64_t col = 0; col < cols; col += kLanes) {
        own.Write(col, LoadUpTo<Total>(own.out + col, 4 * (cols - col)), cols - col);
      }
    }
  }

 private:
  Rows<Isa, A> x_;
  uint32_t* out_;
  const float *row_scales_, *column_scales_;
  int64_t n_, cols_;
  bool starts_, scaled_;
};

}  // namespace
}  // namespace jaxquant
