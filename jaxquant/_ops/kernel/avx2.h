// AVX2's vectors, without their integer products.
#pragma once

#include <immintrin.h>

#include "tables.h"

namespace jaxquant {
namespace {

struct Avx2 {
  typedef float Floats __attribute__((vector_size(32)));
  typedef uint32_t Ints __attribute__((vector_size(32)));
  typedef int32_t Signed __attribute__((vector_size(32)));
  // As many 16-bit and 8-bit values as a vector has lanes.
  using Halves = __m128i;
  using Quarters = int64_t;
  using Raw = __m256i;
  using Table = ByteTable<Avx2>;
  using ShortTable = ShortByteTable<Avx2>;
  static constexpr int kTileVecs = 2;

  // For tiles, where GCC would otherwise spill sums. Streams are faster without it.
  static JQ_INLINE Floats Fma(Floats sum, Floats w, Floats x) {
    asm("vfmadd231ps %2, %1, %0" : "+v"(sum) : "v"(w), "v"(x));
    return sum;
  }

  static JQ_INLINE Ints Widen(Halves v) { return (Ints)_mm256_cvtepu16_epi32(v); }
  static JQ_INLINE Ints WidenSigned(Quarters v) {
    return (Ints)_mm256_cvtepi8_epi32(_mm_cvtsi64_si128(v));
  }
  static JQ_INLINE Floats FromFloat16(Halves v) { return _mm256_cvtph_ps(v); }
  static JQ_INLINE Floats Permute(Floats v, Ints lanes) {
    return _mm256_permutevar8x32_ps(v, (Raw)lanes);
  }
  // A bit for each lane that is not zero.
  static JQ_INLINE uint32_t LanesSet(Ints v) { return _mm256_movemask_ps((__m256)(v != 0)); }
  // Within each 16-byte half.
  static JQ_INLINE Ints ShuffleBytes(Ints v, Ints bytes) {
    return (Ints)_mm256_shuffle_epi8((Raw)v, (Raw)bytes);
  }

  // Two rows of bytes become pairs, within each 16-byte half.
  static JQ_INLINE void PairBytes(Ints v[2]) {
    const Raw a = (Raw)v[0], b = (Raw)v[1];
    v[0] = (Ints)_mm256_unpacklo_epi8(a, b), v[1] = (Ints)_mm256_unpackhi_epi8(a, b);
  }

  // Likewise for 16-bit values, and for 32-bit ones.
  static JQ_INLINE void PairHalves(Ints& low, Ints& high) {
    const Raw a = (Raw)low, b = (Raw)high;
    low = (Ints)_mm256_unpacklo_epi16(a, b), high = (Ints)_mm256_unpackhi_epi16(a, b);
  }
  static JQ_INLINE void PairWords(Ints& low, Ints& high) {
    const Raw a = (Raw)low, b = (Raw)high;
    low = (Ints)_mm256_unpacklo_epi32(a, b), high = (Ints)_mm256_unpackhi_epi32(a, b);
  }

  // Four rows of bytes become quads, within each 16-byte half.
  static JQ_INLINE void InterleaveBytes(Ints v[4]) {
    PairBytes(v), PairBytes(v + 2);
    Ints a = v[0], b = v[1], c = v[2], d = v[3];
    PairHalves(a, c), PairHalves(b, d);
    v[0] = a, v[1] = c, v[2] = b, v[3] = d;
  }

  // Puts the halves that InterleaveBytes left into column order.
  static JQ_INLINE void Unscramble(Ints v[4]) {
    const Raw a = (Raw)v[0], b = (Raw)v[1], c = (Raw)v[2], d = (Raw)v[3];
    v[0] = (Ints)_mm256_permute2x128_si256(a, b, 0x20);
    v[1] = (Ints)_mm256_permute2x128_si256(c, d, 0x20);
    v[2] = (Ints)_mm256_permute2x128_si256(a, b, 0x31);
    v[3] = (Ints)_mm256_permute2x128_si256(c, d, 0x31);
  }

  // Reads 64 bytes of a row for each 16-byte half: v[c] takes the cth 16 bytes of each row.
  static JQ_INLINE void LoadChunks(const uint8_t* w, int64_t stride, Ints v[4]) {
    JQ_UNROLL for (int c = 0; c < 4; ++c) {
      v[c] = (Ints)_mm256_set_m128i(Load<__m128i>(w + stride + 16 * c), Load<__m128i>(w + 16 * c));
    }
  }

  // Lane i of v[j] becomes lane j of v[i], within each 16-byte half.
  static JQ_INLINE void TransposeWords(Ints v[4]) {
    PairWords(v[0], v[1]), PairWords(v[2], v[3]);
    const Raw a = (Raw)v[0], b = (Raw)v[1], c = (Raw)v[2], d = (Raw)v[3];
    v[0] = (Ints)_mm256_unpacklo_epi64(a, c);
    v[1] = (Ints)_mm256_unpackhi_epi64(a, c);
    v[2] = (Ints)_mm256_unpacklo_epi64(b, d);
    v[3] = (Ints)_mm256_unpackhi_epi64(b, d);
  }
};

}  // namespace
}  // namespace jaxquant
