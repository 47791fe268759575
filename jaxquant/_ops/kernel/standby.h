// Keeps helpers at hand between products that follow each other closely.
#pragma once

#include <atomic>
#include <chrono>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>
#include <utility>

#include "team.h"

namespace jaxquant {

template <class Clock = std::chrono::steady_clock>
class Standby {
 public:
  // `pool`, but a thread on standby takes work first. With `stay`, a helper goes on standby once
  // its work is done. That spares the next product a waking, but keeps the thread from the pool.
  static Pool Before(const Pool& pool, bool stay) {
    return {pool.threads, [&pool, stay, product = ++latest_](std::function<void()> work) {
              Job* const job = new Job{std::move(work), product, stay};
              if (!Offer(job)) pool.schedule([job] { Serve(job); });
            }};
  }

 private:
  // Long enough to span JAX's dispatch, or the small operations between a model's layers.
  static constexpr std::chrono::microseconds kLongest{150};

  struct Job {
    std::function<void()> work;
    uint64_t product;
    bool stay;
  };
  // Null if it is vacant, its own address while a thread waits in it, and then that thread's job.
  struct alignas(64) Seat {
    std::atomic<void*> state;

    bool Change(void* from, void* to) {
      return state.load() == from && state.compare_exchange_strong(from, to);
    }
  };
  static inline Seat seats_[64];
  static inline std::atomic<uint64_t> latest_{0};

  static bool Offer(Job* job) {
    for (Seat& seat : seats_) {
      if (seat.Change(&seat, job)) return true;
    }
    return false;
  }

  static void Serve(Job* job) {
    while (job) {
      const std::unique_ptr<Job> own(job);
      own->work();
      // On a busy machine, the helpers of finished products pile up. They must not each wait.
      job = own->stay && own->product == latest_ ? Wait() : nullptr;
    }
  }

  // Returns null if no job came in time.
  static Job* Wait() {
    for (Seat& seat : seats_) {
      if (!seat.Change(nullptr, &seat)) continue;
      const auto end = Clock::now() + kLongest;
      while (seat.state == &seat && Clock::now() < end) {
        std::this_thread::yield();
      }
      void* const last = seat.state.exchange(nullptr);
      return last == &seat ? nullptr : static_cast<Job*>(last);
    }
    return nullptr;
  }
};

}  // namespace jaxquant
