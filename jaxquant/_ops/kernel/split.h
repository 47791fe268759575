// Lets an instruction set whose byte product gives 16-bit sums add two steps before it widens them.
//
// A 16-bit sum then takes four codes of x, two from each quad of a pair, times weights of up to
// 255. It holds them if the positive codes add up to at most 128, and so do the negative ones.
// Negating a code and complementing its weights changes a sum only by a known amount. So for each
// tile of rows, signs are chosen that make most sums fit. Under a min-max scale, about one quad in
// a hundred still does not. That is split off, and multiplied by itself as a *rest*.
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

// One row of x while it is split.
struct SplitRow {
  uint32_t *quads, *rests, *start;

  // Makes the pair at `at` fit under any signs. It gives at most three rests.
  void Relieve(uint32_t at) {
    const uint32_t large = at + (Size(quads[at + 1]) > Size(quads[at])), small = large ^ 1;
    if (Saturates(quads[large])) Halve(large);
    *rests++ = large, *rests++ = quads[large], quads[large] = 0;
    if (Size(quads[small]) > 127) Halve(small);
  }

 private:
  static int32_t Code(uint32_t quad, int i) {
    return static_cast<int32_t>(quad << (24 - 8 * i)) >> 24;
  }
  static int32_t Size(uint32_t quad) {
    const auto size = [quad](int i) { return __builtin_abs(Code(quad, i)); };
    return Max(size(0) + size(1), size(2) + size(3));
  }
  static bool Saturates(uint32_t quad) {
    const auto sum = [quad](int i) { return __builtin_abs(Code(quad, i) + Code(quad, i + 1)); };
    return Max(sum(0), sum(2)) > 128;
  }
  void Halve(uint32_t at) {
    const uint32_t quad = quads[at], half = (quad >> 1 & 0x7f7f7f7f) | (quad & 0x80808080);
    quads[at] = half, *rests++ = at;
    *rests++ = ((half & 0x7f7f7f7f) + (quad & 0x01010101)) ^ (half & 0x80808080);
  }
};

// The codes of two vectors of quads, with a lane for each 16-bit sum that they meet in.
template <class Isa>
struct Meeting {
  using Ints = typename Isa::Ints;
  typedef int16_t Shorts __attribute__((vector_size(sizeof(Ints))));
  typedef uint16_t Bytes __attribute__((vector_size(sizeof(Ints))));
  typedef uint64_t Pairs __attribute__((vector_size(sizeof(Ints))));
  static constexpr int kLanes = sizeof(Ints) / 4, kQuads = 2 * kLanes;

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
    const Pairs difference = (a >> 32 ^ b) & 0xffffffff;
    a ^= difference << 32, b ^= difference;
  }
};

// Rewrites the rows of a tile, and gives for each quad the mask that turns its stored weights into
// those that they are now to meet. `length` is a multiple of Meeting::kQuads.
template <class Isa>
void SplitTile(SplitRow* rows, int64_t count, int64_t length, uint32_t flip, uint32_t* masks) {
  using M = Meeting<Isa>;
  using Shorts = typename M::Shorts;
  typename Isa::Ints negated[kPreparedRows] = {};
  for (int64_t first = 0; first < length; first += M::kQuads) {
    Shorts scores[8];  // Eight times the rows that overflow, plus the choice
    JQ_UNROLL for (int16_t choice = 0; choice < 8; ++choice) scores[choice] = choice + Shorts{};
    for (int64_t r = 0; r < count; ++r) {
      const M x = M::Of(rows[r].quads + first);
      JQ_UNROLL for (int16_t choice = 0; choice < 8; ++choice) {
        scores[choice] += x.Overflows(M::Signs(choice + Shorts{})) & 8;
      }
    }
    Shorts best = scores[0];
    JQ_UNROLL for (const Shorts score : scores) best = score < best ? score : best;
    const M signs = M::Signs(best);
    signs.Write(masks + first, flip);

    for (int64_t r = 0; r < count; ++r) {
      uint32_t* quads = rows[r].quads + first;
      // Pair i has the lanes of word 2i, or in the second vector, of word 2i + 1.
      const uint64_t overflows = Isa::LanesSet((typename Isa::Ints)M::Of(quads).Overflows(signs));
      JQ_UNROLL for (int second = 0; second < 2; ++second) {
        for (uint64_t left = overflows >> second & 0x5555; left; left &= left - 1) {
          rows[r].Relieve(first + second * M::kLanes + __builtin_ctzll(left));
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
    for (int i = 0; i < M::kLanes; ++i) *rows[r].start -= 255 * negated[r][i];
  }
}

}  // namespace
}  // namespace jaxquant
