// Drives helpers on standby with a clock of its own, so that nothing depends on the machine's pace.
#include <cstdio>
#include <vector>

#include "standby.h"

using namespace jaxquant;

// Only a thread on standby reads it. Each reading calls `tick`, and takes 100 microseconds.
struct Clock {
  static inline int readings = 0;
  static inline std::function<void()> tick = [] {};

  static std::chrono::microseconds now() {
    tick();
    return std::chrono::microseconds(100 * ++readings);
  }
};

int main() {
  std::vector<std::function<void()>> queue;
  const Pool pool{2, [&](std::function<void()> helper) { queue.push_back(helper); }};
  int done = 0;
  const auto product = [&](bool stay) {
    Standby<Clock>::Before(pool, stay).schedule([&] { ++done; });
  };
  const auto drain = [&](const char* name) {
    for (const auto& helper : std::vector(queue)) helper();
    std::printf("%s: %d done, %zu woken, %d readings\n", name, done, queue.size(), Clock::readings);
    queue.clear(), done = Clock::readings = 0;
  };

  product(false), drain("leaves");
  product(true), drain("stays");
  for (int i = 0; i < 1000; ++i) product(true);
  drain("backlog");
  Clock::tick = [&] { product(done < 9); };
  product(true), drain("relay");
}
