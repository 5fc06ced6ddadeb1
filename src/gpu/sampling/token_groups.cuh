#pragma once

// For kernels that change some logits and leave the rest. A row is cut into groups of neighbouring
// tokens, and a thread owns a few of them, so far apart that a warp's groups lie side by side.

#include <cstdint>

#include "gpu/base/items.cuh"

namespace infini::ops::gpu {

class TokenGroups {
 public:
  static constexpr int kMostPerThread = 4;

  // A thread takes several groups only if the device is full without that.
  TokenGroups(const Context& context, std::int64_t rows, std::int64_t vocabulary, int group_size)
      : threads_per_row_(CeilDiv<std::int64_t>(vocabulary, group_size)), group_size_(group_size) {
    const DeviceFacts& facts = FactsOf(context);
    const std::int64_t groups = threads_per_row_.value();
    is_small_ = rows * groups <= facts.multiprocessors * facts.threads_per_multiprocessor;
    if (!is_small_) threads_per_row_ = Divisor(CeilDiv<std::int64_t>(groups, kMostPerThread));
    items_ = rows * threads_per_row_.value();
  }

  INFINI_OPS_HOST_DEVICE std::int64_t items() const { return items_; }

  // Whether all threads run at once, so that latency counts and bandwidth does not.
  INFINI_OPS_HOST_DEVICE bool is_small() const { return is_small_; }

  // Turns an item into its row, and gives the first token of its first group.
  __device__ std::int64_t Split(std::int64_t& item) const {
    return threads_per_row_.Split(item) * group_size_;
  }

  // The tokens from one of a thread's groups to the next, which may lie past the row's end.
  __device__ std::int64_t Step() const { return threads_per_row_.value() * group_size_; }

 private:
  Divisor threads_per_row_;
  std::int64_t items_;
  int group_size_;
  bool is_small_;
};

}  // namespace infini::ops::gpu
