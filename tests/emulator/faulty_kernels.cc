// Sums with the faults that the emulator is there to find. `test_emulator.py` shows that it does.

#include <exception>

#include "gpu/base/launch.h"
#include "gpu/base/reduce.cuh"

namespace infini::ops::gpu {
namespace {

constexpr int kThreads = 256;

enum class Fault { kNone, kAssumes32Lanes, kMissingBarrier, kDivergentShuffle };

// Adds up the threads' numbers.
__global__ void SumKernel(const Fault fault, const int salt, int* total) {
  __shared__ int of_warp[kThreads / 32];
  const int value = static_cast<int>(threadIdx.x) + salt;
  const unsigned lanes = fault == Fault::kAssumes32Lanes ? 32 : kWarpSize;
  if (fault != Fault::kDivergentShuffle || threadIdx.x % 2 == 0) {
    const int sum = WarpReduce(value, Sum());
    if (threadIdx.x % lanes == 0) of_warp[threadIdx.x / lanes] = sum;
  }
  if (fault != Fault::kMissingBarrier) __syncthreads();
  if (threadIdx.x != 0) return;
  *total = -salt * kThreads;
  for (unsigned warp = 0; warp < kThreads / lanes; ++warp) *total += of_warp[warp];
}

}  // namespace

// 0 + 1 + ... + 255 if all goes well, or -1 if the emulator refuses the kernel.
extern "C" [[gnu::visibility("default")]] int SumThreadNumbers(int fault) {
  static int salt = 0;  // So that what the last launch left in shared memory is wrong.
  int total = 0;
  try {
    Launch(Context{}, SumKernel, {1, kThreads}, static_cast<Fault>(fault), ++salt, &total);
  } catch (const std::exception&) {
    return -1;
  }
  return total;
}

}  // namespace infini::ops::gpu
