// How many threads a parallel region should use while other processes want the same cores.
//
// OpenMP's threads spin at a barrier. If one of them has lost its core, the others spin for a whole
// time slice, and a token's hundreds of regions then take several times as long as on one thread.
// So the team halves while its regions stall, and tries to grow again after ever longer pauses.

#pragma once

#include <algorithm>
#include <chrono>
#include <cstdint>
#include <limits>

namespace infini::ops::cpu {

class TeamSize {
 public:
  using Clock = std::chrono::steady_clock;

  // `preemptions` gives how often the system has taken a core from this process so far.
  explicit TeamSize(std::int64_t (*preemptions)())
      : preemptions_(preemptions), preemptions_before_(preemptions()) {}

  int Choose(int most, Clock::time_point now) {
    if (limit_ < most && now >= grows_at_) {
      limit_ = 2 * limit_ < most ? 2 * limit_ : kNoLimit;
      grows_at_ = now + 2 * kWindow;
      is_on_trial_ = true;
      StartWindow(preemptions_());
    }
    return chosen_ = std::min(limit_, most);
  }

  // A region of the size last chosen, in which the calling thread had work until `own_end`.
  void Record(Clock::time_point start, Clock::time_point own_end, Clock::time_point end) {
    elapsed_ += end - start;
    // A shorter wait is the usual imbalance between shares.
    if (end - own_end > kShortestStall) stalled_ += end - own_end;
    if (elapsed_ < kWindow) return;

    const std::int64_t preemptions = preemptions_();
    if (4 * stalled_ > elapsed_ && preemptions > preemptions_before_) {
      limit_ = std::max(1, chosen_ / 2);
      pause_ = std::min(2 * pause_, kLongestPause);
      grows_at_ = end + pause_;
      is_on_trial_ = false;
    } else if (is_on_trial_) {
      pause_ = std::max(pause_ * 7 / 8, kShortestPause);
    }
    StartWindow(preemptions);
  }

 private:
  static constexpr int kNoLimit = std::numeric_limits<int>::max();
  static constexpr Clock::duration kShortestStall = std::chrono::microseconds(500);
  static constexpr Clock::duration kWindow = std::chrono::milliseconds(30);  // Some time slices.
  static constexpr Clock::duration kShortestPause = std::chrono::milliseconds(15);
  static constexpr Clock::duration kLongestPause = std::chrono::seconds(2);

  void StartWindow(std::int64_t preemptions) {
    elapsed_ = stalled_ = {};
    preemptions_before_ = preemptions;
  }

  std::int64_t (*preemptions_)();
  std::int64_t preemptions_before_;
  int limit_ = kNoLimit;
  int chosen_ = 1;
  bool is_on_trial_ = false;  // It grew last. Only then do calm windows speak for growing.
  Clock::duration elapsed_{}, stalled_{};
  Clock::duration pause_ = kShortestPause;
  Clock::time_point grows_at_;
};

}  // namespace infini::ops::cpu
