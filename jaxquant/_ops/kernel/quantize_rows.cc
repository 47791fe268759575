// On x86 this is compiled for AVX2. It must give the very codes and scales of _array/codes.py.
#include <cfloat>
#include <cstring>

#include "kernel.h"

namespace jaxquant {

float QuantizeRow(const float* __restrict x, int64_t length, int8_t* __restrict codes) {
  // Magnitudes order as their bit patterns do, with NaN above infinity.
  constexpr int32_t kInfinity = 0x7f800000;
  int32_t largest = 0, largest_finite = 0;
  for (int64_t i = 0; i < length; ++i) {
    int32_t bits;
    std::memcpy(&bits, x + i, 4);
    bits &= 0x7fffffff;
    const int32_t finite = bits & -(bits < kInfinity);
    largest = bits > largest ? bits : largest;
    largest_finite = finite > largest_finite ? finite : largest_finite;
  }
  if (largest > kInfinity) {
    std::memset(codes, 0, length);
    return __builtin_nanf("");
  }
  float span;
  std::memcpy(&span, &largest_finite, 4);
  const float steps = span >= 127 * FLT_MIN ? 127 : __builtin_floorf(span / FLT_MIN);
  const float scale = span < FLT_MIN ? 1 : span / steps;
  // Adding 1.5 * 2^23 rounds to even and leaves the code in the low byte. The bits are clamped
  // rather than the floats, which GCC vectorizes badly.
  constexpr int32_t kZero = 0x4b400000;
  const auto encode = [&](int64_t i) {
    const float shifted = x[i] / scale + 0x1.8p23f;
    int32_t bits;
    std::memcpy(&bits, &shifted, 4);
    bits = bits < kZero - 127 ? kZero - 127 : bits;
    codes[i] = bits > kZero + 127 ? kZero + 127 : bits;
  };
  // Dividing is slow enough to hide the fetching of what follows, which as a rule is the next row.
  constexpr int64_t kRun = 64;
  const uintptr_t next = reinterpret_cast<uintptr_t>(x + length);
  int64_t first = 0;
  for (; first + kRun <= length; first += kRun) {
    for (int i = 0; i < kRun; i += 16) {
      __builtin_prefetch(reinterpret_cast<const void*>(next + 4 * (first + i)), 0, 2);
    }
#pragma GCC unroll 1
    for (int i = 0; i < kRun; ++i) encode(first + i);
  }
  for (; first < length; ++first) encode(first);
  return scale;
}

}  // namespace jaxquant
