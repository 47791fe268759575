// Shares stages of tasks between the calling thread and a pool.
#pragma once

#include <algorithm>
#include <array>
#include <atomic>
#include <cstdint>
#include <functional>
#include <memory>
#include <thread>

namespace jaxquant {

struct Pool {
  int64_t threads;
  std::function<void(std::function<void()>)> schedule;
};

// Tasks are cheapest in whole bundles. Near the end a thread takes fewer, so that all end together.
struct Stage {
  int64_t tasks, bundle;
};

// Calls `work(stage, first, count)` for tasks of one bundle, and ends a stage before the next.
//
// Helpers are woken once for all stages: a second waking can go to a thread that has no free core.
// The caller works too, and waits only for tasks that are running, so a busy pool cannot deadlock
// it. A helper that starts late finds no task, and touches nothing but the counters.
template <size_t kStages, class Work>
void Share(const Pool& pool, int64_t threads, const std::array<Stage, kStages>& stages,
           const Work& work) {
  if (threads <= 1) {
    for (size_t stage = 0; stage < kStages; ++stage) {
      const auto [tasks, bundle] = stages[stage];
      for (int64_t i = 0; i < tasks; i += bundle) work(stage, i, std::min(bundle, tasks - i));
    }
    return;
  }
  // For each stage, the tasks taken from each thread's run, and then those that are done.
  struct alignas(64) Counter {
    std::atomic<int64_t> value{0};
  };
  const std::shared_ptr<Counter[]> counters(new Counter[kStages * (threads + 1)]);
  const auto join = [counters, threads, stages, work = &work](int64_t own) {
    for (size_t stage = 0; stage < kStages; ++stage) {
      const auto [tasks, bundle] = stages[stage];
      Counter* const runs = &counters[stage * (threads + 1)];
      std::atomic<int64_t>& done = runs[threads].value;
      // Each thread starts on its own run of tasks, which lie together in memory, and then helps.
      for (int64_t turn = 0; turn < threads; ++turn) {
        const int64_t run = (own + turn) % threads, first = run * tasks / threads;
        const int64_t size = (run + 1) * tasks / threads - first;
        for (int64_t taken; (taken = runs[run].value.load(std::memory_order_relaxed)) < size;) {
          const int64_t next = first + taken;
          const int64_t count = std::min(bundle - next % bundle, (size - taken + 1) / 2);
          if (!runs[run].value.compare_exchange_weak(taken, taken + count)) continue;
          (*work)(stage, next, count);
          done.fetch_add(count, std::memory_order_release);
        }
      }
      if (own != 0 && stage + 1 == kStages) return;
      while (done.load(std::memory_order_acquire) < tasks) std::this_thread::yield();
    }
  };
  for (int64_t i = 1; i < threads; ++i) pool.schedule([join, i] { join(i); });
  join(0);
}

}  // namespace jaxquant
