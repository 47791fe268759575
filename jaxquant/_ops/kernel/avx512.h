// AVX-512's vectors, without their integer products.
#pragma once

#include <immintrin.h>

#include "arithmetic.h"

namespace jaxquant {
namespace {

// See avx2.h for what each function does.
struct Avx512 {
  typedef float Floats __attribute__((vector_size(64)));
  typedef uint32_t Ints __attribute__((vector_size(64)));
  typedef int32_t Signed __attribute__((vector_size(64)));
  using Halves = __m256i;
  using Quarters = __m128i;
  using Raw = __m512i;
  static constexpr int kTileVecs = 4;

  static JQ_INLINE Floats Fma(Floats sum, Floats w, Floats x) {
#ifdef __AVX512F__
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
#else  // Emulated, in a test.
    return sum + w * x;
#endif
  }

  // Fma by the one float at `x`, which takes no register.
  static JQ_INLINE Floats FmaSplat(Floats sum, Floats w, const uint32_t* x) {
#ifdef __AVX512F__
    asm("vfmadd231ps %2%{1to16%}, %1, %0" : "+v"(sum) : "v"(w), "m"(*x));
    return sum;
#else
    return Fma(sum, w, Load<float>(x) - Floats{});
#endif
  }

  static JQ_INLINE Ints Widen(Halves v) { return (Ints)_mm512_cvtepu16_epi32(v); }
  static JQ_INLINE Ints WidenSigned(Quarters v) { return (Ints)_mm512_cvtepi8_epi32(v); }
  static JQ_INLINE Floats FromFloat16(Halves v) { return (Floats)_mm512_cvtph_ps(v); }
  static JQ_INLINE Floats Permute(Floats v, Ints lanes) {
    return (Floats)_mm512_permutexvar_epi32((Raw)lanes, (Raw)v);
  }
  static JQ_INLINE uint32_t LanesSet(Ints v) { return _mm512_test_epi32_mask((Raw)v, (Raw)v); }

  // One vector holds all 16 levels, and a permute reads only the low four bits of a lane.
  struct Table {
    static constexpr bool kTakesRows = false;
    Floats levels;
    explicit Table(const float* from) : levels(Load<Floats>(from)) {}
    JQ_INLINE void Look(Ints quads, Floats out[8]) const {
      JQ_UNROLL for (int p = 0; p < 8; ++p) out[p] = Permute(levels, quads >> 4 * p);
    }
  };
  using ShortTable = Table;

  static JQ_INLINE void InterleaveBytes(Ints v[4]) {
    const Raw a = _mm512_unpacklo_epi8((Raw)v[0], (Raw)v[1]);
    const Raw b = _mm512_unpackhi_epi8((Raw)v[0], (Raw)v[1]);
    const Raw c = _mm512_unpacklo_epi8((Raw)v[2], (Raw)v[3]);
    const Raw d = _mm512_unpackhi_epi8((Raw)v[2], (Raw)v[3]);
    v[0] = (Ints)_mm512_unpacklo_epi16(a, c);
    v[1] = (Ints)_mm512_unpackhi_epi16(a, c);
    v[2] = (Ints)_mm512_unpacklo_epi16(b, d);
    v[3] = (Ints)_mm512_unpackhi_epi16(b, d);
  }

  static JQ_INLINE void Unscramble(Ints v[4]) {
    const Raw a = _mm512_shuffle_i32x4((Raw)v[0], (Raw)v[1], 0x44);
    const Raw b = _mm512_shuffle_i32x4((Raw)v[0], (Raw)v[1], 0xee);
    const Raw c = _mm512_shuffle_i32x4((Raw)v[2], (Raw)v[3], 0x44);
    const Raw d = _mm512_shuffle_i32x4((Raw)v[2], (Raw)v[3], 0xee);
    v[0] = (Ints)_mm512_shuffle_i32x4(a, c, 0x88);
    v[1] = (Ints)_mm512_shuffle_i32x4(a, c, 0xdd);
    v[2] = (Ints)_mm512_shuffle_i32x4(b, d, 0x88);
    v[3] = (Ints)_mm512_shuffle_i32x4(b, d, 0xdd);
  }

  static JQ_INLINE void LoadChunks(const uint8_t* w, int64_t stride, Ints v[4]) {
    JQ_UNROLL for (int i = 0; i < 4; ++i) v[i] = Load<Ints>(w + i * stride);
    Unscramble(v);
  }

  static JQ_INLINE void TransposeWords(Ints v[4]) {
    const Raw r[4] = {(Raw)v[0], (Raw)v[1], (Raw)v[2], (Raw)v[3]};
    const Raw a = _mm512_unpacklo_epi32(r[0], r[1]), b = _mm512_unpackhi_epi32(r[0], r[1]);
    const Raw c = _mm512_unpacklo_epi32(r[2], r[3]), d = _mm512_unpackhi_epi32(r[2], r[3]);
    v[0] = (Ints)_mm512_unpacklo_epi64(a, c);
    v[1] = (Ints)_mm512_unpackhi_epi64(a, c);
    v[2] = (Ints)_mm512_unpacklo_epi64(b, d);
    v[3] = (Ints)_mm512_unpackhi_epi64(b, d);
  }
};

}  // namespace
}  // namespace jaxquant
