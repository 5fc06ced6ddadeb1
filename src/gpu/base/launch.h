#pragma once

// What every GPU kernel's file needs: launching, registering, and overlap with its neighbours.

#include <algorithm>
#include <cstddef>
#include <cstdint>

#include "core/float_formats.h"
#include "core/kernel.h"
#include "core/platform.h"
#include "core/strided.h"
#include "core/views.h"
#include "gpu/base/device.h"

namespace infini::ops::gpu {

struct LaunchShape {
  dim3 grid;
  dim3 block;
  std::size_t shared_bytes = 0;  // Dynamic; `Launch` raises the kernel's limit where needed.
  dim3 cluster = 1;              // More than one block only at `Level::kSm90`.
};

// A grid for `blocks` blocks' worth of work. The kernel loops over what does not fit.
inline unsigned GridFor(std::int64_t blocks) {
  return static_cast<unsigned>(std::min(blocks, GridLimit()));
}

void LaunchKernel(const Context& context, const void* kernel, const LaunchShape& shape,
                  void** arguments);

template <typename T>
struct Exactly {
  using Type = T;
};

// Runs `kernel` on the call's stream, or nothing if the grid is empty. The kernel may start while
// the one before it still runs, so it must call `WaitForPreviousKernel`.
template <typename... Parameters>
void Launch(const Context& context, void (*kernel)(Parameters...), const LaunchShape& shape,
            const typename Exactly<Parameters>::Type&... arguments) {
  void* pointers[] = {const_cast<void*>(static_cast<const void*>(&arguments))...};
  LaunchKernel(context, GpuRuntime::HandleOf(kernel), shape, pointers);
}

// Until this returns, the previous kernel may be writing any argument. Only `Prefetch` is safe, and
// a `Guess` at an index, which must be read again afterwards.
__device__ __forceinline__ void WaitForPreviousKernel() {
#if defined(INFINI_OPS_PTX) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.wait;" ::: "memory");
#endif
}

// Lets the next kernel move in, and run up to its own wait, once every block has called this.
__device__ __forceinline__ void AllowNextKernel() {
#if defined(INFINI_OPS_PTX) && __CUDA_ARCH__ >= 900
  asm volatile("griddepcontrol.launch_dependents;");
#endif
}

// Starts bringing one line of global memory into the L2 cache.
__device__ __forceinline__ void Prefetch([[maybe_unused]] const void* address) {
#ifdef INFINI_OPS_PTX
  asm volatile("prefetch.global.L2 [%0];" ::"l"(__cvta_generic_to_global(address)));
#endif
}

// The `shared_bytes` of the launch, aligned to 16.
template <typename T>
__device__ __forceinline__ T* DynamicSharedMemory() {
  extern __shared__ uint4 dynamic_shared_memory[];
  return reinterpret_cast<T*>(dynamic_shared_memory);
}

}  // namespace infini::ops::gpu

// Registers `bool Function(const Context&, const Op::Args&)` at a `Level`, with the `Features`
// that it supports and an optional priority.
#define INFINI_OPS_GPU_KERNEL(Op, Function, ...)                  \
  [[maybe_unused]] static const bool INFINI_OPS_UNIQUE(kKernel) = \
      RegisterKernel(MakeKernel<Op, Function>(#Function, gpu::kPlatform, __VA_ARGS__))
