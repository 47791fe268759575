// Lets an instruction set whose byte product gives 16-bit sums add two steps before it widens them.
//
// A 16-bit sum then takes four codes of x, two from each quad of a pair, times weights of up to
// 255. It holds them if the positive codes add up to at most 128, and so do the negative ones.
// Negating a code and complementing its weights changes a sum only by a known amount. So for each
// tile of rows, signs are chosen that make most sums fit. Under a min-max scale, about one quad in
// a hundred still does not. That is split off, and multiplied by itself as a *rest*.
//
// The quads of a pair are neighbours, or in dot products a vector apart.
#pragma once

#include "arithmetic.h"

namespace jaxquant {
namespace {

template <class Isa>
struct SplitBytes : IntegerBytes<Isa> {
  using Vec = typename Isa::Ints;
  using IntegerBytes<Isa>::IntegerBytes;
  static constexpr int kPlanes = 1;
  static constexpr bool kSplit = true;

  // The codes are made unsigned only as they are used, by a tile's masks.
  static JQ_INLINE void Spread(Vec quads, Vec planes[1]) { planes[0] = quads; }
  static JQ_INLINE uint32_t Pack(const int8_t* x, int) { return Load<uint32_t>(x); }
  JQ_INLINE Vec AddRest(Vec sum, Vec w, Vec x) const {
    return Isa::MacSaturating(sum, w ^ this->flip, x);
  }
};

// Whether dot products beat unpacking an (n, k) weight. Its rows must be long enough to pay for
// summing the lanes, and for rests, which cost more there.
template <class Isa>
JQ_INLINE bool IsSplitInDots(const Problem& p) {
  const int64_t most = sizeof(typename Isa::Ints) == 64 ? Min(24, p.k / 128) : Min(16, p.k / 96);
  return p.transposed && p.k % kDepthUnit == 0 && p.m <= most;
}

struct Rest {
  uint32_t quad : 30, row : 2;  // Of its tile
  uint32_t codes;
};
constexpr Rest kLastRest{(1 << 30) - 1, 0, 0};
static_assert(kPreparedRows == 4);
constexpr int64_t kMostRestsOfQuad = 2;  // See TakeRest.

JQ_INLINE int32_t Code(uint32_t quad, int i) {
  return static_cast<int32_t>(quad << (24 - 8 * i)) >> 24;
}

// Takes a rest from the larger quad of those at `at` and `other`: all of it, or half if all would
// saturate even by itself.
JQ_INLINE Rest TakeRest(uint32_t* quads, uint32_t at, uint32_t other, uint32_t row) {
  const auto size = [](uint32_t quad) {
    const auto abs = [quad](int i) { return __builtin_abs(Code(quad, i)); };
    return Max(abs(0) + abs(1), abs(2) + abs(3));
  };
  at = size(quads[other]) > size(quads[at]) ? other : at;
  const uint32_t quad = quads[at], half = (quad >> 1 & 0x7f7f7f7f) | (quad & 0x80808080);
  const auto sum = [quad](int i) { return __builtin_abs(Code(quad, i) + Code(quad, i + 1)); };
  const bool saturates = Max(sum(0), sum(2)) > 128;
  const uint32_t larger = ((half & 0x7f7f7f7f) + (quad & 0x01010101)) ^ (half & 0x80808080);
  quads[at] = saturates ? half : 0;
  return {at, row, saturates ? larger : quad};
}

// The codes of two vectors of quads, with a lane for each 16-bit sum that they meet in.
template <class Isa, bool kInDots>
struct Meeting {
  using Ints = typename Isa::Ints;
  typedef int16_t Shorts __attribute__((vector_size(sizeof(Ints))));
  typedef uint16_t Bytes __attribute__((vector_size(sizeof(Ints))));
  typedef uint64_t Pairs __attribute__((vector_size(sizeof(Ints))));
  static constexpr int kLanes = sizeof(Ints) / 4, kQuads = 2 * kLanes;
  static constexpr int kApart = kInDots ? kLanes : 1;

  Shorts codes[4];

  static JQ_INLINE Meeting Of(const uint32_t* quads) {
    Pairs a = (Pairs)Load<Ints>(quads), b = (Pairs)Load<Ints>(quads + kLanes);
    Trade(a, b);
    return {{(Shorts)((Bytes)a << 8) >> 8, (Shorts)a >> 8, (Shorts)((Bytes)b << 8) >> 8,
             (Shorts)b >> 8}};
  }

  JQ_INLINE void Write(uint32_t* quads, uint32_t flip = 0) const {
    Pairs a = (Pairs)(((Bytes)codes[0] & 255) | (Bytes)codes[1] << 8);
    Pairs b = (Pairs)(((Bytes)codes[2] & 255) | (Bytes)codes[3] << 8);
    Trade(a, b);
    Store(quads, (Ints)a ^ flip), Store(quads + kLanes, (Ints)b ^ flip);
  }

  // The first quad of the pair whose two sums lie in this 32-bit lane.
  static JQ_INLINE int PairIn(int lane) {
    return kInDots ? lane : lane / 2 * 2 + lane % 2 * kLanes;
  }

  // -1 for the codes that each lane's choice negates. Negating all four would change nothing.
  static JQ_INLINE Meeting Signs(Shorts choice) {
    return {{Shorts{}, (choice & 1) != 0, (choice & 2) != 0, (choice & 4) != 0}};
  }

  JQ_INLINE Meeting Negated(const Meeting& signs) const {
    Meeting result;
    JQ_UNROLL for (int i = 0; i < 4; ++i) {
      result.codes[i] = (codes[i] ^ signs.codes[i]) - signs.codes[i];
    }
    return result;
  }

  // The limit here is 127, which also catches -128, the code that cannot be negated.
  JQ_INLINE Shorts Overflows(const Meeting& signs) const {
    const Meeting negated = Negated(signs);
    Shorts sum{}, room = 2 * 127 + Shorts{};
    JQ_UNROLL for (int i = 0; i < 4; ++i) sum += negated.codes[i], room -= Abs(codes[i]);
    return Abs(sum) > room;
  }

 private:
  static JQ_INLINE Shorts Abs(Shorts v) { return v < 0 ? -v : v; }
  // Gives `a` the first quad of each pair and `b` the second, or puts them back.
  static JQ_INLINE void Trade(Pairs& a, Pairs& b) {
    if constexpr (kInDots) return;
    const Pairs difference = (a >> 32 ^ b) & 0xffffffff;
    a ^= difference << 32, b ^= difference;
  }
};

// Rewrites a tile's rows: `length` quads each, and then what their sums start from. Writes for each
// quad the mask that turns its stored weights into those that it is now to meet. Writes the rests,
// in order, and returns their end.
template <class Isa, bool kInDots>
Rest* SplitTile(uint32_t* rows, int64_t count, int64_t stride, int64_t length, uint32_t flip,
                uint32_t* masks, Rest* rests) {
  using M = Meeting<Isa, kInDots>;
  static_assert(kDepthUnit / 4 % M::kQuads == 0);
  using Shorts = typename M::Shorts;
  typename Isa::Ints negated[kPreparedRows] = {};
  for (int64_t first = 0; first < length; first += M::kQuads) {
    Shorts scores[8];  // Eight times the rows that overflow, plus the choice
    JQ_UNROLL for (int16_t choice = 0; choice < 8; ++choice) scores[choice] = choice + Shorts{};
    for (int64_t r = 0; r < count; ++r) {
      const M x = M::Of(rows + r * stride + first);
      JQ_UNROLL for (int16_t choice = 0; choice < 8; ++choice) {
        scores[choice] += x.Overflows(M::Signs(choice + Shorts{})) & 8;
      }
    }
    Shorts best = scores[0];
    JQ_UNROLL for (const Shorts score : scores) best = score < best ? score : best;
    const M signs = M::Signs(best);
    signs.Write(masks + first, flip);

    const Rest* const ordered = rests;
    for (int64_t r = 0; r < count; ++r) {
      uint32_t *row = rows + r * stride, *quads = row + first;
      while (uint32_t lanes = Isa::LanesSet((typename Isa::Ints)M::Of(quads).Overflows(signs))) {
        for (; lanes; lanes &= lanes - 1) {
          const uint32_t at = first + M::PairIn(__builtin_ctz(lanes));
          const Rest rest = TakeRest(row, at, at + M::kApart, r);
          Rest* to = rests++;
          for (; to > ordered && to[-1].quad > rest.quad; --to) *to = to[-1];
          *to = rest;
        }
      }
      const M x = M::Of(quads).Negated(signs);
      x.Write(quads);
      Shorts sum{};
      JQ_UNROLL for (int i = 0; i < 4; ++i) sum += x.codes[i] & signs.codes[i];
      negated[r] += Isa::FinishSmall((typename Isa::Ints)sum);
    }
  }
  // (255 - w) * -x is w * x + 255 * -x.
  for (int64_t r = 0; r < count; ++r) {
    for (int i = 0; i < M::kLanes; ++i) rows[r * stride + length] -= 255 * negated[r][i];
  }
  *rests = kLastRest;
  return rests;
}

}  // namespace
}  // namespace jaxquant
