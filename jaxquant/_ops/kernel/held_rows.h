// A few tiles of rows times a (k, n) weight of bytes, without a panel.
//
// Some rows of the weight are held in registers while all of x meets them, and the totals of one
// run of columns stay in the first cache. So the weight passes through that cache only once.
#pragma once

#include "block.h"

namespace jaxquant {
namespace {

// On NEON it is unmeasured, as floats are in 256-bit vectors.
template <class A>
constexpr bool kHoldsRows = A::kInteger ? A::kPlanes == 1 && sizeof(typename A::Vec) >= 32
                                        : !A::kGrouped && sizeof(typename A::Vec) == 64;

template <class Isa, class A>
struct HeldRows : Operands<Isa, A> {
  using Base = Operands<Isa, A>;
  using Base::arithmetic_, Base::x_, Base::w_, Base::scratch_, Base::rows_, Base::cols_,
      Base::first_, Base::end_, Base::w_stride_, Base::opens_, Base::closes_, Base::results_,
      Base::fetching_, Base::Splat, Base::Unscramble;
  using Base::Base, Base::kLanes, Base::kBytes, Base::kPlanes;
  using typename Base::Ints, typename Base::Vec;
  static constexpr int64_t kMostRows = A::kSplit ? 32 : kFewRows, kMostQuads = 64;
  // The words of a row of x that meet what is held, and the quads that this is made from.
  static constexpr int kHeld = A::kSplit || kBytes == 32 ? 2 : 4, kQuads = kHeld / kPlanes;
  // The runs that each vector of those quads' columns must fetch.
  static constexpr int kFetches = 4 * kQuads * kBytes / kRunBytes;
  // The totals, and what LineUp writes.
  static_assert(kMostRows * (kMaxStripCols + kMostQuads * (kPlanes + 1 + 2 * kMostRestsOfQuad)) *
                    4 <=
                kScratchBytes);

  // Fewer rows would outrun the fetching. With VNNI on Zen 4, panels are as fast unless rows
  // collide. This is measured on Zen 4 and 5 alone, so only the CPUs that fetch as they do take it.
  static bool Takes(const Problem& p) {
    const Fetching how = p.fetching;
    const bool pays = !A::kInteger     ? how.into_first && !p.is_unsigned
                      : how.into_first ? p.m > 8
                      : A::kSplit      ? how.large_panels && p.m > 8
                                       : how.after_packing && p.m >= 16 && Collide(p.w_stride);
    return pays && p.m <= kMostRows && !p.transposed && p.k % (4 * kQuads) == 0 &&
           p.n % kBytes == 0;
  }

  // Whether rows that lie this far apart all share the same sets of the first cache.
  static bool Collide(int64_t stride) { return stride % 4096 == 0; }

  void Run() const {
    // Fetching further down a run whose rows collide would evict those that are in use. So there
    // the lead is the whole depth, and the next run is fetched. Zen 5 does not mind.
    const bool zen5 = fetching_.into_first, collide = Collide(w_stride_);
    const int64_t depth = zen5 ? 16 : collide ? 8 : kMostQuads, lead = zen5 || collide ? 8 : 4;
    Vec* totals = reinterpret_cast<Vec*>(scratch_);
    const int64_t size = cols_ / kLanes * rows_;
    if (opens_) std::memset(totals, 0, size * kBytes);
    uint32_t* words = reinterpret_cast<uint32_t*>(totals + size);
    const Rest* rests[kMostRows / kPreparedRows];
    for (int64_t row = 0; A::kSplit && row < rows_; row += kPreparedRows) {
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
        if constexpr (A::kInteger) Unscramble(totals);
        for (int j = 0; j < 4; ++j) results.Write(col + j * kLanes, totals[j], kLanes);
      }
    }
  }

 private:
  // Writes x in the order in which Add reads it: for each kQuads quads, those of each row. For
  // SplitBytes, each quad's rests come first, as a row plus one and the codes, and then a zero. And
  // each tile starts with how its masks differ from the last tile's.
  JQ_OUTLINE void LineUp(int64_t first, int64_t end, const Rest** rests, uint32_t* to) const {
    const auto x = x_;
    const int64_t rows = rows_;
    for (int64_t q = first; q < end; q += kQuads) {
      for (int i = 0; A::kSplit && i < kHeld; ++i, *to++ = 0) {
        for (int64_t row = 0; row < rows; row += kPreparedRows) {
          for (const Rest*& rest = rests[row / kPreparedRows]; rest->quad == q + i; ++rest) {
            *to++ = row + rest->row + 1, *to++ = rest->codes;
          }
        }
      }
      uint64_t last = 0;
      for (int64_t row = 0; row < rows; ++row, to += kHeld) {
        if (A::kSplit && row % kPreparedRows == 0) {
          const uint64_t masks = Load<uint64_t>(x.Masks(row) + q);
          Store(to, masks ^ last), last = masks, to += kHeld;
        }
        std::memcpy(to, x.Planes(row) + q * kPlanes, 4 * kHeld);
      }
    }
  }

  // One run of `width` columns. It fetches `lead` quads ahead, and after its own the run at `next`.
  JQ_OUTLINE void Add(const uint8_t* corner, int64_t quads, int64_t width, uintptr_t next,
                      int64_t lead, const uint32_t* words, Vec* totals) const {
    const A arithmetic = arithmetic_;
    const int64_t stride = w_stride_, rows = rows_;
    for (int64_t q = 0; q < quads; q += kQuads, corner += 4 * kQuads * stride) {
      uintptr_t ahead = q + lead < quads ? Address(corner) + 4 * lead * stride
                                         : next + 4 * (q + lead - quads) * stride;
      const uintptr_t last = ahead + 4 * kQuads * stride;
      const auto fetch = [&]() __attribute__((always_inline)) {
        JQ_UNROLL for (int at = 63; at < kRunBytes; at += 64) Prefetch<kFirstCache>(ahead + at);
        ahead += stride;
      };
      Vec* own = totals;
      const uint32_t* x = words;
      for (int64_t col = 0; col < width; col += kBytes) {
        if constexpr (kFetches == 1) fetch();
        Vec w[kHeld][4];
        if constexpr (A::kInteger) {
          x = Hold(arithmetic, corner + col, stride, words, w, own);
        } else {
          Widen(corner + col, stride, w), x = words;
        }
        for (int64_t row = 0; row < rows; row += kPreparedRows) {
          if (kFetches > 1 && row < kFetches * kPreparedRows) fetch();
          AddTile(w, rows - row, x, own);
        }
      }
      while (ahead < last) fetch();  // After a narrow run
      words = x;
    }
  }

  static JQ_INLINE void Widen(const uint8_t* from, int64_t stride, Vec w[kHeld][4]) {
    JQ_UNROLL for (int i = 0; i < kHeld; ++i, from += stride) {
      JQ_UNROLL for (int j = 0; j < 4; ++j) w[i][j] = WidenInOrder<Isa, A, false>(from, j, kBytes);
    }
  }

  // Reads the quads of four vectors of columns, and adds their rests. Returns the end of those.
  static JQ_INLINE const uint32_t* Hold(const A& arithmetic, const uint8_t* from, int64_t stride,
                                        const uint32_t* x, Ints w[kHeld][4], Ints* totals) {
    JQ_UNROLL for (int i = 0; i < 4 * kHeld; ++i, from += stride) {
      asm("" : "+r"(from));  // Or GCC keeps a pointer for each row, and runs out of registers.
      arithmetic.Spread(Load<Ints>(from), &w[i / 4][i % 4]);
    }
    JQ_UNROLL for (int i = 0; i < kHeld; ++i) {
      Isa::InterleaveBytes(w[i]);
      if constexpr (A::kSplit) {
        for (; *x; x += 2) {
          const Ints codes = Splat(x + 1);
          Ints* sums = totals + 4 * (*x - 1);
          JQ_UNROLL for (int j = 0; j < 4; ++j) {
            sums[j] = arithmetic.AddRest(sums[j], w[i][j], codes);
          }
        }
        ++x;
      }
    }
    return x;
  }

  // Moves `x` and `totals` on by a tile, or by the rows that are `left`.
  static JQ_INLINE void AddTile(Vec w[kHeld][4], int64_t left, const uint32_t*& x, Vec*& totals) {
    if constexpr (A::kSplit) {
      JQ_UNROLL for (int i = 0; i < kHeld; ++i) {
        const Ints change = Splat(x++);
        JQ_UNROLL for (int j = 0; j < 4; ++j) w[i][j] ^= change;
      }
    }
    JQ_UNROLL for (int m = 0; m < kPreparedRows; ++m, x += kHeld, totals += 4) {
      if (m == left) break;
      if constexpr (A::kSplit) {
        Isa::AddPairsInPlace(totals, w, Splat(x), Splat(x + 1));
      } else {
        Vec sums[4] = {totals[0], totals[1], totals[2], totals[3]};
        JQ_UNROLL for (int i = 0; i < kHeld; ++i) {
          JQ_UNROLL for (int j = 0; j < 4; ++j) {
            sums[j] = TileMac<Isa, A>(sums[j], w[i][j], Splat(x + i));
          }
        }
        JQ_UNROLL for (int j = 0; j < 4; ++j) totals[j] = sums[j];
      }
    }
  }
};

}  // namespace
}  // namespace jaxquant
