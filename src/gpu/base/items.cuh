#pragma once

// For kernels whose threads do not cooperate: the work is a list of items, one for each thread.

#include <cstdint>

#include "gpu/base/launch.h"

namespace infini::ops::gpu {

inline constexpr int kItemThreads = 256;

inline LaunchShape ShapeForItems(std::int64_t items) {
  return {GridFor(CeilDiv<std::int64_t>(items, kItemThreads)), kItemThreads};
}

// The whole of such a kernel. `plan(item)` runs while the previous kernel may, so it only works out
// addresses and prefetches them. It returns the function that does the work, once that is safe.
template <typename Plan>
__device__ __forceinline__ void ForEachPlannedItem(std::int64_t items, Plan plan) {
  AllowNextKernel();
  const std::int64_t step = std::int64_t{gridDim.x} * kItemThreads;
#pragma unroll 1
  for (std::int64_t item = blockIdx.x * kItemThreads + threadIdx.x; item < items; item += step) {
    const auto work = plan(item);
    WaitForPreviousKernel();
    work();
  }
}

// The same with nothing done ahead.
template <typename Body>
__device__ __forceinline__ void ForEachItem(std::int64_t items, Body body) {
  ForEachPlannedItem(items, [&](std::int64_t item) { return [&body, item] { body(item); }; });
}

// Takes an item apart into coordinates, by a multiplication wherever 31 bits are enough.
class Divisor {
 public:
  explicit Divisor(std::int64_t value) : value_(value) {
    if (value < 1 || value >> 31 != 0) return;
    while (std::int64_t{1} << shift_ < value) ++shift_;
    multiplier_ =
        static_cast<std::uint32_t>((((std::int64_t{1} << shift_) - value) << 32) / value + 1);
  }

  INFINI_OPS_HOST_DEVICE std::int64_t value() const { return value_; }

  // For a `number` and a divisor below 2^31.
  __device__ __forceinline__ std::uint32_t Quotient(std::uint32_t number) const {
    return (__umulhi(number, multiplier_) + number) >> shift_;
  }

  // Divides `number`, which must not be negative, in place, and gives the remainder.
  __device__ __forceinline__ std::int64_t Split(std::int64_t& number) const {
    const std::int64_t dividend = number;
    if ((dividend | value_) >> 31 == 0) {
      const auto low = static_cast<std::uint32_t>(dividend);
      const std::uint32_t quotient = Quotient(low);
      number = quotient;
      return low - quotient * static_cast<std::uint32_t>(value_);
    }
    number = dividend / value_;
    return dividend - number * value_;
  }

 private:
  std::int64_t value_;
  std::uint32_t multiplier_ = 0;
  int shift_ = 0;
};

}  // namespace infini::ops::gpu
