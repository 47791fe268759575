// Lets a thread that has run out of tasks take over half the columns of another's block.
//
// A wide block reads memory fastest, so a thread may have just one. Cores that are shared, or of
// two kinds, would then finish far apart. The totals go along with the columns, so no sum changes
// order.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstring>
#include <memory>
#include <thread>

#include "kernel.h"

namespace jaxquant {

class Handovers {
 public:
  // Blocks are multiplied in stretches of this depth, and none is left with under `narrowest`
  // columns.
  Handovers(int64_t tasks, int64_t stretch, int64_t narrowest)
      : tasks_(tasks), stretch_(stretch), narrowest_(narrowest), seats_(new Seat[tasks]) {}

  // Does `task`, and then helps with the others if all have started. `multiply(task, block)` adds a
  // stretch to the totals in `scratch`. `finish(task)` follows the last of that task's columns.
  template <class Multiply, class Finish>
  void Run(int64_t task, const Block& block, void* scratch, const Multiply& multiply,
           const Finish& finish) {
    Seat& seat = seats_[task];
    seat.unfinished = block.cols;
    ++started_;
    Job own{task, block, scratch};
    do {
      Complete(own, seat, multiply);
      if ((seats_[own.task].unfinished -= own.block.cols) == 0) finish(own.task);
    } while (started_ == tasks_ && Ask(own));
  }

 private:
  struct Job {
    int64_t task;
    Block block;
    void* scratch;
    std::atomic<bool> given{false};
  };
  struct alignas(64) Seat {
    // Null, or its own address while a block is on offer, and then that of whoever asked for it.
    std::atomic<void*> state{nullptr};
    std::atomic<int64_t> on_offer{0};  // In weights
    std::atomic<int64_t> unfinished;   // The columns of this seat's task
  };

  template <class Multiply>
  void Complete(Job& own, Seat& seat, const Multiply& multiply) const {
    Block& b = own.block;
    const int64_t last = b.first + b.depth;
    // Whoever asks during a stretch is served after it, so another must follow.
    while (b.cols >= 2 * narrowest_ && last - b.begin >= 2 * stretch_) {
      b.end = b.begin + stretch_;
      seat.on_offer.store((last - b.end) * b.cols, std::memory_order_relaxed);
      seat.state = &seat;
      multiply(own.task, b);
      b.begin = b.end;
      if (void* asker = seat.state.exchange(nullptr); asker != &seat) {
        Give(own, *static_cast<Job*>(asker));
      }
    }
    b.end = last;
    multiply(own.task, b);
  }

  static void Give(Job& from, Job& to) {
    const int64_t kept = from.block.cols / 2 / kColumnUnit * kColumnUnit;
    to.task = from.task, to.block = from.block;
    to.block.col += kept, to.block.cols -= kept, from.block.cols = kept;
    const int64_t padded = RoundUp(to.block.cols, kColumnUnit);
    const uint32_t* totals = static_cast<uint32_t*>(from.scratch) + kept * to.block.rows;
    std::memcpy(to.scratch, totals, padded * to.block.rows * 4);
    to.given.store(true, std::memory_order_release);
  }

  // Fills `own` with half of the largest block on offer, if there is one.
  bool Ask(Job& own) {
    for (;;) {
      Seat* best = nullptr;
      for (Seat* seat = seats_.get(); seat < seats_.get() + tasks_; ++seat) {
        if (seat->state == seat && (!best || seat->on_offer > best->on_offer)) best = seat;
      }
      if (!best) return false;
      own.given = false;
      if (void* open = best; !best->state.compare_exchange_strong(open, &own)) continue;
      while (!own.given.load(std::memory_order_acquire)) std::this_thread::yield();
      return true;
    }
  }

  const int64_t tasks_, stretch_, narrowest_;
  const std::unique_ptr<Seat[]> seats_;
  std::atomic<int64_t> started_{0};
};

}  // namespace jaxquant
