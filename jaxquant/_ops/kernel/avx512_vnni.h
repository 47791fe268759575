// AVX-512 with its exact byte product.
#pragma once

#include "avx512.h"

namespace jaxquant {
namespace {

// See without_vnni.h for what each function does.
struct Avx512Vnni : Avx512 {
  static constexpr bool kUnsignedCodes = true, kSaturates = false;

  // vpdpbusd multiplies whole quads and does not saturate.
  static constexpr int kPlanes = 1;
  static JQ_INLINE Ints Plane(Ints quads, int) { return quads; }
  static JQ_INLINE uint32_t Pack(const int8_t* quad, int) { return Load<uint32_t>(quad); }
  static JQ_INLINE Ints Mac(Ints sum, Ints w, Ints x) {
#ifdef __AVX512VNNI__
    // With the intrinsic, GCC copies every sum on every step.
    asm("vpdpbusd %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
#else  // Emulated, in a test.
    return (Ints)_mm512_dpbusd_epi32((Raw)sum, (Raw)w, (Raw)x);
#endif
  }

  static JQ_INLINE uint32_t StartSmall(int low, int high) { return low + high; }
  static JQ_INLINE Ints MacSmall(Ints sum, Ints w, Ints x) { return Mac(sum, w, x); }
  static JQ_INLINE Ints FinishSmall(Ints sum) { return sum; }
};

}  // namespace
}  // namespace jaxquant
