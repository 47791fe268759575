// Intel's matrix instructions, AMX, on eight registers of up to 16 rows of 64 bytes.
//
// They are written in assembly because GCC's intrinsics do not tell it which memory they use.
#pragma once

#include "arithmetic.h"

namespace jaxquant {
namespace {

struct alignas(64) MatrixShapes {
  uint8_t palette = 1, reserved[15] = {};
  uint16_t bytes[16] = {};
  uint8_t rows[16] = {};
};

#ifdef JQ_AMX  // Otherwise emulated, in a test.
struct Amx {
  static JQ_INLINE void Configure(const MatrixShapes& shapes) {
    asm volatile("ldtilecfg %0" ::"m"(shapes));
  }
  // Until then, the system saves 8 KB more whenever it switches from this thread.
  static JQ_INLINE void Release() { asm volatile("tilerelease"); }

  template <int kTo>
  static JQ_INLINE void Zero() {
    asm volatile("tilezero %%tmm%c0" ::"i"(kTo));
  }
  template <int kTo>
  static JQ_INLINE void Load(const void* from, int64_t stride) {
    asm volatile("tileloadd (%0,%1), %%tmm%c2" ::"r"(from), "r"(stride), "i"(kTo) : "memory");
  }
  template <int kFrom>
  static JQ_INLINE void Store(void* to, int64_t stride) {
    asm volatile("tilestored %%tmm%c2, (%0,%1)" ::"r"(to), "r"(stride), "i"(kFrom) : "memory");
  }
  // Adds rows of bytes times rows of quads. Sums wrap, and do not saturate.
  template <int kSums, int kRows, int kQuads, class RowByte = int8_t, class QuadByte = uint8_t>
  static JQ_INLINE void Mac() {
    constexpr bool kSignedRows = RowByte(-1) < 0, kSignedQuads = QuadByte(-1) < 0;
    static_assert(kSignedRows || kSignedQuads);
    if constexpr (!kSignedQuads) {
      asm volatile("tdpbsud %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kRows), "i"(kQuads));
    } else if constexpr (!kSignedRows) {
      asm volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kRows), "i"(kQuads));
    } else {
      asm volatile("tdpbssd %%tmm%c2, %%tmm%c1, %%tmm%c0" ::"i"(kSums), "i"(kRows), "i"(kQuads));
    }
  }
};
#endif

}  // namespace
}  // namespace jaxquant
