#include "cpu/base/team_size.h"

#include <gtest/gtest.h>

#include <chrono>
#include <cstdint>

namespace infini::ops::cpu {
namespace {

using std::chrono::microseconds;
using std::chrono::milliseconds;
using std::chrono::seconds;

constexpr int kCores = 8;
std::int64_t preemptions = 0;

// A machine on which a team of more than `free_cores` waits for a time slice in every region.
struct Machine {
  // Gives the share of `duration` that went into work.
  double Run(TeamSize::Clock::duration duration) {
    TeamSize::Clock::duration worked{};
    for (const auto end = now + duration; now < end;) {
      threads = team.Choose(kCores, now);
      const bool is_crowded = threads > free_cores;
      preemptions += is_crowded ? 1 : 0;
      const auto own_end = now + microseconds(100);
      const auto region_end = own_end + (is_crowded ? milliseconds(3) : imbalance);
      if (threads > 1) team.Record(now, own_end, region_end);
      worked += own_end - now;
      now = region_end;
    }
    return std::chrono::duration<double>(worked) / duration;
  }

  int free_cores = kCores;
  milliseconds imbalance{0};
  int threads = 0;
  TeamSize::Clock::time_point now;
  TeamSize team{[] { return preemptions; }};
};

TEST(TeamSize, UnequalSharesOnAnIdleMachineKeepEveryThread) {
  Machine machine;
  machine.imbalance = milliseconds(5);
  for (int i = 0; i < 100; ++i) {
    machine.Run(milliseconds(10));
    ASSERT_EQ(machine.threads, kCores);
  }
}

TEST(TeamSize, ShrinksToTheFreeCoresAndSeldomTriesMore) {
  for (const int free_cores : {1, 2, 7}) {
    Machine machine;
    machine.free_cores = free_cores;
    machine.Run(seconds(1));
    EXPECT_GT(machine.Run(seconds(5)), 0.8) << free_cores;
  }
}

TEST(TeamSize, GrowsAgainOnceTheCoresAreFree) {
  Machine machine;
  machine.free_cores = 1;
  machine.Run(seconds(60));
  machine.free_cores = kCores;
  machine.Run(seconds(5));
  EXPECT_EQ(machine.threads, kCores);
}

}  // namespace
}  // namespace infini::ops::cpu
