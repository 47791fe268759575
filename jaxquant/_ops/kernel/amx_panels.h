// Many rows of x on AMX: the weight is unpacked into the second cache, a panel at a time.
#pragma once

#include "amx_bands.h"

namespace jaxquant {
namespace {

// A pass multiplies two bands by a panel, two vectors of columns at a time.
class AmxPanels : Bands {
  // The registers: four of sums, two for the bands and two for the columns.
  enum { kUpperLeft, kUpperRight, kLowerLeft, kLowerRight, kUpper, kLower, kLeft, kRight };
  // Panels are deep, since storing sums is slow, and narrow enough to stay in the cache with x.
  static constexpr int64_t kQuads = 1024, kVecs = 8, kTransposedVecs = 2;
  static constexpr int64_t kPanelSize = (kQuads + 1) * kVecs;
  static_assert(kMaxRows % (2 * kSide) == 0);
  static_assert(kPanelSize * kBytes + 4 * kMaxRows * kMaxPanelCols <= kScratchBytes);

 public:
  AmxPanels(const Problem& p, const Block& b, void* scratch)
      : Bands(p, b, scratch, 2 * CeilDiv(b.rows, 2 * kSide), kPanelSize) {}

  void Run() const {
    Configure(kLeft);
    for (Panel panel = PanelAt(0, 0); panel.quads > 0 && panel.vecs > 0; panel = After(panel)) {
      Unpack(panel, IsWhole(panel));
      Multiply(panel);
    }
    Amx::Release();
    WriteTotals();
  }

 private:
  Panel PanelAt(int64_t first, int64_t col) const {
    const int64_t vecs = Min(transposed_ ? kTransposedVecs : kVecs, all_vecs_ - col / kLanes);
    // The spare step keeps strips from sharing cache sets.
    return {first, Min(kQuads, end_ - first), col, vecs, kQuads + 1, planes_, {}, {}};
  }

  // Panels go in the order of memory.
  Panel After(const Panel& panel) const {
    const int64_t below = panel.first + panel.quads, beside = panel.col + panel.vecs * kLanes;
    if (transposed_) return below < end_ ? PanelAt(below, panel.col) : PanelAt(0, beside);
    return beside < all_vecs_ * kLanes ? PanelAt(panel.first, beside) : PanelAt(below, 0);
  }

  // Meanwhile it fetches the next panel of an (n, k) weight. That of a (k, n) one would not stay
  // in the cache, since its many rows share a few sets.
  void Multiply(const Panel& panel) const {
    const Panel next = After(panel);
    Prefetcher<1> ahead(w_, next.col * w_stride_ + 4 * next.first, 4 * next.quads, w_stride_,
                        fetching_);
    const int64_t lines = transposed_ ? CeilDiv(2 * kLanes, bands_ / 2) : 0;
    const int64_t x_stride = 4 * x_.stride(), quads = panel.quads;
    for (int64_t band = 0; band < bands_; band += 2) {
      const uint32_t* upper = x_.Planes(FirstRow(band)) + panel.first;
      const uint32_t* lower = x_.Planes(FirstRow(band + 1)) + panel.first;
      for (int64_t v = 0, vec = panel.col / kLanes; v < panel.vecs; v += 2, vec += 2) {
        Ints* const sums[] = {Totals(band, vec), Totals(band, vec + 1), Totals(band + 1, vec),
                              Totals(band + 1, vec + 1)};
        Resume<kUpperLeft>(panel, sums[0]), Resume<kUpperRight>(panel, sums[1]);
        Resume<kLowerLeft>(panel, sums[2]), Resume<kLowerRight>(panel, sums[3]);
        const Ints *left = panel.planes + panel.At(0, v), *right = left + panel.steps;
        for (int64_t q = 0; q < quads; q += kSide) {
          Amx::Load<kLeft>(left + q, kBytes), Amx::Load<kUpper>(upper + q, x_stride);
          Amx::Load<kLower>(lower + q, x_stride), Amx::Load<kRight>(right + q, kBytes);
          Amx::Mac<kUpperLeft, kUpper, kLeft>(), Amx::Mac<kLowerLeft, kLower, kLeft>();
          Amx::Mac<kUpperRight, kUpper, kRight>(), Amx::Mac<kLowerRight, kLower, kRight>();
          for (int64_t i = 0; i < lines; ++i) ahead.Next();
        }
        Amx::Store<kUpperLeft>(sums[0], kBytes), Amx::Store<kLowerLeft>(sums[2], kBytes);
        Amx::Store<kUpperRight>(sums[1], kBytes), Amx::Store<kLowerRight>(sums[3], kBytes);
      }
    }
  }
};

}  // namespace
}  // namespace jaxquant
