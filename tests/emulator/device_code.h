#pragma once

// The part of the CUDA language that portable kernels may use, for a C++ compiler. A kernel that
// uses more does not compile here, which is the place to ask whether every vendor has it.

#include <math.h>  // NOLINT(modernize-deprecated-headers): kernels call these without `std::`.

#include <cstdint>
#include <cstring>

#include "emulator/simt.h"

// NOLINTBEGIN(bugprone-reserved-identifier,readability-identifier-naming): these are CUDA's names.

#define __global__
#define __device__
#define __host__
#define __forceinline__ inline
#define __noinline__
#define __launch_bounds__(...)
// Blocks run one after another on one thread. Unlike `static`, this may follow `extern`.
#define __shared__ thread_local

using dim3 = infini::emulator::Dim3;

struct alignas(8) uint2 {
  unsigned x, y;
};
struct alignas(16) uint4 {
  unsigned x, y, z, w;
};

#define threadIdx (::infini::emulator::position.thread_index)
#define blockIdx (::infini::emulator::position.block_index)
#define blockDim (::infini::emulator::position.block_size)
#define gridDim (::infini::emulator::position.grid_size)

namespace infini::emulator {

// A mask of 32 bits is not one, so that a kernel which spells one out does not compile.
struct AllLanes {};

template <typename T>
T Shuffle(T value, int source_lane) {
  static_assert(sizeof(T) == 4 || sizeof(T) == 8);
  std::uint64_t bits = 0;
  std::memcpy(&bits, &value, sizeof(T));
  std::memcpy(&value, &ExchangeInWarp(bits)[source_lane % kWarpSize], sizeof(T));
  return value;
}

// Threads take turns, so a plain update is atomic.
template <typename T>
T Replace(T* address, T value) {
  const T old = *address;
  *address = value;
  return old;
}

}  // namespace infini::emulator

inline void __syncthreads() { infini::emulator::SynchronizeBlock(); }
inline int __syncthreads_count(int vote) { return infini::emulator::SynchronizeBlock(vote != 0); }
inline void __syncwarp() { infini::emulator::ExchangeInWarp(0); }
inline void __threadfence() {}

template <typename T>
T __shfl_sync(infini::emulator::AllLanes /*mask*/, T value, int lane) {
  return infini::emulator::Shuffle(value, lane);
}

template <typename T>
T __shfl_xor_sync(infini::emulator::AllLanes /*mask*/, T value, int distance) {
  return infini::emulator::Shuffle(value, infini::emulator::position.lane ^ distance);
}

template <typename T>
T __shfl_up_sync(infini::emulator::AllLanes /*mask*/, T value, int distance) {
  const int lane = infini::emulator::position.lane;
  return infini::emulator::Shuffle(value, lane < distance ? lane : lane - distance);
}

template <typename T, typename Amount>
T atomicAdd(T* address, Amount amount) {
  return infini::emulator::Replace<T>(address, *address + amount);
}

template <typename T, typename Bits>
T atomicOr(T* address, Bits bits) {
  return infini::emulator::Replace<T>(address, *address | bits);
}

template <typename T>
T atomicCAS(T* address, T expected, T value) {
  return infini::emulator::Replace(address, *address == expected ? value : *address);
}

inline unsigned __umulhi(unsigned a, unsigned b) { return std::uint64_t{a} * b >> 32; }
inline int __ffs(int x) { return __builtin_ffs(x); }
inline int __popc(unsigned x) { return __builtin_popcount(x); }
inline int __clz(int x) { return x == 0 ? 32 : __builtin_clz(x); }
inline int __clzll(long long x) { return x == 0 ? 64 : __builtin_clzll(x); }
inline float __fdividef(float a, float b) { return a / b; }
inline float rsqrtf(float x) { return 1 / sqrtf(x); }
// The C library declares these two for its own use.
#define __expf expf
#define __logf logf

template <typename T>
T min(T a, T b) {
  return b < a ? b : a;
}

template <typename T>
T max(T a, T b) {
  return a < b ? b : a;
}

// NOLINTEND(bugprone-reserved-identifier,readability-identifier-naming)
