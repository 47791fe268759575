// More rows of x: the weight is unpacked into the cache, a panel at a time.
#pragma once

#include "held_pass.h"

namespace jaxquant {
namespace {

template <class Isa, class A>
struct Panels : HeldPasses<Isa, A> {
  using Base = HeldPasses<Isa, A>;
  using Base::arithmetic_, Base::x_, Base::w_, Base::scratch_, Base::rows_, Base::cols_,
      Base::first_, Base::end_, Base::span_, Base::bytes_, Base::w_stride_, Base::transposed_,
      Base::opens_, Base::closes_, Base::goes_on_, Base::fetching_, Base::Splat, Base::Unpack,
      Base::Beside, Base::PlainTiles;
  using Base::Base, Base::kLanes, Base::kBytes, Base::kPlanes, Base::kTileVecs, Base::kTileRows,
      Base::kTurnBytes, Base::kPace, Base::kLoneTurns, Base::kPacksBytes, Base::kPacksFloats,
      Base::kPackingRows;
  using typename Base::Ints, typename Base::Floats, typename Base::Vec, typename Base::Total,
      typename Base::Panel, typename Base::Work, typename Base::Ahead;
  static constexpr bool kHasRuns = A::kSplit && !kPacksBytes;
  // The multiply-accumulates in a panel's depth. Twice as many fit, if there are no groups.
  static constexpr int kSteps = A::kInteger ? 128 : 256;
  // Four vectors this deep fill half of a first cache.
  static constexpr int64_t kStripSteps = 4096 / kBytes;
  // Bytes are multiplied so fast that two passes outrun memory on Intel and Zen 5, so there up to
  // this many share the fetching. Other arithmetics, and deep panels of a (k, n) weight, gain
  // nothing.
  static constexpr int64_t kMostFetchers = A::kInteger && !A::kGrouped ? 16 : 2;
  static_assert((2 * kSteps + kMaxRows) * kMaxPanelCols * 4 <= kScratchBytes);
  static_assert((2 * kSteps * kBytes + kFewRows * kMaxStripCols) * 4 <= kScratchBytes);

  // A panel's size, and the steps that are left empty after each of its strips.
  struct Shape {
    int64_t quads, vecs, gap = 0;
    bool is_fetched_alone = false;  // Rather than with the whole rows that it lies in
  };

  // Two passes must follow the one that packs, to share the fetching.
  JQ_INLINE bool FetchesAfterPacking() const {
    return kPacksBytes && !A::kSplit && fetching_.after_packing && !transposed_ &&
           rows_ >= 2 * kTileRows;
  }

  JQ_INLINE Shape ShapeFor(bool few, int64_t all_vecs) const {
    // On Zen 4 and 5, bytes gain from the fewest panels that fit, all of one depth.
    if (!few && Base::kOverwrites && kPlanes == 1 && !fetching_.by_pages) {
      return {RoundUp(CeilDiv(end_, CeilDiv(end_, 2 * kSteps)), 16), all_vecs, 0, transposed_};
    }
    const bool large = kHasRuns && fetching_.large_panels;
    // A deeper panel is harder to fetch, so it pays only over many passes.
    const int64_t steps = large && rows_ > 2 * kFewRows ? 2 * kSteps : kSteps;
    if (!few) return {steps / kPlanes, all_vecs, 0, transposed_};
    // Zen 3 gains more from few, long passes than it loses by reading a panel from its second
    // cache. Without a gap, the strips would share cache sets.
    static_assert(Max(8 * kStripSteps * 4, 65 * 32) * kBytes + kFewRows * kMaxStripCols * 4 <=
                  kScratchBytes);
    if (large) {
      if (transposed_) return {kStripSteps * (rows_ > 2 * kTileRows ? 8 : 1), 4};
      // In a narrow block, runs pay only if enough passes share their fetching.
      const bool deep = cols_ >= (rows_ > 3 * kTileRows ? kRunBytes : 1024);
      return {deep ? 64 : 16, kRunBytes / kLanes, 1, deep};
    }
    static_assert(!kPacksFloats || Max(16, kStripSteps / kPlanes) == Base::kTurnedQuads);
    if (transposed_) return {Max(16, kStripSteps / kPlanes), 4};
    if (FetchesAfterPacking()) return {32, 12};  // Otherwise depth gains nothing.
    if (Base::kScaledSums && Base::Holds()) return {32, 4};
    // More rows have more totals to add to, which a deeper and narrower strip does less often.
    const int64_t deeper = !A::kGrouped && rows_ > kFewRows ? 2 : 1;
    // SplitBytes reads a panel slowly enough that longer runs of a row pay for a larger one.
    constexpr int64_t kRun = kStripSteps / kPlanes / (A::kSplit && !kPacksBytes ? 2 : 4);
    return {Min(16, 64 / kPlanes) * deeper, Max(4, kRun / deeper)};
  }

  // Every row of x passes over each panel.
  // Meanwhile the multiplications hide the fetching of what comes next.
  void Run(bool few) const {
    // Rows of a weight often share a cache set, so several lines of each are read together.
    const int64_t all_vecs = CeilDiv(cols_, kBytes) * 4;
    const auto [quads, vecs, gap, is_fetched_alone] = ShapeFor(few, all_vecs);
    const int64_t across = CeilDiv(all_vecs, vecs), down = CeilDiv(end_ - first_, quads),
                  width = vecs * kLanes;
    Total* totals = reinterpret_cast<Total*>(scratch_);
    const int64_t passes = CeilDiv(rows_, kTileRows);
    // Few rows keep each strip's totals together, for a handover. Many keep each pass's together:
    // its strips would otherwise share cache sets.
    const int64_t strip = (few ? rows_ : kTileRows) * kTileVecs;
    const int64_t size = all_vecs / kTileVecs * strip;
    Vec* planes = reinterpret_cast<Vec*>(totals + (few ? 1 : passes) * size);
    Panel panel{0, 0, 0, vecs, quads * kPlanes + gap, planes};
    panel.scales = reinterpret_cast<Floats*>(panel.planes + panel.steps * vecs);
    panel.zeros = reinterpret_cast<Ints*>(panel.scales + A::kGrouped * quads * vecs);
    // With many rows, a tile's totals are cleared and written while they are in the first cache.
    if (few && opens_) std::memset(totals, 0, size * kBytes);

    // Panels go in the order of memory.
    const int64_t pace = rows_ > kTileRows ? kPace : Min(kTurnBytes, CeilDiv(kPace, 64) * 64);
    const bool outruns = fetching_.by_pages || (fetching_.into_first && !A::kSplit);
    const bool runs = kHasRuns && is_fetched_alone && !transposed_;
    const bool shared = runs || (outruns && (few || transposed_));
    const int64_t fetchers = !few && cols_ < kBytes ? 0
                             : shared               ? Max(2, Min(passes, kMostFetchers))
                                                    : 2;
    const bool by_pages =
        fetching_.by_pages || (A::kInteger && fetching_.large_panels && few && !transposed_);
    const Fetching how{by_pages, fetching_.into_first && few};  // A panel would not fit.
    Ahead next(w_ + 4 * first_ * w_stride_, (transposed_ ? width : 4 * quads) * w_stride_,
               transposed_ ? bytes_ : cols_, w_stride_, how, pace);
    const Rest* rests[A::kSplit ? kMaxRows / kTileRows : 1];
    for (int64_t unit = 0; unit < across * down; ++unit) {
      panel.first = first_ + (transposed_ ? unit % down : unit / across) * quads;
      panel.col = (transposed_ ? unit / down : unit % across) * width;
      panel.quads = Min(quads, end_ - panel.first);
      panel.vecs = Min(vecs, all_vecs - panel.col / kLanes);
      if (!few && unit + 1 == down) {
        // As a rule, this thread goes on with the next columns.
        next = transposed_ ? Ahead(w_, cols_ * w_stride_, Min(4 * quads, bytes_), w_stride_,
                                   Fetching{}, pace)
                           : Ahead(w_, cols_, cols_, w_stride_, how, pace);
      } else if (goes_on_ && !transposed_ &&
                 unit == across * down - (is_fetched_alone ? 1 : across)) {
        next = is_fetched_alone ? Ahead(w_ + cols_, 0, width, w_stride_, Fetching{}, pace)
                                : Ahead(w_ + cols_, 0, cols_, w_stride_, how, pace);
      } else if (is_fetched_alone && transposed_) {
        next = Ahead(w_, 4 * (panel.first + quads), 4 * quads, w_stride_, Fetching{}, pace);
      } else if (is_fetched_alone) {
        const int64_t first = first_ + (unit + 1) / across * quads,
                      col = (unit + 1) % across * width;
        next = Ahead(w_, 4 * first * w_stride_ + col, width, w_stride_, Fetching{}, pace);
      }
      const bool whole =
          panel.col + panel.vecs * kLanes <= cols_ && 4 * (panel.first + quads) <= bytes_;
      const bool fused = few && whole && (kPacksFloats || (kPacksBytes && !transposed_));
      const bool held = few && whole && Base::Holds();
      if (!fused && !held) Unpack(panel, whole);
      // With many rows, what the first passes fetched would be evicted by the rest.
      const int64_t fetching = few ? fused && FetchesAfterPacking() : Max(passes - fetchers, 0);
      const int64_t steps =
          (A::kInteger ? CeilDiv(panel.quads, span_) * span_ : panel.quads) * kPlanes;
      const int64_t first_span = panel.first / span_;
      for (int64_t row = 0, rows, pass = 0; row < rows_; row += rows, ++pass) {
        const bool packs = fused && row == 0;
        rows = held ? rows_ : packs ? Min(kPackingRows, rows_) : NextTileRows(rows_ - row);
        Total* own = totals + (few ? row * kTileVecs : down > 1 ? pass * size : 0);
        Total* corner = own + panel.col / kLanes / kTileVecs * strip;
        const bool fresh = !few && unit == 0;
        if (fresh && !Base::kOverwrites) std::memset(own, 0, size * kBytes);
        Work work{
            x_.Planes(row) + panel.first * kPlanes,
            A::kSplit ? x_.Masks(row) + panel.first : x_.Sums(row) + first_span,
            x_.stride(),
            steps,
            span_ * kPlanes,
            panel.vecs / kTileVecs,
            panel.At(0, kTileVecs),
            strip,
            runs ? Max(1, fetchers * panel.vecs / vecs) : fetchers,  // A narrow one has few turns.
            panel.planes,
            panel.scales,
            corner,
            fresh};
        if (held) {
          Base::HeldPass(work, panel, next);
        } else if (packs) {
          Base::PackingPass(work, panel, fetching ? 0 : fetchers, next);
        } else if (pass < fetching || pass >= fetching + fetchers) {
          PlainTiles(rows, work, Min(panel.vecs, CeilDiv(cols_ - panel.col, kLanes)), next);
        } else if (runs) {
          if constexpr (kHasRuns) Base::template Tiles<kTileRows, kRuns>(rows, work, next);
        } else if (rows == rows_ && rows > kStreamRows) {
          Base::template Tiles<kTileRows, kLoneTurns>(rows, work, next);
        } else if (fetchers == 2) {
          Base::template Tiles<kTileRows, kAll>(rows, work, next);
        } else if constexpr (kMostFetchers > 2) {
          Base::template Tiles<kTileRows, kSome>(rows, work, next);
        }
        if constexpr (A::kSplit) {
          if (panel.first == first_) rests[pass] = x_.Rests(row);
          AddRests(panel, rests[pass], corner, strip);
        }
        if (!few && unit + 1 == down) WriteRows(own, strip, row, rows);
      }
    }
    if (few && closes_) WriteRows(totals, strip, 0, rows_);
  }

  // `totals` start at `row`, and lie as the tiles write them, `strip` apart.
  JQ_OUTLINE void WriteRows(const Total* totals, int64_t strip, int64_t row, int64_t rows) const {
    for (int64_t i = 0; i < rows; ++i) {
      const Total* own = totals + i * kTileVecs;
      this->WriteRow(row + i,
                     [=](uint64_t vec) { return own[vec / kTileVecs * strip + vec % kTileVecs]; });
    }
  }

  // A last tile of two or three rows takes as long as one of four, or longer.
  static JQ_INLINE int64_t NextTileRows(int64_t left) {
    return !A::kSplit && (left == 8 || left == 9) ? left - 4 : Min(kTileRows, left);
  }

  // Multiplies what was split off a tile's rows. `rests` follows the panels down their list.
  JQ_INLINE void AddRests(const Panel& panel, const Rest*& rests, Total* corner,
                          int64_t tile) const {
    const int64_t strip = panel.At(0, kTileVecs);
    const A arithmetic = arithmetic_;
    while (rests->quad < panel.first) ++rests;
    for (const Rest* rest = rests; rest->quad < panel.first + panel.quads; ++rest) {
      const int64_t step = rest->quad - panel.first;
      const Vec x = Splat(&rest->codes), *w = panel.planes + step * kTileVecs;
      Total* totals = corner + rest->row * kTileVecs;
      for (int64_t v = 0; v < panel.vecs; v += 4) {
        JQ_UNROLL for (int j = 0; j < 4; ++j) {
          Total& total = totals[Beside(j, tile)];
          total = arithmetic.AddRest(total, w[Beside(j, strip)], x);
        }
        w += 4 / kTileVecs * strip, totals += 4 / kTileVecs * tile;
      }
    }
  }
};

}  // namespace
}  // namespace jaxquant
