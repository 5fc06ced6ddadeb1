#pragma once

// TMA on plain runs of bytes, with no tensor map. Addresses and sizes are multiples of 16.

#include <cstdint>

#include "gpu/base/sm90/ptx.cuh"

namespace infini::ops::gpu {

// Copies to `shared`, counting the bytes on `full`.
__device__ __forceinline__ void BulkLoad(uint32_t shared, const void* global, uint32_t bytes,
                                         Mbarrier& full, CachePolicy policy) {
  asm volatile(
      "cp.async.bulk.shared::cluster.global.mbarrier::complete_tx::bytes.L2::cache_hint"
      " [%0], [%1], %2, [%3], %4;" ::"r"(shared),
      "l"(global), "r"(bytes), "r"(full.address()), "l"(static_cast<uint64_t>(policy))
      : "memory");
}

// Starts bringing the bytes into L2.
__device__ __forceinline__ void BulkPrefetch(const void* global, uint32_t bytes) {
  asm volatile("cp.async.bulk.prefetch.L2.global [%0], %1;" ::"l"(global), "r"(bytes) : "memory");
}

}  // namespace infini::ops::gpu
