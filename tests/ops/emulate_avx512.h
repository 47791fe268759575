// Stands SIMDe in for the AVX-512 intrinsics that avx512.h uses.
#include <immintrin.h>
#include <simde/x86/avx512.h>

#include <cstdint>

// Not in every release of SIMDe.
template <class Lane, class From, class Convert>
simde__m512i EmulatedWiden(From from, Convert convert) {
  typedef Lane Narrow __attribute__((vector_size(sizeof(From))));
  typedef int32_t Wide __attribute__((vector_size(64)));
  Wide out;
  for (int i = 0; i < 16; ++i) out[i] = convert(((Narrow)from)[i]);
  return (simde__m512i)out;
}
inline int32_t Same(int32_t lane) { return lane; }
inline int32_t HalfBits(uint16_t lane) {
  return _mm_cvtsi128_si32(_mm_castps_si128(_mm_cvtph_ps(_mm_cvtsi32_si128(lane))));
}

#undef _mm512_shuffle_i32x4
#define _mm512_cvtepi8_epi32(v) EmulatedWiden<int8_t>(v, Same)
#define _mm512_cvtepu16_epi32(v) EmulatedWiden<uint16_t>(v, Same)
#define _mm512_cvtph_ps(v) EmulatedWiden<uint16_t>(v, HalfBits)
#define _mm512_permutexvar_epi32 simde_mm512_permutexvar_epi32
#define __m512i simde__m512i
#define _mm512_shuffle_i32x4 simde_mm512_shuffle_i32x4
#define _mm512_unpackhi_epi8 simde_mm512_unpackhi_epi8
#define _mm512_unpacklo_epi8 simde_mm512_unpacklo_epi8
#define _mm512_unpackhi_epi16 simde_mm512_unpackhi_epi16
#define _mm512_unpacklo_epi16 simde_mm512_unpacklo_epi16
#define _mm512_unpackhi_epi32 simde_mm512_unpackhi_epi32
#define _mm512_unpacklo_epi32 simde_mm512_unpacklo_epi32
#define _mm512_unpackhi_epi64 simde_mm512_unpackhi_epi64
#define _mm512_unpacklo_epi64 simde_mm512_unpacklo_epi64
