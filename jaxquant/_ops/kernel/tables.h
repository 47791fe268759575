// Looks up 4-bit codes one byte of the float at a time, for instruction sets with short permutes.
//
// Look turns quads into their planes. LookRow takes a row of a (k, n) weight as it lies, which
// spares making quads: out[2 * j + half] gets the columns that InterleaveBytes would put in v[j].
#pragma once

#include "arithmetic.h"

namespace jaxquant {
namespace {

// A vector whose ith byte, within each 16, is `byte(i)`.
template <class Ints, class Byte>
JQ_INLINE Ints BytesOf(const Byte& byte) {
  uint8_t bytes[sizeof(Ints)];
  for (size_t i = 0; i < sizeof(Ints); ++i) bytes[i] = byte(i % 16);
  return Load<Ints>(bytes);
}

template <class Isa>
struct ByteTable {
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  static constexpr bool kTakesRows = true;
  Ints bytes[4], by_plane;

  explicit ByteTable(const float* levels) {
    for (int b = 0; b < 4; ++b) {
      bytes[b] = BytesOf<Ints>([=](int i) { return Load<uint32_t>(levels + i) >> 8 * b; });
    }
    by_plane = BytesOf<Ints>([](int i) { return i % 4 * 4 + i / 4; });
  }

  JQ_INLINE void Look(Ints quads, Floats out[8]) const {
    LookRow(Isa::ShuffleBytes(quads, by_plane), out);
  }

  JQ_INLINE void LookRow(Ints row, Floats out[8]) const {
    JQ_UNROLL for (int half = 0; half < 2; ++half) {
      Ints v[4];
      JQ_UNROLL for (int b = 0; b < 4; ++b) {
        v[b] = Isa::ShuffleBytes(bytes[b], row >> 4 * half & 0x0f0f0f0f);
      }
      Isa::InterleaveBytes(v);
      JQ_UNROLL for (int j = 0; j < 4; ++j) out[2 * j + half] = (Floats)v[j];
    }
  }
};

// Whether an arithmetic's groups can have zero points. Only whole numbers do, and they AreShort.
template <class A>
constexpr bool kHasZeros = true;
template <class Isa>
constexpr bool kHasZeros<FloatNibbles<Isa, ByteTable<Isa>>> = false;

// The same in fewer steps, for levels that AreShort.
template <class Isa>
struct ShortByteTable {
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;
  static constexpr bool kTakesRows = true;
  Ints low, high, by_plane, by_column;

  explicit ShortByteTable(const float* levels) {
    const ByteTable<Isa> whole(levels);
    low = whole.bytes[2], high = whole.bytes[3];
    // Neighbours end up in one lane of two vectors.
    by_column = BytesOf<Ints>([](int i) { return i / 8 * 8 + i % 2 * 4 + i % 8 / 2; });
    by_plane = Isa::ShuffleBytes(whole.by_plane, by_column);
  }

  JQ_INLINE void Look(Ints quads, Floats out[8]) const { LookInOrder(quads, by_plane, out); }
  JQ_INLINE void LookRow(Ints row, Floats out[8]) const { LookInOrder(row, by_column, out); }

  JQ_INLINE void LookInOrder(Ints pairs, Ints order, Floats out[8]) const {
    pairs = Isa::ShuffleBytes(pairs, order);
    JQ_UNROLL for (int half = 0; half < 2; ++half) {
      const Ints codes = pairs >> 4 * half & 0x0f0f0f0f;
      Ints v[2] = {Isa::ShuffleBytes(low, codes), Isa::ShuffleBytes(high, codes)};
      Isa::PairBytes(v);
      JQ_UNROLL for (int i = 0; i < 2; ++i) {
        out[4 * i + half] = (Floats)(v[i] << 16);
        out[4 * i + 2 + half] = (Floats)(v[i] & 0xffff0000);
      }
    }
  }
};

}  // namespace
}  // namespace jaxquant
