// Shares random stages over helpers that start at once, or only after the job is over.
#include <cstdio>
#include <random>
#include <vector>

#include "team.h"

using namespace jaxquant;

int main() {
  std::mt19937 chance;
  std::atomic<int> faults{0};
  int jobs = 0;
  for (; jobs < 1000; ++jobs) {
    std::vector<std::thread> prompt;
    std::vector<std::function<void()>> late;
    const Pool pool{9, [&](std::function<void()> helper) {
                      if (chance() % 3) return void(prompt.emplace_back(helper));
                      late.push_back(helper);
                    }};
    {
      std::array<Stage, 3> stages;
      std::vector<std::vector<int>> runs;
      for (Stage& stage : stages) {
        stage.tasks = chance() % 40, stage.bundle = 1 + chance() % 6;
        runs.emplace_back(stage.tasks);
      }
      const auto check = [&](size_t stage) {
        for (int count : runs[stage]) faults += count != 1;
      };
      Share(pool, 1 + chance() % 9, stages, [&](size_t stage, int64_t first, int64_t count) {
        if (stage > 0) check(stage - 1);
        faults += count < 1 || first % stages[stage].bundle + count > stages[stage].bundle;
        std::this_thread::yield();
        for (int64_t i = first; i < first + count; ++i) ++runs[stage].at(i);
      });
      for (size_t stage = 0; stage < stages.size(); ++stage) check(stage);
    }
    for (const auto& helper : late) helper();
    for (std::thread& thread : prompt) thread.join();
  }
  std::printf("%d faults in %d jobs\n", faults.load(), jobs);
}
