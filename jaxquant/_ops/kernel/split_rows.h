// A few tiles of rows times a (k, n) weight, by SplitBytes and without a panel.
//
// Eight rows of the weight stay in registers while all of x meets them, and the totals of one run
// of columns stay in the first cache. So the weight passes through that cache only once.
#pragma once

#include "block.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
struct SplitRows : Operands<Isa, A> {
  using Base = Operands<Isa, A>;
  using Base::arithmetic_, Base::x_, Base::w_, Base::scratch_, Base::rows_, Base::cols_,
      Base::first_, Base::end_, Base::w_stride_, Base::opens_, Base::closes_, Base::results_,
      Base::Splat, Base::Unscramble;
  using Base::Base, Base::kLanes, Base::kBytes;
  using typename Base::Ints;
  static constexpr int64_t kMostRows = 32, kMostQuads = 64;
  // The totals, and what LineUp writes.
  static_assert(kMostRows * (kMaxStripCols + kMostQuads * (2 + 2 * kMostRestsOfQuad)) * 4 <=
                kScratchBytes);

  // Two tiles would outrun the fetching. On CPUs that take small panels, it is unmeasured.
  static bool Takes(const Problem& p) {
    return p.fetching.large_panels && !p.transposed && p.k % 8 == 0 && p.n % kBytes == 0 &&
           p.m > 2 * kPreparedRows && p.m <= kMostRows;
  }

  void Run() const {
    // If a run's rows share cache sets, fetching further down would evict those that are in use.
    // So there the lead is the whole depth, and the next run is fetched.
    const bool collides = w_stride_ % 4096 == 0;
    const int64_t depth = collides ? 8 : kMostQuads, lead = collides ? depth : 4;
    Ints* totals = reinterpret_cast<Ints*>(scratch_);
    const int64_t size = cols_ / kLanes * rows_;
    if (opens_) std::memset(totals, 0, size * kBytes);
    uint32_t* words = reinterpret_cast<uint32_t*>(totals + size);
    const Rest* rests[kMostRows / kPreparedRows];
    for (int64_t row = 0; row < rows_; row += kPreparedRows) {
      const Rest*& rest = rests[row / kPreparedRows] = x_.Rests(row);
      while (rest->quad < first_) ++rest;
    }
    for (int64_t first = first_; first < end_; first += depth) {
      const int64_t quads = Min(depth, end_ - first);
      LineUp(first, first + quads, rests, words);
      const uint8_t* w = w_ + 4 * first * w_stride_;
      for (int64_t col = 0; col < cols_; col += kRunBytes) {
        const int64_t width = Min(kRunBytes, cols_ - col);
        const int64_t next = col + width < cols_ ? col + width : 4 * quads * w_stride_;
        Add(w + col, quads, width, Address(w) + next, lead, words, totals + col / kLanes * rows_);
      }
    }
    for (int64_t col = 0; closes_ && col < cols_; col += kBytes) {
      for (int64_t row = 0; row < rows_; ++row, totals += 4) {
        const auto results = results_[row];
        Unscramble(totals);
        for (int j = 0; j < 4; ++j) results.Write(col + j * kLanes, totals[j], kLanes);
      }
    }
  }

 private:
  // Writes x in the order in which Add reads it. Each pair of quads has:
  // - for each quad, its rests as a row plus one and the codes, and then a zero;
  // - for each tile, how its two masks differ from the last tile's, and then its rows' two quads.
  JQ_OUTLINE void LineUp(int64_t first, int64_t end, const Rest** rests, uint32_t* to) const {
    const auto x = x_;
    const int64_t rows = rows_;
    for (int64_t q = first; q < end; q += 2) {
      for (int i = 0; i < 2; ++i, *to++ = 0) {
        for (int64_t row = 0; row < rows; row += kPreparedRows) {
          for (const Rest*& rest = rests[row / kPreparedRows]; rest->quad == q + i; ++rest) {
            *to++ = row + rest->row + 1, *to++ = rest->codes;
          }
        }
      }
      uint64_t last = 0;
      for (int64_t row = 0; row < rows; ++row, to += 2) {
        if (row % kPreparedRows == 0) {
          const uint64_t masks = Load<uint64_t>(x.Masks(row) + q);
          Store(to, masks ^ last), last = masks, to += 2;
        }
        Store(to, Load<uint64_t>(x.Planes(row) + q));
      }
    }
  }

  // One run of `width` columns. It fetches `lead` quads ahead, and after its own the run at `next`.
  JQ_OUTLINE void Add(const uint8_t* corner, int64_t quads, int64_t width, uintptr_t next,
                      int64_t lead, const uint32_t* words, Ints* totals) const {
    const A arithmetic = arithmetic_;
    const int64_t stride = w_stride_, rows = rows_;
    for (int64_t q = 0; q < quads; q += 2, corner += 8 * stride) {
      uintptr_t ahead = q + lead < quads ? Address(corner) + 4 * lead * stride
                                         : next + 4 * (q + lead - quads) * stride;
      Ints* own = totals;
      const uint32_t* x = words;
      for (int64_t col = 0; col < kRunBytes; col += kBytes) {
        JQ_UNROLL for (int i = 0; i < 8 * kBytes / kRunBytes; ++i, ahead += stride) {
          JQ_UNROLL for (int at = 63; at < kRunBytes; at += 64) Prefetch<kFirstCache>(ahead + at);
        }
        if (col >= width) continue;  // A narrow run still fetches eight rows.
        Ints w[2][4];
        const uint8_t* from = corner + col;
        JQ_UNROLL for (int i = 0; i < 8; ++i, from += stride) {
          asm("" : "+r"(from));  // Or GCC keeps a pointer for each row, and runs out of registers.
          w[i / 4][i % 4] = Load<Ints>(from);
        }
        x = words;
        JQ_UNROLL for (int i = 0; i < 2; ++i, ++x) {
          Isa::InterleaveBytes(w[i]);
          for (; *x; x += 2) {
            const Ints codes = Splat(x + 1);
            Ints* sums = own + 4 * (*x - 1);
            JQ_UNROLL for (int j = 0; j < 4; ++j) {
              sums[j] = arithmetic.AddRest(sums[j], w[i][j], codes);
            }
          }
        }
        for (int64_t left = rows; left > 0; left -= kPreparedRows) {
          JQ_UNROLL for (int i = 0; i < 2; ++i) {
            const Ints change = Splat(x++);
            JQ_UNROLL for (int j = 0; j < 4; ++j) w[i][j] ^= change;
          }
          JQ_UNROLL for (int m = 0; m < kPreparedRows; ++m, x += 2, own += 4) {
            if (m == left) break;
            Isa::AddPairsInPlace(own, w, Splat(x), Splat(x + 1));
          }
        }
      }
      words = x;
    }
  }
};

}  // namespace
}  // namespace jaxquant
