// The integer products of an x86 CPU that has VNNI, for vectors of either width.
#pragma once

#include "arithmetic.h"

namespace jaxquant {
namespace {

// See without_vnni.h for what each function does.
template <class Vectors>
struct WithVnni : Vectors {
  using Ints = typename Vectors::Ints;
  static constexpr bool kUnsignedCodes = true, kSaturates = false;

  // vpdpbusd multiplies whole quads and does not saturate.
  static constexpr int kPlanes = 1;
  static JQ_INLINE Ints Plane(Ints quads, int) { return quads; }
  static JQ_INLINE uint32_t Pack(const int8_t* quad, int) { return Load<uint32_t>(quad); }
  static JQ_INLINE Ints Mac(Ints sum, Ints w, Ints x) {
    // With the intrinsic, GCC copies every sum on every step.
#if defined(__AVX512VNNI__)
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
#elif defined(__AVXVNNI__)
    asm("%{vex%} vpdpbusd %2, %1, %0" : "+x"(sum) : "x"(w), "x"(x));
#else  // In a test.
    sum = EmulatedDpbusd(sum, w, x);
#endif
    return sum;
  }

  static JQ_INLINE uint32_t StartSmall(int low, int high) { return low + high; }
  static JQ_INLINE Ints MacSmall(Ints sum, Ints w, Ints x) { return Mac(sum, w, x); }
  static JQ_INLINE Ints FinishSmall(Ints sum) { return sum; }
};

}  // namespace
}  // namespace jaxquant
