// The ways to multiply, each written once for every instruction set.
//
// Weights travel as *quads*: a 32-bit lane that holds four bytes of one output column, consecutive
// along k. An *arithmetic* spreads a vector of quads over kPlanes operand vectors, and the matching
// kCodes values of x over as many 32-bit words, so that one multiply-accumulate serves every loop.
//
// Nothing here or in the headers that include it has external linkage or uses a standard template:
// the linker could otherwise pick an AVX-512 copy of a function for a machine that has only AVX2.
#pragma once

#include <cstring>

#include "kernel.h"

#define JQ_INLINE inline __attribute__((always_inline))
#define JQ_OUTLINE __attribute__((noinline))
#define JQ_UNROLL _Pragma("GCC unroll 16")

namespace jaxquant {
namespace {

constexpr int64_t Min(int64_t a, int64_t b) { return a < b ? a : b; }
constexpr int64_t Max(int64_t a, int64_t b) { return a > b ? a : b; }

template <class T>
JQ_INLINE T Load(const void* from) {
  T value;
  std::memcpy(&value, from, sizeof value);
  return value;
}

template <class T>
JQ_INLINE void Store(void* to, T value) {
  std::memcpy(to, &value, sizeof value);
}

template <class Isa>
JQ_INLINE typename Isa::Floats ToFloats(typename Isa::Ints v) {
  return __builtin_convertvector((typename Isa::Signed)v, typename Isa::Floats);
}

// Adds up a vector's 16-byte parts.
template <class Vec>
JQ_INLINE auto SumFours(Vec v) {
  typedef decltype(+v[0]) Four __attribute__((vector_size(16)));
  const char* parts = reinterpret_cast<const char*>(&v);
  Four sum = Load<Four>(parts);
  JQ_UNROLL for (size_t i = 16; i < sizeof v; i += 16) sum += Load<Four>(parts + i);
  return sum;
}

template <class Vec>
JQ_INLINE auto SumLanes(Vec v) {
  const auto sum = SumFours(v);
  return (sum[0] + sum[2]) + (sum[1] + sum[3]);
}

// An arithmetic's Mac, for a tile whose sums fill the registers.
template <class Isa, class A, class Vec>
JQ_INLINE Vec TileMac(Vec sum, Vec w, Vec x) {
  if constexpr (A::kInteger) {
    return A::Mac(sum, w, x);
  } else {
    return Isa::Fma(sum, w, x);
  }
}

template <class Isa, int kCodesInQuad, bool kHasGroups>
struct FloatBase {
  using X = float;
  using Word = float;
  using Vec = typename Isa::Floats;
  using Total = Vec;
  static constexpr int kCodes = kCodesInQuad, kPlanes = kCodes;
  static constexpr bool kGrouped = kHasGroups, kInteger = false, kSplit = false;

  static JQ_INLINE Word Pack(const X* x, int p) { return x[p]; }
  static JQ_INLINE Vec Mac(Vec sum, Vec w, Vec x) { return sum + w * x; }
  static JQ_INLINE Total Finish(Vec sum) { return sum; }
};

template <class Isa, bool kHasGroups>
struct FloatBytes : FloatBase<Isa, 4, kHasGroups> {
  uint32_t flip;
  explicit FloatBytes(const Problem& p) : flip(p.is_unsigned ? 0x80808080u : 0) {}

  // What a zero point of the weight's type stands for among the planes, given as a signed byte.
  JQ_INLINE typename Isa::Ints Zero(typename Isa::Ints stored) const {
    return stored ^ (flip ? 0xffffff80 : 0);
  }

  // Widens codes as they lie, which costs less than Spread. kFlips must say whether `flip` is set.
  template <bool kFlips>
  static JQ_INLINE typename Isa::Floats Widen(typename Isa::Quarters codes) {
    typedef uint32_t Words __attribute__((vector_size(sizeof codes)));
    if constexpr (kFlips) codes = (typename Isa::Quarters)((Words)codes ^ 0x80808080u);
    return ToFloats<Isa>(Isa::WidenSigned(codes));
  }

  JQ_INLINE void Spread(typename Isa::Ints quads, typename Isa::Floats planes[4]) const {
    using Ints = typename Isa::Ints;
    JQ_UNROLL for (int p = 0; p < 4; ++p) {
      planes[p] =
          ToFloats<Isa>((Ints)((typename Isa::Signed)((quads ^ flip) << (24 - 8 * p)) >> 24));
    }
  }
};

// Whether all 16 are zero in their low two bytes. Whole numbers and float4 are, but not NF4.
JQ_INLINE bool AreShort(const float* levels) {
  uint32_t bits = 0;
  for (int i = 0; i < 16; ++i) bits |= Load<uint32_t>(levels + i);
  return (bits & 0xffff) == 0;
}

template <class Isa, class Table>
struct FloatNibbles : FloatBase<Isa, 8, true> {
  Table table;
  explicit FloatNibbles(const Problem& p) : table(p.levels) {}

  static JQ_INLINE typename Isa::Ints Zero(typename Isa::Ints stored) { return stored; }
  JQ_INLINE void Spread(typename Isa::Ints quads, typename Isa::Floats planes[8]) const {
    table.Look(quads, planes);
  }
};

// On x86 the codes are made unsigned, and the 128 that this adds is taken off again through the
// sum of x. Sums wrap, so a result is exact whenever it fits in an int32.
template <class Isa>
struct IntegerBytes {
  using X = int8_t;
  using Word = uint32_t;
  using Vec = typename Isa::Ints;
  using Total = Vec;
  static constexpr int kCodes = 4, kPlanes = Isa::kPlanes;
  static constexpr bool kGrouped = false, kInteger = true, kSplit = false;

  uint32_t flip;
  explicit IntegerBytes(const Problem& p)
      : flip(p.is_unsigned == Isa::kUnsignedCodes ? 0 : 0x80808080u) {}

  JQ_INLINE void Spread(Vec quads, Vec planes[kPlanes]) const {
    JQ_UNROLL for (int p = 0; p < kPlanes; ++p) planes[p] = Isa::Plane(quads ^ flip, p);
  }
  static JQ_INLINE Word Pack(const X* x, int p) { return Isa::Pack(x, p); }
  static JQ_INLINE Vec Mac(Vec sum, Vec w, Vec x) { return Isa::Mac(sum, w, x); }
  static JQ_INLINE Total Finish(Vec sum) { return sum; }
};

// The planes are the even codes and the odd ones, made unsigned. A sum covers at most kMaxSpan
// codes before it is scaled, which lets AVX2 keep it in 16 bits.
constexpr int64_t kMaxSpan = 32;

template <class Isa>
struct IntegerNibbles {
  using X = int8_t;
  using Word = uint32_t;
  using Vec = typename Isa::Ints;
  using Total = typename Isa::Floats;
  static constexpr int kCodes = 8, kPlanes = 2;
  static constexpr bool kGrouped = true, kInteger = true, kSplit = false;

  uint32_t zero;
  explicit IntegerNibbles(const Problem& p) : zero(p.is_unsigned ? 0 : 8) {}

  JQ_INLINE Vec Zero(Vec stored) const { return stored + zero; }
  JQ_INLINE void Spread(Vec quads, Vec planes[2]) const {
    quads ^= zero * 0x11111111;
    planes[0] = quads & 0x0f0f0f0f;
    planes[1] = quads >> 4 & 0x0f0f0f0f;
  }
  static JQ_INLINE Word Pack(const X* x, int p) {
    uint64_t bytes = Load<uint64_t>(x) >> 8 * p & 0x00ff00ff00ff00ff;
    bytes = (bytes | bytes >> 8) & 0x0000ffff0000ffff;
    return bytes | bytes >> 16;
  }
  static JQ_INLINE Vec Mac(Vec sum, Vec w, Vec x) { return Isa::MacSmall(sum, w, x); }
  static JQ_INLINE Total Finish(Vec sum) { return ToFloats<Isa>(Isa::FinishSmall(sum)); }
};

}  // namespace
}  // namespace jaxquant
