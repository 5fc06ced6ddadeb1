#pragma once

// A SIMT machine on the CPU. Blocks run one after another; each thread of a block is a fiber that
// runs until it meets a barrier or a warp exchange.

#include <cstddef>
#include <cstdint>
#include <functional>

namespace infini::emulator {

inline constexpr int kWarpSize = INFINI_OPS_WARP_SIZE;

// The least that any of the vendors offers.
inline constexpr unsigned kMaxThreadsPerBlock = 1024;
inline constexpr std::size_t kMaxDynamicSharedBytes = 48 * 1024;

struct Dim3 {
  constexpr Dim3(unsigned x = 1, unsigned y = 1, unsigned z = 1) : x(x), y(y), z(z) {}

  unsigned x, y, z;
};

struct Position {
  Dim3 thread_index, block_index, block_size, grid_size;
  int lane = 0;
};

/// Where the running thread is.
extern Position position;

/// Runs `kernel` once for every thread, on the calling one. Each block finds NaNs in
/// `dynamic_shared`. Throws on a launch that hardware would refuse, on threads that would hang, and
/// on more work than a few seconds can do.
void RunGrid(Dim3 grid_size, Dim3 block_size, void* dynamic_shared, std::size_t shared_bytes,
             const std::function<void()>& kernel);

/// Waits for the block's live threads, and returns how many of them passed true.
int SynchronizeBlock(bool vote = false);

/// Waits for the warp's live lanes, and returns what each of the `kWarpSize` lanes passed. A lane
/// that has exited gives all ones, which is NaN.
const std::uint64_t* ExchangeInWarp(std::uint64_t bits);

}  // namespace infini::emulator
