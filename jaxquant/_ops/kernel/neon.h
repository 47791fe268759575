// Arm's vectors, with their dot product.
#pragma once

#include <arm_neon.h>

#include "tables.h"

namespace jaxquant {
namespace {

// See avx2.h and without_vnni.h for what each function does.
struct Neon {
  typedef float Floats __attribute__((vector_size(16)));
  typedef uint32_t Ints __attribute__((vector_size(16)));
  typedef int32_t Signed __attribute__((vector_size(16)));
  using Halves = uint64_t;
  using Quarters = uint32_t;
  using Table = ByteTable<Neon>;
  using ShortTable = ShortByteTable<Neon>;
  static constexpr int kTileVecs = 4;
  static constexpr bool kUnsignedCodes = false, kSaturates = false;

  // sdot multiplies whole quads of signed bytes.
  static constexpr int kPlanes = 1;
  static JQ_INLINE Ints Plane(Ints quads, int) { return quads; }
  static JQ_INLINE uint32_t Pack(const int8_t* quad, int) { return Load<uint32_t>(quad); }
  static JQ_INLINE Ints Mac(Ints sum, Ints w, Ints x) {
    return (Ints)vdotq_s32((int32x4_t)sum, (int8x16_t)w, (int8x16_t)x);
  }

  static JQ_INLINE uint32_t StartSmall(int low, int high) { return low + high; }
  static JQ_INLINE Ints MacSmall(Ints sum, Ints w, Ints x) { return Mac(sum, w, x); }
  static JQ_INLINE Ints FinishSmall(Ints sum) { return sum; }

  static JQ_INLINE Floats Fma(Floats sum, Floats w, Floats x) { return sum + w * x; }
  static JQ_INLINE Ints Widen(Halves v) { return (Ints)vmovl_u16(vcreate_u16(v)); }
  static JQ_INLINE Ints WidenSigned(Quarters v) {
    return (Ints)vmovl_s16(vget_low_s16(vmovl_s8(vcreate_s8(v))));
  }
  static JQ_INLINE Floats FromFloat16(Halves v) { return (Floats)vcvt_f32_f16(vcreate_f16(v)); }
  static JQ_INLINE Floats Permute(Floats v, Ints lanes) {
    return (Floats)ShuffleBytes((Ints)v, lanes * 0x04040404 + 0x03020100);
  }
  static JQ_INLINE Ints ShuffleBytes(Ints v, Ints bytes) {
    return (Ints)vqtbl1q_u8((uint8x16_t)v, (uint8x16_t)bytes);
  }

  static JQ_INLINE void PairBytes(Ints v[2]) {
    const uint8x16x2_t pairs = vzipq_u8((uint8x16_t)v[0], (uint8x16_t)v[1]);
    v[0] = (Ints)pairs.val[0], v[1] = (Ints)pairs.val[1];
  }

  static JQ_INLINE void InterleaveBytes(Ints v[4]) {
    const uint8x16x2_t a = vzipq_u8((uint8x16_t)v[0], (uint8x16_t)v[1]);
    const uint8x16x2_t b = vzipq_u8((uint8x16_t)v[2], (uint8x16_t)v[3]);
    JQ_UNROLL for (int i = 0; i < 2; ++i) {
      v[2 * i] = (Ints)vzip1q_u16((uint16x8_t)a.val[i], (uint16x8_t)b.val[i]);
      v[2 * i + 1] = (Ints)vzip2q_u16((uint16x8_t)a.val[i], (uint16x8_t)b.val[i]);
    }
  }

  static JQ_INLINE void Unscramble(Ints*) {}

  static JQ_INLINE void LoadChunks(const uint8_t* w, int64_t, Ints v[4]) {
    JQ_UNROLL for (int c = 0; c < 4; ++c) v[c] = Load<Ints>(w + 16 * c);
  }

  static JQ_INLINE void TransposeWords(Ints v[4]) {
    const uint32x4x2_t a = vzipq_u32((uint32x4_t)v[0], (uint32x4_t)v[1]);
    const uint32x4x2_t b = vzipq_u32((uint32x4_t)v[2], (uint32x4_t)v[3]);
    JQ_UNROLL for (int i = 0; i < 2; ++i) {
      v[2 * i] = (Ints)vzip1q_u64((uint64x2_t)a.val[i], (uint64x2_t)b.val[i]);
      v[2 * i + 1] = (Ints)vzip2q_u64((uint64x2_t)a.val[i], (uint64x2_t)b.val[i]);
    }
  }
};

}  // namespace
}  // namespace jaxquant
