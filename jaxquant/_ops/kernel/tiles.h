// One pass over an unpacked panel: a few rows of x multiply it, and fetch a later one.
#pragma once

#include "unpack.h"

namespace jaxquant {
namespace {

// In which of its turns a pass fetches. kRuns is kSome for a panel whose rows are a run each.
enum Turns { kNone, kAll, kSome, kAllTwice, kRuns };

template <class Isa, class A>
struct Passes : Unpacker<Isa, A> {
  using Base = Unpacker<Isa, A>;
  using Base::Base, Base::Splat, Base::kBytes, Base::kPlanes, Base::kTileVecs, Base::kScaledSums;
  using typename Base::Floats, typename Base::Vec, typename Base::Total;
  // SplitBytes needs registers for its 16-bit sums, and chooses signs for the rows of a tile.
  static constexpr int kTileRows = A::kSplit ? kPreparedRows : 6;
  // The steps in one turn of a tile's loop, and the bytes of the weight that they use.
  static constexpr int kTurn = kPlanes == 1 ? Base::kTurnQuads : Min(kPlanes, 4);
  static constexpr int kTurnBytes = kTileVecs * kBytes * kTurn / kPlanes;
  // Two passes over a panel each fetch half of a later one, or a lone pass all of it.
  static constexpr int kPace = kTurnBytes / 2;
  using Ahead = Prefetcher<CeilDiv(kPace, 64)>;
  // A lone pass doubles its pace within a line, or else fetches twice. SplitBytes never has one.
  static constexpr Turns kLoneTurns = kPace >= 64 && !A::kSplit ? kAllTwice : kAll;
  // Whether a tile overwrites fresh totals, which then need no clearing.
  static constexpr bool kOverwrites = A::kInteger && !A::kGrouped && !A::kSplit;

  // A few rows of x, times each strip of a panel.
  struct Work {
    const uint32_t *x, *starts;
    int64_t x_stride, steps, span_steps, strips, strip_size, totals_size, fetchers;
    Vec* strip;
    const Floats* scales;
    Total* totals;
    bool fresh;  // Whether the totals are yet to be set

    JQ_INLINE bool NextStrip() {
      strip += strip_size, totals += totals_size;
      if (kScaledSums) scales += strip_size / kPlanes;
      return --strips;
    }
  };

  template <Turns kTurns>
  static JQ_INLINE void Fetch(Ahead& ahead, const Work& work) {
    if (kTurns == kAll) ahead.Next();
    if (kTurns == kAllTwice) ahead.Next(), ahead.Next();
    if (kTurns == kSome) ahead.NextAtTimes(work.fetchers);
    if (kTurns == kRuns) ahead.NextRun(work.fetchers);
  }

  // A pass that does not fetch need only multiply the `vecs` vectors that hold columns. It uses up
  // `work`, since a copy would wait for the stores that have just made it.
  static JQ_INLINE void PlainTiles(int64_t rows, Work& work, int64_t vecs, Ahead& next) {
    const int64_t edge = rows == kTileRows ? vecs % kTileVecs : 0;
    const int64_t strips = work.strips = CeilDiv(vecs - edge, kTileVecs);
    if (strips) Tiles<kTileRows, kNone>(rows, work, next);
    if (!edge) return;
    for (int64_t i = 0; i < strips; ++i) work.NextStrip();
    work.strips = 1;
    EdgeTile<kTileVecs - 1>(work, edge, next);
  }

  template <int V>
  static JQ_INLINE void EdgeTile(const Work& work, int64_t vecs, Ahead& next) {
    if constexpr (V > 1) {
      if (vecs < V) return EdgeTile<V - 1>(work, vecs, next);
    }
    Tiles<kTileRows, kNone, V>(kTileRows, work, next);
  }

  template <int M, Turns kTurns, int V = kTileVecs>
  static JQ_OUTLINE void Tiles(int64_t rows, const Work& given, Ahead& next) {
    if constexpr (V == kTileVecs && M > (kTurns == kAllTwice ? kStreamRows + 1 : 1)) {
      if (rows < M) return Tiles<M - 1, kTurns>(rows, given, next);
    }
    Work work = given;
    Ahead ahead = next;
    const int64_t run = kScaledSums ? work.span_steps : work.steps;
    do {
      for (int64_t s = 0, span = 0; s < work.steps; s += run, ++span) {
        Tile<M, V>(work, s, s + run, span,
                   [&](int64_t) __attribute__((always_inline)) { Fetch<kTurns>(ahead, work); });
      }
    } while (work.NextStrip());
    if (kTurns != kNone) next = ahead;
  }

  // The micro-kernel: M x V sums stay in registers for a panel's depth, or for one span.
  template <int M, int V, class BeforeTurn>
  static JQ_INLINE void Tile(const Work& work, int64_t s, int64_t end, int64_t span,
                             const BeforeTurn& before_turn) {
    // SplitBytes is short of time for additions, so its sums go on from the totals. A larger tile
    // would wait for them to come from the second cache.
    constexpr bool kResumes = A::kSplit && kTileVecs == 2;
    Vec sums[M][V];
    JQ_UNROLL for (int m = 0; m < M; ++m) {
      const Vec start = kScaledSums ? Splat(work.starts + m * work.x_stride + span) : Vec{};
      JQ_UNROLL for (int j = 0; j < V; ++j) {
        sums[m][j] = kResumes ? (Vec)work.totals[m * kTileVecs + j] : start;
      }
    }
    do {
      before_turn(s);
      if constexpr (A::kSplit) {
        JQ_UNROLL for (int i = 0; i < kTurn; i += 2) TwoSteps<M, V>(work, s + i, sums);
      } else {
        JQ_UNROLL for (int i = 0; i < kTurn; ++i) {
          JQ_UNROLL for (int m = 0; m < M; ++m) Step<V>(work, m, s + i, sums[m]);
        }
      }
    } while ((s += kTurn) < end);
    if (kOverwrites && work.fresh) {
      JQ_UNROLL for (int m = 0; m < M; ++m) {
        Total* totals = work.totals + m * kTileVecs;
        JQ_UNROLL for (int j = 0; j < V; ++j) totals[j] = A::Finish(sums[m][j]);
      }
      return;
    }
    JQ_UNROLL for (int j = 0; j < V; ++j) {
      JQ_UNROLL for (int m = 0; m < M; ++m) {
        Total sum = A::Finish(sums[m][j]);
        if constexpr (kScaledSums) sum *= work.scales[span * kTileVecs + j];
        Total& total = work.totals[m * kTileVecs + j];
        total = kResumes ? sum : total + sum;
      }
    }
  }

  template <int V>
  static JQ_INLINE void Step(const Work& work, int m, int64_t s, Vec sums[V]) {
    const Vec x = Splat(work.x + m * work.x_stride + s), *w = work.strip + s * kTileVecs;
    JQ_UNROLL for (int j = 0; j < V; ++j) sums[j] = TileMac<Isa, A>(sums[j], w[j], x);
  }

  // See split.h.
  template <int M, int V>
  static JQ_INLINE void TwoSteps(const Work& work, int64_t s, Vec sums[M][V]) {
    Vec w[2][V];
    JQ_UNROLL for (int i = 0; i < 2; ++i) {
      const Vec mask = Splat(work.starts + s + i), *codes = work.strip + (s + i) * kTileVecs;
      JQ_UNROLL for (int j = 0; j < V; ++j) w[i][j] = codes[j] ^ mask;
    }
    JQ_UNROLL for (int m = 0; m < M; ++m) {
      const uint32_t* x = work.x + m * work.x_stride + s;
      Isa::AddPairs(sums[m], w, Splat(x), Splat(x + 1));
    }
  }
};

}  // namespace
}  // namespace jaxquant
