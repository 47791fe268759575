// Fetches the weight from memory ahead of its use. Any address will do, so none is checked.
#pragma once

#include "arithmetic.h"

namespace jaxquant {
namespace {

JQ_INLINE uintptr_t Address(const void* pointer) { return reinterpret_cast<uintptr_t>(pointer); }

enum Locality { kPastCaches = 0, kSecondCache = 2, kFirstCache = 3 };

template <Locality kLocality = kSecondCache, int kLines = 1>
JQ_INLINE void Prefetch(uintptr_t address) {
  JQ_UNROLL for (int i = 0; i < kLines; ++i) {
    __builtin_prefetch(reinterpret_cast<const void*>(address + 64 * i), 0, kLocality);
  }
}

// The bytes of one row that Zen 3 fetches fastest if they are asked for together.
constexpr int64_t kRunBytes = 256;

// Walks over rows of `width` bytes, starting `lead` bytes after `base`. Each call fetches kLines
// cache lines and moves on by `pace` bytes. A caller must keep that pace with its reading: lines
// fetched too early are evicted, and then read twice.
//
// With `by_pages`, rows that are longer than a deep panel's are walked kWays at a time, and
// contiguous ones as rows of a page.
template <int kLines>
class Prefetcher {
  static constexpr int64_t kPage = 4096, kWays = 8;

 public:
  Prefetcher(const uint8_t* base, int64_t lead, int64_t width, int64_t stride, Fetching how,
             int64_t pace = 64 * kLines)
      : width_(width),
        stride_(stride),
        pace_(pace),
        into_first_(how.into_first),
        past_caches_(how.past_caches) {
    if (how.by_pages && width >= stride) width_ = stride_ = kPage;
    by_pages_ = how.by_pages && width_ > kMaxPanelCols;
    at_ = Address(base) + (by_pages_ ? Max(lead, kWays * stride_) : lead);
    step_ = by_pages_ ? stride_ : pace;
    end_ = at_ + (by_pages_ ? kWays * stride_ : width_);
  }

  // kSpare says that the caller can spare the first cache. Fetching by pages is faster still into
  // that, and fetching past the others needs it.
  template <bool kSpare = false>
  JQ_INLINE void Next() {
    if (into_first_ | (kSpare && by_pages_)) {
      Prefetch<kFirstCache, kLines>(at_);
    } else if (kSpare && past_caches_) {
      Prefetch<kPastCaches, kLines>(at_);
    } else {
      Prefetch<kSecondCache, kLines>(at_);
    }
    at_ += step_;
    if (__builtin_expect(at_ < end_, 1)) return;
    if (!by_pages_) {
      const int64_t over = Min(at_ - end_, width_);
      end_ += stride_, at_ = end_ - width_;
      Skip(over, 1);
      // A long step passes two narrow rows. The check would cost a stream up to 4%.
      if (kLines > 1 && !kSpare && over == width_) end_ += stride_, at_ = end_ - width_;
    } else if (column_ + pace_ < width_) {
      column_ += pace_, end_ += pace_, at_ = end_ - kWays * stride_;
    } else {
      at_ -= column_, column_ += pace_ - width_;
      Skip(column_, kWays);
      end_ = at_ + kWays * stride_;
    }
  }

  // Next, on two calls in every `calls`. A slower pace would fetch lines twice, which costs time.
  JQ_INLINE void NextAtTimes(int64_t calls) {
    if ((due_ += 2) >= calls) due_ -= calls, Next();
  }

  // In place of Next, for rows of one run: a whole row, on one call in every `calls`. Its first
  // line may be left out, if that began in the run to its left.
  JQ_INLINE void NextRun(int64_t calls) {
    if (--due_ > 0) return;
    JQ_UNROLL for (int i = 63; i < kRunBytes; i += 64) Prefetch(at_ + i);
    at_ += stride_, due_ = calls;
  }

 private:
  // What a step has left over at the end of a row goes to the start of the next. Otherwise a width
  // that is no multiple of the pace would let the reading overtake the fetching, for good.
  JQ_INLINE void Skip(int64_t bytes, int64_t rows) {
    for (int64_t i = 0; i < bytes; i += 64) {
      for (int64_t row = 0; row < rows; ++row) Prefetch(at_ + row * stride_ + i);
    }
    at_ += bytes;
  }

  uintptr_t at_, end_;
  int64_t step_, column_ = 0, due_ = 0, width_, stride_, pace_;
  bool into_first_, past_caches_, by_pages_;
};

// How far ahead to fetch `rows` rows that are read side by side, at `col`: kAlongLead bytes further
// along each, or from the start of the next rows. That is by pages too, but crowds no cache.
JQ_INLINE int64_t LeadAlong(int64_t rows, int64_t col, int64_t width, int64_t stride) {
  return kAlongLead + (col + kAlongLead < width ? 0 : rows * stride - width);
}

}  // namespace
}  // namespace jaxquant
