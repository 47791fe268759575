// How a kernel reads its operands: x, rearranged once for all blocks; and the weight, in place.
#pragma once

#include "arithmetic.h"
#include "prefetch.h"
#include "split.h"
#include "tables.h"
#include "widening.h"

namespace jaxquant {
namespace {

// The codes that share a scale and are summed before it is applied.
JQ_INLINE int64_t Span(const Problem& p) { return Min(int64_t{1} << p.group_shift, kMaxSpan); }

// When a panel is unpacked, 4-bit codes lose their zero point and gain this, to stay unsigned.
constexpr int kNibbleLift = 15;

// A stream scales the sums of an (n, k) weight's groups lane by lane. In 256-bit vectors that soon
// costs more than unpacking does.
template <class Isa, class A>
JQ_INLINE bool IsStreamed(const Problem& p) {
  constexpr bool kCostly = A::kGrouped && A::kInteger && sizeof(typename Isa::Ints) == 32;
  return p.m <= (kCostly && p.transposed ? 2 : kStreamRows);
}

// Whether a stream widens the codes in the order of memory, and has no use for quads.
template <class A>
constexpr bool InOrder(int64_t m) {
  return !A::kInteger && !A::kGrouped && !kRaised<A> && m <= 2;
}

// In 512-bit vectors, a streamed (n, k) weight is widened in order for any number of rows.
template <class A>
constexpr bool kTilesInOrder = !A::kInteger && !A::kGrouped && sizeof(typename A::Vec) == 64;

// A prepared row holds its Planes, Sums and Last, in that order. For SplitBytes it has no Sums, and
// after all the rows come each tile's Masks and Rests.
template <class Isa, class A>
class Rows {
  using Word = typename A::Word;
  using X = typename A::X;
  static constexpr int kLanes = sizeof(typename Isa::Ints) / 4, kCodes = A::kCodes;
  // Such rows need little of their room, and are read faster if they lie close together.
  static constexpr bool kPlainBytes = A::kInteger && !A::kGrouped && A::kPlanes == 1;

 public:
  Rows(const Problem& p, int64_t first)
      : quads_(CeilDiv(p.k, kDepthUnit) * kDepthUnit / kCodes),
        stride_(kPlainBytes ? quads_ + 16 : p.row_words),
        spare_(p.row_words - stride_),
        words_(p.rows + first * stride_),
        masks_(p.rows + p.m * stride_ + first * spare_) {}

  int64_t stride() const { return stride_; }
  // To meet a streamed (n, k) weight, each plane of kLanes quads is kept together.
  JQ_INLINE uint32_t* Planes(int64_t row) const { return words_ + row * stride_; }
  // When streaming, the sum of each span as a float, or of each quad for an (n, k) weight.
  // Otherwise what each span's sum starts from.
  JQ_INLINE uint32_t* Sums(int64_t row) const { return Planes(row) + quads_ * A::kPlanes; }
  // What an integer sum of 8-bit codes starts from, or the factor of a Raised one.
  JQ_INLINE uint32_t* Last(int64_t row) const { return Sums(row) + A::kGrouped * quads_; }
  // Of the tile that starts at `row`; see SplitTile.
  JQ_INLINE uint32_t* Masks(int64_t row) const { return masks_ + row * spare_; }
  JQ_INLINE Rest* Rests(int64_t row) const { return reinterpret_cast<Rest*>(Masks(row) + quads_); }

  int64_t Prepare(const Problem& p, int64_t first, void* scratch) const {
    const int64_t count = Min(kPreparedRows, p.m - first);
    for (int64_t i = 0; i < count; ++i) PrepareRow(p, first + i, scratch);
    if constexpr (A::kSplit) {
      const auto split = IsSplitInDots<Isa>(p) ? SplitTile<Isa, true> : SplitTile<Isa, false>;
      Rest* rests = Rests(first);
      return split(Planes(first), count, stride_, quads_, A(p).flip, Masks(first), rests) - rests;
    }
    return 0;
  }

 private:
  void PrepareRow(const Problem& p, int64_t row, void* scratch) const {
    const X* x = Converted(p, row, scratch);
    const int64_t whole = p.k / kDepthUnit * kDepthUnit;
    for (int64_t k = 0; k < whole; k += kDepthUnit) PrepareUnit(p, row, k, x + k);
    if (whole < p.k) {
      X padded[kDepthUnit] = {};
      std::memcpy(padded, x + whole, (p.k - whole) * sizeof(X));
      PrepareUnit(p, row, whole, padded);
    }
    if constexpr (A::kInteger && !A::kGrouped) {
      uint32_t sum = 0;
      for (int64_t k = 0, end = p.k; k < end; ++k) sum -= x[k];
      *Last(row) = sum * 128 * Isa::kUnsignedCodes;
    }
    if constexpr (kRaised<A>) {
      if (IsStreamed<Isa, A>(p)) Store(Last(row), Raised<Isa>::Prepare(Planes(row), 4 * quads_));
    }
  }

  const X* Converted(const Problem& p, int64_t row, void* scratch) const {
    const int64_t k = p.k;
    if (p.x_type == Type::kInt8) return static_cast<const X*>(p.x) + row * k;
    const float* x = static_cast<const float*>(scratch);
    if (p.x_type == Type::kBfloat16) {
      const uint16_t* __restrict from = static_cast<const uint16_t*>(p.x) + row * k;
      float* __restrict to = static_cast<float*>(scratch);
      for (int64_t i = 0; i < k; ++i) Store(to + i, uint32_t{from[i]} << 16);
    } else {
      x = static_cast<const float*>(p.x) + row * k;
    }
    if constexpr (A::kInteger) {
      int8_t* codes = static_cast<int8_t*>(scratch) + 4 * kMaxConverted;
      p.row_scales[row] = QuantizeRow(x, k, codes);
      return codes;
    } else {
      return x;
    }
  }

  JQ_INLINE void PrepareUnit(const Problem& p, int64_t row, int64_t k,
                             const X* __restrict x) const {
    constexpr int kQuads = kDepthUnit / kCodes, kPlanes = A::kPlanes;
    uint32_t* __restrict to = Planes(row) + k / kCodes * kPlanes;
    const bool streamed = IsStreamed<Isa, A>(p);
    if (streamed && p.transposed && !InOrder<A>(p.m) && !kTilesInOrder<A>) {
      for (int q = 0; q < kQuads; q += kLanes) {
        JQ_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
          for (int i = 0; i < kLanes; ++i) {
            Store(to + q * kPlanes + plane * kLanes + i, A::Pack(x + (q + i) * kCodes, plane));
          }
        }
      }
    } else {
      for (int q = 0; q < kQuads; ++q) {
        JQ_UNROLL for (int plane = 0; plane < kPlanes; ++plane) {
          Store(to + q * kPlanes + plane, A::Pack(x + q * kCodes, plane));
        }
      }
    }
    if constexpr (A::kGrouped) {
      if (streamed) {
        const int64_t run = p.transposed ? kCodes : Span(p);
        AddUp(p, x, run, Sums(row) + k / run);
      } else if constexpr (A::kInteger) {
        StartSpans<kMaxSpan>(Span(p), x, Sums(row), k);
      }
    }
  }

  // The sum of each `run` values, in the order in which a stream adds their products. So codes that
  // equal a zero point of 0 or a power of two cancel exactly, as those of a group of zeros must:
  // its scale can be far larger than the others.
  static JQ_INLINE void AddUp(const Problem& p, const X* __restrict x, int64_t run,
                              uint32_t* __restrict to) {
    // Only zero points need it, and an infinity times a zero point of 0 would be NaN.
    const bool needed = A::kInteger || p.zeros;
    for (const X* end = x + kDepthUnit; x < end; ++to) {
      decltype(x[0] + x[0]) sum = 0;
      for (const X* stop = x + run; x < stop; x += kCodes) {
        JQ_UNROLL for (int i = 0; i < kCodes; ++i) sum += x[i];
      }
      Store<float>(to, needed ? sum : 0);
    }
  }

  // With the span as a constant, the compiler adds in vectors.
  template <int kSpan>
  static JQ_INLINE void StartSpans(int64_t span, const int8_t* __restrict x,
                                   uint32_t* __restrict starts, int64_t k) {
    if constexpr (kSpan > kCodes) {
      if (span < kSpan) return StartSpans<kSpan / 2>(span, x, starts, k);
    }
    int32_t fours[kDepthUnit / 4];
    for (int i = 0; i < kDepthUnit / 4; ++i) {
      const uint32_t word = Load<uint32_t>(x + 4 * i);
      fours[i] = -kNibbleLift * (Code(word, 0) + Code(word, 1) + Code(word, 2) + Code(word, 3));
    }
    for (int i = 0; i < kDepthUnit / kSpan; ++i) {
      int halves[2] = {};
      JQ_UNROLL for (int j = 0; j < kSpan / 4; ++j) halves[j % 2] += fours[i * kSpan / 4 + j];
      starts[k / kSpan + i] = Isa::StartSmall(halves[0], halves[1]);
    }
  }

  int64_t quads_, stride_, spare_;
  uint32_t *words_, *masks_;
};

// Reads no more than `valid` bytes. What fills the rest meets a zero of x, or lands in a column
// that is not stored.
template <class T>
JQ_OUTLINE T LoadPart(const void* from, int64_t valid) {
  T value{};
  if (valid > 0) std::memcpy(&value, from, valid);
  return value;
}

template <class T>
JQ_INLINE T LoadUpTo(const void* from, int64_t valid) {
  const bool whole = __builtin_expect(valid >= static_cast<int64_t>(sizeof(T)), 1);
  return whole ? Load<T>(from) : LoadPart<T>(from, valid);
}

// The ith vector of codes from `w` on, as floats; see InOrder.
template <class Isa, class A, bool kFlips>
JQ_INLINE typename A::Vec WidenInOrder(const uint8_t* w, int i, int64_t valid) {
  using Quarters = typename Isa::Quarters;
  constexpr int kLanes = sizeof(Quarters);
  return A::template Widen<kFlips>(LoadUpTo<Quarters>(w + i * kLanes, valid - i * kLanes));
}

// Ungrouped bytes in 512-bit vectors, which are multiplied as they lie or widened in order.
template <class A>
constexpr bool kWideBytes =
    sizeof(typename A::Vec) == 64 && !A::kGrouped && (!A::kInteger || A::kPlanes == 1);

// A vector of such bytes, ready to multiply: all of it for an int8 x, or its ith quarter as floats.
template <class Isa, bool kFlips, class A>
JQ_INLINE typename A::Vec WideCodes(const A& arithmetic, const uint8_t* w, int i, int64_t valid) {
  if constexpr (A::kInteger) {
    return LoadUpTo<typename Isa::Ints>(w, valid) ^ arithmetic.flip;
  } else {
    return WidenInOrder<Isa, A, kFlips>(w, i, valid);
  }
}

// The scales and zero points of grouped codes.
template <class Isa>
class Parameters {
  using Ints = typename Isa::Ints;
  using Floats = typename Isa::Floats;

 public:
  explicit Parameters(const Problem& p)
      : scales_(static_cast<const char*>(p.scales)), zeros_(p.zeros), type_(p.scale_type) {}

  // Up to `count` of them from `index` on.
  JQ_INLINE Floats Scales(int64_t index, int64_t count) const {
    if (type_ == Type::kNone) return 1.0f + Floats{};
    if (type_ == Type::kFloat32) return LoadUpTo<Floats>(scales_ + 4 * index, 4 * count);
    const auto halves = LoadUpTo<typename Isa::Halves>(scales_ + 2 * index, 2 * count);
    return type_ == Type::kFloat16 ? Isa::FromFloat16(halves) : (Floats)(Isa::Widen(halves) << 16);
  }

  JQ_INLINE Ints Zeros(int64_t index, int64_t count) const {
    if (!zeros_) return Ints{};
    return Isa::WidenSigned(LoadUpTo<typename Isa::Quarters>(zeros_ + index, count));
  }

  JQ_INLINE void Prefetch(int64_t index) const {
    if (scales_) jaxquant::Prefetch(Address(scales_) + index * (type_ == Type::kFloat32 ? 4 : 2));
    if (zeros_) jaxquant::Prefetch(Address(zeros_) + index);
  }

 private:
  const char* scales_;
  const int8_t* zeros_;
  Type type_;
};

}  // namespace
}  // namespace jaxquant
