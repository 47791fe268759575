// What the ways of tiling for AMX share.
#pragma once

#include "amx.h"
#include "avx512.h"
#include "unpack.h"
#include "with_vnni.h"

namespace jaxquant {
namespace {

// In strips of one vector, 16 steps of a panel are a whole matrix register.
struct AmxVectors : WithVnni<Avx512> {
  static constexpr int kTileVecs = 1;
};
using AmxBytes = IntegerBytes<AmxVectors>;

// The rows of x are cut into bands, which fit a register. All have one height, so that the
// registers keep their shapes; the last ones overlap to fit.
class Bands : protected Unpacker<AmxVectors, AmxBytes> {
 public:
  static constexpr int64_t kSide = 16;
  // A step may pass the end of the weight, but then meets the zeros that pad x.
  static_assert(kDepthUnit % (4 * kSide) == 0);

 protected:
  // The totals follow `reserved` vectors of the scratch memory.
  Bands(const Problem& p, const Block& b, void* scratch, int64_t bands, int64_t reserved)
      : Unpacker(p, b, scratch),
        bands_(bands),
        height_(CeilDiv(rows_, bands)),
        all_vecs_(CeilDiv(cols_, kBytes) * 4),
        planes_(static_cast<Ints*>(scratch)),
        totals_(planes_ + reserved) {}

  // The first `count` registers get a band's height, and the others are whole.
  void Configure(int count) const {
    MatrixShapes shapes;
    for (int i = 0; i < 8; ++i) {
      shapes.bytes[i] = kBytes, shapes.rows[i] = i < count ? height_ : kSide;
    }
    Amx::Configure(shapes);
  }

  JQ_INLINE int64_t FirstRow(int64_t band) const { return Min(band * height_, rows_ - height_); }
  JQ_INLINE Ints* Totals(int64_t band, int64_t vec) const {
    return totals_ + (band * all_vecs_ + vec) * height_;
  }

  JQ_INLINE bool IsWhole(const Panel& panel) const {
    return panel.col + panel.vecs * kLanes <= cols_ && 4 * (panel.first + panel.quads) <= bytes_;
  }

  template <int kSums>
  static JQ_INLINE void Resume(const Panel& panel, const Ints* totals) {
    panel.first == 0 ? Amx::Zero<kSums>() : Amx::Load<kSums>(totals, kBytes);
  }

  void WriteTotals() const {
    for (int64_t row = 0; row < rows_; ++row) {
      const int64_t band = row / height_;
      WriteRow(row, [&](int64_t vec) { return Totals(band, vec)[row - FirstRow(band)]; });
    }
  }

  int64_t bands_, height_, all_vecs_;
  Ints *planes_, *totals_;
};

}  // namespace
}  // namespace jaxquant
